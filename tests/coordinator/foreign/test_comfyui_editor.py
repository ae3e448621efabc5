"""Workflows as ComfyUI's editor saves them. They are our own, in the shapes that the official ones have."""

import copy
import json
import math
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from sdnet import SdnetError, options_from_picture
from sdnet.foreign import comfyui
from sdnet.foreign.comfyui_editor import api_nodes

MUTED, BYPASSED, IN, OUT = 2, 4, -10, -20
HUB = "https://huggingface.co/someone/dreamy/resolve/main"
TYPES = {"positive": "CONDITIONING", "negative": "CONDITIONING"}
SETTINGS = {"text", "seed", "steps", "width", "words"}


def node(kind, *values, mode=0, outputs=("*",), properties=None, **inputs):
    """Each input is the id of a node, or that and one of its outputs."""
    slots = [{"name": name, "type": TYPES.get(name, name.upper()), "from": fed} for name, fed in inputs.items()]
    slots = [slot | {"widget": {"name": slot["name"]}} if slot["name"] in SETTINGS else slot for slot in slots]
    saved = {"type": kind, "mode": mode, "inputs": slots, "outputs": [{"type": each} for each in outputs]}
    return saved | {"widgets_values": list(values), "properties": properties or {}}


def graph(nodes, *subgraphs):
    nodes, links = copy.deepcopy(nodes), []
    for id, each in nodes.items():
        for index, slot in enumerate(each["inputs"]):
            fed = slot.pop("from")
            slot["link"] = fed and len(links) + 1
            if fed:
                links.append([slot["link"], *(fed if isinstance(fed, tuple) else (fed, 0)), id, index, slot["type"]])
    listed = [each | {"id": id} for id, each in nodes.items() if id != OUT]
    return {"nodes": listed, "links": links, "definitions": {"subgraphs": list(subgraphs)}}


def subgraph(id, inputs, result, nodes):
    saved = graph(nodes | {OUT: node("", result=result)})
    keys = ("id", "origin_id", "origin_slot", "target_id", "target_slot")
    links = [dict(zip(keys, link, strict=False)) for link in saved["links"]]
    return {"id": id, "inputs": [{"name": name} for name in inputs], "nodes": saved["nodes"], "links": links}


def sampler(**inputs):
    links = {"model": 1, "positive": 2, "negative": 3, "latent_image": 4}
    return node("KSampler", 7, "randomize", 12, 6.5, "dpmpp_2m", "simple", 1, **links | inputs)


DRAW = {
    1: node("CheckpointLoaderSimple", "demo"),
    2: node("CLIPTextEncode", "a house", clip=(1, 1)),
    3: node("CLIPTextEncode", "fog", clip=(1, 1)),
    4: node("EmptyLatentImage", 128, 64, 1),
    5: sampler(),
    6: node("VAEDecode", samples=5),
}
PLAIN = DRAW | {7: node("SaveImage", "ComfyUI", images=6), 8: node("MarkdownNote", "Read me")}
INNER = subgraph(
    "inner",
    ["model", "text", "seed"],
    6,
    DRAW | {2: node("CLIPTextEncode", "inside", text=(IN, 1)), 5: sampler(model=(IN, 0), seed=(IN, 2))},
)


def hosted(host, *subgraphs):
    return graph(
        {1: DRAW[1], 2: node("PrimitiveString", "linked"), 9: host, 7: node("SaveImage", images=9)}, *subgraphs
    )


@pytest.fixture
def read(tmp_path):
    def read(saved, **changes):
        (tmp_path / "workflow.json").write_text(json.dumps(saved))
        return options_from_picture(tmp_path / "workflow.json", {"models-dir": tmp_path} | changes)

    return read


def test_settings_are_known_by_their_order(read, caplog):
    options = read(graph(PLAIN))
    assert (options.prompt, options.negative_prompt, options.width, options.height) == ("a house", "fog", 128, 64)
    assert (options.seed, options.steps, options.cfg_scale, options.scheduler) == (7, 12, 6.5, "simple")
    assert (options.model, options.flow_shift, caplog.text) == ("demo", None, "")


@pytest.mark.parametrize(
    ("host", "expected"),
    [
        (node("inner", "host's", 3, model=1), ("host's", 3)),
        (node("inner", "host's", 3, model=1, text=2), ("linked", 3)),
        (node("inner", model=1, properties={"proxyWidgets": [["2", "text"], ["5", "seed"]]}), ("inside", 7)),
        (node("inner", 3, "old", model=1, properties={"proxyWidgets": [["-1", "seed"], ["-1", "text"]]}), ("old", 3)),
    ],
)
def test_a_subgraphs_setting_comes_from_a_link_or_its_host_or_the_node_inside(read, host, expected, caplog):
    options = read(hosted(host, INNER))
    assert (options.prompt, options.seed) == expected and options.model == "demo" and not caplog.text


