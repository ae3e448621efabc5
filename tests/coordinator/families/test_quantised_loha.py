"""A LoHa on a quantised matrix."""

import numpy as np
import pytest

from sdnet.families.lora_files import LoraLayer
from sdnet.families.loras import patched, rows_of_each
from sdnet_proto.evaluate import evaluate
from sdnet_proto.factoring import summands
from sdnet_proto.weights import from_array, random

SIDE = 128
FUSED = tuple(random((SIDE, SIDE, 1, 1), seed, 0.1, "q4_0") for seed in range(2))


def with_loha(rank, deviations):
    """The second of two fused matrices with a LoHa on both, and what the LoHa should add to it."""
    rng = np.random.default_rng(0)
    shapes = [(2 * SIDE, rank), (rank, SIDE)] * 2
    a, b, c, d = factors = [rng.normal(0, *each).astype(np.float32) for each in zip(deviations, shapes, strict=True)]
    b[0] = 0
    parts = dict(zip(("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b"), map(from_array, factors), strict=True))
    _, (rows, weight) = rows_of_each(FUSED)
    layer = LoraLayer("qkv", "transformer", "qkv", {})
    return patched(layer, parts, weight, None, 0.5, rows)["weight"], 0.5 * ((a @ b) * (c @ d))[SIDE:]


@pytest.mark.parametrize("deviations", [(0.1, 1, 0.01, 1), (1, 1e-4, 1, 1e-2), (1e-4, 300, 1e-4, 300)])
def test_it_runs_beside_the_matrix_in_factors_that_f16_holds(deviations):
    weight, expected = with_loha(4, deviations)
    base, change = summands(weight)
    assert base == FUSED[1]
    up, down = (evaluate(each).floats() for each in change.operands)
    np.testing.assert_allclose(up @ down, expected, atol=1e-5 * np.abs(expected).max())
    rounded = up.astype(np.float16).astype(np.float32) @ down.astype(np.float16).astype(np.float32)
    np.testing.assert_allclose(rounded, expected, atol=5e-3 * np.abs(expected).max())


def test_a_rank_too_high_to_save_memory_is_merged():
    weight, expected = with_loha(6, (0.1, 1, 0.1, 1))
    assert summands(weight) is None
    np.testing.assert_allclose(
        (evaluate(weight).floats() - evaluate(FUSED[1]).floats())[..., 0, 0], expected, atol=1e-6
    )
