"""What each kind of device would be asked to run for full-size models, held to that device's limits."""

import re
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pyopencl as cl
import pytest

from sdnet.families.sd.synthetic import synthetic_model
from sdnet.families.sd.unet import unet
from sdnet.networks import vae_decode
from sdnet_kernels.backend import BufferRegion, KernelTask, Operands, Precision, Tensor, tensor_bytes
from sdnet_kernels.opencl.programs import program_source
from sdnet_kernels.portable.calls import SCRATCH_LIMIT, Texels
from sdnet_kernels.portable.choices import variants
from sdnet_proto.fused import FusedAttention, FusedConv
from sdnet_proto.fusion import fuse, merge_siblings
from sdnet_proto.graph import Builder
from sdnet_proto.weights import ITEM_BYTES
from support.kernel_cases import cases, make_task
from support.opencl_devices import ADRENO, AVX2, CARD, FULL, HALF, MALI, TENSOR_CARD, posing_as

DEVICES = {"adreno": ADRENO, "mali": MALI, "card": CARD, "tensor-card": TENSOR_CARD, "cpu": AVX2}


@cache
def real_tasks(precision):
    model, b = synthetic_model("sd15"), Builder("all")
    latent = b.input("latent", (1, 64, 64, 4))
    noise = unet(b, model.unet, latent, b.input("time", (1, 1, 1, 320)), b.input("text", (2, 77, 1, 768)))
    nodes = merge_siblings(fuse(b.finish(noise=noise, picture=vae_decode(b, model.vae, latent))), 1 << 28).nodes
    found = {
        KernelTask(
            n.op, tuple(nodes[i].shape for i in n.inputs), tuple(w.shape for w in n.weights), n.shape, precision
        ): None
        for n in nodes
        if n.inputs
    }
    return [*found, *cases(precision).values()]


def planned_calls(variant, task):
    def tensor(shape, dtype):
        return Tensor(BufferRegion("tensor", 0, tensor_bytes(shape, dtype)), shape, dtype)

    inputs = [tensor(shape, task.input_dtype(position)) for position, shape in enumerate(task.inputs)]
    weights = [BufferRegion("weight", 0, layout.nbytes) for layout in variant.layouts(task)]
    scratch = BufferRegion("scratch", 0, variant.scratch_bytes(task))
    return variant.calls(task, Operands(inputs, weights, tensor(task.output, task.output_dtype), scratch))


@pytest.mark.parametrize("precision", [HALF, Precision("f32", "bf16")], ids=["f16", "f32"])
@pytest.mark.parametrize("device", DEVICES)
def test_every_offer_is_within_the_limits(device, precision):
    traits = DEVICES[device]
    for task in real_tasks(precision):
        offered = variants(SimpleNamespace(traits=traits), task)
        assert 1 <= len(offered) == len({variant.name for variant in offered}) <= 7
        assert len({tuple(variant.layouts(task)) for variant in offered}) == 1
        for variant in offered:
            assert variant.scratch_bytes(task) <= SCRATCH_LIMIT
            for call in planned_calls(variant, task):
                assert call.group <= traits.max_group and 0 < call.count * max(call.group, 1) < 2**31
                for texels in (argument for argument in call.arguments if isinstance(argument, Texels)):
                    assert texels.region.nbytes <= 4 * ITEM_BYTES[texels.dtype] * traits.image_texels


@pytest.mark.parametrize("device", DEVICES)
def test_both_settings_of_each_flag_can_be_obeyed(device):
    for task in real_tasks(HALF):
        families = {variant.family for variant in variants(SimpleNamespace(traits=DEVICES[device]), task)}
        if isinstance(task.op, FusedConv) and task.weights[0][-1] > 1:
            assert families > {"direct"}, task
        if isinstance(task.op, FusedAttention) and task.op.width // task.op.heads in (40, 64, 80, 160):
            assert families == {"fused", "blocked"}, task


def test_phone_kernels_fit_32_kib_of_local_memory_and_are_portable():
    runtime = posing_as(ADRENO).runtime
    calls = {
        (call.program, call.kernel): call
        for task in real_tasks(HALF)
        for variant in variants(runtime, task)
        for call in planned_calls(variant, task)
    }
    for call in calls.values():
        assert not re.search(r"sub_group|\basm|atomic_|\bdouble\b", program_source(call.program, ADRENO))
        if call.group and not dict(call.program.macros).get("ACTIVATED"):
            kernel = cl.Kernel(runtime.compiler.build(call.program, runtime.traits), call.kernel)
            assert 0 < kernel.get_work_group_info(cl.kernel_work_group_info.LOCAL_MEM_SIZE, runtime.device) <= 32768


@pytest.mark.parametrize("device", DEVICES)
def test_a_huge_attention_needs_no_more_scratch(device):
    task = make_task(FusedAttention(1, False, 512), [(1, 256, 256, 512)] * 3, [], FULL)
    sizes = [variant.scratch_bytes(task) for variant in variants(SimpleNamespace(traits=DEVICES[device]), task)]
    assert sizes and max(sizes) <= SCRATCH_LIMIT


@pytest.mark.parametrize("weights", ["f16", "q4_0"])
@pytest.mark.parametrize("device", ["adreno", "card"])
def test_the_networks_mark_decides_on_half_precision_sums(device, weights):
    def sums_in_half(half_sums):
        """The offered variants that add in half precision, and their task."""
        precision = replace(HALF, weights=weights, half_sums=half_sums)
        task = make_task(FusedConv(), [(1, 512, 1, 512)], [(512, 512, 1, 1)], precision)
        offered = variants(SimpleNamespace(traits=DEVICES[device]), task)
        assert offered and all(each.half_math == each.name.endswith("-half") for each in offered)
        return [each for each in offered if each.half_math], task

    assert not sums_in_half("none")[0]
    assert sums_in_half("long")[0]
    if weights == "f16":
        for half_sums, terms in (("long", 64), ("short", 16)):
            in_half, task = sums_in_half(half_sums)
            macros = [dict(planned_calls(each, task)[0].program.macros) for each in in_half]
            assert {each["HALF_TERMS"] for each in macros if "HALF_TERMS" in each} == {terms}
