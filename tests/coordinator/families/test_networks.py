"""Each network against diffusers or transformers, which read the same folders."""

import shutil

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL, AutoencoderTiny, ControlNetModel, UNet2DConditionModel
from transformers import CLIPTextModel, CLIPTextModelWithProjection

from sdnet import networks
from sdnet.families import load_model
from sdnet.families.sd.synthetic import synthetic_controlnet, synthetic_model
from sdnet.families.sd.unet import unet
from sdnet.families.sd.versions import Version
from sdnet.files.sources import DEMO_FOLDER
from sdnet.runs import graph_of
from sdnet_proto.errors import SdnetError
from sdnet_proto.evaluate import evaluate
from sdnet_proto.graph import Builder
from support import small_models
from support.network_runs import (
    TOKENS,
    GuidedStep,
    channels_last,
    encode_text,
    noise,
    planar,
    pretrained,
    randomised,
    their_text,
)
from support.torch_oracle import relative_error, run_graph

CLOSE = 1e-4


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    made = {family: small_models.write_model(root / family, family) for family in small_models.FAMILIES}
    for family in ("sd1", "sdxl"):
        made[f"{family} inpainting"] = small_models.write_model(root / f"{family}-inpainting", family, inpainting=True)
    return made | {"demo": DEMO_FOLDER}


@pytest.mark.parametrize("name", ["sd1", "sd2", "sdxl", "sd1 inpainting", "sdxl inpainting", "demo"])
def test_unet(folders, name):
    step = GuidedStep(load_model(folders[name]))
    assert step.model.inpainting == ("inpainting" in name)
    assert relative_error(step.ours(), step.theirs(pretrained(UNet2DConditionModel, folders[name] / "unet"))) < CLOSE


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("sd1", {"mid_block_type": None, "down_block_types": ["CrossAttnDownBlock2D"] * 2}),
        (
            "sdxl",
            {
                "mid_block_type": "UNetMidBlock2D",
                "layers_per_block": 2,
                "transformer_layers_per_block": [1, [2, 1]],
                "reverse_transformer_layers_per_block": [[1, 3, 2], 1],
            },
        ),
    ],
    ids=["like Tiny-SD", "like SSD-1B"],
)
def test_pruned_unet(folders, tmp_path, family, changes):
    folder = shutil.copytree(folders[family], tmp_path / "pruned")
    theirs = randomised(UNet2DConditionModel.from_config(UNet2DConditionModel.load_config(folder / "unet") | changes))
    theirs.save_pretrained(folder / "unet")
    step = GuidedStep(load_model(folder))
    assert not step.model.unexplained
    assert relative_error(step.ours(), step.theirs(theirs)) < CLOSE


@pytest.mark.parametrize("name", ["sd1", "sd2", "sdxl", "sd1 inpainting"])
def test_two_controlnets_of_which_one_pools(folders, tmp_path, name):
    step, family = GuidedStep(load_model(folders[name])), name.split()[0]
    paths = {small_models.write_controlnet(tmp_path / str(n), family, seed=n, pooled=n == 1): n * 0.4 for n in (1, 2)}
    unet = pretrained(UNet2DConditionModel, folders[name] / "unet")
    expected = step.theirs(unet, [(pretrained(ControlNetModel, path), strength) for path, strength in paths.items()])
    got = step.ours(controls=[(step.model.load_controlnet(path), strength) for path, strength in paths.items()])
    assert relative_error(got, expected) < CLOSE
    assert relative_error(step.ours(), expected) > 0.05


def test_the_demo_controlnet():
    step = GuidedStep(load_model("demo"))
    control = pretrained(ControlNetModel, DEMO_FOLDER / "controlnet")
    expected = step.theirs(pretrained(UNet2DConditionModel, DEMO_FOLDER / "unet"), [(control, 1.0)])
    assert relative_error(step.ours(controls=[(step.model.load_controlnet("demo"), 1.0)]), expected) < CLOSE


def test_an_sdxl_controlnet_without_attention(folders, tmp_path):
    """As the small ones that diffusers published."""
    config = ControlNetModel.load_config(small_models.write_controlnet(tmp_path, "sdxl"))
    changes = {"down_block_types": ["DownBlock2D"] * 2, "mid_block_type": "UNetMidBlock2D"}
    control = randomised(ControlNetModel.from_config(config | changes))
    control.save_pretrained(tmp_path)
    step = GuidedStep(load_model(folders["sdxl"]))
    expected = step.theirs(pretrained(UNet2DConditionModel, folders["sdxl"] / "unet"), [(control, 1.0)])
    assert relative_error(step.ours(controls=[(step.model.load_controlnet(tmp_path), 1.0)]), expected) < CLOSE


