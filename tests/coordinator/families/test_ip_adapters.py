"""IP-Adapters and their image encoders: the networks against diffusers', the files that load, and those refused."""

import json
import shutil
from functools import cache

import diffusers
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from sdnet.families import Canvas, ModelError, Prompts, load_model
from sdnet.families.loading import image_encoder_for
from sdnet.files import digests
from sdnet.networks.clip import ClipVision, ClipVisionConfig
from sdnet.runs import graph_of
from sdnet_proto.evaluate import evaluate
from sdnet_proto.graph import per_step
from support import ip_adapters, small_models
from support.damage import json_values
from support.ip_adapters import SMALL, UNETS, adapter_shapes, drawn, encoder_shapes, write_adapter, write_encoder
from support.network_runs import pretrained
from support.pixels import blotches
from support.small_models import save
from support.torch_oracle import relative_error, run_graph

PICTURES = (blotches(1, (90, 61)), blotches(2, (40, 77)))
# Without a configuration, a narrow encoder is taken to have one head and OpenAI's activation.
PLAIN = SMALL._replace(heads=1, activation="quick_gelu")
OTHER = SMALL._replace(width=36, embedding=20)
FITTER = ClipVision(ClipVisionConfig(1, 1, 1, 1, grid=4), {})


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    for family in ("sd1", "sdxl"):
        small_models.write_model(root / family, family)
    write_adapter(root / "base.safetensors")
    write_adapter(root / "plus.safetensors", plus=True)
    write_encoder(root / "encoder")
    return root


@cache
def loaded_model(root):
    """For property tests, since hypothesis prints every argument."""
    return load_model(root / "sd1")


@pytest.fixture(scope="module")
def model(root):
    return loaded_model(root)


@pytest.fixture
def refused(model, monkeypatch):
    monkeypatch.setattr(digests, "_FileDigests", lambda path: pytest.fail(f"{path} was hashed"))
    return lambda cause: pytest.raises(ModelError, match=cause)


def encoded(model, negative="", pictures=PICTURES, strength=1.0):
    """The prompts, what the model makes of them, and each run with its outputs."""
    text, made = model.parse(Prompts("a", negative, image_prompt=pictures, image_strength=strength)), []

    def run(phase, inputs):
        made.append((phase.runs[0], run_graph(graph_of(phase.runs[0].blueprint), inputs)))
        return made[-1][1]

    return text, model.encode(text, run), made


def assert_same(ours, expected):
    assert (ours.config, ours.weights.keys()) == (expected.config, expected.weights.keys())
    for name, weight in ours.weights.items():
        assert np.array_equal(evaluate(weight).floats(), evaluate(expected.weights[name]).floats()), name


@pytest.mark.parametrize("plus", [False, True])
@pytest.mark.parametrize("family", ["sd1", "sdxl"])
def test_the_states_and_the_tokens_are_those_of_diffusers(root, tmp_path, family, plus):
    path = write_adapter(tmp_path / "adapter", family, plus)
    model = load_model(root / family).with_ip_adapter(path, root / "encoder")
    _, ours, made = encoded(model)

    encoder = pretrained(transformers.CLIPVisionModelWithProjection, root / "encoder")
    unet = pretrained(diffusers.UNet2DConditionModel, root / family / "unet")
    unet._load_ip_adapter_weights(ip_adapters.nested(path), low_cpu_mem_usage=False)
    pixels = ip_adapters.their_processor()(list(PICTURES), return_tensors="pt").pixel_values
    with torch.no_grad():
        seen, blank = (encoder(each, output_hidden_states=True) for each in (pixels, 0 * pixels))
        halves = (blank.hidden_states[-2], seen.hidden_states[-2]) if plus else (0 * seen[0], seen.image_embeds)
        [tokens] = unet.encoder_hid_proj([torch.stack(halves)])

    states = np.concatenate([outputs["y"] for run, outputs in made if run.module == "clip_vision"][:2])[:, :, 0]
    assert relative_error(states if plus else states[:, 0], halves[1]) < 1e-5
    assert relative_error(ours["image"][:, :, 0], tokens.flatten(1, 2)) < 1e-5
    assert relative_error(ours["image"][0], ours["image"][1]) > 0.1


