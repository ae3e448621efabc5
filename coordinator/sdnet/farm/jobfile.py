"""Reads each row of a job file into `Options`. A row may set any option of `generate`."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sdnet.context import warn
from sdnet.farm.columns import Columns, UnknownColumn, column_key, path_fields, prompt_fields
from sdnet.farm.headings import EVERYDAY_OPTIONS, check_key, how_to_mark, is_note, known, option_for
from sdnet.farm.jobfile_formats import BadRow, ColumnsRow, FlagsRow, Table, read_rows
from sdnet.farm.manifest_entry import JobFile
from sdnet.farm.row_names import TakenNames, checked_name, is_built_in_field, name_template
from sdnet.foreign import job_lines
from sdnet.lookup.files import is_built_in
from sdnet.options import (
    FIELDS,
    PROMPT_OPTIONS,
    UPSCALE,
    FieldKind,
    OptionError,
    Options,
    field_names,
    files_of,
    flag_of,
    known_option,
    map_files,
    values,
)
from sdnet.options.axes import with_paths
from sdnet.options.name_templates import fields_in
from sdnet_proto.errors import Flag, SdnetError

__all__ = ["BadRow", "JobRow", "read_jobs"]

_PICTURE_OPTIONS = field_names(FieldKind.PICTURE)
_UNIT_OF_LENGTH = re.compile(r"\((?:[mc]?m|in|inch|inches|ft)\)", re.IGNORECASE)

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
    doubtful: Mapping[str, str] = field(default_factory=dict)  # by option, the headings that may be the user's own

    def reread(self, split: Splitter) -> Options:
        """The row's options if its flags are split into words by other rules of quoting."""
        if self.source is None:
            return self.options
        reader, flags = self.source
        return reader.read(flags, split).options

    def advice(self, error: BaseException) -> str:
        """What to add to an error's message, if a column such as Model may have been taken for an option by mistake."""
        return _advice(error, self.doubtful)


def _advice(error: BaseException, doubtful: Mapping[str, str]) -> str:
    heading = doubtful.get(error.problem.field) if isinstance(error, SdnetError) else None
    return f"; {how_to_mark(heading)}" if heading else ""


def read_jobs(path: str | os.PathLike[str], defaults: Options, name: str | None = None) -> Iterator[JobRow | BadRow]:
    """Each row applied over `defaults`, in order. A problem with the whole file raises `SdnetError`.

    `name` is the template for the rows that have no `output`.
    """
    path = Path(os.path.expanduser(path))
    reader = _RowReader(path, defaults, name)
    is_empty = True
    with closing(TakenNames()) as names:
        for raw in read_rows(path, reader.wanted):
            is_empty = False
            yield raw if isinstance(raw, BadRow) else reader.row(raw, names)
    if is_empty:
        raise SdnetError(f"{path} holds no jobs; write one prompt on each line, or rows under a 'prompt' heading")


@dataclass
class _Cells:
    """A row's cells, parted into those that set options and the user's own."""

    table: Table | None
    given: dict[str, object] = field(default_factory=dict)  # by heading; None keeps the default
    own: dict[str, str] = field(default_factory=dict)

    @property
    def doubtful(self) -> dict[str, str]:
        headings = (heading for heading, value in self.given.items() if value is not None)
        return {name: heading for heading in headings if (name := known(heading)) and name in EVERYDAY_OPTIONS}


def _fields_of(name: str | None, value: object) -> list[str]:
    """What the value of a prompt or of a picture's path has in braces."""
    if name in PROMPT_OPTIONS:
        return prompt_fields(str(value))
    return path_fields(str(value)) if name in _PICTURE_OPTIONS and isinstance(value, str | list) else []


def _as_text(value: object) -> str:
    """A JSON value as a cell would hold it."""
    text = value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)
    return text.encode(errors="replace").decode()


