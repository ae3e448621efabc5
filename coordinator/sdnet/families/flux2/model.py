"""A loaded FLUX.2 klein."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from PIL.Image import Image

from sdnet.families.dit.model import USER_TURN, DitModel, Text, cropped_to_cells, euler, joined_references
from sdnet.families.flux2.network import ALIASES, KleinConfig, klein_graph
from sdnet.families.interface import DENOISER, Canvas, References
from sdnet.files.progress import Progress
from sdnet.networks.transformer import axial_table, grid
from sdnet.runs import Arrays, Blueprint, Run
from sdnet.sampling import Flow


class KleinModel(DitModel[KleinConfig]):
    aliases, template, token_multiple = ALIASES, USER_TURN + "<think>\n\n</think>\n\n", 512
    presets: ClassVar = {"turbo": euler(4, 1), "base": euler(50, 4)}

    @staticmethod
    def states(layers: int) -> tuple[int, ...]:
        return 9, 18, 27

    @property
    def is_base(self) -> bool:
        return "_class_name" in self.settings and not self.settings.get("is_distilled")

    def flow(self, tokens: int, steps: int) -> Flow:
        """Black Forest Labs fitted the shift's logarithm at 10 and at 200 steps."""
        few, many = 8.73809524e-05 * tokens + 1.89833333, 0.00016927 * tokens + 0.45666666
        return Flow(math.exp(many if tokens > 4300 else many + (many - few) * (steps - 200) / 190))

    def fit_references(self, pictures: Sequence[Image], progress: Progress) -> References:
        fitted = tuple(cropped_to_cells(picture, self.space.downscale, 1 << 20) for picture in pictures)
        return References(fitted, fitted[0].size)

    def condition(self, encoded: Arrays, canvas: Canvas) -> Arrays:
        config, (rows, columns) = self.denoiser.config, self.space.cells((canvas.width, canvas.height))
        sizes = [(rows, columns), *(latent.shape[1:3] for latent in canvas.references)]
        places = [grid(0, 0, 0, range(self.token_multiple))]
        places += [grid(10 * index, range(height), range(width), 0) for index, (height, width) in enumerate(sizes)]
        angles = axial_table(np.concatenate(places), config.axes, config.base)
        return {"text": encoded["text"], "angles": angles, **joined_references(canvas.references)}

    def step(self, text: Text, rows: int, columns: int, controlnets: Mapping[int, Any]) -> list[Run]:
        sizes = rows, columns, text.batch, self.text_rows(text), sum(map(math.prod, self.reference_cells(text)))
        return [Run(DENOISER, Blueprint(klein_graph, (self.denoiser, *sizes)))]
