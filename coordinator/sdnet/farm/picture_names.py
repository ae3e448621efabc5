"""Works out the file name and the file type that each picture of a row asks for."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from sdnet.options import ADETAILER, FIELDS, UPSCALE, FieldKind, Options, field_names
from sdnet.options.expansion import Cell
from sdnet.options.name_templates import escaped, fields_in, filled, partly_filled, slug
from sdnet.pictures.writing import DEFAULT_QUALITY, FORMATS, SUFFIXES
from sdnet.text.wildcards import literal

INPUT_PICTURES = tuple(FIELDS[name].flag for name in field_names(kind=FieldKind.PICTURE))
_SEEDS = ("seed", "subseed")
_CLOCK = ("date", "time")


class FileType(NamedTuple):
    suffix: str  # as the user wrote it
    format: str  # as --format takes it
    quality: int | None  # A PNG has none.

    @property
    def encoding(self) -> str:
        """Two files of one picture differ exactly if this does."""
        return f"{self.format} {self.quality}" if self.quality else self.format


@dataclass(frozen=True)
class WantedName:
    """A picture's name without its ending. It is filled in late, since the seed may not be known yet."""

    template: str
    cell: Cell
    number: int = 1
    slot: str | None = None  # what the name is in every run; None if it begins with the picture's number
    is_fixed: bool = True  # False if it holds the date, the time or a random seed, which `slot` leaves out

    @property
    def holds_seed(self) -> bool:
        return any(field in _SEEDS for field in fields_in(self.template))

    def stem(self, seed: int, subseed: int | None = None) -> str:
        options = self.cell.options
        if self.holds_seed:
            options = replace(options, seed=seed, subseed=options.subseed if subseed is None else subseed)
        return _unreserved(filled(self.template, options, number=self.number, source=self.cell.source))


def without_ending(output: str) -> str:
    stem, suffix = os.path.splitext(output)
    return stem if suffix.lower() in FORMATS else output


def key_name(output: str | None) -> str | None:
    """What the journal's keys hold of a name. They have no ending, so another file type is the same picture."""
    return _unreserved(without_ending(output)) if output else None


def in_keys(template: str | None) -> str | None:
    """Keys hold a plain name as it is written, without the doubled braces of its template."""
    return template and template.replace("{{", "{").replace("}}", "}")


def file_type(output: str | None, options: Options) -> FileType:
    ending = output.removeprefix(without_ending(output)) if output else ""
    suffix = ending or SUFFIXES[options.output_format or "png"]
    format = FORMATS[suffix.lower()].lower()
    return FileType(suffix, format, None if format == "png" else options.quality or DEFAULT_QUALITY)


def picture_names(output: str | None, asked: Options, cells: Sequence[Cell]) -> Iterator[WantedName]:
    """`asked` are the row's options, before any random seed is drawn."""
    if not output:
        yield from (WantedName(escaped(_title(cell.options, cell.varied)), cell) for cell in cells)
        return
    shared = without_ending(output)
    fields = fields_in(shared)
    now = datetime.now()
    repeats = Counter[str]()
    for number, cell in enumerate(cells, 1):
        template = shared
        if cell.own_input and not {"input", "number"} & set(fields):
            template += "-{input}"
        stem = filled(template, cell.options, number=number, source=cell.source, when=now).casefold()
        if not ("seed" in fields and cell.options.seed < 0):  # or each picture gets a seed of its own
            repeats[stem] += 1
        if repeats[stem] > 1:
            template += f"_{repeats[stem]}"
        yield _named(template, asked, cell, number)


def grid_name(output: str | None, asked: Options, first: Cell) -> WantedName:
    if not output:
        return WantedName(escaped(f"{_title(asked, {})}-grid".lstrip("-")), first)
    template = without_ending(output)
    if "number" in fields_in(template):
        return _named(partly_filled(template, {"number": "grid"}), asked, first, 0)
    return _named(f"{template}-grid", asked, first, 0)


def _named(template: str, asked: Options, cell: Cell, number: int) -> WantedName:
    random = [name for name in _SEEDS if getattr(asked, name) < 0]
    changing = {field: f"{{{field}}}" for field in fields_in(template) if field in (*_CLOCK, *random)}
    slot = _unreserved(filled(partly_filled(template, changing), cell.options, number=number, source=cell.source))
    if changing.keys() & random:  # It alone may tell the pictures of a batch apart.
        slot += f"/{number}"
    return WantedName(template, cell, number, slot, is_fixed=not changing)


def _unreserved(stem: str) -> str:
    return f"picture-{stem}" if stem.lower().startswith("contact-sheet") else stem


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
        words.append(Path(value).stem if flag.startswith(INPUT_PICTURES) else f"{flag} {value}")
    parts = (slug(literal(options.prompt)), slug(" ".join(words)))
    return "-".join(filter(None, parts))
