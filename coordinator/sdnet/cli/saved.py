"""Saved defaults: a TOML file whose keys are flags. What is typed overrides them."""

from __future__ import annotations

import argparse
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sdnet.options import (
    FIELDS,
    MODEL_FILES,
    PRESET_OPTIONS,
    SIDES,
    UPSCALE_SIDES,
    Field,
    FieldKind,
    OptionError,
    Options,
    flag_of,
    known_option,
    replaced_upscale_options,
)
from sdnet.options.values import shown
from sdnet.text_files import as_text
from sdnet_proto.errors import SdnetError, error_from
from sdnet_proto.home import home

NAME = "defaults.toml"
VERSION = 1
# tomllib takes time and memory by the square of the number of dots in a key.
_MAX_CHARACTERS = 1 << 18
_MAX_DOTS = 3000
# Beside the flags of a picture, these may stand at the top of the file, for every command that has them.
_SHARED = ("worker", "threads", "max-memory", "max-alloc", "keep-warm", "models-dir")
# These cannot stand at the top of the file, and only `output` can stand under a command's name.
_NEVER = ("from", "mode", "output", "help", "no-defaults")
_OF_THE_MACHINE = {field.flag for field in FIELDS.values() if field.of_machine}
_OF_A_CONTROLNET = {field.flag for field in FIELDS.values() if field.is_control_column}
# Whether these are valid does not depend on what is typed, so an error in one is the file's.
_CHECKED_ALONE = {field.flag for field in FIELDS.values() if field.name not in SIDES} - _OF_A_CONTROLNET


def path() -> Path:
    return home() / NAME


def _text() -> str:
    if not os.path.isfile(path()):  # Reading a pipe might never end.
        raise ValueError("it is not an ordinary file")
    with open(path(), "rb") as file, as_text(file) as decoded:
        text = decoded.read(_MAX_CHARACTERS + 1)
    if len(text) > _MAX_CHARACTERS or text.count(".") > _MAX_DOTS:
        raise ValueError("it is too long")
    return text


def _read() -> dict[str, Any]:
    if not os.path.exists(path()):
        return {}
    import tomllib  # slow to import

    try:
        saved = tomllib.loads(_text())
    except (OSError, ValueError, RecursionError) as problem:
        raise SdnetError(
            f"{path()} cannot be read: {getattr(problem, 'strerror', problem)}. A line looks like steps = 30 or "
            "model = 'dreamy', and a Windows path takes single quotes; --no-defaults ignores the file"
        ) from None
    if saved.pop("version", VERSION) != VERSION:
        raise SdnetError(f"{path()} is for a newer sdnet; upgrade, or ignore it with --no-defaults")
    return saved


def words_for(command: str, commands: Sequence[str], flags: Mapping[str, argparse.Action]) -> list[str]:
    """The flags that the file gives a command. `flags` are those that the command has."""
    saved = _read()
    sections = {key: saved.pop(key) for key in commands if isinstance(saved.get(key), dict)}
    chosen: dict[str, Any] = {}
    for key, value in saved.items():
        if command == "upscale" and known_option(key) in UPSCALE_SIDES:  # That size is for pictures that are drawn.
            continue
        flag = _flag(key, flags)
        is_of_picture = flag in flags and flags[flag].dest == "given"
        if flag[2:] not in _NEVER and (flag[2:] in _SHARED or is_of_picture):
            if flag in flags:
                chosen[flag] = value
        elif "--prompt" in flags or (flag in flags and not known_option(key)):
            raise SdnetError(
                f"{path()}: {key[:80]!r} is not an option of a picture; a command's own flags go under its name, "
                "such as [generate] or [serve]"
            )
    for key, value in sections.get(command, {}).items():
        flag = _flag(key, flags)
        # Some of a command's own switches have a flag only for switching them off.
        is_known = flag in flags or f"--no-{flag[2:]}" in flags
        if not is_known or flag[2:] in set(_NEVER) - {"output"}:
            raise SdnetError(f"{path()}: [{command}] cannot set {key[:80]!r}; see 'sdnet {command} --help'")
        chosen[flag] = value
    return [word for flag, value in chosen.items() for word in _words(flag, value, flags)]


