"""Each kind of LoRA against PEFT, and each way of naming one."""

import json
import logging

import numpy as np
import peft
import pytest
import torch
from diffusers import StableDiffusionXLPipeline, UNet2DConditionModel
from hypothesis import given
from hypothesis import strategies as st
from transformers import CLIPTextModel, CLIPTextModelWithProjection

from sdnet.families import ModelError, load_model
from sdnet.families.interface import LoraUse
from sdnet.families.sd import names
from sdnet.families.sd.synthetic import synthetic_model
from sdnet_proto.evaluate import evaluate
from support import small_models
from support.damage import json_values
from support.network_runs import GuidedStep, encode_text, pretrained, their_text
from support.small_models import draw, save
from support.torch_oracle import relative_error

TARGETS = ["to_q", "to_k", "to_out.0", "proj_in", "ff.net.0.proj", "conv1", "conv_shortcut", "conv", "time_emb_proj"]
TO_Q = "down_blocks.0.attentions.0.transformer_blocks.0.attn1.to_q"
CONV = "down_blocks.1.resnets.0.conv1"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("loras")


@pytest.fixture(scope="module")
def sd1(root):
    return load_model(small_models.write_model(root / "sd1"))


@pytest.fixture(scope="module")
def sdxl(root):
    return load_model(small_models.write_model(root / "sdxl", "sdxl"))


def adapted(network, config):
    torch.manual_seed(0)
    network = peft.get_peft_model(network, config).eval()
    with torch.no_grad():
        for name, parameter in network.named_parameters():
            if parameter.requires_grad:
                parameter.copy_(("magnitude" in name) + 0.2 * torch.randn_like(parameter))
    return network


def kohya(network, prefix, alpha, rename=lambda module: module):
    """PEFT's tensors as kohya's and LyCORIS's trainers would save them."""
    roles = {
        "lora_A.weight": "lora_down.weight",
        "lora_B.weight": "lora_up.weight",
        "lora_magnitude_vector": "dora_scale",
    }
    state = {}
    for key, tensor in peft.get_peft_model_state_dict(network).items():
        key = key.removeprefix("base_model.model.")
        role = next((role for role in roles if key.endswith(role)), key.rpartition(".")[2])
        module = prefix + rename(key.removesuffix(f".{role}")).replace(".", "_")
        tensor = tensor.reshape(-1, 1) if role == "lora_magnitude_vector" else tensor
        state |= {f"{module}.{roles.get(role, role)}": tensor.numpy(), f"{module}.alpha": np.float32(alpha)}
    return state


def values(weights, name):
    return evaluate(weights[name]).floats()


