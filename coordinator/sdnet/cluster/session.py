"""One picture, or one batch of them, on the cluster."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from sdnet.cluster.planner import Plan
from sdnet.cluster.workload import Conditioning, EncodedText


class Session:
    """Arrays are f32 with channels last. A lost worker is replaced inside whichever call meets the loss."""

    plan: Plan

    def encode_text(self, encoder: int, embedded: np.ndarray) -> EncodedText:
        """Run `model.text_encoders[encoder]` on (chunks, 77, channels) of token plus position embeddings."""
        raise NotImplementedError

    def encode_image(self, pixels: np.ndarray) -> np.ndarray:
        """(1, height, width, 3) from -1 to 1, to the mean latent (1, rows, columns, 4) at the UNet's scale."""
        raise NotImplementedError

    def predict(
        self, x: np.ndarray, timestep: float, conditioning: Conditioning, strengths: Sequence[float] = ()
    ) -> np.ndarray:
        """The UNet's raw output (n, rows, columns, 4) for the scaled input (1, rows, columns, 4).

        `strengths` has one entry for each ControlNet, 0 outside its range of steps.
        """
        raise NotImplementedError

    def decode(self, latent: np.ndarray) -> np.ndarray:
        """(1, rows, columns, 4) at the UNet's scale to (1, height, width, 3) from about -1 to 1. By TAESD if given."""
        raise NotImplementedError

    def cancel(self) -> None:
        """Stop the workers' work, from any thread. The waiting call and all later ones raise `Cancelled`."""
        raise NotImplementedError

    def placement(self) -> dict[str, list[str]]:
        """Where each module last ran."""
        raise NotImplementedError

    def statistics(self) -> dict[str, Any]:
        """The keys plan, bytes_sent, bytes_received, weight_bytes_sent, failovers and workers of the JSON report."""
        raise NotImplementedError

    def close(self) -> None:
        """Cancel what still runs. Graphs stay warm in the cluster."""
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
