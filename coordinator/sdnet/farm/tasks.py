"""Follows the pictures of a run, and the grids that wait for them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from sdnet.farm.jobfile import JobRow
from sdnet.farm.journal import Picture
from sdnet.farm.picture_names import FileType
from sdnet.farm.plans import Action, Claim, Plan
from sdnet.farm.row_expansion import digest
from sdnet.options.expansion import Series
from sdnet.pictures import encode_picture, read_picture


@dataclass(eq=False)
class Task:
    """One picture or one grid, from the reading of its row to its end."""

    row: JobRow
    claim: Claim
    grid: Grid | None  # that it is, or is a part of
    plan: Plan | None = None
    file_list: Callable[[], str] | None = None  # of the model files that draw it
    has_ended: bool = False
    result: Picture | None = None  # None if it failed


@dataclass
class Grid:
    """The grid of a row with `vary`. It is made when the last of its pictures is there."""

    series: Series
    cells: list[Task] = field(default_factory=list)
    task: Task | None = None

    @property
    def has_true_labels(self) -> bool:
        """Whether each picture has, or is about to have, the settings that its row now asks for."""
        return all(cell.plan and cell.plan.action not in (Action.PROTECT, Action.WAIT) for cell in self.cells)

    @property
    def is_due(self) -> bool:
        task = self.task
        is_wanted = task and task.plan and task.plan.action is Action.DRAW and not task.has_ended
        return bool(is_wanted) and all(cell.has_ended for cell in self.cells)

    def encoding(self, kind: FileType) -> str:
        """As for a picture, but it also changes when one of the grid's pictures is redone."""
        redone = []
        for cell in self.cells:
            picture = cell.plan and (cell.plan.picture or cell.plan.current)
            if picture and (picture.seed, picture.subseed) != (cell.claim.wanted.options.seed, None):
                redone.append((cell.claim.wanted.place, picture.seed, picture.subseed))
        return f"{kind.encoding} {digest(redone)}" if redone else kind.encoding

    def encoded(self, folder: Path, kind: FileType) -> bytes:
        image = self.series.grid(read_picture(folder / str(cell.result.file)) for cell in self.cells if cell.result)
        assert image is not None
        return encode_picture(image, kind.format.upper(), quality=kind.quality)
