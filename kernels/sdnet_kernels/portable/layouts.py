"""The layouts of weights on the device, and the uploader that arranges them.

Every variant reads the same layout, so a weight is stored once whatever the probes choose.
"""

from __future__ import annotations

import hashlib
import math
from typing import Protocol

import numpy as np

from sdnet_kernels.backend import BufferRegion, Layout
from sdnet_kernels.expanding import level_literals
from sdnet_kernels.portable.calls import Argument, KernelCall, ceil_div, program, round_up, spans
from sdnet_kernels.portable.traits import Traits
from sdnet_proto.evaluate import HostTensor
from sdnet_proto.quants import QUANTS, row_bytes
from sdnet_proto.weights import ITEM_BYTES, Dims

PANEL = 32  # output channels side by side; the depth is padded to a multiple of it too
RUN = 32  # as in `blocks`
STAGING_BYTES = 8 << 20
_FILE_TYPES = ("f32", "f16", "bf16", "f8e4m3", "f8e5m2")  # in the order of `staged`


def panel_layout(dims: Dims, dtype: str, gated: bool) -> Layout:
    """The layout [panel][tap, input channel][PANEL], or for a quantised type the one that `blocks` describes.

    When `gated`, each value's column is followed by its gate's.
    """
    columns = round_up(dims[0], PANEL)
    depth = round_up(math.prod(dims[1:]), PANEL)
    column_bytes = row_bytes(dtype, depth) + 4 if dtype in QUANTS else depth * ITEM_BYTES[dtype]
    return Layout("gated panels" if gated else "panels", dtype, columns * column_bytes)


def _block_values(dtype: str) -> int:
    """A type without blocks is read as if 32 values were one block."""
    return max(QUANTS[dtype].values, RUN)


def block_macros(dtype: str, columns: int) -> dict[str, int | str]:
    """The macros for `blocks`."""
    values = _block_values(dtype)
    sizes = {"BLOCK_VALUES": values, "BLOCK_BYTES": row_bytes(dtype, values), "COLUMNS": columns}
    return {dtype.upper(): 1, **sizes, "LEVELS": level_literals(dtype)}


def vector_layout(length: int, gated: bool = False) -> Layout:
    return Layout("gated vector" if gated else "vector", "f32", round_up(length, PANEL) * 4)


class Stager(Protocol):
    """What the uploader needs of a runtime."""

    traits: Traits

    def stage(self, staging: BufferRegion, blocks: np.ndarray, key: str) -> None:
        """Queues a copy of the blocks, one after another. Their `key` is empty unless they are part of a model."""

    def run_once(self, call: KernelCall) -> None: ...


def _piece_key(weight: HostTensor, *place: object) -> str:
    return hashlib.sha256(repr((weight.key, weight.dtype, place)).encode()).hexdigest()[:32] if weight.key else ""


class WeightUploader:
    """Sends a file's bytes as they are through a small buffer. The device converts and arranges them."""

    def __init__(self, runtime: Stager, staging: BufferRegion) -> None:
        self._runtime = runtime
        self._staging = staging

    def store(self, region: BufferRegion, layout: Layout, weight: HostTensor) -> None:
        gated = layout.name.startswith("gated")
        if layout.dtype in QUANTS:
            vector = vector_layout(len(weight.data), gated)
            scales = HostTensor(weight.row_scales(), "f32", key=_piece_key(weight, "scales"))
            self._arrange(region, vector, scales, gated, start=(layout.nbytes - vector.nbytes) // 4)
        self._arrange(region, layout, weight, gated)

    def _arrange(self, region: BufferRegion, layout: Layout, weight: HostTensor, gated: bool, start: int = 0) -> None:
        """A vector is written from the float `start` of the region on."""
        quantised = layout.dtype in QUANTS
        halves = weight.data.reshape(1 + gated, len(weight.data) // (1 + gated), -1)
        _, rows, entries = halves.shape
        panel_rows = PANEL // len(halves)
        room = self._staging.nbytes // weight.data.itemsize
        span = min(entries, room // PANEL)
        lanes = min(8, self._runtime.traits.lanes)
        arrange = program("staged arrange", WEIGHT="f32" if quantised else layout.dtype, LANES=lanes)
        source: tuple[Argument, ...] = (self._staging, region)
        if not quantised:
            source += (_FILE_TYPES.index(weight.dtype),)
        for row, count in spans(rows, room // (PANEL * span) * panel_rows):
            first_panel = row // panel_rows
            panels = ceil_div(count, panel_rows)
            for entry, length in spans(entries, span):
                key = _piece_key(weight, gated, row, count, entry, length)
                self._runtime.stage(self._staging, halves[:, row : row + count, entry : entry + length], key)
                if quantised:
                    whole = round_up(entries, row_bytes(layout.dtype, _block_values(layout.dtype)))
                    padded = length if entry + length < entries else whole - entry
                    part = (count, length, padded, entry, first_panel, whole, gated)
                    call = KernelCall(arrange, "arrange_blocks", panels * padded // 2 * PANEL, (*source, *part), 1)
                elif layout.name.endswith("vector"):
                    call = KernelCall(
                        arrange,
                        "arrange_vector",
                        panels * PANEL,
                        (*source, count, start + first_panel * PANEL, gated),
                        1,
                    )
                else:
                    channels = weight.data.shape[1]
                    depth = round_up(entries, PANEL)
                    padded = length if entry + length < entries else depth - entry
                    place = (count, length, padded, entry, first_panel, channels, entries // channels, depth, gated)
                    call = KernelCall(arrange, "arrange_panels", panels * padded, (*source, *place), 1)
                self._runtime.run_once(call)
