"""The HTML of a farm's index.html, which shows its pictures and failures without any JavaScript."""

from __future__ import annotations

from html import escape
from pathlib import Path
from urllib.parse import quote

from sdnet.farm.manifest_entry import ManifestEntry
from sdnet.farm.ownership import head

_COLUMNS_SHOWN = 5  # a shop's export may have fifty
_COLUMN_CHARACTERS = 80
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
.kept, .rejected { width: fit-content; padding: 0 6px; border-radius: 4px; color: #fff; background: #176f37 }
.rejected { background: #b42323 }
.wide { grid-column: 1 / -1 }
.wide img { display: block; width: auto; max-width: 100%; aspect-ratio: auto }
</style>
"""
_UNFINISHED = '<p class="error wide">This run stopped before its end. The same command draws the rest.</p>\n'


def is_page(path: Path) -> bool:
    return head(path).startswith(_PAGE.partition("<style>")[0].encode())


def page_start(*, unfinished: bool) -> str:
    return _PAGE + _UNFINISHED if unfinished else _PAGE


def _shortened(text: str) -> str:
    return text if len(text) <= _COLUMN_CHARACTERS else text[: _COLUMN_CHARACTERS - 1] + "…"


def figure(entry: ManifestEntry) -> str:
    details = [entry.origin, *entry.workers]
    if entry.seconds:
        details.append(f"{entry.seconds:.1f} s")
    picture = ""
    if entry.file is not None:
        link = "./" + quote(entry.file, errors="replace")
        picture = f'<a href="{link}"><img src="{link}" loading="lazy" alt="{escape(entry.prompt[:200])}"></a>'
    if entry.error or entry.file is None:  # A picture has both if its replacement failed.
        picture += f'<p class="error">{escape(entry.error or "not drawn")}</p>'
    columns = map(_shortened, entry.column_captions[:_COLUMNS_SHOWN])
    caption = (
        (f'<b class="{entry.verdict}">{entry.verdict}</b>' if entry.verdict else "")
        + f'<div dir="auto">{escape(entry.prompt)}</div>'
        + "".join(f"<b>{escape(text)}</b>" for text in entry.differences)
        + "".join(f'<small dir="auto">{escape(text)}</small>' for text in columns)
        + "".join(f"<small>{escape(text)}</small>" for text in (entry.file, ", ".join(details)) if text)
    )
    opening = '<figure class="wide">' if entry.grid else "<figure>"
    return f"{opening}{picture}<figcaption>{caption}</figcaption></figure>\n"
