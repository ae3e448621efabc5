"""How much one request may ask for. Its pictures are held in memory until all of them are drawn."""

from __future__ import annotations

from collections.abc import Sequence

from sdnet.options import Options
from sdnet.pictures.regions import Size
from sdnet.series import picture_count
from sdnet_proto.errors import SdnetError

MAX_PICTURES = 64
MAX_BATCH_PIXELS = 64 * 1024 * 1024
_REMEDY = "'sdnet farm' draws more"


def check_count(options: Options) -> None:
    """Before any of them is prepared."""
    if (count := picture_count(options)) > MAX_PICTURES:
        raise SdnetError(f"a request may ask for {MAX_PICTURES} pictures, not {count}; {_REMEDY}")


def check_pixels(sizes: Sequence[Size], grid: bool = False) -> None:
    """With the finished pictures' sizes. A grid holds them all once more, and one picture alone may have any size."""
    pixels = sum(width * height for width, height in sizes) * (2 if grid else 1)
    if len(sizes) > 1 and pixels > MAX_BATCH_PIXELS:
        most = max(1, len(sizes) * MAX_BATCH_PIXELS // pixels)
        raise SdnetError(
            f"a request may ask for {most} pictures of this size{' in a grid' if grid else ''}, not {len(sizes)}; "
            + _REMEDY
        )
