"""What cannot be loaded is named, with the remedy, before anything is hashed."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdnet.families import ModelError, load_model
from sdnet.families.describing import describe
from sdnet.families.sd.embeddings import load_embedding
from sdnet.families.sd.synthetic import synthetic_model
from sdnet.files import digests
from support import small_models
from support.damage import json_values
from support.small_models import checkpoint_tensors, draw, save

UNET = "model.diffusion_model."


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("refusals")
    for family in small_models.FAMILIES:
        small_models.write_model(root / family, family)
        small_models.write_controlnet(root / f"control-{family}", family)
    return root


@pytest.fixture(scope="module")
def models(root):
    return {family: load_model(root / family) for family in small_models.FAMILIES}


@pytest.fixture(scope="module")
def state():
    return _Terse(
        {name: value[:64] if "token_embedding" in name else value for name, value in checkpoint_tensors().items()}
    )


class _Terse(dict):
    def __repr__(self):
        return "state"  # hypothesis prints every argument


@pytest.fixture
def refused(models, monkeypatch):
    monkeypatch.setattr(digests, "_FileDigests", lambda path: pytest.fail(f"{path} was hashed"))
    return lambda cause: pytest.raises(ModelError, match=cause)


def named(path, *names):
    return save(path, dict.fromkeys(names, np.ones((2, 2, 2, 2), "f2")))


def test_missing_files(tmp_path, refused):
    named(tmp_path / "dreamy_v8.safetensors", "a")
    with refused(r"there is no model at .*dreamy\.safetensors; did you mean .*dreamy_v8\.safetensors\?"):
        load_model(tmp_path / "dreamy.safetensors")
    named(tmp_path / "other.ckpt", "a")
    with refused(r"holds several files; name one.*'other\.ckpt'"):
        load_model(tmp_path)
    (tmp_path / "empty").mkdir()
    with refused("holds no model"):
        load_model(tmp_path / "empty")
    for name in ("", "\0", "x" * 5000):
        with refused("there is no model at"):
            load_model(name)


def test_a_file_under_the_wrong_flag(root, models, tmp_path, refused):
    model = models["sd1"]
    lora, checkpoint = small_models.write_lora(tmp_path / "a", model), small_models.write_checkpoint(tmp_path / "b")
    for path, cause in {
        lora: "is a LoRA, not a model; give it with --lora",
        root / "control-sd1": "is a ControlNet, not a model; give it with --control-net",
        root / "sd1/vae": "is a VAE, not a model; give it with --vae",
        root / "sd1/unet": "is a denoiser alone",
        root / "sd1/text_encoder": "is a text encoder, not a model",
        small_models.write_taesd(tmp_path / "c"): "is a TAESD, not a model",
        small_models.write_embedding(tmp_path / "d", model): "is a textual inversion, not a model",
        named(tmp_path / "e", "fc.weight", "fc.bias"): r"not a model that sdnet knows: .* like 'fc\.bias'",
    }.items():
        with refused(cause):
            load_model(path)
    with refused("is a LoRA, not a VAE"):
        load_model(checkpoint, vae=lora)
    with refused("is a model, not a ControlNet"):
        model.load_controlnet(checkpoint)
    with refused("is a model, not a LoRA"):
        model.with_loras([(checkpoint, 1)])
    with refused("is a LoRA, not a textual inversion"):
        load_embedding(lora, model)


@pytest.mark.parametrize(
    ("architecture", "tensors"),
    [
        ("SD3", [f"{UNET}joint_blocks.0.x_block.attn.qkv.weight", "first_stage_model.decoder.conv_in.weight"]),
        ("FLUX.1", ["double_blocks.0.img_attn.qkv.weight"]),
        ("PiD", ["net.lq_proj.latent_proj.0.weight", "net.a"]),
        ("Ideogram 4", ["embed_image_indicator.weight", "a"]),
        ("ERNIE-Image", ["layers.0.adaLN_sa_ln.weight", "a"]),
        ("Ovis-Image", ["double_blocks.0.img_mlp.gate_proj.weight", "a"]),
        ("FLUX.1", ["single_transformer_blocks.0.proj_mlp.weight", "context_embedder.weight"]),
        ("PixArt", ["adaln_single.linear.weight"]),
        ("Stable Cascade", ["clip_txt_pooled_mapper.weight"]),
        ("Stable Video Diffusion", [f"{UNET}input_blocks.1.0.time_stack.in_layers.0.weight"]),
        ("Playground v2.5", ["edm_mean", f"{UNET}input_blocks.0.0.weight"]),
        ("T2I-Adapter", ["body.0.block1.weight", "conv_in.weight"]),
        ("T2I-Adapter", ["adapter.body.0.resnets.0.block1.weight"]),
        ("Control-LoRA", ["lora_controlnet", "input_hint_block.0.weight", "input_blocks.1.0.in_layers.2.up"]),
        ("ControlNet-LLLite", ["lllite_unet_input_blocks_4_1.down.0.weight"]),
        ("ControlNet-LLLite", ["lllite_dit_blocks_0_self_attn_q_proj.down.weight", "a"]),
        ("transformer's ControlNet", ["controlnet_blocks.0.weight", "transformer_blocks.0.img_mod.1.weight"]),
        ("MOSS-Image", ["layers.0.proj.ffn_up_gate.weight", "a"]),
        ("Hunyuan Video", ["context_embedder.token_refiner.a", "single_transformer_blocks.0.proj_mlp.weight"]),
        ("Zeta-Chroma", ["cap_pad_token", "dec_net.cond_embed.weight"]),
        ("CogVideoX", ["time_embedding.linear_1.weight", "transformer_blocks.0.norm2.norm.weight"]),
        ("Ovis-Image", ["double_blocks.0.img_mlp.gate_proj.weight", "text_encoders.layers.0.self_attn.q_norm.weight"]),
        ("Qwen3.5", ["model.layers.0.linear_attn.in_proj_qkv.weight", "model.visual.blocks.0.norm1.weight"]),
        ("Qwen2.5-VL", ["visual.merger.ln_q.weight", "visual.blocks.0.norm1.weight"]),
        ("mixture of experts", ["blk.0.attn_q_norm.weight", "blk.0.ffn_gate_exps.weight"]),
        ("DC-AE", ["decoder.conv_in.weight", "decoder.up_blocks.0.0.conv.weight"]),
        ("RCAN", ["body.0.body.0.body.0.weight", "a"]),
        ("SigLIP", ["vision_model.head.probe"]),
        ("language model", ["blk.0.attn_q.weight"]),
    ],
)
def test_other_architectures_are_named(models, tmp_path, refused, architecture, tensors):
    path = named(tmp_path / "file", *tensors)
    with refused(f"{architecture}.*an architecture that sdnet lacks"):
        load_model(path)
    with refused(architecture):
        models["sd1"].load_controlnet(path)
    assert architecture in describe(str(path), "model").family or "Control" in architecture


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({f"{UNET}input_blocks.0.0.weight": np.ones((32, 8, 3, 3))}, "InstructPix2Pix"),
        ({f"{UNET}input_blocks.0.0.weight": np.ones((32, 5, 3, 3))}, "depth-to-image"),
        ({f"{UNET}out.0.bias": None}, r"the denoiser of .* is incomplete: it lacks conv_norm_out\.bias"),
        ({f"{UNET}out.0.bias": np.ones(5)}, r"conv_norm_out\.bias has the shape \(5,\), not \(32,\)"),
        ({f"{UNET}out.0.bias": np.ones(32, "i1")}, "as integers"),
        ({"cond_stage_model.": None}, "but no text encoder"),
    ],
)
def test_unusable_checkpoints(state, tmp_path, refused, changes, cause):
    removed = tuple(name for name, value in changes.items() if value is None)
    with refused(cause):
        load_model(save(tmp_path / "m", {k: v for k, v in (state | changes).items() if not k.startswith(removed)}))


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("unet/config.json", "<html>", "not a JSON object"),
        ("unet/config.json", '{"flip_sin_to_cos": false}', "sets flip_sin_to_cos to 'False'"),
        ("unet/config.json", '{"attention_head_dim": 7}', "do not fit together"),
        ("scheduler/scheduler_config.json", '{"prediction_type": "sample"}', "sets prediction_type to 'sample'"),
        ("unet/diffusion_pytorch_model.safetensors", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("unet/diffusion_pytorch_model.safetensors", None, "has no weights in its unet folder"),
    ],
)
def test_unusable_folders(root, tmp_path, refused, file, content, cause):
    folder = shutil.copytree(root / "sd1", tmp_path / "m")
    (folder / file).unlink() if content is None else (folder / file).write_text(content)
    with refused(cause):
        load_model(folder)


def test_another_pipeline_is_named(tmp_path, refused):
    (tmp_path / "model_index.json").write_text('{"_class_name": "FluxPipeline"}')
    with refused("is FLUX.1, an architecture that sdnet lacks"):
        load_model(tmp_path)


def test_a_controlnet_for_another_family(root, models, refused):
    for made_for, other in models.items():
        for model in (model for model in models.values() if model is not other):
            with refused(f"is a ControlNet for {other.version}, but {model.label} is {model.version}"):
                model.load_controlnet(root / f"control-{made_for}")
    with refused(r"demo is a ControlNet for an SD 1\.x model of another shape, not for synthetic sd15"):
        synthetic_model().load_controlnet("demo")


def test_an_autoencoder_for_another_family(root, tmp_path, refused, monkeypatch):
    monkeypatch.setattr("sdnet.families.sd.loading._latents_by_trial", lambda *_: None)  # the trial hashes the VAE
    vae = small_models.ldm_vae_tensors()
    for path, made_for in {
        root / "sdxl/vae": "SDXL, by its scaling_factor",
        root / "sdxl": "SDXL, by its scaling_factor",
        save(tmp_path / "sdxl_vae.safetensors", vae): "SDXL, by its name",
        save(
            tmp_path / "a", vae, {"modelspec.architecture": "stable-diffusion-xl-v1-base/vae"}
        ): "SDXL, by its metadata",
        small_models.write_checkpoint(tmp_path / "b", "sdxl"): "SDXL",
        small_models.write_taesd(tmp_path / "taesdxl"): "SDXL, by its name",
        save(tmp_path / "ae", vae | {"decoder.conv_in.weight": np.ones((64, 16, 3, 3))}): "SD3, FLUX.1 or Z-Image",
    }.items():
        with refused(f"for {made_for}, but sd1 is SD 1.x"):
            load_model(root / "sd1", vae=path)
    with refused(r"is a VAE for SD 1\.x and SD 2\.x, by its name, but sdxl is SDXL"):
        load_model(root / "sdxl", vae=save(tmp_path / "vae-ft-mse-840000-ema-pruned.safetensors", vae))


def test_unusable_embeddings(tmp_path, refused):
    for base, content, cause in [
        ("sd15", {"emb_params": draw("", (2, 1024))}, "for SD 2.x, but .* is SD 1.x"),
        ("sdxl", {"emb_params": draw("", (2, 768))}, "for SD 1.x, but .* is SDXL"),
        ("sd15", {"clip_l": draw("", (2, 768)), "clip_g": draw("", (2, 1280))}, "for SDXL, but .* is SD 1.x"),
        ("sd15", {"emb_params": draw("", (2, 32))}, "32 wide, not 768"),
        ("sd15", {"emb_params": np.full((1, 768), np.nan)}, "not finite"),
        ("sd15", {"emb_params": draw("", (1025, 768))}, "may have 1,024"),
    ]:
        with refused(cause):
            load_embedding(save(tmp_path / "e", content), synthetic_model(base))


@pytest.fixture
def unhashed(monkeypatch):
    monkeypatch.setattr(digests, "_hash_span", lambda tensor: "0" * 64)


@given(data=st.data())
def test_a_checkpoint_with_tensors_spoiled_loads_or_is_refused(root, state, unhashed, data):
    telling = (
        "input_blocks.0.0",
        "out.2",
        "in_layers.2",
        "attn2.to_k",
        "embedding",
        "fc1",
        "conv_in",
        "conv1",
        "op.",
        "conv.",
    )
    spoiled = dict(state)
    for name in data.draw(
        st.sets(st.sampled_from([n for n in state if any(word in n for word in telling)]), max_size=2)
    ):
        shape = data.draw(st.none() | st.lists(st.sampled_from([0, 1, 3, 33]), max_size=3))
        spoiled.pop(name) if shape is None else spoiled.update({name: np.ones(shape, "f2")})
    try:
        assert load_model(save(root / "spoiled", spoiled)).unet.config == small_models.unet_config("sd1")
    except ModelError as refusal:
        assert "spoiled" in str(refusal)


SETTINGS = {
    "unet/config.json": [
        "attention_head_dim",
        "num_attention_heads",
        "norm_num_groups",
        "norm_eps",
        "sample_size",
        "act_fn",
    ],
    "vae/config.json": ["scaling_factor", "norm_num_groups", "latents_mean"],
    "text_encoder/config.json": ["num_attention_heads", "hidden_act"],
    "scheduler/scheduler_config.json": ["prediction_type", "beta_start", "beta_schedule", "num_train_timesteps"],
    "model_index.json": ["_class_name", "text_encoder_2", "vae"],
}


@given(st.sampled_from([(file, key) for file, keys in SETTINGS.items() for key in keys]), json_values)
def test_any_setting_loads_or_is_refused(root, unhashed, setting, value):
    path, key = root / "sd2" / setting[0], setting[1]
    original = path.read_text()
    path.write_text(json.dumps(json.loads(original) | {key: value}))
    try:
        assert load_model(root / "sd2").version == "SD 2.x"
    except ModelError as refusal:
        assert "sd2" in str(refusal)
    finally:
        path.write_text(original)
