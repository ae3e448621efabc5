"""Turns values from -1 to 1 into the bytes of a picture."""

from __future__ import annotations

from functools import cache

import numpy as np

from sdnet_proto.halves import EVERY_HALF, looked_up

HALF_RANGE = 127.5


def pixel_levels(values: np.ndarray) -> np.ndarray:
    if values.dtype == np.float16:
        return looked_up(_half_levels(), values)
    return np.rint((values + 1) * HALF_RANGE).clip(0, 255).astype(np.uint8)


@cache
def _half_levels() -> np.ndarray:
    return pixel_levels(np.nan_to_num(EVERY_HALF, posinf=1, neginf=-1))
