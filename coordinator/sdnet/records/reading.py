"""Reads a picture's record, of any version."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

from sdnet import pictures, values
from sdnet.option_parts import PROMPT_FILE_KINDS, NamedPicture
from sdnet.options import OptionError, Options, PictureSource, option_name
from sdnet.pictures import PictureError
from sdnet.records import kept_inputs
from sdnet.records.record import FOLDERS, PICTURES, PROMPTS, UNRECORDED
from sdnet.sampling import NO_PRESET
from sdnet.text import dialects

_HUB_ID = re.compile(r"[\w.-]+/.+")  # version 1 has every other path in full
_TEXT = values.text(values.MAX_PATH)


class RecordedFile(NamedTuple):
    name: str  # bare, or a hub id
    fingerprint: str | None = None  # version 1 has none
    size: int | None = None
    path: str | None = None  # where it lay, if that is known here
    is_hub_id: bool = False
    called: str = ""  # by the prompt

    @classmethod
    def named(cls, name: str) -> RecordedFile:
        """One of which the record says no more than its options do."""
        if _HUB_ID.fullmatch(name):
            return cls(name, is_hub_id=True)
        return cls(PureWindowsPath(name).name, path=name)


class Missing(NamedTuple):
    """An input picture that is neither in the record nor kept on this machine."""

    name: str


@dataclass
class Recorded:
    settings: dict[str, Any]  # by flag, without pictures and folders
    inputs: dict[str, list[Any]]  # by flag, each a picture, a `Missing`, or None for a ControlNet with none
    files: dict[str, list[RecordedFile | None]] = field(default_factory=dict)  # by flag, in the order of the options
    folders: dict[str, str] = field(default_factory=dict)  # by flag, if they are known here
    lists_embeddings: bool = True  # so any other textual inversion had no part in the picture
    lists_tags: bool = True  # so the prompt's LoRAs need no folder


def read_record(record: Mapping[str, Any], source: PictureSource, name: str, changes: Mapping[str, Any]) -> Recorded:
    """`source` is the picture that holds it, and `changes` are the flags given beside it."""
    try:
        # Input pictures are never named by a path, so that a picture from elsewhere cannot point at others here.
        barred = (*UNRECORDED, *map(option_name, (*PICTURES, *FOLDERS)))
        settings = {flag: value for flag, value in record["options"].items() if option_name(flag) not in barred}
        if record["version"] == 1:
            return _version_1(record, settings, None if "init-img" in changes else source, name)
        return _version_2(record, settings)
    except OptionError as problem:
        raise PictureError(f"{name} is from a newer sdnet: {problem}") from None
    except (KeyError, TypeError, AttributeError, ValueError):
        raise PictureError(f"the record of how {name} was drawn is damaged") from None


def _version_2(record: Mapping[str, Any], settings: dict[str, Any]) -> Recorded:
    locations = json.loads(kept_inputs.read(kept_inputs.LOCATIONS, record.get("locations")) or "{}")
    paths = locations.get("files", {})

    def file(entry: Mapping[str, Any], flag: str) -> RecordedFile:
        name, called = _TEXT(entry["name"]), _TEXT(entry["called"]) if flag in PROMPT_FILE_KINDS else ""
        fingerprint = entry.get("commit") or entry.get("fingerprint")
        fingerprint = _TEXT(fingerprint) if fingerprint else None
        if "commit" in entry and _HUB_ID.fullmatch(name):
            return RecordedFile(name, fingerprint, is_hub_id=True, called=called)
        path = paths.get(fingerprint or name)
        return RecordedFile(PureWindowsPath(name).name, fingerprint, entry.get("bytes"), path, called=called)

    def picture(entry: Mapping[str, Any]) -> NamedPicture | Missing:
        name = _TEXT(entry["name"])
        data = kept_inputs.read(kept_inputs.PICTURES, entry["fingerprint"]) or base64.b64decode(entry.get("data", ""))
        return NamedPicture(data, name) if data else Missing(name)

    files = {flag: [file(each, flag) if each else None for each in own] for flag, own in record["files"].items()}
    stored = {flag: own for flag, own in record["pictures"].items() if flag in PICTURES and own}
    inputs = {flag: [picture(each) if each else None for each in own] for flag, own in stored.items()}
    return Recorded(settings, inputs, files, locations.get("folders", {}))


def _version_1(
    record: Mapping[str, Any], settings: dict[str, Any], source: PictureSource | None, name: str
) -> Recorded:
    """It holds the input pictures, and the full paths of files and folders."""
    inputs: dict[str, list[Any]] = {}
    for flag in set(PICTURES).intersection(record["pictures"]):
        stored = record["pictures"][flag]
        if stored is None:  # too large to hold
            inputs[flag] = [Missing("")] * (len(settings["control-net"]) if flag == "control-image" else 1)
        elif stored:
            own = stored if isinstance(stored, list) else [stored]
            inputs[flag] = [base64.b64decode(each) if each else None for each in own]
    if "region" in record and source is not None and isinstance(part := inputs["init-img"][0], bytes):
        inputs["init-img"] = [_whole_picture(source, name, part, record["region"])]
    prompts = (str(settings.get(flag, "")) for flag in PROMPTS)
    if settings.get("lora") or dialects.meant_otherwise_at_first(*prompts):
        settings.setdefault("prompt-syntax", dialects.FIRST_RELEASE)  # the second release states it wherever it matters
    if "steps" in settings:  # what it assumed from a file's name is in its settings, and today more would be assumed
        settings.setdefault("preset", NO_PRESET)
    given = Options.from_dict({flag: record["options"][flag] for flag in FOLDERS if flag in record["options"]})
    folders = {flag: str(folder) for flag in FOLDERS if (folder := getattr(given, option_name(flag)))}
    had_no_embeddings = not folders.keys() & {"models-dir", "embd-dir"}
    return Recorded(settings, inputs, folders=folders, lists_embeddings=had_no_embeddings, lists_tags=False)


def _whole_picture(source: PictureSource, name: str, part: bytes, region: Mapping[str, Any]) -> Any:
    """Of a repair, the record holds only the region that was drawn. The rest is the picture's own."""
    whole, (left, top) = pictures.read_picture(source, alpha=True), region["corner"]
    if list(whole.size) != region["of"]:
        raise PictureError(
            f"{name} was resized after it was drawn; give the picture that it started from as --init-img"
        )
    whole.paste(pictures.read_picture(part, alpha=True), (left, top))
    return whole
