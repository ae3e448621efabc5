"""The transformers' LoRAs, named and scaled as their trainers write them."""

from functools import cache

import numpy as np
import pytest

from sdnet.families import ModelError, load_model
from sdnet.families.describing import describe
from sdnet.families.sd.synthetic import synthetic_model
from sdnet_proto.evaluate import evaluate
from support.small_models import draw, save
from support.small_transformers import FAMILIES, state, write_files

RANK, ALPHA = 2, 3.0


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A family's small model, or the same with these tensors in its denoiser."""
    root = tmp_path_factory.mktemp("transformers")
    files = cache(lambda family: write_files(root, family))
    plain = cache(lambda family: load_model(**files(family)))

    def small(family, tensors=None):
        if tensors is None:
            return plain(family)
        return load_model(**files(family) | {"diffusion_model": save(root / f"{family}.safetensors", tensors)})

    return small


def values(network, *layers):
    """The matrix of these layers, one below the other."""
    found = [evaluate(network.weights[f"{layer}.weight"]).floats() for layer in layers]
    return np.concatenate([each.reshape(len(each), -1) for each in found])


def factors(name, rows, columns):
    return draw(f"{name}.up", (rows, RANK)).astype("f4"), draw(f"{name}.down", (RANK, columns)).astype("f4")


def flat(prefix):
    return lambda module: prefix + module.replace(".", "_")


