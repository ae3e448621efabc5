"""Expands a row into single pictures, and gives each its file name and the key that the journal knows it by."""

from __future__ import annotations

import hashlib
import json
import os
import re
import unicodedata
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from sdnet.farm.jobfile import JobRow
from sdnet.farm.journal import Journal, WantedPicture
from sdnet.lookup.files import with_wildcards_found
from sdnet.options import ADETAILER, FIELDS, UPSCALE, FieldKind, OptionError, Options, field_names, option_name
from sdnet.options.axes import label
from sdnet.options.expansion import Series, expand, is_series, relevant
from sdnet.options.folders import folders_in
from sdnet.text.wildcards import literal

_SLUG_BYTES = 60
_INPUT_PICTURES = tuple(FIELDS[name].flag for name in field_names(kind=FieldKind.PICTURE))
# Stored keys must not change, so the table marks these options in a column of their own. The scopes do not fit: the
# folders of LoRAs, embeddings and upscalers are in the keys, as is the switch for metadata, but the kernel
# flags are not.
_NOT_IN_KEYS = {field.flag for field in FIELDS.values() if field.incidental}


class ExpandedRow(NamedTuple):
    pictures: list[tuple[Options, WantedPicture]]
    series: Series
    grid: WantedPicture | None = None


def expand_row(row: JobRow, journal: Journal) -> ExpandedRow:
    """The journal supplies the random seeds that an earlier run drew for this row."""
    stem = _stem(row.output)
    if relevant(row.options).mode == UPSCALE:
        # The flags that are meant for other rows must not repeat this one, nor change its key.
        options = replace(relevant(row.options), seed=0)
    elif begun := journal.earlier_rules.for_row(row, lambda options: _first_key(options, stem)):
        pictures, series, _ = _plain_batch(row.line, begun.options, stem)
        return ExpandedRow([(replace(one, **begun.overrides), wanted) for one, wanted in pictures], series)
    else:
        options = row.options
    for slot, folder in folders_in(options).items():
        if os.path.samefile(folder, journal.folder):
            raise OptionError(f"--{slot.flag} is the output folder, so each run would find more; choose another -o")
    options = _with_shared_seeds(options, stem, journal)
    if not is_series(options):
        return _plain_batch(row.line, options, stem)
    if row.wildcards and options.wildcards_dir is None:
        options = replace(options, wildcards_dir=row.wildcards)
    return _series(row.line, with_wildcards_found(options), stem)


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


def _plain_batch(line: int, options: Options, stem: str | None) -> ExpandedRow:
    if options.seed < -1:  # All negative seeds mean the same, so they share a key.
        options = replace(options, seed=-1)
    series = expand(options)
    pictures = []
    for index, cell in enumerate(series.cells):
        name = _numbered(stem, index)
        pictures.append((cell.options, _wanted(line, cell.options, picture_key(cell.options, name), name, {})))
    return ExpandedRow(pictures, series)


def _first_key(options: Options, stem: str | None) -> str:
    _, wanted = _plain_batch(0, replace(options, batch_count=1), stem).pictures[0]
    return wanted.key


def _series(line: int, options: Options, stem: str | None) -> ExpandedRow:
    series = expand(options)
    pictures = []
    for index, cell in enumerate(series.cells):
        # The key holds no number, because a new value or input picture would shift the numbers.
        key = picture_key(cell.options, stem)
        pictures.append((cell.options, _wanted(line, cell.options, key, _numbered(stem, index), cell.varied)))
    if not series.headings:
        return ExpandedRow(pictures, series)
    key = _digest([series.headings, [wanted.key for _, wanted in pictures]])
    name = f"{stem}-grid" if stem else f"{_title(options, {})}-grid".lstrip("-")
    return ExpandedRow(pictures, series, WantedPicture(line, key, name, not stem, options.prompt, {}, {}, grid=True))


def _wanted(line: int, options: Options, key: str, name: str | None, varied: dict[str, str]) -> WantedPicture:
    settings = _settings(options)
    if options.subseed_strength:  # The subseed is then shown even if it is the default.
        settings = {"subseed": options.subseed} | settings
    prompt = settings.pop("prompt", "")
    shown = {flag: label(option_name(flag), value) for flag, value in settings.items() if flag != "seed"}
    return WantedPicture(line, key, name or _title(options, varied), not name, prompt, shown, varied)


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


def _digest(value: object) -> str:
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
    for flag in _INPUT_PICTURES:
        if flag in settings:
            settings[flag] = _contents(settings[flag])
    return _digest([settings, name])


def _slug(text: str) -> str:
    """The text as part of a file name. Combining marks are kept, since many scripts write their vowels with them."""
    kept = (each if each.isalnum() or unicodedata.category(each)[0] == "M" else " " for each in text[:200].lower())
    words = "-".join("".join(kept).split())
    return words.encode()[:_SLUG_BYTES].decode(errors="ignore").rstrip("-")


def _stem(output: str | None) -> str | None:
    if not output:
        return None
    stem = re.sub(r"\.(png|jpe?g|webp)$", "", output, flags=re.IGNORECASE)
    return f"picture-{stem}" if stem.lower().startswith("contact-sheet") else stem


def _numbered(stem: str | None, index: int) -> str | None:
    return f"{stem}_{index + 1}" if stem and index else stem


def _title(options: Options, varied: dict[str, str]) -> str:
    """The name for a picture whose row gives none: its prompt, and then what else was varied."""
    implied: tuple[str, ...] = ("prompt", "wildcards", "seed")
    if "init-img" in varied:
        implied += ("mask",)
    told = {flag: value for flag, value in varied.items() if not flag.startswith(implied)}
    if options.mode in (UPSCALE, ADETAILER) and isinstance(options.init_img, str):
        told = {"init-img": Path(options.init_img).name} | told
    words = []
    for flag, value in told.items():
        words.append(Path(value).stem if flag.startswith(_INPUT_PICTURES) else f"{flag} {value}")
    parts = (_slug(literal(options.prompt)), _slug(" ".join(words)))
    return "-".join(filter(None, parts))
