"""Small tasks for every operation, odd sizes included, and one check that holds any variant to torch."""

import math
from functools import lru_cache

import gguf
import numpy as np
import torch

from sdnet_kernels.backend import ALIGNMENT, BufferRegion, KernelTask, Operands, Precision, Tensor, tensor_bytes
from sdnet_kernels.engine.trial import exact_in_8_bits
from sdnet_proto import ops
from sdnet_proto.evaluate import HostTensor
from sdnet_proto.fused import FusedAttention, FusedConv, FusedGroupNorm, MergeMoments, Moments, Rows
from sdnet_proto.ops import Shape
from sdnet_proto.quants import QUANTS, dequantise
from sdnet_proto.transformer_ops import AdaNorm, GatedAdd, Glu, Rotary
from support.torch_oracle import apply, relative_error

TOLERANCE = {"f32": 5e-5, "f16": 5e-3, "bf16": 2e-2}
TORCH_TYPE = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
GUARD = 12345.0
SAME = (1, 1, 1, 1)


def make_task(op, inputs, weights, precision):
    shapes = tuple(Shape(*shape) for shape in inputs)
    return KernelTask(op, shapes, tuple(weights), op.shape(shapes, weights), precision)


def _conv(x, out, k, bias=True, extra=(), **fields):
    return FusedConv(**fields), [x, *extra], [(out, x[3], k, k), (out,)][: 1 + bias]


def _attention(q, keys, heads, causal=False):
    return FusedAttention(heads, causal, q[3]), [q, *[(q[0], keys, 1, q[3])] * 2], []


def _unary(op, x=(2, 5, 3, 14)):
    return op, [x], []


