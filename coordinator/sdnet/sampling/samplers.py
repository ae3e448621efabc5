"""Samplers, as generators over `denoise(x, sigma)`. Each yields once a step, and its last `x` is the result."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sdnet.sampling.processes import NoiseProcess

# Gives the clean latent that the model sees in x at noise level sigma.
Denoiser = Callable[[np.ndarray, float], np.ndarray]
Sigmas = Sequence[float]


class Iterate(NamedTuple):
    x: np.ndarray  # the latent after the step
    denoised: np.ndarray  # the model's guess at the result, for previews


class AncestralStep(NamedTuple):
    """A step that goes `down` to a level, multiplies by `factor`, and adds `up` times fresh noise."""

    down: float
    factor: float = 1.0
    up: float = 0.0


@dataclass(frozen=True)
class SamplerContext:
    """What a sampler needs besides the denoiser, the latent and the levels."""

    process: NoiseProcess
    noise: Callable[[tuple[int, ...]], np.ndarray]
    eta: float
    path: Callable[[float, float], np.ndarray] | None = None  # noise between two levels, in place of `noise`
    unguided: Callable[[], np.ndarray] | None = None  # what the latest call saw with the negative prompt alone

    def split(self, sigma: float, following: float) -> AncestralStep:
        """An ancestral step from `sigma` to `following`."""
        if not self.eta:
            return AncestralStep(following)
        ratio = following / sigma * self.signal_share(sigma, following)  # of the two levels' noise to signal
        up = following * min(1.0, self.eta * math.sqrt(1 - ratio**2))
        return AncestralStep(*self.process.rescale(following, math.sqrt(following**2 - up**2)), up)

    def signal_share(self, sigma: float, following: float) -> float:
        """How much of the signal at `following` there is at `sigma`."""
        return self.process.signal(sigma) / self.process.signal(following)

    def renoise(self, x: np.ndarray, factor: float, amount: float, noise: np.ndarray | None = None) -> np.ndarray:
        x = x if factor == 1 else x * factor
        return x + (self.noise(x.shape) if noise is None else noise) * amount if amount else x


def toward(x: np.ndarray, denoised: np.ndarray, share: float) -> np.ndarray:
    """Keep `share` of the noise in x. With share = following / sigma this is an Euler step."""
    return denoised + (x - denoised) * share if share else denoised


def phi_ratio(h: float) -> float:
    """phi_2(-h) / phi_1(-h), of the exponential integrators' functions. It tends to a half as h shrinks."""
    return -1 / math.expm1(-h) - 1 / h


def euler(denoise: Denoiser, x: np.ndarray, sigmas: Sigmas, context: SamplerContext) -> Iterator[Iterate]:
    """With eta above 0 this is Euler ancestral. DDIM (Song et al. 2021) is the same update in other variables."""
    for sigma, following in pairwise(sigmas):
        denoised = denoise(x, sigma)
        down, factor, up = context.split(sigma, following)
        x = context.renoise(toward(x, denoised, down / sigma), factor, up)
        yield Iterate(x, denoised)


def euler_cfg_pp(denoise: Denoiser, x: np.ndarray, sigmas: Sigmas, context: SamplerContext) -> Iterator[Iterate]:
    """CFG++ (Chung et al. 2024): the noise that is kept is the unguided prediction's. Ancestral with eta above 0."""
    signal = context.process.signal
    for sigma, following in pairwise(sigmas):
        denoised = denoise(x, sigma)
        noise = (x - (context.unguided() if context.unguided else denoised) * signal(sigma)) / sigma
        down, factor, up = context.split(sigma, following)
        x = context.renoise(denoised * signal(down) + noise * down, factor, up)
        yield Iterate(x, denoised)


def heun(denoise: Denoiser, x: np.ndarray, sigmas: Sigmas, context: SamplerContext) -> Iterator[Iterate]:
    """Karras et al. 2022, algorithm 1."""
    for sigma, following in pairwise(sigmas):
        denoised = denoise(x, sigma)
        trial = toward(x, denoised, following / sigma)
        if following:
            slope = (x - denoised) / sigma + (trial - denoise(trial, following)) / following
            trial = x + slope * ((following - sigma) / 2)
        x = trial
        yield Iterate(x, denoised)


