"""Files that hold a weight in an unusual way, or that lie inside a diffusers folder."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from sdnet.families import ModelError, load_model
from sdnet.families.sd import names
from sdnet.families.vae import vae_tensors
from sdnet.files.containers import open_shards, open_tensors
from sdnet_proto.evaluate import evaluate
from support import small_models, small_transformers
from support.small_models import draw, save
from support.small_transformers import state

LAYER, OURS = "layers.1.feed_forward.w1", "layers.1.gate.weight"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return small_transformers.write_folder(tmp_path_factory.mktemp("forms") / "pipeline", "z-image")


@pytest.fixture
def load(folder, tmp_path):
    """Z-Image, with these tensors put into its denoiser."""

    def loaded(changes):
        tensors = {name: torch.as_tensor(each) for name, each in (state("z-image", "transformer") | changes).items()}
        path = tmp_path / "diffusion_pytorch_model.safetensors"
        save_file({name: each.contiguous().clone() for name, each in tensors.items()}, path)
        return load_model(folder, diffusion_model=path)

    return loaded


def values(model, name):
    return evaluate(model.denoiser.weights[name]).floats().squeeze()


@pytest.mark.parametrize(("dtype", "most"), [(torch.float8_e4m3fn, 448), (torch.int8, 127)])
@pytest.mark.parametrize("transposed", [False, True])
def test_sdnq_with_a_scale_for_each_row(load, dtype, most, transposed):
    changes, expected = {}, {}
    for layer, ours in {LAYER: OURS, "layers.1.attention.to_q": "layers.1.q.weight"}.items():  # the second is square
        weight = torch.tensor(state("z-image", "transformer")[f"{layer}.weight"]).float()
        scale = weight.abs().amax(1, keepdim=True) / most
        narrow = (weight / scale).to(dtype)
        expected[ours] = (narrow.float() * scale).numpy()
        changes |= {f"{layer}.weight": narrow, f"{layer}.scale": scale}
    model = load({name: each.T for name, each in changes.items()} if transposed else changes)
    for name, weight in expected.items():
        np.testing.assert_allclose(values(model, name), weight, rtol=1e-5)


def test_other_quantisations_are_refused_by_name(load, tmp_path):
    rows, columns = state("z-image", "transformer")[f"{LAYER}.weight"].shape
    plain = {"weight": np.ones((rows, columns), "i1"), "scale": np.full((rows, 1), 0.1, "f4")}
    grouped = {"weight": np.ones((rows, 2, columns // 2), "i1"), "scale": np.ones((rows, 2, 1), "f4")}
    for changes, cause in [
        ({"zero_point": plain["scale"]}, "SDNQ with zero points"),
        ({"svd_up": plain["scale"]}, "SDNQ with an SVD correction"),
        ({"weight": np.ones(rows * columns // 2, "u1")}, "SDNQ with packed or unsigned values"),
        (grouped, "SDNQ with several scales for each row"),
        ({"pre_quant_scale": np.ones(columns, "f4")}, "AWQ, with scaled inputs"),
        ({"zeros": np.ones(columns, "f4")}, "zeros', from a quantisation"),
    ]:
        with pytest.raises(ModelError, match=cause):
            load({f"{LAYER}.{role}": each for role, each in (plain | changes).items()})
    stated = {"quantization_config": {"quant_method": "sdnq", "use_hadamard": True}}
    (tmp_path / "config.json").write_text(json.dumps(stated))
    with pytest.raises(ModelError, match="SDNQ with a Hadamard rotation"):
        load({f"{LAYER}.{role}": each for role, each in plain.items()})


def test_two_tensors_come_to_one_name_only_if_they_agree(load, tmp_path, caplog):
    fused = np.concatenate([state("z-image", "transformer")[f"layers.0.attention.to_{each}.weight"] for each in "qkv"])
    assert np.array_equal(values(load({"layers.0.attention.qkv.weight": fused}), "layers.0.k.weight"), fused[96:192])
    for changes in (
        {"layers.0.attention.qkv.weight": -fused},
        {"model.diffusion_model.layers.0.attention.to_q.weight": -fused[:96]},
        {"layers.0.ffn_norm1.scale": np.zeros(96, "f2")},
    ):
        with pytest.raises(ModelError, match=r"two different tensors for 'layers\.0\."):
            load(changes)

    def pair(first, second):
        return open_tensors(save(tmp_path / "pair", {first: draw("a", (2, 2)), second: draw("b", (2, 2))})).tensors

    for rename, twins in [
        (vae_tensors, ("decoder.norm_out.weight", "decoder.conv_norm_out.weight")),
        (names.taesd_tensors, ("decoder.1.weight", "decoder.layers.0.weight")),
    ]:
        with pytest.raises(ModelError, match="two different tensors"):
            rename(pair(*twins))
    with pytest.raises(ModelError, match="two different tensors"):
        open_shards([save(tmp_path / name, {"x": draw(name, (2, 2))}) for name in "ab"])
    names.clip_tensors(pair("transformer.final_layer_norm.bias", "transformer.text_model.final_layer_norm.bias"))
    assert "two different copies" in caplog.text


def test_a_lora_with_fused_and_split_names_changes_each_weight_once(folder, tmp_path):
    model, at = load_model(folder), "lora_unet_layers_1_attention_"
    ups, down = {each: draw(each, (96, 2)) for each in "qkvo"}, draw("down", (2, 96))
    # The split names leave out the keys, so those must come from the fused layer.
    layers = {"to_q": ups["q"], "to_v": ups["v"], "to_out_0": ups["o"], "out": -ups["o"]}
    layers["qkv"] = np.concatenate([-ups["q"], ups["k"], -ups["v"]])
    lora = {f"{at}{name}.lora_up.weight": up for name, up in layers.items()}
    lora |= {f"{at}{name}.lora_down.weight": down for name in layers}
    patched = model.with_loras([(save(tmp_path / "both.safetensors", lora), 1)])
    for layer in ("q", "k", "v", "out"):
        change = values(patched, f"layers.1.{layer}.weight") - values(model, f"layers.1.{layer}.weight")
        np.testing.assert_allclose(change, ups[layer[0]].astype("f4") @ down, atol=1e-5)


def edit(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def test_a_transformers_files_named_inside_their_folder_keep_their_settings(folder, tmp_path):
    own = shutil.copytree(folder, tmp_path / "mine")
    edit(own / "scheduler/scheduler_config.json", shift=6.0)
    edit(own / "text_encoder/config.json", rms_norm_eps=1e-3)
    edit(own / "transformer/config.json", rope_theta=99.0)
    shutil.copy(own / "transformer/diffusion_pytorch_model.safetensors", own / "transformer/other.safetensors")
    rest = {"llm": own / "text_encoder/model.safetensors", "vae": own / "vae"}
    for name in ("transformer/diffusion_pytorch_model.safetensors", "transformer/other.safetensors", "transformer", ""):
        model = load_model(diffusion_model=own / name, **rest)
        assert (model.flow(1, 1).shift, model.defaults.sampling.steps) == (6, 50)
        assert (model.denoiser.config.base, model.encoder.config.epsilon) == (99, 1e-3)


def test_an_sd_unet_named_inside_its_folder_keeps_its_prediction(tmp_path):
    own = small_models.write_model(tmp_path / "mine", prediction="v_prediction")
    edit(own / "text_encoder/config.json", num_attention_heads=4)
    unet, encoder = own / "unet/diffusion_pytorch_model.safetensors", own / "text_encoder/model.safetensors"
    for lender in ({"vae": own / "vae"}, {"name": small_models.write_model(tmp_path / "lender")}):
        model = load_model(diffusion_model=unet, clip_l=encoder, **lender)
        assert (model.label, model.prediction, model.text_encoders[0].config.heads) == ("mine", "v", 4)


def test_a_stray_configuration_among_several_files_is_ignored(tmp_path):
    vaes = small_models.write_vae(tmp_path / "vaes", "sdxl")
    edit(vaes / "config.json", _class_name="AutoencoderKL")
    model, vae = (
        small_models.write_model(tmp_path / "sd1"),
        save(vaes / "a.safetensors", small_models.ldm_vae_tensors()),
    )
    with pytest.raises(ModelError, match="by its scaling_factor"):
        load_model(model, vae=vae)
    shutil.copy(vae, vaes / "b.safetensors")
    assert load_model(model, vae=vae).vae


def test_flux_3s_comfyui_file_fuses_queries_keys_and_values(tmp_path, caplog):
    files, tensors = small_transformers.write_files(tmp_path, "flux3"), state("flux3", "transformer")
    blocks = [name.removesuffix(".attn.to_q.weight") for name in tensors if name.endswith(".attn.to_q.weight")]
    for block in blocks:
        tensors[f"{block}.qkv.weight"] = np.concatenate([tensors.pop(f"{block}.attn.to_{n}.weight") for n in "qkv"])
        tensors[f"{block}.comfy_attention.config"] = np.frombuffer(b'{"attention": "comfy_kitchen_int8"}', np.uint8)
    fused = load_model(**files | {"diffusion_model": save(tmp_path / "fused.safetensors", tensors)})
    assert fused.denoiser.weights == load_model(**files).denoiser.weights and not caplog.text


def test_the_vision_tower_of_qwen_3_5_is_not_taken_for_qwen3_vls(tmp_path):
    tower = save(tmp_path / "mmproj.safetensors", {f"v.blk.{n}.ln1.weight": np.ones(4, "f2") for n in range(27)})
    with pytest.raises(ModelError, match=r"is Qwen3\.5's vision tower"):
        load_model(**small_transformers.write_files(tmp_path, "qwen-image"), llm_vision=tower)
