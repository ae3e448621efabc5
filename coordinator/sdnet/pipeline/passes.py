"""Lays out each run of the sampler: its recipe, its levels, and what the denoiser is given at every call."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from sdnet.context import warn
from sdnet.families import Model
from sdnet.families.interface import LoraUse
from sdnet.families.naming import Guess, ParsedName
from sdnet.files.sources import telling_names
from sdnet.lookup.pulls import published_name
from sdnet.options import Control, Options
from sdnet.pictures.frames import Frame
from sdnet.pictures.regions import Size
from sdnet.pipeline.inputs import Inputs
from sdnet.pipeline.prompting import Prompting, Reading, Term
from sdnet.runs import Phase, PhaseKind
from sdnet.sampling import NO_PRESET, NoiseProcess, Recipe, choose_recipe
from sdnet_proto.errors import SdnetError

log = logging.getLogger(__name__)

_guesses_said: WeakKeyDictionary[Model, set[Guess]] = WeakKeyDictionary()


class DenoiserRun(NamedTuple):
    reading: Reading
    weight: float
    phase: Phase


class Prediction(NamedTuple):
    """One call of the sampler's denoiser. It makes a run for each prompt that AND joins."""

    step: int
    strengths: Mapping[int, float]  # of the ControlNets that act in it
    runs: tuple[DenoiserRun, ...]
    batched: Phase | None = None  # makes all of several runs as one batch, if the model can
    is_stale: bool = False  # in patches, it uses the keys and values of the call before it


_Phases = tuple[tuple[DenoiserRun, ...], Phase | None]  # a Prediction's `runs` and `batched`


@dataclass(frozen=True)
class Pass:
    """One run of the sampler. Hires fix has two."""

    frame: Frame
    recipe: Recipe
    sigmas: list[float]
    highest: float  # where its schedule began, before it was cut
    predictions: list[Prediction]
    tiles: int = 1  # that it runs for, each of `size`

    @property
    def size(self) -> Size:
        """What the model draws."""
        return self.frame.drawn

    @property
    def steps(self) -> int:
        return len(self.sigmas) - 1


def first_recipe(options: Options, model: Model, loras: Sequence[LoraUse]) -> Recipe:
    guess = _guess(options, model, loras) if options.preset is None else None
    if guess is None:
        return _recipe(options, model, options.preset)
    steps = options.steps or (None if options.sigmas else guess.steps)
    recipe = _recipe(replace(options, steps=steps), model, guess.preset)
    is_spelt_out = None not in (options.steps, options.cfg_scale, options.sampling_method, options.scheduler)
    if not is_spelt_out or model.for_preset(recipe.preset) is not model:
        _say_once(model, guess, recipe.steps, recipe.cfg_scale)
    return recipe


def _guess(options: Options, model: Model, loras: Sequence[LoraUse]) -> Guess | None:
    own = telling_names(published_name(options.main_file))
    of_loras = [name for lora in loras if lora.strength > 0 for name in telling_names(published_name(lora.name))]
    return model.guess_preset([ParsedName(name) for name in own], [ParsedName(name) for name in of_loras])


def _say_once(model: Model, guess: Guess, steps: int, cfg_scale: float) -> None:
    """Every picture of a grid or a farm makes the same guess."""
    said = _guesses_said.setdefault(model, set())
    if guess not in said:
        said.add(guess)
        assumed = "" if guess.preset == NO_PRESET else f"assumes --preset {guess.preset} and "
        log.info(
            "%s, so sdnet %sdraws %d steps at guidance %g; --preset %s overrides this",
            *(guess.reason, assumed, steps, cfg_scale, guess.otherwise),
        )


def _recipe(options: Options, model: Model, preset: str | None) -> Recipe:
    recipe = choose_recipe(
        model.defaults.sampling,
        sampler=options.sampling_method,
        scheduler=options.scheduler,
        steps=len(options.sigmas) - 1 if options.sigmas else options.steps,
        cfg_scale=options.cfg_scale,
        eta=options.eta,
        preset=preset,
        zero_snr=model.noise.zero_snr,
        presets=model.defaults.presets,
    )
    if options.sigmas and options.steps not in (None, recipe.steps):
        warn(f"the sigmas that are given make {recipe.steps} steps, not {options.steps}", field="sigmas")
    skips = recipe.skips_penultimate if options.discard_penultimate_sigma is None else options.discard_penultimate_sigma
    return replace(
        recipe,
        levels=options.sigmas,
        skips_penultimate=skips,
        unit_start=options.sgm_noise_multiplier,
        embeds_guidance=model.defaults.embeds_guidance,
    )


