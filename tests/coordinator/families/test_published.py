"""The published models' names and shapes, in files that are all header: their data is a hole, and is not hashed.

The `full_size` tests read lists of real files' tensors ("name [shape]" on each line, as in
arenasys/stable-diffusion-webui-model-toolkit) from the folder in SDNET_TENSOR_LISTS.
"""

import json
import math
import os
import struct
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from diffusers import UNet2DConditionModel
from transformers import CLIPVisionConfig, CLIPVisionModelWithProjection

from sdnet.families import ModelError, families, load_model
from sdnet.families.sd import names
from sdnet.families.sd.synthetic import synthetic_controlnet, synthetic_model
from sdnet.files import digests
from sdnet.files.containers import open_tensors
from sdnet.networks.clip import ClipVisionConfig
from support.ip_adapters import VIT_BIG_G, VIT_H, adapter_shapes, faceid_shapes

UNET, VAE = "model.diffusion_model.", "first_stage_model."
CLIP = "cond_stage_model.transformer.text_model."
DIFFUSERS_UNETS = {
    "sd15": {"cross_attention_dim": 768},
    "sd2": {"cross_attention_dim": 1024, "attention_head_dim": (5, 10, 20, 20), "use_linear_projection": True},
    "sdxl": {
        "block_out_channels": (320, 640, 1280),
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        "transformer_layers_per_block": (1, 2, 10),
        "attention_head_dim": (5, 10, 20),
        "cross_attention_dim": 2048,
        "use_linear_projection": True,
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 256,
        "projection_class_embeddings_input_dim": 2816,
    },
}


