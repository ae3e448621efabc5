"""Turns the bare names in `Options` into the files that they mean in the models folders and `--upscalers-dir`."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from sdnet.files import hub
from sdnet.files.containers import SUFFIXES
from sdnet.files.sources import DEMO
from sdnet.lookup import fingerprints
from sdnet.lookup.catalogue import NotPulled
from sdnet.lookup.models_folder import ModelsFolder
from sdnet.lookup.pulls import pull_named
from sdnet.options import (
    DEFAULT_MODEL,
    FIELDS,
    FILE_KIND_OF,
    UPSCALE,
    UPSCALERS,
    FieldKind,
    FileName,
    NamedPicture,
    Options,
    PictureSource,
    field_names,
    files_of,
    flag_of,
    map_files,
)
from sdnet.options.axes import with_paths
from sdnet.text.files import existing_folder, named_files
from sdnet_proto.errors import SdnetError

log = logging.getLogger(__name__)

# Records, journals and the queue know a model file by its flag, or by "lora-tag" or "embedding" if a prompt names it.
KIND_OF_FLAG = {flag_of(name): kind for name, kind in FILE_KIND_OF.items()}
# The kinds of the options that hold a single model file, by field name.
KINDS = {name: FIELDS[name].file_kind for name in field_names(FieldKind.MODEL_FILE) if not FIELDS[name].repeats}
FOLDERS = field_names(FieldKind.FOLDER)
_NEEDS = {FIELDS[name].flag: FIELDS[name].needs for name in field_names(FieldKind.MODEL_FILE) if FIELDS[name].needs}
_HUB_ID = re.compile(r"[\w.-]+/[\w.-]+([@:].+)?")


def is_built_in(name: str) -> bool:
    """Whether the name is that of the demo model or of a resampling method, which need no file."""
    return name in (DEMO, *UPSCALERS)


def is_network(name: FileName | None) -> bool:
    """Whether an upscaler's name stands for a network, and not for a resampling method such as Lanczos."""
    return name is not None and name not in UPSCALERS


def bare_name(path: str) -> str:
    return os.path.basename(os.path.abspath(path))


def picture_name(source: PictureSource | None) -> str:
    """The bare name that the user knows an input picture by. It is empty for plain bytes or an image."""
    name = source.name if isinstance(source, NamedPicture) else source
    return bare_name(name) if name and isinstance(name, str) else ""


def absolute_if_local(name: str) -> str:
    return os.path.abspath(name) if fingerprints.is_local(name) else name


def is_read(options: Options, flag: str) -> bool:
    """Whether the model file of this flag or field takes part in the picture."""
    flag = flag_of(flag)
    if flag == "model":
        is_replaced = options.diffusion_model and options.model == DEFAULT_MODEL
        return options.mode != UPSCALE and not is_replaced
    if flag == "hires-upscaler":
        return bool(options.hires or options.tiled)
    return flag not in _NEEDS or bool(getattr(options, _NEEDS[flag]))


def with_files(options: Options, change: Callable[[str, str], str]) -> Options:
    """A copy in which each model file is replaced by `change(flag, name)`."""
    return map_files(options, FieldKind.MODEL_FILE, lambda field, name: change(flag_of(field), name))


def files_in(options: Options) -> list[tuple[str, str]]:
    """The flag and the name of each model file that takes part in the picture, without the built-in ones."""
    files = files_of(options, FieldKind.MODEL_FILE)
    return [(flag_of(field), name) for field, name in files if is_read(options, field) and not is_built_in(name)]


def with_absolute_paths(options: Options) -> Options:
    """Prepare the options for a process that runs in another folder. Hub ids and bare names stay as they are."""

    def absolute(name: str) -> str:
        return name if is_built_in(name) else absolute_if_local(name)

    for kind in (FieldKind.MODEL_FILE, FieldKind.FOLDER):
        options = map_files(options, kind, lambda _, name: absolute(name))
    return replace(options, vary=tuple(with_paths(axis, absolute) for axis in options.vary))


def folder_of(options: Options) -> ModelsFolder:
    return ModelsFolder(Path(options.models_dir) if options.models_dir else None)