@given(st.integers(5, 300), st.integers(5, 300))
def test_a_picture_is_fitted_as_by_clips_processor(width, height):
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))
    fitted = FITTER.fit(picture)
    theirs = ip_adapters.their_processor()(picture, do_rescale=False, do_normalize=False).pixel_values[0]
    assert np.array_equal(fitted, np.asarray(theirs).transpose(1, 2, 0))
    assert FITTER.fit(fitted) == fitted


def test_a_thread_of_a_picture_is_not_enlarged_whole():
    assert FITTER.fit(Image.new("L", (5_000_000, 1), 90)) == Image.new("RGB", (56, 56), (90, 90, 90))


@pytest.mark.parametrize("negative", ["", None])
@pytest.mark.parametrize("kind", ["base", "plus"])
def test_the_runs_are_those_that_were_planned(root, model, kind, negative):
    model = model.with_ip_adapter(root / f"{kind}.safetensors", root / "encoder")
    text, ours, made = encoded(model, negative)
    assert [run for run, _ in made] == model.encoders(text)
    [step] = model.step(text, 8, 8, {})
    assert graph_of(step.blueprint).inputs["image"].dims == ours["image"].shape


def test_the_strength_is_an_input_and_the_keys_are_made_once(root, model):
    adapted = model.with_ip_adapter(root / "base.safetensors", root / "encoder")
    (weak, inputs, _), (strong, _, _) = encoded(adapted, strength=0.25), encoded(adapted)
    assert adapted.step(weak, 8, 8, {}) == adapted.step(strong, 8, 8, {})
    assert adapted.condition(inputs, Canvas(64, 64))["image_strength"] == 0.25

    nodes, own = graph_of(adapted.step(weak, 8, 8, {})[0].blueprint).nodes, set(adapted.ip_adapter.attention.values())
    assert [changes for node, changes in zip(nodes, per_step(nodes), strict=True) if own & {*node.weights}] == [
        False
    ] * 8

    plain = model.parse(Prompts("a", ""))
    assert adapted.step(plain, 8, 8, {}) == model.step(plain, 8, 8, {})
    assert adapted.encoders(plain) == model.encoders(plain)
    with pytest.raises(ModelError, match="--ip-adapter-image needs --ip-adapter"):
        encoded(model)


@pytest.mark.parametrize("kind", ["base", "plus"])
def test_the_nested_pickle_loads_as_the_safetensors_file(root, model, tmp_path, kind):
    torch.save(ip_adapters.nested(root / f"{kind}.safetensors"), tmp_path / "adapter.bin")
    ours, expected = (
        model.with_ip_adapter(path, root / "encoder").ip_adapter
        for path in (tmp_path / "adapter.bin", root / f"{kind}.safetensors")
    )
    assert_same(ours.projector, expected.projector)
    assert ours.attention == expected.attention


def as_open_clip(state):
    swaps = {
        "vision_model.": "visual.",
        "embeddings.position_embedding.weight": "positional_embedding",
        **{"embeddings.patch_embedding": "conv1", "pre_layrnorm": "ln_pre", "post_layernorm": "ln_post"},
    }
    state = {small_models._swapped(name, swaps): value for name, value in state.items()}
    state["visual.proj"] = state.pop("visual_projection.weight").T
    return small_models._open_clip(state)


@pytest.mark.parametrize("kind", ["base", "plus"])
def test_an_encoder_in_every_form(root, model, tmp_path, caplog, kind):
    def encoder(path):
        return model.with_ip_adapter(root / f"{kind}.safetensors", path).ip_adapter.encoder

    state, text = drawn(encoder_shapes()), {"text_model.embeddings.token_embedding.weight": np.ones((9, 8), "f2")}
    whole = save(tmp_path / "whole/model.safetensors", state | text).parent
    (whole / "config.json").write_text(json.dumps({"model_type": "clip", "vision_config": SMALL.settings}))
    pickled = shutil.copytree(root / "encoder", tmp_path / "pickled", ignore=shutil.ignore_patterns("model.*"))
    torch.save({name: torch.tensor(value) for name, value in state.items()}, pickled / "pytorch_model.bin")
    pipeline = write_encoder(tmp_path / "pipeline/image_encoder").parent
    for path in (root / "encoder/model.safetensors", root / "encoder/config.json", whole, pickled, pipeline):
        assert_same(encoder(path), encoder(root / "encoder"))

    expected = encoder(write_encoder(tmp_path / "plain", PLAIN))
    for form in (
        state | {"vision_model.embeddings.position_ids": np.arange(17)[None]},
        {name.removeprefix("vision_model."): value for name, value in state.items()},
        as_open_clip(state) | {"token_embedding.weight": np.ones((9, 8), "f2")},
    ):
        assert_same(encoder(save(tmp_path / f"clip_vision{len(form)}.safetensors", form)), expected)
    assert not caplog.text


