"""Chooses the sampler, the schedule, the steps and the guidance from the options, a preset and the model's defaults."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sdnet.options.values import shown
from sdnet.sampling.catalogue import SAMPLERS, Sampler
from sdnet.sampling.noise import Noise
from sdnet.sampling.processes import NoiseProcess
from sdnet.sampling.samplers import Denoiser, Iterate, SamplerContext, Sigmas
from sdnet.sampling.schedules import SCHEDULES, SamplingError, Schedule
from sdnet_proto.errors import Flag

NO_PRESET = "none"


class Preset(NamedTuple):
    sampler: str
    scheduler: str | None
    steps: int
    cfg_scale: float
    eta: float | None = None


PRESETS = {
    "lcm": Preset("lcm", "lcm", 4, 1.0),
    "tcd": Preset("tcd", "lcm", 4, 1.0),
    "hyper-sd-1": Preset("tcd", "lcm", 1, 1.0, eta=1.0),
    "hyper-sd-2": Preset("ddim_trailing", "trailing", 2, 1.0),
    "hyper-sd-4": Preset("ddim_trailing", "trailing", 4, 1.0),
    "hyper-sd-8": Preset("ddim_trailing", "trailing", 8, 1.0),
    "hyper-sd-8-cfg": Preset("ddim_trailing", "trailing", 8, 5.0),
    "hyper-sd-12-cfg": Preset("ddim_trailing", "trailing", 12, 5.0),
    "turbo": Preset("euler_a", "trailing", 1, 1.0),
    "lightning": Preset("euler", "trailing", 4, 1.0),
    "dmd": Preset("lcm", "trailing", 4, 1.0),
    "few-step": Preset("dpm++sde_bt", None, 6, 2.0),  # Turbo, Lightning and Hyper fine-tunes
}


@dataclass(frozen=True)
class Recipe:
    sampler: Sampler
    schedule: Schedule
    steps: int
    cfg_scale: float
    eta: float | None  # None if the sampler takes none
    skips_penultimate: bool = False  # the schedule gets one more level, and loses the last before zero
    unit_start: bool = False  # start from a latent of unit variance, whatever the sampler
    levels: tuple[float, ...] = ()  # noise levels that replace the schedule
    preset: str = NO_PRESET  # given or assumed; as --preset, it gives the same picture whatever the files are called
    embeds_guidance: bool = False  # the denoiser is told `cfg_scale`, and the negative prompt is not run

    @property
    def guidance(self) -> float:
        """How far the prediction is taken from the negative prompt's."""
        return 1.0 if self.embeds_guidance else self.cfg_scale

    @property
    def guided(self) -> bool:
        """At guidance 1 the negative prompt has no effect, so its half of the batch is not run."""
        return self.guidance != 1 or self.sampler.reads_unguided

    def sigmas(self, process: NoiseProcess, strength: float = 1.0, *, exact_steps: int | None = None) -> list[float]:
        """Return the noise levels, ending in zero. There is one step fewer than levels.

        A `strength` below 1 keeps the end of the schedule, cut where A1111 cuts it for img2img. With `exact_steps` the
        schedule is made finer, so that this many steps remain after the cut, as in hires fix.
        """
        if strength <= 0:
            return [0.0]
        sigmas, kept = self.whole_schedule(process, strength, exact_steps)
        return sigmas[-kept - 1 :]

    def whole_schedule(
        self, process: NoiseProcess, strength: float, exact_steps: int | None
    ) -> tuple[list[float], int]:
        """Return the levels before `strength` cuts them, and the number of steps that remain after the cut."""
        share = min(strength, 0.999)
        if self.levels and process.fade and self.levels[0] > 1:
            cause = f"a flow model's sigmas lie from 0 to 1, but these start at {self.levels[0]:g}"
            raise SamplingError(cause, field="sigmas")
        if self.levels:
            return list(self.levels), self.steps if exact_steps else int(share * self.steps) + 1
        if exact_steps:
            total = int(exact_steps / share) if strength < 1 else exact_steps
            kept = exact_steps
        elif process.fade:  # where diffusers cuts it
            total = self.steps
            kept = math.ceil(round(strength * self.steps, 6))
        else:
            total = self.steps
            kept = int(share * self.steps) + 1
        if process.fade and strength < 1:  # a flow's first level keeps nothing of the picture
            total = max(total, kept + 1)
        if self.skips_penultimate:
            return [*self.schedule.sigmas(total + 1, process)[:-2], 0.0], kept
        return self.schedule.sigmas(total, process), kept

    def start(
        self, noise: np.ndarray, sigmas: Sigmas, process: NoiseProcess, latent: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the first x, which is pure noise, or `latent` noised to the first level."""
        signal = process.signal(sigmas[0])
        if latent is not None:
            return latent * signal + noise * sigmas[0]
        return noise * (math.hypot(sigmas[0], signal) if self.unit_start or self.sampler.unit_start else sigmas[0])

    def sample(
        self,
        denoise: Denoiser,
        x: np.ndarray,
        sigmas: Sigmas,
        process: NoiseProcess,
        noise: Noise,
        unguided: Callable[[], np.ndarray] | None = None,
        highest: float | None = None,
    ) -> Iterator[Iterate]:
        """Yields after each step. Pass the `Noise` that drew the start, so that its stream goes on.

        `unguided` is as in `SamplerContext`. `highest` is the level at which the schedule began before it was cut.
        """
        has_path = self.sampler.brownian and any(sigmas)
        path = noise.path(x.shape, min(filter(None, sigmas)), highest or sigmas[0]) if has_path else None
        return self.sampler.function(
            denoise, x, sigmas, SamplerContext(process, noise, self.eta or 0.0, path, unguided)
        )


def choose_recipe(
    defaults: Preset,
    *,
    sampler: str | None = None,
    scheduler: str | None = None,
    steps: int | None = None,
    cfg_scale: float | None = None,
    eta: float | None = None,
    preset: str | None = None,
    zero_snr: bool = False,
    presets: Mapping[str, Preset] = {},
) -> Recipe:
    """The options override the preset, which overrides the model's `defaults`. `presets` are the model's own.

    Names may be A1111's, stable-diffusion.cpp's or ComfyUI's, and a sampler's name may end in a schedule's.
    """
    known = {**PRESETS, **presets}
    preset = _find_preset(preset, known)
    base = known.get(preset, defaults)
    chosen, named_schedule = find_sampler(sampler or base.sampler)
    automatic = scheduler is not None and _key(scheduler) in ("automatic", "auto", "default")
    if scheduler and not automatic:
        schedule = find_schedule(scheduler)
    elif named_schedule:
        schedule = named_schedule
    elif base.scheduler:
        schedule = SCHEDULES[base.scheduler]
    elif zero_snr and chosen.schedule not in ("lcm", "discrete"):
        # Karras would spend most steps on levels that are all but pure noise, and DDIM would miss the first.
        schedule = SCHEDULES["trailing"]
    elif chosen.default_schedule and not (automatic or zero_snr):
        schedule = SCHEDULES[chosen.default_schedule]
    else:
        schedule = SCHEDULES[chosen.schedule]

    if chosen.eta is None:
        eta = None
    elif eta is None:
        eta = base.eta if base.eta is not None and chosen.name == base.sampler else chosen.eta
    elif eta > chosen.max_eta:
        raise SamplingError(f"{chosen.label} takes ", Flag("eta"), f" from 0 to {chosen.max_eta:g}, not {eta:g}")
    cfg_scale = base.cfg_scale if cfg_scale is None else cfg_scale
    return Recipe(chosen, schedule, steps or base.steps, cfg_scale, eta, chosen.skips_penultimate, preset=preset)


def _key(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower().removeprefix("k_").replace("++", "pp"))


def _by_key(entries: Iterable[Sampler | Schedule]) -> dict[str, str]:
    """Index the entries by every spelling. Of two that are spelt alike, the later wins."""
    return {_key(name): entry.name for entry in entries for name in (entry.name, entry.label, *entry.aliases)}


_SAMPLER_NAMES, _SCHEDULE_NAMES = _by_key(SAMPLERS.values()), _by_key(SCHEDULES.values())


def find_sampler(name: str) -> tuple[Sampler, Schedule | None]:
    """Return the sampler, and the schedule if the name ends in one.

    An exact name is tried first, because other tools tell some samplers apart by their spelling alone.
    """
    exact, _, ending = name.strip().lower().partition(" ")
    key = _key(name)
    if exact in SAMPLERS and not ending:
        return SAMPLERS[exact], None
    if exact in SAMPLERS and key not in _SAMPLER_NAMES and _key(ending) in _SCHEDULE_NAMES:
        return SAMPLERS[exact], find_schedule(ending)
    if key in _SAMPLER_NAMES:
        return SAMPLERS[_SAMPLER_NAMES[key]], None
    for ending, schedule in (_SCHEDULE_NAMES | {"ka": "karras"}).items():
        if key.removesuffix(ending) in _SAMPLER_NAMES:
            return SAMPLERS[_SAMPLER_NAMES[key.removesuffix(ending)]], SCHEDULES[schedule]
    raise _unknown(f"sdnet has no sampler {shown(name)}", "sampling_method", ", ".join(SAMPLERS))


def find_schedule(name: str) -> Schedule:
    if _key(name) not in _SCHEDULE_NAMES:
        raise _unknown(f"sdnet has no schedule {shown(name)}", "scheduler", ", ".join(SCHEDULES))
    return SCHEDULES[_SCHEDULE_NAMES[_key(name)]]


def _find_preset(name: str | None, presets: Collection[str]) -> str:
    known = {_key(each): each for each in (*presets, NO_PRESET)} | {"hypersd": "hyper-sd-4"}
    if name and _key(name) not in known:
        raise _unknown(f"there is no preset {shown(name)}", "preset", f"{', '.join(presets)} or none")
    return known[_key(name or NO_PRESET)]


def _unknown(cause: str, field: str, choices: str) -> SamplingError:
    return SamplingError(cause, field=field, remedy=f"choose from {choices}", usage=f"{Flag(field)} takes {choices}")
