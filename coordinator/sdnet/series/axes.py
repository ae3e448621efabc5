"""Reads `--vary OPTION=A,B,C`."""

from __future__ import annotations

import csv
import dataclasses
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple

from sdnet import values
from sdnet.option_parts import split_lora
from sdnet.options import MAX_BATCH, MODEL_FILES, Lora, OptionError, Options, known_option, option_name
from sdnet.series.folders import pictures_in
from sdnet.values import shown

REPLACE = "prompt_sr"  # A1111's Prompt S/R, which searches both prompts
PROMPTS = ("prompt", "negative_prompt")
PICTURES = ("init_img", "mask", "control_image", "ref_image", "ip_adapter_image")
FILES = (*MODEL_FILES, *PICTURES, "lora", "control_net", "ip_adapter", "clip_vision", "upscale_model", "hires_upscaler")
_SEVERAL = ("lora", "control_net", "control_image", "ref_image", "ip_adapter_image")  # a value may be a|b
_FIXED = (
    *("output", "batch_count", "vary", "mode", "controls", "disable_image_metadata", "embed_inputs", "prompt_files"),
    *("place", "split", "failover", "no_failover", "conv_direct", "flash_attn"),
    *("wildcards_dir", "lora_model_dir", "embd_dir", "upscalers_dir", "models_dir"),
)
_TYPES = {spec.name: str(spec.type).removesuffix(" | None") for spec in dataclasses.fields(Options)}
_TYPES |= dict.fromkeys(("control_strength", "control_start", "control_end"), "float")
_NUMBER = r"[+-]?(?:[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"
_RANGE = re.compile(rf"({_NUMBER}) ?[-–] ?({_NUMBER}) ?(?:\( ?({_NUMBER}) ?\)|\[ ?([0-9]{{1,20}}) ?\])?")
_COMMON_NAMES = ("model", "diffusion_pytorch_model", "pytorch_lora_weights")


class Axis(NamedTuple):
    name: str  # a field of `Options`, a control flag or REPLACE
    entries: list[str]

    @property
    def flag(self) -> str:
        return "prompt" if self.name == REPLACE else self.name.replace("_", "-")


def read_axis(text: str) -> Axis:
    """With its entries as they were typed. No file is read."""
    key, equals, row = text.partition("=")
    if not equals:
        raise OptionError(f"--vary takes OPTION=A,B,C, as in cfg-scale=3,5,7, not {shown(text)}")
    try:
        name = REPLACE if re.sub(r"[\W_]", "", key.lower()) == "promptsr" else known_option(key) or option_name(key)
    except OptionError as problem:
        raise OptionError(f"--vary: {problem}") from None
    flag = name.replace("_", "-")
    if name in _FIXED:
        raise OptionError(f"--vary cannot vary --{flag}, which is the same for a whole grid; run once for each value")
    try:
        entries = next(csv.reader([re.sub(r"[\r\n]+", " ", row)], skipinitialspace=True, strict=row.count('"') % 2 > 0))
    except csv.Error:
        raise OptionError(f'--vary {flag}: a quote is never closed; inside quotes, write a quote as ""') from None
    entries = [entry.strip() for entry in entries if entry.strip() or name in (REPLACE, *PROMPTS)]
    if not any(entries):
        raise OptionError(f"--vary {flag} has no values; list them after the =, with commas between")
    return Axis(name, entries)


def is_unset(axis: Axis, entry: str) -> bool:
    """'none' leaves an option out, unless the word means something to it."""
    return entry.lower() in ("none", "default") and axis.name not in (REPLACE, *PROMPTS, "preset")


def spelt_out(axis: Axis) -> Axis:
    """Ranges become their numbers, and folders their pictures."""
    entries: list[str] = []
    for entry in axis.entries:
        if _TYPES.get(axis.name) in ("int", "float") and (match := _RANGE.fullmatch(" ".join(entry.split()))):
            entries += _numbers(axis, match)
        elif axis.name in PICTURES and os.path.isdir(folder := os.path.expanduser(entry)):
            entries += pictures_in(folder, axis.flag)
        else:
            entries.append(entry)
        _check_count(axis, len(entries))
    return Axis(axis.name, entries)


