"""Follows the plain workflows that ComfyUI records in its pictures, and names every other node that they pass."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import PureWindowsPath
from typing import Any

from sdnet.foreign.comfyui_nodes import LOADERS, QWEN_ENCODER, SAMPLERS, SAVERS, Node, Workflow, WorkflowError
from sdnet.foreign.comfyui_prompts import Prompt, prompts
from sdnet.foreign.fields import Translation
from sdnet.options import MAX_SEED, Lora
from sdnet.sampling import SamplingError, find_sampler
from sdnet.text import dialects

_LATENT_UPSCALERS = {"nearest-exact": "Latent (nearest-exact)", "bilinear": "Latent", "bicubic": "Latent (bicubic)"}
_PIXEL_UPSCALERS = {"lanczos": "Lanczos", "nearest-exact": "Nearest"}
_SKIP_PENULTIMATE = ("dpm2", "dpm2_a", "uni_pc", "uni_pc_bh2")
_OF_HIRES = ("steps", "cfg-scale", "sampling-method", "scheduler", "sigmas", "prompt", "negative-prompt")
_PICTURE = ("images", "image", "pixels", "samples", "latent_image", "latent")
_LATENTS_BY_16 = ("EmptyFlux2LatentImage", "EmptySD3LatentImage")
_SIZED_BY_REFERENCE = (QWEN_ENCODER, "ReferenceMultiLatent")  # their third output is an empty latent


def translate(nodes: Mapping[str, Any], flags: Collection[str] = ()) -> Translation:
    """`nodes` are in ComfyUI's API format. `flags` are those that the user gives beside them."""
    found = Translation({"prompt-syntax": dialects.COMFYUI, "pad-prompts": False, "sgm-noise-multiplier": True})
    workflow = Workflow(nodes, found)
    ends = workflow.of_kind(*SAVERS) or workflow.of_kind("VAEDecode") or workflow.of_kind(*SAMPLERS)
    if len(ends) > 1:
        found.unfollowed.append(f"the workflow's other outputs (the one of node {ends[-1].id} is drawn)")
    stages = list(workflow.chain(ends[-1] if ends else None, *_PICTURE))[::-1]
    passes = [index for index, node in enumerate(stages) if node.kind in SAMPLERS]
    if not passes:
        raise WorkflowError(f"it has no KSampler, but these nodes: {', '.join(workflow.kinds()[:12])}")

    first, prompt = _pass(workflow, stages[passes[0]], found)
    if first["prompt"] is None and "prompt" not in flags:
        raise WorkflowError(f"{_why_not_found(prompt)}; give it with --prompt TEXT")
    found.given |= first
    _references(prompt, found, flags)
    _start(stages[: passes[0]], found, found.given.pop("denoise"), flags)
    if len(passes) > 1:
        second, _ = _pass(workflow, stages[passes[1]], found)
        _hires(stages[passes[0] + 1 : passes[1]], first, second, workflow, found)
    for node in stages[passes[:2][-1] + 1 :]:
        if node.kind == "ImageUpscaleWithModel" and "upscale-model" not in found.given:
            found.given["upscale-model"] = _upscaler(workflow, node)
        elif not node.kind.startswith(("VAEDecode", *SAVERS)):
            found.unfollowed.append(node.name)
    for node in stages:
        source = next(workflow.chain(node.source("vae")), None)
        if source and source.kind == "VAELoader":
            found.given["vae"] = _file(source, "vae_name")
    return found


def _file(node: Node, key: str) -> str:
    return PureWindowsPath(str(node.value(key))).as_posix()


def _upscaler(workflow: Workflow, node: Node) -> str:
    loader = next(workflow.chain(node.source("upscale_model")), None)
    return _file(loader, "model_name") if loader else "Lanczos"


