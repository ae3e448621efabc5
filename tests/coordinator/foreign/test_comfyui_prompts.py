"""Prompts, sizes and references behind the nodes that ComfyUI's newer workflows use. The workflows are our own."""

import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from sdnet import SdnetError, options_from_picture
from sdnet.foreign import comfyui
from sdnet.foreign.comfyui_nodes import NODES

HOUSE, FOG = "a red house", "fog"
GREY = Image.new("RGB", (64, 64), "grey")


def node(kind, **inputs):
    return {"class_type": kind, "inputs": inputs}


def out(id, output=0):
    """Ids are as those of nodes in a subgraph."""
    return [f"7:{id}", output]


def workflow(positive=None, negative=None, start=None, **nodes):
    links = {
        "positive": positive or out("yes"),
        "negative": negative or out("no"),
        "latent_image": start or out("empty"),
    }
    plain = {
        "file": node("CheckpointLoaderSimple", ckpt_name="demo"),
        "yes": encoder(HOUSE),
        "no": encoder(FOG),
        "empty": node("EmptyLatentImage", width=128, height=64, batch_size=1),
        "draw": node("KSampler", seed=1, steps=2, cfg=4, sampler_name="euler", model=out("file"), **links),
        "decode": node("VAEDecode", samples=out("draw")),
        "save": node("SaveImageAdvanced", images=out("decode"), format="png", **{"format.bit_depth": "8-bit"}),
    }
    return {f"7:{id}": each for id, each in (plain | nodes).items()}


def encoder(text):
    return node("CLIPTextEncode", text=text, clip=out("file", 1))


def qwen(**inputs):
    both = node("TextEncodeQwenImage21", prompt=HOUSE, negative_prompt=FOG, resolution=1024, **inputs)
    return {"positive": out("both", 0), "negative": out("both", 1), "both": both}


@pytest.fixture
def read(tmp_path):
    def read(nodes, **changes):
        (tmp_path / "workflow.json").write_text(json.dumps(nodes))
        return options_from_picture(tmp_path / "workflow.json", changes)

    return read


@pytest.mark.parametrize("rewrites", [False, True])
def test_a_prompt_behind_a_preview_a_switch_and_a_language_model(read, rewrites, caplog):
    options = read(
        workflow(
            yes=encoder(out("preview")),
            preview=node("PreviewAny", source=out("switch")),
            switch=node("ComfySwitchNode", switch=out("position"), on_false=out("typed"), on_true=out("rewriter")),
            position=node("PrimitiveBoolean", value=rewrites),
            rewriter=node("TextGenerate", prompt=out("typed"), system_prompt="Expand the prompt."),
            typed=node("PrimitiveStringMultiline", value=HOUSE),
        )
    )
    assert (options.prompt, options.negative_prompt) == (HOUSE, FOG)
    assert "the node TextGenerate" in caplog.text if rewrites else not caplog.text


def test_string_nodes(read, caplog):
    nodes = workflow(
        yes=encoder(out("joined")),
        joined=node("StringConcatenate", string_a=out("trimmed"), string_b=out("lower"), delimiter=" "),
        trimmed=node("StringTrim", string=out("replaced"), mode="Both"),
        replaced=node("StringReplace", string=" a blue ", find="blue", replace="red"),
        lower=node("CaseConverter", string=out("part"), mode="lowercase"),
        part=node("StringSubstring", string="HOUSEBOAT", start=0, end=5),
    )
    assert read(nodes).prompt == HOUSE and not caplog.text


def test_qwens_two_prompts_its_sigmas_and_a_selected_resolution(read, caplog):
    prompts = qwen()
    options = read(
        workflow(
            both=prompts["both"],
            size=node("ResolutionSelector", aspect_ratio="16:9 (Widescreen)", megapixels=1, multiple=32),
            empty=node("EmptyLatentImage", width=out("size", 0), height=out("size", 1), batch_size=1),
            cache=node("QwenImage21Cache", model=out("file"), device="auto", dtype="default"),
            guider=node("CFGGuider", model=out("cache"), cfg=2, positive=out("both", 0), negative=out("both", 1)),
            levels=node("ManualSigmas", sigmas="1.0, 0.75, .5, 0"),
            euler=node("KSamplerSelect", sampler_name="euler"),
            draw=node(
                "SamplerCustomAdvanced",
                guider=out("guider"),
                sampler=out("euler"),
                sigmas=out("levels"),
                latent_image=out("empty"),
            ),
        )
    )
    assert (options.prompt, options.negative_prompt, options.sigmas) == (HOUSE, FOG, (1, 0.75, 0.5, 0))
    assert (options.width, options.height) == (1376, 768) and not caplog.text


def test_a_side_is_rounded_down_as_flux_2s_latent_rounds_it(read, caplog):
    options = read(workflow(empty=node("EmptyFlux2LatentImage", width=1368, height=768, batch_size=1)))
    assert (options.width, options.height) == (1360, 768) and not caplog.text