def with_wildcards_found(options: Options) -> Options:
    """Without `--wildcards-dir`, the wildcard lists are those in the models folder, if it has any."""
    folder = None if options.wildcards_dir else folder_of(options).folder("wildcards")
    return replace(options, wildcards_dir=folder) if folder else options


def find_upscaler(name: FileName, folder: FileName | None) -> FileName:
    """Look for a bare name, with or without its suffix, in `--upscalers-dir`. A name that is not there is returned."""
    if folder is None or not is_network(name) or os.path.exists(name):
        return name
    wanted = os.fspath(name).casefold()
    for known, path in named_files(existing_folder(folder, "upscalers_dir")).items():
        if wanted in (known.casefold(), path.stem.casefold(), path.name.casefold()):
            return os.fspath(path)
    return os.fspath(name)


def find_file(options: Options, flag: str, name: str) -> str:
    """Look for a name in the folders that `options` give. A name that is already the path of a file stays as it is."""
    if is_built_in(name) or os.path.isabs(name) or holds_weights(name):
        return name
    kind = KIND_OF_FLAG[flag_of(flag)]
    if name == DEFAULT_MODEL:
        pull = pull_named(name, kind) if is_read(options, flag) else None
        return pull.main.path if pull else name
    if kind == "upscaler" and (found := find_upscaler(name, options.upscalers_dir)) != name:
        return os.fspath(found)
    try:
        return _folder_with_upscalers(options).find(kind, name)
    except SdnetError as error:
        is_for_loader = options.models_dir is None or _HUB_ID.fullmatch(name) or os.path.exists(name)
        if is_for_loader and not isinstance(error, NotPulled):
            return name  # loading downloads it, or says what is wrong with it
        field = flag.replace("-", "_")
        error.problem = replace(error.problem, field=field if field in FIELDS else "prompt")
        raise


def holds_weights(name: str) -> bool:
    """A folder of pictures may well have the name of the model that drew them."""
    if not os.path.isdir(name):
        return os.path.exists(name)
    return any(file.endswith(SUFFIXES) for file in hub.files_in(Path(name)))


def with_files_found(options: Options, complete: bool = True) -> Options:
    """Replace each bare name by its file. `complete` also adds the encoders and the VAE that the options lack."""
    folder = _folder_with_upscalers(options)
    found = with_files(options, lambda flag, name: find_file(options, flag, name))
    if complete and options.mode != UPSCALE:
        return _with_image_encoders(_with_companions(found, folder), folder)
    return found


def _folder_with_upscalers(options: Options) -> ModelsFolder:
    root = Path(options.models_dir) if options.models_dir else None
    return ModelsFolder(root, flags=Options(upscalers_dir=options.upscalers_dir) if options.upscalers_dir else None)


def _with_companions(options: Options, folder: ModelsFolder) -> Options:
    """Find the text encoder and the VAE of a lone denoiser."""
    found: dict[str, Any] = {}
    has_whole_model = options.diffusion_model and options.model != DEFAULT_MODEL
    if not (options.llm and options.vae) and not has_whole_model:
        with suppress(SdnetError):  # loading the file will say what is wrong with it
            found |= folder.companions(options.main_file, [])
    added = {name: path for name, path in found.items() if path and not getattr(options, name)}
    for name, path in added.items():
        log.debug("using %s as --%s", path, flag_of(name))
    return replace(options, **added) if added else options


def _with_image_encoders(options: Options, folder: ModelsFolder) -> Options:
    """Add an encoder for each IP-Adapter that needs one and that none of the given ones suits."""
    given = [os.fspath(encoder) for encoder in options.clip_vision]
    if not all(map(os.path.exists, given)):  # only a download could tell which adapters a hub id suits
        return options
    encoders = list(given)
    for adapter in filter(os.path.isfile, options.ip_adapter):
        found = folder.image_encoder_for(os.fspath(adapter), encoders)
        if found and not any(os.path.samefile(found, encoder) for encoder in encoders):
            log.debug("using %s as --clip_vision", found)
            encoders.append(found)
    return replace(options, clip_vision=tuple(encoders)) if encoders[len(given) :] else options
