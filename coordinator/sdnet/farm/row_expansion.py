"""Expands a row into single pictures, and gives each the key that the journal knows it by."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

from sdnet.farm.jobfile import JobRow
from sdnet.farm.journal import Caption, Journal
from sdnet.farm.picture_names import (
    INPUT_PICTURES,
    FileType,
    WantedName,
    file_type,
    grid_name,
    in_keys,
    key_name,
    picture_names,
)
from sdnet.lookup.files import with_wildcards_found
from sdnet.options import FIELDS, UPSCALE, OptionError, Options, option_name
from sdnet.options.axes import label
from sdnet.options.expansion import Cell, Series, expand, is_series, relevant
from sdnet.options.folders import folders_in
from sdnet.text.verbatim import unmasked
from sdnet.text.wildcards import literal

# Stored keys must not change, so the table marks these options in a column of their own. The scopes do not fit: the
# folders of LoRAs, embeddings and upscalers are in the keys, as is the switch for metadata, but the kernel
# flags are not. The journal stores the quality beside the key, so that a picture keeps its seed when it changes.
_NOT_IN_KEYS = {field.flag for field in FIELDS.values() if field.incidental or field.name == "quality"}


class WantedPicture(NamedTuple):
    """One picture that a row asks for."""

    line: int
    place: int  # among the pictures of its row
    key: str  # what the journal knows it by
    options: Options
    name: WantedName
    type: FileType
    caption: Caption
    columns: Mapping[str, str]  # the user's own cells
    grid: bool = False


class ExpandedRow(NamedTuple):
    pictures: list[WantedPicture]
    series: Series
    grid: WantedPicture | None = None


def expand_row(row: JobRow, journal: Journal) -> ExpandedRow:
    """The journal supplies the random seeds that an earlier run drew for this row."""
    stem = key_name(journal.earlier_rules.output_in_keys(in_keys(row.output)))
    first_key = partial(_first_key, stem=stem)
    overrides: dict[str, Any] = {}
    if relevant(row.options).mode == UPSCALE:
        # The flags that are meant for other rows must not repeat this one, nor change its key.
        asked = replace(relevant(row.options), seed=0)
        asked = journal.earlier_rules.for_upscale(row, asked, first_key)
    elif begun := journal.earlier_rules.for_row(row, first_key):
        asked, overrides = begun
    else:
        asked = row.options
    for slot, folder in folders_in(asked).items():
        if os.path.samefile(folder, journal.folder):
            raise OptionError(f"--{slot.flag} is the output folder, so each run would find more; choose another -o")
    options = _with_shared_seeds(asked, stem, journal)
    if is_series(options):
        if row.wildcards and options.wildcards_dir is None:
            options = replace(options, wildcards_dir=row.wildcards)
        options = with_wildcards_found(options)
    series, keys = _keyed(options, stem)

    kind = file_type(row.output, row.options)
    pictures = []
    for place, (key, name) in enumerate(zip(keys, picture_names(row.output, asked, series.cells), strict=True)):
        one = replace(name.cell.options, **overrides) if overrides else name.cell.options
        pictures.append(WantedPicture(row.line, place, key, one, name, kind, _caption(name.cell), row.columns))
    if not series.headings:
        return ExpandedRow(pictures, series)
    grid = pictures[0]._replace(
        place=len(pictures),
        key=digest([series.headings, keys]),
        name=grid_name(row.output, asked, series.cells[0]),
        caption=Caption(options.prompt, {}, {}),
        grid=True,
    )
    return ExpandedRow(pictures, series, grid)


def _with_shared_seeds(options: Options, stem: str | None, journal: Journal) -> Options:
    """Draw the random seeds that the row's pictures need before they have keys. Others are drawn for each picture.

    The pictures of a grid or of variations share a seed, and wildcards pick by the seed.
    """
    if options.subseed_strength or options.vary:
        needed = options.seed < 0 or options.subseed < 0
    else:
        needed = options.seed < 0 and is_series(options)
    if not needed:
        return options
    seed, subseed = journal.random_seeds(picture_key(options, stem))
    return replace(
        options,
        seed=seed if options.seed < 0 else options.seed,
        subseed=subseed if options.subseed < 0 else options.subseed,
    )


def _keyed(options: Options, stem: str | None) -> tuple[Series, list[str]]:
    """The row's pictures, and their keys."""
    if is_series(options):
        series = expand(options)
        # The keys hold no number, because a new value or input picture would shift the numbers.
        return series, [picture_key(cell.options, stem) for cell in series.cells]
    if options.seed < -1:  # All negative seeds mean the same, so they share a key.
        options = replace(options, seed=-1)
    series = expand(options)
    names = [f"{stem}_{index + 1}" if stem and index else stem for index in range(len(series.cells))]
    return series, [picture_key(cell.options, name) for cell, name in zip(series.cells, names, strict=True)]


def _first_key(options: Options, stem: str | None) -> str:
    _, keys = _keyed(replace(options, batch_count=1), stem)
    return keys[0]


def _caption(cell: Cell) -> Caption:
    settings = _settings(cell.options)
    if cell.options.subseed_strength:  # The subseed is then shown even if it is the default.
        settings = {"subseed": cell.options.subseed} | settings
    prompt = settings.pop("prompt", "")
    shown = {flag: unmasked(label(option_name(flag), value)) for flag, value in settings.items() if flag != "seed"}
    return Caption(prompt, shown, cell.varied)


@lru_cache(256)
def _file_digest(path: str, _size: int, _modified: int) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _contents(value: Any) -> Any:
    """An input picture counts by what it holds: editing it draws again, and moving it does not."""
    if isinstance(value, list):
        return [_contents(each) for each in value]
    with suppress(OSError, ValueError):  # the pipeline will say what is wrong with it
        if value is not None and os.path.isfile(value):
            status = os.stat(value)
            return _file_digest(os.fspath(value), status.st_size, status.st_mtime_ns)
    return value


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


def _settings(options: Options) -> dict[str, Any]:
    """The options that make up a key, by flag. The two prompts are as they are drawn, without escapes."""
    settings = {flag: value for flag, value in options.to_dict().items() if flag not in _NOT_IN_KEYS}
    for flag in ("prompt", "negative-prompt"):
        if flag in settings:
            settings[flag] = literal(settings[flag])
    return settings


def picture_key(options: Options, name: str | None) -> str:
    """Journals store these keys. If the key of any options changed, a resumed run would draw their picture again."""
    settings = _settings(options)
    for flag in INPUT_PICTURES:
        if flag in settings:
            settings[flag] = _contents(settings[flag])
    return digest([settings, name])
