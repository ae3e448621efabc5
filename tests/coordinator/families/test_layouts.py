"""The same weights, however they were saved, make the same model."""

import hashlib
import json
import logging
import shutil

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL, ControlNetModel, UNet2DConditionModel
from diffusers.loaders import single_file_utils
from PIL import Image
from safetensors.torch import save_file

from sdnet.families import ModelError, load_model
from sdnet.families.sd import names
from sdnet.families.sd.embeddings import load_embedding
from sdnet.families.sd.versions import Version
from sdnet.files.sources import DEMO_FOLDER
from sdnet.runs import graph_of
from sdnet_proto.evaluate import evaluate
from support import small_models
from support.gguf_files import write_gguf
from support.preparing import first_task
from support.small_models import checkpoint_tensors, draw, save
from support.torch_oracle import relative_error


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("layouts")
    return {family: small_models.write_model(root / family, family) for family in small_models.FAMILIES}


@pytest.fixture(scope="module")
def models(folders):
    return {family: load_model(folder) for family, folder in folders.items()}


def assert_same_network(got, expected, error=0.0):
    assert got.config == expected.config
    assert got.weights.keys() == expected.weights.keys()
    for name, weight in got.weights.items():
        if weight != expected.weights[name]:
            assert relative_error(evaluate(weight).floats(), evaluate(expected.weights[name]).floats()) <= error, name


def assert_same_model(got, expected, error=0.0):
    assert (got.version, got.unexplained) == (expected.version, ())
    for pair in zip(*((model.unet, model.vae, *model.text_encoders) for model in (got, expected)), strict=True):
        assert_same_network(*pair, error)


def as_torch(state):
    return {name: torch.tensor(np.ascontiguousarray(value)) for name, value in state.items()}


def replaced(state, *swaps):
    for old, new in swaps:
        state = {name.replace(old, new): value for name, value in state.items()}
    return state


@pytest.mark.parametrize("family", small_models.FAMILIES)
def test_a_single_file(folders, models, tmp_path, family):
    model = load_model(small_models.write_checkpoint(tmp_path / "Some Model v1.5.safetensors", family))
    assert (model.label, model.version) == ("Some Model v1.5", Version[family.upper()])
    assert_same_model(model, models[family])


@pytest.mark.parametrize("family", small_models.FAMILIES)
def test_diffusers_reads_the_single_files_of_these_tests_alike(folders, family):
    """So their names are LDM's and not merely sdnet's idea of them."""
    state, config = as_torch(checkpoint_tensors(family)), small_models.unet_config(family)
    unet = UNet2DConditionModel.from_config(UNet2DConditionModel.load_config(folders[family] / "unet"))
    vae = AutoencoderKL.from_config(AutoencoderKL.load_config(folders[family] / "vae"))
    for converted, expected in [
        (single_file_utils.convert_ldm_vae_checkpoint(state, vae.config), small_models.tensors(small_models.VAE)),
        (single_file_utils.convert_ldm_unet_checkpoint(state, unet.config), small_models.tensors(config, family)),
    ]:
        assert all(np.array_equal(converted[name], value) for name, value in expected.items())


@pytest.mark.parametrize(
    ("family", "swaps"),
    [
        ("sd1", [("transformer.text_model.", "transformer.")]),
        ("sd2", [("cond_stage_model.model.", "conditioner.embedders.0.model.")]),
        ("sdxl", [("conditioner.embedders.0.", "text_encoders.clip_l."), ("first_stage_model.", "vae.")]),
    ],
)
def test_other_prefixes(models, tmp_path, family, swaps):
    assert_same_model(load_model(save(tmp_path / "m", replaced(checkpoint_tensors(family), *swaps))), models[family])


def test_a_text_projection_saved_as_a_linear_layer(models, tmp_path):
    state, name = checkpoint_tensors("sdxl"), "conditioner.embedders.1.model.text_projection"
    state[f"{name}.weight"] = state.pop(name).T
    assert_same_model(load_model(save(tmp_path / "m", state)), models["sdxl"])


