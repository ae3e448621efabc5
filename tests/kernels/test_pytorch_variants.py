"""Checks every variant of the torch back ends against the oracle, on the devices and in the types that are present."""

import copy
import itertools
import math
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from sdnet_kernels.backend import BufferRegion, Operands, Precision, Tensor, tensor_bytes
from sdnet_kernels.devices import list_devices, open_backend
from sdnet_kernels.pytorch.native import products
from sdnet_kernels.pytorch.native.products import NativeExpander, NativeProduct, can_build
from sdnet_proto.evaluate import HostTensor
from sdnet_proto.fused import FUSED_ACTIVATIONS, FusedAttention, FusedConv, FusedGroupNorm, JoinedSwiGlu, Moments
from sdnet_proto.ops import Shape
from sdnet_proto.quants import BLOCK_TYPES, ONE_STEP_TYPES, QUANTS
from sdnet_proto.transformer_ops import Glu, Rotary
from support import kernel_cases
from support.kernel_cases import TOLERANCE, make_task, offered
from support.torch_oracle import apply, relative_error

pytestmark = pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
needs_gcc = pytest.mark.skipif(not can_build(), reason="the C kernels need gcc, Linux and AVX2")
PRECISIONS = [Precision(*names.split()) for names in ("f32 f32", "f32 f16", "f32 bf16", "f16 f16", "bf16 bf16")]