def test_the_encoder_that_suits_is_found_beside_the_adapter(model, tmp_path):
    def found(adapter):
        return model.with_ip_adapter(adapter).ip_adapter.encoder.config.width

    # As in h94/IP-Adapter, where the encoder beside most SDXL adapters is not theirs.
    write_encoder(tmp_path / "h94/models/image_encoder")
    write_encoder(tmp_path / "h94/sdxl_models/image_encoder", OTHER)
    assert found(write_adapter(tmp_path / "h94/sdxl_models/a.safetensors", encoder=OTHER)) == OTHER.width
    assert found(write_adapter(tmp_path / "h94/sdxl_models/b.safetensors", plus=True)) == SMALL.width

    adapter = write_adapter(tmp_path / "comfy/ipadapter/a.safetensors")
    offered = [
        save(tmp_path / f"comfy/clip_vision/{name}.safetensors", drawn(encoder_shapes(encoder)))
        for name, encoder in {"a": OTHER, "c": SMALL}.items()
    ]
    offered.insert(1, offered[0].with_stem("b"))
    offered[1].write_text("cut short")
    assert found(adapter) == SMALL.width
    assert image_encoder_for(adapter, [adapter, *offered]) == str(offered[2])
    assert image_encoder_for(adapter, offered[:2]) is None
    offered[2].unlink()
    with pytest.raises(ModelError, match="needs an image encoder that gives embeddings 24 wide, and none lies beside"):
        found(adapter)


@pytest.mark.parametrize(
    ("variant", "shapes"),
    [
        ("a FaceID", {"image_proj.proj.0.weight": (2, 512), "ip_adapter.0.to_q_lora.down.weight": (2, 2)}),
        ("a FaceID", {"image_proj.proj.0.weight": (2, 512), "image_proj.norm.weight": (2,)}),
        ("a FaceID", {"image_proj.perceiver_resampler.proj_in.weight": (2, 2)}),
        ("a full-face", {"image_proj.proj.0.weight": (2, 1280), "image_proj.proj.3.weight": (2,)}),
        ("InstantID", {"image_proj.latents": (1, 16, 2), "image_proj.proj_in.weight": (2, 512)}),
        ("for Kolors", {"image_proj.latents": (1, 16, 2048)}),
        ("for SD3", {"image_proj.time_embedding.linear_1.weight": (2, 2), "ip_adapter.0.norm_ip.linear.bias": (2,)}),
        ("for FLUX", {"image_proj.proj.0.weight": (2, 1152), "ip_adapter.0.to_k_ip.weight": (2, 4096)}),
        ("for FLUX", {"ip_adapter_proj_model.proj.weight": (2, 2), "double_blocks.0.processor.k.weight": (2, 2)}),
        ("neither base nor plus", {}),
        ("such as 'pos_emb.weight'", adapter_shapes(*UNETS["sd1"], True) | {"image_proj.pos_emb.weight": (17, 48)}),
    ],
)
def test_other_variants_are_named(root, model, tmp_path, refused, variant, shapes):
    attention = {} if "ip_adapter_proj_model.proj.weight" in shapes else {"ip_adapter.1.to_k_ip.weight": (2, 2)}
    path = save(tmp_path / "file", drawn(attention | shapes))
    with refused(f"{variant}.*; sdnet runs the base and plus IP-Adapters"):
        model.with_ip_adapter(path, root / "encoder")
    with refused("is an IP-Adapter, not a model; give it with --ip-adapter"):
        load_model(path)


