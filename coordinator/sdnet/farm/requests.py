"""The single pictures that a row asks for, each with the key that the journal knows it by."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from sdnet.farm.jobfile import Job
from sdnet.farm.journal import Journal, Request
from sdnet.options import UPSCALE, OptionError, Options, option_name
from sdnet.pipeline.naming import with_wildcards_found
from sdnet.sampling import SamplingError, find_sampler
from sdnet.series import Series, expand, is_series
from sdnet.series.axes import PICTURES, label
from sdnet.series.folders import folders_in
from sdnet.series.upscaling import relevant
from sdnet.text.dialects import FIRST_RELEASE, meant_otherwise_at_first
from sdnet.text.wildcards import escaped, literal

log = logging.getLogger(__name__)

_SLUG_BYTES = 60
# These say where and how a picture is computed, not what it shows. Changing them draws nothing again.
_INCIDENTAL = (
    *("place", "split", "failover", "output", "batch-count", "conv-direct", "flash-attn"),
    *("wildcards-dir", "models-dir", "prompt-files", "embed-inputs"),
)
_INPUT_PICTURES = tuple(name.replace("_", "-") for name in PICTURES)


class Row(NamedTuple):
    pictures: list[tuple[Options, Request]]
    series: Series | None = None
    grid: Request | None = None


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
    """With the prompts as they are drawn, which is how the first release knew them."""
    given = {flag: value for flag, value in options.to_dict().items() if flag not in _INCIDENTAL}
    return given | {flag: literal(given[flag]) for flag in ("prompt", "negative-prompt") if flag in given}


def request_key(options: Options, output: str | None) -> str:
    given = _settings(options)
    return _digest([given | {flag: _contents(given[flag]) for flag in _INPUT_PICTURES if flag in given}, output])


def _slug(text: str) -> str:
    """Marks are kept, since many scripts write their vowels with them."""
    kept = (each if each.isalnum() or unicodedata.category(each)[0] == "M" else " " for each in text[:200].lower())
    words = "-".join("".join(kept).split())
    return words.encode()[:_SLUG_BYTES].decode(errors="ignore").rstrip("-")


def _stem(output: str | None) -> str | None:
    stem = re.sub(r"\.(png|jpe?g|webp)$", "", output, flags=re.IGNORECASE) if output else None
    return f"picture-{stem}" if stem and stem.lower().startswith("contact-sheet") else stem


def _title(options: Options, varied: dict[str, str]) -> str:
    """For the name of a picture whose row gives none."""
    implied = ("prompt", "wildcards", *(("mask",) if "init-img" in varied else ()), "seed")
    told = {flag: value for flag, value in varied.items() if not flag.startswith(implied)}
    if options.mode == UPSCALE and isinstance(options.init_img, str):
        told = {"init-img": Path(options.init_img).name} | told
    words = (
        Path(value).stem if flag.startswith(_INPUT_PICTURES) else f"{flag} {value}" for flag, value in told.items()
    )
    return "-".join(filter(None, (_slug(literal(options.prompt)), _slug(" ".join(words)))))


def _request(line: int, options: Options, stem: str | None, index: int, varied: dict[str, str] | None) -> Request:
    """A series' pictures are not known by their numbers, which a new value or input picture would shift."""
    name = f"{stem}_{index + 1}" if stem and index else stem
    settings = _settings(options)
    if options.subseed_strength:  # also where it is the default
        settings = {"subseed": options.subseed} | settings
    prompt = settings.pop("prompt", "")
    shown = {flag: label(option_name(flag), value) for flag, value in settings.items() if flag != "seed"}
    key = request_key(options, name if varied is None else stem)
    return Request(line, key, name or _title(options, varied or {}), not name, prompt, shown, varied or {})


def _batch(options: Options) -> Iterator[Options]:
    """A row with a batch count is that many pictures, which may go to different workers."""
    for index in range(options.batch_count):
        seed, subseed = options.seeds(index) if options.seed >= 0 else (-1, options.subseed)
        same = options.batch_count == 1 and seed == options.seed and options.output is None
        yield options if same else replace(options, seed=seed, subseed=subseed, batch_count=1, output=None)


class Rows:
    """Reads rows in the light of what earlier runs on the folder drew."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self._warned = journal, False

    def read(self, job: Job) -> Row:
        stem = _stem(job.output)
        if job.options.mode == UPSCALE:  # the flags for other rows must not repeat it, nor have it done again
            options = replace(relevant(job.options), seed=0)
        elif first := self._as_first_drawn(job, stem):
            return first
        else:
            options = job.options
        for slot, folder in folders_in(options).items():
            if os.path.samefile(folder, self._journal.folder):
                raise OptionError(f"--{slot.flag} is the output folder, so each run would find more; choose another -o")
        # The pictures of a grid or of variations share a seed, and wildcards need one before a picture has a key.
        shared = options.subseed_strength or options.vary
        if (options.seed < 0 and is_series(options)) or (shared and min(options.seed, options.subseed) < 0):
            seed, subseed = self._journal.random_seeds(request_key(options, stem))
            seed, subseed = (
                own if own >= 0 else new for own, new in ((options.seed, seed), (options.subseed, subseed))
            )
            options = replace(options, seed=seed, subseed=subseed)
        beside = job.wildcards if options.wildcards_dir is None else None
        series = expand(replace(options, wildcards_dir=beside) if beside else with_wildcards_found(options))
        if series is None:
            return Row([(one, _request(job.line, one, stem, at, None)) for at, one in enumerate(_batch(options))])
        cells = enumerate(series.cells)
        row = Row([(cell.options, _request(job.line, cell.options, stem, at, cell.varied)) for at, cell in cells])
        if not series.headings:
            return row
        key = _digest([series.headings, [request.key for _, request in row.pictures]])
        name = f"{stem}-grid" if stem else f"{_title(options, {})}-grid".lstrip("-")
        return Row(row.pictures, series, Request(job.line, key, name, not stem, options.prompt, {}, {}, grid=True))

    def _as_first_drawn(self, job: Job, stem: str | None) -> Row | None:
        """What the first release began is finished as it would have drawn it, where that differs."""
        known = job.at_first or job.options
        known = replace(known, prompt=escaped(known.prompt), negative_prompt=escaped(known.negative_prompt))
        changes = _first_rules(known)
        if known.wildcards_dir or is_series(known) or (known == job.options and not changes):
            return None
        if not self._journal.is_first_releases(request_key(next(_batch(known)), stem)):
            return None
        # Nearly every LoRA is read as it was, which is not worth a warning.
        if not self._warned and (known != job.options or _first_rules(replace(known, lora=()))):
            self._warned = True
            log.warning(
                "the sdnet that began %s drew wildcards as text, and comments, edits and single quotes too, so line %d "
                "and others like it keep its rules; choose another -o to draw them by today's",
                *(self._journal.folder, job.line),
            )
        batch = enumerate(_batch(known))
        return Row([(replace(one, **changes), _request(job.line, one, stem, at, None)) for at, one in batch])


def _first_rules(options: Options) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    if options.lora or meant_otherwise_at_first(literal(options.prompt), literal(options.negative_prompt)):
        changes["prompt_syntax"] = options.prompt_syntax or FIRST_RELEASE
    with suppress(SamplingError):
        sampler, schedule = find_sampler(options.sampling_method or "")
        if sampler.plain is not sampler:  # it had no Brownian tree
            changes["sampling_method"] = f"{sampler.plain.name} {schedule.name if schedule else ''}".strip()
    return changes
