"""Makes cheap previews of a latent. Each cell's colour is a linear function of its channels."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from sdnet.pictures.reading import flattened
from sdnet.pictures.resizing import to_picture

_PRIOR_CELLS = 16.0  # how much evidence the starting colours count for


class Previewer:
    """Keep one for each model. It learns from finished pictures, so its colours come right for any VAE."""

    def __init__(self, channels: int, colours: ArrayLike | None = None) -> None:
        """`colours` has the RGB of each channel and last the offset, to start from."""
        prior = np.eye(channels + 1, 3) / 3 if colours is None else np.array(colours)
        self.has_colours = colours is not None
        self.used = False  # learning takes a millisecond, which is wasted until somebody looks
        # The two sides of the normal equations, as one value so that threads never see half an update.
        self._sums = np.eye(channels + 1) * _PRIOR_CELLS, prior * _PRIOR_CELLS

    def __call__(self, latent: np.ndarray) -> Image.Image:
        """Return one pixel for each cell of a latent, which is (1, rows, columns, channels)."""
        self.used = True
        colours = np.linalg.solve(*self._sums)
        return to_picture(np.nan_to_num(latent) @ colours[:-1] + colours[-1])

    def learn(self, latent: np.ndarray, picture: Image.Image) -> None:
        """`picture` is what `latent` decoded to."""
        _, rows, columns, channels = latent.shape
        if np.isfinite(latent).all():
            cells = np.column_stack([latent[0].reshape(-1, channels), np.ones(rows * columns)])
            colours = (
                np.asarray(flattened(picture).resize((columns, rows), Image.Resampling.BOX)).reshape(-1, 3) / 127.5 - 1
            )
            self._sums = self._sums[0] + cells.T @ cells, self._sums[1] + cells.T @ colours
            self.has_colours = True
