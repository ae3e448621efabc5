"""Reads and checks everything that a picture needs. No worker is involved."""

from __future__ import annotations

import logging
import secrets
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from sdnet import text, values
from sdnet.families import Model, ModelError, Prompts, families
from sdnet.families.interface import AUTOENCODER, DENOISER, TEXT_ENCODER, controlnet_module
from sdnet.files.progress import Progress
from sdnet.options import MAX_LORAS, Control, Lora, OptionError, Options
from sdnet.pipeline.inputs import Inputs, Size, read_inputs
from sdnet.pipeline.library import Library
from sdnet.pipeline.output import check_output
from sdnet.planning import Place, parse_place
from sdnet.planning.groups import check_method
from sdnet.runs import Phase, Stage, Workload
from sdnet.sampling import NoiseProcess, Recipe, choose_recipe
from sdnet_proto.reports import LoadOptions

log = logging.getLogger(__name__)

DEFAULT_STRENGTH = 0.75
RANDOM_SEEDS = 2**32  # other tools take no larger seed


@dataclass(frozen=True)
class Pass:
    """One run of the sampler. Hires fix has two."""

    size: Size
    sigmas: list[float]
    strengths: list[dict[int, float]]  # at each step, of the ControlNets that act in it
    phases: list[Phase]  # at each step

    @property
    def steps(self) -> int:
        return len(self.strengths)


@dataclass(frozen=True, eq=False)
class Prepared:
    """A batch that is ready to draw, any number of times and on any placement."""

    options: Options  # with every default filled in, and a random seed drawn
    model: Model  # equal model options give the same object while it stays cached
    workload: Workload
    place: Place
    load_options: LoadOptions
    text: Any  # the prompts, as the model parsed them
    recipe: Recipe
    inputs: Inputs
    passes: tuple[Pass, ...]
    asked: Options  # as they were given
    native_size: int  # the model's, as far as it was known

    @property
    def steps(self) -> int:
        """Of one picture."""
        return sum(each.steps for each in self.passes)

    @property
    def pictures(self) -> int:
        return self.options.batch_count

    @property
    def total_steps(self) -> int:
        return self.steps * self.pictures


def read_place(place: str, split: str) -> Place:
    return parse_place(place, [module for family in families() for module in family.modules], split)


def modules_of(controlnets: int) -> tuple[str, ...]:
    """Those of a picture in any family."""
    return (TEXT_ENCODER, DENOISER, AUTOENCODER, *map(controlnet_module, range(controlnets)))


