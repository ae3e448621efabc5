"""How weights lie on the device, and putting them there.

Every variant reads the same layout, so a weight is stored once whatever the probes choose.
"""

from __future__ import annotations

import math
from collections import deque
from typing import Any

import numpy as np
import pyopencl as cl

from sdnet_kernels.backend import Layout, Region, aligned
from sdnet_kernels.expanding import QUANTISED
from sdnet_kernels.opencl.calls import KernelCall, ceil_div, round_up, spans
from sdnet_kernels.opencl.programs import program
from sdnet_kernels.opencl.runtime import Runtime
from sdnet_proto.evaluate import HostTensor
from sdnet_proto.weights import ITEM_BYTES, Dims

PANEL = 32  # output channels side by side; the depth is padded to a multiple of it too
STAGING_BYTES = 8 << 20
_FILE_TYPES = ("f32", "f16", "bf16", "f8e4m3", "f8e5m2")  # in the order of staged.cl
_COPIES_IN_FLIGHT = 4


def panel_layout(dims: Dims, dtype: str, gated: bool) -> Layout:
    """[panel][tap, input channel][PANEL]. When `gated`, each value's column is followed by its gate's."""
    count = round_up(dims[0], PANEL) * round_up(math.prod(dims[1:]), PANEL)
    return Layout("gated panels" if gated else "panels", dtype, count * ITEM_BYTES[dtype])


def vector_layout(length: int, gated: bool = False) -> Layout:
    return Layout("gated vector" if gated else "vector", "f32", round_up(length, PANEL) * 4)


class Uploader:
    """Sends a file's bytes as they are through a small buffer. The device converts and arranges them."""

    def __init__(self, runtime: Runtime, staging: Region) -> None:
        self._runtime, self._staging = runtime, staging
        # An event keeps its host memory alive, and waits for its copy when it is dropped.
        self.in_flight: deque[Any] = deque(maxlen=_COPIES_IN_FLIGHT)

    def store(self, region: Region, layout: Layout, weight: HostTensor) -> None:
        if layout.name == QUANTISED:
            self._copy(region, 0, weight.data)
            self._copy(region, aligned(weight.data.nbytes), weight.row_scales())
            return
        gated = layout.name.startswith("gated")
        halves = weight.data.reshape(1 + gated, len(weight.data) // (1 + gated), -1)
        _, rows, entries = halves.shape
        panel_rows = PANEL // len(halves)
        room = self._staging.nbytes // weight.data.itemsize
        span = min(entries, room // PANEL)
        arrange = program("staged arrange", WEIGHT=layout.dtype, LANES=8)
        source = (self._staging, region, _FILE_TYPES.index(weight.dtype))
        for row, count in spans(rows, room // (PANEL * span) * panel_rows):
            first_panel, panels = row // panel_rows, ceil_div(count, panel_rows)
            for entry, length in spans(entries, span):
                self._stage(halves[:, row : row + count, entry : entry + length])
                if layout.name.endswith("vector"):
                    call = KernelCall(
                        arrange, "arrange_vector", panels * PANEL, (*source, count, first_panel * PANEL, gated), 1
                    )
                else:
                    channels, depth = weight.data.shape[1], round_up(entries, PANEL)
                    padded = length if entry + length < entries else depth - entry
                    place = (count, length, padded, entry, first_panel, channels, entries // channels, depth, gated)
                    call = KernelCall(arrange, "arrange_panels", panels * padded, (*source, *place), 1)
                self._runtime.run_once(call)

    def _stage(self, blocks: np.ndarray) -> None:
        for index, block in enumerate(blocks):
            self._copy(self._staging, index * block.nbytes, block)

    def _copy(self, region: Region, offset: int, values: np.ndarray) -> None:
        queue, data = self._runtime.queue, np.ascontiguousarray(values)
        self.in_flight.append(
            cl.enqueue_copy(queue, region.buffer.memory, data, dst_offset=region.offset + offset, is_blocking=False)
        )
