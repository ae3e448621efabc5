"""The contract of a back end: memory, copies, and one or more variants of each operation.

Fusion, bands, budgets, probes and pacing belong to the engine, and are the same on every device.
"""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sdnet_proto.evaluate import HostTensor
from sdnet_proto.fused import FusedGroupNorm, MergeMoments, Moments
from sdnet_proto.ops import Op, Shape
from sdnet_proto.pixels import pixel_levels
from sdnet_proto.quants import QUANTS
from sdnet_proto.reports import DeviceInfo
from sdnet_proto.weights import ITEM_BYTES, Dims

ALIGNMENT = 512  # Every region's offset is a multiple of this, as NVIDIA's OpenCL driver needs for a sub-buffer.


class OutOfMemory(Exception):
    """An allocation failed, at once or at its first use."""


class KernelFailure(Exception):
    """A variant did not compile or would not launch."""


@dataclass(frozen=True)
class Precision:
    """The types that a task computes in, and the rounding that it allows."""

    activations: str  # f16, bf16 or f32
    weights: str  # the same, a 16-bit type under f32 activations, or the type of a quantised matrix
    may_round: bool = False  # a product may round its input to 8 bits
    half_sums: str = "long"  # how many terms a product may add in half precision, as in `Rounding`


@dataclass(frozen=True)
class KernelTask:
    """One operation with its shapes and types. Equal tasks share one probe."""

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
    """A range of bytes in one of the back end's buffers."""

    buffer: Any  # what `allocate` returned
    offset: int
    nbytes: int


@dataclass(frozen=True)
class Tensor:
    """A value on the device. It is dense, with its channels last and no padding.

    A task's output never overlaps its inputs.
    """

    region: BufferRegion
    shape: Shape
    dtype: str


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def all_finite(values: np.ndarray) -> bool:
    if values.dtype == np.float16:  # numpy's own test converts each value, which is ten times slower
        return bool(values.view(np.int16).max() < 0x7C00 and values.view(np.uint16).max() < 0xFC00)
    return bool(np.isfinite(values).all())


def tensor_bytes(shape: Shape, dtype: str) -> int:
    return shape.size * ITEM_BYTES[dtype]


@dataclass(frozen=True)
class Layout:
    """How a weight lies on the device. Equal weights in equal layouts are stored once."""

    name: str  # the back end's own word for the arrangement
    dtype: str
    nbytes: int
    # If it is external, a library keeps the weight in its own memory, and the region's pages are never touched.
    external: bool = False


@dataclass(frozen=True)
class Operands:
    inputs: Sequence[Tensor]
    weights: Sequence[BufferRegion]
    output: Tensor
    scratch: BufferRegion | None  # `scratch_bytes` long, with undefined content


@dataclass(frozen=True)
class Launch:
    """Queues some work without waiting for it. It may be called many times, with new contents in its operands."""

    run: Callable[[], object]
    share: float = 1.0  # the part of its task's time that it takes


class Variant(ABC):
    """One kernel, or sequence of kernels, that can run some tasks. Only `bind` may compile or touch the device."""

    name: str  # The name is unique in the back end, and stable, because probe results are stored under it.
    # --conv-direct chooses among the families direct, im2col and winograd, and --flash-attn between fused and blocked.
    family: str = ""
    half_math: bool = False  # it adds some terms in half precision
    rounds_input: bool = False  # it rounds its input to 8 bits
    expands: bool = False  # it expands a quantised matrix and then runs another variant

    @abstractmethod
    def layouts(self, task: KernelTask) -> Sequence[Layout]:
        """The layout in which it reads each of the task's weights."""

    def scratch_bytes(self, task: KernelTask) -> int:
        """The working space that the engine must provide while the task runs."""
        return 0

    def hidden_bytes(self, task: KernelTask) -> int:
        """The most that a library allocates by itself while the task runs."""
        return 0

    @abstractmethod
    def bind(self, task: KernelTask, operands: Operands, pieces: int) -> list[Launch]:
        """Cuts the work into about `pieces` launches where it can. The result must be the same for any number."""


class WeightStore(ABC):
    """Copies of streamed weights on the host, in the device's layout. The device fetches them while it computes."""

    @abstractmethod
    def keep(self, start: int, region: BufferRegion) -> None:
        """Copies a weight from the device into the store, from the byte `start` on."""

    @abstractmethod
    def prefetch(self, weights: Sequence[tuple[int, BufferRegion]]) -> Launch:
        """A launch for `record`, which waits for the weights that were last asked for and starts to fetch these."""

    @abstractmethod
    def close(self) -> None: ...


class DeviceStream(ABC):
    """Queues work without waiting for the device, so that a chain's next run is there before the last one ends.

    Its arrays are on the device. They take indexes and the four operators, with the same bits as numpy's.
    """

    @abstractmethod
    def array(self, values: np.ndarray) -> Any: ...

    @abstractmethod
    def copy_of(self, tensor: Tensor) -> Any:
        """An f32 array of what the tensor holds after the work so far."""

    @abstractmethod
    def write(self, tensor: Tensor, array: Any) -> None: ...

    @abstractmethod
    def submit(self, work: Callable[[], object]) -> Callable[[], float]:
        """Calls `work`. The result waits for that work alone, and gives the seconds that the device took."""

    @abstractmethod
    def start_reading(
        self, tensors: Sequence[Tensor], pixels: Collection[Tensor] = ()
    ) -> Callable[[], list[np.ndarray] | None]:
        """The result waits for the work so far, but for none after it. It gives what `Backend.read_results` does."""


