"""Noise processes: how a model mixed latents with noise in training, and what it learnt to predict."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

TIMESTEPS = 1000
_TIMES = np.arange(TIMESTEPS, dtype=np.float64)


class NoiseProcess(ABC):
    """A latent at the level sigma is x = signal(sigma) * clean + sigma * noise, with signal = 1 - fade * sigma.

    For any fade, x follows dx/dsigma = (x - denoised) / sigma. So samplers differ only where they add noise.
    """

    fade: float
    zero_snr = False  # its highest sigma is thousands of times the usual one, which most schedules do not expect
    tuned: Sequence[float] = ()  # its sigmas for Align Your Steps, if any were published

    def __init__(self, log_sigmas: np.ndarray) -> None:
        """`log_sigmas` has one value for each timestep, in rising order."""
        self._log_sigmas = log_sigmas
        self.lowest = math.exp(log_sigmas[0])
        self.highest = math.exp(log_sigmas[-1])

    def sigmas(self, timesteps: ArrayLike) -> np.ndarray:
        return np.exp(np.interp(np.asarray(timesteps, np.float64), _TIMES, self._log_sigmas))

    def timestep(self, sigma: float) -> float:
        """Return a timestep from 0 to 999, which is fractional between two trained levels."""
        return round(float(np.interp(math.log(max(sigma, self.lowest)), self._log_sigmas, _TIMES)), 8)

    def evenly(self, steps: int) -> np.ndarray:
        """Return levels at equal distances in time, starting at the highest."""
        return self.sigmas(np.linspace(TIMESTEPS, 0, steps, endpoint=False) - 1)

    def signal(self, sigma: float) -> float:
        return max(1 - self.fade * sigma, 0.0)

    def rescale(self, sigma: float, kept: float) -> tuple[float, float]:
        """Return the level and the factor that give a latent with sigma's signal and `kept` noise."""
        factor = self.signal(sigma) + self.fade * kept
        return kept / factor, factor

    @abstractmethod
    def model_input(self, x: np.ndarray, sigma: float) -> np.ndarray:
        """The latent as the denoiser takes it."""

    @abstractmethod
    def denoised(self, x: np.ndarray, output: np.ndarray, sigma: float) -> np.ndarray:
        """The clean latent that the denoiser's output implies."""


class Diffusion(NoiseProcess):
    """x = clean + sigma * noise. The denoiser takes it at unit variance, and predicts "epsilon" (the noise) or "v"."""

    fade = 0.0

    def __init__(
        self,
        betas: tuple[float, float],
        zero_snr: bool = False,
        prediction: str = "epsilon",
        tuned: Sequence[float] = (),
    ) -> None:
        """`betas` are the first and last, spaced evenly in their square roots."""
        if prediction not in ("epsilon", "v"):
            raise ValueError(f"unknown prediction {prediction!r}")
        signal = np.cumprod(1 - np.linspace(betas[0] ** 0.5, betas[1] ** 0.5, TIMESTEPS) ** 2)
        if zero_snr:  # Lin et al. 2023, algorithm 1; a trace of signal stays so that sigma is finite
            root = np.sqrt(signal)
            signal = ((root - root[-1]) * root[0] / (root[0] - root[-1])) ** 2
            signal[-1] = 2**-24
        super().__init__(np.log((1 - signal) / signal) / 2)
        self.zero_snr = zero_snr
        self.prediction = prediction
        self.tuned = tuned

    def model_input(self, x: np.ndarray, sigma: float) -> np.ndarray:
        return x / math.hypot(sigma, 1)

    def denoised(self, x: np.ndarray, output: np.ndarray, sigma: float) -> np.ndarray:
        sigma = float(sigma)
        if self.prediction == "v":
            return x / (sigma**2 + 1) - output * (sigma / math.hypot(sigma, 1))
        return x - output * sigma


class Flow(NoiseProcess):
    """x = (1 - sigma) * clean + sigma * noise. The denoiser predicts noise - clean (Liu et al. 2022)."""

    fade = 1.0

    def __init__(self, shift: float = 1.0, terminal: float = 0.0, times: Sequence[float] = ()) -> None:
        """A `shift` above 1 spends more of the timesteps at high noise (Esser et al. 2024, equation 23).

        `evenly` is stretched to end at `terminal`, if given. `times` replace it for a model distilled on just those.
        """
        self.shift = shift
        self.terminal = terminal
        self.times = times
        super().__init__(np.log(self._shifted((_TIMES + 1) / TIMESTEPS)))

    def _shifted(self, times: np.ndarray) -> np.ndarray:
        return self.shift * times / (1 + (self.shift - 1) * times)

    def evenly(self, steps: int) -> np.ndarray:
        sigmas = self._shifted(np.array(self.times) if len(self.times) == steps else np.linspace(1, 1 / steps, steps))
        if not self.terminal or sigmas[-1] >= 1:
            return sigmas
        return 1 - (1 - sigmas) * (1 - self.terminal) / (1 - sigmas[-1])

    def model_input(self, x: np.ndarray, sigma: float) -> np.ndarray:
        return x

    def denoised(self, x: np.ndarray, output: np.ndarray, sigma: float) -> np.ndarray:
        return x - output * float(sigma)
