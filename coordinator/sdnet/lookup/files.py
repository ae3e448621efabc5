"""Turns the bare names in `Options` into the files that they mean under --models-dir."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from sdnet.files.sources import DEMO
from sdnet.lookup import fingerprints
from sdnet.lookup.fingerprints import file_version as file_version
from sdnet.lookup.fingerprints import is_local as is_local
from sdnet.lookup.models_folder import ModelsFolder
from sdnet.option_parts import EMBEDDING, LORA_TAG, flag_of
from sdnet.options import DEFAULT_MODEL, UPSCALE, UPSCALERS, FileName, Options
from sdnet.series.axes import with_paths
from sdnet.text.files import existing_folder, named_files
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
KIND_OF_FLAG = {flag_of(name): kind for name, kind in KINDS.items()} | {
    "lora": "LoRA",
    "control-net": "ControlNet",
    LORA_TAG: "LoRA",
    EMBEDDING: "embedding",
}
FOLDERS = ("models_dir", "lora_model_dir", "embd_dir", "upscalers_dir", "wildcards_dir")
_HUB_ID = re.compile(r"[\w.-]+/[\w.-]+([@:].+)?")


def is_network(name: FileName | None) -> bool:
    return name is not None and name not in UPSCALERS


def find_upscaler(name: FileName, folder: FileName | None) -> FileName:
    """A bare name is looked for in --upscalers-dir, with or without its suffix."""
    if folder is None or not is_network(name) or os.path.exists(name):
        return name
    files = named_files(existing_folder(folder, "upscalers_dir")).items()
    wanted = os.fspath(name).casefold()
    matches = (
        path for known, path in files if wanted in (known.casefold(), path.stem.casefold(), path.name.casefold())
    )
    return os.fspath(next(matches, name))


def absolute_if_local(name: str) -> str:
    return os.path.abspath(name) if fingerprints.is_local(name) else name


def folder_of(options: Options) -> ModelsFolder:
    return ModelsFolder(Path(options.models_dir) if options.models_dir else None)


def with_wildcards_found(options: Options) -> Options:
    folder = None if options.wildcards_dir else folder_of(options).folder("wildcards")
    return replace(options, wildcards_dir=folder) if folder else options


def is_built_in(name: str) -> bool:
    return name in (DEMO, *UPSCALERS)


def bare_name(path: str) -> str:
    return os.path.basename(os.path.abspath(path))


def is_read(options: Options, flag: str) -> bool:
    """False for a flag whose file has no part in the picture."""
    if flag == "model":
        return options.mode != UPSCALE and not (options.diffusion_model and options.model == DEFAULT_MODEL)
    if flag == "hires-upscaler":
        return bool(options.hires or options.tiled)
    return flag != "clip-vision" or options.ip_adapter is not None


def with_files(options: Options, change: Callable[[str, str], str]) -> Options:
    """With each model file's name put through `change`, which is also given its key in `KIND_OF_FLAG`."""
    single: dict[str, Any] = {name: change(flag_of(name), file) for name in KINDS if (file := getattr(options, name))}
    return replace(
        options,
        **single,
        lora=tuple(replace(lora, path=change("lora", os.fspath(lora.path))) for lora in options.lora),
        controls=tuple(replace(unit, model=change("control-net", os.fspath(unit.model))) for unit in options.controls),
        prompt_files=tuple(
            each._replace(path=change(each.kind, each.path)) if each.path else each for each in options.prompt_files
        ),
    )


def files_in(options: Options) -> list[tuple[str, str]]:
    """Each model file that has a part in the picture, after its key in `KIND_OF_FLAG`."""
    found = []

    def add(flag: str, name: str) -> str:
        if is_read(options, flag) and not is_built_in(name):
            found.append((flag, name))
        return name

    with_files(options, add)
    return found


def with_absolute_paths(options: Options) -> Options:
    """For a process that runs in another folder. Hub ids and bare names stay as they are."""

    def absolute(name: str) -> str:
        return name if is_built_in(name) else absolute_if_local(name)

    folders: dict[str, Any] = {name: absolute(folder) for name in FOLDERS if (folder := getattr(options, name))}
    vary = tuple(with_paths(axis, absolute) for axis in options.vary)
    return replace(with_files(options, lambda _, name: absolute(name)), **folders, vary=vary)


def find_file(options: Options, flag: str, name: str) -> str:
    """In the folders that `options` give. A name that is a file from here stays that file."""
    if is_built_in(name) or name == DEFAULT_MODEL or os.path.exists(name) or os.path.isabs(name):
        return name
    if KIND_OF_FLAG[flag] == "upscaler" and (found := find_upscaler(name, options.upscalers_dir)) != name:
        return os.fspath(found)
    if options.models_dir is None:
        return name
    try:
        return _with_upscalers(options).find(KIND_OF_FLAG[flag], name)
    except SdnetError:
        if _HUB_ID.fullmatch(name):
            return name
        raise


def with_files_found(options: Options, complete: bool = True) -> Options:
    """`complete` finds a lone denoiser its encoder and VAE."""
    if options.models_dir is None and options.upscalers_dir is None:
        return options
    folder = _with_upscalers(options)
    options = with_files(options, partial(find_file, options))
    return _completed(options, folder) if complete and folder.root and options.mode != UPSCALE else options


def _with_upscalers(options: Options) -> ModelsFolder:
    root = Path(options.models_dir) if options.models_dir else None
    return ModelsFolder(root, flags=Options(upscalers_dir=options.upscalers_dir))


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
