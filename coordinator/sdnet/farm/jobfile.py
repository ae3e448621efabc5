"""Reads a job file lazily: a list of prompts, a CSV or JSON Lines, with any `generate` option on each row."""

from __future__ import annotations

import itertools
import json
import math
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sdnet.farm.jobfile_lines import MAX_LINE, Line, read_lines
from sdnet.farm.jobfile_table import Row, bare_column, find_header, is_note, option_for, table_rows
from sdnet.foreign import job_lines
from sdnet.options import MODEL_FILES, UPSCALE, UPSCALERS, OptionError, Options
from sdnet.series.axes import with_paths
from sdnet.text.dialects import COMMENT_LINE
from sdnet.values import shown
from sdnet_proto.errors import SdnetError

_HEAD_LINES = 20  # how far down the header may stand, not counting blank lines
_PATH_OPTIONS = (
    *(*MODEL_FILES, "ip_adapter", "clip_vision", "upscale_model", "hires_upscaler", "init_img", "mask"),
    *("lora_model_dir", "embd_dir", "upscalers_dir", "wildcards_dir", "models_dir"),
)
_SWITCHED_OFF = ("no-hires", "no-tiled", "no-only-masked", "no-pad-prompts", "no-discard-penultimate-sigma")
_PICTURE_LISTS = ("ref_image", "ip_adapter_image")
_UNSAFE_NAME = re.compile(r'[\x00-\x1f<>:"/\\|?*]|^\.|[. ]$|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)', re.IGNORECASE)
_NOTHING = re.compile(rf"\s*({COMMENT_LINE}|//|$)")
_AT_FIRST = "\0"  # the key under which a line's row holds itself as the first release read it
_BETWEEN_JSON_ITEMS = re.compile(r"[\s,]*")


@dataclass(frozen=True)
class Job:
    line: int
    options: Options
    output: str | None = None  # a plain file name, if the row chose one
    wildcards: Path | None = None  # the folder of that name beside the job file, if there is one
    at_first: Options | None = None  # as the first release read the row, if it read its quotes otherwise


@dataclass(frozen=True)
class BadRow:
    line: int
    message: str


def read_jobs(path: str | os.PathLike[str], defaults: Options) -> Iterator[Job | BadRow]:
    """Each row over `defaults`, in order. A problem with the whole file raises SdnetError."""
    path = Path(os.path.expanduser(path))
    named: dict[str, int] = {}
    line, folder = 0, path.absolute().parent
    wildcards = folder / "wildcards" if os.path.isdir(folder / "wildcards") else None
    for line, given in _rows(path):
        if isinstance(given, str):
            yield BadRow(line, given)
            continue
        try:
            job = _job(line, given, defaults, folder, wildcards)
        except OptionError as problem:
            yield BadRow(line, str(problem))
            continue
        # Windows and macOS take names that differ only in case for one file.
        if job.output and (first := named.setdefault(job.output.casefold(), line)) != line:
            yield BadRow(line, f"line {first} already writes {job.output}; give each row its own output")
        else:
            yield job
    if not line:
        raise SdnetError(f"{path} holds no jobs; write one prompt on each line, or rows under a 'prompt' heading")


def _rows(path: Path) -> Iterator[Row]:
    overlong: deque[int] = deque()

    def refused(before: float) -> Iterator[Row]:
        while overlong and overlong[0] < before:
            yield overlong.popleft(), f"is over {MAX_LINE:,} characters long; put each job on its own line"

    for row in _parsed_rows(path, read_lines(path, overlong.append)):
        yield from refused(row[0])
        yield row
    yield from refused(math.inf)


def _parsed_rows(path: Path, source: Iterator[Line]) -> Iterator[Row]:
    lines, again = itertools.tee(source)
    head = list(itertools.islice((line for line in again if line.text.strip(' \t\n,;"')), _HEAD_LINES))
    del again  # or the tee would keep every line for it
    suffix = path.suffix.lower()
    start = "".join(line.text for line in head if not _NOTHING.match(line.text)).lstrip()
    if re.match(r'\[\s*\{\s*"|\{\s*\n\s*"', start) or (suffix == ".json" and start.startswith("[")):
        return _json_document_rows(lines, path)
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\{\s*"[^"]*"\s*:', start):
        return _json_rows(lines)
    header = find_header(head)
    if suffix in (".csv", ".tsv") and head:
        if not (header := header or bare_column(head)):
            raise SdnetError(
                f"{path} has no header. Its first row must name the columns, such as prompt,seed,steps. "
                "If it is a plain list of prompts, rename it to end in .txt"
            )
        return table_rows(lines, header, str(path))
    # Excel's "Unicode Text" is a table in a .txt file. In a list of prompts, only a clear header makes one.
    if header and ("prompt" in header.options or (header.delimiter == "\t" and len(header.options) > 1)):
        return table_rows(lines, header, str(path))
    return _prompt_rows(lines)


def _meaningful(lines: Iterable[Line]) -> Iterator[Line]:
    return (Line(number, text.strip()) for number, text in lines if not _NOTHING.match(text))


def _prompt_rows(lines: Iterable[Line]) -> Iterator[Row]:
    for number, text in _meaningful(lines):
        yield number, _flags(text) if re.match(r"--[a-zA-Z]", text) else {"prompt": text}


