"""All that a back end supplies: memory, copies and one or more ways to run each operation.

Fusion, bands, budgets, probes and pacing are the engine's, and the same on every device.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sdnet_proto.evaluate import HostTensor
from sdnet_proto.fused import FusedGroupNorm, MergeMoments, Moments
from sdnet_proto.ops import Op, Shape
from sdnet_proto.quants import QUANTS
from sdnet_proto.reports import DeviceInfo
from sdnet_proto.weights import ITEM_BYTES, Dims

ALIGNMENT = 512  # of every region's offset; NVIDIA's OpenCL driver asks this much of a sub-buffer


class OutOfMemory(Exception):
    """An allocation failed, at once or at its first use."""


class KernelFailure(Exception):
    """A variant did not compile or would not launch."""


@dataclass(frozen=True)
class Precision:
    activations: str  # f16, bf16 or f32
    weights: str  # the same, a 16-bit type under f32 activations, or the type of a quantised matrix
    may_round: bool = False  # a product may round its input to 8 bits
    half_sums: str = "long"  # how many terms a product may add in half precision, as in `Rounding`


@dataclass(frozen=True)
class KernelTask:
    """One operation at its shapes. Equal tasks share one probe."""

    op: Op
    inputs: tuple[Shape, ...]
    weights: tuple[Dims, ...]
    output: Shape
    precision: Precision

    @property
    def flops(self) -> int:
        return self.op.flops(self.inputs, self.weights, self.output)

    @property
    def is_quantised(self) -> bool:
        return self.precision.weights in QUANTS

    def input_dtype(self, position: int) -> str:
        moments = isinstance(self.op, MergeMoments) or (isinstance(self.op, FusedGroupNorm) and position == 1)
        return "f32" if moments else self.precision.activations

    @property
    def output_dtype(self) -> str:
        return "f32" if isinstance(self.op, Moments | MergeMoments) else self.precision.activations


@dataclass(frozen=True)
class BufferRegion:
    buffer: Any  # what `allocate` returned
    offset: int
    nbytes: int


@dataclass(frozen=True)
class Tensor:
    """Dense and channels last, with no padding. A task's output never overlaps its inputs."""

    region: BufferRegion
    shape: Shape
    dtype: str


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def tensor_bytes(shape: Shape, dtype: str) -> int:
    return shape.size * ITEM_BYTES[dtype]


@dataclass(frozen=True)
class Layout:
    """How a weight lies on the device. Equal weights in equal layouts are stored once."""

    name: str  # the back end's own word for the arrangement
    dtype: str
    nbytes: int
    # A library keeps the weight in memory of its own, and the region only stands for it, its pages untouched.
    external: bool = False


@dataclass(frozen=True)
class Operands:
    inputs: Sequence[Tensor]
    weights: Sequence[BufferRegion]
    output: Tensor
    scratch: BufferRegion | None  # `scratch_bytes` of undefined content


@dataclass(frozen=True)
class Launch:
    """Queues some work without waiting for it. It may be called many times, with new contents in its operands."""

    run: Callable[[], object]
    share: float = 1.0  # of its task's time


class Variant(ABC):
    """One way to run some tasks. Only `bind` may compile or touch the device."""

    name: str  # unique in its back end, and stable: probe results and bars are kept under it
    # What --conv-direct and --flash-attn choose among: direct, im2col or winograd; fused or blocked.
    family: str = ""
    half_math: bool = False  # it adds some terms in half precision
    rounds_input: bool = False  # it rounds its input to 8 bits
    expands: bool = False  # it expands a quantised matrix and then runs another variant

    @abstractmethod
    def layouts(self, task: KernelTask) -> Sequence[Layout]:
        """One for each weight."""

    def scratch_bytes(self, task: KernelTask) -> int:
        """Working space that the engine plans for it."""
        return 0

    def hidden_bytes(self, task: KernelTask) -> int:
        """The most that a library allocates by itself while the task runs."""
        return 0

    @abstractmethod
    def bind(self, task: KernelTask, operands: Operands, pieces: int) -> list[Launch]:
        """Cut the work into about `pieces` launches where it can be cut, with the same result for any number."""


class WeightStore(ABC):
    """The host's copies of streamed weights as they lie on the device, which it fetches while it computes."""

    @abstractmethod
    def keep(self, start: int, region: BufferRegion) -> None:
        """Copies a stored weight to here, from the byte `start` on."""

    @abstractmethod
    def prefetch(self, weights: Sequence[tuple[int, BufferRegion]]) -> Launch:
        """For `record`. It waits for the weights that were last asked for, and starts on these."""

    @abstractmethod
    def close(self) -> None: ...


class Backend(ABC):
    """Used from one thread. Everything queued runs in order."""

    device: DeviceInfo
    kernel_version: str  # changes whenever a kernel does
    preferred_dtypes: tuple[str, ...] = ("f16", "f32")  # what `auto` chooses among and widens through; ends in f32
    overhead_bytes: int = 0  # held by the back end itself, such as staging for `store`
    widens_weights_freely: bool = False  # f32 work costs no more from 16-bit weights than from f32 ones
    joins_swiglu: bool = False  # it runs JoinedSwiGlu
    prefetches: bool = False  # it may give a `weight_store`
    threads: int | None = None  # as the user limited them
    probe_seconds: float = 20.0  # how long a graph's first load may spend on timing variants

    @abstractmethod
    def variants(self, task: KernelTask) -> Sequence[Variant]:
        """Those that can run the task, the likely fastest first: it is used where there was no time to probe."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Any: ...

    @abstractmethod
    def release(self, buffer: Any) -> None:
        """Give the memory back to the system now."""

    @abstractmethod
    def store(self, region: BufferRegion, layout: Layout, weight: HostTensor) -> None:
        """Convert and arrange a weight. A streamed weight comes through here at every step, so it must be quick."""

    @abstractmethod
    def write(self, tensor: Tensor, values: np.ndarray) -> None:
        """Takes f32 or f16 values of the tensor's shape."""

    @abstractmethod
    def read(self, tensor: Tensor) -> np.ndarray:
        """Waits for queued work, and gives a copy in f32, or in f16 where that is the tensor's type."""

    def read_half(self, tensor: Tensor) -> np.ndarray:
        """As `read`, but bf16 may come as f16 too, with infinities where it does not fit."""
        return self.read(tensor)

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def free_bytes(self) -> int | None:
        """Free device memory, or None if the driver does not say or the memory is the host's."""

    @abstractmethod
    def peak_bytes(self) -> int:
        """The most held at once since `reset_peak`, as measured, hidden allocations included."""

    @abstractmethod
    def reset_peak(self) -> None: ...

    def record(self, launches: Sequence[Launch]) -> Callable[[], object]:
        """One submission that queues all the launches. They have each run before. Recording need not run them."""

        def submit() -> None:
            for launch in launches:
                launch.run()

        return submit

    def weight_store(self, nbytes: int) -> WeightStore | None:
        """If the host can spare the memory."""
        return None

    def cap(self, nbytes: int) -> None:  # noqa: B027
        """Where a library allocates by itself, make it fail rather than hold more than this in all."""

    def is_out_of_memory(self, error: Exception) -> bool:
        """Whether an exception from any method or launch means that memory ran out."""
        return isinstance(error, OutOfMemory | MemoryError)

    def is_fatal(self, error: Exception) -> bool:
        """Whether the error has left the device unusable for the rest of this process."""
        return False