KOHYA, PEFT = ("lora_up.weight", "lora_down.weight"), ("lora_B.weight", "lora_A.weight")
# The module's name, the names of the two factors, and that of alpha if the trainer stores it.
TRAINERS = {
    "diffusers": ("transformer.{}".format, PEFT, ""),
    "ai-toolkit, diffusion-pipe": ("diffusion_model.{}".format, PEFT, ""),
    "fal, PEFT": ("base_model.model.{}".format, PEFT, ""),
    "DiffSynth": ("{}".format, ("lora_B.default.weight", "lora_A.default.weight"), ""),
    "DiffSynth's whole pipeline": ("pipe.dit.{}".format, ("lora_B.default.weight", "lora_A.default.weight"), ""),
    "musubi-tuner, sd-scripts": (flat("lora_unet_"), KOHYA, "alpha"),
    "VideoX-Fun": (flat("lora_unet__"), KOHYA, "alpha"),
    "OneTrainer": (flat("lora_transformer_"), KOHYA, "alpha"),
    "OneTrainer's original names": ("net.{}".format, PEFT, "alpha"),
    "LyCORIS": (flat("lycoris_"), KOHYA, "alpha"),
    "LyCORIS after torch.compile": (flat("lycoris__orig_mod_"), KOHYA, "alpha"),
    "SimpleTuner": ("transformer.{}".format, ("lora.up.weight", "lora.down.weight"), "lora_alpha"),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_layer_of_diffusers_denoiser_changes_as_if_the_lora_were_merged(small, family, tmp_path, caplog):
    """The trainers take turns, so that each names layers of every depth."""
    merged, lora = {name: value.astype("f4") for name, value in state(family, "transformer").items()}, {}
    for index, (name, value) in enumerate(merged.items()):
        named, roles, alpha = list(TRAINERS.values())[index % len(TRAINERS)]
        module = name.removesuffix(".weight").removesuffix(".bias")
        if module == "llm_adapter.embed":  # a table that the coordinator looks tokens up in, and no LoRA changes
            continue
        if value.ndim == 2 and name.endswith(".weight"):
            up, down = factors(name, *value.shape)
            lora |= {f"{named(module)}.{role}": each for role, each in zip(roles, (up, down), strict=True)}
            lora |= {f"{named(module)}.{alpha}": np.float32(ALPHA)} if alpha else {}
            value += up @ down * (ALPHA / RANK if alpha else 1)
        else:
            change = draw(f"{name}.change", value.shape)
            lora[f"diffusion_model.{module}.{'diff_b' if name.endswith('.bias') else 'diff'}"] = change
            value += change
    patched = small(family).with_loras([(save(tmp_path / "lora", lora), 1)])
    for name, expected in small(family, merged).denoiser.weights.items():
        found = evaluate(patched.denoiser.weights[name]).floats()
        np.testing.assert_allclose(found, evaluate(expected).floats(), atol=1e-5, err_msg=name)
    assert not caplog.text


FUSED = [
    ("klein", "double_blocks.1.txt_attn.qkv", "double_blocks.1.txt", "q k v"),
    ("klein", "transformer_blocks.1.attn.added_qkv", "double_blocks.1.txt", "q k v"),
    ("klein", "single_blocks.2.linear1", "single_blocks.2", "q k v gate up"),
    ("klein", "single_blocks.2.linear1_qkv", "single_blocks.2", "q k v"),
    ("klein", "final_layer.adaLN_modulation.1", "final_layer", "shift scale"),
    ("klein", "norm_out.linear", "final_layer", "scale shift"),
    ("flux3", "content_mode_blocks.image_cond.1.qkv", "image_cond.blocks.1", "q k v"),
    ("flux3", "final_layer.image.adaLN_modulation.1", "final_layer", "shift scale"),
    ("qwen-image", "transformer_blocks.1.img_mlp.gate_up", "transformer_blocks.1", "gate up"),
    ("krea2", "tproj.1", "time", "attention_scale attention_shift attention_gate ffn_scale ffn_shift ffn_gate"),
    ("anima", "blocks.1.adaln_modulation_mlp.2", "blocks.1.mlp", "shift scale gate"),
    ("z-image", "layers.1.attention.qkv", "layers.1", "q k v"),
]


@pytest.mark.parametrize(("family", "module", "block", "pieces"), FUSED)
def test_each_kind_of_layer_on_a_fused_weight(small, tmp_path, family, module, block, pieces):
    model, layers = small(family), [f"{block}.{piece}" for piece in pieces.split()]
    base = values(model.denoiser, *layers)
    rows, columns = base.shape
    up, down = factors(module, rows, columns)
    plain, summed = {"lora_B.weight": up, "lora_A.weight": down}, base + up @ down
    by_input, by_output = 1 + draw("in", (1, columns)).astype("f4"), 1 + draw("out", (rows,)).astype("f4")
    outer, inner = draw("outer", (4, 4)).astype("f4"), draw("inner", (rows // 4, columns // 4)).astype("f4")
    kinds = {
        "plain": (plain, summed),
        "OneTrainer's DoRA": (plain | {"dora_scale": by_input}, summed * by_input / np.linalg.norm(summed, axis=0)),
        "ai-toolkit's DoRA": (
            plain | {"magnitude": by_output},
            summed * (by_output / np.linalg.norm(summed, axis=1))[:, None],
        ),
        "ai-toolkit's LoKr of full rank": (
            {"lokr_w1": outer, "lokr_w2": inner, "alpha": np.float16("inf")},
            base + np.kron(outer, inner),
        ),
    }
    for kind, (tensors, expected) in kinds.items():
        path = save(tmp_path / kind, {f"diffusion_model.{module}.{role}": each for role, each in tensors.items()})
        found = values(model.with_loras([(path, 1)]).denoiser, *layers)
        np.testing.assert_allclose(found, expected, atol=1e-5, err_msg=kind)


def test_comfyuis_difference_of_a_norm(small, tmp_path):
    model, change = small("klein"), draw("change", (32,))
    path = save(tmp_path / "lora", {"diffusion_model.single_blocks.0.norm.query_norm.scale.diff": change})
    after, before = (values(each.denoiser, "single_blocks.0.q_norm") for each in (model.with_loras([(path, 2)]), model))
    np.testing.assert_allclose((after - before).ravel(), 2 * change, atol=1e-5)


@pytest.mark.parametrize(
    "prefix",
    [
        "lora_te_",
        "lora_te.model.",
        "text_encoder.model.language_model.",
        "text_encoders.qwen3_4b.transformer.model.",
        "text_encoders.transformer.model.",
    ],
)
def test_the_encoders_layers_apply_and_those_that_are_never_run_are_no_news(small, tmp_path, prefix, caplog):
    model, (up, down) = small("z-image"), factors("text", 64, 32)
    lora = {f"{prefix}layers.{n}.mlp.up_proj.lora_B.weight": up for n in (0, 3)}
    lora |= {f"{prefix}layers.{n}.mlp.up_proj.lora_A.weight": down for n in (0, 3)}
    patched = model.with_loras([(save(tmp_path / "lora", lora), 1, 0.5)])
    change = values(patched.encoder, "layers.0.up") - values(model.encoder, "layers.0.up")
    np.testing.assert_allclose(change, up @ down / 2, atol=1e-5)
    assert patched.denoiser is model.denoiser and not caplog.text


def lora_of(modules, blocks, rows, columns):
    """Rank 1, on these modules of so many blocks."""
    names = [module.replace("#", str(index)) for module in modules.split() for index in range(blocks)]
    shapes = {"lora_B.weight": (rows, 1), "lora_A.weight": (1, columns)}
    return {f"{name}.{role}": np.ones(shape, "f2") for name in names for role, shape in shapes.items()}


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"proj_out.weight": np.ones((4, 32, 64), "f2")}, "is a PDD distillation"),
        ({"guidance_in.in_layer.weight": np.ones((64, 256), "f2")}, "adds or replaces whole weights.*guidance_in"),
        ({"single_blocks.0.k_proj.oft_R.weight": np.ones((4, 6), "f2")}, "of the kind OFT"),
    ],
)
def test_a_file_that_is_more_than_a_lora_is_refused_by_name(small, tmp_path, more, cause):
    path = save(tmp_path / "lora", lora_of("single_blocks.#.q_proj single_blocks.#.v_proj", 3, 64, 64) | more)
    with pytest.raises(ModelError, match=cause):
        small("flux3").with_loras([(path, 1)])


