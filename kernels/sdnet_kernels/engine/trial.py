"""Runs one task on made-up operands, to check a variant's answer and to time it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property

import numpy as np

from sdnet_kernels.backend import BufferRegion, KernelTask, Operands, Tensor, Variant, aligned, all_finite, tensor_bytes
from sdnet_kernels.engine.memory import Allocator
from sdnet_kernels.engine.pacing import Pacer
from sdnet_kernels.engine.plan import ArenaBlock, plan_arena
from sdnet_proto.evaluate import HostTensor, made_up_matrix
from sdnet_proto.fused import FusedGroupNorm, MergeMoments
from sdnet_proto.operation import Positions
from sdnet_proto.quants import random_blocks

# This is the relative error allowed. Rounding stays well below it, and a wrong index or a lost term is well above.
TOLERANCE = {"f32": 1e-3, "f16": 2e-2, "bf16": 4e-2}
SAMPLES = 48
_PERIOD = 65521  # a prime, so that no stride of a tensor meets the same values again


@cache
def _block(seed: int) -> np.ndarray:
    """Roughly normal values that every type holds exactly."""
    return np.round(np.random.default_rng(seed).standard_normal(_PERIOD, np.float32).clip(-3.9, 3.9) * 32) / 32


def _tiled(block: np.ndarray, shape: Sequence[int], dtype: type) -> np.ndarray:
    size = math.prod(shape)
    return np.tile(block[:size].astype(dtype), -(-size // len(block)))[:size].reshape(shape)


def _scale(dims: Sequence[int]) -> float:
    """The scale of a weight's values. It is a power of two, which keeps them exact."""
    return 2.0 ** -round(math.log2(math.prod(dims[1:])) / 2)


def exact_in_8_bits(values: np.ndarray, task: KernelTask) -> np.ndarray:
    """Nearby values that rounding the task's input does not change, so that it needs no wider tolerance."""
    if task.precision.weights == "f8e4m3":
        return np.round(values.clip(-4, 4) * 4) / 4
    exact = np.round(values * 32).clip(-127, 127) / 32
    exact[..., ::32] = np.copysign(127 / 32, exact[..., ::32])
    return exact


def trial_bytes(task: KernelTask, variant: Variant) -> int:
    sizes = [tensor_bytes(shape, task.input_dtype(index)) for index, shape in enumerate(task.inputs)]
    sizes += [tensor_bytes(task.output, task.output_dtype), variant.scratch_bytes(task), variant.hidden_bytes(task)]
    return sum(map(aligned, sizes + [layout.nbytes for layout in variant.layouts(task)]))


