"""Works out how a picture is to be upscaled: by which network, in how many rounds, and in which tiles."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass

from sdnet.families.interface import UPSCALER
from sdnet.families.upscalers import Upscaler
from sdnet.lookup.files import is_network
from sdnet.options import FileName, OptionError, Options
from sdnet.pictures.reading import MAX_INPUT_PIXELS
from sdnet.pictures.regions import Size
from sdnet.pipeline.model_cache import ModelCache
from sdnet.pipeline.sizes import scaled
from sdnet.runs import Phase, PhaseKind, Workload
from sdnet.tiles import TileGrid
from sdnet_proto.errors import Flag

TILE_SIDE = 256
RESAMPLING_SCALE = 2.0  # of Lanczos and Nearest, which have none of their own
LATENT_UPSCALERS = {"Latent": "bilinear"} | {
    f"Latent ({name})": name for name in ("nearest", "nearest-exact", "bicubic")
}


@dataclass(frozen=True)
class Upscaling:
    """Each round runs the network over a picture of its tiles' size. Resampling does the rest, or all."""

    source: Size
    size: Size  # in the end
    label: str
    network: Upscaler | None = None
    rounds: tuple[TileGrid, ...] = ()
    margin: int = 0

    @property
    def tiles(self) -> int:
        return sum(map(len, self.rounds))

    def phase(self, tiles: TileGrid) -> Phase:
        assert self.network is not None
        return Phase(PhaseKind.SAMPLING, (self.network.run(*tiles.tile),), len(tiles), title="upscale")

    @property
    def workload(self) -> Workload:
        return Workload(self.label, (UPSCALER,), (UPSCALER,), tuple(map(self.phase, self.rounds)))


class UpscalingPlanner:
    """Plans the upscalings that one picture's options ask for."""

    def __init__(self, options: Options, models: ModelCache) -> None:
        self._options, self._models = options, models

    def _network(self, name: FileName) -> Upscaler | None:
        return self._models.upscaler(name) if is_network(name) else None

    @property
    def scale(self) -> float:
        """The factor that --upscale-scale and --upscale-model ask for."""
        options = self._options
        if options.upscale_scale or options.upscale_model is None:
            return options.upscale_scale or 1
        network = self._network(options.upscale_model)
        return float(network.scale if network else RESAMPLING_SCALE) ** options.upscale_repeats

    def of_finished(self, size: Size) -> Upscaling | None:
        name = self._options.upscale_model
        if name in LATENT_UPSCALERS:
            raise OptionError(
                Flag("upscale_model"), f" takes a network's file, Lanczos or Nearest; {name} is for hires fix"
            )
        if name is None and self.scale == 1:
            return None
        return self.between(size, scaled(size, self.scale), name or "Lanczos", self._options.upscale_repeats)

    def between(self, size: Size, target: Size, name: FileName, repeats: int = 1) -> Upscaling:
        """The network runs again while the picture is too small, and then on no more pixels than it needs."""
        _check_pixels(target)
        if (network := self._network(name)) is None:
            return Upscaling(size, target, os.fspath(name))
        side = self._options.upscale_tile_size or TILE_SIDE
        source = size
        margin = min(network.margin, side // 4)
        rounds: list[TileGrid] = []
        enough = math.ceil(target[0] / network.scale), math.ceil(target[1] / network.scale)
        while len(rounds) < repeats or (network.scale > 1 and (size[0] < target[0] or size[1] < target[1])):
            size = (min(size[0], enough[0]), min(size[1], enough[1])) if rounds else size
            rounds.append(TileGrid.over(size, side, 2 * margin, network.multiple, shrink=True))
            _check_pixels(size := scaled(size, network.scale))
        return Upscaling(source, target, network.label, network, tuple(rounds), margin)


def _check_pixels(size: Size) -> None:
    if size[0] * size[1] > MAX_INPUT_PIXELS:
        raise OptionError(
            Flag("upscale_model"),
            f" would make a picture of {size[0]}x{size[1]}, and the limit is {MAX_INPUT_PIXELS:,} pixels",
            remedy="start from a smaller picture, or enlarge it less",
        )
