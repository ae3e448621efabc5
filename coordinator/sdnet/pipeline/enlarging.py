"""Enlarges pictures, with a network's tiles spread over the workers."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from sdnet import cluster, pictures
from sdnet.cluster import Batch, Plan, Session
from sdnet.cluster.spreading import spread
from sdnet.families.interface import UPSCALER
from sdnet.pictures.tiles import Mosaic, Tiles
from sdnet.pipeline.enlargement import Enlargement
from sdnet.pipeline.events import Cancellation
from sdnet.runs import Workload
from sdnet_proto.errors import SdnetError
from sdnet_proto.halves import widened


class _Unplanned(cluster.Events):
    """A tile's failover must not pass for the plan of the whole picture."""

    def __init__(self, events: cluster.Events) -> None:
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

    begin: Callable[[Workload, cluster.Events], Batch]
    events: cluster.Events
    cancellation: Cancellation
    statistics: list[dict[str, Any]] = field(default_factory=list)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def __call__(
        self, picture: Image.Image, how: Enlargement, stepped: Callable[[float], None] | None = None
    ) -> Image.Image:
        """`stepped` hears of each tile, with its seconds. Transparency is resampled, as the networks know none."""
        if how.network is None:
            return pictures.resize_picture(picture, how.size, nearest=how.label == "Nearest")
        result = picture.convert("RGB")
        with self._lock:
            for number, tiles in enumerate(how.rounds):
                result = self._round(pictures.resize_picture(result, tiles.size), how, number, stepped)
        result = result if result.size == how.size else pictures.resize_picture(result, how.size)
        if picture.mode == "RGBA":
            result.putalpha(pictures.resize_picture(picture.getchannel("A"), how.size))
        return result

    def _round(
        self, picture: Image.Image, how: Enlargement, number: int, stepped: Callable[[float], None] | None
    ) -> Image.Image:
        assert how.network is not None
        tiles, before = how.rounds[number], sum(map(len, how.rounds[:number]))
        mosaic = Mosaic(tiles.scaled(how.network.scale), how.margin * how.network.scale)

        def take(index: int, made: tuple[Image.Image, str, float]) -> None:
            tile, worker, seconds = made
            mosaic.add(index, tile)
            if stepped:
                stepped(seconds)
            else:
                self.events.progress(worker, "tiles", before + index + 1, how.tiles)

        with self.begin(how.workload, _Unplanned(self.events)) as batch, self.cancellation.stopping(batch.cancel):
            if stepped:  # enlarging is the whole job
                self.events.planned(batch.plan)
            spread(batch, len(tiles), partial(_tile, picture, how, tiles), take)
            self.statistics.append(batch.statistics())
        return mosaic.picture


def _tile(
    picture: Image.Image, how: Enlargement, tiles: Tiles, session: Session, index: int
) -> tuple[Image.Image, str, float]:
    assert how.network is not None
    began, pixels = time.perf_counter(), np.asarray(tiles.cut(picture, index))
    y = widened(session.run(how.phase(tiles), {"x": how.network.input(pixels)})["y"])
    if not np.isfinite(y).all():
        raise SdnetError(
            f"{how.label} gave values that are not finite; try --type f32, and check that its file is whole"
        )
    levels = np.rint(how.network.output(pixels, y)).clip(0, 255).astype(np.uint8)
    return Image.fromarray(levels), session.placement[UPSCALER][0], time.perf_counter() - began