class KernelTrial(ExitStack):
    """Holds the task's inputs and output on the device while it is open."""

    def __init__(self, task: KernelTask, allocator: Allocator, pacer: Pacer) -> None:
        super().__init__()
        self._task = task
        self._allocator = allocator
        self._pacer = pacer

    def _allocate(self, stack: ExitStack, nbytes: int) -> BufferRegion:
        whole = self._allocator.allocate(aligned(nbytes))
        stack.callback(self._allocator.release, whole)
        return BufferRegion(whole.buffer, 0, nbytes)

    @cached_property
    def _values(self) -> list[np.ndarray]:
        task = self._task
        values = []
        for index, shape in enumerate(task.inputs):
            moments = isinstance(task.op, MergeMoments) or (isinstance(task.op, FusedGroupNorm) and index == 1)
            block = np.abs(_block(index)) + 0.25 if moments else _block(index)
            values.append(_tiled(block, shape, np.float16 if task.input_dtype(index) == "f16" else np.float32))
        return [exact_in_8_bits(values[0], task), *values[1:]] if task.precision.may_round else values

    def _weights(self, dtype: type) -> list[np.ndarray]:
        weights = []
        for index, dims in enumerate(self._task.weights):
            block = _block(100 + index)
            if self._task.is_quantised and not index:  # what `made_up_matrix` holds, without expanding all of it
                _, block = random_blocks(self._task.precision.weights, 0)
                block = block / block.std()
            weights.append(_tiled(block * _scale(dims), dims, dtype))
        return weights

    @cached_property
    def _stored_weights(self) -> list[HostTensor]:
        task = self._task
        weights = [HostTensor(values, "f16") for values in self._weights(np.float16)]
        if task.is_quantised:
            weights[0] = made_up_matrix(task.precision.weights, task.weights[0], 0, _scale(task.weights[0]))
        return weights

    @cached_property
    def _tensors(self) -> tuple[list[Tensor], Tensor]:
        """The inputs and the output.

        They share a buffer as they will in a graph, since some drivers go wrong only then.
        """
        task = self._task
        kinds = [*zip(task.inputs, map(task.input_dtype, range(len(task.inputs))), strict=True)]
        kinds.append((task.output, task.output_dtype))
        arena = plan_arena([ArenaBlock(tensor_bytes(*kind), 0, 0) for kind in kinds], self._allocator.limit)
        chunks = [self._allocate(self, size).buffer for size in arena.chunks]
        *inputs, output = (
            Tensor(BufferRegion(chunks[chunk], offset, tensor_bytes(*kind)), *kind)
            for kind, (chunk, offset) in zip(kinds, arena.addresses, strict=True)
        )
        for tensor, values in zip(inputs, self._values, strict=True):
            self._pacer.backend.write(tensor, values)
        return inputs, output

    @contextmanager
    def _operands(self, variant: Variant) -> Iterator[Operands]:
        inputs, output = self._tensors
        task = self._task
        layouts = variant.layouts(task)
        scratch = variant.scratch_bytes(task)
        self._allocator.expect(sum(layout.nbytes for layout in layouts) + scratch + variant.hidden_bytes(task))
        with ExitStack() as stack:
            regions = [self._allocate(stack, layout.nbytes) for layout in layouts]
            for region, layout, weight in zip(regions, layouts, self._stored_weights, strict=True):
                self._pacer.store(region, layout, weight)
            yield Operands(inputs, regions, output, self._allocate(stack, scratch) if scratch else None)

    def seconds(self, variant: Variant) -> float:
        pacer = self._pacer
        task = self._task
        with self._operands(variant) as operands:
            while True:
                pieces = pacer.first_pieces(task)
                launches = pacer.bind(variant, task, operands, pieces)
                pacer.submit_singly(variant, task, launches)
                seconds = pacer.measure(variant, task, launches)
                pacer.learn(task, seconds)
                if 2 * pacer.first_pieces(task) > pieces:  # Otherwise it was cut too finely to show its speed.
                    return seconds

    @cached_property
    def _answer(self) -> tuple[Positions, np.ndarray]:
        n, h, w, _ = self._task.output
        drawn = np.random.default_rng(0).integers(0, [[n], [h], [w]], (3, SAMPLES))
        drawn[:, :4] = [[0, 0, n - 1, n - 1], [0, h - 1, 0, h - 1], [0, w - 1, 0, w - 1]]  # edges go wrong most
        at = (drawn[0], drawn[1], drawn[2])
        return at, self._task.op.reference(self._values, self._weights(np.float32), at).astype(np.float64)

    def problem(self, variant: Variant) -> str | None:
        """What is wrong with the variant's answer, if anything."""
        pacer = self._pacer
        task = self._task
        with self._operands(variant) as operands:
            # What a kernel fails to write must not pass as the answer of the one before.
            carrier = np.float16 if task.output_dtype == "f16" else np.float32
            pacer.backend.write(operands.output, np.full(task.output, np.nan, carrier))
            launches = pacer.bind(variant, task, operands, pacer.first_pieces(task))
            timing = pacer.submit_singly(variant, task, launches)
            result = pacer.backend.read(operands.output)
            pacer.learn(task, timing())
        if not all_finite(result):
            return "gave values that are not finite"
        at, answer = self._answer
        error = np.linalg.norm(result[at] - answer) / max(float(np.linalg.norm(answer)), 1e-2 * math.sqrt(answer.size))
        return f"gave a wrong answer (off by {error:.1%})" if error > TOLERANCE[task.precision.activations] else None
