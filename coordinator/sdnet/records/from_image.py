"""Works out the options that draw a picture again, whichever tool drew it. This is what `--from` does.

Throughout, `changes` are the flags that the user gives beside the picture, and they are keyed by flag.
"""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

from sdnet import pictures
from sdnet.context import warn
from sdnet.foreign import comfyui, parameters
from sdnet.foreign.comfyui_nodes import WorkflowError
from sdnet.foreign.fields import Translation
from sdnet.lookup.files import KIND_OF_FLAG, bare_name, is_built_in, is_read, with_files
from sdnet.lookup.fingerprints import Fingerprints
from sdnet.lookup.models_folder import FOLDER_OPTIONS
from sdnet.lookup.prompt_files import embeddings_on_offer, mentioned, pinned
from sdnet.migrations.prompts import VERSION_1_SYNTAX
from sdnet.options import (
    EMBEDDING,
    FIELDS,
    PRESET_OPTIONS,
    PROMPT_FILE_KINDS,
    OptionError,
    Options,
    PictureSource,
    PromptFile,
    flag_of,
    option_name,
)
from sdnet.options.serialise import from_json
from sdnet.options.values import listed
from sdnet.pictures import Parameters, PictureError
from sdnet.pictures.metadata import MAX_PARAMETERS, read_texts
from sdnet.records.file_search import FileSearch
from sdnet.records.record import PICTURES, PROMPTS, MissingPicture, RecordContents, RecordedFile, read_record
from sdnet.text import wildcards
from sdnet.text_files import as_text
from sdnet_proto.errors import Flag, SdnetError, error_from

# The recorded values of these are read first and changed afterwards, since a change can depend on them.
_CHANGED_AFTERWARDS = {*PICTURES, *KIND_OF_FLAG, *(field.flag for field in FIELDS.values() if field.is_control_column)}
# These were worked out from the init image and the mask, so they do not hold for another pair.
_OF_THE_INIT_IMAGE = ("width", "height", "only-masked", "only-masked-padding")
# Each tool is recognised by the name of the text chunk that it writes, or by a word in it.
_UNREAD_TOOLS = {
    "invokeai_metadata": "InvokeAI",
    "sd-metadata": "InvokeAI",
    "fooocus_scheme": "Fooocus",
    "sui_image_params": "SwarmUI",
    "NovelAI": "NovelAI",
    "Draw Things": "Draw Things",
}


class Lack(NamedTuple):
    """A model file or an input picture that the picture was drawn from, and that this machine does not have."""

    flag: str
    name: str
    namesake: str | None = None  # the path of a file that has its name and other contents


def options_from_picture(
    source: PictureSource,
    changes: Mapping[str, Any] | None = None,
    folders: Mapping[str, Any] | None = None,
) -> Options:
    """The options that draw `source` again. It is a picture, a text file of parameters or a ComfyUI workflow.

    `changes` are applied as `Options.updated` applies them. `folders` are flags such as models-dir that only say where
    to look for the picture's files.
    """
    options, lacks = nearest_options(source, changes or {}, folders or {})
    if lacks:
        raise _error_for(lacks, _name_of(source))
    return options


def nearest_options(
    source: PictureSource, changes: Mapping[str, Any], folders: Mapping[str, Any]
) -> tuple[Options, list[Lack]]:
    """As `options_from_picture`, but what this machine lacks is returned, and the options have its bare name."""
    changes = {flag_of(option_name(key)): value for key, value in changes.items()}
    folders = {flag: folder for flag, folder in folders.items() if flag not in changes}
    name = _name_of(source)
    texts, record = _read(source)
    if record is not None:
        recorded = read_record(record, None if "init-img" in changes else source, name)
        return _from_record(recorded, name, changes, folders)
    try:
        search = FileSearch(name, folders | changes)
        given = search.with_files(_translated(texts, name, changes))
    except (OptionError, WorkflowError) as error:
        raise _unusable(name, error) from None
    return _checked(given, name, changes).updated(folders | changes), []


def _name_of(source: PictureSource) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "the picture"


def _unusable(name: str, error: SdnetError) -> PictureError:
    return error_from(PictureError, error.problem, f"the settings in {name} cannot be used: ")


