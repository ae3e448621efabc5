"""Keeps the last few models loaded.

The cluster knows a warm graph by the identity of its networks, so equal options must give the very same objects.
"""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from sdnet.families import Model, load_model
from sdnet.families.interface import LoraUse
from sdnet.families.upscalers import Upscaler, load_upscaler
from sdnet.files.integrity import Watch, watching
from sdnet.files.sources import DEMO
from sdnet.options import MODEL_FILES, FileName, Options

MODELS_KEPT, ADDITIONS_KEPT = 8, 32

T = TypeVar("T")


class _Slot:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.value: Any = None
        self.watch = Watch()


class Recent:
    """Each value is made once however many threads ask, and making one holds up no other.

    It is made again if a download or a converted tensor that it was loaded from has been damaged or deleted.
    """

    def __init__(self, limit: int) -> None:
        self._limit, self._lock = limit, threading.Lock()
        self._slots: OrderedDict[Hashable, _Slot] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            slot = self._slots.setdefault(key, _Slot())
            self._slots.move_to_end(key)
        with slot.lock:
            try:
                if slot.value is None or slot.watch.has_changed():
                    with watching() as watch:
                        slot.value = make()
                    slot.watch = watch
                return slot.value
            finally:
                with self._lock:
                    if slot.value is None:  # a mistyped name must not push a good model out
                        self._slots.pop(key, None)
                    while len(self._slots) > self._limit:
                        self._slots.popitem(last=False)


def is_local(name: FileName) -> bool:
    """False for a hub id, and for the built-in model even where a folder has its name."""
    return name != DEMO and os.path.exists(name)


def absolute_if_local(name: str) -> str:
    return os.path.abspath(name) if is_local(name) else name


def file_version(name: FileName | None) -> Hashable:
    """Changes when the file does, or a file of the diffusers folder, as a LoRA's does while it is trained."""
    if name is None or not is_local(name):
        return str(name)
    path, stamps = Path(name).absolute(), []
    for file in sorted([*path.glob("*.*"), *path.glob("*/*.*")]) if path.is_dir() else [path]:
        with suppress(OSError):
            status = file.stat()
            stamps.append((str(file), status.st_size, status.st_mtime_ns, status.st_ino))
    return tuple(stamps)


class Library:
    def __init__(self) -> None:
        self._models, self._additions = Recent(MODELS_KEPT), Recent(ADDITIONS_KEPT)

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

    def with_ip_adapter(self, model: Model, options: Options) -> Model:
        adapter, encoder = options.ip_adapter, options.clip_vision
        if adapter is None:
            return model
        return self._additions.get(
            ("ip-adapter", model, file_version(adapter), file_version(encoder)),
            lambda: model.with_ip_adapter(adapter, encoder),
        )

    def upscaler(self, name: FileName) -> Upscaler:
        return self._additions.get(("upscaler", file_version(name)), lambda: load_upscaler(name))

    def controlnet(self, name: FileName, model: Model) -> Hashable:
        return self._additions.get(("controlnet", model, file_version(name)), lambda: model.load_controlnet(name))

    def embedding(self, path: Path, model: Model) -> Any:
        return self._additions.get(("embedding", model, file_version(path)), lambda: model.load_embedding(path))
