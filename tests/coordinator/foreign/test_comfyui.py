"""`--from` with ComfyUI's pictures and workflows."""

import copy
import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, PngImagePlugin

from sdnet import Lora, SdnetError, options_from_picture
from sdnet.foreign import comfyui
from sdnet.foreign.comfyui_nodes import NODES
from support.preparing import first_task

GREY = Image.new("RGB", (64, 64), "grey")


def node(kind, **inputs):
    return {"class_type": kind, "inputs": inputs}


def sampler(latent, **changes):
    inputs = {"seed": 7, "steps": 12, "cfg": 6.5, "sampler_name": "dpmpp_2m", "scheduler": "karras", "denoise": 1}
    links = {"model": ["4", 0], "positive": ["6", 0], "negative": ["7", 0], "latent_image": [latent, 0]}
    return node("KSampler", **inputs | links | changes)


PLAIN = {
    "3": sampler("5"),
    "4": node("CheckpointLoaderSimple", ckpt_name="sd15\\dreamy.safetensors"),
    "5": node("EmptyLatentImage", width=128, height=64, batch_size=1),
    "6": node("CLIPTextEncode", text="a [red] {house|hut}", clip=["4", 1]),
    "7": node("CLIPTextEncode", text="fog", clip=["4", 1]),
    "8": node("VAEDecode", samples=["3", 0], vae=["4", 2]),
    "9": node("SaveImage", filename_prefix="ComfyUI", images=["8", 0]),
}


def changed(**inputs):
    """Each keyword is n<ID>: the inputs to change, or a whole node."""
    nodes = copy.deepcopy(PLAIN)
    for key, each in inputs.items():
        nodes[key[1:]] = (
            each if "class_type" in each else node(nodes[key[1:]]["class_type"], **nodes[key[1:]]["inputs"] | each)
        )
    return nodes


@pytest.fixture
def read(tmp_path):
    for name in ("checkpoints/sd15/dreamy", "loras/ink", "vae/bright", "upscale_models/sharp", "unet/klein"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / f"{name}.safetensors").touch()

    def read(nodes, **changes):
        info = PngImagePlugin.PngInfo()
        info.add_text("prompt", json.dumps(nodes))
        info.add_text("workflow", '{"nodes": []}')
        GREY.save(tmp_path / "a.png", pnginfo=info)
        return options_from_picture(tmp_path / "a.png", {"models-dir": tmp_path} | changes)

    return read


def test_the_default_workflow(read, tmp_path, caplog):
    options = read(PLAIN)
    assert options.model == str(tmp_path / "checkpoints/sd15/dreamy.safetensors")
    assert (options.seed, options.steps, options.cfg_scale, options.width, options.height) == (7, 12, 6.5, 128, 64)
    assert (options.rng, options.sampler_rng, options.prompt_syntax) == ("cpu", "cuda", "comfyui")
    ready = first_task(**vars(options.updated({"model": "demo"}))).diffusion
    assert list(ready.texts) == [("a [red] {house|hut}", "fog")]
    assert (ready.recipe.sampler.name, ready.recipe.schedule.name, ready.recipe.unit_start) == (
        "dpm++2m",
        "karras",
        True,
    )
    assert not caplog.text


def test_a_workflow_file_and_a_webp(read, tmp_path):
    expected, exif = read(PLAIN), Image.Exif()
    exif[ExifTags.Base.Model] = f"prompt:{json.dumps(PLAIN)}"
    GREY.save(tmp_path / "a.webp", exif=exif)
    (tmp_path / "a.json").write_text(json.dumps(PLAIN, indent=2))
    for name in ("a.webp", "a.json"):
        assert options_from_picture(tmp_path / name, {"models-dir": tmp_path}) == expected
    (tmp_path / "a.json").write_text('{"nodes": [{"type": "KSampler", "inputs": []}], "links": []}')
    with pytest.raises(SdnetError, match="workflow is damaged"):
        options_from_picture(tmp_path / "a.json")


def test_loras_clip_skip_a_vae_and_an_upscaler(read, tmp_path, caplog):
    options = read(
        changed(
            n10=node(
                "LoraLoader",
                model=["4", 0],
                clip=["4", 1],
                lora_name="ink.safetensors",
                strength_model=0.8,
                strength_clip=0.3,
            ),
            n11=node("CLIPSetLastLayer", clip=["10", 1], stop_at_clip_layer=-2),
            n12=node("VAELoader", vae_name="bright.safetensors"),
            n13=node("UpscaleModelLoader", model_name="sharp.safetensors"),
            n14=node("ImageUpscaleWithModel", upscale_model=["13", 0], image=["8", 0]),
            n15=node("PrimitiveInt", value=2**64 - 3),
            n3={"model": ["10", 0], "seed": ["15", 0]},
            n6={"clip": ["11", 0]},
            n8={"vae": ["12", 0]},
            n9={"images": ["14", 0]},
        )
    )
    assert options.lora == (Lora(tmp_path / "loras/ink.safetensors", 0.8, 0.3),) and options.clip_skip == 2
    assert options.vae.endswith("bright.safetensors") and options.upscale_model.endswith("sharp.safetensors")
    assert options.seed == 2**63 - 3 and not caplog.text


def test_a_second_sampler_is_hires_fix(read, caplog):
    larger = node("LatentUpscaleBy", samples=["3", 0], upscale_method="nearest-exact", scale_by=1.5)
    options = read(changed(n10=larger, n11=sampler("10", steps=6, cfg=4, denoise=0.5), n8={"samples": ["11", 0]}))
    first, second = first_task(**vars(options.updated({"model": "demo"}))).diffusion.passes
    assert (first.steps, second.steps, second.size, second.recipe.cfg_scale) == (12, 6, (192, 96), 4)
    assert options.hires_upscaler == "Latent (nearest-exact)" and not caplog.text


