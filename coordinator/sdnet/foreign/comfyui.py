"""Translates a ComfyUI workflow into options, and notes each node on the way that sdnet does not follow."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import PureWindowsPath
from typing import Any

from sdnet.foreign.comfyui_editor import api_nodes, file_addresses, is_editor_format
from sdnet.foreign.comfyui_nodes import (
    LOADERS,
    NODES,
    QWEN_ENCODER,
    SAMPLERS,
    SAVERS,
    VALUE_NODES,
    Workflow,
    WorkflowError,
    WorkflowNode,
)
from sdnet.foreign.comfyui_prompts import TracedPrompt, trace_prompts
from sdnet.foreign.fields import Translation
from sdnet.options import MAX_SEED, Lora
from sdnet.sampling import Diffusion, SamplingError, find_sampler
from sdnet.text import dialects
from sdnet_proto.errors import Flag

_LATENT_UPSCALERS = {"nearest-exact": "Latent (nearest-exact)", "bilinear": "Latent", "bicubic": "Latent (bicubic)"}
_PIXEL_UPSCALERS = {"lanczos": "Lanczos", "nearest-exact": "Nearest"}
_SKIP_PENULTIMATE = ("dpm2", "dpm2_a", "uni_pc", "uni_pc_bh2")
# A hires pass has its own options for the first settings, and shares the others with the first pass.
_OWN_IN_HIRES = ("steps", "cfg-scale", "sampling-method", "scheduler", "sigmas", "prompt", "negative-prompt")
_SHARED_WITH_HIRES = ("seed", "model", "diffusion-model", "lora", "flow-shift", "discard-penultimate-sigma")
_MAX_OUTPUTS = 32
_VIDEO_SAVERS = ("SaveVideo", "SaveWEBM", "SaveAnimatedWEBP", "SaveAnimatedPNG", "VHS_VideoCombine")
_PICTURE_INPUTS = ("images", "image", "pixels", "samples", "latent_image", "latent")
_SIZED_BY_REFERENCE = (QWEN_ENCODER, "ReferenceMultiLatent")  # their third output is an empty latent
# Without a node that sets the shift, ComfyUI has one for each model, where sdnet's depends on the picture's size.
# The model is known by its text encoder's node, or by the type that its loader is given.
_FIXED_SHIFTS = {"flux2": math.exp(2.02), "krea2": math.exp(1.15), QWEN_ENCODER: math.exp(0.69)}
_SD_BETAS = (0.00085, 0.012)


def translate(saved: Mapping[str, Any], flags: Collection[str] = (), editors: Mapping[str, Any] = {}) -> Translation:
    """`saved` is in ComfyUI's API format or its editor's. `flags` are those that the user gives beside it.

    A picture holds both formats. Its API format says what ran, and only `editors` says where the files are published.
    """
    found = Translation({"prompt-syntax": dialects.COMFYUI, "pad-prompts": False, "sgm-noise-multiplier": True})
    found.addresses = file_addresses(editors or saved)
    workflow = Workflow(api_nodes(saved) if is_editor_format(saved) else saved, found)
    stages = _stages(workflow, found)
    samplers = [index for index, node in enumerate(stages) if node.kind in SAMPLERS][:2]
    if not samplers:
        raise WorkflowError(f"no KSampler draws its picture. It has these nodes: {', '.join(workflow.kinds()[:12])}")

    first, prompt = _read_sampler(workflow, stages[samplers[0]], found)
    if first["prompt"] is None and "prompt" not in flags:
        raise WorkflowError(_why_not_found(prompt), field="prompt", usage="give it with --prompt TEXT")
    found.given |= first
    denoise = found.given.pop("denoise")
    _check_references(prompt, found, flags)
    _read_start(stages[: samplers[0]], found, denoise, flags, bool(prompt.references))
    if len(samplers) > 1:
        second, _ = _read_sampler(workflow, stages[samplers[1]], found)
        _read_hires_settings(first, second, found)
        _read_hires_resize(stages[samplers[0] + 1 : samplers[1]], workflow, found)
    for node in stages[samplers[-1] + 1 :]:
        if node.kind == "ImageUpscaleWithModel" and "upscale-model" not in found.given:
            found.given["upscale-model"] = _upscaler(workflow, node)
        elif not node.kind.startswith(("VAEDecode", *SAVERS)):
            found.unfollowed.append(node.name)
    for node in stages:
        source = next(workflow.chain(node.source("vae")), None)
        if source and source.kind == "VAELoader":
            found.given["vae"] = _file(source, "vae_name")
    return found


def _stages(workflow: Workflow, found: Translation) -> list[WorkflowNode]:
    """The nodes that the picture or its latent passes through, from the first to the one that saves it."""
    ends = workflow.of_kind(*SAVERS) or workflow.of_kind("VAEDecode") or workflow.of_kind(*SAMPLERS)
    paths = [list(workflow.upstream(end, *_PICTURE_INPUTS))[::-1] for end in ends[-_MAX_OUTPUTS:]]
    paths = [path for path in paths if any(node.kind in SAMPLERS for node in path)]
    if not paths:
        return []
    # A workflow may also save its first pass, so the last output that no other one builds on is drawn. But a path that
    # starts from a latent of an unknown kind is for a model that sdnet lacks.
    built_on = {node.id for path in paths for node in path[: _last_sampler(path)]}
    path = max(reversed(paths), key=lambda path: (path[0].kind in NODES, path[_last_sampler(path)].id not in built_on))
    if len(paths) > 1:
        found.unfollowed.append(f"the workflow's other outputs (the one of node {path[-1].id} is drawn)")
    found.unfollowed += [node.name for node in workflow.of_kind(*_VIDEO_SAVERS)]
    stages = path[:1]
    for node in path[1:]:
        if _takes_over(node, stages[-1]):
            stages[-1] = replace(stages[-1], inputs={**stages[-1].inputs, "end_at_step": node.value("end_at_step")})
            found.unfollowed.append(_second_sampler(workflow, node))
        else:
            stages.append(node)
    for node in stages:
        workflow.check(node)
    return stages


def _last_sampler(path: list[WorkflowNode]) -> int:
    return max(index for index, node in enumerate(path) if node.kind in SAMPLERS)


def _takes_over(node: WorkflowNode, before: WorkflowNode) -> bool:
    """Whether a sampler finishes the schedule of the one before, as SDXL's refiner does. sdnet lets that one finish."""
    if not node.kind == before.kind == "KSamplerAdvanced" or node.value("add_noise") != "disable":
        return False
    return bool(node.value("start_at_step") == before.value("end_at_step"))


