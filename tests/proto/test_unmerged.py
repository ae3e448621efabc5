"""A weight whose LoRAs are left for the device has the values of the merged one."""

import numpy as np
import pytest

from sdnet_proto.evaluate import evaluate, unmerged
from sdnet_proto.weights import concat, random


def adapted(weight, seed, rank=2):
    rows = weight.shape[0]
    product = random((rows, rank), seed, 1).scale(0.5) @ random((rank, weight.size // rows), seed + 1, 1)
    return weight + product.reshape(*weight.shape)


LINEAR, OTHER = random((6, 32, 1, 1), 0, 1), random((4, 32, 1, 1), 1, 1)


@pytest.mark.parametrize(
    ("weight", "rank"),
    [
        (LINEAR, 0),
        (LINEAR + LINEAR, 0),
        (adapted(LINEAR, 2).scale(2), 0),
        (adapted(random((6, 4, 3, 3), 0, 1), 2), 2),
        (adapted(adapted(LINEAR, 2), 4, 3), 5),
        (adapted(adapted(LINEAR, 2) * LINEAR, 4, 3), 3),
        (adapted(random((6, 32, 1, 1), 0, 1, "q4_0"), 2), 2),
        (concat([adapted(LINEAR, 2), OTHER, adapted(adapted(OTHER, 4), 6, 1)]), 5),
    ],
)
def test_the_change_makes_up_the_difference(weight, rank):
    tensor = unmerged(weight)
    up, down = tensor.change or (np.zeros((weight.shape[0], 0)), np.zeros((0, weight.size // weight.shape[0])))
    assert len(down) == rank
    total = tensor.floats() + (up @ down).reshape(weight.shape)
    np.testing.assert_allclose(total, evaluate(weight).floats(), atol=1e-5)
