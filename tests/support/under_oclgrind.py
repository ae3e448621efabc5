"""Run by test_oclgrind.py inside the simulator. It is slow, so each kernel gets a few tiny tasks with ragged edges."""

from dataclasses import replace

import numpy as np
import torch

from sdnet_kernels.opencl import programs
from sdnet_kernels.portable.attention import AttentionTile, BlockedAttention, TiledAttention, WideAttention
from sdnet_kernels.portable.choices import ANY_SHAPE, ATTENTION_TILES, FEW_COLUMNS, FEW_ROWS, MMA_TILES, TILES
from sdnet_kernels.portable.convolution import DirectConv, Im2colConv, WinogradConv
from sdnet_kernels.portable.gemm import RegisterGemm
from sdnet_kernels.portable.quantised import DecodingGemm, IntegerProduct
from sdnet_kernels.portable.tensor_cores import MmaAttention
from sdnet_proto.fused import FusedAttention, FusedConv, FusedGroupNorm
from sdnet_proto.quants import QUANTS
from support.kernel_cases import (
    SAME,
    TOLERANCE,
    cases,
    draw_limits,
    draw_weights,
    make_task,
    quantised_task,
    rounding_task,
)
from support.opencl_devices import ADRENO, AVX2, FULL, HALF, TENSOR_CARD, posing_as, run_once
from support.torch_oracle import apply, relative_error

CASES = cases(HALF)
CONV = make_task(
    FusedConv(padding=SAME, upsample=(5, 3), shift_start=32, residual=True),
    [(1, 3, 2, 32), (1, 1, 1, 64), (1, 5, 3, 32)],
    [(32, 32, 3, 3), (32,)],
    HALF,
)
STRIDED = make_task(FusedConv(2, (0, 0, 1, 1)), [(2, 5, 4, 16)], [(12, 16, 2, 2), (12,)], HALF)
FOUR_TAPS = make_task(FusedConv(2, (0, 0, 1, 1)), [(1, 5, 3, 32)], [(12, 32, 2, 2), (12,)], HALF)
GATED = make_task(FusedConv(activation="geglu"), [(1, 7, 1, 48)], [(44, 48, 1, 1), (44,)], FULL)
DEEP = make_task(FusedConv(activation="silu"), [(1, 1, 1, 200)], [(7, 200, 1, 1), (7,)], HALF)
ROUNDING = rounding_task("q4_0", "f16", 3, 12, 64)
NORM = make_task(FusedGroupNorm(2, 1e-5, "silu"), [(2, 5, 7, 16)], [(16,)] * 2, HALF)


# The simulator has no half arithmetic, so attention_wide.cl gets its pairs in f32.
WIDE_PAIRS = """
typedef float real;
typedef float2 real2;
INLINE float2 unpack(uint word) { return vload_half2(0, (const half *)&word); }
INLINE uint pack(float2 v) { uint word; vstore_half2(v, 0, (half *)&word); return word; }
INLINE uint4 interleave(float4 a, float4 b) {
    const float8 both = (float8)(a, b);
    return (uint4)(pack(both.s04), pack(both.s15), pack(both.s26), pack(both.s37));
}
#define as_pair unpack
"""


def attention(queries, keys, size, causal=False):
    return make_task(FusedAttention(1, causal, size), [(2, queries, 1, size), *[(2, keys, 1, size)] * 2], [], HALF)


def limited(queries, keys):
    shapes = [(1, queries, 1, 8), *[(1, keys, 1, 8)] * 2, (1, queries, 1, 2)]
    return make_task(FusedAttention(1, False, 8), shapes, [], HALF)


