"""Finds and opens the files for a name that the user gave, which is a file, a folder, a hub id or `demo`."""

from __future__ import annotations

import difflib
import json
import os
import re
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, TypeAlias

from sdnet.files import hub
from sdnet.files.addresses import HubReference, is_link
from sdnet.files.containers import SUFFIXES, is_lfs_pointer, open_shards
from sdnet.files.errors import ModelError, quoted, unreadable
from sdnet.files.hosts import without_secrets
from sdnet.files.listings import Listing, RemoteFile
from sdnet.files.tensors import TensorFile
from sdnet.files.unsupported import check_quantisation
from sdnet.text_files import as_text
from sdnet_proto.sizes import MIB

Name: TypeAlias = "str | os.PathLike[str]"
Settings = dict[str, Any]
# Given a pipeline's folders and its index, this returns the folders to read, each with whether it must hold weights.
PartsOf = Callable[[Collection[str], Settings | None], Mapping[str, bool]]

DEMO = "demo"
DEMO_FOLDER = Path(__file__).resolve().parent.parent / "data" / "demo"
INDEXES = ("model_index.json", "modular_model_index.json")  # of a diffusers pipeline, which may have both
SCHEDULER = "scheduler/scheduler_config.json"
MAX_CONFIG_BYTES = MIB
_MODELOPT_CONFIG = "hf_quant_config.json"  # it may be the only sign of how the weights beside it are packed
_UNSET = (None, [None, None])
_DENOISER_FOLDERS = ("unet", "transformer")
_ENCODER_FOLDERS = {"text_encoder", "text_encoder_2", "image_encoder"}  # transformers saves these as model.safetensors

# Libraries save weights under these names, each with its configuration file beside it.
_STANDARD = {
    "diffusion_pytorch_model": "config.json",
    "model": "config.json",
    "pytorch_model": "config.json",
    "adapter_model": "adapter_config.json",
    "pytorch_lora_weights": "",
    "learned_embeds": "",
}
_SHARD = re.compile(r"-(\d{5})-of-(\d{5})")
_TAESD_HALF = re.compile(r"(?<![a-z])(de|en)coder")


@dataclass(frozen=True, eq=False)
class Source:
    """One network's tensors, or a single-file checkpoint's, with the diffusers configuration if there is one."""

    shown: str  # what messages call it
    label: str
    file: TensorFile
    settings: Settings = field(default_factory=dict)
    # A denoiser that was given by itself takes these from the diffusers pipeline that it lies in.
    scheduler: Settings = field(default_factory=dict)
    index: Settings = field(default_factory=dict)


@dataclass(frozen=True)
class Folder:
    """A diffusers pipeline."""

    shown: str
    label: str
    parts: dict[str, Source]
    scheduler: Settings
    index: Settings = field(default_factory=dict)


def open_model(name: Name, parts_of: PartsOf) -> Source | Folder:
    shown, label, folder, files = _find(name, "model", partial(_choose_model, parts_of))
    if len({file.partition("/")[0] for file in files if "/" in file}) < 2 and not _index_among(files):
        return _open(shown, label, folder, files)
    parts = {}
    for part in sorted({file.partition("/")[0] for file in files if file.endswith(SUFFIXES)}):
        parts[part] = _open(f"{shown}/{part}", label, folder, [file for file in files if file.startswith(f"{part}/")])
    return Folder(shown, label, parts, read_settings(folder / SCHEDULER), _read_index(folder))


def files_to_download(listing: Listing, parts_of: PartsOf) -> list[RemoteFile]:
    """Return those of a repository's files that `open_model` reads. Only its index is fetched for this."""
    from sdnet.files.hub_transfer import choose_among, stand_in  # a model that is here needs none of that code

    choice = _HubChoice(HubReference(listing.title), listing.title, partial(_choose_model, parts_of))
    return choose_among(listing, choice, stand_in)


