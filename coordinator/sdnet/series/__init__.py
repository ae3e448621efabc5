"""Options that stand for several different pictures: `--vary`, wildcards, and folders of input pictures."""

from sdnet.series.cells import Cell, Picks, Series, expand, is_series, picture_count, replaying, varied_options

__all__ = ["Cell", "Picks", "Series", "expand", "is_series", "picture_count", "replaying", "varied_options"]
