"""What a picture asks of the cluster."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from sdnet.cluster.place import controlnet_name

if TYPE_CHECKING:
    from sdnet.models import ControlNet, Model


@dataclass(frozen=True)
class Pass:
    """One run of the sampler at one size in pixels. Hires fix has two."""

    width: int
    height: int
    calls: int  # of `Session.predict`: the steps, or about twice as many with a second-order sampler
    guided: bool = True
    control_calls: tuple[int, ...] = ()  # how many calls use each ControlNet; all of them if left out


@dataclass(frozen=True, eq=False)
class Workload:
    """A forecast, used to plan and to load ahead. A call that it did not foresee works too, and loads on demand."""

    model: Model
    passes: tuple[Pass, ...]
    controlnets: tuple[ControlNet, ...] = ()
    chunks: int = 1  # of 77 tokens, in the UNet's text
    clip_skip: int | None = None  # 1 is the last layer; None is the family's own
    encodes: tuple[tuple[int, int], ...] = ()  # (width, height) of each call of `encode_image`
    decodes: tuple[tuple[int, int], ...] = ()  # the same for `decode`; the last pass's size if left out
    vae_tiling: bool = False  # without it the VAE is tiled only where it does not fit
    pictures: int = 1  # drawn one after another; more of them justify a longer upload

    @property
    def modules(self) -> tuple[str, ...]:
        return ("clip", "unet", "vae", *map(controlnet_name, range(len(self.controlnets))))

    @property
    def key(self) -> tuple[object, ...]:
        """Equal for workloads that need the same graphs, as often."""
        return tuple(vars(self).values())

    @property
    def decoded_sizes(self) -> tuple[tuple[int, int], ...]:
        return self.decodes or ((self.passes[-1].width, self.passes[-1].height),)


@dataclass(frozen=True, eq=False)
class Conditioning:
    """What stays the same over a pass. Pass the same object at every step: it then travels and is prepared once.

    `n` is 2 with guidance and 1 without. The prediction has its rows in the same order.
    """

    text: np.ndarray  # (n, tokens, channels)
    added: np.ndarray | None = None  # SDXL: (n, channels), the pooled text and the size sinusoids
    inpaint: np.ndarray | None = None  # inpainting UNets: (1, rows, columns, 5), the mask and then the masked latent
    hints: tuple[np.ndarray, ...] = ()  # one for each ControlNet: (1, height, width, 3), from 0 to 1


@dataclass(frozen=True)
class EncodedText:
    hidden: np.ndarray  # (chunks, 77, channels), what the UNet attends to
    pooled: np.ndarray | None  # (chunks, 77, channels), projected: take the end token's row. Only SDXL's second encoder