def _second_sampler(workflow: Workflow, node: WorkflowNode) -> str:
    loaders = (each for each in workflow.upstream(node.source("model"), "model") if each.kind in LOADERS)
    model = next((f" with {_file(each, LOADERS[each.kind][1])[:80]}" for each in loaders), "")
    return f"the sampler that takes over at step {str(node.value('start_at_step'))[:9]}{model}"


def _file(node: WorkflowNode, key: str) -> str:
    return PureWindowsPath(str(node.value(key))).as_posix()


def _upscaler(workflow: Workflow, node: WorkflowNode) -> str:
    loader = next(workflow.chain(node.source("upscale_model")), None)
    return _file(loader, "model_name") if loader else "Lanczos"


def _read_sampler(workflow: Workflow, node: WorkflowNode, found: Translation) -> tuple[dict[str, Any], TracedPrompt]:
    """Return a sampler's settings by flag, with its "denoise" among them, and its positive prompt."""
    own = [node]
    for key in ("noise", "guider", "sampler", "sigmas"):  # a custom sampler keeps its settings in these nodes
        own += workflow.chain(node.source(key))

    def value(*keys: str) -> Any:
        return next((each for part in own for key in keys if (each := part.value(key)) is not None), None)

    def source(*keys: str) -> WorkflowNode | None:
        return next(filter(None, (part.source(key) for part in own for key in keys)), None)

    seed = value("seed", "noise_seed")
    name = str(value("sampler_name"))
    cfg = value("cfg")
    given = {
        "seed": seed % (MAX_SEED + 1) if isinstance(seed, int) else seed,  # torch reads only its low bits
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
        # ComfyUI draws a sampler's noise on the GPU, except for a Brownian sampler without _gpu in its name.
        given["sampler-rng"] = "cpu" if sampler.brownian and not name.endswith("_gpu") else "cuda"
    if isinstance(end := value("end_at_step"), int) and isinstance(given["steps"], int) and end < given["steps"]:
        found.unfollowed.append(f"end_at_step ({end})")
    if isinstance(sigmas := value("sigmas"), str):
        given["sigmas"] = ",".join(re.findall(r"[0-9]*\.?[0-9]+", sigmas))
    if own[-1].kind == "SDTurboScheduler":
        given |= {"sigmas": _turbo_sigmas(own[-1]), "steps": None, "denoise": 1}
    given |= _read_model(workflow, source("model"), found)
    positive, negative = trace_prompts(workflow, source("positive", "conditioning"), source("negative"))
    for prompt in (positive, negative):
        _read_text_encoders(workflow, prompt, found)
    if value("scheduler") and (shift := _fixed_shift(workflow, positive)):
        given.setdefault("flow-shift", shift)
    reads_negative = given["cfg-scale"] != 1
    if positive.is_zeroed or (negative.is_zeroed and reads_negative):
        found.unfollowed.append("the node ConditioningZeroOut")
    if negative.nodes and negative.text is None and reads_negative:
        found.ask_for("its negative prompt, which cannot be found", "negative_prompt")
    given["prompt"] = positive.text
    given["negative-prompt"] = negative.text or ""
    return given, positive


def _turbo_sigmas(scheduler: WorkflowNode) -> str:
    """SD-Turbo's scheduler takes consecutive levels of ten, and then goes to zero."""
    steps, denoise = scheduler.value("steps"), scheduler.value("denoise")
    if not isinstance(steps, int) or not isinstance(denoise, int | float) or not 0.1 <= denoise <= 1:
        raise WorkflowError(f"sdnet cannot find the steps of {scheduler.name}")
    timesteps = range(100 * int(10 * denoise) - 1, 0, -100)[:steps]
    return ",".join(f"{sigma:.6g}" for sigma in (*Diffusion(_SD_BETAS).sigmas(timesteps), 0))


def _fixed_shift(workflow: Workflow, prompt: TracedPrompt) -> float | None:
    encoders = workflow.upstream(prompt.nodes[-1] if prompt.nodes else None, "clip")
    signs = (sign for node in encoders for sign in (node.kind, node.value("type")))
    return next((_FIXED_SHIFTS[sign] for sign in signs if sign in _FIXED_SHIFTS), None)


def _flux_shift(node: WorkflowNode) -> float | None:
    """The shift's logarithm rises from `base_shift` at 256 tokens to `max_shift` at 4,096."""
    low, high, width, height = map(node.value, ("base_shift", "max_shift", "width", "height"))
    with suppress(TypeError, ValueError, ArithmeticError):
        return math.exp(low if low == high else low + (high - low) * (float(width) * height / 256 - 256) / 3840)
    return None


def _read_model(workflow: Workflow, start: WorkflowNode | None, found: Translation) -> dict[str, Any]:
    given: dict[str, Any] = {"lora": []}
    for node in list(workflow.chain(start, "model"))[::-1]:
        if node.kind in LOADERS:
            flag, key = LOADERS[node.kind]
            given[flag] = _file(node, key)
        elif node.kind.startswith("ModelSampling") and node.value("shift") is not None:
            given["flow-shift"] = node.value("shift")
        elif node.kind == "ModelSamplingFlux":
            given["flow-shift"] = _flux_shift(node)
            if given["flow-shift"] is None:
                found.unfollowed.append(node.name)
        elif node.kind == "FluxKVCache":
            given["preset"] = "kv"
        elif node.kind in ("LoraLoader", "LoraLoaderModelOnly"):
            weight = node.value("strength_model")
            text_weight = node.value("strength_clip") if node.feeds_text else 0
            given["lora"].append(Lora(_file(node, "lora_name"), weight, None if text_weight == weight else text_weight))
    return given


def _read_text_encoders(workflow: Workflow, prompt: TracedPrompt, found: Translation) -> None:
    start = prompt.nodes[-1].source("clip") if prompt.nodes else None
    for encoder in list(workflow.chain(start, "clip"))[::-1]:
        if encoder.kind == "CLIPSetLastLayer" and isinstance(layer := encoder.value("stop_at_clip_layer"), int):
            found.given["clip-skip"] = -layer
        found.modules += [_file(encoder, key) for key in encoder.inputs if key.startswith("clip_name")]


def _why_not_found(prompt: TracedPrompt) -> str:
    if not prompt.nodes:
        return "its sampler is connected to no prompt"
    last = prompt.nodes[-1]
    keys: tuple[str, ...] = prompt.origin[1:] if prompt.origin else ()
    seen = set()
    while feeding := next((last.source(key) for key in keys if last.value(key) is None), None):
        if feeding.id in seen:
            break
        seen.add(feeding.id)
        last = feeding
        keys = tuple(VALUE_NODES[last.kind].inputs.split()) if last.kind in VALUE_NODES else ()
    return f"sdnet cannot find its prompt, which it traced as far as {last.name}"


def _check_references(prompt: TracedPrompt, found: Translation, flags: Collection[str]) -> None:
    references = prompt.references
    if "ref-image" not in flags:
        for reference in references:
            origin = _origin(reference)
            name = _file(origin, "image")[:80] if origin.kind == "LoadImage" else f"from {origin.name}"
            found.ask_for(f"its reference picture {name}", "ref_image")
    scalers = (node for each in references for node in each.workflow.upstream(each, "pixels"))
    for node in (*prompt.nodes, *scalers) if references else ():
        # sdnet scales each reference to a megapixel.
        if node.kind == QWEN_ENCODER and node.value("resolution") != 1024:
            found.unfollowed.append("its own size for reference pictures")
        if node.kind == "ReferenceMultiLatent" and node.value("resolution.megapixels") != 1:
            found.unfollowed.append("its own size for reference pictures")
        if node.kind == "ImageScaleToTotalPixels" and node.value("megapixels") != 1:
            found.unfollowed.append("its own size for reference pictures")


def _origin(picture: WorkflowNode) -> WorkflowNode:
    """The node that supplies a reference picture, before the scaling and encoding that sdnet does itself."""
    for _ in range(2):
        if picture.kind in ("VAEEncode", "ImageScaleToTotalPixels"):
            picture = picture.source("pixels") or picture.source("image") or picture
    return picture


def _read_size(latent: WorkflowNode, found: Translation, flags: Collection[str], edits: bool) -> None:
    """A side that is left unset follows the reference picture, as it does in the workflows that edit one."""
    if latent.kind in _SIZED_BY_REFERENCE:
        count = sum(key.startswith("images.") for key in latent.inputs)
        if latent.kind == QWEN_ENCODER and not count:
            found.given |= dict.fromkeys(("width", "height"), latent.value("resolution") or None)
        elif latent.kind == QWEN_ENCODER and count > 1 and "width" not in flags:
            found.unfollowed.append(
                ("the first reference picture's size (give ", Flag("width"), " and ", Flag("height"), ")")
            )
        return
    multiple = 16 if latent.kind == "EmptyFlux2LatentImage" else 8
    for side in ("width", "height"):
        length = latent.value(side)
        found.given[side] = _rounded_down(length, multiple)
        if side in flags:
            continue
        if length is None and not edits and not {"ref-image", "init-img"} & set(flags):
            found.ask_for(f"its {side}", side, "give")


def _rounded_down(side: Any, multiple: int = 8) -> Any:
    """ComfyUI draws whole cells of a latent, whatever size a node states."""
    return side - side % multiple if isinstance(side, int) else side


def _read_start(
    stages: list[WorkflowNode], found: Translation, denoise: Any, flags: Collection[str], edits: bool
) -> None:
    """Read the nodes before the first sampler, which give an empty latent or a starting picture.

    `edits` says whether the prompt has reference pictures.
    """
    given = found.given
    for node in stages:
        if node.kind.startswith("Empty") or node.kind in _SIZED_BY_REFERENCE:
            _read_size(node, found, flags, edits)
            if denoise != 1:
                found.unfollowed.append(f"denoise ({denoise}) on an empty latent")
        elif node.kind == "LoadImage":
            if "init-img" not in flags:
                found.ask_for(f"its starting picture {_file(node, 'image')[:80]}", "init_img")
            elif isinstance(denoise, int | float) and isinstance(given["steps"], int) and 0 < denoise < 1:
                # ComfyUI runs all its steps, at the end of a finer schedule.
                steps_run = given["steps"]
                given["steps"] = int(steps_run / denoise)
                given["strength"] = (steps_run - 0.5) / max(given["steps"], 1)
            else:
                given["strength"] = denoise
        elif not node.kind.startswith("VAEEncode"):
            found.unfollowed.append(node.name)


def _read_hires_settings(first: dict[str, Any], second: dict[str, Any], found: Translation) -> None:
    """A second sampler becomes hires fix."""
    found.given |= {"hires": True, "hires-scale": 1, "hires-denoising-strength": second["denoise"]}
    for flag in _OWN_IN_HIRES:
        if second.get(flag) != first.get(flag):
            found.given[f"hires-{flag}"] = second.get(flag)
    if second["prompt"] is None and first["prompt"] is not None:
        found.ask_for("the second sampler's own prompt", "hires_prompt")
    for flag in _SHARED_WITH_HIRES:
        if second.get(flag) != first.get(flag):
            found.unfollowed.append(f"the second sampler's own {flag}")


def _read_hires_resize(between: list[WorkflowNode], workflow: Workflow, found: Translation) -> None:
    """Read the nodes between the two samplers."""
    given = found.given
    network = None
    for node in between:
        if node.kind == "ImageUpscaleWithModel":
            network = _upscaler(workflow, node)
            given["hires-upscaler"] = network
        elif method := node.value("upscale_method"):
            known = _LATENT_UPSCALERS if node.kind.startswith("Latent") else _PIXEL_UPSCALERS
            stand_in = next(iter(known.values()))
            given["hires-upscaler"] = network or known.get(str(method), stand_in)
            if str(method) not in known:
                found.unfollowed.append(f"{node.name} with {method}")
            given["hires-width"] = _rounded_down(node.value("width"))
            given["hires-height"] = _rounded_down(node.value("height"))
            given["hires-scale"] = None if network else node.value("scale_by")
        elif not node.kind.startswith(("VAEDecode", "VAEEncode")):
            found.unfollowed.append(node.name)
    if network and not given.get("hires-width"):
        given["hires-scale"] = None
        found.ask_for("the size of its second pass", "hires_scale", "give")