_CASES = {
    "conv": _conv((2, 8, 8, 32), 64, 3, padding=SAME),
    "conv-odd": _conv((1, 7, 9, 5), 7, 3, padding=SAME),
    "conv-wide": _conv((1, 9, 6, 128), 160, 3, padding=SAME),
    "conv-from-pixels": _conv((1, 11, 13, 3), 16, 3, padding=SAME, activation="silu"),
    "conv-to-pixels": _conv((1, 10, 12, 32), 3, 3, padding=SAME),
    "conv-stride": _conv((2, 9, 8, 16), 24, 3, stride=2, padding=SAME),
    "conv-stride-uneven": _conv((1, 8, 10, 16), 16, 3, bias=False, stride=2, padding=(0, 0, 1, 1)),
    "conv-band": _conv((1, 7, 10, 32), 32, 3, padding=(0, 1, 0, 1), activation="relu"),
    "conv-5x5": _conv((1, 6, 7, 4), 8, 5, padding=(2, 2, 2, 2)),
    "conv-upsample": _conv((2, 4, 5, 32), 32, 3, padding=SAME, upsample=(8, 10)),
    "conv-upsample-odd": _conv((1, 4, 5, 32), 12, 3, padding=SAME, upsample=(7, 9)),
    "conv-upsample-band": _conv((1, 4, 3, 32), 32, 3, padding=(0, 1, 1, 1), upsample=(7, 6)),
    "conv-shift": _conv((2, 6, 5, 32), 32, 3, extra=[(2, 1, 1, 96)], padding=SAME, shift_start=32),
    "conv-everything": _conv(
        (2, 5, 5, 12), 10, 3, True, [(1, 1, 1, 15), (2, 5, 5, 10)],
        padding=SAME, shift_start=3, activation="silu", residual=True,
    ),
    "conv-residual": _conv((1, 12, 12, 32), 32, 3, extra=[(1, 12, 12, 32)], padding=SAME, residual=True),
    "linear": _conv((2, 77, 1, 64), 96, 1, bias=False),
    "linear-odd": _conv((3, 5, 3, 19), 23, 1, activation="gelu"),
    "linear-vector": _conv((1, 1, 1, 160), 200, 1, activation="silu"),
    "linear-residual": _conv((2, 9, 9, 160), 40, 1, extra=[(2, 9, 9, 40)], residual=True),
    "linear-quick-gelu": _conv((1, 20, 1, 32), 128, 1, activation="quick_gelu"),
    "linear-geglu": _conv((2, 6, 6, 32), 256, 1, activation="geglu"),
    "linear-geglu-odd": _conv((1, 5, 1, 6), 14, 1, activation="geglu"),
    "attention-40": _attention((2, 9, 9, 80), 81, 2),
    "attention-text-80": _attention((1, 6, 6, 160), 77, 2),
    "attention-160": _attention((1, 4, 4, 160), 16, 1),
    "attention-512": _attention((1, 5, 4, 512), 20, 1),
    "attention-odd": _attention((2, 3, 5, 21), 131, 3),
    "attention-causal": _attention((2, 77, 1, 128), 77, 2, causal=True),
    "attention-joined": (FusedAttention(4, False, 32, (0, 32, 64)), [(2, 7, 5, 96)] * 3, []),
    "attention-joined-text": (FusedAttention(2, False, 32, (0, 64, 96)), [(2, 4, 4, 32), *[(2, 77, 1, 160)] * 2], []),
    "attention-limited": (FusedAttention(2, False, 32), [(2, 9, 1, 32), *[(2, 300, 1, 32)] * 2, (2, 1, 1, 2)], []),
    "attention-limited-by-query": (FusedAttention(1, False, 128), [*[(2, 70, 1, 128)] * 3, (2, 70, 1, 2)], []),
    "group-norm": (FusedGroupNorm(32, 1e-5, "silu"), [(2, 9, 7, 320)], [(320,)] * 2),
    "group-norm-odd": (FusedGroupNorm(3, 1e-6), [(1, 37, 29, 9)], [(9,)] * 2),
    "group-norm-given": (FusedGroupNorm(4, 1e-5, "silu"), [(2, 5, 6, 16), (2, 1, 4, 2)], [(16,)] * 2),
    "moments": _unary(Moments(7)),
    "merge-moments": (MergeMoments(0.3), [(2, 1, 5, 2)] * 2, []),
    "layer-norm": (ops.LayerNorm(), [(2, 9, 1, 320)], [(320,)] * 2),
    "layer-norm-odd": (ops.LayerNorm(), [(1, 3, 5, 13)], [(13,)] * 2),
    **{kind: _unary(ops.Activation(kind)) for kind in ops.ACTIVATIONS},
    "geglu": _unary(ops.Geglu()),
    "affine": _unary(ops.Affine(0.5, -2.0)),
    "slice": _unary(ops.Slice(3, 7)),
    "upsample": _unary(ops.Upsample(9, 6)),
    "repeat": _unary(ops.Repeat(3), (1, 3, 3, 5)),
    "add": (ops.Add(), [(2, 3, 5, 7)] * 2, []),
    "shift": (ops.Shift(), [(2, 3, 5, 7), (2, 1, 1, 7)], []),
    "shift-shared": (ops.Shift(), [(2, 3, 5, 8), (1, 1, 1, 8)], []),
    "scale": (ops.Scale(), [(2, 3, 5, 7), (1, 1, 1, 1)], []),
    "concat": (ops.Concat(), [(2, 3, 5, 8), (2, 3, 5, 12)], []),
    "concat-odd": (ops.Concat(), [(2, 3, 5, 4), (2, 3, 5, 5)], []),
    "rows": (Rows(2, 6), [(2, 3, 5, 3), (2, 4, 5, 3), (2, 2, 5, 3)], []),
    "rms-norm": (AdaNorm(1e-6), [(2, 3, 5, 13)], [(13,)]),
    "ada-norm": (AdaNorm(1e-6, True), [(2, 9, 1, 320), (1, 1, 1, 320), (2, 1, 1, 320)], []),
    "ada-norm-scaled": (AdaNorm(1e-5), [(2, 5, 1, 96), (2, 1, 1, 96)], [(96,)]),
    "rotary": (Rotary(), [(2, 7, 1, 256), (1, 7, 1, 128)], [(128,)]),
    "rotary-halves": (Rotary(halves=True), [(2, 7, 1, 30), (2, 7, 1, 10)], []),
    "swiglu": (Glu(0.25), [(2, 3, 5, 7)] * 2, []),
    "glu": (Glu(0.25, swish=False), [(2, 3, 5, 8)] * 2, []),
    "gated-add": (GatedAdd(), [(2, 9, 1, 16), (2, 9, 1, 16), (2, 1, 1, 16)], []),
    "gated-add-odd": (GatedAdd(), [(2, 3, 5, 7), (2, 3, 5, 7), (1, 1, 1, 7)], []),
    "unpack": _unary(ops.Rearrange((1, 2), 6, 3, (2, 3, 2, 3), (2, 12, 1, 4)), (2, 5, 3, 12)),
    "repeat-heads": _unary(ops.Rearrange((1, 1), 1, 96, (1, 2, 3, 16), (32, 16, 0, 1)), (2, 5, 1, 32)),
    "rows-of-one": (Rows(1, 2), [(1, 4, 2, 8)], []),
}  # fmt: skip