def _checked(given: Mapping[str, Any], name: str, changes: Mapping[str, Any]) -> Options:
    """Make options of a picture's settings. A change replaces a setting first, since it may be there to correct it."""
    outdated = set(_outdated(given, changes))
    settings = {}
    for flag, value in given.items():
        if flag in outdated:
            continue
        if flag in PROMPTS:  # a prompt was drawn as it is, so nothing in it is a wildcard
            settings[flag] = wildcards.escaped(value) if isinstance(value, str) else value
        elif flag in changes and (flag not in _CHANGED_AFTERWARDS or value is None):
            settings[flag] = changes[flag]
        else:
            settings[flag] = value
    try:
        return from_json(settings, load_picture=_picture_or_name)
    except OptionError as error:
        raise _unusable(name, error) from None


def _picture_or_name(field_name: str, picture: Any) -> Any:
    if isinstance(picture, MissingPicture):
        return picture.name or flag_of(field_name)
    return picture


def _outdated(given: Mapping[str, Any], changes: Mapping[str, Any]) -> Iterator[str]:
    """Yield the flags of the picture's settings that would work against the changes."""
    if "preset" in changes:
        yield from map(flag_of, PRESET_OPTIONS)
    if _has_another_model(given, changes):
        yield "preset"
    if "steps" in changes or "scheduler" in changes:
        yield "sigmas"
    if changes.keys() & {"steps", "sigmas", "preset", "patches"}:
        yield from ("exact-steps", "exact-at")
    if str(changes.get("split")).lower() in ("guidance", "layers", "tokens"):
        yield from ("patches", "exact-steps", "exact-at")
    if "prompt" in changes and given.get("prompt-syntax") == VERSION_1_SYNTAX:
        yield "prompt-syntax"


def _has_another_model(given: Mapping[str, Any], changes: Mapping[str, Any]) -> bool:
    """It is false if the change only says where the picture's own model is."""
    own = given.get("diffusion-model") or given.get("model")
    new = changes.get("diffusion-model") or changes.get("model")
    return bool(new) and PureWindowsPath(str(own)).stem != PureWindowsPath(str(new)).stem


def _from_record(
    recorded: RecordContents, name: str, changes: dict[str, Any], folders: Mapping[str, Any]
) -> tuple[Options, list[Lack]]:
    changes = _with_control_images_placed(recorded, changes)
    drawn = _checked(_settings(recorded, changes), name, changes)
    own_folders = {flag: folder for flag, folder in recorded.folders.items() if os.path.isdir(folder)}
    everywhere = {**folders, **own_folders, **changes}
    if not recorded.lists_embeddings and not everywhere.keys() & {"models-dir", "embd-dir"}:
        warn("the picture's folder of textual inversions is not here, so their names would be text")

    # Each file is only a placeholder until the changes are made, so that a file which they replace is not looked for.
    options, files = _with_placeholders(drawn, recorded)
    options = _without_retyped_names(options, changes)
    has_new_prompts = bool(changes.keys() & {*PROMPTS, "vary"})
    has_new_names = has_new_prompts or changes.keys() & KIND_OF_FLAG.keys() or not recorded.lists_tags
    options = options.updated(everywhere if has_new_names else own_folders | changes)

    searches = [FileSearch(name, everywhere), FileSearch(name, {**folders, **changes})]
    fingerprints = Fingerprints(drawn)
    lacks = _missing_pictures(recorded, changes)

    def find(flag: str, placeholder: str) -> str:
        if (file := files.get(placeholder)) is None:
            _warn_if_other_contents(flag, placeholder, recorded, fingerprints)
            return placeholder
        namesake = None
        for search in searches:
            path, is_same = search.find_recorded(flag, file, fingerprints)
            if path and is_same:
                return path
            namesake = namesake or path
        lacks.append(Lack(flag, file.name, namesake))
        return namesake or file.name

    options = with_files(options, find)
    adds_embeddings = "embd-dir" in changes and EMBEDDING not in recorded.files
    if recorded.lists_embeddings and not adds_embeddings and not has_new_prompts:
        options = _without_new_embeddings(options, folders)
    return options, lacks


