"""Lists what the current run's job file holds, for the manifest. The list is on disk, so that memory stays flat."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from sdnet.farm.journal import Caption, Journal, Picture
from sdnet.farm.manifest import ManifestEntry
from sdnet.farm.ownership import is_whole
from sdnet.options import FIELDS, UPSCALE, FieldKind
from sdnet.pictures import Parameters, PictureError, read_metadata

_CONTROL_SETTINGS = {each.flag for each in FIELDS.values() if each.is_control_column and each.kind is FieldKind.VALUE}
_SCHEMA = (
    # `picture` is the one that the row has now, and `coming` the one that is to replace it.
    "CREATE TEMP TABLE rows (id INTEGER PRIMARY KEY, line, prompt, columns, grid, picture, coming, error)",
    "CREATE INDEX rows_by_picture ON rows (picture)",
    "CREATE INDEX rows_by_coming ON rows (coming)",
)


def _storable(text: str) -> str:
    """SQLite takes only valid Unicode, which a file name in a message may not be."""
    return text.encode(errors="backslashreplace").decode()


class _Differences:
    """Collects the flags whose values differ between a run's pictures."""

    def __init__(self) -> None:
        self._first: dict[str, str] = {}
        self._changed: set[str] = set()
        self._given = Counter[str]()
        self._pictures = 0

    def add(self, settings: dict[str, str]) -> None:
        self._pictures += 1
        self._given.update(list(settings))
        for flag, value in settings.items():
            if self._first.setdefault(flag, value) != value:
                self._changed.add(flag)

    def __contains__(self, flag: str) -> bool:
        # Every ControlNet has these settings, so they say nothing about a picture beside one that has no ControlNet.
        return flag in self._changed or (self._given[flag] < self._pictures and flag not in _CONTROL_SETTINGS)


class Listing:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        for statement in _SCHEMA:
            journal.query(statement)

    def add(self, line: int, prompt: str, columns: Mapping[str, str], *, grid: bool = False) -> int:
        """Returns the entry's id. It is left out of the manifest until it has a picture or an error."""
        stored = json.dumps(dict(columns))
        return self._journal.insert("rows", line=line, prompt=_storable(prompt), columns=stored, grid=grid)

    def show(self, entry: int, picture: Picture | None, coming: Picture | None = None) -> None:
        ids = (each.id if each else None for each in (picture, coming))
        self._journal.query("UPDATE rows SET picture = ?, coming = ? WHERE id = ?", *ids, entry)

    def delivered(self, picture: Picture, replaced: Picture | None) -> None:
        update = "UPDATE rows SET picture = ?, coming = NULL, error = NULL WHERE coming = ? OR picture = ?"
        self._journal.query(update, picture.id, picture.id, replaced.id if replaced else None)

    def failed(self, entry: int, error: str | None) -> None:
        self._journal.query("UPDATE rows SET error = ?, coming = NULL WHERE id = ?", error and _storable(error), entry)

    def has_pictures(self) -> bool:
        return bool(self._journal.value("SELECT 1 FROM rows WHERE picture IS NOT NULL LIMIT 1"))

    def has(self, file: str) -> bool:
        return bool(
            self._journal.value("SELECT 1 FROM pictures JOIN rows ON picture = +pictures.id WHERE file = ?", file)
        )

    def carry_over(self, earlier: Iterable[ManifestEntry], *, with_errors: bool = False) -> None:
        """List the entries of an earlier run that this one has not reached."""
        for old in earlier:
            picture = self._journal.picture("file = ?", _storable(old.file)) if old.file else None
            if picture and (self.has(picture.name) or not is_whole(self._journal.folder / picture.name)):
                continue
            entry = self.add(old.line, old.prompt, old.columns, grid=old.grid)
            self.show(entry, picture)
            self.failed(entry, old.error if with_errors else None)
            if picture:
                caption = Caption(old.prompt, {}, old.varied).stored()
                self._journal.query(
                    "UPDATE pictures SET caption = ? WHERE id = ? AND caption IS NULL", caption, picture.id
                )

    def entries(self) -> Iterator[ManifestEntry]:
        """The finished and failed rows, in the job file's order."""
        joined = "FROM rows LEFT JOIN pictures ON pictures.id = picture"
        differences = _Differences()
        with self._journal.explained():
            for (stored,) in self._journal.streamed(f"SELECT caption {joined} WHERE caption NOT NULL AND NOT grid"):
                differences.add(Caption(*json.loads(stored)).settings)
            rows = self._journal.streamed(
                f"SELECT line, prompt, columns, grid, error, file, seed, subseed, caption, workers, seconds {joined} "
                "WHERE picture IS NOT NULL OR error IS NOT NULL ORDER BY line, rows.id"
            )
            for line, prompt, columns, grid, error, file, seed, subseed, stored, workers, seconds in rows:
                caption = Caption(*json.loads(stored)) if stored else Caption(self._prompt_in(file) or prompt, {}, {})
                yield ManifestEntry(
                    line=line,
                    file=file,
                    prompt=caption.prompt,
                    seed=None if caption.settings.get("mode") == UPSCALE else seed,
                    workers=tuple(map(str, json.loads(workers or "[]"))),
                    seconds=seconds and float(seconds),
                    error=error,
                    varied=_varied(caption, differences, seed, subseed),
                    grid=bool(grid),
                    columns=json.loads(columns),
                )

    def _prompt_in(self, file: str | None) -> str | None:
        """The journals of earlier releases hold no prompts."""
        with suppress(PictureError):
            if file and (text := read_metadata(self._journal.folder / file).parameters):
                return Parameters.parse(text).prompt
        return None


def _varied(caption: Caption, differences: _Differences, seed: int, subseed: int | None) -> dict[str, str]:
    varied = dict(caption.varied)
    for flag, value in caption.settings.items():
        if flag in differences:
            varied.setdefault(flag, value)
    # A picture that was redone has other seeds than its row asks for.
    if "seed" in varied:
        varied["seed"] = str(seed)
    if subseed is not None:
        varied["subseed"] = str(subseed)
    return varied
