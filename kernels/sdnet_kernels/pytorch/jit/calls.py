"""Declaring, compiling and launching Triton kernels.

Sizes are run-time arguments, so some two dozen compiled kernels serve every shape of every model. Sizes whose alignment
matters are passed in units of `UNIT` elements, which the compiler can see without specialising on their values.
"""

from __future__ import annotations

import inspect
import os
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import triton

from sdnet_kernels.backend import KernelFailure, KernelTask
from sdnet_kernels.pytorch import layouts
from sdnet_kernels.pytorch.variant import Action, TorchVariant, Views
from sdnet_kernels.pytorch.views import TORCH_TYPE

UNIT = 8
MOST_ELEMENTS = 2**31 - 2**24  # offsets are 32-bit, and a last tile reaches past the end


def kernel(function: Callable[..., None]) -> Any:
    sizes = [name for name, given in inspect.signature(function).parameters.items() if given.annotation == "int"]
    # An attention's limits are read one by one, and a block of its queries may begin at any of them.
    return triton.jit(function, do_not_specialize=sizes, do_not_specialize_on_alignment=["limits"])


@dataclass(frozen=True)
class TritonCall:
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[object, ...]  # tensors and numbers
    constants: Mapping[str, Any]  # constexpr arguments and compiler options


@dataclass(frozen=True)
class CardLimits:
    index: int
    processors: int
    shared_bytes: int  # for one block
    has_fp8: bool


class TritonCompiler:
    """Compiles kernels on several threads at once. Triton keeps them on disk."""

    def __init__(self, card: CardLimits) -> None:
        self.card = card
        self._compiled: dict[object, Future[None]] = {}
        self._unfinished: list[Future[None]] = []
        self._threads = ThreadPoolExecutor(os.cpu_count(), "triton")
        # Triton builds its driver and hashes its own files on first use. Threads that raced to would each do it.
        self._ready = [
            self._threads.submit(lambda: triton.runtime.driver.active.get_current_target()),
            self._threads.submit(lambda: triton.runtime.cache.triton_key()),
        ]

    def start(self, calls: Iterable[TritonCall]) -> None:
        for call in calls:
            self._submit(call)

    def prepare(self, call: TritonCall) -> Action:
        compiled = self._submit(call)
        # A thread that is still compiling would spoil the caller's timings, so all of them are awaited.
        while self._unfinished:
            self._unfinished.pop().exception()
        if error := compiled.exception():
            raise KernelFailure(f"Triton could not build {call.kernel.__name__}: {error}") from error
        return partial(call.kernel[call.grid], *call.arguments, **call.constants)

    def _submit(self, call: TritonCall) -> Future[None]:
        tensors = (getattr(argument, "base", argument) for argument in call.arguments)  # a descriptor has a base
        types = tuple(getattr(tensor, "dtype", None) for tensor in tensors)
        key = (call.kernel.fn, types, tuple(call.constants.items()))
        if key not in self._compiled:
            self._compiled[key] = self._threads.submit(self._compile, call)
            self._unfinished.append(self._compiled[key])
        return self._compiled[key]

    def _compile(self, call: TritonCall) -> None:
        wait(self._ready)
        with torch.cuda.device(self.card.index):
            compiled = call.kernel.warmup(*call.arguments, grid=call.grid, **call.constants)
            compiled[1, 1, 1]  # builds its launcher and loads it, without running it


class TritonVariant(TorchVariant):
    def __init__(self, compiler: TritonCompiler) -> None:
        super().__init__()
        self.compiler = compiler

    @abstractmethod
    def suits(self, task: KernelTask) -> bool: ...

    @abstractmethod
    def calls(self, task: KernelTask, views: Views) -> Iterable[TritonCall]: ...

    def accepts(self, task: KernelTask) -> bool:
        return max(shape.size for shape in (*task.inputs, task.output)) < MOST_ELEMENTS and self.suits(task)

    def steps(self, task: KernelTask, views: Views) -> list[Action]:
        return [self.compiler.prepare(call) for call in self.calls(task, views)]

    def calls_without_memory(self, task: KernelTask) -> Iterable[TritonCall]:
        """The task's calls over tensors that have no memory, which is enough to compile them."""

        def empty(dims: Iterable[int], dtype: str) -> torch.Tensor:
            return torch.empty(tuple(dims), dtype=TORCH_TYPE[dtype], device="meta")

        inputs = [empty(shape, task.input_dtype(position)) for position, shape in enumerate(task.inputs)]
        stored = zip(self.layouts(task), task.weights, strict=True)
        weights = [empty(layouts.stored_dims(layout.name, dims), layout.dtype) for layout, dims in stored]
        scratch = {name: empty([count], dtype) for name, (dtype, count) in self.scratch(task).items() if count}
        return self.calls(task, Views(inputs, weights, empty(task.output, task.output_dtype), scratch, ()))
