"""Keeps the last few models loaded.

The cluster knows a warm graph by the identity of its networks, so equal options must give the very same objects.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from cachetools import LRUCache

from sdnet.families import Model, load_model
from sdnet.families.interface import LoraUse
from sdnet.families.upscalers import Upscaler, load_upscaler
from sdnet.files.integrity import Watch, watching
from sdnet.files.stand_ins import loaded_for_plan
from sdnet.lookup.fingerprints import file_version
from sdnet.options import MODEL_FILES, FileName, Options

MODELS_KEPT, ADDITIONS_KEPT = 8, 32
DETECTORS_KEPT = 8  # one picture may use all of its kinds
DETECTIONS_KEPT = 8

T = TypeVar("T")


class OnceCache:
    """An LRU cache whose values are each made once, however many threads ask. Making one holds up no other.

    A value is made again if a download or a converted tensor that it was loaded from has been damaged or deleted.
    One that was loaded from stand-ins is kept only for the plan that is being made.
    """

    def __init__(self, limit: int) -> None:
        self._values: LRUCache[Hashable, tuple[Any, Watch]] = LRUCache(limit)
        self._makers: WeakValueDictionary[Hashable, threading.Semaphore] = WeakValueDictionary()
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        for_plan = loaded_for_plan()
        if for_plan and key in for_plan:
            return for_plan[key]
        with self._lock:
            maker = self._makers.setdefault(key, threading.Semaphore())
        with maker:
            with self._lock:
                known = self._values.get(key)
            if known and not known[1].has_changed():
                return known[0]
            with watching() as watch:
                value = make()
            if not watch.has_stand_ins:
                with self._lock:
                    self._values[key] = value, watch
            elif for_plan is not None:
                for_plan[key] = value
            return value


class ModelCache:
    def __init__(self) -> None:
        self._models, self._additions = OnceCache(MODELS_KEPT), OnceCache(ADDITIONS_KEPT)
        self._detectors = OnceCache(DETECTORS_KEPT)
        self._detections = OnceCache(DETECTIONS_KEPT)

    def model(self, options: Options) -> Model:
        """Without LoRAs."""
        files: dict[str, Any] = {name: getattr(options, name) for name in MODEL_FILES[1:]}
        settings: dict[str, Any] = {"prediction": options.prediction, "quantise": options.quantise}
        return self._models.get(
            (*map(file_version, options.model_files), *settings.values()),
            lambda: load_model(options.model, **files | settings),
        )

    def with_loras(self, model: Model, loras: Sequence[LoraUse]) -> Model:
        if not loras:
            return model
        return self._additions.get(
            ("loras", model, *((file_version(lora.name), *lora[1:]) for lora in loras)),
            lambda: model.with_loras(loras),
        )

    def with_ip_adapters(self, model: Model, options: Options) -> Model:
        adapters, encoders = options.ip_adapter, options.clip_vision
        if not adapters:
            return model
        return self._additions.get(
            ("ip-adapters", model, tuple(map(file_version, adapters)), tuple(map(file_version, encoders))),
            lambda: model.with_ip_adapters(adapters, encoders),
        )

    def detector(self, load: Callable[..., T], *paths: FileName) -> T:
        """What `load(*paths)` gives. Detectors hold their weights in memory, so fewer of them are kept."""
        return self._detectors.get((load, *map(file_version, paths)), lambda: load(*paths))

    def detected(self, key: Hashable, detect: Callable[[], T]) -> T:
        """What a detector found in a picture. `key` stands for both."""
        return self._detections.get(key, detect)

    def upscaler(self, name: FileName) -> Upscaler:
        return self._additions.get(("upscaler", file_version(name)), lambda: load_upscaler(name))

    def controlnet(self, name: FileName, model: Model) -> Hashable:
        return self._additions.get(("controlnet", model, file_version(name)), lambda: model.load_controlnet(name))

    def embedding(self, path: Path, model: Model) -> Any:
        return self._additions.get(("embedding", model, file_version(path)), lambda: model.load_embedding(path))
