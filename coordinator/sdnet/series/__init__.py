"""Options that stand for several different pictures: `--vary`, wildcards, and folders of input pictures."""

from sdnet.series.cells import Cell, Series, expand, is_series, picture_count, varied_options

__all__ = ["Cell", "Series", "expand", "is_series", "picture_count", "varied_options"]