def _pass(workflow: Workflow, node: Node, found: Translation) -> tuple[dict[str, Any], Prompt]:
    """Its settings by flag, with "denoise", and its prompt. Custom samplers keep settings in nodes of their own."""
    own = [
        node,
        *(part for key in ("noise", "guider", "sampler", "sigmas") for part in workflow.chain(node.source(key))),
    ]

    def value(*keys: str) -> Any:
        return next((each for part in own for key in keys if (each := part.value(key)) is not None), None)

    def source(*keys: str) -> Node | None:
        return next(filter(None, (part.source(key) for part in own for key in keys)), None)

    seed, name, cfg = value("seed", "noise_seed"), str(value("sampler_name")), value("cfg")
    given = {
        "seed": seed % (MAX_SEED + 1) if isinstance(seed, int) else seed,  # torch reads its low bits alone
        "steps": value("steps"),
        "cfg-scale": 1 if cfg is None else cfg,
        "sampling-method": "euler" if name == "ddim" else name,
        "scheduler": value("scheduler") or "automatic",
        "denoise": 1 if value("denoise") is None else value("denoise"),
        "rng": "cpu",
    }
    with suppress(SamplingError):
        sampler = find_sampler(name)[0]
        given["discard-penultimate-sigma"] = sampler.name in _SKIP_PENULTIMATE
        # What a sampler adds is drawn on the card, but for the Brownian trees that do not say so.
        given["sampler-rng"] = "cpu" if sampler.brownian and not name.endswith("_gpu") else "cuda"
    if isinstance(end := value("end_at_step"), int) and isinstance(given["steps"], int) and end < given["steps"]:
        found.unfollowed.append(f"end_at_step ({end})")
    if isinstance(sigmas := value("sigmas"), str):
        given["sigmas"] = ",".join(re.findall(r"[0-9]*\.?[0-9]+", sigmas))
    given |= _model(workflow, source("model"), found)
    positive, negative = prompts(workflow, source("positive", "conditioning"), source("negative"))
    for prompt in (positive, negative):
        _text_encoders(workflow, prompt, found)
    reads_negative = given["cfg-scale"] != 1
    if positive.is_zeroed or (negative.is_zeroed and reads_negative):
        found.unfollowed.append("the node ConditioningZeroOut")
    if negative.nodes and negative.text is None and reads_negative:
        found.unfollowed.append("its negative prompt, which cannot be found (give it as --negative-prompt)")
    given["prompt"] = positive.text
    given["negative-prompt"] = negative.text or ""
    return given, positive


def _model(workflow: Workflow, start: Node | None, found: Translation) -> dict[str, Any]:
    given: dict[str, Any] = {"lora": []}
    for node in list(workflow.chain(start, "model"))[::-1]:
        if node.kind in LOADERS:
            flag, key = LOADERS[node.kind]
            given[flag] = _file(node, key)
        elif node.kind.startswith("ModelSampling") and node.value("shift") is not None:
            given["flow-shift"] = node.value("shift")
        elif node.kind in ("LoraLoader", "LoraLoaderModelOnly"):
            weight, text_weight = node.value("strength_model"), node.value("strength_clip") if node.feeds_text else 0
            given["lora"].append(Lora(_file(node, "lora_name"), weight, None if text_weight == weight else text_weight))
    return given


def _text_encoders(workflow: Workflow, prompt: Prompt, found: Translation) -> None:
    start = prompt.nodes[-1].source("clip") if prompt.nodes else None
    for encoder in list(workflow.chain(start, "clip"))[::-1]:
        if encoder.kind == "CLIPSetLastLayer" and isinstance(layer := encoder.value("stop_at_clip_layer"), int):
            found.given["clip-skip"] = -layer
        found.modules += [_file(encoder, key) for key in encoder.inputs if key.startswith("clip_name")]


def _why_not_found(prompt: Prompt) -> str:
    if not prompt.nodes:
        return "its sampler is connected to no prompt"
    last = prompt.nodes[-1]
    feeding = last.source(prompt.origin[1]) if prompt.origin else None
    return f"sdnet cannot find its prompt, which it traced as far as {(feeding or last).name}"


def _references(prompt: Prompt, found: Translation, flags: Collection[str]) -> None:
    references = prompt.references
    if "ref-image" not in flags:
        for reference in references:
            origin = _origin(reference)
            name = _file(origin, "image")[:80] if origin.kind == "LoadImage" else f"from {origin.name}"
            found.unfollowed.append(f"its reference picture {name} (give it as --ref-image)")
    for node in prompt.nodes if references else ():
        # sdnet scales each reference to a megapixel.
        if node.kind == QWEN_ENCODER and node.value("resolution") != 1024:
            found.unfollowed.append("its own size for reference pictures")
        if node.kind == "ReferenceMultiLatent" and node.value("resolution.megapixels") != 1:
            found.unfollowed.append("its own size for reference pictures")


