"""Builds and calls the C kernels. Each takes under a second to build, so none is kept on disk."""

from __future__ import annotations

import ctypes
import math
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path

import torch

from sdnet_kernels.backend import (
    BufferRegion,
    KernelFailure,
    KernelTask,
    Launch,
    Layout,
    Operands,
    Precision,
    Variant,
    aligned,
)
from sdnet_kernels.expanding import level_literals
from sdnet_kernels.pytorch.expansion import FilterExpander, quantised_layouts, quantised_views
from sdnet_kernels.pytorch.variant import Action, launches_of
from sdnet_kernels.pytorch.views import cdiv, length, spans, tensor_view, view
from sdnet_proto.fused import FusedConv
from sdnet_proto.home import home
from sdnet_proto.quants import BLOCK_TYPES, ONE_STEP_TYPES, QUANTS

_FLAGS = ("-O3", "-std=gnu11", "-fopenmp", "-fno-trapping-math", "-fno-math-errno", "-shared", "-fPIC", "-w")

LEAST_VALUES = 1 << 20  # A matrix with fewer values would not repay the compiler's time.
_RUN = 32


def can_build() -> bool:
    """Whether this machine can build the kernels. On Linux, GCC's OpenMP is torch's own, so they share its threads."""
    x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return x86 and sys.platform == "linux" and bool(shutil.which("gcc"))


@cache
def build(name: str, precision: Precision, target: str = "native", **macros: int) -> ctypes.CDLL:
    quant = QUANTS[precision.weights]
    macros |= {each.upper(): each == precision.weights for each in BLOCK_TYPES}
    macros |= {"BLOCK_VALUES": quant.values, "BLOCK_BYTES": quant.nbytes, "BF16": precision.activations == "bf16"}
    command = ["gcc", *_FLAGS, f"-march={target}", "-mprefer-vector-width=512"]
    command += [f"-D{macro}={value:d}" for macro, value in macros.items()]
    command += [f"-DLEVELS={level_literals(precision.weights)}"]
    with tempfile.TemporaryDirectory(dir=home()) as folder:  # the system's own may forbid running code
        library = Path(folder, f"{name}.so")
        source = Path(__file__).with_name(f"{name}.c")
        done = subprocess.run([*command, source, "-o", library], capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise KernelFailure(f"gcc could not build {source.name}: {done.stderr}")
        return ctypes.CDLL(str(library))


def call(library: ctypes.CDLL, function: str, *arguments: torch.Tensor | int | None) -> Action:
    """Every kernel takes pointers and longs, and last the number of threads."""
    return partial(_run, library[function], (*arguments, torch.get_num_threads()))


def _run(function: ctypes._NamedFuncPointer, arguments: tuple[torch.Tensor | int | None, ...]) -> None:
    function(*(ctypes.c_void_p(each.data_ptr() if isinstance(each, torch.Tensor) else each) for each in arguments))


def _is_worth_building(task: KernelTask) -> bool:
    takes = task.precision.weights in BLOCK_TYPES and task.precision.activations != "f16"
    return takes and math.prod(task.weights[0]) >= LEAST_VALUES


class NativeExpander(FilterExpander):
    name = "c-expanded"

    def takes(self, task: KernelTask) -> bool:
        return _is_worth_building(task)

    def bind(
        self,
        task: KernelTask,
        source: BufferRegion,
        layout: Layout,
        target: BufferRegion,
        scratch: BufferRegion,
        pieces: int,
    ) -> list[Launch]:
        dims = task.weights[0][:2]
        library = build("expand", task.precision)
        return [
            Launch(call(library, "expand", *quantised_views(source, task), view(target, layout.dtype, dims), *dims))
        ]


class NativeProduct(Variant):
    """Runs product.c, a linear layer straight from a quantised matrix, in 8-bit integers or in bf16."""

    family = "direct"
    GROUP = 128
    ROW_STEP = 12
    THREAD_BYTES = 1 << 20
    MOST_ROWS = 1536
    PACKED_BYTES = 24 << 20

    def __init__(self, integer: bool, target: str = "native") -> None:
        self.name = "c-8-bit" if integer else "c-bf16"
        self.rounds_input = integer
        self._target = target
        self._run_bytes = 40 if integer else 64

    def accepts(self, task: KernelTask) -> bool:
        precision = task.precision
        rounds = precision.may_round and precision.weights in ONE_STEP_TYPES
        is_linear = task.op in (FusedConv(), FusedConv(residual=True))
        in_type = rounds if self.rounds_input else precision.activations == "bf16"
        return is_linear and in_type and _is_worth_building(task)

    def layouts(self, task: KernelTask) -> Sequence[Layout]:
        return quantised_layouts(task)

    def _row_spans(self, task: KernelTask) -> list[slice]:
        fit = self.PACKED_BYTES // (task.inputs[0].c // _RUN * self._run_bytes)
        most = max(min(fit, self.MOST_ROWS) // self.ROW_STEP, 1) * self.ROW_STEP
        return spans(task.output.n * task.output.pixels, most, self.ROW_STEP)

    def _packed_bytes(self, task: KernelTask) -> int:
        rows = cdiv(length(self._row_spans(task)[0]), self.ROW_STEP) * self.ROW_STEP
        return aligned(rows * task.inputs[0].c // _RUN * self._run_bytes)

    def scratch_bytes(self, task: KernelTask) -> int:
        return self._packed_bytes(task) + self.THREAD_BYTES * torch.get_num_threads()

    def bind(self, task: KernelTask, operands: Operands, pieces: int) -> list[Launch]:
        return launches_of(list(self._steps(task, operands, pieces)), pieces)

    def _steps(self, task: KernelTask, operands: Operands, pieces: int) -> Iterator[Action]:
        assert operands.scratch
        sizes = {name: getattr(self, name) for name in ("GROUP", "ROW_STEP", "THREAD_BYTES", "MOST_ROWS")}
        library = build(
            "product", task.precision, self._target, INTEGER=self.rounds_input, RUN_BYTES=self._run_bytes, **sizes
        )
        columns, depth = task.weights[0][:2]
        row_spans = self._row_spans(task)
        x, *residual, out = (tensor_view(tensor).flatten(0, 2) for tensor in (*operands.inputs, operands.output))
        bias = view(operands.weights[1], task.precision.activations, [columns]) if operands.weights[1:] else None
        packed = view(operands.scratch, "u8", [self.scratch_bytes(task)])
        weights = (*quantised_views(operands.weights[0], task), bias)
        rooms = packed[self._packed_bytes(task) :]
        most = cdiv(columns * len(row_spans), pieces)
        for rows in row_spans:
            yield call(library, "pack", x[rows], packed, length(rows), depth)
            tensors = (packed, *weights, residual[0][rows] if residual else None, out[rows], rooms)
            for some in spans(columns, most, self.GROUP * torch.get_num_threads()):
                yield call(library, "multiply", *tensors, length(rows), columns, depth, some.start, some.stop)
