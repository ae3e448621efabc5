"""IP-Adapters and their image encoders: the networks against diffusers', the files that load, and those refused."""

import json
import re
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
from sdnet.families.interface import ImagePrompt
from sdnet.families.loading import image_encoder_for
from sdnet.files import digests
from sdnet.networks.clip import ClipVision, ClipVisionConfig
from sdnet.runs import graph_of
from sdnet_proto.evaluate import evaluate
from sdnet_proto.graph import per_step
from support import ip_adapters, small_models
from support.damage import json_values
from support.ip_adapters import (
    SMALL,
    UNETS,
    adapter_shapes,
    drawn,
    encoder_shapes,
    faceid_shapes,
    write_adapter,
    write_encoder,
    write_faceid,
)
from support.network_runs import pretrained
from support.pixels import blotches
from support.small_models import save
from support.torch_oracle import relative_error, run_graph

PICTURES = (blotches(1, (90, 61)), blotches(2, (40, 77)))
IDENTITIES = tuple(np.random.default_rng(0).standard_normal((2, 512), np.float32) / 512**0.5)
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
    write_faceid(root / "faceid.safetensors")
    write_faceid(root / "faceid-plusv2.safetensors", plus=True, seed=1)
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
    """The prompts, what the model makes of them, and each run with its outputs. All adapters get the same pictures."""
    prompts = tuple(
        ImagePrompt(tuple(model.fit_image_prompt(index, each) for each in pictures), IDENTITIES)
        for index in range(len(model.ip_adapters))
    )
    strengths = (strength,) * len(prompts)
    text, made = model.parse(Prompts("a", negative, image_prompts=prompts, image_strengths=strengths)), []

    def run(phase, inputs):
        made.append((phase.runs[0], run_graph(graph_of(phase.runs[0].blueprint), inputs)))
        return made[-1][1]

    return text, model.encode(text, run) | model.encode_image_prompts(text, run), made


def assert_same(ours, expected):
    assert (ours.config, ours.weights.keys()) == (expected.config, expected.weights.keys())
    for name, weight in ours.weights.items():
        assert np.array_equal(evaluate(weight).floats(), evaluate(expected.weights[name]).floats()), name


@pytest.mark.parametrize("plus", [False, True])
@pytest.mark.parametrize("family", ["sd1", "sdxl"])
def test_the_states_and_the_tokens_are_those_of_diffusers(root, tmp_path, family, plus):
    path = write_adapter(tmp_path / "adapter", family, plus)
    model = load_model(root / family).with_ip_adapters([path], [root / "encoder"])
    _, ours, made = encoded(model)

    encoder = pretrained(transformers.CLIPVisionModelWithProjection, root / "encoder")
    unet = pretrained(diffusers.UNet2DConditionModel, root / family / "unet")
    unet._load_ip_adapter_weights(ip_adapters.nested(path), low_cpu_mem_usage=False)
    pixels = ip_adapters.their_processor()(list(PICTURES), return_tensors="pt").pixel_values
    with torch.no_grad():
        seen, blank = (encoder(each, output_hidden_states=True) for each in (pixels, 0 * pixels))
        halves = (blank.hidden_states[-2], seen.hidden_states[-2]) if plus else (0 * seen[0], seen.image_embeds)
        [tokens] = unet.encoder_hid_proj([torch.stack(halves)])

    name = "states" if plus else "embedding"
    states = np.concatenate([outputs[name] for _, outputs in made if name in outputs][:2])[:, :, 0]
    assert relative_error(states if plus else states[:, 0], halves[1]) < 1e-5
    assert relative_error(ours["image0"][:, :, 0], tokens.flatten(1, 2)) < 1e-5
    assert relative_error(ours["image0"][0], ours["image0"][1]) > 0.1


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
@pytest.mark.parametrize("kind", ["base", "plus", "faceid", "faceid-plusv2"])
def test_the_runs_are_those_that_were_planned(root, model, kind, negative):
    model = model.with_ip_adapters([root / f"{kind}.safetensors"], [root / "encoder"])
    text, ours, made = encoded(model, negative)
    assert [run for run, _ in made] == model.encoders(text)
    [step] = model.step(text, 8, 8, {})
    assert graph_of(step.blueprint).inputs["image0"].dims == ours["image0"].shape


def test_the_strength_is_an_input_and_the_keys_are_made_once(root, model):
    adapted = model.with_ip_adapters([root / "base.safetensors"], [root / "encoder"])
    (weak, inputs, _), (strong, _, _) = encoded(adapted, strength=0.25), encoded(adapted)
    assert adapted.step(weak, 8, 8, {}) == adapted.step(strong, 8, 8, {})
    assert adapted.condition(inputs, Canvas(64, 64))["image_strength0"] == 0.25

    nodes, own = (
        graph_of(adapted.step(weak, 8, 8, {})[0].blueprint).nodes,
        set(adapted.ip_adapters[0].attention.values()),
    )
    assert [changes for node, changes in zip(nodes, per_step(nodes), strict=True) if own & {*node.weights}] == [
        False
    ] * 8

    plain = model.parse(Prompts("a", ""))
    assert adapted.step(plain, 8, 8, {}) == model.step(plain, 8, 8, {})
    assert adapted.encoders(plain) == model.encoders(plain)