def test_leftovers_of_training_pass_silently_and_strangers_with_a_warning(models, tmp_path, caplog):
    needless = [
        "model_ema.decay",
        "betas",
        "sqrt_alphas_cumprod",
        "posterior_mean_coef1",
        "first_stage_model.loss.logvar",
    ]
    state = checkpoint_tensors() | dict.fromkeys(needless, np.ones(3))
    state["cond_stage_model.transformer.text_model.embeddings.position_ids"] = np.arange(77.0)[None]
    state["cond_stage_model.model.token_embedding.weight"] = draw("from a merge with SD 2", (8, 48))
    with caplog.at_level(logging.WARNING):
        assert_same_model(load_model(save(tmp_path / "a", state)), models["sd1"])
        assert not caplog.text
        stowaway = "lora_te_text_model_encoder_layers_0_mlp_fc1.lora_up.weight"
        assert load_model(save(tmp_path / "b", state | {stowaway: np.ones(2)})).unexplained == (stowaway,)
        assert stowaway in caplog.text


@pytest.mark.parametrize(
    ("dtype", "error"),
    [(torch.float32, 0), (torch.bfloat16, 0.005), (torch.float8_e4m3fn, 0.2), (torch.float8_e5m2, 0.2)],
)
def test_types(models, tmp_path, dtype, error):
    save_file({name: value.to(dtype) for name, value in as_torch(checkpoint_tensors("sd2")).items()}, tmp_path / "m")
    assert_same_model(load_model(tmp_path / "m"), models["sd2"], error)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_ckpt_with_strided_kernels(models, tmp_path, zipped):
    state = as_torch(checkpoint_tensors("sdxl"))
    state |= {k: v.to(memory_format=torch.channels_last) for k, v in state.items() if v.ndim == 4 and "middle" in k}
    torch.save({"state_dict": state, "epoch": 6}, tmp_path / "m.ckpt", _use_new_zipfile_serialization=zipped)
    assert_same_model(load_model(tmp_path / "m.ckpt"), models["sdxl"])


def test_a_gguf_with_the_names_that_stable_diffusion_cpp_converts_to(models, tmp_path):
    state = replaced(
        checkpoint_tensors("sdxl"),
        ("conditioner.embedders.0.", "cond_stage_model."),
        ("1.model.transformer.resblocks", "1.model.encoder.layers"),
        ("1.model.token_embedding", "1.model.embeddings.token_embedding"),
        ("positional_embedding", "embeddings.position_embedding.weight"),
        ("conditioner.embedders.1.model.", "cond_stage_model.1.transformer.text_model."),
        *[(".attn.in_proj_", ".self_attn.in_proj."), (".attn.out_proj", ".self_attn.out_proj")],
        *[("ln_final", "final_layer_norm"), (".ln_", ".layer_norm"), ("c_fc", "fc1"), ("c_proj", "fc2")],
    )
    projection = "cond_stage_model.1.transformer.text_model.text_projection"
    state[projection] = state[projection].T.copy()  # under this name, that tool reads it as a linear layer's weight
    assert_same_model(load_model(write_gguf(tmp_path / "m.gguf", state, "Q8_0")), models["sdxl"], 0.01)


def test_the_vae_that_stable_diffusion_cpp_adds_to_a_gguf_replaces_the_first(models, tmp_path, caplog):
    state = checkpoint_tensors()
    for name in [name for name in state if name.startswith("first_stage_model.")]:
        state[name.replace("first_stage_model.", "vae.")], state[name] = state[name], state[name] * 0
    assert_same_model(load_model(write_gguf(tmp_path / "m.gguf", state, "Q8_0")), models["sd1"], 0.01)
    assert not caplog.text
    # Other tools keep the first in a checkpoint.
    assert any(name.startswith("vae.") for name in load_model(save(tmp_path / "m", state)).unexplained)


