"""Stars, and which of a farm's pictures are kept or rejected.

They are stored beside the pictures, so they go along with a copy of the folder and no picture's file changes. The page,
`sdnet pick` and a running farm can all use them at once.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import BinaryIO

from sdnet_proto.errors import SdnetError
from sdnet_proto.storage import locked, write_atomically

VERSION = 1
MARKS = ".sdnet-marks.json"
JOURNAL = ".journal.sqlite"  # which makes a folder a farm's
EARLIER = "earlier"  # the subfolder for a farm's pictures that others have replaced
_LOCK = ".sdnet-marks.lock"
_END_BYTES = 1 << 14


class Verdict(StrEnum):
    KEPT = "kept"
    REJECTED = "rejected"


def content_id(file: BinaryIO) -> str:
    """Tells pictures apart by their size and both ends, since hashing a large library whole would take minutes."""
    size = file.seek(0, os.SEEK_END)
    digest = hashlib.sha256(str(size).encode())
    for start in (0, max(size - _END_BYTES, 0)):
        file.seek(start)
        digest.update(file.read(_END_BYTES))
    return digest.hexdigest()[:24]


def content_id_of(path: Path) -> str:
    with open(path, "rb") as file:
        return content_id(file)


def content_at(path: Path) -> str | None:
    """The content id, or None if no file can be read there."""
    with suppress(OSError):
        if os.path.isfile(path):
            return content_id_of(path)
    return None


def is_farm_folder(folder: Path) -> bool:
    return os.path.isfile(folder / JOURNAL)


@dataclass
class Marks:
    """A star follows a picture's content through a rename. A verdict is on one picture under one name.

    So a reject's replacement is unmarked from the moment that it has the name, and two rows with equal pictures can
    have different verdicts.
    """

    stars: set[str] = field(default_factory=set)  # content ids
    verdicts: dict[str, dict[str, Verdict]] = field(default_factory=dict)  # by file name, then by content id

    def verdict(self, name: str, content: str) -> Verdict | None:
        return self.verdicts.get(name, {}).get(content)

    def verdict_on_file(self, folder: Path, name: str) -> Verdict | None:
        """On whichever picture has this name now. The file is read only if the name has a verdict."""
        return self.verdict(name, content_at(folder / name) or "") if self.verdicts.get(name) else None

    def set_verdict(self, name: str, content: str, verdict: Verdict | None) -> None:
        own = self.verdicts.setdefault(name, {})
        if verdict:
            own[content] = verdict
        else:
            own.pop(content, None)


def read_marks(folder: Path) -> Marks:
    path = folder / MARKS
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] > VERSION:
            raise SdnetError(f"{path} is from a newer sdnet; upgrade sdnet to use the marks in this folder")
        verdicts = {
            name: {content: Verdict(verdict) for content, verdict in own.items()}
            for name, own in stored["verdicts"].items()
        }
        return Marks(set(map(str, stored["stars"])), verdicts)
    except (FileNotFoundError, NotADirectoryError):
        return Marks()
    except OSError as error:
        raise SdnetError(f"{path} cannot be read: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise SdnetError(f"{path} is damaged; restore it, or delete it to clear this folder's marks") from None


@contextmanager
def changing_marks(folder: Path) -> Iterator[Marks]:
    """The changes are written at the end, all or none."""
    try:
        with locked(folder / _LOCK):
            marks = read_marks(folder)
            yield marks
            verdicts = {name: own for name, own in marks.verdicts.items() if own}
            stored = {"version": VERSION, "stars": sorted(marks.stars), "verdicts": verdicts}
            write_atomically(folder / MARKS, json.dumps(stored, indent=1).encode())
    except OSError as error:
        raise SdnetError(f"the marks cannot be written in {folder}: {error.strerror}") from None