def _flags(text: str) -> dict[str, object] | str:
    """A line such as --prompt "a red house" --steps 8, as A1111's 'prompts from file' takes them."""
    words, at_first = job_lines.words(text), job_lines.words(text, as_at_first=True)
    if words is None:
        return "a quote is never closed"
    return _given(words) | ({_AT_FIRST: _given(at_first)} if at_first and at_first != words else {})


def _given(words: list[str]) -> dict[str, object]:
    flags: list[tuple[str, list[str]]] = []
    for word in words:
        if word.startswith("--"):
            flag, equals, value = word[2:].partition("=")
            flags.append((flag, [value] if equals else []))
        else:
            flags[-1][1].append(word)
    given: dict[str, list[object]] = {}
    for flag, parts in flags:
        if flag in _SWITCHED_OFF and not parts:
            flag, parts = flag.removeprefix("no-"), ["off"]
        given.setdefault(flag, []).append(" ".join(parts) if parts else True)
    return {flag: repeats if len(repeats) > 1 else repeats[0] for flag, repeats in given.items()}


def _json_item(item: object) -> dict[str, object] | str:
    if isinstance(item, str):
        return {"prompt": item}
    if not isinstance(item, dict):
        return f'must be an object such as {{"prompt": "a red house"}}, not {shown(item)}'
    return {key: value for key, value in item.items() if value is not None and not is_note(key)}


def _json_rows(lines: Iterable[Line]) -> Iterator[Row]:
    for number, text in _meaningful(lines):
        try:
            yield number, _json_item(json.loads(text.removesuffix(","), strict=False))
        except (ValueError, RecursionError) as error:
            where = (
                f"{error.msg} at character {error.colno}" if isinstance(error, json.JSONDecodeError) else "too large"
            )
            yield number, f"is not JSON: {where}"


def _json_document_rows(lines: Iterable[Line], path: Path) -> Iterator[Row]:
    """An array, or objects spread over several lines. Unlike the other formats it is read whole."""
    text = "".join("\n" if _NOTHING.match(line.text) else line.text for line in lines).rstrip()
    if text.lstrip().startswith("["):
        text = text.replace("[", " ", 1).removesuffix("]")
    decoder, number, start, end = json.JSONDecoder(strict=False), 1, 0, 0
    while (gap := _BETWEEN_JSON_ITEMS.match(text, end)) and gap.end() < len(text):
        number, start = number + text.count("\n", start, gap.end()), gap.end()
        try:
            item, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "too large")
            raise SdnetError(f"{path}, line {getattr(error, 'lineno', number)} is not JSON: {cause}") from None
        yield number, _json_item(item)


def _job(line: int, row: dict[str, object], defaults: Options, folder: Path, wildcards: Path | None) -> Job:
    at_first = None
    if isinstance(first_row := row.pop(_AT_FIRST, None), dict):
        with suppress(OptionError):
            at_first = _job(line, first_row, defaults, folder, wildcards).options
    named = {option_for(key): value for key, value in row.items()}
    theirs = job_lines.translate(named, has_schedule=bool(defaults.scheduler) or "scheduler" in named)
    given = {option_for(key): value for key, value in (named | theirs).items() if key not in job_lines.FIELDS}
    output = _output_name(given.pop("output", None))
    options = defaults.updated(given)
    pictures = options.init_img or options.controls or options.ref_image or options.ip_adapter_image
    if not ("prompt" in given or options.prompt or pictures or options.vary or options.mode == UPSCALE):
        raise OptionError("has no prompt; fill it in, or give a default with --prompt")
    return Job(line, _with_paths_from(folder, options, given), output, wildcards, at_first)


def _output_name(value: object) -> str | None:
    if value is None or value == "":
        return None
    name = str(value)
    if (
        not isinstance(value, str | int)
        or _UNSAFE_NAME.search(name)
        or not name.isprintable()
        or len(name.encode()) > 200
    ):
        raise OptionError(f"output must be a plain file name such as house.png, with no folder, not {shown(value)}")
    return name if name.lower().endswith(".png") else f"{name}.png"


def _with_paths_from(folder: Path, options: Options, given: dict[str, object]) -> Options:
    """A row's paths are relative to the job file. A name that is not there is left alone: it may be a hub id."""

    def found(name: Any) -> Any:
        if not isinstance(name, str) or name in ("demo", *UPSCALERS):
            return name
        beside = (folder / spelling for spelling in (name, name.replace("\\", "/")))
        path = next((str(path) for path in beside if os.path.exists(path)), name)
        if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
            raise OptionError(f"{shown(name)} is a pipe or a device, which could hold up every other row; give a file")
        return path

    changes = {name: found(getattr(options, name)) for name in _PATH_OPTIONS if name in given}
    changes |= {name: list(map(found, getattr(options, name))) for name in _PICTURE_LISTS if name in given}
    if "vary" in given:
        changes["vary"] = [with_paths(axis, found) for axis in options.vary]
    if "lora" in given:
        changes["lora"] = [replace(lora, path=found(lora.path)) for lora in options.lora]
    for flag, part in (("control_net", "model"), ("control_image", "image")):
        if flag in given:
            units = changes.get("controls", options.controls)
            changes["controls"] = [replace(unit, **{part: found(getattr(unit, part))}) for unit in units]
    return replace(options, **changes) if changes else options
