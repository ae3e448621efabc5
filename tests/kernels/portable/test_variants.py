"""Every operation and variant against torch, in OpenCL and in WGSL."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sdnet_kernels.backend import Precision
from sdnet_kernels.portable.attention import AttentionTile, TiledAttention, WideAttention
from sdnet_kernels.portable.convolution import DirectConv
from sdnet_kernels.portable.gemm import RegisterGemm, TiledGemm
from sdnet_kernels.portable.quantised import DecodingGemm, IntegerProduct
from sdnet_proto.fused import FUSED_ACTIVATIONS, FusedAttention, FusedConv
from sdnet_proto.quants import QUANTS
from support.kernel_cases import SAME, cases, check, make_task, offered, quantised_task, rounding_task
from support.opencl_devices import ADRENO, AVX2, CARD, FULL, HALF, TENSOR_CARD, posing_as
from support.webgpu_devices import webgpu_as

NAMES = list(cases(HALF))
EVERY_KIND = {
    "opencl-card": partial(posing_as, CARD),
    "opencl-tensor-card": partial(posing_as, TENSOR_CARD),
    "opencl-phone": partial(posing_as, ADRENO),
    "opencl-cpu": partial(posing_as, AVX2),
    "webgpu-card": partial(webgpu_as, "desktop"),
    "webgpu-small-card": partial(webgpu_as, "desktop", "guaranteed"),
    "webgpu-phone": partial(webgpu_as, "phone", "guaranteed"),
}


@pytest.mark.parametrize("precision", [HALF, FULL], ids=["f16", "f32"])
@pytest.mark.parametrize("name", NAMES)
def test_every_variant_matches_torch_in_any_number_of_pieces(backend, name, precision):
    task = cases(precision)[name]
    for variant in offered(backend, task):
        assert np.array_equal(check(backend, task, variant), check(backend, task, variant, pieces=7)), variant.name


@pytest.mark.parametrize("weights", ["f16", "bf16"])
@pytest.mark.parametrize("name", ["conv-everything", "linear-geglu", "layer-norm"])
def test_narrow_weights_serve_f32_work(backend, name, weights):
    task = cases(Precision("f32", weights))[name]
    check(backend, task, backend.variants(task)[0])


@pytest.mark.parametrize("quant", QUANTS)
def test_each_quantised_type_matches_its_reference_expansion(backend, quant):
    task = quantised_task(quant, "f32")
    for variant in offered(backend, task):
        assert np.array_equal(check(backend, task, variant), check(backend, task, variant, pieces=7)), variant.name


@st.composite
def convolutions(draw):
    size, stride = draw(st.sampled_from([1, 2, 3, 3, 3, 7])), draw(st.sampled_from([1, 1, 2]))
    channels = st.sampled_from([1, 3, 4, 17, 32, 32, 64, 170])
    x = (draw(st.integers(1, 3)), draw(st.integers(size, 13)), draw(st.integers(size, 13)), draw(channels))
    upsample = tuple(2 * side - draw(st.integers(0, 1)) for side in x[1:3]) if draw(st.booleans()) else ()
    padding = tuple(draw(st.integers(0, size - 1)) for _ in range(4))
    activation, out = draw(st.sampled_from(["", "geglu", *FUSED_ACTIVATIONS])), draw(channels)
    shift_start = None if activation == "geglu" else draw(st.sampled_from([None, 0, 5, 32]))
    op = FusedConv(stride, padding, upsample, shift_start, activation, draw(st.booleans()))
    columns = out * (2 if activation == "geglu" else 1)
    weights = [(columns, x[3], size, size), (columns,)][: draw(st.integers(1, 2))]
    shift = [] if shift_start is None else [(draw(st.sampled_from([1, x[0]])), 1, 1, shift_start + out)]
    residual = [make_task(op, [x], weights, FULL).output] if op.residual else []
    return make_task(op, [x, *shift, *residual], weights, FULL)


@st.composite
def attentions(draw):
    heads, size = draw(st.integers(1, 3)), draw(st.sampled_from([1, 5, 8, 40, 67]))
    batch, queries, causal = draw(st.integers(1, 2)), draw(st.integers(1, 170)), draw(st.booleans())
    keys, starts = queries if causal else draw(st.integers(1, 170)), tuple(draw(st.integers(0, 9)) for _ in range(3))
    shapes = [(batch, tokens, 1, heads * size + 9) for tokens in (queries, keys, keys)]
    return make_task(FusedAttention(heads, causal, heads * size, starts), shapes, [], FULL)


@settings(max_examples=80)
@given(task=convolutions() | attentions())
def test_any_shape_matches_torch(backend, task):
    for variant in offered(backend, task):
        check(backend, task, variant, pieces=2)


_LARGE_CONV = (FusedConv(padding=SAME, residual=True), [(2, 27, 25, 64), (2, 27, 25, 160)], [(160, 64, 3, 3), (160,)])
_LONG_ATTENTION = [(2, 200, 1, 48)] * 3


@pytest.mark.parametrize(
    ("family", "case", "room"),
    [
        ("winograd", _LARGE_CONV, 1900_000),
        ("winograd", _LARGE_CONV, 2500_000),
        ("im2col", _LARGE_CONV, 700_000),
        ("blocked", (FusedAttention(2, False, 48), _LONG_ATTENTION, []), 150_000),
        ("blocked", (FusedAttention(2, True, 48), _LONG_ATTENTION, []), 150_000),
        ("blocked", (FusedAttention(2, False, 48), _LONG_ATTENTION, []), 1300_000),
    ],
)
def test_work_beyond_the_scratch_space_is_done_in_blocks(backend, family, case, room):
    task = make_task(*case, FULL)
    variant = next(variant for variant in backend.variants(task) if variant.family == family)
    assert variant.scratch_bytes(task) > room
    variant.room = room
    assert 0 < variant.scratch_bytes(task) <= room
    check(backend, task, variant)


@pytest.mark.parametrize(
    "gemm",
    [
        TiledGemm(32, 64, 4, 4, half_math=True),
        RegisterGemm(4, 8, half_math=True),
    ],
    ids=lambda gemm: gemm.name,
)
def test_half_arithmetic_stays_accurate_over_deep_sums(card, gemm):
    """The deepest convolution of SD 1.5. Summed in half precision alone, it would be off by 2%.

    The variant that reads images has the same check in support/under_intel.py.
    """
    task = make_task(FusedConv(padding=SAME), [(1, 3, 3, 2560)], [(32, 2560, 3, 3), (32,)], HALF)
    variant = DirectConv(card.runtime, gemm)
    assert variant.suits(task) and variant.scratch_bytes(task)
    check(card, task, variant)
    variant.room = 0  # so that no split shortens the sums
    check(card, task, variant)


def test_attention_in_half_arithmetic(card):
    task, variant = cases(HALF)["attention-40"], TiledAttention(card.runtime, AttentionTile(4, 4, 4, 2, half_math=True))
    assert variant.suits(task)
    check(card, task, variant)


@pytest.mark.parametrize(
    "shapes",
    [[(2, 70, 1, 256), *[(2, 200, 1, 256)] * 2], [(1, 9, 1, 256), *[(1, 257, 1, 256)] * 2, (1, 9, 1, 2)]],
    ids=["plain", "limited"],
)
def test_attention_over_wide_heads_a_few_at_a_time(card, shapes):
    task, variant = make_task(FusedAttention(2, False, 256), shapes, [], HALF), WideAttention(card.runtime)
    whole = check(card, task, variant)
    variant.room = variant.scratch_bytes(task) // 2
    assert variant.suits(task) and np.array_equal(whole, check(card, task, variant, pieces=3))


@pytest.mark.parametrize(
    ("quant", "dtype", "gemm"),
    [
        ("q4_k", "f16", DecodingGemm(8, 4, half_math=True)),
        ("nf4", "f16", DecodingGemm(1, 4, half_math=True)),
        ("q3_k", "f32", DecodingGemm(1, 4)),
        ("q4_0", "f16", TiledGemm(32, 64, 4, 4, half_math=True)),
        ("q6_k", "f32", TiledGemm(32, 64, 4, 4)),
    ],
)
def test_products_that_decode_a_quantised_matrix_themselves(card, quant, dtype, gemm):
    task, variant = rounding_task(quant, dtype, 37, 44, 2560), DirectConv(card.runtime, gemm)
    assert variant.suits(task) and variant.scratch_bytes(task)
    check(card, task, variant)
    variant.room = 0  # so that the depth is not split
    check(card, task, variant)


@pytest.mark.parametrize(("quant", "tiled"), [("q4_k", True), ("q5_0", False)])
def test_integer_products_in_several_parts(card, quant, tiled):
    task, variant = rounding_task(quant, "f32", columns=171), IntegerProduct(card.runtime, tiled)
    whole = check(card, task, variant)
    variant.room = variant.scratch_bytes(task) // 2
    assert np.array_equal(whole, check(card, task, variant, pieces=3))
    assert variant.suits(task) and not variant.suits(replace(task, precision=Precision("f32", quant)))


@pytest.mark.parametrize("tiled", [True, False])
def test_an_integer_product_with_values_and_gates(card, tiled):
    """The feed-forward layers of a quantised UNet take this path."""
    case = FusedConv(activation="geglu"), [(2, 7, 5, 320)], [(328, 320, 1, 1), (328,)]
    task = make_task(*case, Precision("f16", "q4_0", may_round=True))
    variant = IntegerProduct(card.runtime, tiled)
    assert variant.suits(task)
    check(card, task, variant)


def test_a_quantised_matrix_with_values_and_gates(backend):
    case = FusedConv(activation="geglu"), [(1, 5, 1, 64)], [(44, 64, 1, 1), (44,)]
    task = make_task(*case, Precision("f32", "q8_0"))
    check(backend, task, backend.variants(task)[0])


@pytest.mark.full_size
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("precision", [HALF, FULL, Precision("f32", "f16"), Precision("f32", "bf16")], ids=str)
@pytest.mark.parametrize("device", EVERY_KIND)
def test_every_variant_of_every_kind_of_device(device, precision):
    backend = EVERY_KIND[device]()
    many_keys = make_task(FusedAttention(2, False, 80), [(1, 150, 1, 80), *[(1, 300, 1, 80)] * 2], [], precision)
    quantised = [quantised_task(quant, precision.activations) for quant in QUANTS]
    quantised += [rounding_task(quant, precision.activations) for quant in QUANTS if precision in (HALF, FULL)]
    for task in (*cases(precision).values(), many_keys, *quantised):
        for variant in offered(backend, task):
            assert np.array_equal(check(backend, task, variant), check(backend, task, variant, pieces=5)), variant.name
