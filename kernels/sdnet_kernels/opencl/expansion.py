"""From a quantised matrix to panels, on the device."""

from __future__ import annotations

from sdnet_kernels.backend import Launch, Layout, Region, Task, aligned
from sdnet_kernels.expanding import Expander, code_bytes
from sdnet_kernels.opencl.calls import Binder, KernelCall, ceil_div
from sdnet_kernels.opencl.layouts import PANEL
from sdnet_kernels.opencl.programs import program
from sdnet_proto.quants import QUANTS

_RUN = 32  # as in expand.cl


class PanelExpander(Expander):
    def __init__(self, binder: Binder) -> None:
        self._binder = binder

    def writes(self, layout: Layout) -> bool:
        return layout.name.endswith("panels")

    def bind(
        self, task: Task, source: Region, layout: Layout, target: Region, scratch: Region, pieces: int
    ) -> list[Launch]:
        dims, dtype, lanes = task.weights[0], task.precision.weights, 8 if self._binder.traits.on_cpu else 2
        block: dict[str, int | str] = {
            "QUANT": dtype,
            "BLOCK_VALUES": QUANTS[dtype].values,
            "BLOCK_BYTES": QUANTS[dtype].nbytes,
        }
        built = program("staged expand", None, WEIGHT=layout.dtype, LANES=lanes, **block)
        items = ceil_div(dims[0], PANEL) * ceil_div(dims[1], _RUN) * PANEL // lanes
        arguments = (
            source,
            target,
            aligned(code_bytes(dims, dtype)),
            dims[0],
            dims[1],
            layout.name.startswith("gated"),
        )
        return self._binder.bind([KernelCall(built, "expand", items, arguments, 1)], pieces)
