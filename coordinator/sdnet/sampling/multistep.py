"""Samplers that extrapolate from the guesses of earlier steps. They have the form of those in `samplers`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from sdnet.sampling.samplers import Denoiser, Iterate, SamplerContext, Sigmas, phi_ratio, toward

_ADAMS_BASHFORTH = ((1.0,), (3 / 2, -1 / 2), (23 / 12, -16 / 12, 5 / 12), (55 / 24, -59 / 24, 37 / 24, -9 / 24))
_QUADRATURE_POINTS = 200


def _weighted(x: np.ndarray, arrays: Sequence[np.ndarray], weights: Sequence[float] | np.ndarray) -> np.ndarray:
    for array, weight in zip(arrays, weights, strict=True):
        x = x + array * float(weight)
    return x


def lms(denoise: Denoiser, x: np.ndarray, sigmas: Sigmas, context: SamplerContext) -> Iterator[Iterate]:
    """Integrates the polynomial through the last four slopes."""
    history: list[tuple[float, np.ndarray]] = []
    for sigma, following in pairwise(sigmas):
        denoised = denoise(x, sigma)
        history = [*history[-3:], (sigma, (x - denoised) / sigma)]
        # Two Gauss-Legendre points integrate a cubic exactly.
        half = (following - sigma) / 2
        points = [sigma + half * (1 + side / math.sqrt(3)) for side in (-1, 1)]
        for level, slope in history:
            others = [other for other, _ in history if other != level]
            x = x + slope * (half * sum(math.prod((at - o) / (level - o) for o in others) for at in points))
        yield Iterate(x, denoised)


def ipndm(denoise: Denoiser, x: np.ndarray, sigmas: Sigmas, context: SamplerContext) -> Iterator[Iterate]:
    """Zhang and Chen 2023: Adams-Bashforth on the last four slopes, as if the steps were even."""
    slopes: list[np.ndarray] = []
    for sigma, following in pairwise(sigmas):
        denoised = denoise(x, sigma)
        slopes = [(x - denoised) / sigma, *slopes[:3]]
        x = _weighted(x, slopes, [weight * (following - sigma) for weight in _ADAMS_BASHFORTH[len(slopes) - 1]])
        yield Iterate(x, denoised)


def gradient_estimation(denoise: Denoiser, x: np.ndarray, sigmas: Sigmas, context: SamplerContext) -> Iterator[Iterate]:
    """Permenter and Yuan 2024, with gamma = 2."""
    previous: np.ndarray | None = None
    for sigma, following in pairwise(sigmas):
        denoised = denoise(x, sigma)
        slope, (down, factor, up) = (x - denoised) / sigma, context.split(sigma, following)
        moved = x + (slope if previous is None else slope * 2 - previous) * (down - sigma)
        x, previous = context.renoise(moved, factor, up) if following else denoised, slope
        yield Iterate(x, denoised)


def _sde_step(
    x: np.ndarray, estimate: np.ndarray, sigma: float, following: float, context: SamplerContext
) -> np.ndarray:
    """The old noise decays as the signal-to-noise ratio grows, and fresh noise makes up the rest."""
    h = math.log(sigma / following)
    faded, decay = context.signal_share(sigma, following) ** context.eta, -2 * h * context.eta
    share = math.exp(-h * (1 + context.eta)) * faded
    fresh = following * math.sqrt(math.exp(decay) * (1 - faded**2) - math.expm1(decay))
    _, factor = context.process.rescale(following, share * sigma)
    noise = context.path(sigma, following) if context.path and fresh else None
    return context.renoise(toward(x, estimate, share / factor), factor, fresh, noise)


def dpmpp_2m(
    denoise: Denoiser, x: np.ndarray, sigmas: Sigmas, context: SamplerContext, heun: bool = False
) -> Iterator[Iterate]:
    """DPM-Solver++(2M) (Lu et al. 2022, algorithm 2). With eta above 0 it is the SDE solver, in its midpoint form."""
    previous: tuple[np.ndarray, float] | None = None
    for sigma, following in pairwise(sigmas):
        denoised = estimate = denoise(x, sigma)
        if following:
            h = math.log(sigma / following)
            if previous:
                reach = phi_ratio(h * (1 + context.eta)) if heun else 0.5
                estimate = denoised + (denoised - previous[0]) * (h / previous[1] * reach)
            x, previous = _sde_step(x, estimate, sigma, following, context), (denoised, h)
        else:
            x = denoised
        yield Iterate(x, denoised)


def dpmpp_2m_v2(denoise: Denoiser, x: np.ndarray, sigmas: Sigmas, context: SamplerContext) -> Iterator[Iterate]:
    """stable-diffusion.cpp's variant of DPM-Solver++(2M), which averages the lengths of the last two steps."""
    previous: tuple[np.ndarray, float] | None = None
    for sigma, following in pairwise(sigmas):
        denoised, h = denoise(x, sigma), math.log(sigma / following) if following else math.inf
        if previous and following:
            short, long = sorted((h, previous[1]))
            estimate = denoised + (denoised - previous[0]) * (short / long / 2)
            x = x * (following / sigma) - estimate * math.expm1(-(short + long) / 2)
        else:
            x = toward(x, denoised, following / sigma)
        previous = denoised, h
        yield Iterate(x, denoised)


