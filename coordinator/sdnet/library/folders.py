"""Which directories the library shows, and which of the page's folders each belongs to."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from sdnet.library.marks import EARLIER, is_farm_folder


class Kind(Enum):
    PLAIN = auto()
    FARM = auto()
    EARLIER = auto()  # a farm's pictures that others have replaced


class Folder(NamedTuple):
    """One that the page offers: a root, a farm or a farm's earlier pictures."""

    id: str
    path: Path
    name: str
    kind: Kind


class Placement(NamedTuple):
    """A directory's place in the library."""

    folder: Folder
    kind: Kind  # its own, which is plain for a subfolder of a farm
    shows_all: bool  # or else only sdnet's pictures


def opaque_id(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:20]


def readable(text: str) -> str:
    """A name that is not UTF-8, or a broken prompt, with a replacement character for what cannot be written."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class Roots:
    """The gallery and the --library folders. They may overlap, and a directory then belongs to the nearest."""

    def __init__(self, gallery: Path, libraries: Sequence[Path] = ()) -> None:
        self.gallery = Path(os.path.realpath(gallery))
        self._libraries = [Path(os.path.realpath(folder)) for folder in libraries]
        self._names = {self.gallery: "Gallery"}
        for root in self._libraries:
            name = root.name or "Disk"
            if sum(other.name == root.name for other in set(self._libraries)) > 1:
                name = f"{name} ({root.parent.name})"
            self._names.setdefault(root, readable(name))
        self.paths = list(self._names)

    def place(self, directory: Path) -> Placement | None:
        """None for a directory that is outside the roots, or hidden."""
        above = [root for root in self.paths if _is_shown_under(directory, root)]
        if not above:
            return None
        root = max(above, key=lambda root: len(root.parts))
        kind = Kind.PLAIN
        if is_farm_folder(directory):
            kind = Kind.FARM
        elif directory.name == EARLIER and is_farm_folder(directory.parent):
            kind = Kind.EARLIER
        path = root if kind is Kind.PLAIN else directory
        name = "/".join([self._names[root], *map(readable, path.relative_to(root).parts)])
        folder_kind = Kind.FARM if kind is Kind.PLAIN and is_farm_folder(root) else kind
        folder = Folder(opaque_id(os.fsencode(path)), path, name, folder_kind)
        return Placement(folder, kind, any(each in self._libraries for each in above))


def _is_shown_under(directory: Path, root: Path) -> bool:
    depth = len(root.parts)
    return directory.parts[:depth] == root.parts and not any(part.startswith(".") for part in directory.parts[depth:])