def test_a_file_under_the_wrong_flag(root, model, refused):
    adapter, encoder = root / "base.safetensors", root / "encoder"
    for load, cause in [
        (lambda: model.with_ip_adapter(encoder, adapter), "an image encoder, not an IP-Adapter; .* --clip_vision"),
        (lambda: model.with_ip_adapter(adapter, adapter), "an IP-Adapter, not an image encoder; .* --ip-adapter"),
        (lambda: model.with_ip_adapter(adapter, root / "sd1/text_encoder"), "a text encoder, not an image encoder"),
        (lambda: model.with_ip_adapter(root / "sd1/vae", encoder), "a VAE, not an IP-Adapter"),
        (lambda: model.load_controlnet(adapter), "an IP-Adapter, not a ControlNet; give it with --ip-adapter"),
        (lambda: model.with_loras([(adapter, 1)]), "an IP-Adapter, not a LoRA; give it with --ip-adapter"),
        (lambda: load_model(root / "sd1", clip_l=encoder), "an image encoder, not a text encoder; .* --clip_vision"),
    ]:
        with refused(cause):
            load()


def test_files_that_do_not_suit_each_other(root, model, tmp_path, refused):
    for (width, layers), cause in {
        (2048, (8,)): r"is an IP-Adapter for SDXL, but sd1 is SD 1\.x",
        (80, (8,)): "its tokens are 80 wide, and the model reads 32",
        (32, (32, 32, 64)): "it has 3 cross-attention layers, and the model 4",
        (32, (32, 64, 32, 32)): "other widths than the model's",
    }.items():
        with refused(cause):
            model.with_ip_adapter(save(tmp_path / "a", drawn(adapter_shapes(width, layers))), root / "encoder")
    other = write_encoder(tmp_path / "other", OTHER)
    with refused("reads embeddings 24 wide, but the image encoder .*other gives embeddings 20 wide"):
        model.with_ip_adapter(root / "base.safetensors", other)
    with refused("reads states 48 wide, but the image encoder .*other gives states 36 wide"):
        model.with_ip_adapter(root / "plus.safetensors", other)
    state = {name: value for name, value in drawn(encoder_shapes()).items() if name.startswith("vision_model.")}
    with refused("was saved without the projection"):
        model.with_ip_adapter(root / "base.safetensors", save(tmp_path / "b", state))


@pytest.mark.parametrize(("key", "value"), [("hidden_act", "relu"), ("layer_norm_eps", 1e-12)])
def test_a_setting_that_would_change_the_picture_is_refused(root, model, tmp_path, refused, key, value):
    (write_encoder(tmp_path) / "config.json").write_text(json.dumps(SMALL.settings | {key: value}))
    with refused(f"sets {key} to '{value}'"):
        model.with_ip_adapter(root / "base.safetensors", tmp_path)


@given(st.booleans(), st.data())
def test_spoiled_files_load_or_are_refused(root, plus, data):
    shapes = adapter_shapes(*UNETS["sd1"], plus), encoder_shapes(SMALL._replace(layers=2))
    spoiled = data.draw(st.sampled_from(shapes))
    name = data.draw(st.sampled_from([name for name in spoiled if "layers." not in name or ".0." in name]))
    shape = data.draw(st.none() | st.lists(st.sampled_from([0, 1, 3, 48]), max_size=4))
    spoiled.pop(name) if shape is None else spoiled.update({name: shape})
    adapter, encoder = (
        save(root / "spoiled" / file, {name: np.ones(shape, "f2") for name, shape in each.items()})
        for file, each in zip(("adapter", "model.safetensors"), shapes, strict=True)
    )
    settings = st.dictionaries(st.sampled_from([*SMALL.settings, "vision_config"]), json_values, max_size=1)
    encoder.with_name("config.json").write_text(json.dumps(data.draw(settings)))
    try:
        loaded = loaded_model(root).with_ip_adapter(adapter, encoder).ip_adapter
        assert loaded.projector.config.tokens == (6 if plus else 4)
    except ModelError as refusal:
        assert "spoiled" in str(refusal)