def _origin(picture: Node) -> Node:
    """Past the scaling and encoding, which sdnet does itself."""
    for _ in range(2):
        if picture.kind in ("VAEEncode", "ImageScaleToTotalPixels"):
            picture = picture.source("pixels") or picture.source("image") or picture
    return picture


def _size(latent: Node, found: Translation, flags: Collection[str]) -> None:
    """A side that is left out follows the reference picture, as it does in the workflows that edit one."""
    if latent.kind in _SIZED_BY_REFERENCE:
        count = sum(key.startswith("images.") for key in latent.inputs)
        if latent.kind == QWEN_ENCODER and not count:
            found.given |= dict.fromkeys(("width", "height"), latent.value("resolution") or None)
        elif latent.kind == QWEN_ENCODER and count > 1 and "width" not in flags:
            found.unfollowed.append("the first reference picture's size (give --width and --height)")
        return
    multiple = 32 if latent.workflow.of_kind(QWEN_ENCODER) else 16 if latent.kind in _LATENTS_BY_16 else 1
    for side in ("width", "height"):
        length = found.given[side] = latent.value(side)
        if side in flags:
            continue
        if length is None and not {"ref-image", "init-img"} & set(flags):
            found.unfollowed.append(f"its {side} (give --{side})")
        elif isinstance(length, int) and length % multiple:
            found.given[side] = length - length % multiple
            if latent.kind != "EmptyFlux2LatentImage":  # which rounds down in the same way
                found.unfollowed.append(f"its exact {side} of {length}, which is no multiple of {multiple}")


def _start(stages: list[Node], found: Translation, denoise: Any, flags: Collection[str]) -> None:
    given = found.given
    for node in stages:
        if node.kind.startswith("Empty") or node.kind in _SIZED_BY_REFERENCE:
            _size(node, found, flags)
            found.unfollowed += [f"denoise ({denoise}) on an empty latent"] * (denoise != 1)
        elif node.kind == "LoadImage":
            if "init-img" not in flags:
                found.unfollowed.append(f"its starting picture {_file(node, 'image')[:80]} (give it as --init-img)")
            elif isinstance(denoise, int | float) and isinstance(given["steps"], int) and 0 < denoise < 1:
                # ComfyUI runs all its steps, at the end of a finer schedule.
                kept, given["steps"] = given["steps"], int(given["steps"] / denoise)
                given["strength"] = (kept - 0.5) / max(given["steps"], 1)
            else:
                given["strength"] = denoise
        elif not node.kind.startswith("VAEEncode"):
            found.unfollowed.append(node.name)


def _hires(
    between: list[Node], first: dict[str, Any], second: dict[str, Any], workflow: Workflow, found: Translation
) -> None:
    given = found.given
    given |= {"hires": True, "hires-scale": 1, "hires-denoising-strength": second["denoise"]}
    given |= {f"hires-{flag}": second.get(flag) for flag in _OF_HIRES if second.get(flag) != first.get(flag)}
    if second["prompt"] is None and first["prompt"] is not None:
        found.unfollowed.append("the second sampler's own prompt (give it as --hires-prompt)")
    found.unfollowed += _differences(first, second)
    network = None
    for node in between:
        if node.kind == "ImageUpscaleWithModel":
            network = given["hires-upscaler"] = _upscaler(workflow, node)
        elif method := node.value("upscale_method"):
            known = _LATENT_UPSCALERS if node.kind.startswith("Latent") else _PIXEL_UPSCALERS
            given["hires-upscaler"] = network or known.get(str(method), next(iter(known.values())))
            found.unfollowed += [f"{node.name} with {method}"] * (str(method) not in known)
            given |= {"hires-width": node.value("width"), "hires-height": node.value("height")}
            given["hires-scale"] = None if network else node.value("scale_by")
        elif not node.kind.startswith(("VAEDecode", "VAEEncode")):
            found.unfollowed.append(node.name)
    if network and not given.get("hires-width"):
        given["hires-scale"] = None
        found.unfollowed.append("the size of its second pass (give --hires-scale)")


def _differences(first: dict[str, Any], second: dict[str, Any]) -> Iterator[str]:
    for flag in ("seed", "model", "diffusion-model", "lora", "flow-shift", "discard-penultimate-sigma"):
        if first.get(flag) != second.get(flag):
            yield f"the second sampler's own {flag}"