def is_cached(reference: HubReference, parts_of: PartsOf) -> bool:
    """Whether `open_model` would find all the files of this hub id without the network."""
    return hub.is_cached(reference, _HubChoice(reference, "", partial(_choose_model, parts_of)))


def open_part(name: Name, what: str, subfolders: str) -> Source:
    """Open one part of a model. In a pipeline it would be in one of `subfolders`, which spaces separate."""

    def choose(files: Collection[str], folder: Path | None) -> list[str]:
        for subfolder in subfolders.split():
            if inside := standard_weights(files, f"{subfolder}/", folder):
                return inside
        is_encoder = not _ENCODER_FOLDERS.isdisjoint(subfolders.split())
        return standard_weights(files, "", folder, is_encoder) or _only_file(files, what)

    return _open(*_find(name, what, choose))


def telling_names(name: Name) -> list[str]:
    """Return the names of a file, a folder or a hub id, without any suffix. The most specific comes first."""
    text = os.path.expanduser(name)
    reference = None if os.path.exists(text) else HubReference.parse(text)
    if reference:
        return [*filter(None, [PurePosixPath(reference.file).stem]), reference.repository.partition("/")[2]]
    path = Path(os.path.abspath(text))
    if _stem(path.name) in _STANDARD.keys() - {"model"} or path.suffix == ".json":  # a library chose that name
        path = path.parent
    if path.name in _DENOISER_FOLDERS:
        path = path.parent
    if path.parent.name == "snapshots":  # a hub's cache has OWNER--NAME/snapshots/COMMIT
        return [path.parent.parent.name.rpartition("--")[2]]
    return [path.stem if path.suffix.lower() in SUFFIXES else path.name]


def other_taesd_half(source: Source) -> Source | None:
    """The original TAESD is two files, `..._encoder` and `..._decoder`. Given one, this opens the other."""
    path = source.file.path
    other = path.with_name(_TAESD_HALF.sub(lambda half: "encoder" if half[1] == "de" else "decoder", path.name))
    if other == path or not other.is_file():
        return None
    return _open(str(other), source.label, other.parent, [other.name])


def read_settings(path: Path) -> Settings:
    """Read a JSON configuration. The result is empty if the file is absent."""
    try:
        if not path.is_file():
            return {}
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise ModelError(f"{path} is too large to be a configuration; the limit is {MAX_CONFIG_BYTES:,} bytes")
        with open(path, "rb") as file, as_text(file) as text:
            settings = json.load(text)
    except OSError as problem:
        raise unreadable(path, problem) from None
    except (ValueError, RecursionError):
        settings = None
    if not isinstance(settings, dict):
        raise ModelError(f"{path} is not a JSON object", remedy="restore it from where the model came from")
    return settings


def _open(shown: str, label: str, folder: Path, files: Sequence[str]) -> Source:
    paths = [folder / file for file in files if len(files) == 1 or not file.endswith(".json")]
    file = open_shards(paths)
    settings = _settings_beside(file)
    check_quantisation(file.path, settings)
    pipeline = _pipeline_around(file.path)
    if pipeline is None or file.path.absolute().parent.name not in _DENOISER_FOLDERS:
        return Source(shown, label, file, settings)
    label = pipeline.name if label in (*_DENOISER_FOLDERS, "model") else label
    return Source(shown, label, file, settings, read_settings(pipeline / SCHEDULER), _read_index(pipeline))


def has_standard_name(name: str) -> bool:
    """Whether a library chose this name for a file, which then has a configuration or further shards beside it."""
    return _stem(name) in _STANDARD or _SHARD.search(name) is not None


def settings_files_near(folder: Path) -> list[Path]:
    """The configurations that may be read with a file in this folder whose name is not a standard one."""
    above = Path(os.path.abspath(folder)).parent
    beside = [folder / name for name in ("config.json", _MODELOPT_CONFIG)]
    return list(filter(os.path.isfile, [*beside, *(above / name for name in (*INDEXES, SCHEDULER))]))