def conv(x, out, k=3, extra=(), **fields):
    return FusedConv(**{"padding": (k // 2,) * 4, **fields}), [x, *extra], [(out, x[3], k, k), (out,)]


def attention(tokens, head, keys=None, heads=2):
    width = heads * head
    return FusedAttention(heads, False, width), [(1, tokens, 1, width), *[(1, keys or tokens, 1, width)] * 2], []


def group_norm(x):
    return FusedGroupNorm(32, 1e-5, "silu"), [x], [(x[3],)] * 2


EVERYTHING = {"padding": (0, 1, 1, 1), "shift_start": 0, "activation": "silu", "residual": True}
# Large and aligned enough for the variants that the shared cases do not reach.
LARGER_CASES = {
    "conv-tiles": conv((2, 9, 9, 64), 168, extra=[(2, 9, 9, 168)], residual=True),
    "conv-split": conv((2, 3, 3, 640), 72, extra=[(2, 1, 1, 88)], shift_start=8, activation="gelu"),
    "conv-split-folded": conv((2, 3, 4, 512), 40, padding=(0, 1, 0, 1), upsample=(5, 8)),
    "conv-stride-shift": conv((2, 10, 9, 64), 80, extra=[(1, 1, 1, 96)], stride=2, shift_start=16),
    "conv-few-filters": conv((1, 12, 13, 128), 3),
    "conv-many-tiles": conv((1, 18, 21, 128), 128, extra=[(1, 1, 1, 128)], shift_start=0),
    "conv-winograd": conv((2, 35, 31, 256), 264, extra=[(2, 1, 1, 264), (2, 34, 31, 264)], **EVERYTHING),
    "conv-winograd-odd-rows": conv((1, 24, 22, 128), 128, upsample=(47, 44)),
    "linear-geglu-tiles": conv((2, 9, 9, 128), 144, 1, activation="geglu"),
    "linear-split": conv((1, 5, 1, 2560), 64, 1, extra=[(1, 5, 1, 64)], residual=True),
    "attention-long-40": attention(1024, 40),
    "attention-long-ragged-80": attention(130, 80, 531),
    "attention-text-64": attention(900, 64, 77),
    "attention-long-128": attention(1030, 128),
    "rotary-halves-128": (Rotary(halves=True), [(2, 11, 1, 384), (2, 11, 1, 128)], [(128,)]),
    "swiglu-aligned": (Glu(0.5), [(2, 37, 1, 72)] * 2, []),
    "glu-aligned": (Glu(0.5, swish=False), [(2, 37, 1, 72)] * 2, []),
    "swiglu-joined": (JoinedSwiGlu(0.5), [*[(2, 37, 1, 72)] * 2, (2, 37, 1, 24)], []),
    "attention-wide": attention(100, 512, heads=1),
    "group-norm-spans": group_norm((2, 13, 11, 960)),
    "group-norm-whole": group_norm((2, 5, 7, 1280)),
    "moments-aligned": (Moments(32), [(2, 23, 9, 128)], []),
}
CASES = [*kernel_cases.cases(PRECISIONS[0]), *LARGER_CASES]


def case(name, precision):
    return make_task(*LARGER_CASES[name], precision) if name in LARGER_CASES else kernel_cases.cases(precision)[name]


@cache
def present_devices():
    return {device.kind: device for device in reversed(list_devices(["cuda", "cpu"]))}


@cache
def types_with_8_bit_products(kind):
    backend = open_backend(kind)
    tasks = {quant: kernel_cases.rounding_task(quant, backend.preferred_dtypes[0], 20, 1024, 1024) for quant in QUANTS}
    return [quant for quant, task in tasks.items() if any(each.rounds_input for each in backend.variants(task))]


def pytest_generate_tests(metafunc):
    """Gives each test the devices that are present, with the precisions or 8-bit products that each of them has."""
    devices = present_devices()
    if "precision" in metafunc.fixturenames:
        pairs = [(kind, each) for kind in devices for each in PRECISIONS if each.activations in devices[kind].dtypes]
        ids = [f"{kind}-{each.activations}-{each.weights}" for kind, each in pairs]
        metafunc.parametrize(("backend", "precision"), pairs, ids=ids, indirect=["backend"])
    elif "rounded_type" in metafunc.fixturenames:
        pairs = [(kind, quant) for kind in devices for quant in types_with_8_bit_products(kind)]
        metafunc.parametrize(("backend", "rounded_type"), pairs, indirect=["backend"])
    elif "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", devices, indirect=True)


@pytest.fixture(scope="module")
def opened():
    """Opens each kind of device once, in whatever order the tests run."""
    return cache(lambda kind: open_backend(kind, threads=1))


@pytest.fixture
def backend(request, opened):
    return opened(request.param)


def with_blocks_of(variant, nbytes):
    variant = copy.copy(variant)
    variant.block_bytes = nbytes
    return variant


def region(backend, nbytes):
    return BufferRegion(backend.allocate(nbytes), 0, nbytes)


def drawn(task):
    rng = np.random.default_rng(1)
    weights = [rng.standard_normal(dims, np.float32) / math.sqrt(math.prod(dims[1:])) for dims in task.weights]
    return [rng.standard_normal(shape, np.float32) for shape in task.inputs], weights


class Bound:
    """A variant over operands of the test's choosing."""

    def __init__(self, backend, task, variant, inputs, weights, regions=None, pieces=1):
        def tensor(shape, dtype):
            return Tensor(region(backend, tensor_bytes(shape, dtype)), shape, dtype)

        self.backend, self.layouts = backend, variant.layouts(task)
        self.inputs = [tensor(shape, task.input_dtype(position)) for position, shape in enumerate(task.inputs)]
        self.regions = regions or [region(backend, layout.nbytes) for layout in self.layouts]
        self.output, scratch = tensor(task.output, task.output_dtype), variant.scratch_bytes(task)
        operands = Operands(self.inputs, self.regions, self.output, region(backend, scratch) if scratch else None)
        self.launches = variant.bind(task, operands, pieces)
        for target, values in zip(self.inputs, inputs, strict=True):
            backend.write(target, values)
        self.store([w if isinstance(w, HostTensor) else HostTensor(w.astype(np.float32), "f32") for w in weights])

    def store(self, weights):
        for target, layout, weight in zip(self.regions, self.layouts, weights, strict=True):
            self.backend.store(target, layout, weight)

    def launch(self):
        for launch in self.launches:
            launch.run()

    def result(self):
        self.launch()
        return self.backend.read(self.output)

    def stored_inputs(self):
        return [torch.tensor(self.backend.read(tensor)).float() for tensor in self.inputs]


@pytest.mark.parametrize("name", CASES)
def test_every_variant_matches_torch_whole_and_in_small_blocks(backend, precision, name):
    task = case(name, precision)
    variants = backend.variants(task)
    assert variants
    for variant in variants:
        kernel_cases.check(backend, task, variant)
        if variant.block_bytes:
            small = 40_000 if name in LARGER_CASES else 3000
            kernel_cases.check(backend, task, with_blocks_of(variant, small), pieces=3)


@st.composite
def convolutions(draw):
    x = Shape(draw(st.integers(1, 2)), draw(st.integers(1, 9)), draw(st.integers(1, 9)), draw(st.sampled_from([3, 64])))
    k, out = draw(st.sampled_from([1, 2, 3, 3, 3])), draw(st.sampled_from([2, 16]))
    op = FusedConv(
        stride=draw(st.sampled_from([1, 1, 2])),
        padding=tuple(draw(st.integers(0, k - 1)) for _ in range(4)),
        upsample=tuple(2 * side - draw(st.integers(0, 1)) for side in x[1:3]) if draw(st.booleans()) else (),
        activation=(activation := draw(st.sampled_from(["", "", "geglu", *FUSED_ACTIVATIONS]))),
        shift_start=None if activation == "geglu" else draw(st.sampled_from([None, 0, 1, 8])),
        residual=draw(st.booleans()),
    )
    rows, columns = op.upsample or x[1:3]
    assume(min(rows + sum(op.padding[::2]), columns + sum(op.padding[1::2])) >= k)
    weights = [(out, x.c, k, k), (out,)][: draw(st.integers(1, 2))]
    shift = [(draw(st.sampled_from([1, x.n])), 1, 1, out + 8)] * (op.shift_start is not None)
    return op, [x, *shift, *[op.shape([x], weights)] * op.residual], weights


@settings(max_examples=40)
@given(convolutions(), st.sampled_from([1, 2000, 1 << 20]))
def test_convolutions_of_any_geometry(backend, precision, convolution, block_bytes):
    task = make_task(*convolution, precision)
    for variant in offered(backend, task):
        kernel_cases.check(backend, task, with_blocks_of(variant, block_bytes))


@pytest.mark.parametrize("name", ["conv-tiles", "attention-long-ragged-80", "group-norm-spans"])
def test_the_result_does_not_depend_on_the_pieces(backend, precision, name):
    task = case(name, precision)
    for variant in offered(backend, task):
        whole, cut = (kernel_cases.check(backend, task, with_blocks_of(variant, 60_000), pieces) for pieces in (1, 5))
        assert np.array_equal(whole, cut), variant.name


@pytest.mark.parametrize("name", ["conv-tiles", "conv-band", "linear-geglu-tiles", "attention-long-40", "layer-norm"])
def test_a_value_that_is_not_finite_reaches_the_output(backend, precision, name):
    task = case(name, precision)
    for variant, poison in itertools.product(offered(backend, task), (np.nan, np.inf)):
        inputs, weights = drawn(task)
        inputs[0][0, 1, 0, 1] = poison
        assert not np.isfinite(Bound(backend, task, variant, inputs, weights).result()).all(), variant.name


@pytest.mark.parametrize("boost", [3, 8, 60_000])
def test_attention_survives_a_key_that_towers_over_the_rest(backend, precision, boost):
    """The largest boost gives scores that f16 cannot hold."""
    task = make_task(*attention(1024, 40), precision)
    inputs, _ = drawn(task)
    inputs[0] = np.abs(inputs[0]) + 1
    inputs[1][0, 37] = boost
    for variant in offered(backend, task):
        bound = Bound(backend, task, variant, inputs, [])
        error = relative_error(bound.result(), apply(task.op, bound.stored_inputs(), []))
        assert error <= TOLERANCE[precision.activations], variant.name


@pytest.mark.parametrize("name", ["conv-split-folded", "linear-geglu-tiles"])
@pytest.mark.parametrize("dtype", ["f16", "bf16", "f8e4m3", "f8e5m2"])
def test_a_weight_stored_again_from_an_unaligned_file_replaces_the_old_one(backend, precision, name, dtype):
    def as_in_a_file(weight):
        types = {"f8e4m3": torch.float8_e4m3fn, "f8e5m2": torch.float8_e5m2, **kernel_cases.TORCH_TYPE}
        raw = torch.tensor(-weight).to(types[dtype]).view(torch.uint8).numpy().tobytes()
        carrier = {"f16": np.float16, "bf16": np.uint16}.get(dtype, np.uint8)
        return HostTensor(np.frombuffer(b"?" + raw, carrier, offset=1).reshape(weight.shape), dtype)

    task = case(name, precision)
    inputs, weights = drawn(task)
    replacements = [as_in_a_file(weight) for weight in weights]
    for variant in offered(backend, task):
        bound = Bound(backend, task, variant, inputs, weights)
        bound.launch()
        bound.store(replacements)
        expected = apply(task.op, bound.stored_inputs(), [torch.tensor(weight.floats()) for weight in replacements])
        assert relative_error(bound.result(), expected) <= TOLERANCE[precision.weights], variant.name


def test_weights_serve_pictures_of_two_sizes_in_turn(backend, precision):
    small, large = (make_task(*conv((1, side, side, 64), 96), precision) for side in (2, 40))
    (small_inputs, weights), (large_inputs, _) = drawn(small), drawn(large)
    for variant in offered(backend, small):
        first = Bound(backend, small, variant, small_inputs, weights)
        second = Bound(backend, large, variant, large_inputs, weights, regions=first.regions)
        for task, bound in [(small, first), (large, second)] * 2:
            expected = apply(task.op, bound.stored_inputs(), [torch.tensor(weight).float() for weight in weights])
            assert relative_error(bound.result(), expected) <= TOLERANCE[precision.weights], variant.name


def most_allocated_by(work, kind):
    if kind == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        work()
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())), default=0)