def test_a_pruned_unet_whose_blocks_are_numbered_with_gaps(models, tmp_path):
    """Converters number Tiny-SD's blocks as if it had all of them, with each upsampler in a block of its own."""
    swaps = [("input_blocks.3.", "input_blocks.4."), ("input_blocks.2.", "input_blocks.3.")]
    swaps += [("output_blocks.3.", "output_blocks.4."), ("output_blocks.2.", "output_blocks.3.")]
    state = replaced(checkpoint_tensors(), *swaps, ("output_blocks.1.1.conv", "output_blocks.2.1.conv"))
    assert_same_model(load_model(save(tmp_path / "m", state)), models["sd1"])


def test_a_folder_of_shards_variants_and_pickles(folders, models, tmp_path):
    folder = shutil.copytree(folders["sd1"], tmp_path / "m")
    weights = "diffusion_pytorch_model.safetensors"
    (folder / "unet" / weights).unlink()
    UNet2DConditionModel.from_pretrained(folders["sd1"] / "unet").save_pretrained(folder / "unet", max_shard_size="1MB")
    (folder / "vae" / weights).rename(folder / "vae/diffusion_pytorch_model.fp16.safetensors")
    (folder / "vae" / weights).write_text("version https://git-lfs.github.com/spec/v1\n")
    (folder / "vae" / f"._{weights}").write_text("macOS")
    (folder / "text_encoder/model.safetensors").unlink()
    torch.save(
        as_torch(small_models.tensors(small_models.clip_configs("sd1")[0])), folder / "text_encoder/pytorch_model.bin"
    )
    assert_same_model(load_model(folder), models["sd1"])
    assert_same_model(load_model(folder / "model_index.json"), models["sd1"])

    next((folder / "unet").glob("*00002-of*")).unlink()
    with pytest.raises(ModelError, match=r"00002-of.* is missing"):
        load_model(folder)


MARKER = np.zeros(0, "f4")


@pytest.mark.parametrize(
    ("family", "tensors", "metadata", "yaml", "expected"),
    [
        ("sd1", {}, {}, "", ("epsilon", False, 512)),
        ("sd2", {}, {}, "", ("unknown", False, 512)),
        ("sd2", {}, {}, "model:\n  params:\n    parameterization: 'v'\n    linear_end: 0.0120", ("v", False, 768)),
        ("sd2", {}, {}, "model: {params: {linear_start: 8.5e-4}}", ("epsilon", False, 512)),
        ("sd2", {}, {}, "model: [unclosed", ("unknown", False, 512)),
        ("sd2", {}, {"modelspec.prediction_type": "epsilon"}, "", ("epsilon", False, 512)),
        ("sd1", {}, {"ss_v_parameterization": "True"}, "", ("v", False, 512)),
        ("sdxl", {"v_pred": MARKER, "ztsnr": MARKER}, {"modelspec.prediction_type": "epsilon"}, "", ("v", True, 1024)),
        ("sdxl", {}, {"modelspec.architecture": "stable-diffusion-xl-turbo-v1"}, "", ("epsilon", False, 512)),
    ],
)
def test_what_a_checkpoint_predicts(tmp_path, family, tensors, metadata, yaml, expected):
    if yaml:
        (tmp_path / "m.v2.yaml").write_text(yaml)
    model = load_model(save(tmp_path / "m.v2.safetensors", checkpoint_tensors(family) | tensors, metadata or None))
    assert (model.prediction, model.zero_snr, model.native_size) == expected
    assert (model.betas, model.unexplained) == ((0.00085, 0.012), ())


def test_a_folders_scheduler_and_the_override(tmp_path):
    folder = small_models.write_model(tmp_path, "sd2")
    settings = {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True, "beta_end": 0.02}
    (folder / "scheduler/scheduler_config.json").write_text(json.dumps(settings))
    model = load_model(folder)
    assert (model.prediction, model.zero_snr, model.betas, model.native_size) == ("v", True, (0.00085, 0.02), 64)
    assert load_model(folder, prediction="eps").prediction == "epsilon"