def test_img2img_runs_all_its_steps(read, caplog):
    nodes = changed(n10=node("LoadImage", image="cat.png"), n5=node("VAEEncode", pixels=["10", 0]), n3={"denoise": 0.6})
    options = read(nodes, init_img=GREY, model="demo")
    [only] = first_task(**vars(options)).diffusion.passes
    assert (only.steps, only.recipe.steps) == (12, 20) and not caplog.text
    read(nodes)
    assert "cat.png (give it as --init-img)" in caplog.text


def test_the_custom_sampler_of_newer_models(read, caplog):
    links = {"noise": ["10", 0], "guider": ["11", 0], "sampler": ["12", 0], "sigmas": ["13", 0]}
    options = read(
        changed(
            n3=node("SamplerCustomAdvanced", latent_image=["5", 0], **links),
            n4=node("UNETLoader", unet_name="klein.safetensors", weight_dtype="default"),
            n7=node("ConditioningZeroOut", conditioning=["6", 0]),
            n10=node("RandomNoise", noise_seed=5),
            n11=node("CFGGuider", model=["14", 0], positive=["6", 0], negative=["7", 0], cfg=1),
            n12=node("KSamplerSelect", sampler_name="res_multistep"),
            n13=node("Flux2Scheduler", steps=4, width=128, height=64),
            n14=node("ModelSamplingAuraFlow", model=["4", 0], shift=3),
        )
    )
    assert options.diffusion_model.endswith("klein.safetensors") and options.negative_prompt == ""
    assert (options.seed, options.steps, options.cfg_scale, options.flow_shift) == (5, 4, 1, 3) and not caplog.text


# ComfyUI's own nodes that sdnet does not follow, by the input that they stand before, and the one that they pass on.
OTHERS = {
    ("3", "model", "model"): "FreeU_V2 ModelSamplingDiscrete RescaleCFG PerturbedAttentionGuidance HypernetworkLoader "
    "TomePatchModel PatchModelAddDownscale DifferentialDiffusion",
    ("3", "positive", "conditioning"): "ControlNetApply ConditioningSetArea ConditioningSetMask "
    "ConditioningSetTimestepRange FluxGuidance unCLIPConditioning StyleModelApply ConditioningZeroOut",
    ("3", "positive", "conditioning_1"): "ConditioningCombine",
    ("3", "positive", "conditioning_to"): "ConditioningConcat ConditioningAverage",
    ("3", "negative", "negative"): "ControlNetApplyAdvanced InpaintModelConditioning",
    ("3", "latent_image", "samples"): "SetLatentNoiseMask LatentFlip LatentCrop RepeatLatentBatch LatentUpscale",
    ("6", "clip", "clip"): "CLIPAttentionMultiply",
    ("8", "samples", "samples"): "LatentRotate LatentUpscaleBy",
    ("9", "images", "image"): "ImageInvert ImageBlur ImageScale ImageScaleBy FaceDetailer",
}


@pytest.mark.parametrize(
    ("place", "kind"), [(place, kind) for place, kinds in OTHERS.items() for kind in kinds.split()]
)
def test_any_other_node_on_the_way_is_reported(read, place, kind, caplog):
    id, key, passed = place
    inserted = {"n10": node(kind, **{passed: PLAIN[id]["inputs"][key]}), f"n{id}": {key: ["10", 0]}}
    assert read(changed(**inserted)).steps == 12 and f"the node {kind}" in caplog.text


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"n5": {"batch_size": 4}}, "batch_size (4)"),
        ({"n3": {"denoise": 0.5}}, "denoise (0.5)"),
        ({"n3": node("KSamplerAdvanced", **sampler("5")["inputs"] | {"start_at_step": 4})}, "start_at_step (4)"),
        ({"n3": node("KSamplerAdvanced", **sampler("5")["inputs"] | {"end_at_step": 9})}, "end_at_step (9)"),
        ({"n3": node("KSamplerAdvanced", **sampler("5")["inputs"] | {"add_noise": "disable"})}, "add_noise"),
        ({"n10": sampler("3", seed=8, denoise=0.5), "n8": {"samples": ["10", 0]}}, "second sampler's own seed"),
        ({"n10": node("SaveImage", images=["8", 0])}, "other outputs"),
        ({"n6": node("CLIPTextEncodeSDXL", text_g="a", text_l="b")}, "CLIPTextEncodeSDXL"),
    ],
)
def test_an_input_that_is_not_followed_is_reported(read, changes, name, caplog):
    read(changed(**changes))
    assert name in caplog.text


LINKS = st.tuples(st.sampled_from(list(PLAIN)), st.integers(0, 1)).map(list)
JUNK = LINKS | st.sampled_from([None, -1, 0, 0.5, 1e308, "", "x", [], [[], 0], {}, True])
INPUTS = st.sampled_from(sorted({key for inputs in NODES.values() for key in inputs}))


@settings(max_examples=300)
@given(
    st.lists(
        st.tuples(st.sampled_from(list(PLAIN)), st.none() | st.sampled_from(list(NODES)), INPUTS, JUNK), max_size=5
    )
)
def test_any_graph_is_read_or_refused_clearly(edits):
    """Circles included."""
    nodes = copy.deepcopy(PLAIN)
    for id, kind, key, value in edits:
        nodes[id] = node(kind or nodes[id]["class_type"], **nodes[id]["inputs"] | {key: value})
    with suppress(SdnetError):
        assert "seed" in comfyui.translate(nodes, ["init-img"]).given
