"""What a saved picture records of how it was drawn."""

from __future__ import annotations

from sdnet.options import Options, PictureSource


def options_from_picture(source: PictureSource, base: Options | None = None) -> Options:
    """The options that draw a picture of sdnet's or A1111's again. `base` supplies what it does not record."""
    raise NotImplementedError