def test_a_subgraph_in_a_subgraph():
    outer = subgraph("outer", ["words"], 9, {1: DRAW[1], 9: node("inner", "middle", 3, model=1, text=(IN, 0))})
    nodes = api_nodes(hosted(node("outer", "outermost"), INNER, outer))
    assert (nodes["9:9:2"]["inputs"]["text"], nodes["9:9:5"]["inputs"]["seed"]) == ("outermost", 3)
    assert (nodes["9:9:5"]["inputs"]["model"], nodes["7"]["inputs"]["images"]) == (["9:1", 0], ["9:9:6", 0])


def test_bypassed_muted_and_editor_only_nodes_leave_no_trace(read, caplog):
    lora = node("LoraLoader", "ink", 1, 1, mode=BYPASSED, outputs=("MODEL", "CLIP"), clip=(1, 1), model=1)
    nodes = {
        10: lora,
        11: node("Reroute", any=10),
        12: node("SetNode", "the model", any=11),
        13: node("GetNode", "the model"),
        14: node("PrimitiveNode", 12, "fixed"),
        15: node("SaveImage", mode=MUTED, images=6),
        16: node("inner", mode=BYPASSED, outputs=("IMAGE",), model=1),
        17: node("SaveImage", images=16),
        2: node("CLIPTextEncode", "a house", clip=(10, 1)),
        5: sampler(model=13, steps=14),
    }
    assert api_nodes(graph(PLAIN | nodes, INNER))["2"]["inputs"]["clip"] == ["1", 1]
    assert read(graph(PLAIN | nodes, INNER)) == read(graph(PLAIN)) and not caplog.text


def test_a_random_choice_is_reported_and_a_comment_dropped(read, caplog):
    options = read(graph(PLAIN | {2: node("CLIPTextEncode", "a {red|blue} hut/* or a boat */")}))
    assert options.prompt == "a red hut" and "a random choice in its prompt ({red|blue})" in caplog.text


def test_the_first_sampler_finishes_what_a_refiner_would(read, caplog):
    def advanced(noise, start, end, **links):
        settings = (noise, 7, "fixed", 25, 8, "euler", "normal", start, end, "enable")
        return node("KSamplerAdvanced", *settings, positive=2, negative=3, **links)

    nodes = {
        5: advanced("enable", 0, 20, model=1, latent_image=4),
        10: node("CheckpointLoaderSimple", "refiner.safetensors"),
        11: advanced("disable", 20, 10000, model=10, latent_image=5),
        6: node("VAEDecode", samples=11),
    }
    options = read(graph(PLAIN | nodes))
    assert (options.steps, options.hires, options.model) == (25, False, "demo")
    assert caplog.messages[0].endswith("without the sampler that takes over at step 20 with refiner.safetensors")


def test_sd_turbos_scheduler(read, caplog):
    links = {"model": 1, "positive": 2, "negative": 3, "latent_image": 4, "sampler": 10, "sigmas": 11}
    nodes = {10: node("KSamplerSelect", "euler_ancestral"), 11: node("SDTurboScheduler", 2, 1)}
    options = read(graph(PLAIN | nodes | {5: node("SamplerCustom", True, 0, "fixed", 1, **links)}))
    assert options.sigmas == pytest.approx((14.6146, 8.3028, 0), abs=1e-3) and not caplog.text


@pytest.mark.parametrize(
    ("patch", "expected"),
    [
        (node("FluxKVCache", model=1), {"flow-shift": math.exp(2.02), "preset": "kv"}),
        (node("ModelSamplingAuraFlow", 5, model=1), {"flow-shift": 5}),
        (node("ModelSamplingFlux", 1.15, 0.5, 256, 256, model=1), {"flow-shift": math.exp(0.5)}),
    ],
)
def test_the_shift_is_a_nodes_or_else_comfyuis_for_the_model(patch, expected):
    nodes = {10: node("CLIPLoader", "qwen", "flux2"), 2: node("CLIPTextEncode", "a house", clip=10), 11: patch}
    found = comfyui.translate(graph(PLAIN | nodes | {5: sampler(model=11)}))
    assert found.given.items() >= expected.items() and not found.unfollowed


