"""What people call the cached weights. A label is a model's name and a module's, such as "sd15 unet (layers 1-4)"."""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from sdnet_proto.storage import PRIVATE_FILE, write_atomically

_FILES, _MOST = "[0-9a-f]" * 16 + ".json", 256
_MODULE = re.compile(r" \S+( \([^()]*\))?$")


class Label(NamedTuple):
    text: str
    digests: frozenset[str]
    path: Path

    @property
    def model(self) -> str:
        return _MODULE.sub("", self.text)


class Labels:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __iter__(self) -> Iterator[Label]:
        return filter(None, map(_read, self.folder.glob("*.json")))

    def add(self, text: str, digests: Collection[str], is_held: Callable[[str], bool]) -> None:
        """A module may have several graphs, as a VAE has, so what is still held of the others stays listed."""
        path = self.folder / f"{hashlib.sha256(text.encode()).hexdigest()[:16]}.json"
        before = known.digests if (known := _read(path)) else frozenset()
        after = {*digests, *filter(is_held, before.difference(digests))}
        with contextlib.suppress(OSError):
            if after != before:
                write_atomically(
                    path, json.dumps({"label": text, "digests": sorted(after)}).encode(), mode=PRIVATE_FILE
                )
                for old in sorted(self.folder.glob(_FILES), key=lambda each: each.stat().st_mtime)[:-_MOST]:
                    old.unlink()


def _read(path: Path) -> Label | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(path.read_bytes())
        return Label(str(stored["label"]), frozenset(stored["digests"]), path)
    return None