@pytest.mark.parametrize("kind", ["base", "plus", "faceid-plusv2"])
def test_the_nested_pickle_loads_as_the_safetensors_file(root, model, tmp_path, kind):
    torch.save(ip_adapters.nested(root / f"{kind}.safetensors"), tmp_path / "adapter.bin")
    ours, expected = (
        model.with_ip_adapters([path], [root / "encoder"])
        for path in (tmp_path / "adapter.bin", root / f"{kind}.safetensors")
    )
    assert_same(ours.ip_adapters[0].projector, expected.ip_adapters[0].projector)
    assert ours.ip_adapters[0].attention == expected.ip_adapters[0].attention
    assert ours.unet.weights == expected.unet.weights


def test_adapters_share_an_encoder_and_its_runs(root, model):
    paths = [root / f"{kind}.safetensors" for kind in ("base", "faceid", "plus", "faceid-plusv2")]
    together = model.with_ip_adapters(paths, [root / "encoder"])
    text, ours, made = encoded(together)
    assert [run for run, _ in made] == together.encoders(text)
    assert len({adapter.encoder for adapter in together.ip_adapters} - {None}) == 1
    assert sum("states" in outputs for _, outputs in made) == len(PICTURES) + 1  # and a blank one
    for index, path in enumerate(paths):
        _, alone, _ = encoded(model.with_ip_adapters([path], [root / "encoder"]))
        assert relative_error(ours[f"image{index}"], alone["image0"]) < 1e-5


def test_each_adapter_finds_its_own_encoder(root, model, tmp_path):
    def widths(*offered):
        adapters = model.with_ip_adapters([root / "base.safetensors", second], offered).ip_adapters
        return [adapter.encoder.config.width for adapter in adapters]

    second = write_adapter(tmp_path / "a.safetensors", encoder=OTHER)
    beside = write_encoder(tmp_path / "image_encoder", OTHER)
    assert widths(beside, root / "encoder") == widths(root / "encoder") == [SMALL.width, OTHER.width]
    with pytest.raises(ModelError, match=r"a\.safetensors reads embeddings 20 wide, but .*third gives embeddings 9"):
        widths(root / "encoder", write_encoder(tmp_path / "third", SMALL._replace(embedding=9)))
    assert image_encoder_for(root / "faceid.safetensors", [root / "encoder"]) is None


@pytest.mark.parametrize(
    ("family", "name", "shortcut"),
    [
        ("sd1", "ip-adapter-faceid-plus_sd15", False),
        ("sd1", "ip-adapter-faceid-plusv2_sd15", True),
        ("sd1", "FaceID Plus V2", True),
        ("sd1", "my face", True),
        ("sdxl", "faceid-plus", True),
    ],
)
def test_only_its_name_tells_the_first_faceid_plus(root, tmp_path, family, name, shortcut):
    path = write_faceid(tmp_path / f"{name}.safetensors", family, plus=True, rank=0)
    [adapter] = load_model(root / family).with_ip_adapters([path], [root / "encoder"]).ip_adapters
    assert adapter.projector.config.shortcut == shortcut


def write_separate_lora(path, adapter, unet):
    """The adapter's LoRA under kohya's names and in another type."""
    layers = [name.removesuffix(".processor").replace(".", "_") for name in unet.attn_processors]
    tensors = {}
    for name, values in ip_adapters.nested(adapter)["ip_adapter"].items():
        if match := re.fullmatch(r"(\d+)\.(\w+)_lora\.(\w+)\.weight", name):
            module = f"{layers[int(match[1])]}_{match[2]}".replace("to_out", "to_out_0")
            tensors[f"lora_unet_{module}.lora_{match[3]}.weight"] = values.float().numpy()
    return save(path, tensors)