def trials(backend):
    runtime = backend.runtime
    simple = [task for task in CASES.values() if not isinstance(task.op, FusedConv | FusedAttention)]
    if runtime.traits.kind == "cpu":
        for task in (
            CONV,
            CASES["conv-odd"],
            attention(19, 19, 11, True),
            NORM,
            CASES["layer-norm-odd"],
            limited(5, 19),
        ):
            yield from ((task, variant) for variant in backend.variants(task))
    elif runtime.traits.kind == "phone":
        yield from ((task, backend.variants(task)[0]) for task in (NORM, *simple) if task.output.size < 2000)
        images = RegisterGemm(4, 8, images=True)
        yield from [(CONV, DirectConv(runtime, images)), (CONV, WinogradConv(runtime, ANY_SHAPE))]
        yield from [(CASES["conv-everything"], DirectConv(runtime, ANY_SHAPE)), (DEEP, DirectConv(runtime, FEW_ROWS))]
        yield from [
            (CASES["conv-odd"], DirectConv(runtime, FEW_COLUMNS)),
            (CASES["conv-odd"], Im2colConv(runtime, images)),
        ]
        for quant in QUANTS:
            task = quantised_task(quant, "f16", rows=2)
            yield task, next(each for each in backend.variants(task) if each.name.startswith("expanded"))
        yield quantised_task("q5_0", "f16", rows=9), DirectConv(runtime, DecodingGemm(8, 4, images=True))
        yield ROUNDING, IntegerProduct(runtime, tiled=False)
        cramped = BlockedAttention(runtime, ANY_SHAPE)
        cramped.room = 70_000
        yield attention(35, 35, 5, True), cramped
    else:
        yield from [(STRIDED, DirectConv(runtime, TILES[0])), (GATED, DirectConv(runtime, TILES[1]))]
        yield rounding_task("q4_1", "f16", 3, 12, 32), DirectConv(runtime, TILES[2])
        yield ROUNDING, IntegerProduct(runtime, tiled=True)
        wide = WideAttention(runtime)
        wide.traits = replace(wide.traits, half_denormals=True)
        yield make_task(FusedAttention(1, False, 128), [(1, 3, 1, 128), *[(1, 130, 1, 128)] * 2], [], HALF), wide
        yield attention(5, 9, 8), BlockedAttention(runtime, TILES[2])
        yield attention(37, 37, 20, True), TiledAttention(runtime, AttentionTile(8, 4, 4, 4))
        yield limited(5, 37), TiledAttention(runtime, AttentionTile(8, 4, 4, 4))
        yield attention(3, 70, 8), TiledAttention(runtime, ATTENTION_TILES[-1])
        yield FOUR_TAPS, DirectConv(runtime, replace(MMA_TILES[-1], stages=2))
        yield limited(5, 19), MmaAttention(runtime, 64, 16)


def main():
    rng, text = np.random.default_rng(3), programs.kernel_text
    programs.kernel_text = lambda name: WIDE_PAIRS * (name == "attention_wide.cl") + text(name)
    for traits in (AVX2, ADRENO, TENSOR_CARD):
        backend = posing_as(replace(traits, image_texels=65536), half=False)
        launcher = backend.runtime._launcher

        def announced(kernel, call, *grid, launcher=launcher):
            print(f"ran {call.program.files[-1]}.cl {call.kernel}")
            return launcher(kernel, call, *grid)

        backend.runtime._launcher = announced
        assert not traits.mma_prelude or backend.runtime._multiplies_matrices(backend.runtime.traits)
        for task, variant in trials(backend):
            assert task.is_quantised or variant.suits(task), (variant.name, task)
            inputs = [rng.uniform(0.1, 2, shape).astype(np.float16).astype(np.float32) for shape in task.inputs]
            if isinstance(task.op, FusedAttention) and inputs[3:]:
                inputs[3] = draw_limits(task, rng)
            weights = draw_weights(task, rng)
            got = run_once(backend, task, variant, inputs, [host for host, _ in weights])
            expected = apply(task.op, [*map(torch.tensor, inputs)], [values for _, values in weights])
            assert relative_error(got, expected) <= TOLERANCE[task.precision.activations], (variant.name, task)


if __name__ == "__main__":
    main()
