"""Small copies of pictures, for the page."""

from __future__ import annotations

from pathlib import Path

from sdnet import pictures
from sdnet.pictures.reading import opened

THUMBNAIL_SIDE = 384
VIEW_SIDE = 2048  # phones cannot show a print's pixels, and need not fetch them
_THUMBNAIL_QUALITY = 85


def reduced(path: Path, side: int, alpha: bool = False) -> bytes:
    """A JPEG, or a PNG if `alpha` is set and the picture has transparency."""
    with opened(path, "picture") as file:
        # Where the values allow, it shrinks before its colours are converted, and a JPEG even while it is decoded.
        if file.mode in ("RGB", "RGBA", "L") and "transparency" not in file.info:
            file.thumbnail((side, side))
        image = pictures.read_picture(file, alpha=alpha)
    image.thumbnail((side, side))
    quality = _THUMBNAIL_QUALITY if side <= THUMBNAIL_SIDE else None
    return pictures.encode_picture(image, "PNG" if image.mode == "RGBA" else "JPEG", quality=quality)