def test_separate_vaes(tmp_path):
    state = {name: value for name, value in checkpoint_tensors().items() if not name.startswith("first_stage")}
    bare = save(tmp_path / "bare", state)
    with pytest.raises(ModelError, match="has no VAE; add one with --vae"):
        load_model(bare)

    expected = load_model(bare, vae=small_models.write_vae(tmp_path / "folder", seed=5)).vae
    ldm = small_models.ldm_vae_tensors(5)
    torch.save(
        {"state_dict": as_torch(ldm | {"loss.logvar": np.ones(1)}), "callbacks": {json.JSONDecoder: 1}},
        tmp_path / "a.pt",
    )
    old_names = [("to_q", "query"), ("to_k", "key"), ("to_v", "value"), ("to_out.0", "proj_attn")]
    for path in (
        tmp_path / "a.pt",
        save(tmp_path / "old", replaced(small_models.tensors(small_models.VAE, seed=5), *old_names)),
        small_models.write_checkpoint(tmp_path / "whole", seed=5),
    ):
        model = load_model(bare, vae=path)
        assert not model.unexplained
        assert_same_network(model.vae, expected)

    model = load_model(bare, vae=save(tmp_path / "half", {k: v for k, v in ldm.items() if not k.startswith("encoder")}))
    assert graph_of(model.latent.decoding(2, 2).blueprint).output_shapes["y"] == (1, 16, 16, 3)
    with pytest.raises(ModelError, match="has no VAE encoder"):
        first_task(model=bare, vae=tmp_path / "half", init_img=Image.new("RGB", (64, 64)))


def test_a_bare_vae_has_the_usual_groups_unless_it_is_shaped_like_the_models_own(tmp_path):
    shutil.copy(DEMO_FOLDER / "vae/diffusion_pytorch_model.safetensors", tmp_path / "alike")
    assert load_model("demo", vae=tmp_path / "alike").vae.config.groups == 8
    assert load_model("demo", vae=save(tmp_path / "other", small_models.ldm_vae_tensors())).vae.config.groups == 32


def test_the_original_taesd_in_two_files(folders, tmp_path):
    expected = load_model(folders["sd1"], taesd=small_models.write_taesd(tmp_path / "folder")).taesd
    halves = {"encoder": {}, "decoder": {}}
    for name, value in small_models.tensors(small_models.TAESD).items():
        half, _, number, rest = name.split(".", 3)
        halves[half][f"{int(number) + (half == 'decoder')}.{rest}"] = value
    torch.save(as_torch(halves["decoder"]), tmp_path / "taesd_decoder.pth")
    alone = load_model(folders["sd1"], taesd=tmp_path / "taesd_decoder.pth").taesd
    assert (alone.config.encoder_blocks, alone.config.decoder_blocks) == ((), expected.config.decoder_blocks)

    torch.save(as_torch(halves["encoder"]), tmp_path / "taesd_encoder.pth")
    for path in (tmp_path / "taesd_decoder.pth", tmp_path / "taesd_encoder.pth", tmp_path):
        assert_same_network(load_model(folders["sd1"], taesd=path).taesd, expected)
    assert_same_network(load_model(folders["sd1"], vae=tmp_path / "folder").taesd, expected)


def ldm_controlnet(state, family="sd1"):
    prefixes = names.ldm_prefixes(small_models.controlnet_config(family).unet)
    for index, name in enumerate(["conv_in", *(f"blocks.{n}" for n in range(6)), "conv_out"]):
        prefixes[f"controlnet_cond_embedding.{name}"] = f"input_hint_block.{2 * index}"
        prefixes[f"controlnet_down_blocks.{index}"] = f"zero_convs.{index}.0"
    return {names.rename(name, prefixes): value for name, value in state.items()}


