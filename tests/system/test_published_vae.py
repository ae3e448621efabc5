"""Stability AI's published VAE, fetched from the hub by sdnet's own client, against diffusers on the same file.

Random weights keep every activation near 1. Trained ones do not, so these try the half-precision kernels' range.
"""

from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from sdnet import pictures
from sdnet.cluster import PlanRequest, parse_place
from sdnet.families import load_model
from sdnet.runs import Phase, PhaseKind, Workload
from sdnet_proto.halves import widened
from sdnet_proto.reports import LoadOptions
from support import small_models
from support.pixels import psnr

pytestmark = pytest.mark.full_size

VAE, SIDE = "stabilityai/sd-vae-ft-mse", 256


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load_model(small_models.write_model(tmp_path_factory.mktemp("models") / "sd1", "sd1"), vae=VAE)


@pytest.fixture(scope="module")
def reference(model, shared_home):
    [weights] = shared_home.glob("hub/*/*sd-vae-ft-mse/snapshots/*/*.safetensors")
    vae = diffusers.AutoencoderKL.from_pretrained(weights.parent)
    with Image.open(Path(__file__).parents[2] / "docs/demo.png") as strip:
        original = strip.convert("RGB").crop((0, 0, strip.height, strip.height)).resize((SIDE, SIDE))
    with torch.no_grad():
        latent = vae.encode(torch.from_numpy(pictures.to_array(original)).permute(0, 3, 1, 2)).latent_dist.mode()
        decoded = pictures.to_picture(vae.decode(latent).sample.permute(0, 2, 3, 1).numpy())
    return original, latent.permute(0, 2, 3, 1).numpy() * vae.config.scaling_factor, decoded


@pytest.mark.parametrize(("place", "dtype"), [("desk", "f32"), ("desk", "auto"), ("phone", "f32"), ("phone", "f16")])
def test_a_picture_is_encoded_and_decoded_as_diffusers_does_it(pipeline, model, reference, place, dtype):
    original, their_latent, their_picture = reference
    cells = model.latent.cells((SIDE, SIDE))
    encode, decode = (
        Phase(PhaseKind.ENCODE, (model.latent.encoding(*cells),)),
        Phase(PhaseKind.DECODE, (model.latent.decoding(*cells),)),
    )
    workload = Workload(model.label, ("unet", "vae"), ("unet",), (encode, decode))
    with pipeline.cluster.open_session(PlanRequest(workload, parse_place(place), LoadOptions(dtype))) as session:
        latent = widened(session.run(encode, {"x": pictures.to_array(original)})["y"])
        picture = pictures.to_picture(session.run(decode, {"x": latent})["y"])
        used = list(session.used)[-1].report.dtype
    agreement = psnr(picture, their_picture)
    print(
        f"{place} in {used}: {agreement:.0f} dB against diffusers, {psnr(picture, original):.0f} against the original"
    )
    assert dtype in (used, "auto")  # an overflow would have widened it
    assert np.abs(latent - their_latent).mean() < (1e-4 if used == "f32" else 2e-2) * np.abs(their_latent).mean()
    assert agreement >= (45 if used == "f32" else 35)
    assert psnr(picture, original) >= 25
