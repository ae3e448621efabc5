import numpy as np
import pytest

from sdnet.sampling import Noise

SHAPE = (1, 24, 16, 4)


@pytest.mark.parametrize("rng", ["cpu", "cuda"])
@pytest.mark.parametrize("strength", [0.1, 0.5, 1])
def test_each_column_turns_towards_the_subseeds_by_the_strength(rng, strength):
    def angles(a, b):
        a, b = (each / np.linalg.norm(each, axis=1, keepdims=True) for each in (a, b))
        return 2 * np.arcsin(np.linalg.norm(a - b, axis=1) / 2)

    start, end, mixed = (noise(SHAPE) for noise in (Noise(1, rng), Noise(2, rng), Noise(1, rng, 2, strength)))
    whole = angles(start, end)
    # As in A1111, the two are mixed at their own lengths, with the weights of unit vectors.
    weights = (np.sin(share * whole)[:, None] / np.sin(whole)[:, None] for share in (1 - strength, strength))
    np.testing.assert_allclose(mixed, sum(map(np.multiply, weights, (start, end))), atol=1e-5)
    assert (angles(start, mixed) / whole).mean() == pytest.approx(strength, abs=0.02)
    assert mixed.dtype == np.float32 and mixed.std() == pytest.approx(1, abs=0.06)


def test_only_the_first_latent_is_varied():
    plain, varied = Noise(1), Noise(1, "cpu", 2, 0.3)
    assert [np.array_equal(plain(SHAPE), varied(SHAPE)) for _ in range(3)] == [False, True, True]


@pytest.mark.parametrize(("subseed", "strength"), [(2, 0), (1, 0.5)])
def test_no_strength_or_the_same_seed_changes_nothing(subseed, strength):
    np.testing.assert_allclose(Noise(1, "cpu", subseed, strength)(SHAPE), Noise(1)(SHAPE), atol=1e-6)
