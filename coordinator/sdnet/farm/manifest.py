"""Lists a farm's pictures in manifest.json and index.html. Entries are streamed, so that memory stays flat."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from html import escape
from pathlib import Path
from typing import NamedTuple, TextIO
from urllib.parse import quote

from sdnet.farm.ownership import head, own_name
from sdnet.library.marks import Verdict
from sdnet_proto.storage import partial_beside

MANIFEST_VERSION = 1
_MANIFEST_START = f'{{"version": {MANIFEST_VERSION}, "pictures": ['
_GRIDS_START = '], "grids": ['
_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="script-src 'none'; object-src 'none'; base-uri 'none'">
<title>sdnet farm</title>
<style>
:root { color-scheme: light dark; font: 14px system-ui, sans-serif }
body { display: grid; gap: 16px; grid-template-columns: repeat(auto-fill, minmax(min(220px, 42vw), 1fr)); margin: 16px }
figure { margin: 0; overflow-wrap: anywhere; content-visibility: auto; contain-intrinsic-size: auto 280px }
img { width: 100%; aspect-ratio: 1; object-fit: contain; border-radius: 6px; background: #8882 }
small { display: block; opacity: .7 }
b { display: block; font-weight: 600 }
.error { padding: 12px; border: 1px solid #d44; border-radius: 6px }
.wide { grid-column: 1 / -1 }
.wide img { display: block; width: auto; max-width: 100%; aspect-ratio: auto }
</style>
"""
_UNFINISHED = '<p class="error wide">This run stopped before its end. The same command draws the rest.</p>\n'


class JobFile(NamedTuple):
    """What the CSV must know of the file that the rows came from."""

    path: Path
    delimiter: str = ","


@dataclass(frozen=True)
class ManifestEntry:
    """One picture, or one row that failed."""

    line: int
    file: str | None  # relative to the folder
    prompt: str
    seed: int | None
    workers: tuple[str, ...] = ()
    seconds: float | None = None
    error: str | None = None
    varied: dict[str, str] = field(default_factory=dict)  # what else differs between the run's pictures, by flag
    grid: bool = False
    columns: Mapping[str, str] = field(default_factory=dict)  # the user's own cells, by heading
    verdict: Verdict | None = None

    @property
    def origin(self) -> str:
        return f"line {self.line}" + ("" if self.seed is None or self.grid else f", seed {self.seed}")

    @property
    def differences(self) -> list[str]:
        """The varied settings as captions. The seed is left out, since `origin` gives it."""
        return [f"{flag}: {value}" for flag, value in self.varied.items() if flag != "seed"]


@contextmanager
def _replacing(path: Path) -> Iterator[TextIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_beside(path)
    try:
        with open(partial, "x", encoding="utf-8", errors="replace", newline="\n") as file:
            yield file
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def is_manifest(path: Path) -> bool:
    with_pictures = _MANIFEST_START + '\n{"line": '
    empty = _MANIFEST_START + "\n]}"
    return head(path, 100).startswith((with_pictures.encode(), empty.encode()))


def _is_page(path: Path) -> bool:
    return head(path).startswith(_PAGE.partition("<style>")[0].encode())


def write_manifest(
    folder: Path, entries: Iterable[ManifestEntry], *, unfinished: bool = False, job_file: JobFile | None = None
) -> Path:
    """Write manifest.json and index.html, or other names where those are the user's, and return the first."""
    path = own_name(folder / "manifest.json", is_manifest)
    with _replacing(path) as manifest, _replacing(own_name(folder / "index.html", _is_page)) as page:
        manifest.write(_MANIFEST_START)
        page.write(_PAGE)
        if unfinished:
            page.write(_UNFINISHED)
        grids = []
        separator = "\n"
        for entry in entries:
            page.write(_figure(entry))
            if entry.grid:
                listed = {"line": entry.line, "file": entry.file, "prompt": entry.prompt}
                grids.append(json.dumps(listed, ensure_ascii=False))
                continue
            listed = asdict(entry)
            del listed["grid"]
            if not entry.varied:
                del listed["varied"]
            manifest.write(separator + json.dumps(listed, ensure_ascii=False))
            separator = ",\n"
        if grids:
            manifest.write(f"\n{_GRIDS_START}\n" + ",\n".join(grids))
        manifest.write('\n], "unfinished": true}\n' if unfinished else "\n]}\n")
    return path


def listed_before(folder: Path) -> Iterator[ManifestEntry]:
    """The pictures in the manifest that an earlier run wrote."""
    path = own_name(folder / "manifest.json", is_manifest, quietly=True)
    if not path.exists():
        return
    with open(path, encoding="utf-8", errors="replace", newline="\n") as lines:
        grid = False
        for line in lines:
            grid = grid or line.startswith(_GRIDS_START)
            with suppress(ValueError, TypeError, KeyError, AttributeError):  # the first and last lines, or an edit
                item = json.loads(line.rstrip(",\n"))
                varied = {flag: str(value) for flag, value in item.get("varied", {}).items()}
                yield ManifestEntry(
                    int(item["line"]), str(item["file"]), str(item["prompt"]), None, varied=varied, grid=grid
                )


def _figure(entry: ManifestEntry) -> str:
    details = [entry.origin, *entry.workers]
    if entry.seconds:
        details.append(f"{entry.seconds:.1f} s")
    if entry.file is None:
        picture = f'<p class="error">{escape(entry.error or "not drawn")}</p>'
    else:
        link = "./" + quote(entry.file, errors="replace")
        picture = f'<a href="{link}"><img src="{link}" loading="lazy" alt="{escape(entry.prompt[:200])}"></a>'
    caption = (
        f'<div dir="auto">{escape(entry.prompt)}</div>'
        + "".join(f"<b>{escape(text)}</b>" for text in entry.differences)
        + "".join(f"<small>{escape(text)}</small>" for text in (entry.file, ", ".join(details)) if text)
    )
    opening = '<figure class="wide">' if entry.grid else "<figure>"
    return f"{opening}{picture}<figcaption>{caption}</figcaption></figure>\n"
