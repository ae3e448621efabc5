"""Reads and checks everything that a picture needs. No worker is involved."""

from __future__ import annotations

import logging
import secrets
from dataclasses import dataclass, replace
from pathlib import Path

from sdnet import text, values
from sdnet.cluster import Pass, Place, Workload, parse_place
from sdnet.models import Family, Model, Progress
from sdnet.options import MAX_LORAS, Control, Lora, OptionError, Options
from sdnet.pipeline.inputs import Inputs, Size, read_inputs
from sdnet.pipeline.library import Library
from sdnet.pipeline.output import check_output
from sdnet.pipeline.prediction import native_size
from sdnet.sampling import NoiseLevels, Recipe, choose_recipe, guess_preset
from sdnet_proto.graph import Builder
from sdnet_proto.reports import LoadOptions

log = logging.getLogger(__name__)

DEFAULT_STRENGTH = 0.75
RANDOM_SEEDS = 2**32  # other tools take no larger seed


@dataclass(frozen=True)
class Stage:
    """One run of the sampler. Hires fix has two."""

    size: Size
    sigmas: list[float]
    strengths: list[tuple[float, ...]]  # at each step, of each ControlNet

    @property
    def steps(self) -> int:
        return len(self.strengths)


@dataclass(frozen=True, eq=False)
class Prepared:
    """A batch that is ready to draw, any number of times and on any placement."""

    options: Options  # with every default filled in, and a random seed drawn
    workload: Workload  # equal model options give the same Model and ControlNet objects while they stay cached
    place: Place
    load_options: LoadOptions
    prompt: text.Prompt
    negative: text.Prompt | None  # None without guidance
    recipe: Recipe
    levels: NoiseLevels
    inputs: Inputs
    stages: tuple[Stage, ...]
    asked: Options  # as they were given
    native_size: int  # the model's, as far as it was known

    @property
    def steps(self) -> int:
        """Of one picture."""
        return sum(stage.steps for stage in self.stages)


def prepare(options: Options, library: Library, progress: Progress) -> Prepared:
    place = parse_place(options.place)
    if options.output is not None:
        check_output(options.output, options.batch_count)
    if options.strength is not None and options.init_img is None:
        log.debug("--strength has no effect without --init-img")
    wanted, loras = _without_tags(options)

    base = library.model(options, progress)
    recipe = _recipe(options, base, loras)
    model = library.with_loras(base, loras, progress)
    asked, native = options, native_size(model)
    inputs = read_inputs(options, native)
    controlnets = tuple(library.controlnet(unit.model, base, progress) for unit in options.controls)
    for encoder in model.text_encoders:
        encoder.config.layers_to_run(options.clip_skip)

    inversions = None
    if options.embd_dir is not None:
        inversions = text.Inversions(options.embd_dir, lambda path: library.embedding(path, base))
    prompt = text.parse_prompt(wanted[0], inversions)
    negative = text.parse_prompt(wanted[1], inversions) if recipe.guided else None
    if wanted[1].strip() and not recipe.guided:
        log.warning("the negative prompt has no effect at guidance 1; raise --cfg-scale to use it")

    options = _filled(inputs.within(options), recipe, model)
    levels = NoiseLevels(model.betas, model.zero_snr, model.family is Family.SDXL)
    stages = _stages(options, inputs, recipe, levels)
    encodes, decodes = _autoencoder_calls(options, model, inputs.sizes)
    if encodes:  # a file may lack the encoder, which building its graph finds out
        builder = Builder("vae")
        model.encode(builder, builder.input("x", (1, model.downscale, model.downscale, 3)))
    workload = Workload(
        model,
        tuple(_pass(stage, recipe, len(controlnets)) for stage in stages),
        controlnets,
        chunks=text.chunk_count(prompt, negative),
        clip_skip=options.clip_skip,
        encodes=encodes,
        decodes=decodes,
        vae_tiling=options.vae_tiling,
        pictures=options.batch_count,
    )
    kernels = LoadOptions(options.type, values.per_module(options.conv_direct), values.per_module(options.flash_attn))
    return Prepared(options, workload, place, kernels, prompt, negative, recipe, levels, inputs, stages, asked, native)


