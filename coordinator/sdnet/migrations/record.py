"""Turns the record and the parameters of a picture from an earlier release into today's form.

Release 0.1 wrote version 1 of the record, and so did release 0.2. It holds the input pictures themselves and the full
paths of files and folders, and no fingerprints. docs/formats.md describes both versions.
"""

from __future__ import annotations

import base64
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from sdnet import pictures
from sdnet.migrations.prompts import VERSION_1_SYNTAX, needs_version_1_syntax
from sdnet.options import Options, PictureSource, option_name
from sdnet.pictures import PictureError
from sdnet.sampling import NO_PRESET, SamplingError, find_sampler

# These are the flags as version 1 had them, so they do not follow the field table.
_PROMPTS = ("prompt", "negative-prompt", "hires-prompt", "hires-negative-prompt")
_FOLDERS = ("models-dir", "lora-model-dir", "embd-dir")


class MigratedRecord(NamedTuple):
    """A record in today's form, and what an earlier record says that today's form has no key for."""

    content: Mapping[str, Any]
    folders: Mapping[str, str]  # by flag; today they are kept on the machine that drew the picture
    lists_embeddings: bool = True  # whether `content` lists every textual inversion that was used
    lists_tags: bool = True  # whether it lists the file of every LoRA tag in the prompts


def migrate_record(record: Mapping[str, Any], picture: PictureSource | None, name: str) -> MigratedRecord:
    """`picture` holds the record, and messages call it `name`. Pass None if the user gives another init image.

    A damaged record raises KeyError, TypeError, AttributeError or ValueError.
    """
    if "control-net" in record["options"] and "preprocess" not in record["options"]:
        # Before release 0.3, a ControlNet took even a photo as it was.
        record = {**record, "options": {**record["options"], "preprocess": "none"}}
    if record["version"] != 1:
        return MigratedRecord(record, {})
    stored = record["options"]
    inputs = _inputs(record)
    if "region" in record and picture is not None and (entry := inputs["init-img"][0]) and entry["data"]:
        whole = _whole_picture(picture, name, base64.b64decode(entry["data"]), record["region"])
        inputs["init-img"] = [_entry(base64.b64encode(whole).decode())]
    checked = Options.from_dict({flag: stored[flag] for flag in _FOLDERS if flag in stored})
    folders = {flag: str(folder) for flag in _FOLDERS if (folder := getattr(checked, option_name(flag)))}
    # No file has an entry, so each is looked for at the path that the options give, and then by its name.
    content = {"options": _settings(stored), "files": {}, "pictures": inputs}
    could_use_embeddings = "models-dir" in folders or "embd-dir" in folders
    return MigratedRecord(content, folders, lists_embeddings=not could_use_embeddings, lists_tags=False)


def _settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    settings = dict(stored.items())
    prompts = (str(settings.get(flag, "")) for flag in _PROMPTS)
    if settings.get("lora") or needs_version_1_syntax(*prompts):
        # Release 0.2 stated the syntax wherever it mattered, so a record without it is from release 0.1.
        settings.setdefault("prompt-syntax", VERSION_1_SYNTAX)
    if "steps" in settings:
        # The settings hold all that was assumed from a file's name then. Today's presets would assume more.
        settings.setdefault("preset", NO_PRESET)
    return settings


def _inputs(record: Mapping[str, Any]) -> dict[str, list[dict[str, Any] | None]]:
    inputs: dict[str, list[dict[str, Any] | None]] = {}
    for flag, stored in record["pictures"].items():
        if stored is None:  # the pictures were too large to hold
            count = len(record["options"]["control-net"]) if flag == "control-image" else 1
            inputs[flag] = [_entry("") for _ in range(count)]
        elif stored:
            own = stored if isinstance(stored, list) else [stored]
            inputs[flag] = [_entry(data) if data else None for data in own]
    return inputs


def _entry(data: str) -> dict[str, Any]:
    return {"name": "", "fingerprint": None, "data": data}


def _whole_picture(picture: PictureSource, name: str, part: bytes, region: Mapping[str, Any]) -> bytes:
    """After inpainting, version 1 holds only the region that was drawn. The rest of the init image is unchanged."""
    whole = pictures.read_picture(picture, alpha=True)
    left, top = region["corner"]
    if list(whole.size) != region["of"]:
        raise PictureError(
            f"{name} was resized after it was drawn",
            field="init_img",
            remedy="give the picture that it started from",
            usage="give the picture that it started from as --init-img",
        )
    whole.paste(pictures.read_picture(part, alpha=True), (left, top))
    return pictures.encode_picture(whole)


def migrate_parameters(stated: Mapping[str, str], given: Mapping[str, Any]) -> dict[str, Any]:
    """The changes to the options `given`, which were read from the A1111 parameters `stated` that sdnet wrote.

    That text has no version, so an earlier release is recognised by the keys that it did not write.
    """
    changes: dict[str, Any] = {}
    if "prompt-syntax" not in given and needs_version_1_syntax(given["prompt"], given["negative-prompt"]):
        changes["prompt-syntax"] = VERSION_1_SYNTAX
    with suppress(SamplingError):
        sampler, _ = find_sampler(stated.get("Sampler", ""))
        if "SDE noise" not in stated and sampler.plain is not sampler:  # release 0.1 had no Brownian noise
            changes["sampling-method"] = sampler.plain.name
    return changes