class _RowReader:
    def __init__(self, path: Path, defaults: Options, name: str | None) -> None:
        self._file = path
        self._folder = path.absolute().parent
        self._defaults = defaults
        self._name = checked_name(name) if name else None
        self._wildcards = self._folder / "wildcards" if os.path.isdir(self._folder / "wildcards") else None
        prompts = [(option, getattr(defaults, option)) for option in PROMPT_OPTIONS]
        pictures = files_of(defaults, FieldKind.PICTURE)
        self._default_fields = [each for option, value in prompts + pictures for each in _fields_of(option, value)]
        self._name_fields = fields_in(name or "")
        self._found: set[str] = set()  # the command line's fields that some row had a column for
        self._has_warned_of_blanks = False

    @property
    def wanted(self) -> list[str]:
        """The command line's fields that only a column can fill."""
        in_name = (key for key in self._name_fields if not is_built_in_field(key))
        return [*self._default_fields, *in_name]

    def row(self, raw: ColumnsRow | FlagsRow, names: TakenNames) -> JobRow | BadRow:
        cells = _Cells(None)
        try:
            cells = self._cells(raw, job_lines.words)
            row = self._job(raw, cells)
        except OptionError as error:
            return BadRow(raw.line, str(error) + _advice(error, cells.doubtful), cells.own)
        refusal = row.output and names.refusal(row.output, row.options, row.line)
        return BadRow(row.line, refusal, row.columns, row.output) if refusal else row

    def read(self, raw: FlagsRow, split: Splitter) -> JobRow:
        return self._job(raw, self._cells(raw, split))

    def _cells(self, raw: ColumnsRow | FlagsRow, split: Splitter) -> _Cells:
        """An unknown JSON key or flag is the user's own only if it is marked or used, since it may be a typo."""
        row = _flag_values(split(raw.text)) if isinstance(raw, FlagsRow) else raw.values
        cells = _Cells(None if isinstance(raw, FlagsRow) else raw.table)
        in_row = (each for heading, value in row.items() for each in _fields_of(known(heading), value))
        used = {column_key(each) for each in (*self._default_fields, *in_row)}
        outputs = (str(value) for heading, value in row.items() if known(heading) == "output")
        in_names = {column_key(each) for each in (*self._name_fields, *fields_in(next(outputs, "")))}
        for heading, value in row.items():
            option = known(heading)
            if column_key(heading) in used and option in EVERYDAY_OPTIONS:
                is_own = True
            elif cells.table:
                is_own = heading in cells.table.own
            else:
                is_own = is_note(heading) or (not option and column_key(heading) in used | in_names)
            if is_own:
                cells.own[_as_text(heading)] = _as_text(value)
            else:
                cells.given[heading] = value
        return cells

    def _job(self, raw: ColumnsRow | FlagsRow, cells: _Cells) -> JobRow:
        stated = {heading: value for heading, value in cells.given.items() if value is not None}
        for heading in stated:
            check_key(heading)
        given = self._by_field(stated)
        output = given.pop("output", "")
        columns = Columns(cells.own)
        self._warn_of_doubtful_columns(cells)
        options = self._defaults.updated(given).sized_by(given)
        options = self._with_prompts_filled(options, given, cells, columns, raw.line)
        pictures = options.init_img or options.controls or options.ref_image or options.ip_adapter_image
        if not ("prompt" in given or self._defaults.prompt or pictures or options.vary or options.mode == UPSCALE):
            raise OptionError("has no prompt; fill it in, or give a default with --prompt")

        def in_path(name: str, path: Any) -> Any:
            with self._blaming(Flag(name), cells, is_default=name not in given):
                return columns.in_path(path) if isinstance(path, str) else path

        if pictures:
            options = map_files(options, FieldKind.PICTURE, in_path)
        name = self._name if output == "" else checked_name(output)
        with self._blaming("--name", cells, is_default=output == ""):
            template = name and name_template(name, columns, raw.line, may_be_plain=output != "")
        return JobRow(
            raw.line,
            self._with_paths_resolved(options, given),
            template,
            self._wildcards,
            (self, raw) if isinstance(raw, FlagsRow) else None,
            cells.own,
            JobFile(self._file, cells.table.delimiter if cells.table else ","),
            cells.doubtful,
        )

    @contextmanager
    def _blaming(self, flag: Flag | str, cells: _Cells, *, is_default: bool) -> Iterator[None]:
        """If the command line names a column that a table lacks, every row would fail, so the run stops."""
        try:
            yield
        except UnknownColumn as error:
            if is_default and cells.table:
                raise SdnetError(f"{flag} does not fit {self._file.name}: {error}") from None
            raise

    def _with_prompts_filled(
        self, options: Options, given: dict[str, object], cells: _Cells, columns: Columns, line: int
    ) -> Options:
        changes = {}
        for name in PROMPT_OPTIONS:
            prompt = getattr(options, name)
            if "{" in prompt:
                with self._blaming(Flag(name), cells, is_default=name not in given):
                    self._check_fields(prompt_fields(prompt), cells, columns, is_default=name not in given)
                changes[name] = columns.in_prompt(prompt)
        used = [each for each in prompt_fields(options.prompt) if each in columns]
        if used and not any(columns[each] for each in used):
            if not changes["prompt"].strip():
                columns.needed(used[0], "the prompt")
            if not self._has_warned_of_blanks:
                self._has_warned_of_blanks = True
                warn(f"line {line} is drawn although {{{used[0]}}} is empty there, and so is any other such row")
        return options.updated(changes | {"hires": options.hires}) if changes else options

    def _check_fields(self, names: list[str], cells: _Cells, columns: Columns, *, is_default: bool) -> None:
        for heading in cells.given:
            option = known(heading)
            is_named = any(column_key(name) == column_key(heading) and name not in columns for name in names)
            if is_named and option and option not in PROMPT_OPTIONS:
                cause = f"a prompt cannot use the column {values.shown(heading)}, which sets --{flag_of(option)}"
                raise UnknownColumn(cause, remedy=how_to_mark(heading))
        # Where only the user's columns tell the rows apart, braces in a default must be meant for those.
        is_data = not cells.given and (bool(cells.table) or not all(map(is_note, cells.own)))
        strict = is_default and (is_data or not self._found.isdisjoint(names))
        for name in columns.unknown(names, strict=strict):
            if cells.own:
                warn(f"{{{name}}} is drawn as text, since there is no such column")
        if is_default:
            self._found.update(name for name in names if name in columns)

    def _warn_of_doubtful_columns(self, cells: _Cells) -> None:
        """A product's width is a valid width for its picture, so no error would tell of the mix-up."""
        if not cells.table:
            return
        is_data = cells.own and self._default_fields and "prompt" not in map(known, cells.given)
        for option, heading in cells.doubtful.items():
            if is_data or _UNIT_OF_LENGTH.search(heading):
                warn(f"the column {values.shown(heading)} sets --{flag_of(option)}", remedy=how_to_mark(heading))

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