def _pipeline_around(path: Path) -> Path | None:
    """Return the diffusers pipeline that holds this file. Links are not followed, since a hub's cache uses them."""
    pipeline = Path(os.path.abspath(path)).parent.parent
    return pipeline if any(os.path.isfile(pipeline / name) for name in (*INDEXES, SCHEDULER)) else None


def _index_among(files: Collection[str]) -> str:
    return next((name for name in INDEXES if name in files), "")


def _read_index(pipeline: Path) -> Settings:
    return next(filter(None, (read_settings(pipeline / name) for name in INDEXES)), {})


def _settings_beside(file: TensorFile) -> Settings:
    """A folder of unrelated models may hold a stray config.json, so there must be a sign that it is this file's."""
    path = file.path
    stem = _stem(file.path.name)
    if stem in _STANDARD and stem != "model":
        return read_settings(path.with_name(_STANDARD[stem])) if _STANDARD[stem] else {}
    config = path.with_name("config.json")
    if _pipeline_around(path):
        return read_settings(config)
    if not os.path.isfile(config) or any(name.startswith("model.diffusion_model.") for name in file.tensors):
        return {}  # a whole checkpoint is often called model.safetensors too
    if stem == "model":
        return read_settings(config)
    with suppress(ModelError, OSError):
        settings = read_settings(config)
        stems = (_stem(name) for name in os.listdir(path.parent) if weight_files([name]))
        if settings.keys() & {"_class_name", "model_type"} and all(each in (stem, *_STANDARD) for each in stems):
            return settings
    return {}


def _find(name: Name, what: str, choose: hub.Chooser) -> tuple[str, str, Path, list[str]]:
    """Return the name for messages, the label for pictures, a folder, and the files in that folder to read."""
    text = os.fspath(name)
    if text == DEMO:
        return DEMO, DEMO, DEMO_FOLDER, _choose_in(DEMO_FOLDER, DEMO, choose)
    path = Path(os.path.expanduser(text))
    if text and os.path.isdir(path):
        return text.rstrip("/") or text, path.resolve().name, path, _choose_in(path, text, choose)
    if text and os.path.exists(path):
        if path.name in (*INDEXES, "config.json") or path.name.endswith(".index.json"):
            return _find(path.parent.absolute(), what, choose)
        standard = _stem(path.name) in _STANDARD and _stem(path.name) != "model"
        files = _shards_of(path.name, [p.name for p in path.parent.iterdir()]) if _SHARD.search(path.name) else []
        return text, path.absolute().parent.name if standard else path.stem, path.parent, files or [path.name]

    if is_link(text):
        raise link_refusal(text, what)
    reference = HubReference.parse(text)
    if reference is None or reference.repository.lower().endswith(SUFFIXES) or os.path.isdir(text.partition("/")[0]):
        raise not_found(what, text, path)

    choice = _HubChoice(reference, text, choose)
    folder, _ = hub.fetch(reference, choice)
    return text, text, folder, choice.chosen


@dataclass
class _HubChoice:
    """Chooses among a repository's files. A lone denoiser brings its pipeline's settings, which are not in `chosen`."""

    reference: HubReference
    shown: str
    choose: hub.Chooser
    chosen: list[str] = field(default_factory=list)

    def __call__(self, files: Collection[str], folder: Path | None) -> list[str]:
        if self.reference.file:
            self.chosen = named_file(self.reference, files)
        else:
            self.chosen = _chosen(self.shown, self.choose, files, folder, is_on_hub=True)
        is_denoiser = self.chosen[0].partition("/")[0] in _DENOISER_FOLDERS
        return [*self.chosen, *(name for name in (_index_among(files), SCHEDULER) if is_denoiser and name in files)]


def named_file(reference: HubReference, files: Collection[str]) -> list[str]:
    """Return the file that a hub id names, with its other shards and its configuration."""
    name = reference.file
    if name not in files:
        raise ModelError(f"{reference.repository} has no file {name}{listed(weight_files(files))}")
    configs = filter(None, (_STANDARD.get(_stem(name)), _MODELOPT_CONFIG))
    beside = [str(PurePosixPath(name).with_name(config)) for config in configs]
    return [*(_shards_of(name, files) if _SHARD.search(name) else [name]), *(each for each in beside if each in files)]


