"""Turns the bare names in `Options` into the files that they mean under --models-dir."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from sdnet.files.sources import DEMO
from sdnet.options import DEFAULT_MODEL, UPSCALE, UPSCALERS, Options
from sdnet.pipeline.models_folder import ModelsFolder
from sdnet_proto.errors import SdnetError

log = logging.getLogger(__name__)

KINDS = {
    **dict.fromkeys(("model", "diffusion_model"), "model"),
    **dict.fromkeys(("llm", "llm_vision", "clip_l", "clip_g"), "text encoder"),
    **dict.fromkeys(("upscale_model", "hires_upscaler"), "upscaler"),
    "vae": "VAE",
    "taesd": "TAESD",
    "ip_adapter": "IP-Adapter",
    "clip_vision": "image encoder",
}
_HUB_ID = re.compile(r"[\w.-]+/[\w.-]+([@:].+)?")


def folder_of(options: Options) -> ModelsFolder:
    return ModelsFolder(Path(options.models_dir) if options.models_dir else None)


def with_wildcards_found(options: Options) -> Options:
    folder = None if options.wildcards_dir else folder_of(options).folder("wildcards")
    return replace(options, wildcards_dir=folder) if folder else options


def files_of(options: Options, found: Callable[[str, Any], Any]) -> dict[str, Any]:
    """The options that name files, each name put through `found` with its kind."""
    return {
        **{name: found(kind, getattr(options, name)) for name, kind in KINDS.items()},
        "lora": tuple(replace(lora, path=found("LoRA", lora.path)) for lora in options.lora),
        "controls": tuple(replace(unit, model=found("ControlNet", unit.model)) for unit in options.controls),
    }


def with_files_found(options: Options, complete: bool = True) -> Options:
    """A name that is a file from here stays that file. `complete` finds a lone denoiser its encoder and VAE."""
    if options.models_dir is None:
        return options
    folder = ModelsFolder(Path(options.models_dir), flags=Options(upscalers_dir=options.upscalers_dir))

    def found(kind: str, name: Any) -> Any:
        if name in (None, DEMO, DEFAULT_MODEL, *UPSCALERS) or os.path.exists(name) or os.path.isabs(name):
            return name
        try:
            return folder.find(kind, name)
        except SdnetError:
            if _HUB_ID.fullmatch(name):
                return name
            raise

    options = replace(options, **files_of(options, found))
    return _completed(options, folder) if complete and options.mode != UPSCALE else options


def _completed(options: Options, folder: ModelsFolder) -> Options:
    lacking: dict[str, Any] = {}
    if not (options.llm and options.vae) and not (options.diffusion_model and options.model != DEFAULT_MODEL):
        with suppress(SdnetError):  # loading says what is wrong with the file
            lacking |= folder.companions(options.main_file, [])
    if options.ip_adapter and not options.clip_vision and os.path.isfile(options.ip_adapter):
        lacking["clip_vision"] = folder.image_encoder_for(os.fspath(options.ip_adapter))
    lacking = {name: path for name, path in lacking.items() if path and not getattr(options, name)}
    for name, path in lacking.items():
        log.debug("using %s as --%s", path, name)
    return replace(options, **lacking)