def _settings(recorded: RecordContents, changes: Mapping[str, Any]) -> dict[str, Any]:
    """The recorded settings with the input pictures, in the form that the serialiser reads."""
    given = dict(recorded.settings)
    for flag, own in recorded.inputs.items():
        given[flag] = own if FIELDS[option_name(flag)].repeats else own[0]
    is_given_again = any(isinstance(each, MissingPicture) for each in given.get("control-image", ()))
    if "control-image" in changes and "preprocess" in given and not is_given_again:  # a photo may replace a ready map
        given["preprocess"] = ["auto" if kind == "none" else kind for kind in listed(given["preprocess"])]
    repairs_another = changes.get("mask") and _is_another_init_image(recorded, changes.get("init-img"))
    draws_the_whole = given.get("only-masked") and changes.get("only-masked") is False
    if repairs_another or draws_the_whole:
        return {flag: value for flag, value in given.items() if flag not in _OF_THE_INIT_IMAGE}
    return given


def _is_another_init_image(recorded: RecordContents, given: object) -> bool:
    """It is false if the user gives the picture's own init image again."""
    own = recorded.inputs.get("init-img", [None])[0]
    if given is None or isinstance(own, MissingPicture):
        return False
    if own is None or not isinstance(given, str | os.PathLike):
        return True
    return bare_name(os.fspath(given)) != own.name


def _with_control_images_placed(recorded: RecordContents, changes: dict[str, Any]) -> dict[str, Any]:
    """Control images that the user gives again go to the ControlNets that had one."""
    own = recorded.inputs.get("control-image", [])
    given = listed(changes.get("control-image") or [])
    if "control-net" in changes or not given or len(given) != sum(each is not None for each in own):
        return changes
    return changes | {"control-image": [None if each is None else given.pop(0) for each in own]}


def _missing_pictures(recorded: RecordContents, changes: Mapping[str, Any]) -> list[Lack]:
    lacks = []
    for flag, own in recorded.inputs.items():
        if flag not in changes:
            lacks += [Lack(flag, each.name) for each in own if isinstance(each, MissingPicture)]
    return lacks


def _with_placeholders(options: Options, recorded: RecordContents) -> tuple[Options, dict[str, RecordedFile]]:
    """Return the options with a placeholder for each model file's name, and the files by their placeholders."""
    entries = {flag: iter(own) for flag, own in recorded.files.items()}
    files: dict[str, RecordedFile] = {}

    def placeholder_for(flag: str, name: str) -> str:
        file = next(entries[flag], None) if flag in entries else None
        if not is_read(options, flag) or (file is None and is_built_in(name)):
            return name
        placeholder = f"<file {len(files)}>"
        files[placeholder] = file or RecordedFile.unlisted(name)
        return placeholder

    prompt_files = []
    for kind in PROMPT_FILE_KINDS:
        prompt_files += [PromptFile(kind, file.called, "?") for file in recorded.files.get(kind, ()) if file]
    return with_files(replace(options, prompt_files=tuple(prompt_files)), placeholder_for), files


def _without_retyped_names(options: Options, changes: Mapping[str, Any]) -> Options:
    """In a prompt that is typed again, the name of a LoRA or a textual inversion means what the folders hold now."""
    if not (retyped := changes.keys() & set(PROMPTS)):
        return options
    other_prompts = options.updated(dict.fromkeys(retyped))
    kept = (each for each in options.prompt_files if mentioned([each.name.lower()], other_prompts))
    return replace(options, prompt_files=tuple(kept))


def _warn_if_other_contents(flag: str, given: str, recorded: RecordContents, fingerprints: Fingerprints) -> None:
    """A change may replace any file. But a file that has the recorded name was probably meant to be the same one."""
    for file in filter(None, recorded.files.get(flag, ())):
        is_namesake = file.fingerprint and file.name == bare_name(given) and os.path.exists(given)
        if is_namesake and fingerprints.of(flag, given) != file.fingerprint:
            warn(f"{given} holds other weights or settings than the picture was drawn with")


def _without_new_embeddings(options: Options, folders: Mapping[str, Any]) -> Options:
    """A plain word of the prompt stays a plain word, even if a textual inversion of that name has been added since."""
    on_offer = embeddings_on_offer(options).keys() | embeddings_on_offer(options.updated(folders)).keys()
    new = on_offer - pinned(options, EMBEDDING).keys()
    words = tuple(PromptFile(EMBEDDING, name, None) for name in mentioned(sorted(new), options))
    return replace(options, prompt_files=(*options.prompt_files, *words))