def test_the_lora_of_faceid_is_applied_once(root, model, tmp_path, caplog):
    def change(adapters, *loras):
        adapted = model.with_loras(loras).with_ip_adapters(adapters, [root / "encoder"])
        return np.concatenate(
            [
                (evaluate(adapted.unet.weights[name]).floats() - evaluate(weight).floats()).ravel()
                for name, weight in own
            ]
        )

    own = [(name, weight) for name, weight in model.unet.weights.items() if ".attn" in name]
    adapter, other = root / "faceid.safetensors", root / "faceid-plusv2.safetensors"
    unet = pretrained(diffusers.UNet2DConditionModel, root / "sd1/unet")
    separate = write_separate_lora(tmp_path / "renamed.safetensors", adapter, unet)
    once = change([adapter])
    assert once.std() > 0.01
    assert relative_error(change([adapter, adapter]), once) < 1e-5
    assert relative_error(change([adapter], (separate, 0.6)), 0.6 * once) < 1e-3
    assert not change([adapter], (separate, 0)).any()
    assert not [record for record in caplog.records if record.levelname == "WARNING"]

    others = write_separate_lora(tmp_path / "faceid-plusv2_lora.safetensors", other, unet)
    assert relative_error(change([adapter], (others, 1)), change([adapter, other])) < 1e-3
    assert "faceid-plusv2_lora.safetensors is not the LoRA inside" in caplog.text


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
        return model.with_ip_adapters([root / f"{kind}.safetensors"], [path]).ip_adapters[0].encoder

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
        return model.with_ip_adapters([adapter]).ip_adapters[0].encoder.config.width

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
        ("for Kolors", {"image_proj.perceiver_resampler.norm_out.weight": (4096,)}),
        ("numbers of ArcFace", faceid_shapes(*UNETS["sd1"]) | {"image_proj.proj.0.weight": (1024, 128)}),
        ("a full-face", {"image_proj.proj.0.weight": (2, 1280), "image_proj.proj.3.weight": (2,)}),
        ("InstantID", {"image_proj.latents": (1, 16, 2), "image_proj.proj_in.weight": (2, 512)}),
        ("for Kolors", {"image_proj.latents": (1, 16, 2048)}),
        ("for SD3", {"image_proj.time_embedding.linear_1.weight": (2, 2), "ip_adapter.0.norm_ip.linear.bias": (2,)}),
        ("for FLUX", {"image_proj.proj.0.weight": (2, 1152), "ip_adapter.0.to_k_ip.weight": (2, 4096)}),
        ("for FLUX", {"ip_adapter_proj_model.proj.weight": (2, 2), "double_blocks.0.processor.k.weight": (2, 2)}),
        ("not base, plus or FaceID", {}),
        ("such as 'pos_emb.weight'", adapter_shapes(*UNETS["sd1"], True) | {"image_proj.pos_emb.weight": (17, 48)}),
    ],
)
def test_other_variants_are_named(root, model, tmp_path, refused, variant, shapes):
    attention = {} if "ip_adapter_proj_model.proj.weight" in shapes else {"ip_adapter.1.to_k_ip.weight": (2, 2)}
    path = save(tmp_path / "file", drawn(attention | shapes))
    with refused(f"{variant}.*; sdnet runs the base, plus and FaceID IP-Adapters"):
        model.with_ip_adapters([path], [root / "encoder"])
    with refused("is an IP-Adapter, not a model; give it with --ip-adapter"):
        load_model(path)


def test_a_file_under_the_wrong_flag(root, model, refused):
    adapter, encoder = root / "base.safetensors", root / "encoder"
    for load, cause in [
        (lambda: model.with_ip_adapters([encoder], [adapter]), "an image encoder, not an IP-Adapter; .* --clip_vision"),
        (lambda: model.with_ip_adapters([adapter], [adapter]), "an IP-Adapter, not an image encoder; .* --ip-adapter"),
        (
            lambda: model.with_ip_adapters([adapter], [root / "sd1/text_encoder"]),
            "a text encoder, not an image encoder",
        ),
        (lambda: model.with_ip_adapters([root / "sd1/vae"], [encoder]), "a VAE, not an IP-Adapter"),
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
            model.with_ip_adapters([save(tmp_path / "a", drawn(adapter_shapes(width, layers)))], [root / "encoder"])
    other = write_encoder(tmp_path / "other", OTHER)
    with refused("reads embeddings 24 wide, but the image encoder .*other gives embeddings 20 wide"):
        model.with_ip_adapters([root / "base.safetensors"], [other])
    with refused("reads states 48 wide, but the image encoder .*other gives states 36 wide"):
        model.with_ip_adapters([root / "plus.safetensors"], [other])
    state = {name: value for name, value in drawn(encoder_shapes()).items() if name.startswith("vision_model.")}
    with refused("was saved without the projection"):
        model.with_ip_adapters([root / "base.safetensors"], [save(tmp_path / "b", state)])


@pytest.mark.parametrize(("key", "value"), [("hidden_act", "relu"), ("layer_norm_eps", 1e-12)])
def test_a_setting_that_would_change_the_picture_is_refused(root, model, tmp_path, refused, key, value):
    (write_encoder(tmp_path) / "config.json").write_text(json.dumps(SMALL.settings | {key: value}))
    with refused(f"sets {key} to '{value}'"):
        model.with_ip_adapters([root / "base.safetensors"], [tmp_path])


@given(st.booleans(), st.booleans(), st.data())
def test_spoiled_files_load_or_are_refused(root, faceid, plus, data):
    shapes = (
        (faceid_shapes if faceid else adapter_shapes)(*UNETS["sd1"], plus),
        encoder_shapes(SMALL._replace(layers=2)),
    )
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
        loaded = loaded_model(root).with_ip_adapters([adapter], [encoder]).ip_adapters[0]
        assert loaded.projector.config.tokens == (6 if plus and not faceid else 4)
    except ModelError as refusal:
        assert "spoiled" in str(refusal)
