"""Saved defaults: a TOML file whose keys are flags. What is typed overrides them."""

from __future__ import annotations

import argparse
import os
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from sdnet.option_parts import flag_of
from sdnet.options import MODEL_FILES, SIDES, OptionError, Options, known_option
from sdnet.text_files import as_text
from sdnet.values import shown
from sdnet_proto.errors import SdnetError
from sdnet_proto.home import home

NAME, VERSION = "defaults.toml", 1
# tomllib takes time and memory by the square of the number of dots in a key.
_MAX_CHARACTERS, _MAX_DOTS = 1 << 18, 3000
# Beside the flags of a picture, these may stand at the top of the file, for every command that has them.
_SHARED = ("worker", "threads", "max-memory", "max-alloc", "models-dir")
_NEVER = ("from", "mode", "output", "help", "no-defaults")
# These say where things are, and so also hold for a picture that --from draws again.
_OF_THE_MACHINE = ("place", "split", "failover", "no-failover", "conv-direct", "flash-attn")
_OF_THE_MODEL = tuple(map(flag_of, MODEL_FILES))
# These can be checked apart from what is typed.
_PLAIN = {flag_of(spec.name) for spec in fields(Options)} - set(map(flag_of, SIDES))
_OF_A_PRESET = ("sampling-method", "scheduler", "steps", "cfg-scale", "eta")


def path() -> Path:
    return home() / NAME


def _text() -> str:
    if not os.path.isfile(path()):  # reading a pipe might never end
        raise ValueError("it is not an ordinary file")
    with open(path(), "rb") as file, as_text(file) as decoded:
        text = decoded.read(_MAX_CHARACTERS + 1)
    if len(text) > _MAX_CHARACTERS or text.count(".") > _MAX_DOTS:
        raise ValueError("it is too long")
    return text


def _read() -> dict[str, Any]:
    if not os.path.exists(path()):
        return {}
    try:
        saved = tomllib.loads(_text())
    except (OSError, ValueError, RecursionError) as problem:
        raise SdnetError(
            f"{path()} cannot be read: {getattr(problem, 'strerror', problem)}. A line looks like steps = 30 or "
            "model = 'dreamy', and a Windows path takes single quotes; --no-defaults passes the file over"
        ) from None
    if saved.pop("version", VERSION) != VERSION:
        raise SdnetError(f"{path()} is for a newer sdnet; upgrade, or pass it over with --no-defaults")
    return saved


def words_for(command: str, commands: Sequence[str], flags: Mapping[str, argparse.Action]) -> list[str]:
    """The flags that the file gives a command. `flags` are those that the command has."""
    saved = _read()
    own = {key: saved.pop(key) for key in commands if isinstance(saved.get(key), dict)}.get(command, {})
    chosen: dict[str, Any] = {}
    for key, value in saved.items():
        flag = _flag(key, flags)
        is_shared = flag[2:] not in _NEVER and (flag[2:] in _SHARED or hasattr(_action(flag, flags), "key"))
        if is_shared and _action(flag, flags):
            chosen[flag] = value
        elif not is_shared and ("--prompt" in flags or (flag in flags and not known_option(key))):
            raise SdnetError(
                f"{path()}: {key[:80]!r} is not an option of a picture; a command's own flags go under its name, "
                "such as [generate] or [serve]"
            )
    for key, value in own.items():
        if not _action(flag := _flag(key, flags), flags) or flag[2:] in set(_NEVER) - {"output"}:
            raise SdnetError(f"{path()}: [{command}] cannot set {key[:80]!r}; see 'sdnet {command} --help'")
        chosen[flag] = value
    return [word for flag, value in chosen.items() for word in _words(flag, value, flags)]


def _flag(key: str, flags: Mapping[str, argparse.Action]) -> str:
    spellings = (f"--{key.lstrip('-').lower().replace('_', '-')}", f"--{known_option(key) or key}".replace("_", "-"))
    return next((flag for flag in spellings if flag in flags), spellings[0])


def _action(flag: str, flags: Mapping[str, argparse.Action]) -> argparse.Action | None:
    """Some switches, such as failover, have a flag only for switching them off."""
    return flags.get(flag) or flags.get(f"--no-{flag[2:]}")


def _words(flag: str, value: Any, flags: Mapping[str, argparse.Action]) -> Iterator[str]:
    if flag not in flags or flags[flag].nargs == 0:
        if not isinstance(value, bool):
            raise SdnetError(f"{path()}: {flag[2:]} must be true or false, without quotes")
        yield from {flag if value else f"--no-{flag[2:]}"} & flags.keys()
    elif isinstance(value, dict):  # such as place = { unet = "phone" }
        entries = (f"{_word(flag, key)}={_word(flag, each)}" for key, each in value.items())
        yield f"{flag}={','.join(entries)}"
    else:
        words = [_word(flag, each) for each in (value if isinstance(value, list) else [value])]
        for word in [",".join(words)] if flag.endswith("sigmas") else words:
            # A command may run anywhere, so a folder is relative to the file.
            yield f"{flag}={home() / os.path.expanduser(word) if flag.endswith('-dir') else word}"


def _word(flag: str, value: Any) -> str:
    """The value as it would be typed. What could not be typed is refused here, since no flag's reader expects it."""
    if isinstance(value, dict | list):
        raise SdnetError(f"{path()}: {flag[2:]} has a list or a table where a text or a number should be")
    try:
        word = str(value)
        is_usable = flag.endswith("prompt") or b"\0" not in os.fsencode(word)
    except ValueError:  # a number with thousands of digits, or a name that this system's encoding lacks
        is_usable = False
    if not is_usable:
        raise SdnetError(f"{path()}: {flag[2:]} cannot be {shown(value)}")
    return word


def beneath(typed: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """The saved options of a picture that still hold beside the `typed` ones."""
    if "from" in typed:
        return {flag: value for flag, value in saved.items() if flag in _OF_THE_MACHINE or flag.endswith("-dir")}
    gone = set(typed)
    if "diffusion-model" in typed or ("model" in typed and saved.keys() & {"model", "diffusion-model"}):
        gone.update(_OF_THE_MODEL)  # the saved files went with the saved model
    if "preset" in typed:
        gone.update(_OF_A_PRESET)
    if "sampling-method" in typed and "scheduler" in saved:
        from sdnet.sampling import find_sampler  # imported late, since it brings in numpy

        gone.update(["scheduler"] if find_sampler(typed["sampling-method"])[1] else [])  # as in "DPM++ 2M Karras"
    if typed.keys() & {"steps", "scheduler"}:
        gone.add("sigmas")
    if "control-net" in typed:
        gone.update(flag for flag in saved if flag.startswith("control-") or flag == "canny")
    kept = {flag: value for flag, value in saved.items() if flag not in gone}
    try:
        Options.from_dict({flag: value for flag, value in kept.items() if flag in _PLAIN})
    except OptionError as problem:
        raise OptionError(f"{path()}: {problem}") from None
    return kept