def _hires_recipe(options: Options, model: Model) -> Recipe:
    """`options` have the first pass's settings filled in."""
    names = ("cfg_scale", "sampling_method", "scheduler")
    own = {name: value for name in names if (value := getattr(options, f"hires_{name}")) is not None}
    steps = options.hires_steps or (None if options.hires_sigmas else options.steps)
    with about_second_pass(*own):
        return _recipe(replace(options, **own, steps=steps, sigmas=options.hires_sigmas), model, None)


@contextmanager
def about_second_pass(*fields: str) -> Iterator[None]:
    """An error about one of these options belongs to its twin in hires fix, which was read in its place."""
    try:
        yield
    except SdnetError as error:
        if error.problem.field in fields:
            error.problem = replace(error.problem, field=f"hires_{error.problem.field}")
        raise


def noise_of(model: Model, options: Options, size: Size) -> NoiseProcess:
    assert options.steps is not None
    return model.noise_for(*model.latent.cells(size), options.steps, options.flow_shift)


def lay_out(
    options: Options,
    model: Model,
    recipe: Recipe,
    prompting: Prompting,
    parse: Callable[[Reading], Any],
    controlnets: Sequence[Hashable],
    inputs: Inputs,
) -> tuple[Pass, ...]:
    model = model.for_preset(recipe.preset)

    @cache
    def phases(terms: tuple[Term, ...], size: Size, acting: tuple[int, ...]) -> _Phases:
        def phase(text: Any, guided: bool) -> Phase:
            runs = model.step(text, *model.latent.cells(size), {index: controlnets[index] for index in acting})
            return Phase(PhaseKind.SAMPLING, tuple(runs), guided=guided)

        runs = tuple(
            DenoiserRun(*term, phase(parse(term.reading), term.reading.negative is not None)) for term in terms
        )
        batch = model.batched([parse(term.reading) for term in terms]) if len(terms) > 1 else None
        return runs, None if batch is None else phase(batch, guided=False)

    frames = (*inputs.frames[:-1], Frame.exact(inputs.tiles.tile)) if inputs.tiles else inputs.frames
    passes = []
    for is_hires, frame in enumerate(frames):
        size = frame.drawn
        own, process = _hires_recipe(options, model) if is_hires else recipe, noise_of(model, options, size)
        strength = options.hires_denoising_strength if is_hires else options.strength
        strength, exact_steps = 1.0 if strength is None else strength, own.steps if is_hires else None
        sigmas, highest = _levels(own, process, strength, exact_steps)
        strengths = _strengths(options.controls, len(sigmas) - 1, bool(inputs.tiles) and is_hires < len(frames) - 1)
        predictions = [
            Prediction(step, strengths[step], *phases(terms, size, tuple(strengths[step])))
            for step, calls in enumerate(prompting.calls(own, len(strengths), recipe if is_hires else None))
            for terms in calls
        ]
        passes.append(Pass(frame, own, sigmas, highest, predictions))
    if inputs.tiles:
        passes[-1] = replace(passes[-1], tiles=len(inputs.tiles))
    for index, unit in enumerate(options.controls):
        if unit.strength and not any(index in call.strengths for each in passes for call in each.predictions):
            warn(f"no whole step lies between the start and the end of ControlNet {index + 1}", field="control_start")
    return tuple(passes)


@lru_cache(16)
def _levels(
    recipe: Recipe, process: NoiseProcess, strength: float, exact_steps: int | None
) -> tuple[list[float], float]:
    """The sigmas, and where their schedule began. One picture after another asks for the same."""
    sigmas = recipe.sigmas(process, strength, exact_steps=exact_steps)
    return sigmas, recipe.whole_schedule(process, strength, exact_steps)[0][0]


def _strengths(controls: tuple[Control, ...], steps: int, before_tiles: bool) -> list[dict[int, float]]:
    """A ControlNet acts on the steps that lie wholly within its range."""
    return [
        {
            index: unit.strength
            for index, unit in enumerate(controls)
            if unit.strength and unit.start <= step / steps and (step + 1) / steps <= unit.end
            if not (before_tiles and unit.image is None)
        }
        for step in range(steps)
    ]