def _without_tags(options: Options) -> tuple[tuple[str, str], list[Lora]]:
    """Both prompts without their <lora:...> tags, and all the LoRAs to apply."""
    prompt, tags = text.extract_loras(options.prompt)
    negative, ignored = text.extract_loras(options.negative_prompt)
    if ignored:
        log.warning("a LoRA in the negative prompt is ignored; put it in the prompt, with a negative weight")
    if len(options.lora) + len(tags) > MAX_LORAS:
        raise OptionError(f"a picture may use {MAX_LORAS} LoRAs, not {len(options.lora) + len(tags)}")
    named = [Lora(text.find_lora(tag.name, options.lora_model_dir), tag.weight) for tag in tags]
    return (prompt, negative), [*options.lora, *named]


def _recipe(options: Options, model: Model, loras: list[Lora]) -> Recipe:
    preset = options.preset
    if preset is None:
        # Hub repositories call the file pytorch_lora_weights, so the folder's name counts too.
        paths = [Path(lora.path).absolute() for lora in loras if lora.weight > 0]
        folders = [path.parent.name for path in paths if path.stem == "pytorch_lora_weights"]
        preset = guess_preset([*(path.stem for path in paths), *folders, model.label])
        if preset and None in (options.steps, options.cfg_scale, options.sampling_method):
            log.info("using the %s preset, going by a file's name; --preset none turns it off", preset)
    return choose_recipe(
        sampler=options.sampling_method,
        scheduler=options.scheduler,
        steps=options.steps,
        cfg_scale=options.cfg_scale,
        eta=options.eta,
        preset=preset,
        zero_snr=model.zero_snr,
    )


def _filled(options: Options, recipe: Recipe, model: Model) -> Options:
    strength = None if options.init_img is None else options.strength
    if options.init_img is not None and strength is None:
        strength = 1.0 if model.inpainting and options.mask is not None else DEFAULT_STRENGTH
    return replace(
        options,
        seed=secrets.randbelow(RANDOM_SEEDS - options.batch_count) if options.seed < 0 else options.seed,
        sampling_method=recipe.sampler.name,
        scheduler=recipe.schedule.name,
        steps=recipe.steps,
        cfg_scale=recipe.cfg_scale,
        eta=None if options.eta is None and recipe.eta == recipe.sampler.eta else recipe.eta,
        strength=strength,
    )


def _stages(options: Options, inputs: Inputs, recipe: Recipe, levels: NoiseLevels) -> tuple[Stage, ...]:
    schedules = [recipe.sigmas(levels, 1.0 if options.strength is None else options.strength)]
    if options.hires:
        steps = options.hires_steps or recipe.steps
        schedules.append(recipe.sigmas(levels, options.hires_denoising_strength, exact_steps=steps))
    stages = tuple(
        Stage(size, sigmas, _strengths(options.controls, len(sigmas) - 1))
        for size, sigmas in zip(inputs.sizes, schedules, strict=True)
    )
    for index, unit in enumerate(options.controls):
        if unit.strength and not any(step[index] for stage in stages for step in stage.strengths):
            log.warning("no whole step lies between the start and the end of ControlNet %d", index + 1)
    return stages


def _strengths(controls: tuple[Control, ...], steps: int) -> list[tuple[float, ...]]:
    """A ControlNet acts on the steps that lie wholly within its range."""
    return [
        tuple(unit.strength * (unit.start <= step / steps and (step + 1) / steps <= unit.end) for unit in controls)
        for step in range(steps)
    ]


def _pass(stage: Stage, recipe: Recipe, controlnets: int) -> Pass:
    calls = recipe.calls(stage.sigmas)
    acting = [sum(step[index] > 0 for step in stage.strengths) for index in range(controlnets)]
    return Pass(*stage.size, calls, recipe.guided, tuple(min(steps * recipe.sampler.order, calls) for steps in acting))


def starts_from_noise(options: Options, model: Model) -> bool:
    """An inpainting UNet sees the picture through its own input, so at full strength it needs none in the latent."""
    return options.init_img is None or (model.inpainting and options.strength == 1)


def enlarges_pixels(options: Options) -> bool:
    return options.hires and not options.hires_upscaler.startswith("Latent")


def _autoencoder_calls(
    options: Options, model: Model, sizes: tuple[Size, ...]
) -> tuple[tuple[Size, ...], tuple[Size, ...]]:
    encodes = [] if starts_from_noise(options, model) else [sizes[0]]
    if model.inpainting:
        encodes += sizes
    if enlarges_pixels(options):
        return (*encodes, sizes[1]), sizes
    return tuple(encodes), sizes[-1:]
