"""What the manifest, its CSV, its page and the contact sheets have in common."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TextIO

from sdnet.library.marks import Verdict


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

    @property
    def column_captions(self) -> list[str]:
        """The user's cells that are not empty, each on one line after its heading."""
        captions = (f"{heading.lstrip('# ')}: {cell}" for heading, cell in self.columns.items() if cell)
        return [" ".join(caption.split()) for caption in captions]


@contextmanager
def replacing(path: Path, destination: Callable[[Path], Path] | None = None) -> Iterator[TextIO]:
    """Write a list whole or not at all. `destination` is given the finished file, and may choose another name for it.

    The caller holds the lists' lock. A farm that starts removes the usual partial files, so this is named otherwise.
    """
    partial = path.with_name(f".sdnet-new-{path.name}")
    partial.unlink(missing_ok=True)
    try:
        with open(partial, "x", encoding="utf-8", errors="replace", newline="") as file:
            yield file
        os.replace(partial, destination(partial) if destination else path)
    finally:
        partial.unlink(missing_ok=True)
