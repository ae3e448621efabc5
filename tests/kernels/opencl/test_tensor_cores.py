"""The kernels for tensor cores. On a driver without them, support/emulated_mma.cl stands in for the instructions."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from sdnet_kernels.portable.attention import BlockedAttention
from sdnet_kernels.portable.choices import MMA_TILES, variants
from sdnet_kernels.portable.convolution import DirectConv
from sdnet_kernels.portable.tensor_cores import MmaAttention
from sdnet_proto.fused import FusedAttention, FusedConv
from support.kernel_cases import SAME, cases, check, make_task, rounding_task
from support.opencl_devices import FULL, HALF, PLAIN_DOT, TENSOR_CARD, posing_as

CASES = cases(HALF)
SMALL_TILE = MMA_TILES[-1]
DEEP = make_task(FusedConv(padding=SAME), [(1, 3, 3, 352)], [(36, 352, 3, 3), (36,)], HALF)
MANY_ROWS = make_task(FusedConv(padding=SAME), [(2, 17, 19, 32)], [(72, 32, 3, 3)], HALF)


@pytest.fixture(scope="module")
def card():
    return posing_as(TENSOR_CARD)


def check_in_pieces(card, task, variant):
    assert variant.suits(task)
    assert np.array_equal(check(card, task, variant), check(card, task, variant, pieces=3))


def test_convolutions(card):
    variant = DirectConv(card.runtime, SMALL_TILE)
    assert variant.scratch_bytes(DEEP), "its depth should be split"
    names = ("conv-upsample-odd", "conv-upsample-band", "conv-shift", "conv-residual")
    for task in (DEEP, MANY_ROWS, *(CASES[name] for name in names)):
        check_in_pieces(card, task, variant)


def test_a_linear_layer_with_gates_in_the_largest_tile(card):
    check_in_pieces(card, CASES["linear-geglu"], DirectConv(card.runtime, MMA_TILES[0]))


@pytest.mark.parametrize(
    ("name", "tile"),
    [("attention-40", (128, 32)), ("attention-causal", (64, 64)), ("attention-limited-by-query", (128, 32))],
)
def test_attention(card, name, tile):
    check_in_pieces(card, CASES[name], MmaAttention(card.runtime, *tile))


def test_attention_in_blocks(card):
    task = make_task(FusedAttention(1, False, 200), [(1, 37, 1, 200)] * 3, [], HALF)
    check_in_pieces(card, task, BlockedAttention(card.runtime, SMALL_TILE))


def test_tensor_cores_come_first_in_half_precision_and_only_on_cards():
    def first(task, **changes):
        return variants(SimpleNamespace(traits=replace(TENSOR_CARD, **changes)), task)[0].name

    for task in (CASES["conv"], CASES["attention-40"], CASES["attention-512"], rounding_task("q4_0", "f16")):
        assert "mma" in first(task, dot_prelude=PLAIN_DOT)
        assert "mma" not in first(task, mma_prelude="")
        assert "mma" not in first(task, kind="phone")
        assert "mma" not in first(replace(task, precision=FULL))


def test_only_instructions_that_compile_and_give_right_values_are_used(card):
    traits = card.runtime.traits
    assert card.runtime._confirmed(traits) == traits
    for fault in ("no_such_instruction(value)", "(value)"):
        broken = f"{traits.mma_prelude}#undef exchange\n#define exchange(value, mask) {fault}\n"
        assert card.runtime._confirmed(replace(traits, mma_prelude=broken)) == replace(traits, mma_prelude="")
