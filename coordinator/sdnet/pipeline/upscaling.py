"""Works out how a picture is to be upscaled: by which network, in how many rounds, and in which tiles."""

from __future__ import annotations

import logging
import math
import os
from dataclasses import dataclass, replace

from sdnet.families.interface import UPSCALER
from sdnet.families.upscalers import Upscaler
from sdnet.lookup.files import is_network
from sdnet.options import FileName, OptionError, Options
from sdnet.pictures.reading import MAX_INPUT_PIXELS
from sdnet.pictures.regions import Size
from sdnet.pipeline.model_cache import ModelCache
from sdnet.pipeline.sizes import covering, scaled
from sdnet.runs import Phase, PhaseKind, Workload
from sdnet.tiles import TileGrid
from sdnet_proto.errors import Flag

log = logging.getLogger(__name__)

TILE_SIDE = 256
RESAMPLING_SCALE = 2.0  # of Lanczos and Nearest, which have none of their own
LATENT_UPSCALERS = {"Latent": "bilinear"} | {
    f"Latent ({name})": name for name in ("nearest", "nearest-exact", "bicubic")
}


@dataclass(frozen=True)
class Upscaling:
    """Each round runs the network over a picture of its tiles' size. Resampling does the rest, or all."""

    source: Size
    size: Size  # once it is enlarged
    label: str
    network: Upscaler | None = None
    rounds: tuple[TileGrid, ...] = ()
    margin: int = 0
    asked: Size | None = None  # if a width or a height was given. It is cropped from the middle of `size`

    @property
    def final_size(self) -> Size:
        return self.asked or self.size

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
        if self._options.has_upscale_size:
            return self._to_size(size, name or "Lanczos")
        if name is None and self.scale == 1:
            return None
        return self.between(size, scaled(size, self.scale), name or "Lanczos", self._options.upscale_repeats)

    def _to_size(self, size: Size, name: FileName) -> Upscaling:
        options = self._options
        target = covering(size, options.upscale_width, options.upscale_height)
        network = self._network(name)
        is_large_enough = size[0] >= target[0] and size[1] >= target[1]
        # A network that keeps the size is there to clean the picture, and repeats are asked for outright.
        if is_large_enough and network and network.scale > 1 and options.upscale_repeats == 1:
            log.info("%s is left out, since a picture of %dx%d is large enough", network.label, *size)
            name = "Lanczos"
        asked = options.upscale_width or target[0], options.upscale_height or target[1]
        return replace(self.between(size, target, name, options.upscale_repeats), asked=asked)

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
            # A photo whose full enlargement would pass the limit is also reduced first.
            if rounds or math.prod(size) * network.scale**2 > MAX_INPUT_PIXELS:
                size = min(size[0], enough[0]), min(size[1], enough[1])
            rounds.append(TileGrid.over(size, side, 2 * margin, network.multiple, shrink=True))
            _check_pixels(size := scaled(size, network.scale))
        return Upscaling(source, target, network.label, network, tuple(rounds), margin)


def _check_pixels(size: Size) -> None:
    if size[0] * size[1] > MAX_INPUT_PIXELS:
        raise OptionError(
            f"upscaling would make a picture of {size[0]}x{size[1]}, and the limit is {MAX_INPUT_PIXELS:,} pixels",
            field="upscale_model",
            remedy="start from a smaller picture, or enlarge it less",
        )