QUERIES, KOHYAS_OUTPUTS = "transformer.transformer_blocks.#.attn.to_q", "lora_unet_double_blocks_#_img_attn_proj"
CLIP = "lora_te1_text_model_encoder_layers_#_self_attn_q_proj"


@pytest.mark.parametrize(
    ("lora", "family", "is_lacking"),
    [
        (lora_of(KOHYAS_OUTPUTS, 5, 3072, 3072), "FLUX.2 klein 4B", False),
        (lora_of(KOHYAS_OUTPUTS, 8, 4096, 4096), "FLUX.2 klein 9B", False),
        (lora_of(KOHYAS_OUTPUTS, 8, 6144, 6144), "FLUX.2 dev", True),
        (lora_of(KOHYAS_OUTPUTS, 19, 3072, 3072) | lora_of(CLIP, 12, 768, 768), "FLUX.1", True),
        (lora_of("diffusion_model.single_blocks.#.q_proj", 28, 3072, 3072), "FLUX 3 klein", False),
        (lora_of(QUERIES, 28, 6144, 6144), "Krea 2", False),
        (lora_of("transformer.blocks.#.attn.wk", 28, 1536, 6144), "Krea 2", False),
        (lora_of("lora_unet_blocks_#_cross_attn_k_proj", 40, 2048, 1024), "Anima", False),
        (lora_of("lora_unet_blocks_#_self_attn_output_proj", 36, 5120, 5120), "Cosmos", True),
        (lora_of("diffusion_model.blocks.#.cross_attn.k", 40, 5120, 5120), "Wan", True),
        (lora_of(QUERIES, 32, 4096, 4096), "Qwen-Image 2.1", False),
        (lora_of("transformer_blocks.#.attn.add_q_proj", 60, 3072, 3072), "Qwen-Image before 2.1", True),
        (lora_of("lora_unet__noise_refiner_#_attention_to_q", 2, 3840, 3840), "Z-Image", False),
        (lora_of("lora_unet_noise_refiner_#_attention_out", 2, 2304, 2304), "Lumina", True),
    ],
)
def test_a_loras_family_is_known_by_its_names_and_shapes(small, tmp_path, lora, family, is_lacking):
    path = save(tmp_path / "lora.safetensors", lora)
    assert describe(str(path), "LoRA")[:2] == (family, "sdnet lacks it" if is_lacking else "")
    for model in (small("klein"), synthetic_model()):
        with pytest.raises(ModelError, match=f"is a LoRA for {family}, (not for|but)"):
            model.with_loras([(path, 1)])


def test_a_lora_of_a_deeper_model_of_the_same_width_is_not_applied_in_part(small, tmp_path):
    with pytest.raises(ModelError, match="17 of its 19 layers do not fit"):
        small("klein").with_loras([(save(tmp_path / "lora", lora_of(QUERIES, 19, 64, 64)), 1)])
