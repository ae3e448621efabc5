"""Noise schedules, which choose the noise levels (sigmas) at which a sampler takes its steps."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sdnet.sampling.processes import TIMESTEPS, NoiseProcess
from sdnet_proto.errors import SdnetError

LAST = TIMESTEPS - 1


class SamplingError(SdnetError):
    """An unknown sampler, schedule or preset, or a setting that a sampler or a model cannot take."""


def discrete(steps: int, process: NoiseProcess) -> np.ndarray:
    return process.sigmas(np.linspace(LAST, 0, steps))


def karras(steps: int, process: NoiseProcess) -> np.ndarray:
    """Karras et al. 2022, equation 5, with rho = 7."""
    return np.linspace(process.highest ** (1 / 7), process.lowest ** (1 / 7), steps) ** 7


def exponential(steps: int, process: NoiseProcess) -> np.ndarray:
    return np.geomspace(process.highest, process.lowest, steps)


def sgm_uniform(steps: int, process: NoiseProcess) -> np.ndarray:
    return process.sigmas(np.linspace(LAST, 0, steps, endpoint=False))


def simple(steps: int, process: NoiseProcess) -> np.ndarray:
    return process.sigmas(LAST - np.arange(steps) * TIMESTEPS // steps)


def trailing(steps: int, process: NoiseProcess) -> np.ndarray:
    """Lin et al. 2023, table 2."""
    return process.sigmas(np.round(np.linspace(TIMESTEPS, 0, steps, endpoint=False)) - 1)


def leading(steps: int, process: NoiseProcess) -> np.ndarray:
    """DDIM's spacing as Stable Diffusion first shipped it. It starts below the highest level."""
    return process.sigmas(np.arange(steps)[::-1] * (TIMESTEPS // steps) + 1)


def lcm(steps: int, process: NoiseProcess) -> np.ndarray:
    """The steps lie evenly among the 50 timesteps that consistency models are distilled on."""
    return process.sigmas(LAST - 20 * np.floor(np.linspace(0, 50, steps, endpoint=False)))


def smoothstep(steps: int, process: NoiseProcess) -> np.ndarray:
    shares = np.linspace(1, 0, steps, endpoint=False)
    return process.sigmas(np.floor(shares**2 * (3 - 2 * shares) * LAST + 0.5))


def align_your_steps(steps: int, process: NoiseProcess) -> np.ndarray:
    """Sabour et al. 2024: ten steps, stretched log-linearly. The last level gives way to zero."""
    if not (tuned := process.tuned):
        raise SamplingError(
            "Align Your Steps has no levels for this model",
            field="scheduler",
            remedy="choose another schedule",
            usage="choose another --scheduler",
        )
    return np.exp(np.interp(np.linspace(0, 10, steps, endpoint=False), np.arange(11), np.log(tuned)))


def kl_optimal(steps: int, process: NoiseProcess) -> np.ndarray:
    """Sabour et al. 2024, theorem 3.1."""
    return np.tan(np.linspace(np.arctan(process.highest), np.arctan(process.lowest), steps))


def beta(steps: int, process: NoiseProcess) -> np.ndarray:
    """Lee et al. 2024: timesteps at the quantiles of Beta(0.6, 0.6), so denser at both ends."""
    # With t = sin^2(angle) the density is sin(2 angle)^0.2, which has no poles and can be summed.
    angles = np.linspace(0, np.pi / 2, 4097)
    mass = np.cumsum([0, *np.sin(angles[1:] + angles[:-1]) ** 0.2])
    quantiles = np.interp(np.linspace(1, 0, steps, endpoint=False), mass / mass[-1], np.sin(angles) ** 2)
    return process.sigmas(quantiles * LAST)


@dataclass(frozen=True)
class Schedule:
    name: str  # stable-diffusion.cpp's
    label: str  # A1111's
    spacing: Callable[[int, NoiseProcess], np.ndarray]
    aliases: tuple[str, ...] = ()

    def sigmas(self, steps: int, process: NoiseProcess) -> list[float]:
        """Return `steps` falling levels, and then zero."""
        sigmas = self.spacing(steps, process)
        if (np.diff(sigmas) >= 0).any():  # more steps than the schedule has whole timesteps
            sigmas = sgm_uniform(steps, process)
        return [*sigmas.tolist(), 0.0]


SCHEDULES = {
    schedule.name: schedule
    for schedule in (
        Schedule("discrete", "Uniform", discrete, ("normal", "linspace")),
        Schedule("karras", "Karras", karras),
        Schedule("exponential", "Exponential", exponential, ("polyexponential",)),
        Schedule("sgm_uniform", "SGM Uniform", sgm_uniform),
        Schedule("simple", "Simple", simple),
        Schedule("trailing", "Trailing", trailing, ("turbo",)),
        Schedule("ddim", "DDIM", leading, ("ddim_uniform", "leading")),
        Schedule("lcm", "LCM", lcm),
        Schedule("ays", "Align Your Steps", align_your_steps),
        Schedule("kl_optimal", "KL Optimal", kl_optimal),
        Schedule("beta", "Beta", beta),
        Schedule("smoothstep", "Smoothstep", smoothstep),
        Schedule("flow", "Flow Match", lambda steps, process: process.evenly(steps), ("flux2",)),
    )
}
