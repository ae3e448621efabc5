"""The context and the queue of one device. The runtime turns kernel calls into launches with bound arguments."""

from __future__ import annotations

import ctypes
import logging
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np
import pyopencl as cl

from sdnet_kernels.backend import ALIGNMENT, BufferRegion, KernelFailure, Launch, OutOfMemory
from sdnet_kernels.opencl.programs import ProgramCompiler
from sdnet_kernels.opencl.traits import is_processor, read_traits
from sdnet_kernels.portable.calls import Argument, KernelCall, KernelProgram, Texels, program, round_up
from sdnet_kernels.portable.traits import Traits
from sdnet_proto.weights import ITEM_BYTES

CONTEXT_PLATFORM = 0x1084
PRIORITY_HINT_QCOM, PRIORITY_LOW_QCOM = 0x40C9, 0x40CC

# Drivers that allocate lazily report any of these at a buffer's first use.
MEMORY_CODES = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_RESOURCES,
    cl.status_code.OUT_OF_HOST_MEMORY,
)
_COPIES_IN_FLIGHT = 4
_INT = np.dtype(np.int32)
_FLOAT = np.dtype(np.float32)
log = logging.getLogger(__name__)

# With its disk cache off, pyopencl would compile a Python function for each of a graph's thousands of kernel objects.
# This is private to pyopencl, and only saves time.
with suppress(ImportError, AttributeError):
    from pyopencl import invoker

    invoker._generate_enqueue_and_set_args_module = cache(invoker._generate_enqueue_and_set_args_module)


def limit_threads(device: Any, threads: int | None) -> Any:
    """The part of a processor that has `threads` cores, where its driver can divide it."""
    if not threads or not is_processor(device) or threads >= device.max_compute_units:
        return device
    try:
        return device.create_sub_devices([cl.device_partition_property.EQUALLY, threads])[0]
    except cl.Error as error:
        log.warning("%s cannot be limited to %d threads: %s", device.name, threads, error)
        return device


def create_context(device: Any) -> Any:
    """Opens the device. On Adreno it asks for low priority, so that the phone's screen does not lag."""
    if "cl_qcom_priority_hint" in device.extensions.split():
        try:
            return context_with(device, [PRIORITY_HINT_QCOM, PRIORITY_LOW_QCOM])
        except (OSError, AttributeError) as error:
            log.warning("the GPU runs at normal priority, which may make the screen lag: %s", error)
    return cl.Context([device])


def context_with(device: Any, properties: list[int]) -> Any:
    """Creates a context with these properties.

    pyopencl refuses properties that it does not know, so this calls the library that pyopencl is linked to.
    """
    create = ctypes.CDLL(cl._cl.__file__).clCreateContext
    create.restype = ctypes.c_void_p
    listed = [CONTEXT_PLATFORM, device.platform.int_ptr, *properties, 0]
    status = ctypes.c_int32()
    handle = create(
        (ctypes.c_ssize_t * len(listed))(*listed),
        ctypes.c_uint32(1),
        (ctypes.c_ssize_t * 1)(device.int_ptr),
        None,
        None,
        ctypes.byref(status),
    )
    if status.value or not handle:
        raise OSError(f"clCreateContext answered {status.value}")
    # Android tags the top byte of pointers, and pyopencl takes them as signed.
    return cl.Context.from_int_ptr(ctypes.c_ssize_t(handle).value, retain=False)


@dataclass(eq=False)
class OpenClBuffer:
    memory: Any
    nbytes: int
    # Images and sub-buffers keep their parent's memory alive, so they are released with it.
    views: dict[tuple[int, int, str], Any] = field(default_factory=dict)
    released: bool = False


