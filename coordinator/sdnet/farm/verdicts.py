"""Tells which of a farm's files are kept or rejected. The user may mark them while the farm runs."""

from __future__ import annotations

import os
from pathlib import Path

from sdnet.farm.journal import JournalError, Picture
from sdnet.library.marks import MARKS, Marks, Verdict, content_at, read_marks
from sdnet_proto.errors import SdnetError


class Verdicts:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._read: tuple[tuple[int, ...], Marks] = (), Marks()

    @property
    def marks(self) -> Marks:
        """They are read again whenever their file has changed."""
        try:
            status = os.stat(os.path.join(self._folder, MARKS))
            stamp: tuple[int, ...] = status.st_ino, status.st_mtime_ns, status.st_size
        except FileNotFoundError:
            stamp = ()
        if stamp != self._read[0]:
            try:
                self._read = stamp, read_marks(self._folder)
            except SdnetError as error:  # To go on could replace a kept picture.
                raise JournalError(str(error)) from None
        return self._read[1]

    def of(self, name: str) -> Verdict | None:
        return self.marks.verdict_on_file(self._folder, name)

    def marked(self, verdict: Verdict) -> list[str]:
        names = [name for name, by_content in self.marks.verdicts.items() if verdict in by_content.values()]
        return [name for name in names if self.of(name) is verdict]

    def is_kept(self, picture: Picture) -> bool:
        """A kept picture stays so when it is retouched."""
        by_content = self.marks.verdicts.get(picture.name, {})
        if Verdict.KEPT not in by_content.values() or not (content := content_at(self._folder / picture.name)):
            return False
        return by_content.get(content, None if content == picture.content else Verdict.KEPT) is Verdict.KEPT

    def is_rejected(self, picture: Picture) -> bool:
        """A reject stays so when it is deleted."""
        by_content = self.marks.verdicts.get(picture.name)
        if not by_content:
            return False
        return by_content.get(content_at(self._folder / picture.name) or picture.content or "") is Verdict.REJECTED