PHOTO = {"photo": node("LoadImage", image="cat.png")}
EDITS = {
    "Qwen-Image": workflow(**qwen(**{"images.image_1": out("photo")}), start=out("both", 2), **PHOTO),
    "FLUX 3": workflow(
        *(out("edit", output) for output in range(3)),
        edit=node(
            "ReferenceMultiLatent",
            positive=out("yes"),
            negative=out("no"),
            resolution="resize",
            **{"resolution.megapixels": 1, "images.image0": out("photo")},
        ),
        **PHOTO,
    ),
    "FLUX.2 klein": workflow(
        out("edit"),
        edit=node("ReferenceLatent", conditioning=out("yes"), latent=out("encoded")),
        encoded=node("VAEEncode", pixels=out("scaled")),
        scaled=node("ImageScaleToTotalPixels", image=out("photo"), megapixels=1),
        size=node("GetImageSize", image=out("scaled")),
        empty=node("EmptyFlux2LatentImage", width=out("size", 0), height=out("size", 1), batch_size=1),
        **PHOTO,
    ),
}


@pytest.mark.parametrize("family", EDITS)
def test_an_edit_takes_its_size_from_the_reference_and_asks_for_it(read, family, caplog):
    options = read(EDITS[family], ref_image=[GREY])
    assert (options.prompt, options.negative_prompt, options.width) == (HOUSE, FOG, None) and not caplog.text
    read(EDITS[family])
    assert "cat.png (give it as --ref-image)" in caplog.text


@pytest.mark.parametrize(
    "nodes",
    [
        workflow(yes=encoder(out("odd")), odd=node("SomeonesWildcards", value="__house__")),
        workflow(yes=encoder(out("odd")), odd=node("TextGenerate", prompt="Describe this picture.")),
        workflow(yes=encoder(out("odd")), odd=node("PreviewAny", source=out("odd"))),
        workflow(yes=encoder(out("odd")), odd=node("ComfySwitchNode", switch=out("file"), on_false=FOG, on_true=HOUSE)),
        workflow(out("odd"), odd=node("SomeonesSwitch", conditioning_1=out("no"), conditioning_2=out("yes"), pick=2)),
        workflow(out("odd"), odd=node("SomeonesStyle", negative=out("no"), words=HOUSE)),
        workflow(out("odd"), odd=node("SomeonesStyle", conditioning=out("yes"), words=HOUSE), yes=encoder("")),
        workflow(out("absent")),
    ],
)
def test_a_prompt_that_cannot_be_found_stops_unless_one_is_typed(read, nodes):
    with pytest.raises(SdnetError, match="give it with --prompt"):
        read(nodes)
    assert read(nodes, prompt="a boat").prompt == "a boat"


def test_an_empty_prompt_that_is_really_there_is_drawn(read):
    assert read(workflow(yes=encoder(""))).prompt == ""


NAMES = st.sampled_from(["positive", "negative", "conditioning", "conditioning_1", "cond", "model", "a"])
OUTPUTS = st.integers(0, 2)


@settings(max_examples=200)
@given(
    st.lists(st.tuples(NAMES, NAMES, OUTPUTS, OUTPUTS, st.sampled_from(["positive", "negative", "both"])), max_size=3)
)
def test_unknown_nodes_never_swap_or_lose_the_prompt(insertions):
    links, nodes = {"positive": out("yes"), "negative": out("no")}, {}
    for id, (first, second, one, other, carried) in enumerate(insertions):
        inputs = {"positive": {first: links["positive"]}, "negative": {second: links["negative"]}}
        if first == "negative" or second == "positive" or first == second:
            inputs = {role: {role: link} for role, link in links.items()}
        for role, output in (("positive", one), ("negative", other)):
            if carried in (role, "both"):
                nodes.setdefault(str(id), node("Unknown"))["inputs"] |= inputs[role]
                links[role] = out(id, output)
    try:
        found = comfyui.translate(workflow(**links, **nodes))
    except SdnetError as refusal:
        assert "give it with --prompt" in str(refusal)
    else:
        assert found.given["prompt"] == HOUSE
        assert found.given["negative-prompt"] == FOG or "its negative prompt" in str(found.unfollowed)


IDS = st.sampled_from(["yes", "no", "empty", "a", "b", "c"])
VALUES = st.builds(out, IDS, OUTPUTS) | st.sampled_from([None, True, -1, 0, 1e308, "", "0:0", "Both", HOUSE, {}])
KINDS = st.sampled_from([*NODES, "ComfySwitchNode", "TextGenerate"])


@settings(max_examples=200)
@given(st.data())
def test_any_tangle_of_known_nodes_is_read_or_refused_clearly(data):
    nodes = {"yes": encoder(out("a")), "empty": node("EmptyLatentImage", width=out("b"), height=out("c", 1))}
    for id in data.draw(st.sets(IDS, min_size=3, max_size=4).map(sorted)):
        kind = data.draw(KINDS)
        keys = NODES.get(kind, ("switch", "on_true", "on_false", "prompt", "system_prompt"))
        nodes[id] = node(kind, **{key: data.draw(VALUES) for key in keys})
    with suppress(SdnetError):
        assert isinstance(comfyui.translate(workflow(**nodes)).given["prompt"], str)


def test_a_text_that_doubles_at_each_node_is_refused(read):
    nodes = {
        str(id): node("StringConcatenate", string_a=out(id + 1), string_b=out(id + 1), delimiter="") for id in range(60)
    }
    with pytest.raises(SdnetError, match="give it with --prompt"):
        read(workflow(yes=encoder(out(0)), **nodes, **{"60": node("PrimitiveString", value="a")}))