def _flag(key: str, flags: Mapping[str, argparse.Action]) -> str:
    spellings = (f"--{key.lstrip('-').lower().replace('_', '-')}", f"--{known_option(key) or key}".replace("_", "-"))
    return next((flag for flag in spellings if flag in flags), spellings[0])


def _field(flag: str) -> Field | None:
    return FIELDS.get(known_option(flag) or "")


def _words(flag: str, value: Any, flags: Mapping[str, argparse.Action]) -> list[str]:
    """One line of the file, as the words that would be typed for it."""
    if flag not in flags or flags[flag].nargs == 0:
        if not isinstance(value, bool):
            raise SdnetError(f"{path()}: {flag[2:]} must be true or false, without quotes")
        switch = flag if value else f"--no-{flag[2:]}"
        return [switch] if switch in flags else []
    if isinstance(value, dict):  # such as place = { unet = "phone" }
        entries = (f"{_word(flag, key)}={_word(flag, each)}" for key, each in value.items())
        return [f"{flag}={','.join(entries)}"]
    words = [_word(flag, each) for each in (value if isinstance(value, list) else [value])]
    field = _field(flag)
    if field and isinstance(field.default, tuple) and not field.repeats:  # One flag takes the whole list of sigmas.
        words = [",".join(words)]
    if flag.endswith("-dir"):  # A command may run anywhere, so a folder is relative to the file.
        words = [str(home() / os.path.expanduser(word)) for word in words]
    return [f"{flag}={word}" for word in words]


def _word(flag: str, value: Any) -> str:
    """The value as it would be typed. What could not be typed is refused here, since no flag's reader expects it."""
    if isinstance(value, dict | list):
        raise SdnetError(f"{path()}: {flag[2:]} has a list or a table where a text or a number should be")
    field = _field(flag)
    is_prompt = field is not None and field.kind is FieldKind.PROMPT
    try:
        word = str(value)
        is_usable = is_prompt or b"\0" not in os.fsencode(word)
    except ValueError:  # a number with thousands of digits, or a name that this system's encoding lacks
        is_usable = False
    if not is_usable:
        raise SdnetError(f"{path()}: {flag[2:]} cannot be {shown(value)}")
    return word


def still_valid(saved: Mapping[str, Any], typed: Mapping[str, Any]) -> dict[str, Any]:
    """The saved options of a picture that still hold beside the `typed` ones."""
    if "from" in typed:
        of_machine = {flag: value for flag, value in saved.items() if flag in _OF_THE_MACHINE}
        if str(of_machine.get("split")).strip().lower() == "patches":  # It would change the picture.
            del of_machine["split"]
        return of_machine
    ignored = {*typed, *map(flag_of, replaced_upscale_options(typed))}
    if "diffusion-model" in typed or ("model" in typed and saved.keys() & {"model", "diffusion-model"}):
        ignored.update(map(flag_of, MODEL_FILES))  # The saved VAE and encoders belong to the saved model.
    if "preset" in typed:
        ignored.update(map(flag_of, PRESET_OPTIONS))
    if "sampling-method" in typed and "scheduler" in saved:
        from sdnet.sampling import find_sampler  # imported late, since it brings in numpy

        _, schedule = find_sampler(typed["sampling-method"])
        if schedule:  # The sampler's name holds one, as "DPM++ 2M Karras" does.
            ignored.add("scheduler")
    if typed.keys() & {"steps", "scheduler"}:
        ignored.add("sigmas")
    if "control-net" in typed:
        ignored |= _OF_A_CONTROLNET
    kept = {flag: value for flag, value in saved.items() if flag not in ignored}
    try:
        Options.from_dict({flag: value for flag, value in kept.items() if flag in _CHECKED_ALONE})
    except OptionError as error:
        raise error_from(OptionError, error.problem, f"{path()}: ") from None
    return kept
