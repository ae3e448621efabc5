"""Rough pictures of a latent for next to no work: each cell's colour is a linear function of its channels."""

from __future__ import annotations

import numpy as np
from PIL import Image

from sdnet.pictures.resizing import to_picture

# The RGB of each latent channel, and last the offset. These are the fits in common use for the two published VAEs.
_SD = ((0.35, 0.23, 0.32), (0.33, 0.50, 0.24), (-0.28, 0.18, 0.27), (-0.21, -0.26, -0.72), (0, 0, 0))
_SDXL = ((0.37, 0.42, 0.43), (-0.25, 0, 0.11), (0.11, 0.11, -0.04), (-0.32, -0.25, -0.22), (0.11, -0.02, 0))
# What `learn` arrives at for the demo model.
_DEMO = ((0.31, 0.23, 0.29), (0.34, 0.40, 0.20), (-0.24, 0.12, 0.24), (-0.18, -0.25, -0.58), (0, -0.04, 0.03))
_PRIOR_CELLS = 16.0  # how much evidence the starting colours count for


class Previewer:
    """Keep one for each model. It learns from finished pictures, so its colours come right for any VAE."""

    def __init__(self, *, sdxl: bool = False, demo: bool = False, channels: int = 4) -> None:
        prior = np.array(_DEMO if demo else _SDXL if sdxl else _SD) if channels == 4 else np.eye(channels + 1, 3) / 3
        # The two sides of the normal equations, as one value so that threads never see half an update.
        self._sums = np.eye(channels + 1) * _PRIOR_CELLS, prior * _PRIOR_CELLS

    def __call__(self, latent: np.ndarray) -> Image.Image:
        """One pixel for each cell of (1, rows, columns, channels), at the UNet's scale."""
        colours = np.linalg.solve(*self._sums)
        return to_picture(np.nan_to_num(latent) @ colours[:-1] + colours[-1])

    def learn(self, latent: np.ndarray, picture: Image.Image) -> None:
        """`picture` is what `latent` decoded to."""
        _, rows, columns, channels = latent.shape
        if np.isfinite(latent).all():
            cells = np.column_stack([latent[0].reshape(-1, channels), np.ones(rows * columns)])
            colours = np.asarray(picture.resize((columns, rows), Image.Resampling.BOX)).reshape(-1, 3) / 127.5 - 1
            self._sums = self._sums[0] + cells.T @ cells, self._sums[1] + cells.T @ colours