def test_the_typed_text_stands_in_for_what_a_language_model_makes_of_it(read, caplog):
    nodes = {
        10: node("PrimitiveStringMultiline", "a boat"),
        11: node("StringConcatenate", "Expand this:", "", " ", string_b=10),
        12: node("TextGenerate", "", 512, prompt=11),
        13: node("ComfySwitchNode", True, on_false=10, on_true=12),
        2: node("CLIPTextEncode", "", text=13),
    }
    assert read(graph(PLAIN | nodes)).prompt == "a boat" and "the node TextGenerate" in caplog.text
    with pytest.raises(SdnetError, match="as far as the node SomeonesCaption; give it with --prompt"):
        read(graph(PLAIN | nodes | {10: node("SomeonesCaption"), 2: node("CLIPTextEncode", "", text=11)}))


def test_an_output_that_no_sampler_draws_is_not_the_picture(read, caplog):
    assert read(graph(PLAIN | {10: node("LoadImage", "a.png"), 11: node("SaveImage", images=10)})).steps == 12
    assert not caplog.text


def test_the_second_pass_is_drawn_although_the_first_is_saved_last(read):
    second = {10: sampler(latent_image=5), 11: node("VAEDecode", samples=10), 12: node("SaveImage", images=11)}
    assert read(graph(second | PLAIN)).hires


def test_a_video_is_reported_and_a_side_is_the_one_that_comfyui_draws():
    nodes = {4: node("EmptyLatentImage", 1371, 768, 1), 10: node("CLIPLoader", "qwen3vl"), 11: node("SaveVideo")}
    found = comfyui.translate(graph(PLAIN | nodes))
    assert found.given["width"] == 1368
    assert found.unfollowed == ["the node SaveVideo"]


def test_missing_files_come_with_the_commands_that_download_them(read, tmp_path, caplog):
    def loader(kind, name, *values, address=HUB, **inputs):
        listed = {"models": [{"name": name, "url": f"{address}/{name}?download=true"}]}
        return node(kind, name, *values, properties=listed, **inputs)

    nodes = {
        1: loader("UNETLoader", "dit.safetensors"),
        10: loader("CLIPLoader", "llm.safetensors"),
        11: loader("VAELoader", "ae.safetensors"),
        12: loader("LoraLoaderModelOnly", "ink.safetensors", 1, address=f"{HUB}/$(reboot)", model=1),
        2: node("CLIPTextEncode", "a house", clip=10),
        5: sampler(model=12),
        6: node("VAEDecode", samples=5, vae=11),
    }
    saved, info = graph(PLAIN | nodes), PngImagePlugin.PngInfo()
    info.add_text("prompt", json.dumps(api_nodes(saved)))
    info.add_text("workflow", json.dumps(saved))
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png", pnginfo=info)
    for reading in (lambda: read(saved), lambda: options_from_picture(tmp_path / "a.png")):
        with pytest.raises(SdnetError) as refusal:
            reading()
        commands = [line.strip() for line in str(refusal.value).splitlines()[1:]]
        assert commands == [f"sdnet pull {HUB}/{name}.safetensors" for name in ("dit", "llm", "ae")]
    (tmp_path / "dit.safetensors").touch()
    read(saved)
    assert f"(sdnet pull {HUB}/ae.safetensors)" in caplog.text and "reboot" not in caplog.text


def test_a_subgraph_that_holds_itself_is_refused(read):
    with pytest.raises(SdnetError, match="subgraphs inside each other"):
        read(hosted(node("loop"), subgraph("loop", [], 1, {1: node("loop"), 2: node("loop")})))


JUNK = st.sampled_from([None, IN, OUT, 0, 1, 5, 9, 1e308, "", "inner", "Reroute", "GetNode", [], [[]], {}, True])


@settings(max_examples=200)
@given(st.data())
def test_any_damage_is_read_or_refused_clearly(data):
    saved = copy.deepcopy(hosted(node("inner", "host's", 3, model=1, text=2), INNER))
    places, waiting = [], [saved]
    while waiting:
        each = waiting.pop()
        keys = list(each) if isinstance(each, dict) else range(len(each))
        places += [(each, key) for key in keys]
        waiting += [each[key] for key in keys if isinstance(each[key], dict | list)]
    for _ in range(3):
        holder, key = places[data.draw(st.integers(0, len(places) - 1))]
        holder[key] = data.draw(JUNK)
    with suppress(SdnetError):
        assert "seed" in comfyui.translate(saved).given