def _choose_in(folder: Path, shown: str, choose: hub.Chooser) -> list[str]:
    try:
        return _chosen(shown, choose, hub.files_in(folder), folder)
    except OSError as problem:
        raise unreadable(folder, problem) from None


def _chosen(
    shown: str, choose: hub.Chooser, files: Collection[str], folder: Path | None, is_on_hub: bool = False
) -> list[str]:
    try:
        return choose(files, folder)
    except UnsuitableFolder as error:
        problem = error.problem
        usage = problem.usage
        if is_on_hub and isinstance(error, _AmbiguousFolder):
            usage = f"run sdnet pull {shown}, which chooses for your devices, or {problem.remedy}"
        raise ModelError(f"{shown} ", *problem.cause, remedy=problem.remedy, usage=usage) from None


class UnsuitableFolder(ModelError):
    """A folder or a repository cannot be used. The cause has no subject, because the caller puts its name first."""


class _AmbiguousFolder(UnsuitableFolder):
    """It holds several quantisations of a model, or its parts as separate files."""

    def __init__(self, cause: str, names: Sequence[str]) -> None:
        super().__init__(cause, remedy=f"name one, as FOLDER/FILE or OWNER/NAME:FILE{listed(names)}")


def named_parts(index: Settings) -> set[str]:
    """A modular index adds to each part's library and class where the part is kept."""
    return {part for part, entry in index.items() if (entry[:2] if isinstance(entry, list) else entry) not in _UNSET}


def _choose_model(parts_of: PartsOf, files: Collection[str], folder: Path | None) -> list[str]:
    index_name = _index_among(files)
    unread = bool(index_name) and not (folder and (folder / index_name).is_file())
    if unread and index_name == INDEXES[1] and folder and (folder / "transformer").is_dir():
        index_name, unread = "", False  # a cache may have the model without its modular index
    folders = {file.partition("/")[0] for file in files if "/" in file}
    if unread and "transformer" in folders and "text_encoder_3" not in folders:
        return [index_name]  # many families have the same folders, though only SD 3 has three encoders
    index = read_settings(folder / index_name) if folder and index_name else {}
    parts = parts_of(folders, index if index_name else None)
    if not parts:
        return standard_weights(files, "", folder) or _only_file(files, "model")

    named = named_parts(index)
    if _is_cache(folder) and "scheduler" in named and SCHEDULER not in files:
        raise UnsuitableFolder(f"lacks {SCHEDULER}", remedy="download the whole model")
    chosen = [name for name in (index_name, SCHEDULER) if name in files]
    for part, needed in parts.items():
        weights = standard_weights(files, f"{part}/", folder)
        if not weights and (needed or (_is_cache(folder) and part in named)):
            raise _lacks_part(part, index)
        chosen += weights
    return chosen


def _lacks_part(part: str, index: Settings) -> UnsuitableFolder:
    cause = f"has no weights in its {part} folder"
    match index.get(part):
        case [_, _, {"pretrained_model_name_or_path": str(place)} | {"repo": str(place)}]:
            return UnsuitableFolder(f"{cause}, and its index takes them from {quoted(place)}", remedy="get them there")
    return UnsuitableFolder(cause, remedy="download the whole model")


def _is_cache(folder: Path | None) -> bool:
    """A hub's cache may hold part of a model, and the rest can be fetched."""
    return folder is not None and folder.parent.name == "snapshots"