def _check_count(axis: Axis, count: int) -> None:
    if count > MAX_BATCH:
        raise OptionError(f"--vary {axis.flag} has {count:,} values, and a grid may have {MAX_BATCH:,} pictures")


def _numbers(axis: Axis, match: re.Match[str]) -> Iterator[str]:
    """1-5, 1-9 (+2) or 0-1 [5], as in A1111's X/Y/Z plot."""
    first, last = Fraction(match[1]), Fraction(match[2])
    if match[4]:
        count = int(match[4])
        step = (last - first) / max(count - 1, 1)
    else:
        step = Fraction(match[3]) if match[3] else Fraction(1 if first <= last else -1)
        count = (last - first) // step + 1 if step else 0
    if count < 1 or (not match[3] and not match[4] and (last - first).denominator > 1):
        raise OptionError(
            f"--vary {axis.flag}: the range {shown(match[0])} does not reach its end; "
            "give a step, as in 0.2-0.8 (+0.2), or a count, as in 0.2-0.8 [4]"
        )
    _check_count(axis, count)
    for index in range(count):
        number = first + step * index
        yield str(int(number)) if _TYPES[axis.name] == "int" and match[4] else _decimal(number)


def _decimal(number: Fraction) -> str:
    return str(number.numerator) if number.denominator == 1 else repr(round(float(number), 8))


def _with_files(name: str, entry: str, change: Callable[[str], Any]) -> str:
    def one(file: str) -> str:
        path, weights = split_lora(file) if name == "lora" else (file, "")
        return f"{change(path)}{weights}"

    return "|".join(one(file.strip()) for file in (entry.split("|") if name in _SEVERAL else [entry]))


def with_paths(text: str, change: Callable[[str], Any]) -> str:
    """An axis with `change` made to the name of each file that it lists."""
    axis = read_axis(text)
    if axis.name not in FILES:
        return text
    entries = [entry if is_unset(axis, entry) else _with_files(axis.name, entry, change) for entry in axis.entries]
    return f"{axis.flag}={values.commas(entries)}"


def named_files(axis: Axis) -> set[str]:
    """For an axis whose values are files."""
    found: set[str] = set()
    for entry in axis.entries:
        if not is_unset(axis, entry):
            _with_files(axis.name, entry, found.add)
    return found


def _with_folders(path: str, count: int) -> str:
    """Its name after its last `count` folders."""
    return "/".join(re.split(r"[/\\]", path.rstrip("/\\"))[-1 - count :])


def file_name(path: str) -> str:
    """Without its folder, unless only that tells it from others."""
    name = _with_folders(path, 0)
    return _with_folders(path, 1) if name.partition(".")[0] in _COMMON_NAMES else name


def label(name: str, value: object) -> str:
    """An option's value as a grid or a contact sheet shows it."""
    if isinstance(value, list | tuple):
        return " | ".join(label(name, each) for each in value)
    if value is None:
        return "none"
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    text = _with_files(name, str(value), file_name) if name in FILES and isinstance(value, str | Lora) else str(value)
    return text.encode(errors="backslashreplace").decode()  # a file's name may not be Unicode


def labels(axis: Axis) -> list[str]:
    """Labels are written into the grid, so a file shows only the folders that tell it from another of its name."""
    if axis.name not in FILES:
        return [label(axis.name, entry) for entry in axis.entries]
    paths = named_files(axis)

    @cache
    def names_with(count: int) -> Counter[str]:
        return Counter(_with_folders(path, count) for path in paths)

    def shortest(path: str) -> str:
        counts = range(len(re.findall(r"[/\\]", path)) + 1)
        unique = (count for count in counts if names_with(count)[_with_folders(path, count)] == 1)
        return _with_folders(path, next(unique, counts[-1]))

    entries = (entry if is_unset(axis, entry) else _with_files(axis.name, entry, shortest) for entry in axis.entries)
    return [label("", entry) for entry in entries]
