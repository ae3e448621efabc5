"""Puts a picture under its delivery name, and the one that had the name into earlier/.

A move is committed to the journal first. The old file is then linked into earlier/, and the new one takes the name in
one rename. So the name always holds a whole picture. After any crash, the content under the name tells whether the
move happened, and it is concluded or forgotten.
"""

from __future__ import annotations

import errno
import filecmp
import io
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from sdnet.farm.journal import Journal, JournalError, Picture
from sdnet.farm.listing import Listing
from sdnet.farm.ownership import is_copy_of, is_plain_file, is_whole
from sdnet.farm.verdicts import Verdicts
from sdnet.library.marks import EARLIER, Verdict, changing_marks, content_at, content_id, content_id_of
from sdnet_proto.errors import SdnetError
from sdnet_proto.storage import partial_beside, write_atomically

_BAD_NAME = (errno.ENAMETOOLONG, errno.EINVAL, errno.EILSEQ, errno.EEXIST)  # The disk would take another name.
log = logging.getLogger(__name__)


class _Move(NamedTuple):
    """A record of the table `moves`."""

    picture: int
    file: str  # where the picture goes
    content: str
    replaced: int | None
    aside: str | None  # where the replaced picture goes, if it has a file worth keeping
    version: int | None  # of whichever of the two goes to earlier/


def _duplicate(source: Path, target: Path) -> None:
    """A link keeps the file's dates and takes no room, but Android and FAT have none."""
    target.parent.mkdir(exist_ok=True)
    if is_plain_file(source):
        with suppress(OSError, AttributeError):
            os.link(source, target)
            return
    if os.path.lexists(target):
        raise FileExistsError(errno.EEXIST, f"{target} is in the way")
    write_atomically(target, source.read_bytes())


def _remove_if_duplicate(path: Path, other: Path) -> None:
    if os.path.isfile(path) and os.path.isfile(other) and filecmp.cmp(path, other, shallow=False):
        path.unlink()


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = SdnetError if error.errno in _BAD_NAME else JournalError
        raise kind(f"cannot write {path}: {error.strerror}") from error