def standard_weights(files: Collection[str], prefix: str, folder: Path | None, is_encoder: bool = False) -> list[str]:
    """Choose the best complete set of weights directly under `prefix`, with its configuration."""
    names = [file for file in weight_files(files) if file.startswith(prefix) and "/" not in file[len(prefix) :]]
    # Half precision halves a download. Of files that are here already, the plain one is what diffusers would read.
    variants = ("", "fp16", "bf16") if folder and not _is_cache(folder) else ("fp16", "bf16", "")

    def rank(name: str) -> tuple[bool, int, int]:
        path = PurePosixPath(_SHARD.sub("", name))
        variant = path.stem.partition(".")[2]
        pointer = folder is not None and is_lfs_pointer(folder / name)
        return pointer, variants.index(variant) if variant in variants else len(variants), SUFFIXES.index(path.suffix)

    stems = _STANDARD.keys() - (() if prefix or is_encoder else {"model"})  # which is a checkpoint's name too
    standard = (name for name in sorted(names) if _stem(name) in stems)
    best = min(standard, key=rank, default=None)
    if best is None:
        return []
    configs = [name for name in (prefix + _STANDARD[_stem(best)], prefix + _MODELOPT_CONFIG) if name in files]
    return [*(_shards_of(best, names) if _SHARD.search(best) else [best]), *configs]


def _shards_of(one: str, names: Collection[str]) -> list[str]:
    match = _SHARD.search(one)
    assert match is not None
    shards = [_SHARD.sub(f"-{number:05}-of-{match[2]}", one) for number in range(1, int(match[2]) + 1)]
    if missing := sorted(set(shards) - set(names)):
        raise ModelError(
            f"{one} is one of {len(shards)} shards, and {missing[0]} is missing", remedy="download them all"
        )
    return shards or [one]


def _only_file(files: Collection[str], what: str) -> list[str]:
    """Choose a folder's only model. Copies in several formats count as one, and so do the halves of a TAESD."""
    names = sorted((name for name in weight_files(files) if "/" not in name), key=_container_rank)
    if not names and (deeper := weight_files(files)):
        raise _AmbiguousFolder(f"holds no {what} of its own, but files in folders", deeper)
    if not names:
        raise UnsuitableFolder(f"holds no {what}")
    stems = {PurePosixPath(name).stem for name in names}
    if len({_TAESD_HALF.sub("", stem) for stem in stems}) > 1:
        raise _AmbiguousFolder("holds several files", names)
    return names[:1]


def _container_rank(name: str) -> tuple[int, str]:
    return SUFFIXES.index(PurePosixPath(name).suffix), name


def weight_files(files: Collection[str]) -> list[str]:
    """Keep the files of weights, except the `._` files that macOS leaves on other systems' disks."""
    return [file for file in files if file.endswith(SUFFIXES) and not PurePosixPath(file).name.startswith(".")]


def _stem(name: str) -> str:
    return _SHARD.sub("", PurePosixPath(name).name).partition(".")[0]


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return f" (it has {', '.join(map(quoted, sorted(names)[:8]))}{more})" if names else ""


def link_refusal(text: str, what: str) -> ModelError:
    link = without_secrets(text)
    whole = shlex.quote(text) if link == text else "LINK"
    return ModelError(
        f"{link} is a link, and the {what} must be downloaded first",
        remedy="download it into the models folder",
        usage=f"run sdnet pull {whole}",
    )


def not_found(
    what: str, name: str, path: Path, suffixes: tuple[str, ...] = SUFFIXES, forms: str = "a file, a folder"
) -> ModelError:
    """`forms` is what the user could have given, apart from a hub id."""
    cause = f"there is no {what} at {name or 'an empty name'}"
    if os.path.islink(path):
        return ModelError(f"{cause}: it is a link to a file that is gone")
    try:
        names = [each for each in os.listdir(path.parent) if each.lower().endswith(suffixes)]
    except (OSError, ValueError):
        names = []
    if close := difflib.get_close_matches(path.name[:200], names, n=1, cutoff=0.5):
        return ModelError(cause, remedy=f"did you mean {path.with_name(close[0])}?")
    return ModelError(cause, remedy=f"give {forms} or a hub id (OWNER/NAME)")
