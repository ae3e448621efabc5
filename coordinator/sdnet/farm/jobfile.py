"""Reads each row of a job file into `Options`. A row may set any option of `generate`."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sdnet.farm.jobfile_formats import BadRow, ColumnsRow, FlagsRow, option_for, read_rows
from sdnet.farm.manifest import JobFile
from sdnet.foreign import job_lines
from sdnet.lookup.files import is_built_in
from sdnet.options import FIELDS, UPSCALE, FieldKind, OptionError, Options, known_option, map_files, values
from sdnet.options.axes import with_paths
from sdnet.options.name_templates import field_key, fields_in, partly_filled
from sdnet_proto.errors import SdnetError

__all__ = ["BadRow", "JobRow", "read_jobs"]

_UNSAFE_NAME = re.compile(r'[\x00-\x1f<>:"/\\|?*]|^\.|[. ]$|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)', re.IGNORECASE)
_MAX_NAME_BYTES = 200

# A function that splits a line of flags into words. It gives None if a quote is never closed.
Splitter = Callable[[str], list[str] | None]


@dataclass(frozen=True)
class JobRow:
    line: int
    options: Options
    output: str | None = None  # the template of its name, with the user's columns filled in
    wildcards: Path | None = None  # the folder of that name beside the job file, if there is one
    source: tuple[_RowReader, FlagsRow] | None = None  # if the row is a line of flags
    columns: Mapping[str, str] = field(default_factory=dict)  # the user's own cells, by heading
    job_file: JobFile | None = None

    def reread(self, split: Splitter) -> Options:
        """The row's options if its flags are split into words by other rules of quoting."""
        if self.source is None:
            return self.options
        reader, flags = self.source
        return reader.read(flags, split).options


def read_jobs(path: str | os.PathLike[str], defaults: Options, name: str | None = None) -> Iterator[JobRow | BadRow]:
    """Each row applied over `defaults`, in order. A problem with the whole file raises `SdnetError`."""
    path = Path(os.path.expanduser(path))
    reader = _RowReader(path.absolute().parent, defaults, name)
    line_by_output: dict[str, int] = {}
    is_empty = True
    for raw in read_rows(path):
        is_empty = False
        try:
            row = raw if isinstance(raw, BadRow) else reader.read(raw)
        except OptionError as error:
            row = BadRow(raw.line, str(error))
        if isinstance(row, JobRow) and row.output and not fields_in(row.output):
            # Windows and macOS take names that differ only in case for one file.
            first = line_by_output.setdefault(row.output.casefold().removesuffix(".png"), row.line)
            if first != row.line:
                row = BadRow(row.line, f"line {first} already writes {row.output}; give each row its own output")
        yield row
    if is_empty:
        raise SdnetError(f"{path} holds no jobs; write one prompt on each line, or rows under a 'prompt' heading")


class _RowReader:
    """Reads the rows of a job file that is in `folder`."""

    def __init__(self, folder: Path, defaults: Options, name: str | None) -> None:
        self._name = name
        self._folder = folder
        self._defaults = defaults
        self._wildcards = folder / "wildcards" if os.path.isdir(folder / "wildcards") else None

    def read(self, raw: ColumnsRow | FlagsRow, split: Splitter = job_lines.words) -> JobRow:
        if isinstance(raw, FlagsRow):
            given = self._by_field(_flag_values(split(raw.text)))
            source = (self, raw)
        else:
            given = self._by_field(raw.values)
            source = None
        columns = {} if isinstance(raw, FlagsRow) else raw.columns
        output = _output_name(given.pop("output", None)) or self._name
        cells = {"line": str(raw.line)} | {field_key(heading): cell for heading, cell in columns.items()}
        output = output and partly_filled(output, cells)
        options = self._defaults.updated(given).sized_by(given)
        pictures = options.init_img or options.controls or options.ref_image or options.ip_adapter_image
        if not ("prompt" in given or options.prompt or pictures or options.vary or options.mode == UPSCALE):
            raise OptionError("has no prompt; fill it in, or give a default with --prompt")
        return JobRow(raw.line, self._with_paths_resolved(options, given), output, self._wildcards, source, columns)

    def _by_field(self, row: dict[str, object]) -> dict[str, object]:
        """Translate headings, flags and the names of A1111's "Prompts from file" into field names."""
        named = {option_for(key): value for key, value in row.items()}
        has_schedule = bool(self._defaults.scheduler) or "scheduler" in named
        named |= job_lines.translate(named, has_schedule=has_schedule)
        return {option_for(key): value for key, value in named.items() if key not in job_lines.FIELDS}

    def _with_paths_resolved(self, options: Options, given: dict[str, object]) -> Options:
        """The row's own paths are relative to the job file, unlike those of the defaults."""

        def resolved(name: str, value: Any) -> Any:
            return self._path(value) if name in given else value

        kinds = {FIELDS[name].kind for name in given if name in FIELDS}
        for kind in (FieldKind.MODEL_FILE, FieldKind.PICTURE, FieldKind.FOLDER):
            if kind in kinds:
                options = map_files(options, kind, resolved)
        if "vary" in given:
            options = replace(options, vary=tuple(with_paths(axis, self._path) for axis in options.vary))
        return options

    def _path(self, name: Any) -> Any:
        """A name that is not beside the job file is left alone, since it may be a hub id."""
        if not isinstance(name, str) or is_built_in(name):
            return name
        beside = (self._folder / spelling for spelling in (name, name.replace("\\", "/")))
        path = next((str(path) for path in beside if os.path.exists(path)), name)
        if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
            raise OptionError(
                f"{values.shown(name)} is a pipe or a device, which could hold up every other row", remedy="give a file"
            )
        return path


def _flag_values(words: list[str] | None) -> dict[str, object]:
    """A flag takes all words up to the next flag. One that is repeated gives a list."""
    if words is None:
        raise OptionError("a quote is never closed")
    flags: list[tuple[str, list[str]]] = []
    for word in words:
        if word.startswith("--"):
            flag, equals, value = word[2:].partition("=")
            flags.append((flag, [value] if equals else []))
        else:
            flags[-1][1].append(word)
    given: dict[str, list[object]] = {}
    for flag, parts in flags:
        if parts:
            given.setdefault(flag, []).append(" ".join(parts))
        elif _turns_off_a_switch(flag):
            given.setdefault(flag.removeprefix("no-"), []).append("off")
        else:
            given.setdefault(flag, []).append(True)
    return {flag: repeats if len(repeats) > 1 else repeats[0] for flag, repeats in given.items()}


def _turns_off_a_switch(flag: str) -> bool:
    """Whether the flag is one such as --no-hires."""
    if not flag.startswith("no-"):
        return False
    option = FIELDS.get(known_option(flag.removeprefix("no-")) or "")
    return option is not None and option.read is values.switch


def _output_name(value: object) -> str | None:
    if value is None or value == "":
        return None
    name = str(value)
    is_safe = name.isprintable() and not _UNSAFE_NAME.search(name) and len(name.encode()) <= _MAX_NAME_BYTES
    if not (isinstance(value, str | int) and is_safe):
        raise OptionError(
            f"output must be a plain file name such as house.png, with no folder, not {values.shown(value)}"
        )
    return name