def both_ways(model, picture, latent):
    encoding = model.latent.encoding(*model.latent.cells(picture.shape[:1:-1]))
    for way, x in ((encoding.blueprint, picture), (model.latent.decoder.given(*latent.shape[2:]), latent)):
        results = [run_graph(graph_of(way), {"x": channels_last(item).numpy()})["y"] for item in x.split(1)]
        yield planar(torch.tensor(np.concatenate(results)))


@pytest.mark.parametrize("name", ["sd1", "sdxl", "demo"])
@torch.no_grad()
def test_vae(folders, name):
    theirs, picture, latent = pretrained(AutoencoderKL, folders[name] / "vae"), noise(2, 3, 24, 40), noise(2, 4, 3, 5)
    encoded, decoded = both_ways(load_model(folders[name]), picture, latent)
    scale = theirs.config.scaling_factor
    assert relative_error(encoded, theirs.encode(picture).latent_dist.mean * scale) < CLOSE
    assert relative_error(decoded, theirs.decode(latent / scale).sample) < CLOSE


@pytest.mark.parametrize("family", ["sd1", "sdxl"])
@torch.no_grad()
def test_taesd(folders, tmp_path, family):
    theirs, picture, latent = randomised(AutoencoderTiny()), noise(1, 3, 24, 16), 3 * noise(1, 4, 3, 2)
    theirs.save_pretrained(tmp_path)
    model = load_model(folders[family], taesd=tmp_path)
    assert model.taesd.config == networks.TaesdConfig()
    encoded, decoded = both_ways(model, picture, latent)
    assert relative_error(encoded, theirs.encode(picture).latents) < CLOSE
    assert relative_error(decoded, theirs.decode(latent).sample) < CLOSE


@pytest.mark.parametrize(
    ("name", "clip_skip", "from_end"),
    [("sd1", None, 1), ("sd1", 2, 2), ("demo", 1, 1), ("sd2", None, 1), ("sd2", 2, 1), ("sd2", 3, 2)],
)
@torch.no_grad()
def test_clip(folders, name, clip_skip, from_end):
    """SD 2's folders leave out the last layer, so a skip of 2 is their last."""
    theirs = pretrained(CLIPTextModel, folders[name] / "text_encoder")
    final_norm = getattr(theirs, "text_model", theirs).final_layer_norm
    hidden, pooled = encode_text(load_model(folders[name]).text_encoders[0], clip_skip)
    assert pooled is None
    assert relative_error(hidden, final_norm(their_text(theirs).hidden_states[-from_end])) < CLOSE


@pytest.mark.parametrize(("clip_skip", "from_end"), [(None, 2), (1, 2), (3, 3)])
def test_sdxl_text_encoders(folders, clip_skip, from_end):
    first, second = load_model(folders["sdxl"]).text_encoders
    expected = their_text(pretrained(CLIPTextModel, folders["sdxl"] / "text_encoder"))
    assert relative_error(encode_text(first, clip_skip)[0], expected.hidden_states[-from_end]) < CLOSE
    expected = their_text(pretrained(CLIPTextModelWithProjection, folders["sdxl"] / "text_encoder_2"))
    hidden, pooled = encode_text(second, clip_skip)
    assert relative_error(hidden, expected.hidden_states[-from_end]) < CLOSE
    assert relative_error(pooled, expected.text_embeds) < CLOSE


def test_a_clip_skip_beyond_the_layers_is_refused(folders):
    with pytest.raises(SdnetError, match="use at most 3"):
        encode_text(load_model(folders["sd1"]).text_encoders[0], 4)


def test_a_textual_inversion_replaces_a_tokens_row(folders):
    (encoder,) = load_model(folders["sd1"]).text_encoders
    row = evaluate(encoder.weights["embeddings.token_embedding.weight"]).floats()[777]
    np.testing.assert_array_equal(encoder.embed(TOKENS, {1: row}), encoder.embed([TOKENS[0], 777, *TOKENS[2:]]))


@pytest.mark.parametrize(
    ("name", "family", "parameters"),
    [("sd15", Version.SD1, 859_520_964), ("sd2", Version.SD2, 865_910_724), ("sdxl", Version.SDXL, 2_567_463_684)],
)
def test_synthetic_unets_have_the_published_sizes(name, family, parameters):
    model = synthetic_model(name)
    assert (model.version, sum(weight.size for weight in model.unet.weights.values())) == (family, parameters)


def test_synthetic_sd15_costs_what_the_published_one_does():
    model, b = synthetic_model(), Builder("unet")
    inputs = [b.input(str(shape), shape) for shape in ((2, 64, 64, 4), (2, 1, 1, 320), (2, 77, 1, 768))]
    assert b.finish(out=unet(b, model.unet, *inputs)).flops == pytest.approx(1.607e12, rel=1e-3)
    assert graph_of(model.latent.decoding(64, 64).blueprint).flops == pytest.approx(2.515e12, rel=1e-3)
    assert sum(weight.size for weight in synthetic_controlnet(model).weights.values()) == 361_279_120
