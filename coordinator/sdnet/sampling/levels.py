"""The noise levels that a model was trained on. A latent at level sigma is x = clean + sigma * noise."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

TIMESTEPS = 1000
_TIMES = np.arange(TIMESTEPS, dtype=np.float64)


class NoiseLevels:
    """Converts between sigmas and timesteps. `sdxl` matters only to schedules that were tuned for each family."""

    def __init__(
        self, betas: tuple[float, float] = (0.00085, 0.012), zero_snr: bool = False, sdxl: bool = False
    ) -> None:
        signal = np.cumprod(1 - np.linspace(betas[0] ** 0.5, betas[1] ** 0.5, TIMESTEPS) ** 2)
        if zero_snr:  # Lin et al. 2023, algorithm 1; a trace of signal stays so that sigma is finite
            root = np.sqrt(signal)
            signal = ((root - root[-1]) * root[0] / (root[0] - root[-1])) ** 2
            signal[-1] = 2**-24
        self._log_sigmas = np.log((1 - signal) / signal) / 2
        self.lowest, self.highest = math.exp(self._log_sigmas[0]), math.exp(self._log_sigmas[-1])
        self.zero_snr, self.sdxl = zero_snr, sdxl

    def sigmas(self, timesteps: ArrayLike) -> np.ndarray:
        return np.exp(np.interp(np.asarray(timesteps, np.float64), _TIMES, self._log_sigmas))

    def timestep(self, sigma: float) -> float:
        """From 0 to 999, and fractional between two trained levels."""
        return round(float(np.interp(math.log(max(sigma, self.lowest)), self._log_sigmas, _TIMES)), 8)


def scale_input(x: np.ndarray, sigma: float) -> np.ndarray:
    """The UNet expects unit variance."""
    return x / math.hypot(sigma, 1)


def to_denoised(x: np.ndarray, output: np.ndarray, sigma: float, prediction: str) -> np.ndarray:
    """The clean latent that the UNet's output implies. `prediction` is "epsilon" or "v"."""
    sigma = float(sigma)
    if prediction == "v":
        return x / (sigma**2 + 1) - output * (sigma / math.hypot(sigma, 1))
    if prediction == "epsilon":
        return x - output * sigma
    raise ValueError(f"unknown prediction {prediction!r}")