def dpm2(denoise: Denoiser, x: np.ndarray, sigmas: Sigmas, context: SamplerContext) -> Iterator[Iterate]:
    """The midpoint method in log sigma, after DPM-Solver-2 (Lu et al. 2022). Ancestral with eta above 0."""
    for sigma, following in pairwise(sigmas):
        denoised = denoise(x, sigma)
        down, factor, up = context.split(sigma, following)
        if down:
            middle = math.sqrt(sigma * down)
            trial = toward(x, denoised, middle / sigma)
            x = x + (trial - denoise(trial, middle)) * ((down - sigma) / middle)
        x = context.renoise(x if down else denoised, factor, up)
        yield Iterate(x, denoised)


def dpmpp_2s_a(denoise: Denoiser, x: np.ndarray, sigmas: Sigmas, context: SamplerContext) -> Iterator[Iterate]:
    """DPM-Solver++(2S) (Lu et al. 2022, algorithm 1) with ancestral noise."""
    for sigma, following in pairwise(sigmas):
        denoised = estimate = denoise(x, sigma)
        down, factor, up = context.split(sigma, following)
        if down:
            middle = math.sqrt(sigma * down)
            estimate = denoise(toward(x, denoised, middle / sigma), middle)
        x = context.renoise(toward(x, estimate, down / sigma), factor, up)
        yield Iterate(x, denoised)


def res_2s(denoise: Denoiser, x: np.ndarray, sigmas: Sigmas, context: SamplerContext) -> Iterator[Iterate]:
    """The refined exponential solver (Zhang et al. 2023) with two stages. Ancestral with eta above 0."""
    for sigma, following in pairwise(sigmas):
        denoised = estimate = denoise(x, sigma)
        down, factor, up = context.split(sigma, following)
        if down:
            middle, h = math.sqrt(sigma * down), math.log(sigma / down)
            later = denoise(toward(x, denoised, middle / sigma), middle)
            estimate = denoised + (later - denoised) * (2 * phi_ratio(h))
        x = context.renoise(toward(x, estimate, down / sigma), factor, up)
        yield Iterate(x, denoised)


def dpmpp_sde(denoise: Denoiser, x: np.ndarray, sigmas: Sigmas, context: SamplerContext) -> Iterator[Iterate]:
    """The stochastic DPM-Solver++(2S)."""
    for sigma, following in pairwise(sigmas):
        denoised = denoise(x, sigma)
        if following:
            middle = math.sqrt(sigma * following)
            # The half step and the whole step follow one Brownian path, so the second noise contains the first.
            if context.path:
                early, whole = context.path(sigma, middle), context.path(sigma, following)
            else:
                early, share = context.noise(x.shape), (sigma - middle) / (sigma - following)
                whole = early * math.sqrt(share) + context.noise(x.shape) * math.sqrt(1 - share)
            down, factor, up = context.split(sigma, middle)
            estimate = denoise(context.renoise(toward(x, denoised, down / sigma), factor, up, early), middle)
            down, factor, up = context.split(sigma, following)
            x = context.renoise(toward(x, estimate, down / sigma), factor, up, whole)
        else:
            x = denoised
        yield Iterate(x, denoised)


def lcm(denoise: Denoiser, x: np.ndarray, sigmas: Sigmas, context: SamplerContext) -> Iterator[Iterate]:
    """Multistep consistency sampling (Luo et al. 2023): jump to the result, then noise it afresh."""
    for sigma, following in pairwise(sigmas):
        # The boundary condition, with timesteps scaled by 10 and a data deviation of 0.5.
        skip = 0.25 / ((10 * context.process.timestep(sigma)) ** 2 + 0.25)
        denoised = denoise(x, sigma) * math.sqrt(1 - skip) + context.process.model_input(x, sigma) * skip
        x = context.renoise(denoised, context.process.signal(following), following)
        yield Iterate(x, denoised)


def tcd(denoise: Denoiser, x: np.ndarray, sigmas: Sigmas, context: SamplerContext) -> Iterator[Iterate]:
    """Strategic stochastic sampling (Zheng et al. 2024, algorithm 4): overshoot by the share eta, and noise back."""
    process = context.process
    for sigma, following in pairwise(sigmas):
        denoised = denoise(x, sigma)
        down = float(process.sigmas(math.floor((1 - context.eta) * process.timestep(following))))
        x = toward(x, denoised, down / sigma)
        if not following:
            x = process.model_input(x, down)
        elif context.eta:
            factor = context.signal_share(following, down)
            x = context.renoise(x, factor, math.sqrt(max(following**2 - (down * factor) ** 2, 0)))
        yield Iterate(x, denoised)
