"""Finds the header and the delimiter of a CSV job file, and reads its rows."""

from __future__ import annotations

import csv
import dataclasses
import difflib
import logging
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from sdnet.farm.jobfile_lines import Line
from sdnet.foreign.job_lines import field_name
from sdnet.options import OptionError, Options, known_option, option_name
from sdnet.values import shown

log = logging.getLogger(__name__)

# A line's number with its options by name, or with what is wrong with it.
Row = tuple[int, dict[str, object] | str]

_ONE_COLUMN = "\x1f"  # a delimiter that no line holds, so that a prompt keeps its commas
_DELIMITERS = (_ONE_COLUMN, ",", ";", "\t", "|")
_NOTES = ("id", "note", "notes", "comment", "comments")
_TOTALS = ("total", "totals", "grand total", "sum")
_SYNONYMS = {"prompts": "prompt", "positive prompt": "prompt", "guidance": "cfg_scale", "guidance scale": "cfg_scale"}
_SPELLINGS = [spec.name for spec in dataclasses.fields(Options)] + ["sampler", "control_net", "control_image"]
# The first release's options. A later one must not stop a file that worked, as 'tiled' would for a column 'title'.
_FIRST_SPELLINGS = (
    *("prompt", "negative_prompt", "clip_skip", "model", "vae", "taesd", "prediction", "lora", "lora_model_dir"),
    *("embd_dir", "controls", "width", "height", "seed", "batch_count", "rng", "preset", "steps", "cfg_scale"),
    *("sampling_method", "scheduler", "eta", "init_img", "strength", "mask", "mask_blur", "hires", "hires_scale"),
    *("hires_width", "hires_height", "hires_steps", "hires_denoising_strength", "hires_upscaler", "type"),
    *("vae_tiling", "conv_direct", "flash_attn", "place", "failover", "output", "disable_image_metadata"),
    *("sampler", "control_net", "control_image"),
)


@dataclass(frozen=True)
class Header:
    line: int  # 0 for a bare column of prompts
    delimiter: str
    headings: tuple[str, ...]

    @property
    def options(self) -> set[str]:
        return {name for heading in self.headings if 0 < len(heading) < 40 and (name := _known(heading))}


def _plain(heading: str) -> str:
    """'negativePrompt' and 'Width (px):' as 'negative prompt' and 'width'."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])|\(.*?\)|[-_*:\u200b]", " ", heading[:100])
    return " ".join(spaced.lower().split())


def _known(heading: str) -> str | None:
    plain = _plain(heading)
    return known_option(heading) or known_option(_SYNONYMS.get(plain, plain)) or field_name(plain)


def is_note(heading: str) -> bool:
    return heading.lstrip().startswith("#") or _plain(heading) in _NOTES


def option_for(heading: str) -> str:
    """The option that a column's heading or a JSON key names. Raises OptionError, with a suggestion, if none."""
    return _known(heading) or option_name(heading)


def _split(text: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])]
    except csv.Error:
        return [text]


def find_header(head: Sequence[Line]) -> Header | None:
    """The line and delimiter that give the most options. Titles and Excel's `sep=` line may stand above it."""
    stated = re.fullmatch(r'"?sep=(.)"?[,;\s]*', head[0].text, re.IGNORECASE) if head else None
    best, best_score = None, (0, False, 0)
    for line in head:
        for delimiter in [stated[1]] if stated and stated[1] not in '" ' else _DELIMITERS:
            cells = _split(line.text, delimiter) if len(line.text) < 4000 else []
            header = Header(line.number, delimiter, tuple(cells))
            names = header.options
            score = (len(names), "prompt" in names, len(cells))
            # One name proves little below the top: 'a castle, hires' is a prompt.
            convincing = len(names) > 1 or "prompt" in names or (names and line is head[0])
            if convincing and score > best_score:
                best, best_score = header, score
        if best_score[0] > 1 and best_score[1]:
            break
    return best


def bare_column(head: Sequence[Line]) -> Header | None:
    """A spreadsheet with one column of prompts and no header. It quotes the cells that hold its delimiter."""
    if any(all(len(_split(line.text, delimiter)) > 1 for line in head) for delimiter in ",;\t"):
        return None
    return Header(0, _ONE_COLUMN, ("prompt",))


def _columns(header: Header, source: str) -> list[str | None]:
    """Each column's option, or None for one to pass over. A likely typing error would spoil every row, so it stops."""
    columns: list[str | None] = []
    for heading in header.headings:
        name = None if is_note(heading) else _known(heading)
        if name and name in columns:
            raise OptionError(f"{source}, line {header.line}: two columns give {name}; remove or rename one")
        if heading and not name and not is_note(heading):
            spelt = _plain(heading).replace(" ", "_")
            close = difflib.get_close_matches(spelt, _SPELLINGS, 1, 0.75)
            hint = f"; did you mean {close[0].replace('_', '-')!r}?" if close else ""
            if difflib.get_close_matches(spelt, _FIRST_SPELLINGS, 1, 0.75):
                raise OptionError(
                    f"{source}, line {header.line}: the column {shown(heading)} is not an option{hint} "
                    "To keep a column of notes, put # before its heading"
                )
            log.warning("%s: the column %s is not an option, and is ignored%s", source, shown(heading), hint)
        columns.append(name)
    return columns


def _records(lines: Iterable[Line], delimiter: str) -> Iterator[tuple[int, list[str] | None]]:
    """Each record's first line and its cells. A quote that never closes gives None, and costs only its own line."""
    source, again, taken = iter(lines), deque[Line](), list[Line]()

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(source, None):
            taken.append(line)
            yield line.text

    while True:
        taken.clear()
        try:
            cells = next(csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True), None)
        except csv.Error:
            again.extendleft(reversed(taken[1:]))
            # Strict reading also refuses text after a closing quote, which is harmless.
            balanced = len(taken) == 1 and taken[0].text.count('"') % 2 == 0
            yield taken[0].number, _split(taken[0].text, delimiter) if balanced else None
            continue
        if cells is None:
            return
        yield taken[0].number, [cell.strip() for cell in cells]


def table_rows(lines: Iterable[Line], header: Header, source: str) -> Iterator[Row]:
    columns = _columns(header, source)
    width = max(index for index, heading in enumerate(header.headings) if heading) + 1
    for number, cells in _records((line for line in lines if line.number > header.line), header.delimiter):
        if cells is None:
            yield number, 'a quote is never closed; inside quotes, write a quote as ""'
        elif not any(cell.strip(",; \t") for cell in cells) or tuple(cells) == header.headings or cells[0][:2] == "# ":
            continue
        elif next(filter(None, cells)).lower().rstrip(":") in _TOTALS and width > 1:
            yield number, "looks like a row of totals, and is not drawn"
        elif any(cells[width:]):
            yield number, f"has more cells than the header's {width}; put quotes around text with {header.delimiter!r}"
        else:
            yield number, {name: cell for name, cell in zip(columns, cells, strict=False) if name and cell}