KINDS = {
    "LoRA and LoCon": lambda: peft.LoraConfig(r=4, lora_alpha=2, target_modules=TARGETS),
    "DoRA": lambda: peft.LoraConfig(r=4, lora_alpha=2, target_modules=TARGETS, use_dora=True),
    "LoHa": lambda: peft.LoHaConfig(r=4, alpha=2, target_modules=TARGETS),
    "LoHa with cores": lambda: peft.LoHaConfig(r=4, alpha=2, target_modules=TARGETS, use_effective_conv2d=True),
    "LoKr": lambda: peft.LoKrConfig(r=1, alpha=2, target_modules=TARGETS),
    "LoKr with cores": lambda: peft.LoKrConfig(
        r=1, alpha=2, target_modules=TARGETS, use_effective_conv2d=True, decompose_both=True
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_kinds_against_peft_in_three_layouts(root, sd1, tmp_path, kind):
    theirs, step = adapted(pretrained(UNet2DConditionModel, root / "sd1/unet"), KINDS[kind]()), GuidedStep(sd1)
    expected = step.theirs(theirs)
    assert relative_error(step.ours(), expected) > 0.005

    theirs.save_pretrained(tmp_path / "peft")
    ldm = names.ldm_prefixes(sd1.unet.config)
    by_diffusers_blocks = save(tmp_path / "a", kohya(theirs, "lora_unet_", 2))
    by_ldm_blocks = save(tmp_path / "b", kohya(theirs, "lora_unet_", 2, lambda module: names.rename(module, ldm)))
    for path in (tmp_path / "peft", by_diffusers_blocks, by_ldm_blocks):
        model = sd1.with_loras([(path, 1)])
        assert not model.loras[0].skipped
        assert relative_error(step.ours(model), expected) < 1e-4


def test_peft_options(root, sd1, tmp_path):
    config = peft.LoraConfig(
        r=4,
        lora_alpha=2,
        target_modules=["proj_in", "ff.net.2", "conv1"],
        use_rslora=True,
        lora_bias=True,
        rank_pattern={"conv1": 2},
        alpha_pattern={"ff.net.2": 7},
    )
    theirs, step = adapted(pretrained(UNet2DConditionModel, root / "sd1/unet"), config), GuidedStep(sd1)
    theirs.save_pretrained(tmp_path)
    assert relative_error(step.ours(sd1.with_loras([(tmp_path, 1)])), step.theirs(theirs)) < 1e-4


def test_peft_patterns_that_are_regular_expressions(root, sd1, tmp_path, caplog):
    alphas = {r"^down_blocks\.0\..*to_q": 16, r"attn[12]\.to_(k|v)": 1, "to_q": 9}
    config = peft.LoraConfig(r=4, lora_alpha=4, target_modules=["to_q", "to_k", "to_v"], alpha_pattern=alphas)
    theirs, step = adapted(pretrained(UNet2DConditionModel, root / "sd1/unet"), config), GuidedStep(sd1)
    theirs.save_pretrained(tmp_path)
    # PEFT takes the first pattern that matches, but sorts them as it saves, so the file is what counts.
    stated = json.loads((tmp_path / "adapter_config.json").read_text())
    (tmp_path / "adapter_config.json").write_text(json.dumps(stated | {"alpha_pattern": alphas}))
    assert relative_error(step.ours(sd1.with_loras([(tmp_path, 1)])), step.theirs(theirs)) < 1e-4
    assert not caplog.text

    unfollowed = {"alpha_pattern": {"(.*)*x": 1}, "use_qalora": True, "init_lora_weights": "pissa"}
    (tmp_path / "adapter_config.json").write_text(json.dumps(stated | unfollowed))
    with pytest.raises(ModelError, match="convert it to a plain LoRA") as refusal:
        sd1.with_loras([(tmp_path, 1)])
    assert all(name in str(refusal.value) for name in ("(.*)*x", "use_qalora", "pissa"))


QUERY = "down_blocks.0.attentions.0.transformer_blocks.0.attn1.to_q"


def query_lora(model, **more):
    side, key = model.unet.weights[f"{QUERY}.weight"].shape[0], f"lora_unet_{QUERY.replace('.', '_')}"
    up, down = draw("up", (side, 4)).astype("f4"), draw("down", (4, side)).astype("f4")
    state = {"lora_up.weight": up, "lora_down.weight": down} | more
    return {f"{key}.{role}": tensor for role, tensor in state.items()}, up, down


def change_by(model, use):
    name = f"{QUERY}.weight"
    return (values(model.with_loras([use]).unet.weights, name) - values(model.unet.weights, name)).squeeze()


def test_a_layers_own_scale_and_a_cut_rank(sd1, tmp_path):
    state, up, down = query_lora(sd1, scale=np.float32(3), alpha=np.float32(1))
    path = save(tmp_path / "a", state)
    np.testing.assert_allclose(change_by(sd1, LoraUse(path, 0.5)), 1.5 * up @ down, atol=1e-4)
    np.testing.assert_allclose(change_by(sd1, LoraUse(path, 1, rank=2)), 3 * up[:, :2] @ down[:2], atol=1e-4)


# All that A1111, ComfyUI and stable-diffusion.cpp read beside a layer's two matrices, or in their place.
ROLES = "alpha scale dora_scale lora_mid.weight diff diff_b w_norm b_norm set_weight reshape_weight a1.weight "
ROLES += "oft_blocks oft_diag rescale weight on_input bias bias_indices hada_w1_a lokr_w1 lora_magnitude_vector"


@pytest.mark.parametrize("role", ROLES.split())
def test_a_known_tensor_of_a_layer_is_applied_or_named(sd1, tmp_path, role):
    plain, up, _ = query_lora(sd1)
    tensor = np.float32(2) if role in ("alpha", "scale") else np.full((len(up), 1), 2, "f4")
    state = query_lora(sd1, **{role: tensor})[0]
    try:
        changed = change_by(sd1, LoraUse(save(tmp_path / "a", state), 1))
    except ModelError as refusal:
        assert any(each in str(refusal) for each in ("to_q", "other shapes", "an adapter of the kind"))
    else:
        assert not np.allclose(changed, change_by(sd1, LoraUse(save(tmp_path / "b", plain), 1)))


def test_an_alpha_that_only_the_metadata_has_counts_for_a_layer_as_kohya_saved_it(sd1, tmp_path):
    metadata, (state, up, down) = {"ss_network_alpha": "1.0", "ss_network_dim": "4"}, query_lora(sd1)
    converted = {f"unet.{QUERY}.lora_A.weight": down, f"unet.{QUERY}.lora_B.weight": up}
    for name, tensors, stated, scale in [
        ("stripped", state, metadata, 0.25),
        ("own alpha", query_lora(sd1, alpha=np.float32(2))[0], metadata, 0.5),
        ("resized", state, metadata | {"ss_network_dim": "8"}, 1),
        ("converted", converted, metadata, 1),
    ]:
        change = change_by(sd1, LoraUse(save(tmp_path / name, tensors, stated), 1))
        np.testing.assert_allclose(change, scale * up @ down, atol=1e-4, err_msg=name)


def test_a_layer_under_two_spellings_is_applied_once_and_whole(sd1, tmp_path):
    state, up, down = query_lora(sd1, alpha=np.float32(2))
    state |= {f"unet.{QUERY}.lora_A.weight": down, f"unet.{QUERY}.lora_B.weight": up / 2}
    np.testing.assert_allclose(change_by(sd1, LoraUse(save(tmp_path / "a", state), 1)), up @ down / 2, atol=1e-4)

    adapters = {f"unet.{QUERY}.lora_{role}.one.weight": each for role, each in (("A", down), ("B", up))}
    adapters |= {name.replace("one", "two"): -each for name, each in adapters.items()}
    with pytest.raises(ModelError, match="two different tensors"):
        change_by(sd1, LoraUse(save(tmp_path / "b", adapters), 1))


def test_sdxl_with_both_text_encoders_as_diffusers_and_kohya_save_it(root, sdxl, tmp_path):
    def config(alpha, targets=("q_proj", "v_proj", "out_proj", "fc2")):
        return peft.LoraConfig(r=4, lora_alpha=alpha, target_modules=list(targets))

    theirs = {
        "unet": adapted(pretrained(UNet2DConditionModel, root / "sdxl/unet"), config(1, TARGETS)),
        "text_encoder": adapted(pretrained(CLIPTextModel, root / "sdxl/text_encoder"), config(2)),
        "text_encoder_2": adapted(pretrained(CLIPTextModelWithProjection, root / "sdxl/text_encoder_2"), config(3)),
    }
    arguments, state = {}, {}
    for (part, network), prefix in zip(theirs.items(), ("lora_unet_", "lora_te1_", "lora_te2_"), strict=True):
        arguments[f"{part}_lora_layers"] = peft.get_peft_model_state_dict(network.base_model.model)
        arguments[f"{part}_lora_adapter_metadata"] = network.peft_config["default"].to_dict()
        state |= kohya(network, prefix, network.peft_config["default"].lora_alpha)
    StableDiffusionXLPipeline.save_lora_weights(tmp_path / "diffusers", **arguments)

    step = GuidedStep(sdxl)
    for path in (tmp_path / "diffusers", save(tmp_path / "kohya", state)):
        model = sdxl.with_loras([(path, 1)])
        assert not model.loras[0].skipped
        assert relative_error(step.ours(model), step.theirs(theirs["unet"])) < 1e-4
        for ours, part in zip(model.text_encoders, ("text_encoder", "text_encoder_2"), strict=True):
            assert relative_error(encode_text(ours)[0], their_text(theirs[part]).hidden_states[-2]) < 1e-4


BLOCK = "down_blocks.0.attentions.0.transformer_blocks.0.attn1"
LAYER = "text_model.encoder.layers.0.self_attn"


@pytest.mark.parametrize(
    ("pattern", "target"),
    [
        (f"{BLOCK}.processor.to_q_lora.{{}}.weight", TO_Q),
        (f"unet.{BLOCK}.processor.to_out_lora.{{}}.weight", f"{BLOCK}.to_out.0"),
        (f"unet.{TO_Q}.lora.{{}}.weight", TO_Q),
        (f"unet.{TO_Q}.lora_{{1}}.default_0.weight", TO_Q),
        (f"unet.base_model.model.{TO_Q}.lora_{{1}}.weight", TO_Q),
        ("diffusion_model.input_blocks.1.1.transformer_blocks.0.attn1.to_q.lora_{}.weight", TO_Q),
        ("lora_unet_input_blocks_1_1_transformer_blocks_0_attn1_to_q.lora_{}.weight", TO_Q),
        (f"lycoris_{TO_Q.replace('.', '_')}.lora_{{}}.weight", TO_Q),
        (f"text_encoder.{LAYER}.to_out_lora.{{}}.weight", "encoder.layers.0.self_attn.out_proj"),
        (f"text_encoder.{LAYER}.k_proj.lora_linear_layer.{{}}.weight", "encoder.layers.0.self_attn.k_proj"),
        ("lora_te_text_model_encoder_layers_0_self_attn_v_proj.lora_{}.weight", "encoder.layers.0.self_attn.v_proj"),
    ],
)
def test_names(sd1, tmp_path, pattern, target):
    up, down = draw("up", (32, 2)), draw("down", (2, 32))
    model = sd1.with_loras(
        [(save(tmp_path / "a", {pattern.format("up", "B"): up, pattern.format("down", "A"): down}), 0.5)]
    )
    before, after = ({**m.unet.weights, **m.text_encoders[0].weights} for m in (sd1, model))
    assert [name for name in before if before[name] != after[name]] == [f"{target}.weight"]
    change = values(after, f"{target}.weight") - values(before, f"{target}.weight")
    assert relative_error(change[..., 0, 0], 0.5 * up.astype("f4") @ down) < 1e-5


def one_layer(model, path, module, strength=1, **tensors):
    """The module's weight before and after."""
    state = {f"lora_unet_{module.replace('.', '_')}.{role.replace('__', '.')}": t for role, t in tensors.items()}
    changed = model.with_loras([(save(path / "layer", state), strength)])
    return values(model.unet.weights, f"{module}.weight"), values(changed.unet.weights, f"{module}.weight")


def test_a_locon_with_a_middle_is_three_convolutions(sd1, tmp_path):
    down, mid, up = (draw("t", shape).astype("f4") for shape in ((3, 32, 1, 1), (3, 3, 3, 3), (64, 3, 1, 1)))
    tensors = {"lora_down__weight": down, "lora_mid__weight": mid, "lora_up__weight": up, "alpha": np.int64(6)}
    before, after = one_layer(sd1, tmp_path, CONV, **tensors)
    x = expected = torch.randn(1, 32, 5, 5)
    for kernel in (down, mid, up):
        expected = torch.conv2d(expected, torch.tensor(kernel))
    assert relative_error(torch.conv2d(x, torch.tensor(after - before)), 2 * expected) < 1e-5


def test_a_lokr_of_whole_factors_ignores_alpha(sd1, tmp_path):
    small, large = draw("a", (4, 2)).astype("f4"), draw("b", (16, 16, 3, 3)).astype("f4")
    before, after = one_layer(sd1, tmp_path, CONV, lokr_w1=small, lokr_w2=large, alpha=np.float32(1e4))
    assert relative_error(after - before, np.kron(small[..., None, None], large)) < 1e-5


@pytest.mark.parametrize(("shape", "others"), [((64, 1, 1, 1), (1, 2, 3)), ((1, 32, 1, 1), (0, 2, 3))])
def test_dora_sets_lengths_along_either_axis_and_fades_linearly(sd1, tmp_path, shape, others):
    lengths = 1 + abs(draw("m", shape))
    tensors = {"lora_down__weight": draw("d", (2, 32, 3, 3)), "lora_up__weight": draw("u", (64, 2, 1, 1))}
    before, whole = one_layer(sd1, tmp_path, CONV, dora_scale=lengths, **tensors)
    assert relative_error(np.sqrt(np.square(whole).sum(others, keepdims=True)), lengths) < 1e-5
    assert (
        relative_error(one_layer(sd1, tmp_path, CONV, 0.5, dora_scale=lengths, **tensors)[1], (before + whole) / 2)
        < 1e-5
    )


def test_whole_differences(sd1, tmp_path):
    state = {"lora_unet_conv_norm_out.diff": draw("w", (32,)), "lora_unet_conv_norm_out.diff_b": draw("b", (32,))}
    model = sd1.with_loras([(save(tmp_path / "a", state), -2)])
    for name, difference in zip(("conv_norm_out.weight", "conv_norm_out.bias"), state.values(), strict=True):
        assert relative_error(values(model.unet.weights, name), values(sd1.unet.weights, name) - 2 * difference) < 1e-6


def test_several_add_up_and_leave_the_base_as_it_is(sd1, tmp_path):
    a, b = (small_models.write_lora(tmp_path / str(seed), sd1, seed=seed) for seed in (1, 2))
    name, original = f"{TO_Q}.weight", dict(sd1.unet.weights)

    def change(*loras):
        return values(sd1.with_loras(loras).unet.weights, name) - values(original, name)

    assert relative_error(change((a, 0.8), (b, -0.3)), 0.8 * change((a, 1)) - 0.3 * change((b, 1))) < 1e-5
    assert sd1.unet.weights == original == sd1.with_loras([(a, 0)]).unet.weights
    weak, strong = ({leaf.digest for leaf in sd1.with_loras([(a, s)]).unet.weights[name].leaves()} for s in (0.1, 1))
    assert weak == strong and original[name].digest in weak and len(weak) == 3


def test_reports_what_did_not_apply(sd1, tmp_path, caplog):
    inpainting = load_model(small_models.write_model(tmp_path / "inpainting", inpainting=True))
    endings = ("conv_in.weight", "conv_out.weight", "attn1.to_q.weight", "attn1.to_k.weight")
    changed = {name.removesuffix(".weight"): w.shape for name, w in sd1.unet.weights.items() if name.endswith(endings)}
    state = {f"lora_unet_{name.replace('.', '_')}.diff": draw(name, shape) for name, shape in changed.items()}
    state["lora_unet_mid_block_resnets_7_conv1.diff"] = draw("a", (2, 2))
    with caplog.at_level(logging.WARNING):
        patched = inpainting.with_loras([(save(tmp_path / "a", state), 1)])
    assert patched.loras[0].skipped == ("'lora_unet_mid_block_resnets_7_conv1': the model has no such layer",)
    assert "1 of 11 layers" in caplog.text and patched.loras[0].applied == 10
    change = values(patched.unet.weights, "conv_in.weight") - values(inpainting.unet.weights, "conv_in.weight")
    np.testing.assert_allclose(change[:, :4], state["lora_unet_conv_in.diff"], atol=1e-4)
    assert not change[:, 4:].any()

    for role, reason in [
        ("lora_up.weight", "it lacks its down tensor"),
        ("unheard_of", "does not know this kind of layer"),
        ("diff", "its shapes do not fit"),
    ]:
        path = save(tmp_path / role, state | {f"lora_unet_time_embedding_linear_1.{role}": draw("b", (128, 2))})
        with pytest.raises(ModelError, match=f"1 of the layers .* cannot be applied .*{reason}.*; use a plain LoRA"):
            inpainting.with_loras([(path, 1)])


def text_lora(path, width, metadata=None):
    key = "lora_unet_mid_block_attentions_0_transformer_blocks_0_attn2_to_k"
    return save(
        path,
        {f"{key}.lora_down.weight": draw("d", (1, width)), f"{key}.lora_up.weight": draw("u", (1280, 1))},
        metadata,
    )


@pytest.mark.parametrize(("width", "family"), [(768, "SD 1.x"), (1024, "SD 2.x"), (2048, "SDXL")])
@pytest.mark.parametrize("base", ["sd15", "sd2", "sdxl"])
def test_another_family_is_refused_naming_both(tmp_path, width, family, base):
    model, path = synthetic_model(base), text_lora(tmp_path / "a", width, {"ss_base_model_version": "sd_v1"})
    if model.version == family:
        assert model.with_loras([(path, 1)]).loras[0].applied == 1
    else:
        with pytest.raises(ModelError, match=f"is a LoRA for {family}, but .* is {model.version}"):
            model.with_loras([(path, 1)])


@pytest.mark.parametrize(
    ("module", "width", "metadata", "base", "made_for"),
    [
        ("lora_te_text_model_encoder_layers_0_self_attn_q_proj", 768, None, "sdxl", "SD 1.x"),
        ("lora_te_text_model_encoder_layers_0_self_attn_q_proj", 1024, None, "sd15", "SD 2.x"),
        ("lora_te1_text_model_encoder_layers_0_self_attn_q_proj", 768, None, "sd2", "SD 1.x or SDXL"),
        (f"unet.{TO_Q}", 320, None, "sdxl", "SD 1.x or SD 2.x"),
        (f"unet.{TO_Q}", 320, {"ss_base_model_version": "sd_v2_v"}, "sd15", "SD 2.x"),
        ("lora_unet_middle_block_1_transformer_blocks_9_attn1_to_q", 1280, None, "sd15", "SDXL"),
        ("transformer.transformer_blocks.3.attn.to_q", 1536, None, "sdxl", "SD3, FLUX or another transformer"),
    ],
)
def test_the_family_of_a_lora_that_leaves_cross_attention_alone(tmp_path, module, width, metadata, base, made_for):
    state = {f"{module}.lora_down.weight": draw("d", (1, width)), f"{module}.lora_up.weight": draw("u", (width, 1))}
    with pytest.raises(ModelError, match=f"is a LoRA for {made_for}, but"):
        synthetic_model(base).with_loras([(save(tmp_path / "a", state, metadata), 1)])


def test_other_refusals(sd1, sdxl, tmp_path):
    for path, cause in [
        (text_lora(tmp_path / "a", 768), r"for an SD 1.x model of another shape, not for sd1"),
        (small_models.write_lora(tmp_path / "b", sdxl), r"for SDXL, but sd1 is SD 1.x"),
        (
            save(tmp_path / "c", {"lora_unet_double_blocks_0_img_attn_qkv.lora_up.weight": draw("u", (2, 2))}),
            "for FLUX.2 klein, but",
        ),
        (save(tmp_path / "d", {"lora_unet_nowhere.lora_up.weight": draw("u", (2, 2))}), "nothing in .* applies to sd1"),
    ]:
        with pytest.raises(ModelError, match=cause):
            sd1.with_loras([(path, 1)])
    with pytest.raises(ModelError, match=r"for SD 1.x, but sdxl is SDXL"):
        sdxl.with_loras([(text_lora(tmp_path / "a", 768), 1)])


ROLES = [
    "lora_up.weight",
    "lora_down.weight",
    "lora_mid.weight",
    "lora_B.bias",
    "alpha",
    "dora_scale",
    "diff",
    "diff_b",
]
ROLES += [f"hada_{name}" for name in ("w1_a", "w1_b", "w2_a", "w2_b", "t1")] + ["lokr_w1", "lokr_w2", "lokr_w2_b", "x"]


@given(
    st.dictionaries(st.sampled_from(ROLES), st.lists(st.sampled_from([0, 1, 2, 3, 32]), max_size=3), max_size=4),
    st.dictionaries(
        st.sampled_from(["unet.r", "unet.lora_alpha", "unet.alpha_pattern", "unet.use_rslora"]), json_values
    ),
    st.booleans(),
)
def test_any_layer_is_applied_or_refused(root, sd1, shapes, settings, sound):
    shapes = ({"lora_up.weight": (32, 2), "lora_down.weight": (2, 32)} if sound else {}) | shapes
    state = {f"unet.{BLOCK}.to_out.0.{role}": np.ones(shape, "f2") for role, shape in shapes.items()}
    try:
        model = sd1.with_loras([(save(root / "any", state, {"lora_adapter_metadata": json.dumps(settings)}), 0.5)])
    except ModelError:
        return
    assert values(model.unet.weights, f"{BLOCK}.to_out.0.weight").shape == (32, 32, 1, 1)
