"""What the coordinator keeps of models under SDNET_HOME: downloads, and tensors that it converted."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sdnet.files import digests, hub
from sdnet.files.leases import remove_unless_leased
from sdnet_proto.home import home


class Holding(NamedTuple):
    model: str
    what: str
    folder: Path

    def free(self) -> int:
        """Gives the bytes that it freed. What another running process has loaded stays."""
        before = size_of(self.folder)
        remove_unless_leased(self.folder)
        return before - size_of(self.folder)


def size_of(path: Path) -> int:
    """Of a file, or of all below a folder. A link inside it counts for nothing, since deleting it frees nothing."""
    total = 0
    for file in (
        [path.resolve()] if path.is_file() else (Path(top, n) for top, _, names in os.walk(path) for n in names)
    ):
        with suppress(OSError):
            total += 0 if file.is_symlink() else file.stat().st_size
    return total


def holdings() -> Iterator[Holding]:
    downloads = home().absolute() / "hub" / f"v{hub.VERSION}"
    for folder in sorted(downloads.glob("*--*")):
        yield Holding(folder.name.replace("--", "/", 1), "download", folder)
    for folder in sorted((home() / "converted" / f"v{digests.VERSION}").glob("*/")):
        model = "(unknown)"
        with suppress(OSError, ValueError, KeyError, TypeError):
            record = home() / "hashes" / f"v{digests.VERSION}" / f"{folder.name}.json"
            model = _model_of(Path(json.loads(record.read_bytes())["path"]), downloads.resolve())
        yield Holding(model, "converted tensors", folder)
    for name in ("programs", "triton"):
        if (home() / name).is_dir():
            yield Holding("(kernels)", "compiled", home() / name)


def _model_of(file: Path, downloads: Path) -> str:
    if file.is_relative_to(downloads):
        return file.relative_to(downloads).parts[0].replace("--", "/", 1)
    return file.parents[1].name if (file.parent.parent / "model_index.json").exists() else file.stem
