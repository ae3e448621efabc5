"""Run by test_intel_runtime.py, with Intel's processor runtime as the only driver."""

import sys
from types import SimpleNamespace

import numpy as np
import pyopencl as cl

from sdnet_kernels.engine import Engine
from sdnet_kernels.opencl.traits import KHRONOS_DOT
from sdnet_proto.evaluate import local_bytes
from sdnet_proto.fused import FusedAttention, FusedConv
from sdnet_proto.reports import LoadOptions
from support import opencl_devices
from support.faults import Listener
from support.kernel_cases import SAME, cases, check, make_task, rounding_task
from support.opencl_devices import FULL, HALF, posing_as
from support.random_graphs import inputs_for, small_unet
from support.torch_oracle import relative_error, run_graph

DEEP = make_task(FusedConv(padding=SAME), [(1, 3, 3, 2560)], [(32, 2560, 3, 3), (32,)], HALF)
QUANTISED = rounding_task("q4_0", "f16", 21, 44, 96)
NAMES = ["conv-shift", "conv-upsample-odd", "conv-to-pixels", "linear-vector", "linear-geglu", "attention-40"]


def extent(memory):
    """The buffer in which a memory object lies, with its start and end there."""
    if isinstance(memory, cl.Image):
        memory = memory.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)
    whole = memory.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT) or memory
    return whole.int_ptr, memory.offset, memory.offset + memory.size


def forbid_overlaps(runtime):
    """OpenCL defines only reading for memory objects that overlap, and a product writes its third."""
    set_arguments = runtime._set_arguments

    def inspect(*values):
        if any(isinstance(value, cl.Image) for value in values):
            x, w, (buffer, start, end), *rest = (extent(each) for each in values if isinstance(each, cl.MemoryObject))
            assert all(other[0] != buffer or other[1] >= end or start >= other[2] for other in (x, w, *rest))
            print("an image beside its kernel's output", x[0] == buffer)

    def spying(kernel, arguments, *rest):
        set_arguments(SimpleNamespace(set_scalar_arg_dtypes=len, set_args=inspect), arguments, *rest)
        set_arguments(kernel, arguments, *rest)

    runtime._set_arguments = spying


def main(phone):
    backend = posing_as(getattr(opencl_devices, phone))
    print("driver", backend.device.driver)
    print("dot products of its own", backend.runtime.traits.dot_prelude == KHRONOS_DOT)
    forbid_overlaps(backend.runtime)
    for variant in backend.variants(DEEP)[:2]:
        variant.room = 0  # so that no split shortens the sums
        check(backend, DEEP, variant)
    others = [task for task in cases(HALF).values() if not isinstance(task.op, FusedConv | FusedAttention)]
    for task in (DEEP, *others, *(cases(HALF)[name] for name in NAMES), cases(FULL)["conv-shift"], QUANTISED):
        for variant in backend.variants(task):
            assert np.array_equal(check(backend, task, variant), check(backend, task, variant, pieces=3)), variant.name
            print("ran", variant.name)

    # In a whole graph, the images lie in the buffers that the kernels write.
    graph, listener = small_unet(), Listener()
    inputs = inputs_for(graph)
    outputs = Engine(backend, listener).run(graph, local_bytes, LoadOptions("f16"), inputs)
    assert relative_error(outputs["y"], run_graph(graph, inputs)["y"]) < 1e-2
    assert not listener.warnings and any("-images-half" in text for text in listener.decisions)
    for program, traits in backend.runtime.compiler._built:
        macros = dict(program.macros)
        if all(macros.get(name) for name in ("IMAGES", "HALF_IMAGES", "HALF_MATH")):
            print("read_imageh", "cl_khr_fp16" in traits.half_prelude)


if __name__ == "__main__":
    main(sys.argv[1])