@pytest.mark.parametrize("name", [*LARGER_CASES, "attention-causal", "layer-norm", "concat", "linear-quick-gelu"])
def test_libraries_allocate_no_more_than_hidden_bytes(backend, precision, name):
    task = case(name, precision)
    for variant in offered(backend, task):
        Bound(backend, task, variant, *drawn(task)).launch()  # workspaces that outlive a task count as overhead
        bound = Bound(backend, task, variant, *drawn(task))
        taken = most_allocated_by(bound.launch, backend.device.kind)
        assert taken <= variant.hidden_bytes(task) + 4096, variant.name


def test_filters_that_serve_several_shapes_are_not_converted_at_every_run(capfd):
    backend, regions = open_backend("cpu", threads=1), None
    for shape in [(1, 32, 32, 640), (1, 16, 32, 640), (2, 32, 32, 640), (1, 3, 32, 640)]:
        task = make_task(*conv(shape, 2560, k=1), Precision("f32", "f32"))
        [variant] = [variant for variant in backend.variants(task) if variant.name == "onednn"]
        bound = Bound(backend, task, variant, *drawn(task))
        expected, regions = bound.result(), regions or bound.regions
        bound.launches = variant.bind(task, Operands(bound.inputs, regions, bound.output, None), 1)
        bound.launch()
        capfd.readouterr()
        with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
            result = bound.result()
        log = capfd.readouterr().out
        assert ",convolution," in log and ",reorder," not in log, shape
        np.testing.assert_array_equal(result, expected)