@pytest.mark.parametrize("family", small_models.FAMILIES)
def test_controlnet_layouts(models, tmp_path, family):
    model, folder = models[family], small_models.write_controlnet(tmp_path / "folder", family)
    state = small_models.tensors(small_models.controlnet_config(family), family, 1)
    bare = ldm_controlnet(state, family)
    prefixed = {f"control_model.{name}": value for name, value in bare.items()}
    config = ControlNetModel.from_config(ControlNetModel.load_config(folder)).config
    converted = single_file_utils.convert_controlnet_checkpoint(as_torch(prefixed), config)
    assert all(np.array_equal(converted[name], v) for name, v in state.items() if "add_embedding" not in name)

    torch.save(as_torch(prefixed), tmp_path / "a.pth")
    whole = prefixed | checkpoint_tensors(family)
    for path in (tmp_path / "a.pth", *(save(tmp_path / str(n), s) for n, s in enumerate((state, bare, whole)))):
        assert_same_network(model.load_controlnet(path), model.load_controlnet(folder))


@pytest.mark.parametrize("inpainting", [False, True])
def test_a_difference_controlnet_gets_the_base_weights_added(tmp_path, inpainting):
    model = load_model(small_models.write_model(tmp_path / "model", inpainting=inpainting))
    state = small_models.tensors(small_models.controlnet_config("sd1"), seed=1)
    base = small_models.tensors(model.unet.config)
    base["conv_in.weight"] = base["conv_in.weight"][:, :4]
    difference = ldm_controlnet({name: value.astype("f4") - base.get(name, 0) for name, value in state.items()})
    got = model.load_controlnet(save(tmp_path / "difference", difference | {"difference": np.ones(())}))
    assert_same_network(got, model.load_controlnet(save(tmp_path / "whole", state)), 1e-6)


def test_shuffle_is_known_by_its_yaml_its_name_or_its_hash(models, tmp_path, monkeypatch):
    state = small_models.tensors(small_models.controlnet_config("sd1"))
    (tmp_path / "mine.yaml").write_text("model:\n  params:\n    global_average_pooling: True\n")
    for name, pooled in {"control_v11e_sd15_shuffle": True, "mine": True, "control_v11p_sd15_canny": False}.items():
        assert models["sd1"].load_controlnet(save(tmp_path / f"{name}.safetensors", state)).config.pooled == pooled
    assert models["sd1"].load_controlnet(save(tmp_path / "controlV11Shuffle_v10.safetensors", state)).config.pooled
    path = save(tmp_path / "renamed.safetensors", state)
    short_hash = hashlib.sha256(path.read_bytes()[0x100000:0x110000]).hexdigest()[:8]
    monkeypatch.setattr("sdnet.families.sd.controlnet._SHUFFLE_HASHES", (short_hash,))
    assert models["sd1"].load_controlnet(path).config.pooled


def test_textual_inversions(models, tmp_path):
    vectors = torch.randn(3, 32)
    layouts = {
        "a1111.pt": {"string_to_token": {"*": 265}, "string_to_param": {"*": torch.nn.Parameter(vectors)}, "name": "x"},
        "original.pt": {
            "string_to_token": {"*": torch.tensor(265)},
            "string_to_param": torch.nn.ParameterDict({"*": vectors}),
        },
        "diffusers.bin": {"<cat-toy>": vectors},
        "batched.pt": {"emb_params": vectors[None]},
    }
    for name, content in layouts.items():
        torch.save(content, tmp_path / name)
        embedding = load_embedding(tmp_path / name, models["sd1"])
        assert (embedding.name, embedding.tokens) == (name.partition(".")[0], 3)
        np.testing.assert_array_equal(embedding.vectors[0], vectors)
    assert load_embedding(save(tmp_path / "one", {"<word>": vectors[0].numpy()}), models["sd1"]).tokens == 1
    both = load_embedding(small_models.write_embedding(tmp_path / "both", models["sdxl"]), models["sdxl"])
    assert [rows.shape for rows in both.vectors] == [(2, 32), (2, 48)]
