"""Settles sampler, schedule, steps and guidance from the user's words, a preset and the defaults."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sdnet.sampling import samplers
from sdnet.sampling.processes import NoiseProcess
from sdnet.sampling.samplers import Context, Denoiser, Iterate, Sigmas
from sdnet.sampling.schedules import SCHEDULES, SamplingError, Schedule
from sdnet.values import shown


@dataclass(frozen=True)
class Sampler:
    name: str  # stable-diffusion.cpp's
    label: str  # A1111's
    function: Callable[[Denoiser, np.ndarray, Sigmas, Context], Iterator[Iterate]]
    schedule: str  # what "automatic" means for it
    eta: float | None = None  # the default; None if it never adds noise
    order: int = 1  # calls of the denoiser in a step
    unit_start: bool = False  # it is defined on latents of unit variance, so it starts from slightly more noise
    aliases: tuple[str, ...] = ()


SAMPLERS = {
    sampler.name: sampler
    for sampler in (
        Sampler("euler", "Euler", samplers.euler, "discrete"),
        Sampler("euler_a", "Euler a", samplers.euler, "discrete", eta=1.0, aliases=("euler_ancestral",)),
        Sampler("heun", "Heun", samplers.heun, "discrete", order=2),
        Sampler("lms", "LMS", samplers.lms, "discrete"),
        Sampler("dpm2", "DPM2", samplers.dpm2, "karras", order=2),
        Sampler("dpm2_a", "DPM2 a", samplers.dpm2, "karras", eta=1.0, order=2, aliases=("dpm_2_ancestral",)),
        Sampler("dpm++2m", "DPM++ 2M", samplers.dpmpp_2m, "karras"),
        Sampler("dpm++2m_sde", "DPM++ 2M SDE", samplers.dpmpp_2m, "exponential", eta=1.0),
        Sampler(
            "dpm++2s_a", "DPM++ 2S a", samplers.dpmpp_2s_a, "karras", eta=1.0, order=2, aliases=("dpmpp_2s_ancestral",)
        ),
        Sampler("dpm++sde", "DPM++ SDE", samplers.dpmpp_sde, "karras", eta=1.0, order=2),
        Sampler("ddim", "DDIM", samplers.euler, "ddim", eta=0.0, unit_start=True),
        Sampler("ddim_trailing", "DDIM Trailing", samplers.euler, "trailing", eta=0.0, unit_start=True),
        Sampler("lcm", "LCM", samplers.lcm, "lcm", unit_start=True),
        Sampler("tcd", "TCD", samplers.tcd, "lcm", eta=0.3, unit_start=True),
    )
}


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
}


@dataclass(frozen=True)
class Recipe:
    sampler: Sampler
    schedule: Schedule
    steps: int
    cfg_scale: float
    eta: float | None  # None if the sampler takes none

    @property
    def guided(self) -> bool:
        """At guidance 1 the negative prompt has no effect, so its half of the batch is not run."""
        return self.cfg_scale != 1

    def sigmas(self, process: NoiseProcess, strength: float = 1.0, *, exact_steps: int | None = None) -> list[float]:
        """The levels to walk, ending in zero. There is one step fewer than levels.

        A `strength` below 1 keeps the end of the schedule, cut where A1111 cuts it for img2img. With `exact_steps` the
        schedule is made finer, so that this many steps remain after the cut, as in hires fix.
        """
        if strength <= 0:
            return [0.0]
        share = min(strength, 0.999)
        if exact_steps:
            total, kept = int(exact_steps / share) if strength < 1 else exact_steps, exact_steps
        elif process.fade:  # where diffusers cuts it
            total, kept = self.steps, math.ceil(round(strength * self.steps, 6))
        else:
            total, kept = self.steps, int(share * self.steps) + 1
        if process.fade and strength < 1:  # a flow's first level keeps nothing of the picture
            total = max(total, kept + 1)
        return self.schedule.sigmas(total, process)[-kept - 1 :]

    def start(
        self, noise: np.ndarray, sigmas: Sigmas, process: NoiseProcess, latent: np.ndarray | None = None
    ) -> np.ndarray:
        """The first x: pure noise, or `latent` noised to the first level."""
        signal = process.signal(sigmas[0])
        if latent is not None:
            return latent * signal + noise * sigmas[0]
        return noise * (math.hypot(sigmas[0], signal) if self.sampler.unit_start else sigmas[0])

    def sample(
        self,
        denoise: Denoiser,
        x: np.ndarray,
        sigmas: Sigmas,
        process: NoiseProcess,
        noise: Callable[[tuple[int, ...]], np.ndarray],
    ) -> Iterator[Iterate]:
        """Yields after each step. Pass the `Noise` that drew the start, so that its stream goes on."""
        return self.sampler.function(denoise, x, sigmas, Context(process, noise, self.eta or 0.0))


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
    """What is given wins over the preset, and the preset over the model's `defaults`. `presets` are its own.

    Names may be A1111's, stable-diffusion.cpp's or ComfyUI's, and a sampler's may end in a schedule's.
    """
    base = _preset(preset, defaults, {**PRESETS, **presets})
    chosen, named_schedule = _sampler(sampler or base.sampler)
    automatic = scheduler is not None and _key(scheduler) in ("automatic", "auto", "default")
    if scheduler and not automatic:
        schedule = _schedule(scheduler)
    elif named_schedule:
        schedule = named_schedule
    elif base.scheduler:
        schedule = SCHEDULES[base.scheduler]
    elif zero_snr and chosen.schedule not in ("lcm", "discrete"):
        # Karras would spend most steps on levels that are all but pure noise, and DDIM would miss the first.
        schedule = SCHEDULES["trailing"]
    else:
        schedule = SCHEDULES["karras" if chosen.name == "euler" and not (automatic or zero_snr) else chosen.schedule]

    if chosen.eta is None:
        eta = None
    elif eta is None:
        eta = base.eta if base.eta is not None and chosen.name == base.sampler else chosen.eta
    elif chosen.name == "tcd" and eta > 1:
        raise SamplingError(f"TCD takes an --eta from 0 to 1, not {eta:g}")
    return Recipe(chosen, schedule, steps or base.steps, base.cfg_scale if cfg_scale is None else cfg_scale, eta)


def _key(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower().removeprefix("k_").replace("++", "pp"))


def _by_key(entries: Iterable[Sampler | Schedule]) -> dict[str, str]:
    return {_key(name): entry.name for entry in entries for name in (entry.name, entry.label, *entry.aliases)}


_SAMPLER_NAMES, _SCHEDULE_NAMES = _by_key(SAMPLERS.values()), _by_key(SCHEDULES.values())


def _sampler(name: str) -> tuple[Sampler, Schedule | None]:
    key = _key(name)
    if key in _SAMPLER_NAMES:
        return SAMPLERS[_SAMPLER_NAMES[key]], None
    for ending, schedule in (_SCHEDULE_NAMES | {"ka": "karras"}).items():
        if key.removesuffix(ending) in _SAMPLER_NAMES:
            return SAMPLERS[_SAMPLER_NAMES[key.removesuffix(ending)]], SCHEDULES[schedule]
    raise SamplingError(f"sdnet has no sampler {shown(name)}; --sampling-method takes {', '.join(SAMPLERS)}")


def _schedule(name: str) -> Schedule:
    if _key(name) not in _SCHEDULE_NAMES:
        raise SamplingError(f"sdnet has no schedule {shown(name)}; --scheduler takes {', '.join(SCHEDULES)}")
    return SCHEDULES[_SCHEDULE_NAMES[_key(name)]]


def _preset(name: str | None, defaults: Preset, presets: Mapping[str, Preset]) -> Preset:
    known = {_key(each): preset for each, preset in presets.items()}
    known |= {"none": defaults, "hypersd": PRESETS["hyper-sd-4"]}
    if name and _key(name) not in known:
        raise SamplingError(f"there is no preset {shown(name)}; --preset takes {', '.join(presets)} or none")
    return known[_key(name or "none")]
