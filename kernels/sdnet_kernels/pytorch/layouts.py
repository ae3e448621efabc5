"""How weights are arranged on the device."""

from __future__ import annotations

import math

import torch

from sdnet_kernels.backend import Layout, Precision
from sdnet_kernels.pytorch.views import channels_last
from sdnet_proto.weights import ITEM_BYTES, Dims

PLAIN = "plain"
FILTERS = "ohwi"  # (out, k, k, in)
# A 3x3 filter over a doubled picture sees only 2x2 distinct pixels. So there is one 2x2 filter for each parity of the
# output's row and column, (2, 2, out, 2, 2, in), and 4/9 of the arithmetic.
FOLDED = "folded"
WINOGRAD = "winograd"  # (6, 6, out, in)
ROW_WINOGRAD = "row-winograd"  # (4, out, 1, 3, in)
HALVED = "-halved"  # GEGLU's values and gates are packed apart
PACKED = "-onednn"  # ends the name of an arrangement that is then handed to oneDNN, and kept in `TorchBuffer.packed`
_TAPS_ON_PIXEL = ((slice(0, 1), slice(1, 3)), (slice(0, 2), slice(2, 3)))  # by parity, then by pixel
_WINOGRAD_SIDE = torch.tensor([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_WINOGRAD_FILTER = torch.kron(_WINOGRAD_SIDE, _WINOGRAD_SIDE)


def stored_dims(name: str, dims: Dims) -> Dims:
    if name.startswith(FILTERS):
        return (dims[0], dims[2], dims[3], dims[1])
    if name.startswith(FOLDED):
        return (4 * dims[0], 2, 2, dims[1])
    if name.startswith(WINOGRAD):
        return (36 * dims[0], 1, 1, dims[1])
    if name.startswith(ROW_WINOGRAD):
        return (4 * dims[0], 1, 3, dims[1])
    return dims


def parts(name: str) -> int:
    """The number of separate convolutions whose filters are stacked in a layout."""
    if name.startswith(WINOGRAD):
        return 36
    if name.startswith(ROW_WINOGRAD):
        return 4
    return 2 if HALVED in name else 1


def layout(name: str, dims: Dims, dtype: str) -> Layout:
    return Layout(name, dtype, math.prod(stored_dims(name, dims)) * ITEM_BYTES[dtype], external=name.endswith(PACKED))


def vector(dims: Dims, precision: Precision) -> Layout:
    """Biases and gains are small, so they are kept in the type that they are used in."""
    return layout(PLAIN, dims, precision.activations)


def changed(rows: torch.Tensor, up: torch.Tensor, down: torch.Tensor) -> torch.Tensor:
    """Some rows of a weight in f32, with the product of a LoRA's factors added."""
    return torch.mm(up, down).view(rows.shape).add_(rows.float())


def arrange(name: str, source: torch.Tensor, stored: torch.Tensor, start: int = 0) -> None:
    """Writes `source`, which is a weight's entries from `start` on along its first axis, to its place in `stored`."""
    some = slice(start, start + len(source))
    if name.startswith(FOLDED):
        wide = channels_last(source).float()
        folded = stored.unflatten(0, (2, 2, -1))[:, :, some]
        for row_parity, row_taps in enumerate(_TAPS_ON_PIXEL):
            rows = torch.stack([wide[:, taps].sum(1) for taps in row_taps], 1)
            for column_parity, column_taps in enumerate(_TAPS_ON_PIXEL):
                for column, taps in enumerate(column_taps):
                    folded[row_parity, column_parity, :, :, column] = rows[:, :, taps].sum(2)
    elif name.startswith(WINOGRAD):
        transformed = _WINOGRAD_FILTER @ source.float().view(-1, 9).T
        stored.unflatten(0, (36, -1))[:, some, 0, 0] = transformed.view(36, len(source), -1)
    elif name.startswith(ROW_WINOGRAD):
        top, middle, bottom = channels_last(source).float().unbind(1)
        for index, row in enumerate((top, (top + middle + bottom) / 2, (top - middle + bottom) / 2, -bottom)):
            stored.unflatten(0, (4, -1))[index, some, 0] = row
    else:
        stored[some] = channels_last(source) if name.startswith(FILTERS) else source