class OpenClRuntime:
    def __init__(self, device: Any, traits: Traits | None = None) -> None:
        self.device = device
        self.context = create_context(device)
        self.queue = cl.CommandQueue(self.context, device)
        self.compiler = ProgramCompiler(self.context, device)
        self._reused: dict[tuple[KernelProgram, str], Any] = {}
        # An event keeps its host memory alive, and waits for its copy when it is dropped.
        self.in_flight: deque[Any] = deque(maxlen=_COPIES_IN_FLIGHT)
        self.traits = traits or self._confirmed(read_traits(device))
        if self.traits.image_texels and not self._makes_images():
            self.traits = replace(self.traits, image_texels=0)

    def _makes_images(self) -> bool:
        """OpenCL allows an image over a sub-buffer, but does not test for it, and PoCL refuses."""
        try:
            buffer = OpenClBuffer(cl.Buffer(self.context, cl.mem_flags.READ_WRITE, 2 * ALIGNMENT), 2 * ALIGNMENT)
            self._image(Texels(BufferRegion(buffer, ALIGNMENT, ALIGNMENT), "f16"))
        except cl.Error as error:
            log.debug("%s makes no image over a part of a buffer: %s", self.device.name, error)
            return False
        return True

    def _confirmed(self, traits: Traits) -> Traits:
        """The traits without the features that the device claims but cannot use."""
        if traits.half_prelude and not self._compiles(program("half_trial", LANES=4), traits, "half arithmetic"):
            traits = replace(traits, half_prelude="", half_images=False, half_denormals=False)
        if traits.dot_prelude and not self._compiles(program("dot_trial", LANES=4, DOTS=1), traits, "dot products"):
            traits = replace(traits, dot_prelude="")
        if traits.mma_prelude and not self._multiplies_matrices(traits):
            traits = replace(traits, mma_prelude="")
        return traits

    def _multiplies_matrices(self, traits: Traits) -> bool:
        """NVIDIA does not promise that its assembly works in OpenCL, so the trial is run as well as compiled."""
        trial = program("mma_trial", LANES=4, MMA=1)
        if not self._compiles(trial, traits, "tensor cores"):
            return False
        matrix = (np.arange(256) ** 2 % 23 - 11).reshape(16, 16)
        expected = (matrix @ matrix)[:, np.arange(8) ^ 2]
        result = np.zeros(expected.shape, np.float16)
        try:
            flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
            source = cl.Buffer(self.context, flags, hostbuf=matrix.astype(np.float16))
            target = cl.Buffer(self.context, flags, hostbuf=result)
            kernel = cl.Kernel(self.compiler.build(trial, traits), "mma_trial")
            zero = np.int32(0)
            kernel(self.queue, (32,), (32,), zero, np.int32(1), source, zero, target, zero)
            cl.enqueue_copy(self.queue, result, target)
        except cl.Error as error:
            log.info("%s has no tensor cores: %s", self.device.name, error)
            return False
        if not np.array_equal(result, expected):
            log.info("%s has no tensor cores: their trial gave a wrong answer", self.device.name)
            return False
        return True

    def _compiles(self, trial: KernelProgram, traits: Traits, what: str) -> bool:
        try:
            self.compiler.build(trial, traits)
        except KernelFailure as error:
            log.info("%s has no %s: %s", self.device.name, what, error)
            return False
        return True

    def bind(self, calls: Sequence[KernelCall], pieces: int) -> list[Launch]:
        whole = sum(call.cost for call in calls)
        try:
            return [launch for call in calls for launch in self._cut(call, call.cost / whole, pieces)]
        except cl.Error as error:
            raise _translated(error, calls[-1].kernel) from error

    def stage(self, staging: BufferRegion, blocks: np.ndarray, key: str) -> None:
        memory = staging.buffer.memory
        for index, block in enumerate(blocks):
            offset = staging.offset + index * block.nbytes
            data = np.ascontiguousarray(block)
            self.in_flight.append(cl.enqueue_copy(self.queue, memory, data, dst_offset=offset, is_blocking=False))

    def run_once(self, call: KernelCall) -> None:
        """Queues a call of independent items on a reused kernel object.

        Making a new one takes longer than a small upload.
        """
        key = (call.program, call.kernel)
        try:
            if new := key not in self._reused:
                self._reused[key] = cl.Kernel(self.compiler.build(call.program, self.traits), call.kernel)
            kernel = self._reused[key]
            group = self._group_size(kernel, call)
            self._set_arguments(kernel, (0, call.count, *call.arguments), new)
        except cl.Error as error:
            raise _translated(error, call.kernel) from error
        self._launcher(kernel, call, round_up(call.count, group), group)()

    def _cut(self, call: KernelCall, share: float, pieces: int) -> list[Launch]:
        built = self.compiler.build(call.program, self.traits)
        kernel = cl.Kernel(built, call.kernel)
        group = self._group_size(kernel, call)
        launches = []
        for first, count in call.cut(round(pieces * share), group):
            kernel = cl.Kernel(built, call.kernel) if first else kernel
            self._set_arguments(kernel, (first, first + count, *call.arguments))
            threads = count * group if call.group else round_up(count, group)
            launches.append(Launch(self._launcher(kernel, call, threads, group), share * count / call.count))
        return launches

    def _group_size(self, kernel: Any, call: KernelCall) -> int:
        """A kernel that needs many registers may be allowed far fewer threads than its device."""
        allowed = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self.device)
        if call.group > allowed:
            raise KernelFailure(f"{call.kernel} needs {call.group} threads in a group, and the driver allows {allowed}")
        if call.group:
            return call.group
        # Always the same for a kernel, as PoCL compiles it again for each size.
        wanted = (1 if call.heavy else 32) if self.traits.on_cpu else 128
        return min(wanted, 1 << min(allowed, self.traits.max_group).bit_length() - 1)

    def _set_arguments(self, kernel: Any, arguments: Sequence[Argument], new: bool = True) -> None:
        # OpenCL leaves it undefined to write a buffer while reading an image over it, or to use a buffer beside its
        # own sub-buffer, even at other addresses. Sub-buffers that do not overlap are sound.
        apart = any(isinstance(argument, Texels) for argument in arguments)
        values: list[Any] = []
        types: list[np.dtype | None] = []
        # Not every driver takes a null buffer, so the first region stands in for an absent tensor.
        first = next(argument for argument in arguments if isinstance(argument, BufferRegion | Texels))
        stand_in = first.region if isinstance(first, Texels) else first
        for given in arguments:
            argument = stand_in if given is None else given
            if isinstance(argument, Texels):
                values.append(self._image(argument))
                types.append(None)
            elif isinstance(argument, BufferRegion):
                values += (_sub_buffer(argument), 0) if apart else (argument.buffer.memory, argument.offset)
                types += None, _INT
            else:
                values.append(argument)
                types.append(_FLOAT if isinstance(argument, float) else _INT)
        if new:
            kernel.set_scalar_arg_dtypes(types)
        kernel.set_args(*values)

    def _image(self, texels: Texels) -> Any:
        region = texels.region
        views = texels.region.buffer.views
        key = (region.offset, region.nbytes, texels.dtype)
        if key not in views:
            channel = cl.channel_type.HALF_FLOAT if texels.dtype == "f16" else cl.channel_type.FLOAT
            layout = cl.ImageFormat(cl.channel_order.RGBA, channel)
            shape = (region.nbytes // (4 * ITEM_BYTES[texels.dtype]),)
            memory = _sub_buffer(region)
            views[key] = cl.create_image(self.context, cl.mem_flags.READ_ONLY, layout, shape, buffer=memory)
        return views[key]

    def _launcher(self, kernel: Any, call: KernelCall, threads: int, group: int) -> Callable[[], None]:
        """A function that queues the kernel. It holds `call`, because a kernel does not keep its buffers alive."""
        queue = self.queue
        grid = (threads,)
        local = (group,)
        enqueue = cl.enqueue_nd_range_kernel

        def launch() -> None:
            try:
                enqueue(queue, kernel, grid, local)
            except cl.Error as error:
                raise _translated(error, call.kernel) from error

        return launch


def _sub_buffer(region: BufferRegion) -> Any:
    views = region.buffer.views
    key = (region.offset, region.nbytes, "")
    if key not in views:
        views[key] = region.buffer.memory.get_sub_region(region.offset, region.nbytes)
    return views[key]


def _translated(error: Any, kernel: str) -> Exception:
    return OutOfMemory(str(error)) if error.code in MEMORY_CODES else KernelFailure(f"{kernel}: {error}")
