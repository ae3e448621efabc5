"""`--from`: the options that draw a picture again, whichever tool drew it."""

from __future__ import annotations

import json
import logging
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

from sdnet import pictures
from sdnet.foreign import comfyui, parameters
from sdnet.foreign.comfyui_nodes import WorkflowError
from sdnet.foreign.fields import Translation
from sdnet.lookup.files import KIND_OF_FLAG, KINDS, bare_name, is_built_in, is_read, with_files
from sdnet.lookup.fingerprints import Fingerprints
from sdnet.lookup.prompt_files import embeddings_on_offer, mentioned, pinned
from sdnet.option_parts import CONTROL_FLAGS, EMBEDDING, LORA_TAG, PROMPT_FILE_KINDS, PromptFile, flag_of, listed
from sdnet.options import OptionError, Options, PictureSource, option_name
from sdnet.pictures import Parameters, PictureError
from sdnet.pictures.metadata import MAX_PARAMETERS, read_texts
from sdnet.records.file_search import Finder
from sdnet.records.reading import Missing, Recorded, RecordedFile, read_record
from sdnet.records.record import PICTURES, PROMPTS
from sdnet.text import dialects, wildcards
from sdnet.text_files import as_text

log = logging.getLogger(__name__)

_SET_BY_PRESET = ("sampling-method", "scheduler", "steps", "cfg-scale", "eta", "sigmas")
_COLUMNS = (*PICTURES, *map(flag_of, (*CONTROL_FLAGS.values(), *KINDS)), "lora")
_OF_THE_INIT_IMAGE = ("width", "height", "only-masked", "only-masked-padding")
# By the text chunk that they write, or by a word in it.
_OTHER_TOOLS = {
    "invokeai_metadata": "InvokeAI",
    "sd-metadata": "InvokeAI",
    "fooocus_scheme": "Fooocus",
    "sui_image_params": "SwarmUI",
    "NovelAI": "NovelAI",
    "Draw Things": "Draw Things",
}


class Lack(NamedTuple):
    """A file that the picture was drawn from, and that this machine does not have."""

    flag: str
    name: str
    namesake: str | None = None  # a file of its name, with other contents


def options_from_picture(
    source: PictureSource,
    changes: Mapping[str, Any] | None = None,
    folders: Mapping[str, Any] | None = None,
) -> Options:
    """For a picture, a text file of parameters or a workflow, with `changes` as `Options.updated` takes them.

    `folders` are flags such as models-dir that say where to look, and are not meant to change a picture.
    """
    options, lacks = nearest_options(source, changes or {}, folders or {})
    if lacks:
        raise PictureError(_remedies(_name_of(source), lacks))
    return options


def nearest_options(
    source: PictureSource, changes: Mapping[str, Any], folders: Mapping[str, Any]
) -> tuple[Options, list[Lack]]:
    """As `options_from_picture`, but whatever is lacking stands in the options by its bare name."""
    changes = {flag_of(option_name(key)): value for key, value in changes.items()}
    folders = {flag: folder for flag, folder in folders.items() if flag not in changes}
    name = _name_of(source)
    texts, record = _read(source)
    if record is not None:
        return _from_record(read_record(record, source, name, changes), name, changes, folders)
    try:
        given = Finder(name, folders | changes).with_files(_translated(texts, name, changes))
    except (OptionError, WorkflowError) as problem:
        raise PictureError(f"the settings in {name} cannot be used: {problem}") from None
    return _options(given, name, changes).updated(folders | changes), []


def _name_of(source: PictureSource) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "the picture"


def _options(given: dict[str, Any], name: str, changes: Mapping[str, Any]) -> Options:
    given = given | {flag: wildcards.escaped(given[flag]) for flag in PROMPTS if isinstance(given.get(flag), str)}
    outdated = set(_outdated(given, changes))
    given = {flag: value for flag, value in given.items() if flag not in outdated}
    # A flag stands in before anything is checked, since it may be there to mend a setting.
    stand_ins = (flag for flag in changes if flag in given and (flag not in _COLUMNS or given[flag] is None))
    try:
        return Options.from_dict(given | {flag: changes[flag] for flag in stand_ins if flag not in PROMPTS})
    except OptionError as problem:
        raise PictureError(f"the settings in {name} cannot be used: {problem}") from None


