"""Enlarges pictures, with a network's tiles spread over the workers."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar, cast

import numpy as np
from PIL import Image

from sdnet.cluster import Batch, Plan, Session
from sdnet.cluster.spreading import spread
from sdnet.context import Context, Events
from sdnet.families.interface import UPSCALER
from sdnet.pictures.raster import Raster, resize_values
from sdnet.pictures.tiles import Mosaic, Tiles
from sdnet.pipeline.enlargement import Enlargement
from sdnet.runs import Workload
from sdnet_proto.errors import SdnetError
from sdnet_proto.halves import widened

Pixels = TypeVar("Pixels", bound=Image.Image | Raster)


class _Unplanned(Events):
    """A tile's failover must not pass for the plan of the whole picture."""

    def __init__(self, events: Events) -> None:
        self._events = events

    def progress(self, worker: str, stage: str, done: int, total: int) -> None:
        self._events.progress(worker, stage, done, total)

    def stage_changed(self, stage: str, worker: str, what: str, running: bool) -> None:
        self._events.stage_changed(stage if stage in ("upload", "load") else "upscale", worker, what, running)

    def decision(self, worker: str, text: str, warning: bool = False) -> None:
        self._events.decision(worker, text, warning)

    def planned(self, plan: Plan) -> None:
        pass


@dataclass
class Enlarger:
    """One picture at a time, since each has all the workers. `begin` gives a session on each."""

    begin: Callable[[Workload, Context], Batch]
    context: Context
    statistics: list[dict[str, Any]] = field(default_factory=list)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def __call__(self, picture: Pixels, how: Enlargement) -> Pixels:
        """A Pillow image gives a Pillow image, and a Raster gives a Raster."""
        if isinstance(picture, Image.Image):
            return cast(Pixels, self.enlarge(Raster.of(picture), how).image())
        return cast(Pixels, self.enlarge(cast(Raster, picture), how))

    def enlarge(self, raster: Raster, how: Enlargement, stepped: Callable[[float], None] | None = None) -> Raster:
        """`stepped` hears of each tile, with its seconds. Transparency is resampled, as the networks know none."""
        values = raster.with_clean_edges().values
        if how.network is None:
            return replace(raster, values=resize_values(values, how.size, nearest=how.label == "Nearest"))
        if raster.mode == "CMYK":  # the networks know light, so each ink is inverted, and black is a grey picture
            inks = [self._by_network(~values[..., :3], how, stepped), self._by_network(~values[..., 3:], how)]
            return replace(raster, values=~np.concatenate(inks, axis=-1))
        if not raster.has_alpha:
            return replace(raster, values=self._by_network(values, how, stepped))
        colours, alpha = self._by_network(values[..., :-1], how, stepped), resize_values(values[..., -1:], how.size)
        return replace(raster, values=np.concatenate([colours, alpha], axis=-1))

    def _by_network(
        self, values: np.ndarray, how: Enlargement, stepped: Callable[[float], None] | None = None
    ) -> np.ndarray:
        """Of one channel or three."""
        with self._lock:
            for number, tiles in enumerate(how.rounds):
                values = self._round(resize_values(values, tiles.size), how, number, stepped)
        return resize_values(values, how.size)

    def _round(
        self, values: np.ndarray, how: Enlargement, number: int, stepped: Callable[[float], None] | None
    ) -> np.ndarray:
        assert how.network is not None
        tiles, before = how.rounds[number], sum(map(len, how.rounds[:number]))
        scale = how.network.scale
        mosaic = Mosaic(tiles.scaled(scale), how.margin * scale, values.shape[2], values.dtype)

        def take(index: int, made: tuple[np.ndarray, str, float]) -> None:
            tile, worker, seconds = made
            mosaic.add(index, tile)
            if stepped:
                stepped(seconds)
            else:
                self.context.events.progress(worker, "tiles", before + index + 1, how.tiles)

        with (
            self.begin(how.workload, replace(self.context, events=_Unplanned(self.context.events))) as batch,
            self.context.cancellation.attached(batch.cancel),
        ):
            if stepped:  # enlarging is the whole job
                self.context.events.planned(batch.plan)
            spread(batch, len(tiles), partial(_tile, values, how, tiles), take)
            self.statistics.append(batch.statistics())
        return mosaic.values


def _tile(
    values: np.ndarray, how: Enlargement, tiles: Tiles, session: Session, index: int
) -> tuple[np.ndarray, str, float]:
    assert how.network is not None
    began, tile = time.perf_counter(), tiles.cut_values(values, index)
    white = np.iinfo(values.dtype).max
    pixels = np.broadcast_to(tile / np.float32(white / 255), (*tile.shape[:2], 3))
    y = widened(session.run(how.phase(tiles), {"x": how.network.input(pixels)})["y"])
    if not np.isfinite(y).all():
        raise SdnetError(
            f"{how.label} gave values that are not finite; try --type f32, and check that its file is whole"
        )
    enlarged = how.network.output(pixels, y)
    if values.shape[2] == 1:
        enlarged = enlarged.mean(axis=-1, keepdims=True)
    levels = np.rint(enlarged * (white // 255)).clip(0, white).astype(values.dtype)
    return levels, session.placement[UPSCALER][0], time.perf_counter() - began