def prepare(options: Options, library: Library, progress: Progress) -> Prepared:
    place = read_place(options.place, options.split)
    if options.output is not None:
        check_output(options.output, options.batch_count)
    if options.strength is not None and options.init_img is None:
        log.debug("--strength has no effect without --init-img")
    wanted, loras = _without_tags(options)

    base = library.model(options, progress)
    recipe = _recipe(options, base, loras)
    model = library.with_loras(base, loras, progress)
    asked, native = options, model.defaults.size
    inputs = read_inputs(options, model, progress)
    controlnets = tuple(library.controlnet(unit.model, base, progress) for unit in options.controls)
    negative, embedding = wanted[1] if recipe.guided else None, partial(library.embedding, model=base)
    parsed = model.parse(
        Prompts(wanted[0], negative, options.clip_skip, options.embd_dir, embedding, inputs.references)
    )
    if wanted[1].strip() and not recipe.guided:
        log.warning("the negative prompt has no effect at guidance 1; raise --cfg-scale to use it")

    options = _filled(inputs.within(options), recipe, model)
    if options.flow_shift and not model.noise.fade:
        log.warning("--flow-shift has no effect on %s, which is not a flow model", model.label)
    schedules = _schedules(options, recipe, [noise_of(model, options, size) for size in inputs.sizes])
    passes = tuple(
        _pass(model, parsed, controlnets, size, sigmas, _strengths(options.controls, len(sigmas) - 1), recipe.guided)
        for size, sigmas in zip(inputs.sizes, schedules, strict=True)
    )
    for index, unit in enumerate(options.controls):
        if unit.strength and not any(index in step for each in passes for step in each.strengths):
            log.warning("no whole step lies between the start and the end of ControlNet %d", index + 1)
    workload = _workload(options, model, parsed, recipe, passes, inputs)
    check_method(workload, place.method(DENOISER, DENOISER))
    kernels = LoadOptions(
        options.compute_type, values.per_module(options.conv_direct), values.per_module(options.flash_attn)
    )
    return Prepared(options, model, workload, place, kernels, parsed, recipe, inputs, passes, asked, native)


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
        preset = model.preset_for([*(path.stem for path in paths), *folders, model.label])
        if preset and None in (options.steps, options.cfg_scale, options.sampling_method):
            log.info("using the %s preset, going by a file's name; --preset none turns it off", preset)
    return choose_recipe(
        model.defaults.sampling,
        sampler=options.sampling_method,
        scheduler=options.scheduler,
        steps=options.steps,
        cfg_scale=options.cfg_scale,
        eta=options.eta,
        preset=preset,
        zero_snr=model.noise.zero_snr,
        presets=model.defaults.presets,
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


def noise_of(model: Model, options: Options, size: Size) -> NoiseProcess:
    assert options.steps is not None
    return model.noise_for(*model.latent.cells(size), options.steps, options.flow_shift)


def _schedules(options: Options, recipe: Recipe, processes: Sequence[NoiseProcess]) -> Iterator[list[float]]:
    yield recipe.sigmas(processes[0], 1.0 if options.strength is None else options.strength)
    if options.hires:
        yield recipe.sigmas(
            processes[1], options.hires_denoising_strength, exact_steps=options.hires_steps or recipe.steps
        )


def _strengths(controls: tuple[Control, ...], steps: int) -> list[dict[int, float]]:
    """A ControlNet acts on the steps that lie wholly within its range."""
    return [
        {
            index: unit.strength
            for index, unit in enumerate(controls)
            if unit.strength and unit.start <= step / steps and (step + 1) / steps <= unit.end
        }
        for step in range(steps)
    ]


def _pass(
    model: Model,
    parsed: Any,
    controlnets: Sequence[Hashable],
    size: Size,
    sigmas: list[float],
    strengths: list[dict[int, float]],
    guided: bool,
) -> Pass:
    def phase(acting: tuple[int, ...]) -> Phase:
        runs = model.step(parsed, *model.latent.cells(size), {index: controlnets[index] for index in acting})
        return Phase(Stage.SAMPLING, tuple(runs), guided=guided)

    phases = {acting: phase(acting) for acting in set(map(tuple, strengths))}
    return Pass(size, sigmas, strengths, [phases[tuple(step)] for step in strengths])


def _workload(
    options: Options, model: Model, parsed: Any, recipe: Recipe, passes: Sequence[Pass], inputs: Inputs
) -> Workload:
    latent, tiled = model.latent, options.vae_tiling
    encodes, decodes = _autoencoder_calls(options, model, [each.size for each in passes])
    encodes = [*dict.fromkeys(picture.size for picture in inputs.references), *encodes]
    if encodes and latent.encoder is None:
        raise ModelError(f"{model.label} has no VAE encoder, so it cannot start from a picture; add --vae FILE")
    calls: Counter[Phase] = Counter()
    for each in passes:
        for step, phase in enumerate(each.phases, 1):
            calls[phase] += recipe.sampler.order if step < each.steps else 1
    phases = (
        *(Phase(Stage.TEXT, (run,)) for run in model.encoders(parsed)),
        *(Phase(Stage.ENCODE, (latent.encoding(*latent.cells(size), tiled),)) for size in encodes),
        *(phase._replace(calls=count) for phase, count in calls.items()),
        *(Phase(Stage.DECODE, (latent.decoding(*latent.cells(size), tiled),)) for size in decodes),
    )
    modules = dict.fromkeys([*modules_of(len(options.controls)), *(run.module for each in calls for run in each.runs)])
    stepping = tuple(module for module in modules if module not in (TEXT_ENCODER, AUTOENCODER))
    return Workload(model.label, tuple(modules), stepping, phases, options.batch_count)


def starts_from_noise(options: Options, model: Model) -> bool:
    """An inpainting model sees the picture through its own input, so at full strength it needs none in the latent."""
    return options.init_img is None or (model.inpainting and options.strength == 1)


def enlarges_pixels(options: Options) -> bool:
    return options.hires and not options.hires_upscaler.startswith("Latent")


def _autoencoder_calls(options: Options, model: Model, sizes: list[Size]) -> tuple[list[Size], list[Size]]:
    """The sizes that a picture encodes, and those that it decodes."""
    encodes = [] if starts_from_noise(options, model) else [sizes[0]]
    if model.inpainting:
        encodes += sizes
    if enlarges_pixels(options):
        return [*encodes, sizes[1]], sizes
    return encodes, sizes[-1:]