def test_attention_over_many_keys_can_be_cut_finely(backend, precision):
    task = make_task(*attention(1 << 17, 24), precision)
    inputs, _ = drawn(task)
    for variant in offered(backend, task):
        launches = Bound(backend, task, variant, inputs, [], pieces=4096).launches
        assert task.flops / len(launches) < (4e10 if backend.device.is_cpu else 2e12), variant.name


@pytest.mark.parametrize("name", ["attention-long-ragged-80", "attention-joined", "attention-long-40"])
def test_attention_that_is_cut_by_its_arithmetic_matches_torch(backend, precision, name):
    task = case(name, precision)
    for variant in map(copy.copy, offered(backend, task)):
        variant.block_flops = task.flops // 3
        kernel_cases.check(backend, task, variant, pieces=3)


def test_both_families_of_each_flag_are_offered(backend, precision):
    assert {"direct", "im2col"} <= {variant.family for variant in backend.variants(case("conv-tiles", precision))}
    assert {"fused", "blocked"} == {v.family for v in backend.variants(case("attention-long-40", precision))}


def test_the_peak_follows_allocations_and_releases(backend):
    backend.reset_peak()
    before, nbytes = backend.peak_bytes(), 64 << 20
    backend.release(backend.allocate(nbytes))
    assert backend.peak_bytes() == before + nbytes
    backend.reset_peak()
    assert backend.peak_bytes() == before


