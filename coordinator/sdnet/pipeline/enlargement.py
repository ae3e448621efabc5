"""How a picture is to be enlarged. No worker is involved."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass

from sdnet.families.interface import UPSCALER
from sdnet.families.upscalers import Upscaler
from sdnet.options import UPSCALERS, FileName, OptionError, Options
from sdnet.pictures.reading import MAX_INPUT_PIXELS
from sdnet.pictures.regions import Size
from sdnet.pictures.tiles import Tiles
from sdnet.pipeline.library import Library
from sdnet.runs import Phase, Stage, Workload
from sdnet.text.files import existing_folder, named_files

TILE_SIDE = 256
RESAMPLING_SCALE = 2.0  # of Lanczos and Nearest, which have none of their own
LATENT_UPSCALERS = {"Latent": "bilinear"} | {
    f"Latent ({name})": name for name in ("nearest", "nearest-exact", "bicubic")
}


@dataclass(frozen=True)
class Enlargement:
    """Each round runs the network over a picture of its tiles' size. Resampling does the rest, or all."""

    source: Size
    size: Size  # in the end
    label: str
    network: Upscaler | None = None
    rounds: tuple[Tiles, ...] = ()
    margin: int = 0

    @property
    def tiles(self) -> int:
        return sum(map(len, self.rounds))

    def phase(self, tiles: Tiles) -> Phase:
        assert self.network is not None
        return Phase(Stage.SAMPLING, (self.network.run(*tiles.tile),), len(tiles))

    @property
    def workload(self) -> Workload:
        return Workload(self.label, (UPSCALER,), (UPSCALER,), tuple(map(self.phase, self.rounds)))


def is_network(name: FileName | None) -> bool:
    return name is not None and name not in UPSCALERS


def find_upscaler(name: FileName, folder: FileName | None) -> FileName:
    """A bare name is looked for in --upscalers-dir, with or without its suffix."""
    if folder is None or not is_network(name) or os.path.exists(name):
        return name
    files = named_files(existing_folder(folder, "--upscalers-dir")).items()
    wanted = os.fspath(name).casefold()
    matches = (
        path for known, path in files if wanted in (known.casefold(), path.stem.casefold(), path.name.casefold())
    )
    return os.fspath(next(matches, name))


def scaled(size: Size, factor: float) -> Size:
    return max(round(size[0] * factor), 1), max(round(size[1] * factor), 1)


class Enlargements:
    """Plans those of one request."""

    def __init__(self, options: Options, library: Library) -> None:
        self._options, self._library = options, library

    def _network(self, name: FileName) -> Upscaler | None:
        return self._library.upscaler(name) if is_network(name) else None

    @property
    def scale(self) -> float:
        """That --upscale-scale and --upscale-model ask for."""
        options = self._options
        if options.upscale_scale or options.upscale_model is None:
            return options.upscale_scale or 1
        network = self._network(options.upscale_model)
        return float(network.scale if network else RESAMPLING_SCALE) ** options.upscale_repeats

    def of_finished(self, size: Size) -> Enlargement | None:
        name = self._options.upscale_model
        if name in LATENT_UPSCALERS:
            raise OptionError(f"--upscale-model takes a network's file, Lanczos or Nearest; {name} is for hires fix")
        if name is None and self.scale == 1:
            return None
        return self.between(size, scaled(size, self.scale), name or "Lanczos", self._options.upscale_repeats)

    def between(self, size: Size, target: Size, name: FileName, repeats: int = 1) -> Enlargement:
        """The network runs again while the picture is too small, and then on no more pixels than it needs."""
        _check_pixels(target)
        if (network := self._network(name)) is None:
            return Enlargement(size, target, os.fspath(name))
        side = self._options.upscale_tile_size or TILE_SIDE
        source, margin, rounds = size, min(network.margin, side // 4), list[Tiles]()
        enough = math.ceil(target[0] / network.scale), math.ceil(target[1] / network.scale)
        while len(rounds) < repeats or (network.scale > 1 and (size[0] < target[0] or size[1] < target[1])):
            size = (min(size[0], enough[0]), min(size[1], enough[1])) if rounds else size
            rounds.append(Tiles.over(size, side, 2 * margin, network.multiple, shrink=True))
            _check_pixels(size := scaled(size, network.scale))
        return Enlargement(source, target, network.label, network, tuple(rounds), margin)


def _check_pixels(size: Size) -> None:
    if size[0] * size[1] > MAX_INPUT_PIXELS:
        raise OptionError(
            f"--upscale-model would make a picture of {size[0]}x{size[1]}, and the limit is {MAX_INPUT_PIXELS:,} "
            "pixels; start from a smaller picture, or enlarge it less"
        )