def _from_record(
    recorded: Recorded, name: str, changes: dict[str, Any], folders: Mapping[str, Any]
) -> tuple[Options, list[Lack]]:
    changes = _with_control_images_placed(recorded, changes)
    drawn = _options(_settings(recorded, changes), name, changes)
    own_folders = {flag: folder for flag, folder in recorded.folders.items() if os.path.isdir(folder)}
    searched = {**folders, **own_folders, **changes}
    if not recorded.lists_embeddings and not searched.keys() & {"models-dir", "embd-dir"}:
        log.warning("the picture's folder of textual inversions is not here, so their names would be text")
    has_new_names = bool(changes.keys() & {*PROMPTS, "vary", *KIND_OF_FLAG}) or not recorded.lists_tags

    # Each file is only marked at first, so that none is looked for which a flag replaces.
    marked, files = _marked(drawn, recorded)
    options = _without_retyped_names(marked, changes).updated(searched if has_new_names else own_folders | changes)
    finders = [Finder(name, searched), Finder(name, {**folders, **changes})]
    fingerprints = Fingerprints(drawn)
    lacks = [
        Lack(flag, each.name)
        for flag, own in sorted(recorded.inputs.items(), key=lambda item: PICTURES.index(item[0]))
        for each in own
        if isinstance(each, Missing) and flag not in changes
    ]

    def found(flag: str, mark: str) -> str:
        if (file := files.get(mark)) is None:
            _compare(flag, mark, recorded, fingerprints)
            return mark
        namesake = None
        for finder in finders:
            path, is_same = finder.find_recorded(flag, file, fingerprints)
            if path and is_same:
                return path
            namesake = namesake or path
        lacks.append(Lack(flag, file.name, namesake))
        return namesake or file.name

    options = with_files(options, found)
    adds_embeddings = "embd-dir" in changes and EMBEDDING not in recorded.files
    if recorded.lists_embeddings and not adds_embeddings and not changes.keys() & {*PROMPTS, "vary"}:
        options = _without_new_embeddings(options, [options, options.updated(folders)])
    return options, lacks


def _settings(recorded: Recorded, changes: Mapping[str, Any]) -> dict[str, Any]:
    """With the input pictures. One that is missing stands there by its name."""
    given = dict(recorded.settings)
    for flag, own in recorded.inputs.items():
        named = [(each.name or flag) if isinstance(each, Missing) else each for each in own]
        given[flag] = named[0] if flag in ("init-img", "mask") else named
    is_another = changes.get("mask") and _is_another_start(recorded, changes.get("init-img"))
    if is_another or (given.get("only-masked") and changes.get("only-masked") is False):
        return {flag: value for flag, value in given.items() if flag not in _OF_THE_INIT_IMAGE}
    return given


def _is_another_start(recorded: Recorded, start: object) -> bool:
    """False where the user gives the picture's own init image again."""
    own = recorded.inputs.get("init-img", [None])[0]
    if start is None or isinstance(own, Missing):
        return False
    return not (isinstance(start, str | os.PathLike) and bare_name(os.fspath(start)) == getattr(own, "name", None))


def _with_control_images_placed(recorded: Recorded, changes: dict[str, Any]) -> dict[str, Any]:
    """Control images that are given again pass over the ControlNets that had none."""
    own, given = recorded.inputs.get("control-image", []), listed(changes.get("control-image") or [])
    if "control-net" in changes or not given or len(given) != sum(each is not None for each in own):
        return changes
    return changes | {"control-image": [None if each is None else given.pop(0) for each in own]}


def _marked(options: Options, recorded: Recorded) -> tuple[Options, dict[str, RecordedFile]]:
    """With a mark in place of each file's name, and the files by their marks."""
    entries = {flag: iter(own) for flag, own in recorded.files.items()}
    called = [(kind, file) for kind in PROMPT_FILE_KINDS for file in recorded.files.get(kind, ()) if file]
    files: dict[str, RecordedFile] = {}

    def mark(flag: str, name: str) -> str:
        file = next(entries.get(flag, iter(())), None)
        if not is_read(options, flag) or (file is None and is_built_in(name)):
            return name
        files[key := f"<file {len(files)}>"] = file or RecordedFile.named(name)
        return key

    options = replace(options, prompt_files=tuple(PromptFile(kind, file.called, "?") for kind, file in called))
    return with_files(options, mark), files


def _without_retyped_names(options: Options, changes: Mapping[str, Any]) -> Options:
    """A name in a prompt that is typed anew means what the folders hold now."""
    if not (retyped := changes.keys() & set(PROMPTS)):
        return options
    rest = options.updated(dict.fromkeys(retyped))
    kept = (each for each in options.prompt_files if mentioned([each.name.lower()], rest))
    return replace(options, prompt_files=tuple(kept))


def _compare(flag: str, given: str, recorded: Recorded, fingerprints: Fingerprints) -> None:
    """A flag may replace any file, but one of the recorded name was probably meant to be the same."""
    for file in filter(None, recorded.files.get(flag, ())):
        is_namesake = file.fingerprint and file.name == bare_name(given) and os.path.exists(given)
        if is_namesake and fingerprints.of(flag, given) != file.fingerprint:
            log.warning("%s holds other weights or settings than the picture was drawn with", given)