def cases(precision):
    return {name: make_task(*case, precision) for name, case in _CASES.items()}


def offered(backend, task):
    """The variants to loop over. Every back end runs every operation, so there must be some."""
    variants = backend.variants(task)
    assert variants, f"no variant is offered for {task}"
    return variants


def quantised_task(quant, dtype, rows=37):
    """With sides that fill no tile, as far as the type's blocks allow."""
    depth = {1: 75, 32: 96, 64: 192}.get(QUANTS[quant].values, 512)
    return make_task(
        *_conv((1, rows, 1, depth), 43, 1, extra=[(1, rows, 1, 43)], residual=True), Precision(dtype, quant)
    )


def rounding_task(quant, dtype, rows=150, columns=176, depth=768):
    """It may round its input to 8 bits."""
    case = _conv((1, rows, 1, depth), columns, 1, extra=[(1, rows, 1, columns)], residual=True)
    return make_task(*case, Precision(dtype, quant, may_round=True))


def quantised_matrix(quant, dims, rng):
    """Random bytes, and what gguf or torch expands them to. The gguf package cannot quantise to the K types."""
    rows, block = dims[0], QUANTS[quant]
    data = rng.integers(0, 256, (rows, dims[1] // block.values, block.nbytes), np.uint8)
    for offset in block.halves:
        data[..., offset : offset + 2] = rng.uniform(-0.01, 0.01, (*data.shape[:2], 1)).astype("<f2").view(np.uint8)
    if quant == "nvfp4":
        data[..., :4] %= 127  # the scales are positive and finite
    elif quant == "mxfp8":
        data[..., :2] = rng.integers(110, 116, (*data.shape[:2], 2))
        data[data & 127 == 127] = 1
    elif block.levels:
        data[..., :4] = rng.uniform(0, 0.1, (*data.shape[:2], 1)).astype("<f4").view(np.uint8)
    data = data.reshape(rows, -1)
    if quant.upper() in gguf.GGMLQuantizationType.__members__ and block.values > 1:
        values = gguf.dequantize(data, gguf.GGMLQuantizationType[quant.upper()])
    elif block.values > 1:  # test_quantisation.py checks this decoder against the files' own layouts
        values = dequantise(data, quant).reshape(rows, -1)
    else:
        kind = {"i8": torch.int8, "f8e4m3": torch.float8_e4m3fn, "f8e5m2": torch.float8_e5m2}[quant]
        data[~torch.tensor(data).view(kind).float().isfinite().numpy()] = 1
        values = torch.tensor(data).view(kind).float().numpy()
    scales = (rng.uniform(0.5, 2, rows) / np.linalg.norm(values, axis=1)).astype(np.float32)
    return HostTensor(data[..., None, None], quant, scales), torch.tensor(values * scales[:, None]).reshape(dims)


def draw_weights(task, rng):
    """Each as a back end is given it, and as torch takes it."""
    dtype, drawn = task.precision.activations if task.is_quantised else task.precision.weights, []
    for dims in task.weights:
        values = _rounded(rng.standard_normal(dims) / math.sqrt(math.prod(dims[1:])), dtype)
        drawn.append((HostTensor(values.numpy(), "f32"), values))
    return [quantised_matrix(task.precision.weights, task.weights[0], rng), *drawn[1:]] if task.is_quantised else drawn


def draw_limits(task, rng):
    """The fourth input of attention."""
    return ops.visible_keys(rng.integers(1, task.inputs[1].pixels + 1, task.inputs[3][:2]))


def _rounded(values, dtype):
    return torch.tensor(values, dtype=torch.float32).to(TORCH_TYPE[dtype]).float()


class _GuardedRegions:
    """Each region lies inside a buffer of its own, between guard values, and starts out as NaN."""

    def __init__(self, backend):
        self.backend, self.made = backend, []

    def new(self, nbytes):
        words = (nbytes + 3) // 4
        margin = ALIGNMENT // 4
        pattern = np.full(words + 2 * margin, GUARD, np.float32)
        pattern.view(np.uint32)[margin:-margin] = 0x7FFF7FFF  # NaN in every type
        buffer = self.backend.allocate(pattern.nbytes)
        whole = Tensor(BufferRegion(buffer, 0, pattern.nbytes), Shape(1, 1, 1, pattern.size), "f32")
        self.backend.write(whole, pattern.reshape(whole.shape))
        self.made.append(whole)
        return BufferRegion(buffer, ALIGNMENT, nbytes)

    def check_and_release(self):
        for whole in self.made:
            values = self.backend.read(whole).ravel()
            assert (values[: ALIGNMENT // 4] == GUARD).all(), "wrote before a region"
            assert (values[-ALIGNMENT // 4 :] == GUARD).all(), "wrote past a region"
            self.backend.release(whole.region.buffer)


@lru_cache(maxsize=1)
def _operands_and_answer(task):
    """Drawing them and asking torch takes longer than most kernels do, and a task's variants are checked in turn."""
    rng, values = np.random.default_rng(7), []
    for position, shape in enumerate(task.inputs):
        drawn = rng.standard_normal(shape)
        if isinstance(task.op, MergeMoments) or (isinstance(task.op, FusedGroupNorm) and position == 1):
            drawn = np.abs(drawn) + 0.1  # variances
        elif isinstance(task.op, FusedGroupNorm | Moments | ops.LayerNorm):
            drawn += 3
        elif isinstance(task.op, FusedAttention) and position == 3:
            drawn = draw_limits(task, rng)
        elif task.precision.may_round and position == 0:
            drawn = exact_in_8_bits(drawn, task) * 2.0 ** rng.integers(-2, 2, (*shape[:3], 1))
        values.append(_rounded(drawn, task.input_dtype(position)))
    weights = draw_weights(task, rng)
    return values, [host for host, _ in weights], apply(task.op, values, [weight for _, weight in weights])


def check(backend, task, variant, pieces=1):
    """Run `task` twice, and compare with torch on the same rounded operands."""
    values, weights, answer = _operands_and_answer(task)
    regions, inputs, stored = _GuardedRegions(backend), [], []
    for position, shape in enumerate(task.inputs):
        dtype = task.input_dtype(position)
        inputs.append(Tensor(regions.new(tensor_bytes(shape, dtype)), shape, dtype))
        backend.write(inputs[-1], values[position].numpy())
    for host, layout in zip(weights, variant.layouts(task), strict=True):
        stored.append(regions.new(layout.nbytes))
        backend.store(stored[-1], layout, host)
    output = Tensor(regions.new(tensor_bytes(task.output, task.output_dtype)), task.output, task.output_dtype)
    scratch_bytes = variant.scratch_bytes(task)
    operands = Operands(inputs, stored, output, regions.new(scratch_bytes) if scratch_bytes else None)
    launches = variant.bind(task, operands, pieces)
    for launch in launches:
        launch.run()
    first = backend.read(output)
    backend.record(launches)()
    assert np.array_equal(first, backend.read(output), equal_nan=True), "a second run differs"
    for tensor, value in zip(inputs, values, strict=True):
        assert np.array_equal(backend.read(tensor), value.numpy()), "an input was changed"
    regions.check_and_release()
    error = relative_error(first, answer)
    assert error <= TOLERANCE[task.precision.activations], f"{variant.name} is off by {error:.2g} on {task}"
    return first
