import hashlib

import numpy as np
import pytest
import torch
from PIL import Image

from sdnet.pictures import Previewer, canny, latent_mask, resize_latent, resize_picture, to_array, to_picture


def blobs():
    """Soft shapes with gradients of every direction and strength, from integer arithmetic alone."""
    y, x = np.mgrid[:96, :128]
    waves = [(x * x + 2 * y * y) // 9, (x * y) // 3, 5 * x + (y * y) // 7]
    return Image.fromarray(np.stack([abs(wave % 510 - 255) for wave in waves], axis=-1).astype(np.uint8))


@pytest.mark.parametrize("method", ["bilinear", "bicubic", "nearest", "nearest-exact"])
@pytest.mark.parametrize("size", [(18, 24), (13, 31), (5, 7)])
def test_latents_resize_as_in_torch(method, size):
    latent = torch.randn(1, 4, 9, 12, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.interpolate(latent, size, mode=method).permute(0, 2, 3, 1)
    np.testing.assert_allclose(resize_latent(latent.permute(0, 2, 3, 1).numpy(), *size, method), expected, atol=1e-5)


def test_fits():
    stripes = Image.fromarray(np.tile(np.array([10, 20, 30, 40], np.uint8), (2, 1)))
    assert np.asarray(resize_picture(stripes, (2, 2), "crop", nearest=True))[0].tolist() == [20, 30]
    assert np.asarray(resize_picture(stripes, (6, 2), "fill"))[0].tolist() == [10, 10, 20, 30, 40, 40]
    assert resize_picture(Image.new("RGB", (4000, 1)), (64, 64), "fill").size == (64, 64)
    assert latent_mask(stripes, 1, 2).ravel() * 255 == pytest.approx([15, 35])


def test_arrays_round_trip():
    assert to_picture(to_array(blobs())) == blobs()
    halves = np.linspace(-1.2, 1.2, 64 * 64 * 3).astype(np.float16).reshape(1, 64, 64, 3)
    assert to_picture(halves) == to_picture(halves.astype(np.float32))


@pytest.mark.parametrize(("low", "high", "digest"), [(100, 200, "27c77a5fa3c705f5"), (60, 150, "9e2daa8010f1d32d")])
def test_canny_gives_opencv_pixels(low, high, digest):
    # The digests are those of cv2.Canny(np.asarray(blobs()), low, high), which is too large a dependency for one test.
    edges = np.asarray(canny(blobs(), low, high))[..., 0]
    assert 0.02 < (edges > 0).mean() < 0.5
    assert hashlib.sha256(edges.tobytes()).hexdigest()[:16] == digest


def test_previews_learn_a_vae_from_one_picture():
    rng = np.random.default_rng(0)
    colours = rng.normal(0, 0.15, (4, 3))
    seen, unseen = rng.normal(size=(2, 1, 32, 32, 4))
    previewer = Previewer(4)

    def error():
        return np.abs(to_array(previewer(unseen)) - unseen @ colours).mean()

    assert error() > 0.2
    previewer.learn(seen, to_picture(seen @ colours).resize((256, 256), Image.Resampling.NEAREST))
    assert error() < 0.02
