"""The same values in another shape."""

from __future__ import annotations

from sdnet_proto.graph import Value
from sdnet_proto.ops import Rearrange


def regrouped(x: Value, taken: int, given: int, columns: int) -> Value:
    """In the same order, with each `taken` rows as `given` rows of `columns` positions."""
    size = taken * x.shape.w * x.shape.c
    op = Rearrange((taken, given), columns, size // (given * columns), (1, 1, 1, size), (0, 0, 0, 1))
    return x.builder.apply(op, x)


def as_sequence(x: Value) -> Value:
    return regrouped(x, 1, x.shape.w, 1)


def as_grid(x: Value, columns: int) -> Value:
    return regrouped(x, columns, 1, columns)


def packed(x: Value, by_channel: bool) -> Value:
    """Each 2x2 square as one position. A channel's four values lie together, or else the four positions in turn."""
    _, _, w, c = x.shape
    dims, strides = (
        ((w // 2, c, 2, 2), (2 * c, 1, w * c, c)) if by_channel else ((w // 2, 2, 2, c), (2 * c, w * c, c, 1))
    )
    return x.builder.apply(Rearrange((2, 1), w // 2, 4 * c, dims, strides), x)


def unpacked(x: Value, by_channel: bool) -> Value:
    w, c = x.shape.w, x.shape.c // 4
    strides = (2, 4 * c, 1, 4) if by_channel else (2 * c, 4 * c, c, 1)
    return x.builder.apply(Rearrange((1, 2), 2 * w, c, (2, w, 2, c), strides), x)


def heads_repeated(x: Value, size: int, times: int) -> Value:
    """Keys or values that several query heads share."""
    _, _, w, c = x.shape
    op = Rearrange((1, 1), w, c * times, (w, c // size, times, size), (c, size, 0, 1))
    return x.builder.apply(op, x) if times > 1 else x
