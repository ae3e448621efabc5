"""Reads the axes of a grid, each given as `--vary OPTION=A,B,C`, and words their labels."""

from __future__ import annotations

import csv
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple

from sdnet.options import values
from sdnet.options.fields import FieldKind, OptionError, flag_of
from sdnet.options.folders import pictures_in
from sdnet.options.options import FIELDS, field_names, option_name
from sdnet.options.parts import MAX_BATCH, Lora, split_lora
from sdnet.options.values import shown
from sdnet_proto.errors import Flag, error_from

VARY = Flag("vary")
REPLACE = "prompt_sr"  # A1111's Prompt S/R, which searches both prompts
PROMPTS = ("prompt", "negative_prompt")
PICTURES = field_names(FieldKind.PICTURE)
FILES = (*field_names(FieldKind.MODEL_FILE), *PICTURES)
_NUMBER = r"[+-]?(?:[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"
_RANGE = re.compile(rf"({_NUMBER}) ?[-–] ?({_NUMBER}) ?(?:\( ?({_NUMBER}) ?\)|\[ ?([0-9]{{1,20}}) ?\])?")
_COMMON_NAMES = ("model", "diffusion_pytorch_model", "pytorch_lora_weights")


class Axis(NamedTuple):
    name: str  # a key of `FIELDS`, or REPLACE
    entries: list[str]

    @property
    def flag(self) -> str:
        return "prompt" if self.name == REPLACE else flag_of(self.name)


@contextmanager
def errors_of_the_grid() -> Iterator[None]:
    """An error inside comes from a value in `vary`, so `vary` becomes its field, whichever option it names."""
    try:
        yield
    except OptionError as error:
        raise error_from(OptionError, error.problem, VARY, ": ", field=VARY.name) from None


def read_axis(text: str) -> Axis:
    """The axis with its entries as they were typed. No file is read."""
    key, equals, row = text.partition("=")
    if not equals:
        raise OptionError(VARY, f" takes OPTION=A,B,C, as in cfg-scale=3,5,7, not {shown(text)}")
    with errors_of_the_grid():
        name = REPLACE if re.sub(r"[\W_]", "", key.lower()) == "promptsr" else option_name(key)
    flag = flag_of(name)
    if name != REPLACE and not (name in FIELDS and FIELDS[name].can_vary):
        cause = (VARY, " cannot vary ", Flag(name), ", which is the same for a whole grid")
        raise OptionError(*cause, remedy="run once for each value")
    line = re.sub(r"[\r\n]+", " ", row)
    try:
        entries = next(csv.reader([line], skipinitialspace=True, strict=row.count('"') % 2 > 0))
    except csv.Error:
        raise OptionError(
            VARY, f" {flag}: a quote is never closed", remedy='inside quotes, write a quote as ""'
        ) from None
    entries = [entry.strip() for entry in entries if entry.strip() or name in (REPLACE, *PROMPTS)]
    if not any(entries):
        usage = "list them after the =, with commas between"
        raise OptionError(VARY, f" {flag} has no values", remedy="list them with commas between", usage=usage)
    return Axis(name, entries)


def is_unset(axis: Axis, entry: str) -> bool:
    """'none' leaves an option out, unless the word means something to it."""
    return entry.lower() in ("none", "default") and axis.name not in (REPLACE, *PROMPTS, "preset")


def spelt_out(axis: Axis) -> Axis:
    """The axis with its ranges turned into numbers, and its folders into pictures."""
    takes_ranges = axis.name in FIELDS and FIELDS[axis.name].annotation in ("int", "float")
    entries: list[str] = []
    for entry in axis.entries:
        if takes_ranges and (match := _RANGE.fullmatch(" ".join(entry.split()))):
            entries += _numbers(axis, match)
        elif axis.name in PICTURES and os.path.isdir(folder := os.path.expanduser(entry)):
            with errors_of_the_grid():
                entries += pictures_in(folder, axis.name)
        else:
            entries.append(entry)
        _check_count(axis, len(entries))
    return Axis(axis.name, entries)


def _check_count(axis: Axis, count: int) -> None:
    if count > MAX_BATCH:
        raise OptionError(VARY, f" {axis.flag} has {count:,} values, and a grid may have {MAX_BATCH:,} pictures")


def _numbers(axis: Axis, match: re.Match[str]) -> Iterator[str]:
    """The numbers of a range such as 1-5, 1-9 (+2) or 0-1 [5], as in A1111's X/Y/Z plot."""
    first, last = Fraction(match[1]), Fraction(match[2])
    typed_step, typed_count = match[3], match[4]
    if typed_count:
        count = int(typed_count)
        step = (last - first) / max(count - 1, 1)
    elif typed_step:
        step = Fraction(typed_step)
        count = (last - first) // step + 1 if step else 0
    else:
        step = Fraction(1 if first <= last else -1)
        count = int(abs(last - first)) + 1 if (last - first).denominator == 1 else 0
    if count < 1:
        raise OptionError(
            VARY,
            f" {axis.flag}: the range {shown(match[0])} does not reach its end",
            remedy="give a step, as in 0.2-0.8 (+0.2), or a count, as in 0.2-0.8 [4]",
        )
    _check_count(axis, count)
    rounds_down = typed_count and FIELDS[axis.name].annotation == "int"
    for index in range(count):
        number = first + step * index
        yield str(int(number)) if rounds_down else _decimal(number)


def _decimal(number: Fraction) -> str:
    return str(number.numerator) if number.denominator == 1 else repr(round(float(number), 8))


def _with_files(name: str, entry: str, change: Callable[[str], Any]) -> str:
    def one(file: str) -> str:
        path, weights = split_lora(file) if name == "lora" else (file, "")
        return f"{change(path)}{weights}"

    files = entry.split("|") if FIELDS[name].repeats else [entry]
    return "|".join(one(file.strip()) for file in files)


def with_paths(text: str, change: Callable[[str], Any]) -> str:
    """An axis with `change` made to the name of each file that it lists."""
    axis = read_axis(text)
    if axis.name not in FILES:
        return text
    entries = [entry if is_unset(axis, entry) else _with_files(axis.name, entry, change) for entry in axis.entries]
    return f"{axis.flag}={values.commas(entries)}"


def named_files(axis: Axis) -> set[str]:
    """The files that an axis of files lists."""
    found: set[str] = set()
    for entry in axis.entries:
        if not is_unset(axis, entry):
            _with_files(axis.name, entry, found.add)
    return found


def _with_folders(path: str, count: int) -> str:
    """The file's name with the last `count` folders of its path."""
    return "/".join(re.split(r"[/\\]", path.rstrip("/\\"))[-1 - count :])


def file_name(path: str) -> str:
    """The name without its folder, unless the name is so common that only the folder identifies the file."""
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
    return text.encode(errors="backslashreplace").decode()  # A file's name need not be valid Unicode.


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