def dpmpp_3m(denoise: Denoiser, x: np.ndarray, sigmas: Sigmas, context: SamplerContext) -> Iterator[Iterate]:
    """The third-order DPM-Solver++ SDE solver, as k-diffusion has it."""
    history: list[tuple[np.ndarray, float]] = []  # the latest guesses first, each with its step's length
    for sigma, following in pairwise(sigmas):
        denoised = estimate = denoise(x, sigma)
        if following:
            h = math.log(sigma / following)
            rate = h * (1 + context.eta)
            if history:
                slope = (denoised - history[0][0]) * (h / history[0][1])
                estimate = denoised + slope * phi_ratio(rate)
            if len(history) == 2:
                (first, near), (second, far) = history
                bend = (slope - (first - second) * (h / far)) * (h / (near + far))
                third = phi_ratio(rate) / rate + 0.5 / math.expm1(-rate)
                estimate = estimate + bend * (phi_ratio(rate) * near / h - third)
            x, history = _sde_step(x, estimate, sigma, following, context), [(denoised, h), *history[:1]]
        else:
            x = denoised
        yield Iterate(x, denoised)


def res_multistep(denoise: Denoiser, x: np.ndarray, sigmas: Sigmas, context: SamplerContext) -> Iterator[Iterate]:
    """The refined exponential solver (Zhang et al. 2023) in its multistep form. Ancestral with eta above 0."""
    previous: tuple[np.ndarray, float] | None = None
    for sigma, following in pairwise(sigmas):
        denoised = estimate = denoise(x, sigma)
        down, factor, up = context.split(sigma, following)
        h = math.log(sigma / down) if down else math.inf
        if previous and down:
            estimate = denoised + (denoised - previous[0]) * (h / previous[1] * phi_ratio(h))
        x, previous = context.renoise(toward(x, estimate, down / sigma), factor, up), (denoised, h)
        yield Iterate(x, denoised)


def er_sde(denoise: Denoiser, x: np.ndarray, sigmas: Sigmas, context: SamplerContext) -> Iterator[Iterate]:
    """The third-order extended reverse-time SDE solver (Cui et al. 2023). eta scales the noise that it adds."""

    def scale(ratio: np.ndarray | float) -> np.ndarray:
        return np.asarray(ratio * (np.exp(ratio**0.3) + 10))

    signals = [max(context.process.signal(sigma), 1e-4) for sigma in sigmas]
    ratios = [sigma / signal for sigma, signal in zip(sigmas, signals, strict=True)]  # of noise to signal
    differences: list[np.ndarray] = []  # the latest guess, and then its derivatives by the ratio
    for step, (start, stop) in enumerate(pairwise(ratios)):
        denoised = denoise(x, sigmas[step])
        earlier, differences = differences[:2], [denoised]
        for order, each in enumerate(earlier, 1):
            differences.append((differences[-1] - each) * (order / (start - ratios[step - order])))
        if stop:
            kept, signal, length = float(scale(stop) / scale(start)), signals[step + 1], stop - start
            points = np.linspace(stop, start, _QUADRATURE_POINTS, endpoint=False)
            mass = scale(stop) / scale(points) * (-length / _QUADRATURE_POINTS)
            weights = np.array([1 - kept, length + mass.sum(), length**2 / 2 + mass @ (points - start)]) * signal
            x = _weighted(x * (kept * signal / signals[step]), differences, weights[: len(differences)])
            x = context.renoise(x, 1, context.eta * signal * math.sqrt(max(stop**2 - (start * kept) ** 2, 0)))
        else:
            x = denoised
        yield Iterate(x, denoised)


def unipc(
    denoise: Denoiser, x: np.ndarray, sigmas: Sigmas, context: SamplerContext, bh2: bool = False, to_zero: bool = True
) -> Iterator[Iterate]:
    """Zhao et al. 2023, to the third order. Each call also corrects the step that led to it.

    Without `to_zero` it ends at the model's lowest level, as A1111's does.
    """
    process, steps = context.process, len(sigmas) - 1
    if not (to_zero or sigmas[-1] or process.fade) and steps and sigmas[-2] > process.lowest:
        sigmas = [*sigmas[:-1], process.lowest]
    history: list[tuple[float, np.ndarray]] = []  # levels and guesses, the latest first
    pending: tuple[np.ndarray, list[np.ndarray], np.ndarray] | None = None
    for step, (sigma, following) in enumerate(pairwise(sigmas)):
        denoised = denoise(x, sigma)
        if pending:
            x = _weighted(pending[0], [*pending[1], denoised - history[0][1]], pending[2])
        history = [(sigma, denoised), *history[:2]]
        x = toward(x, denoised, following / sigma)
        if following:
            h, earlier = math.log(sigma / following), history[1 : steps - step]
            places = [math.log(sigma / level) / h for level, _ in earlier]
            slopes = [(guess - denoised) / place for (_, guess), place in zip(earlier, places, strict=True)]
            predictor, corrector = _unipc_weights(h, places, bh2)
            x, pending = _weighted(x, slopes, predictor), (x, slopes, corrector)
        if step == steps - 1 and following and not to_zero:
            x = process.model_input(x, following)
        yield Iterate(x, denoised)


def _unipc_weights(h: float, places: list[float], bh2: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the predictor's and the corrector's weights for the earlier guesses.

    Those lie at `places`, in units of this step. The corrector has one more weight, for the next guess.
    """
    scale, phi, moments = -math.expm1(-h) if bh2 else h, math.expm1(-h) / -h, []
    for order in range(1, len(places) + 2):
        phi = (phi - 1 / math.factorial(order)) / -h
        moments.append(phi * h * math.factorial(order))

    def solved(nodes: list[float]) -> np.ndarray:
        if len(nodes) < 2:  # the paper's shortcut for the lowest order
            return np.full(len(nodes), scale / 2)
        return np.linalg.solve(np.vander(nodes, increasing=True).T, moments[: len(nodes)])

    return solved(places), solved([*places, 1.0])
