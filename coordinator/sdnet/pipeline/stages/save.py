"""The last stage, which saves a picture with the "parameters" text that A1111 and picture sites read."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from sdnet.foreign import adetailer
from sdnet.foreign.modules import module_of_preprocess
from sdnet.foreign.parameters import HIRES_SETTINGS, PLAIN_SETTINGS, SETTINGS
from sdnet.options import Lora, Options
from sdnet.options.adetailer import AD_SUFFIXES
from sdnet.pictures.metadata import MAX_PARAMETERS, Parameters, read_metadata
from sdnet.pipeline.model_cache import ModelCache
from sdnet.pipeline.prepare import DiffusionSetup
from sdnet.pipeline.result import Picture
from sdnet.pipeline.task import Stage, Task, TaskRun
from sdnet.pipeline.upscaling import Upscaling
from sdnet.sampling.catalogue import PLAIN
from sdnet.text import dialects, wildcards

_PERSONAL = ("User", "Created Date", "Civitai metadata", "SDCPP")


class Save(Stage):
    """Gives the picture its parameters and its record, and hands it to the request's output."""

    order = 100

    @classmethod
    def add_to(cls, task: Task, models: ModelCache) -> Task:
        return task.with_stage(cls())

    def run(self, run: TaskRun) -> None:
        task = run.task
        assert run.image is not None
        if task.diffusion:
            text = _drawn_parameters(task, task.diffusion)
        else:
            assert task.upscaling is not None
            text = _upscaled_parameters(run.source_file, task.upscaling)
        picture = Picture(run.image, task.seed, str(text), run.record)
        picture.subseed = task.subseed
        picture.exact_at = tuple(sorted({*task.options.exact_at, *run.exact_at}))
        picture.prompt = wildcards.literal(task.options.prompt)
        picture.negative_prompt = wildcards.literal(task.options.negative_prompt)
        run.attempt.claim()
        with run.context.span("save", "saving"):
            run.save(picture)


def _drawn_parameters(task: Task, diffusion: DiffusionSetup) -> Parameters:
    options = task.options
    recipe = diffusion.recipe
    width, height = diffusion.inputs.final_size if task.only_repairs else (options.width, options.height)
    settings: dict[str, Any] = {
        "Steps": recipe.steps,
        "Sampler": recipe.sampler.label.removesuffix(PLAIN),
        "Schedule type": recipe.schedule.label,
        "CFG scale": recipe.cfg_scale,
        "Seed": task.seed,
        "Size": f"{width}x{height}",
        "Model": diffusion.model.label,
        "VAE": options.vae and Path(options.vae).name,
        "VAE Decoder": options.taesd and "TAESD",
        "Denoising strength": options.strength,
        "Clip skip": options.clip_skip,
        "RNG": "CPU" if options.rng == "cpu" else "NV",
        "Eta": options.eta,
        "Flow shift": options.flow_shift,
        "Mask blur": options.mask_blur if options.mask is not None else None,
    }
    if recipe.sampler.brownian:
        settings["SDE noise"] = "Brownian"
    settings |= _stated(options, PLAIN_SETTINGS)
    if options.subseed_strength:
        settings |= {"Variation seed": task.subseed, "Variation seed strength": options.subseed_strength}
    if options.only_masked:
        settings |= {"Inpaint area": "Only masked", "Masked area padding": options.only_masked_padding}
    for index, use in enumerate(options.ip_adapters):
        key = f"IP-Adapter {index + 1}" if index else "IP-Adapter"
        settings[key] = f"Model: {Path(use.model).stem}, Weight: {use.strength:g}"
    if (tiles := diffusion.inputs.tiles) and diffusion.between:
        settings |= {"Redraw tiles": "{}x{}".format(*tiles.tile), "SD upscale upscaler": diffusion.between.label}
    if options.hires:
        settings["Denoising strength"] = options.hires_denoising_strength
        if options.hires_width or options.hires_height:
            settings["Hires resize"] = "{}x{}".format(*diffusion.inputs.sizes[-1])
        else:
            settings["Hires upscale"] = options.hires_scale
        upscaler = diffusion.between.label if diffusion.between else options.hires_upscaler
        settings |= _stated(options, HIRES_SETTINGS) | {"Hires upscaler": upscaler}
    for index, unit in enumerate(options.controls):
        settings[f"ControlNet {index}"] = (
            f"Module: {module_of_preprocess(unit.detector)}, Model: {Path(unit.model).stem}, "
            f"Weight: {unit.strength:g}, Guidance Start: {unit.start:g}, Guidance End: {unit.end:g}"
        )
    settings |= _repair_settings(task)
    prompt, tags = wildcards.literal(options.prompt), "".join(map(_tag, options.lora))
    ends_in_comment = (
        tags and options.prompt_syntax in (dialects.SDNET, dialects.A1111) and "#" in prompt.rpartition("\n")[2]
    )
    prompt += "\n" * bool(ends_in_comment) + tags
    settings |= (_postprocessing(task.upscaling) if task.upscaling else {}) | {"Version": "sdnet"}
    return Parameters(prompt, wildcards.literal(options.negative_prompt), settings)


def _repair_settings(task: Task) -> dict[str, Any]:
    settings: dict[str, Any] = {adetailer.ONLY_REPAIRS: "True"} if task.only_repairs else {}
    for repair in task.repairs:
        names = ("ad_prompt", "ad_negative_prompt")
        prompt, negative = (wildcards.literal(getattr(task.options, name + repair.suffix)) for name in names)
        ordinal = adetailer.ORDINALS[AD_SUFFIXES.index(repair.suffix)]
        settings |= adetailer.parameters_of(Path(repair.path).name, prompt, negative, repair.args, ordinal)
    return settings


def _stated(options: Options, flags: Mapping[str, str]) -> dict[str, Any]:
    given = options.to_dict()
    given |= {flag: wildcards.literal(given[flag]) for flag in given if flag.endswith("prompt")}
    return {key: given[flag] for key, flag in flags.items() if flag in given}


def _tag(lora: Lora) -> str:
    weights = f"{lora.weight:g}" if lora.text_weight is None else f"{lora.text_weight:g}:{lora.weight:g}"
    return f" <lora:{Path(lora.path).stem}:{weights}{f':dyn={lora.rank}' if lora.rank else ''}>"


def _postprocessing(upscaling: Upscaling) -> dict[str, Any]:
    if upscaling.asked:
        amount: dict[str, Any] = {"Postprocess upscale to": "{}x{}".format(*upscaling.asked)}
    else:
        amount = {"Postprocess upscale by": round(upscaling.size[0] / upscaling.source[0], 3)}
    return amount | {"Postprocess upscaler": upscaling.label}


def _upscaled_parameters(source: bytes, upscaling: Upscaling) -> Parameters:
    """An enlarged picture still says how it was drawn. A photo's comment, and whatever names a folder, stay behind."""
    own = Parameters.parse((read_metadata(source).parameters or "")[:MAX_PARAMETERS])
    if not own.settings.keys() >= {"Steps", "Seed"}:
        own = Parameters()
    known = {key: value for key, value in own.settings.items() if key in SETTINGS and key not in _PERSONAL}
    known = {key: value for key, value in known.items() if not key.startswith("Postprocess")}
    settings = {key: value if "prompt" in key else re.split(r"[/\\]", value)[-1] for key, value in known.items()}
    return replace(
        own, settings={**settings, **_postprocessing(upscaling), "Version": settings.get("Version", "sdnet")}
    )