def _without_new_embeddings(options: Options, with_folders: list[Options]) -> Options:
    """A word that was only a word stays one, though a textual inversion now has its name."""
    new = {name for each in with_folders for name in embeddings_on_offer(each)} - pinned(options, EMBEDDING).keys()
    words = tuple(PromptFile(EMBEDDING, name, None) for name in mentioned(sorted(new), options))
    return replace(options, prompt_files=(*options.prompt_files, *words))


def _remedies(picture: str, lacks: list[Lack]) -> str:
    lines = []
    for flag, name, namesake in lacks:
        if flag in PICTURES:
            continue
        what = f"the {KIND_OF_FLAG[flag]} {name}"
        folder = {LORA_TAG: "--lora-model-dir", EMBEDDING: "--embd-dir"}.get(flag)
        if namesake:
            instead = "type the prompt that names it again" if folder else f"give it as --{flag}"
            lines.append(
                f"{picture} was drawn with {what}, and {namesake} now holds other weights or settings. Restore the "
                f"earlier version, or put it in --models-dir under any name. To draw with the present one, {instead}"
            )
        else:
            where = folder or f"--{flag} FILE"
            lines.append(f"{picture} was drawn with {what}; say where it is, with {where} or --models-dir")
    if again := [f"--{flag} {shlex.quote(name) if name else 'FILE'}" for flag, name, _ in lacks if flag in PICTURES]:
        lines.append(
            f"{picture} was drawn from pictures that this machine has not kept. Give them again: {' '.join(again)}"
        )
    return "\n".join(lines)


def _outdated(given: Mapping[str, Any], changes: Mapping[str, Any]) -> Iterator[str]:
    if "preset" in changes:
        yield from _SET_BY_PRESET
    if _has_another_model(given, changes):
        yield "preset"
    if "steps" in changes or "scheduler" in changes:
        yield "sigmas"
    if "prompt" in changes and given.get("prompt-syntax") == dialects.FIRST_RELEASE:
        yield "prompt-syntax"


def _has_another_model(given: Mapping[str, Any], changes: Mapping[str, Any]) -> bool:
    """False where the flag only says where the picture's own model is."""
    own, new = (each.get("diffusion-model") or each.get("model") for each in (given, changes))
    return bool(new) and PureWindowsPath(str(own)).stem != PureWindowsPath(str(new)).stem


def _read(source: PictureSource) -> tuple[dict[str, str], dict[str, Any] | None]:
    """Its texts by their names, and sdnet's own record."""
    try:
        text, record = pictures.read_metadata(source)
    except PictureError:
        text = _text_in(source)
        if text.lstrip().startswith("{") and '"inputs"' in text:
            return {"prompt": text}, None
        if re.search(r"\b(Steps|Seed): -?\d", text):
            return {"parameters": text}, None
        if text.strip() and str(source).lower().endswith((".txt", ".json")):
            raise PictureError(
                f"{source!s} holds neither a ComfyUI workflow nor a line such as 'Steps: 20, Seed: 1'; "
                "for a prompt alone, use --prompt-file"
            ) from None
        raise
    return {} if record else read_texts(source) | {"parameters": text or ""}, record


def _text_in(source: PictureSource) -> str:
    """Empty unless it is a text file."""
    with suppress(OSError, ValueError):
        if isinstance(source, str | os.PathLike) and os.path.isfile(source):
            with open(source, "rb") as file, as_text(file) as text:
                return text.read(8 * MAX_PARAMETERS).replace("\xa0", " ")  # as a web page has its spaces
    return ""


def _translated(texts: Mapping[str, str], name: str, changes: Mapping[str, Any]) -> Translation:
    is_json = texts["parameters"].lstrip().startswith('{"') if "parameters" in texts else True
    stated = Parameters.parse(texts.get("parameters", ""))
    is_comfy = "comfy" in stated.settings.get("Version", "").lower()  # its nodes that save for picture sites write both
    if stated.settings.keys() & {"Steps", "Seed"} and not (is_comfy and "prompt" in texts):
        return parameters.translate(stated, changes)
    if workflow := texts.get("prompt") or texts.get("workflow"):
        try:
            nodes = json.loads(workflow)
        except (ValueError, RecursionError):
            raise PictureError(f"the ComfyUI workflow in {name} is damaged") from None
        nodes = nodes.get("prompt", nodes) if isinstance(nodes, dict) else {}  # as it is posted to ComfyUI
        return comfyui.translate(nodes if isinstance(nodes, dict) else {}, changes)
    if stated.settings and not is_json:
        return parameters.translate(stated, changes)
    everything = " ".join((*texts, *texts.values()))
    if tool := next((tool for sign, tool in _OTHER_TOOLS.items() if sign in everything), None):
        raise PictureError(f"{name} was drawn by {tool}, whose settings sdnet does not read; give them as flags")
    raise PictureError(
        f"{name} does not say how it was drawn; editors and chat programs strip that. "
        "To start from its pixels, use --init-img"
    )