def test_an_impossible_allocation_is_told_from_other_errors(backend):
    with pytest.raises(Exception) as refusal:
        backend.allocate(1 << 52)
    assert backend.is_out_of_memory(refusal.value)
    assert not backend.is_out_of_memory(RuntimeError("shapes differ"))


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
@pytest.mark.parametrize("quant", QUANTS)
def test_each_quantised_type_matches_its_reference_expansion(backend, quant, dtype):
    aligned = make_task(*conv((1, 150, 1, 512), 320, 1), Precision(dtype, quant))
    for task in (kernel_cases.quantised_task(quant, dtype), aligned):
        for variant in offered(backend, task):
            kernel_cases.check(backend, task, variant, pieces=2)


@needs_gcc
def test_the_processor_has_an_8_bit_product_for_each_coarse_block_type():
    assert set(types_with_8_bit_products("cpu")) == set(ONE_STEP_TYPES)


def test_products_that_may_round_their_input_match_torch(backend, rounded_type):
    task = kernel_cases.rounding_task(rounded_type, backend.preferred_dtypes[0], 150, 1040, 1024)
    variants = [variant for variant in backend.variants(task) if variant.rounds_input]
    assert variants
    for variant in variants:
        whole, cut = (kernel_cases.check(backend, task, variant, pieces) for pieces in (1, 5))
        assert np.array_equal(whole, cut), variant.name


@pytest.mark.parametrize("quant", [*ONE_STEP_TYPES, "i8", "f8e4m3"])
def test_no_product_rounds_its_input_unless_it_may(backend, quant):
    task = kernel_cases.rounding_task(quant, backend.preferred_dtypes[0], 150, 1040, 1024)
    variants = backend.variants(replace(task, precision=replace(task.precision, may_round=False)))
    assert variants and not any(variant.rounds_input or "8-bit" in variant.name for variant in variants)


@pytest.mark.parametrize("poison", [None, np.nan, np.inf])
def test_rounding_is_to_the_nearest_and_hides_no_overflow(backend, rounded_type, poison):
    most_error = {"i8": 0.02, "f8e4m3": 0.04}.get(rounded_type, 0.01)
    task = kernel_cases.rounding_task(rounded_type, backend.preferred_dtypes[0], 20, 1024, 1024)
    variants = [variant for variant in backend.variants(task) if variant.rounds_input]
    assert variants
    stored, weights = zip(*kernel_cases.draw_weights(task, np.random.default_rng(0)), strict=True)
    inputs, _ = drawn(task)
    inputs[0][0, 1], inputs[0][0, 2, 0, 5] = 0, poison or 0
    for variant in variants:
        bound = Bound(backend, task, variant, inputs, stored)
        if poison:
            assert not np.isfinite(bound.result()[0, 2]).any(), variant.name
        else:
            assert relative_error(bound.result(), apply(task.op, bound.stored_inputs(), weights)) < most_error


@needs_gcc
@pytest.mark.parametrize("quant", BLOCK_TYPES)
def test_the_c_kernels_decode_each_type(quant, monkeypatch):
    monkeypatch.setattr(products, "LEAST_VALUES", 0)
    backend = open_backend("cpu", threads=2)
    task = kernel_cases.quantised_task(quant, "f32")
    kernel_cases.check(backend, task, NativeExpander().variants(task, backend.plain_variants)[0])
    if quant in ("q8_0", "q6_k") and torch.cpu._is_avx512_bf16_supported():
        kernel_cases.check(backend, kernel_cases.quantised_task(quant, "bf16", 205), NativeProduct(False), pieces=2)


@needs_gcc
@pytest.mark.parametrize("quant", ["q4_0", "q5_k"])
def test_the_c_product_with_avx2_alone_and_in_several_parts(quant):
    variant = NativeProduct(True, target="haswell")
    variant.PACKED_BYTES = 50_000
    kernel_cases.check(open_backend("cpu", threads=2), kernel_cases.rounding_task(quant, "f32", 131, 171), variant, 3)