class Backend(ABC):
    """One open device. It is used from one thread, and everything that is queued runs in order."""

    device: DeviceInfo
    kernel_version: str  # changes whenever a kernel does
    records_owner: str = ""  # If it is set, the probe records are not shared with other devices of the same name.
    # `--type auto` starts with the first of these, and takes a later one after an overflow. The last is f32.
    preferred_dtypes: tuple[str, ...] = ("f16", "f32")
    overhead_bytes: int = 0  # held by the back end itself, such as staging for `store`
    widens_weights_freely: bool = False  # f32 work costs no more from 16-bit weights than from f32 ones
    joins_swiglu: bool = False  # it runs JoinedSwiGlu
    merges_loras: bool = False  # `store` adds a weight's `change` on the device
    prefetches: bool = False  # it may give a `weight_store`
    stream: DeviceStream | None = None  # if it can queue work ahead
    threads: int | None = None  # as the user limited them
    probe_seconds: float = 20.0  # how long a graph's first load may spend on timing variants

    @abstractmethod
    def variants(self, task: KernelTask) -> Sequence[Variant]:
        """The variants that can run the task.

        The likely fastest comes first, and is used if there is no time to probe.
        """

    @abstractmethod
    def allocate(self, nbytes: int) -> Any: ...

    @abstractmethod
    def release(self, buffer: Any) -> None:
        """Gives the memory back to the system now."""

    @abstractmethod
    def store(self, region: BufferRegion, layout: Layout, weight: HostTensor) -> None:
        """Converts and arranges a weight. A streamed weight comes through here at every step, so it must be quick."""

    @abstractmethod
    def write(self, tensor: Tensor, values: np.ndarray) -> None:
        """Takes f32 or f16 values of the tensor's shape."""

    @abstractmethod
    def read(self, tensor: Tensor) -> np.ndarray:
        """Waits for queued work, and gives a copy in f32, or in f16 where that is the tensor's type."""

    def read_all(self, tensors: Sequence[Tensor]) -> list[np.ndarray]:
        """As `read`, for several tensors. A device at the end of a link gives them all in one round trip."""
        return [self.read(tensor) for tensor in tensors]

    def read_results(self, tensors: Sequence[Tensor], pixels: Collection[Tensor] = ()) -> list[np.ndarray] | None:
        """As `read_all`, but those in `pixels` come as bytes. It gives None if any value is not finite."""
        arrays = self.read_all(tensors) if tensors else []
        if not all(map(all_finite, arrays)):
            return None
        return [pixel_levels(array) if each in pixels else array for each, array in zip(tensors, arrays, strict=True)]

    def read_half(self, tensor: Tensor) -> np.ndarray:
        """As `read`, but bf16 may come as f16 too, with infinities where it does not fit."""
        return self.read(tensor)

    @abstractmethod
    def synchronize(self) -> None: ...

    def timed(self, work: Callable[[], object]) -> float:
        """Calls `work`, waits for all that is queued, and returns the seconds that the device took."""
        start = time.perf_counter()
        work()
        self.synchronize()
        return time.perf_counter() - start

    @abstractmethod
    def free_bytes(self) -> int | None:
        """Free device memory, or None if the driver does not say or the memory is the host's."""

    @abstractmethod
    def peak_bytes(self) -> int:
        """The most held at once since `reset_peak`, as measured, hidden allocations included."""

    @abstractmethod
    def reset_peak(self) -> None: ...

    def record(self, launches: Sequence[Launch]) -> Callable[[], object]:
        """A function that queues all the launches as one submission.

        Each of them has run before. Recording them need not run them.
        """

        def submit() -> None:
            for launch in launches:
                launch.run()

        return submit

    def weight_store(self, nbytes: int) -> WeightStore | None:
        """A store for streamed weights, if the back end prefetches and the host can spare the memory."""
        return None

    def cap(self, nbytes: int) -> None:  # noqa: B027
        """Where a library allocates by itself, this makes it fail rather than hold more than `nbytes` in all."""

    def is_out_of_memory(self, error: Exception) -> bool:
        """Whether an exception from any method or launch means that memory ran out."""
        return isinstance(error, OutOfMemory | MemoryError)

    def is_fatal(self, error: Exception) -> bool:
        """Whether the error has left the device unusable for the rest of this process."""
        return False


@dataclass(eq=False)
class QueuedWork:
    """Some work that was handed to a self-paced back end. The back end fills in its time as it finishes."""

    name: str = ""  # of the variant, if the work is one variant's alone
    failure: Callable[[str], Exception] = KernelFailure  # makes the error for the next wait to raise, if the work fails
    seconds: float = 0.0  # on the device
    unfinished: int = 0  # the number of its submissions that the device has not finished


class SelfPacedBackend(Backend):
    """A device at the end of a link, where every wait costs a round trip.

    It takes many submissions at once, times each by its own clock, and rests between them as its user wishes.
    """

    @abstractmethod
    def report_to(self, pace: Callable[[float], None]) -> None:
        """Has `pace` called often during any wait, as `Observer.pace` is. If it cancels, the queued work is dropped."""

    @abstractmethod
    def queue(self, work: Callable[[], object], queued: QueuedWork) -> None:
        """Calls `work`, and counts what it submits as a part of `queued`. It does not wait for the device."""

    @abstractmethod
    def flush(self) -> None:
        """Lets the device start on what is queued, without waiting for it."""

    def timed(self, work: Callable[[], object]) -> float:
        queued = QueuedWork()
        self.queue(work, queued)
        self.synchronize()
        return queued.seconds
