"""Lists a farm's pictures in manifest.json, manifest.csv and index.html. Entries are streamed, so memory stays flat."""

from __future__ import annotations

import heapq
import json
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from sdnet.farm.manifest_csv import write_csv
from sdnet.farm.manifest_entry import JobFile, ManifestEntry, replacing
from sdnet.farm.manifest_page import figure, is_page, page_start
from sdnet.farm.ownership import head, own_name
from sdnet.library.marks import Marks, Verdict, read_marks
from sdnet_proto.errors import SdnetError
from sdnet_proto.storage import locked

__all__ = [
    "JobFile",
    "ManifestEntry",
    "is_manifest",
    "listed_before",
    "update_verdicts",
    "was_unfinished",
    "write_manifest",
]

MANIFEST_VERSION = 1
_MANIFEST_START = f'{{"version": {MANIFEST_VERSION}, "pictures": ['
_GRIDS_START = '], "grids": ['
_UNFINISHED_END = '], "unfinished": true}\n'
_LOCK = ".sdnet-lists.lock"
_MAX_CSV_COLUMNS = 1000  # each line of JSON may bring keys of its own
log = logging.getLogger(__name__)


def is_manifest(path: Path) -> bool:
    with_pictures = _MANIFEST_START + '\n{"line": '
    empty = _MANIFEST_START + "\n]}"
    return head(path, 100).startswith((with_pictures.encode(), empty.encode()))


def write_manifest(
    folder: Path, entries: Iterable[ManifestEntry], *, unfinished: bool = False, job_file: JobFile | None = None
) -> Path:
    """Write the three lists, under other names where theirs are the user's, and return the path of the JSON.

    The verdicts are read from the folder's marks under the lock, so that one which is given meanwhile is not lost.
    """
    with locked(folder / _LOCK):
        try:
            marks = read_marks(folder)
        except SdnetError as error:
            log.warning("the manifest has no verdicts, since %s", error)
            marks = Marks()
        return _write_lists(folder, entries, marks, unfinished, job_file)


def update_verdicts(folder: Path) -> None:
    """Bring the lists' verdicts up to date with the folder's marks. A farm may be running there."""
    try:
        with locked(folder / _LOCK):
            path = _manifest_path(folder)
            if path.exists():
                # The manifest has its grids at the end, and the page has each after its row's pictures.
                entries = heapq.merge(_listed(path), list(_listed(path, grids=True)), key=lambda entry: entry.line)
                _write_lists(folder, entries, read_marks(folder), _is_unfinished(path), None)
    except OSError as error:
        raise SdnetError(f"the manifest cannot be written in {folder}: {error.strerror}") from None


def listed_before(folder: Path) -> Iterator[ManifestEntry]:
    """The entries of the manifest that an earlier run wrote, with its grids last."""
    path = _manifest_path(folder)
    if path.exists():
        yield from _listed(path)
        yield from _listed(path, grids=True)


def was_unfinished(folder: Path) -> bool:
    """Whether the run that wrote the manifest was stopped before its end."""
    path = _manifest_path(folder)
    return path.exists() and _is_unfinished(path)


def _manifest_path(folder: Path) -> Path:
    return own_name(folder / "manifest.json", is_manifest, quietly=True)


def _write_lists(
    folder: Path, entries: Iterable[ManifestEntry], marks: Marks, unfinished: bool, job_file: JobFile | None
) -> Path:
    path = own_name(folder / "manifest.json", is_manifest)
    headings: dict[str, None] = {}
    with replacing(path) as manifest, replacing(own_name(folder / "index.html", is_page)) as page:
        manifest.write(_MANIFEST_START)
        page.write(page_start(unfinished=unfinished))
        grids = []
        separator = "\n"
        for unmarked in entries:
            entry = _with_verdict(unmarked, folder, marks)
            page.write(figure(entry))
            listed = json.dumps(_as_item(entry), ensure_ascii=False)
            if entry.grid:
                grids.append(listed)
                continue
            manifest.write(separator + listed)
            separator = ",\n"
            if len(headings) < _MAX_CSV_COLUMNS:
                headings |= dict.fromkeys(entry.columns)
        if grids:
            manifest.write(f"\n{_GRIDS_START}\n" + ",\n".join(grids))
        manifest.write(f"\n{_UNFINISHED_END}" if unfinished else "\n]}\n")
    write_csv(folder, _listed(path), list(headings), job_file)  # Its header needs every row's headings.
    return path


def _with_verdict(entry: ManifestEntry, folder: Path, marks: Marks) -> ManifestEntry:
    verdict = marks.verdict_on_file(folder, entry.file) if entry.file else None
    return entry if verdict == entry.verdict else replace(entry, verdict=verdict)


def _as_item(entry: ManifestEntry) -> dict[str, Any]:
    item: dict[str, Any] = {"line": entry.line, "file": entry.file, "prompt": entry.prompt}
    optional: dict[str, Any] = {"columns": dict(entry.columns), "verdict": entry.verdict}
    if not entry.grid:
        item |= {"seed": entry.seed, "workers": entry.workers, "seconds": entry.seconds, "error": entry.error}
        optional = {"varied": entry.varied} | optional
    return item | {key: value for key, value in optional.items() if value}


def _as_entry(item: dict[str, Any], *, grid: bool) -> ManifestEntry:
    return ManifestEntry(
        line=int(item["line"]),
        file=None if item["file"] is None else str(item["file"]),
        prompt=str(item["prompt"]),
        seed=None if item.get("seed") is None else int(item["seed"]),
        workers=tuple(map(str, item.get("workers", ()))),
        seconds=None if item.get("seconds") is None else float(item["seconds"]),
        error=None if item.get("error") is None else str(item["error"]),
        varied={flag: str(value) for flag, value in item.get("varied", {}).items()},
        grid=grid,
        columns={heading: str(cell) for heading, cell in item.get("columns", {}).items()},
        verdict=Verdict(item["verdict"]) if item.get("verdict") else None,
    )


def _listed(path: Path, *, grids: bool = False) -> Iterator[ManifestEntry]:
    """Either the pictures or the grids. Each has a line of its own."""
    with open(path, encoding="utf-8", errors="replace", newline="\n") as lines:
        in_grids = False
        for line in lines:
            in_grids = in_grids or line.startswith(_GRIDS_START)
            if in_grids == grids:
                with suppress(ValueError, TypeError, KeyError, AttributeError):  # the first and last lines, or an edit
                    yield _as_entry(json.loads(line.rstrip(",\n")), grid=grids)


def _is_unfinished(path: Path) -> bool:
    with open(path, "rb") as file:
        file.seek(-len(_UNFINISHED_END), os.SEEK_END)
        return file.read() == _UNFINISHED_END.encode()