@pytest.fixture(autouse=True)
def unhashed(monkeypatch, tmp_path):
    monkeypatch.setenv("SDNET_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(digests, "_hash_span", lambda tensor: f"{tensor.offset:064x}")


def hollow(path, shapes):
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "F16", "shape": list(shape), "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    text = json.dumps(header).encode()
    with open(path, "wb") as file:
        file.truncate(file.write(struct.pack("<Q", len(text)) + text) + end)
    return path


def assert_is_published(model, name):
    expected = synthetic_model(name)
    assert (model.version, model.unexplained, model.native_size) == (expected.version, (), expected.native_size)
    assert [encoder.config for encoder in model.text_encoders] == [encoder.config for encoder in expected.text_encoders]
    assert (model.unet.config.down, model.unet.config.up) == (expected.unet.config.down, expected.unet.config.up)
    assert (model.unet.config.middle, model.vae.config) == (expected.unet.config.middle, expected.vae.config)


@pytest.mark.parametrize("name", DIFFUSERS_UNETS)
def test_every_layer_of_diffusers_unet_is_loaded_and_takes_a_lora(tmp_path, name):
    with torch.device("meta"):
        shapes = {k: tuple(v.shape) for k, v in UNet2DConditionModel(**DIFFUSERS_UNETS[name]).state_dict().items()}
    published = synthetic_model(name)
    ldm = names.ldm_prefixes(published.unet.config)
    state = {UNET + names.rename(key, ldm): shape for key, shape in shapes.items()}
    for prefix, network in zip(
        (VAE, CLIP, "cond_stage_model.1."), (published.vae, *published.text_encoders), strict=False
    ):
        state |= {prefix + key: weight.shape for key, weight in network.weights.items()}
    model = load_model(hollow(tmp_path / "model", state))
    assert_is_published(model, name)

    layers = {key.removesuffix(".weight"): shape for key, shape in shapes.items() if len(shape) > 1}
    lora = {}
    for module, shape in layers.items():
        key = "lora_unet_" + (names.rename(module, ldm) if name == "sdxl" else module).replace(".", "_")
        lora |= {f"{key}.lora_down.weight": (1, *shape[1:]), f"{key}.lora_up.weight": (shape[0], 1)}
    (report,) = model.with_loras([(hollow(tmp_path / "lora", lora), 1)]).loras
    assert (report.applied, report.skipped) == (len(layers), ())


@pytest.fixture(scope="module")
def h94(tmp_path_factory):
    """The two encoders where h94/IP-Adapter has them, without their configurations."""
    root = tmp_path_factory.mktemp("h94")
    for folder, encoder in {"models": VIT_H, "sdxl_models": VIT_BIG_G}.items():
        with torch.device("meta"):
            state = CLIPVisionModelWithProjection(CLIPVisionConfig(**encoder.settings)).state_dict()
        (root / folder / "image_encoder").mkdir(parents=True)
        hollow(root / folder / "image_encoder/model.safetensors", {k: v.shape for k, v in state.items()})
    return root


@pytest.mark.parametrize(
    ("name", "folder", "resampler"),
    [("sd15", "models", {"width": 768, "heads": 12}), ("sdxl", "sdxl_models", {"width": 1280, "heads": 20})],
)
def test_the_published_ip_adapters_find_their_layers_and_their_encoder(h94, caplog, name, folder, resampler):
    with torch.device("meta"):
        unet = UNet2DConditionModel(**DIFFUSERS_UNETS[name])
    numbered = {number: key.removesuffix(".processor") for number, key in enumerate(unet.attn_processors)}
    layers = {number: key for number, key in numbered.items() if key.endswith("attn2")}
    widths, model = [unet.get_submodule(key).inner_dim for key in layers.values()], synthetic_model(name)
    for plus, encoder, other in [
        (False, VIT_H, "sdxl_models"),
        (False, VIT_BIG_G, "models"),
        (True, VIT_H, "sdxl_models"),
    ]:
        shapes = adapter_shapes(unet.config.cross_attention_dim, widths, plus, encoder, tokens=16, **resampler)
        path = hollow(h94 / folder / f"{plus}{encoder.width}.safetensors", shapes)
        adapter, tensors = model.with_ip_adapters([path]).ip_adapters[0], open_tensors(path).tensors
        assert {key: int(weight.digest, 16) for key, weight in adapter.attention.items()} == {
            f"{key}.{role}.weight": tensors[f"ip_adapter.{number}.{role}.weight"].offset
            for number, key in layers.items()
            for role in ("to_k_ip", "to_v_ip")
        }
        assert adapter.encoder.config == ClipVisionConfig(
            encoder.width,
            16,
            encoder.layers - plus,
            encoder.hidden,
            "gelu",
            14,
            16,
            0 if plus else encoder.embedding,
            plus,
        )
        config = adapter.projector.config
        assert (config.tokens, plus and config.resampler.heads) == ((16, resampler["heads"]) if plus else (4, False))
        assert model.with_ip_adapters([path], [h94]).ip_adapters[0].encoder.weights == adapter.encoder.weights
        with pytest.raises(ModelError, match=r"reads .* \(ViT-\w+\), but .* gives .* \(ViT-\w+\); give ViT-"):
            model.with_ip_adapters([path], [h94 / other])

    for plus in (False, True):
        shapes = faceid_shapes(unet.config.cross_attention_dim, widths, plus, VIT_H, rank=128)
        path = hollow(h94 / folder / f"faceid{'-plusv2' * plus}.safetensors", shapes)
        adapted, tensors = model.with_ip_adapters([path]), open_tensors(path).tensors
        assert (adapted.ip_adapters[0].encoder is not None) == adapted.ip_adapters[0].projector.config.shortcut == plus
        for number, key in numbered.items():
            stored = adapted.unet.weights[f"{key}.to_v.weight"].leaves()
            own = {tensors[f"ip_adapter.{number}.to_v_lora.{half}.weight"].offset for half in ("up", "down")}
            assert {int(leaf.digest, 16) for leaf in stored} == own
    with pytest.raises(ModelError, match=f"is an IP-Adapter for {model.version}, but synthetic sd2 is SD 2.x"):
        synthetic_model("sd2").with_ip_adapters([path])
    assert not [record for record in caplog.records if record.levelname != "INFO"]


def listed(**lists):
    if "SDNET_TENSOR_LISTS" not in os.environ:
        pytest.skip("SDNET_TENSOR_LISTS is not set")
    shapes = {}
    for prefix, stem in lists.items():
        for line in (Path(os.environ["SDNET_TENSOR_LISTS"]) / f"{stem}.txt").read_text().splitlines():
            name, shape = line.split(" ", 1)
            shapes[prefix + name] = [4 if n < 0 else n for n in json.loads(shape)]  # a LoRA's rank is left open
    return shapes


@pytest.mark.full_size
@pytest.mark.parametrize(
    ("name", "lists"),
    [
        ("sd15", {UNET: "UNET-v1-SD", CLIP: "CLIP-v1-SD", "model_ema.diffusion_model": "UNET-v1-EMA"}),
        ("sd15", {UNET: "UNET-v1-Inpainting", "cond_stage_model.transformer.": "CLIP-v1-SD"}),
        ("sd2", {UNET: "UNET-v2-SD", "cond_stage_model.model.": "CLIP-v2-SD"}),
        ("sd2", {UNET: "UNET-v2-SD", "conditioner.embedders.0.model.": "CLIP-v2-WD"}),
        (
            "sdxl",
            {
                UNET: "UNET-XL-SD",
                "conditioner.embedders.0.transformer.text_model.": "CLIP-v1-SD",
                "conditioner.embedders.1.model.": "CLIP-XL-SD",
            },
        ),
    ],
)
def test_listed_checkpoints_leave_no_weight_unexplained(tmp_path, name, lists):
    shapes = listed(**lists, **{VAE: "VAE-v1-SD"})
    model = load_model(hollow(tmp_path / "model", shapes))
    assert_is_published(model, name)
    assert model.inpainting == ("Inpainting" in lists[UNET])
    ldm = names.ldm_prefixes(model.unet.config)
    assert {UNET + names.rename(key, ldm) for key in model.unet.weights} == {k for k in shapes if k.startswith(UNET)}


@pytest.mark.full_size
def test_the_listed_controlnet(tmp_path, caplog):
    path = hollow(tmp_path / "control", listed(**{"control_model.": "ControlNet-v1-SD"}))
    assert synthetic_model().load_controlnet(path).config == synthetic_controlnet().config
    assert not caplog.text


@pytest.mark.full_size
@pytest.mark.parametrize("stem", ["LoRA-v1A-UNET", "LoRA-v1A-CLIP"])
def test_every_listed_lora_name_finds_its_target(tmp_path, stem):
    shapes = listed(**{"": stem})
    (report,) = synthetic_model().with_loras([(hollow(tmp_path / "lora", shapes), 1)]).loras
    assert (3 * report.applied, report.skipped) == (len(shapes), ())


KLEIN, QWEN3, FLUX2_VAE = "DiT-FLUX2-klein-4B", "TE-Qwen3-4B", "VAE-FLUX2-32ch"


@pytest.mark.full_size
@pytest.mark.parametrize(
    ("name", "denoiser", "encoder", "vae"),
    [
        ("klein", KLEIN, QWEN3, FLUX2_VAE),
        ("klein", KLEIN, f"{QWEN3}-llamacpp", f"{FLUX2_VAE}-diffusers"),
        ("klein-9b", "DiT-FLUX2-klein-9B", "TE-Qwen3-8B", FLUX2_VAE),
        ("z-image", "DiT-Z-Image", QWEN3, "VAE-FLUX1-16ch"),
        ("flux3", "DiT-FLUX3-klein", "TE-Qwen3-VL-4B", FLUX2_VAE),
        ("flux3", "DiT-FLUX3-klein-base", "TE-Qwen3-VL-4B", FLUX2_VAE),
        ("qwen-image", "DiT-Qwen-Image-2.1", "TE-Qwen3-VL-8B", "VAE-Qwen-Image-2.1-diffusers"),
    ],
)
def test_listed_transformers_leave_no_weight_unexplained(tmp_path, caplog, name, denoiser, encoder, vae):
    lists = {"diffusion_model": denoiser, "llm": encoder, "vae": vae}
    model = load_model(**{option: hollow(tmp_path / option, listed(**{"": stem})) for option, stem in lists.items()})
    published = next(family.synthetic(name) for family in families() if name in family.synthetic_names)
    config = replace(published.denoiser.config, distilled=False) if "base" in denoiser else published.denoiser.config
    assert (model.unexplained, caplog.messages, model.denoiser.config) == ((), [], config)
    assert replace(model.encoder.config, base=1e6) == published.encoder.config
    assert (model.latent.channels, model.latent.downscale) == (published.latent.channels, published.latent.downscale)