class Delivery:
    """Any thread may call it."""

    def __init__(self, journal: Journal, listing: Listing, verdicts: Verdicts) -> None:
        self._journal = journal
        self._folder = journal.folder
        self._listing = listing
        self._verdicts = verdicts
        self.set_aside = 0  # how many pictures it has moved to earlier/

    def recover(self) -> None:
        """Conclude or forget the moves that a crash interrupted."""
        with self._journal.explained():
            for move in self._journal.query(f"SELECT {', '.join(_Move._fields)} FROM moves"):
                self._conclude(_Move(*move))
            self._journal.query("DELETE FROM pictures WHERE NOT chosen AND file IS NULL AND content IS NULL")

    def deliver(self, picture: Picture, data: bytes, replaced: Picture | None) -> Picture:
        """Write a new file, and return the picture as it is then. If `replaced` has been kept meanwhile, it stays."""
        with self._journal.lock, _writing(self._folder / picture.name):
            content = content_id(io.BytesIO(data))
            if replaced and self._verdicts.is_kept(replaced) and is_whole(self._folder / replaced.name):
                file, version = self._aside(picture._replace(lineage=replaced.lineage))
                self._journal.update(picture.id, lineage=replaced.lineage)
                log.warning("%s has been kept meanwhile, so the new picture is %s", replaced.name, file)
                return self._move(_Move(picture.id, file, content, None, None, version), data)
            name = picture.name
            if not self._may_take(name, replaced) and not is_copy_of(self._folder / name, data):
                log.warning("%s was not drawn by this farm, so it is kept", self._folder / name)
                name = self._journal.free_name(name, picture.first)
            return self._replace(picture, name, content, data, replaced)

    def rename(self, picture: Picture, name: str, replaced: Picture | None) -> Picture:
        """Give a picture that has a file this delivery name, and return it as it is then."""
        assert picture.file is not None
        with self._journal.lock, _writing(self._folder / name):
            source = self._folder / picture.file
            return self._replace(picture, name, content_id_of(source), source, replaced)

    def bring_back_kept(self) -> list[Picture]:
        """Go back to each picture in earlier/ that is marked as kept."""
        asked = [file for file in self._verdicts.marks.verdicts if file.startswith(f"{EARLIER}/")]
        brought = []
        for file in asked:
            picture = self._journal.picture("file = ?", file)
            if self._verdicts.of(file) is Verdict.KEPT and picture:
                brought.append(self._bring_back(picture))
            elif self._verdicts.of(file) is Verdict.KEPT:
                log.warning("the journal does not know %s, so it stays there", self._folder / file)
            with changing_marks(self._folder) as marks:
                marks.verdicts.pop(file, None)
        return brought

    def _bring_back(self, picture: Picture) -> Picture:
        current = self._journal.picture("lineage = ? AND file = name", picture.lineage)
        name = picture.name
        if not (self._journal.is_free(name) or (current and current.name == name)):
            name = self._journal.free_name(name, picture.first)
        with changing_marks(self._folder) as marks:
            if current and self._verdicts.of(current.name) is Verdict.KEPT:
                marks.set_verdict(current.name, content_id_of(self._folder / current.name), None)
            marks.set_verdict(name, content_id_of(self._folder / str(picture.file)), Verdict.KEPT)
        log.info("%s is %s again", picture.file, name)
        return self.rename(picture, name, current)

    def _may_take(self, name: str, replaced: Picture | None) -> bool:
        path = self._folder / name
        if not os.path.lexists(path):
            return True
        return replaced is not None and os.path.isfile(path) and self._is_one_name(name, replaced.name)

    def _is_one_name(self, name: str, other: str) -> bool:
        """On Windows and macOS, two names that differ only in case are one file."""
        if name == other or name.casefold() != other.casefold():
            return name == other
        return not {name, other} <= set(os.listdir(self._folder))

    def _aside(self, picture: Picture) -> tuple[str, int]:
        """Its file in earlier/, and its version. It keeps the version that it had there before."""
        highest = self._journal.value("SELECT max(version) FROM pictures WHERE lineage = ?", picture.lineage)
        version = picture.version or (highest or 0) + 1
        stem, suffix = os.path.splitext(picture.name)
        while not self._journal.is_free(file := f"{EARLIER}/{stem}.v{version}{suffix}"):
            version += 1
        return file, version

    def _replace(
        self, picture: Picture, name: str, content: str, source: bytes | Path, replaced: Picture | None
    ) -> Picture:
        aside = version = None
        if replaced and os.path.isfile(old := self._folder / replaced.name):
            is_cut_copy = name == replaced.name and isinstance(source, bytes) and is_copy_of(old, source[:-1])
            if not is_cut_copy:
                aside, version = self._aside(replaced)
        move = _Move(picture.id, name, content, replaced.id if replaced else None, aside, version)
        self._carry_marks(picture, move, replaced)
        return self._move(move, source, replaced)

    def _carry_marks(self, picture: Picture, move: _Move, replaced: Picture | None) -> None:
        """The same picture under another name, or in another file type, has the same verdict and star."""
        if picture.is_current:
            before = picture
        elif replaced and (replaced.first, replaced.seed, replaced.subseed) == (
            picture.first,
            picture.seed,
            picture.subseed,
        ):
            before = replaced
        else:
            return
        content = content_at(self._folder / before.name) or ""
        known = self._verdicts.marks
        verdict = known.verdict(before.name, content)
        if verdict or content in known.stars:
            with changing_marks(self._folder) as marks:
                marks.set_verdict(move.file, move.content, verdict)
                if content in marks.stars:
                    marks.stars.add(move.content)

    def _move(self, move: _Move, source: bytes | Path, replaced: Picture | None = None) -> Picture:
        target = self._folder / move.file
        is_taken = os.path.lexists(target)
        staged = partial_beside(target)
        self._journal.insert("moves", **move._asdict())
        self._journal.commit()
        try:
            if isinstance(source, bytes):
                write_atomically(staged, source)
            else:
                _duplicate(source, staged)
            if replaced and move.aside:
                _duplicate(self._folder / replaced.name, self._folder / move.aside)
            if is_taken:
                os.replace(staged, target)
            else:  # This fails if another program has made such a file meanwhile.
                _duplicate(staged, target)
        finally:
            staged.unlink(missing_ok=True)
            self._conclude(move)
        self.set_aside += bool(move.aside)
        [picture] = self._journal.pictures("id = ?", move.picture)
        return picture

    def _conclude(self, move: _Move) -> None:
        journal = self._journal
        [picture] = journal.pictures("id = ?", move.picture)
        replaced = journal.picture("id = ?", move.replaced)
        is_set_aside = not move.aside or os.path.isfile(self._folder / move.aside)
        if is_set_aside and content_at(self._folder / move.file) == move.content:
            self._record(move, picture, replaced)
        elif replaced and move.aside:
            _remove_if_duplicate(self._folder / move.aside, self._folder / replaced.name)
        journal.query("DELETE FROM moves WHERE picture = ?", move.picture)
        journal.commit()

    def _record(self, move: _Move, picture: Picture, replaced: Picture | None) -> None:
        """Each step may be repeated."""
        journal = self._journal
        if move.file.startswith(f"{EARLIER}/"):
            journal.update(picture.id, file=move.file, content=move.content, version=move.version)
            return
        if picture.file and not self._is_one_name(picture.file, move.file):
            _remove_if_duplicate(self._folder / picture.file, self._folder / move.file)
        if replaced:
            if move.aside and not self._is_one_name(replaced.name, move.file):
                _remove_if_duplicate(self._folder / replaced.name, self._folder / move.aside)
            journal.update(replaced.id, file=move.aside, version=move.version)
            journal.query("UPDATE pictures SET lineage = ? WHERE lineage = ?", replaced.lineage, picture.lineage)
        journal.update(picture.id, name=move.file, file=move.file, content=move.content)
        choose = "UPDATE pictures SET chosen = (id = ?) WHERE request = ? AND first = ?"
        journal.query(choose, picture.id, picture.request, picture.first)
        self._listing.delivered(picture, replaced)