def _error_for(lacks: list[Lack], picture: str) -> PictureError:
    """The message has one line for each model file, and one for all the input pictures."""
    lines = [_line_for_file(lack, picture) for lack in lacks if lack.flag not in PICTURES]
    if inputs := [lack for lack in lacks if lack.flag in PICTURES]:
        line: list[str | Flag] = [f"{picture} was drawn from pictures that this machine has not kept. Give them again:"]
        for lack in inputs:
            line += [" ", Flag(option_name(lack.flag)), " ", shlex.quote(lack.name) if lack.name else "FILE"]
        lines.append(line)
    parts = [part for line in lines for part in ("\n", *line)]
    first = lacks[0].flag
    return PictureError(*parts[1:], field="prompt" if first in PROMPT_FILE_KINDS else option_name(first))


def _line_for_file(lack: Lack, picture: str) -> list[str | Flag]:
    kind = KIND_OF_FLAG[lack.flag]
    start = f"{picture} was drawn with the {kind} {lack.name}"
    models_dir = Flag("models_dir")
    where: list[str | Flag]
    instead: list[str | Flag]
    if lack.flag in PROMPT_FILE_KINDS:
        where = [Flag(FOLDER_OPTIONS[kind])]
        instead = ["type the prompt that names it again"]
    else:
        option = Flag(option_name(lack.flag))
        where = [option, " FILE"]
        instead = ["give it as ", option]
    if not lack.namesake:
        return [f"{start}; say where it is, with ", *where, " or ", models_dir]
    return [
        f"{start}, and {lack.namesake} now holds other weights or settings. Restore the earlier version, or put it in ",
        models_dir,
        " under any name. To draw with the present one, ",
        *instead,
    ]


def _read(source: PictureSource) -> tuple[dict[str, str], dict[str, Any] | None]:
    """Return the texts that other tools store, by their names, and sdnet's own record if there is one."""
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
                f"{source!s} holds neither a ComfyUI workflow nor a line such as 'Steps: 20, Seed: 1'",
                usage="for a prompt alone, use --prompt-file",
            ) from None
        raise
    if record:
        return {}, record
    return read_texts(source) | {"parameters": text or ""}, None


def _text_in(source: PictureSource) -> str:
    """The contents of a text file. For any other source it is empty."""
    with suppress(OSError, ValueError):
        if isinstance(source, str | os.PathLike) and os.path.isfile(source):
            with open(source, "rb") as file, as_text(file) as text:
                # Text that was copied from a web page has no-break spaces.
                return text.read(8 * MAX_PARAMETERS).replace("\xa0", " ")
    return ""


def _translated(texts: Mapping[str, str], name: str, changes: Mapping[str, Any]) -> Translation:
    text = texts.get("parameters", "")
    stated = Parameters.parse(text)
    # ComfyUI's nodes that save for picture sites write parameters beside the workflow, and the workflow says more.
    prefers_workflow = "comfy" in stated.settings.get("Version", "").lower() and "prompt" in texts
    if stated.settings.keys() & {"Steps", "Seed"} and not prefers_workflow:
        return parameters.translate(stated, changes)
    if workflow := texts.get("prompt") or texts.get("workflow"):
        editors = {}
        with suppress(PictureError):  # it only adds the files' addresses
            editors = _nodes_of(texts.get("workflow", "{}"), name)
        return comfyui.translate(_nodes_of(workflow, name), changes, editors)
    if stated.settings and not text.lstrip().startswith('{"'):
        return parameters.translate(stated, changes)
    everything = " ".join((*texts, *texts.values()))
    for sign, tool in _UNREAD_TOOLS.items():
        if sign in everything:
            raise PictureError(
                f"{name} was drawn by {tool}, whose settings sdnet does not read", usage="give them as flags"
            )
    raise PictureError(
        f"{name} does not say how it was drawn; editors and chat programs strip that. To start from its pixels, use ",
        Flag("init_img"),
    )


def _nodes_of(workflow: str, name: str) -> dict[str, Any]:
    try:
        nodes = json.loads(workflow)
    except (ValueError, RecursionError):
        raise PictureError(f"the ComfyUI workflow in {name} is damaged") from None
    if isinstance(nodes, dict):
        nodes = nodes.get("prompt", nodes)  # a request to ComfyUI's API has the nodes under this key
    return nodes if isinstance(nodes, dict) else {}
