"""One device's queue: it turns kernel calls into launches whose arguments are bound once."""

from __future__ import annotations

import logging
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import pyopencl as cl
from pyopencl import invoker

from sdnet_kernels.backend import KernelFailure, Launch, OutOfMemory, Region
from sdnet_kernels.opencl.calls import Argument, Call, Texels, ceil_div, round_up, spans
from sdnet_kernels.opencl.context import create_context
from sdnet_kernels.opencl.programs import Compiler, Program, program
from sdnet_kernels.opencl.traits import Traits, read_traits
from sdnet_proto.weights import ITEM_BYTES

# Drivers that allocate lazily report any of these at a buffer's first use.
MEMORY_CODES = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_RESOURCES,
    cl.status_code.OUT_OF_HOST_MEMORY,
)
_INT, _FLOAT = struct.Struct("i").pack, struct.Struct("f").pack
log = logging.getLogger(__name__)

# With its disk cache off, pyopencl would compile a Python function for each of a graph's thousands of kernel objects.
if generate := getattr(invoker, "_generate_enqueue_and_set_args_module", None):
    invoker._generate_enqueue_and_set_args_module = cache(generate)


@dataclass(eq=False)
class Buffer:
    memory: Any
    nbytes: int
    # Images and sub-buffers keep their parent's memory alive, so they are released with it.
    views: dict[tuple[int, int, str], Any] = field(default_factory=dict)
    released: bool = False


class Runtime:
    def __init__(self, device: Any, traits: Traits | None = None) -> None:
        self.device = device
        self.context = create_context(device)
        self.queue = cl.CommandQueue(self.context, device)
        self.compiler = Compiler(self.context, device)
        self._reused: dict[tuple[Program, str], Any] = {}
        self.traits = traits or self._confirmed(read_traits(device))

    def _confirmed(self, traits: Traits) -> Traits:
        if traits.half_prelude:
            try:
                self.compiler.build(program("half_trial", LANES=4), traits)
            except KernelFailure as error:
                log.info("%s has no half arithmetic: %s", self.device.name, error)
                return replace(traits, half_prelude="", half_images=False, half_denormals=False)
        return traits

    def bind(self, calls: Sequence[Call], pieces: int) -> list[Launch]:
        whole = sum(call.cost for call in calls)
        try:
            return [launch for call in calls for launch in self._cut(call, call.cost / whole, pieces)]
        except cl.Error as error:
            raise _translated(error, calls[-1].kernel) from error

    def run_once(self, call: Call) -> None:
        """Queue independent items without making a kernel object for them, which takes longer than a small upload."""
        key = (call.program, call.kernel)
        try:
            if key not in self._reused:
                self._reused[key] = cl.Kernel(self.compiler.build(call.program, self.traits), call.kernel)
            kernel = self._reused[key]
            group = self._group_size(kernel, call)
            self._set_arguments(kernel, (0, call.count, *call.arguments))
        except cl.Error as error:
            raise _translated(error, call.kernel) from error
        self._launcher(kernel, call, round_up(call.count, group), group)()

    def _cut(self, call: Call, share: float, pieces: int) -> list[Launch]:
        built = self.compiler.build(call.program, self.traits)
        kernel = cl.Kernel(built, call.kernel)
        group = self._group_size(kernel, call)
        size = ceil_div(call.count, max(1, round(pieces * share)))
        launches = []
        for first, count in spans(call.count, size if call.group else round_up(size, group)):
            kernel = cl.Kernel(built, call.kernel) if first else kernel
            self._set_arguments(kernel, (first, first + count, *call.arguments))
            threads = count * group if call.group else round_up(count, group)
            launches.append(Launch(self._launcher(kernel, call, threads, group), share * count / call.count))
        return launches

    def _group_size(self, kernel: Any, call: Call) -> int:
        """A kernel that needs many registers may be allowed far fewer threads than its device."""
        allowed = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self.device)
        if call.group > allowed:
            raise KernelFailure(f"{call.kernel} needs {call.group} threads in a group, and the driver allows {allowed}")
        if call.group:
            return call.group
        # Always the same for a kernel, as PoCL compiles it again for each size.
        wanted = (1 if call.heavy else 32) if self.traits.on_cpu else 128
        return min(wanted, 1 << min(allowed, self.traits.max_group).bit_length() - 1)

    def _set_arguments(self, kernel: Any, arguments: Sequence[Argument]) -> None:
        values: list[Any] = []
        for argument in arguments:
            if isinstance(argument, Region):
                values += argument.buffer.memory, _INT(argument.offset)
            elif isinstance(argument, Texels):
                image, texel = self._image(argument)
                values += image, _INT(texel)
            else:
                values.append(_FLOAT(argument) if isinstance(argument, float) else _INT(argument))
        for index, value in enumerate(values):
            (kernel._set_arg_buf if isinstance(value, bytes) else kernel.set_arg)(index, value)

    def _image(self, texels: Texels) -> tuple[Any, int]:
        """An image that covers the region, and the region's first texel in it."""
        region, buffer = texels.region, texels.region.buffer
        texel_bytes = 4 * ITEM_BYTES[texels.dtype]
        start, end = 0, buffer.nbytes
        if end // texel_bytes > self.traits.image_texels:
            start = region.offset - region.offset % (self.device.mem_base_addr_align // 8)
            end = region.offset + region.nbytes
        key = (start, end, texels.dtype)
        if key not in buffer.views:
            memory = buffer.memory
            if end - start < buffer.nbytes:
                if (start, end, "") not in buffer.views:
                    buffer.views[start, end, ""] = memory.get_sub_region(start, end - start)
                memory = buffer.views[start, end, ""]
            channel = cl.channel_type.HALF_FLOAT if texels.dtype == "f16" else cl.channel_type.FLOAT
            layout = cl.ImageFormat(cl.channel_order.RGBA, channel)
            shape = ((end - start) // texel_bytes,)
            buffer.views[key] = cl.create_image(self.context, cl.mem_flags.READ_ONLY, layout, shape, buffer=memory)
        return buffer.views[key], (region.offset - start) // texel_bytes

    def _launcher(self, kernel: Any, call: Call, threads: int, group: int) -> Callable[[], None]:
        """A kernel does not keep its buffers alive. The launch does, through `call`."""
        queue, grid, local, enqueue = self.queue, (threads,), (group,), cl.enqueue_nd_range_kernel

        def launch() -> None:
            try:
                enqueue(queue, kernel, grid, local)
            except cl.Error as error:
                raise _translated(error, call.kernel) from error

        return launch


def _translated(error: Any, kernel: str) -> Exception:
    return OutOfMemory(str(error)) if error.code in MEMORY_CODES else KernelFailure(f"{kernel}: {error}")
