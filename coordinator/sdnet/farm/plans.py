"""Decides what a run does for each picture that the job file asks for, and under which name.

A row's *own* picture is the one that the journal has for its present settings. Its *current* picture is the one under
its delivery name. They differ once the row has been edited.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from sdnet.farm.delivery import Delivery
from sdnet.farm.journal import Journal, Picture
from sdnet.farm.manifest import listed_before
from sdnet.farm.ownership import is_whole
from sdnet.farm.row_expansion import WantedPicture
from sdnet.farm.verdicts import Verdicts
from sdnet.migrations.journal import name_before_clash
from sdnet.options import UPSCALE
from sdnet.options.expansion import random_seed
from sdnet.options.name_templates import fields_in

log = logging.getLogger(__name__)


class Action(Enum):
    NOTHING = auto()  # The row's own picture is there.
    PROTECT = auto()  # The row has changed, but its current picture is kept.
    WAIT = auto()  # The row needs a picture, but only rejects are being drawn.
    DRAW = auto()
    CONVERT = auto()  # from a PNG of the same picture
    RENAME = auto()  # The picture is in earlier/, or has another ending.


@dataclass
class Claim:
    """One picture of this run."""

    entry: int  # in the listing
    wanted: WantedPicture
    own: Picture | None = None


class Plan(NamedTuple):
    action: Action
    current: Picture | None  # None if the row has none
    picture: Picture | None = None  # the one that is to take its place, with the name that it is to have
    source: Picture | None = None  # what is converted or renamed
    is_current_there: bool = True  # False if there is none, or its file is gone or cut off


class Planner:
    """With `redo`, only the rejects are drawn."""

    def __init__(self, journal: Journal, delivery: Delivery, verdicts: Verdicts, *, redo: bool) -> None:
        self._journal = journal
        self._delivery = delivery
        self._verdicts = verdicts
        self._redo = redo
        self._unclaimed = f"file = name AND run < {journal.run}"  # the current pictures that no row has claimed yet

    def claim_own(self, claim: Claim, *, of_any_type: bool = False) -> None:
        """A picture of another file type may be a later row's, so it is taken only once all rows have been read."""
        wanted = claim.wanted
        ending = "%" if of_any_type else f"%{wanted.type.suffix}"
        unclaimed = "request = ? AND run < ? AND chosen AND name LIKE ? ORDER BY run DESC, first"
        claim.own = self._journal.picture(unclaimed, wanted.key, self._journal.run, ending)
        if claim.own:
            self._journal.claim(claim.own)
            self._journal.update(claim.own.id, slot=wanted.name.slot, caption=wanted.caption.stored())

    def must_wait(self, claim: Claim) -> bool:
        """Whether the picture might displace one that a later row of the job file still asks for."""
        if claim.own and claim.own.is_current:
            return self._stale_namesake(claim.own, claim.wanted) is not None
        if self._redo or self._predecessor(claim):
            return True
        unclaimed = "request = ? AND run < ? AND chosen"
        return not claim.own and self._journal.picture(unclaimed, claim.wanted.key, self._journal.run) is not None

    def current(self, claim: Claim) -> Picture | None:
        """Find and claim the row's current picture."""
        is_own = claim.own and claim.own.is_current
        current = claim.own if is_own else self._predecessor(claim)
        if current is None:
            return None
        if not is_own:
            self._journal.claim(current)
        if (stale := self._stale_namesake(current, claim.wanted)) and self._may_tidy(current, stale):
            log.info("%s is the picture of line %d, so it becomes %s", current.name, claim.wanted.line, stale.name)
            current = self._delivery.rename(current, stale.name, stale)
            if is_own:
                claim.own = current
        return current

    def plan(self, claim: Claim, current: Picture | None, encoding: str, *, may_make: bool) -> Plan:
        """`may_make` is False if a picture that is missing or out of date is to stay so."""
        is_there = current is not None and self._is_there(current)
        return self._plan(claim, current, encoding, may_make, is_there)._replace(is_current_there=is_there)

    def _plan(self, claim: Claim, current: Picture | None, encoding: str, may_make: bool, is_there: bool) -> Plan:
        wanted, own = claim.wanted, claim.own
        is_up_to_date = (
            own is not None
            and own.is_current
            and own.encoding == encoding
            and own.name.endswith(wanted.type.suffix)
            and is_there
        )
        if self._redo and current and self._verdicts.is_rejected(current):
            if wanted.grid:
                log.warning("%s is a grid, so it cannot be redone; reject its pictures instead", current.name)
            elif wanted.options.mode != UPSCALE:
                return Plan(Action.DRAW, current, self._reserve(claim, current, encoding, *self._new_seeds(claim)))
            elif is_up_to_date:
                log.warning("%s is not redone, since no seed changes it; change its row first", current.name)
            else:
                may_make = True
        if is_up_to_date:
            return Plan(Action.NOTHING, current)
        if not may_make:
            return Plan(Action.WAIT, current)
        if current and is_there and self._verdicts.is_kept(current):
            return Plan(Action.PROTECT, current)
        return self._making(claim, current, encoding)

    def abandon(self, picture: Picture) -> None:
        """Free a failed picture's number and name, so that a mistyped flag does not use them all up."""
        self._journal.query("DELETE FROM pictures WHERE id = ? AND file IS NULL AND content IS NULL", picture.id)

    def _making(self, claim: Claim, current: Picture | None, encoding: str) -> Plan:
        wanted, own = claim.wanted, claim.own
        if own is None:
            seed = wanted.options.seed if wanted.options.seed >= 0 else random_seed()
            return Plan(Action.DRAW, current, self._reserve(claim, current, encoding, seed, None))
        same = "request = ? AND first = ? AND seed = ? AND subseed IS ? ORDER BY chosen DESC, abs(id) DESC"
        alike = self._journal.pictures(same, own.request, own.first, own.seed, own.subseed)
        files = {each.encoding: each for each in reversed(alike) if self._is_there(each)}
        is_lost = own.is_current and own.encoding == encoding and not self._is_there(own)
        if encoding in files and not is_lost:
            source = files[encoding]
            self._journal.update(source.id, slot=wanted.name.slot)
            name = self._name(claim, current, own.first, own.seed, own.subseed)
            return Plan(Action.RENAME, current, source._replace(name=name), source)
        picture = self._reserve(claim, current, encoding, own.seed, own.subseed)
        if "png" in files and encoding != "png" and not wanted.grid:
            return Plan(Action.CONVERT, current, picture, files["png"])
        return Plan(Action.DRAW, current, picture)

    def _is_there(self, picture: Picture) -> bool:
        return picture.file is not None and is_whole(self._journal.folder / picture.file)

    def _new_seeds(self, claim: Claim) -> tuple[int, int | None]:
        """A variation keeps its seed and gets a new subseed, or it would not be a variation of the same picture."""
        options = claim.wanted.options
        used = "SELECT 1 FROM pictures WHERE ? IN (seed, subseed) LIMIT 1"
        new = random_seed()
        while new in (options.seed, options.subseed) or self._journal.value(used, new):
            new = random_seed()
        return (options.seed, new) if options.subseed_strength else (new, None)

    def _reserve(self, claim: Claim, current: Picture | None, encoding: str, seed: int, subseed: int | None) -> Picture:
        """Commit a picture's name and seed before it is made."""
        journal, wanted, own = self._journal, claim.wanted, claim.own
        was_only_begun = own and own.file is None and own.content is None and (own.seed, own.subseed) == (seed, subseed)
        if own and was_only_begun:
            number = own.id
            journal.update(number, name="")  # or its own reservation would be in its way
        else:
            number = journal.next_id(is_first=own is None)
            journal.insert(
                "pictures",
                id=number,
                request=wanted.key,
                first=own.first if own else number,
                chosen=not (own or self._redo),  # Any other is chosen when it is delivered.
                lineage=own.lineage if own else number,
                run=journal.run,
                slot=wanted.name.slot,
                name="",
                encoding=encoding,
                seed=seed,
                subseed=subseed,
                caption=wanted.caption.stored(),
                files=own.files if own else None,
            )
        journal.update(
            number, name=self._name(claim, current, own.first if own else number, seed, subseed), encoding=encoding
        )
        journal.commit()
        [picture] = journal.pictures("id = ?", number)
        return picture

    def _name(self, claim: Claim, current: Picture | None, number: int, seed: int, subseed: int | None) -> str:
        """The delivery name for the picture with this number. It is the current picture's, or else a free one."""
        asked, suffix, own = claim.wanted.name, claim.wanted.type.suffix, claim.own
        stem = asked.stem(seed, subseed)
        if asked.slot is None:
            named = current or own
            stem = Path(named.name).stem if named else f"{number:05d}-{stem}".rstrip("-")
        elif own and own.file and own.name.endswith(suffix) and (own.is_current or not asked.is_fixed):
            is_true = not asked.holds_seed or (own.seed, own.subseed) == (seed, subseed)
            stem = Path(own.name).stem if is_true else stem
        name = stem + suffix
        if self._journal.is_free(name) or (current and current.name.casefold() == name.casefold()):
            return name
        if current and current.name.casefold().startswith(f"{stem}-".casefold()) and current.name.endswith(suffix):
            return current.name  # which it got because another file has the name
        return self._journal.free_name(name, number)

    def _predecessor(self, claim: Claim) -> Picture | None:
        """The picture that the row had before it was edited, unless another row has claimed it."""
        journal, wanted, own = self._journal, claim.wanted, claim.own
        if own and (found := journal.picture(f"lineage = ? AND {self._unclaimed}", own.lineage)):
            return found
        return self._under_its_name(wanted) or self._on_its_line(wanted)

    def _under_its_name(self, wanted: WantedPicture) -> Picture | None:
        journal = self._journal
        if wanted.name.slot is None:
            return None
        if not wanted.name.is_fixed:  # Such a slot tells the row only if no other row has it too.
            sharing = journal.pictures("slot = ? AND file = name LIMIT 2", wanted.name.slot)
            return sharing[0] if len(sharing) == 1 and sharing[0].run < journal.run else None
        name = wanted.name.stem(wanted.options.seed) + wanted.type.suffix
        likeliest = "ORDER BY name LIKE ? DESC, json_extract(caption, '$[0]') IS ? DESC, run DESC, lineage"
        values = (wanted.name.slot, f"%{wanted.type.suffix}", wanted.caption.prompt)
        found = journal.picture(f"slot = ? AND {self._unclaimed} {likeliest}", *values)
        return found or journal.picture(f"file = ? AND {self._unclaimed}", name)

    def _on_its_line(self, wanted: WantedPicture) -> Picture | None:
        """Only its line ties a mended row to a picture that is numbered, or named after the prompt."""
        listed = self._files_by_line.get(wanted.line, [])[wanted.place :] if self._redo else []
        found = self._journal.picture(f"file = ? AND {self._unclaimed}", listed[0]) if listed else None
        if found is None:
            return None
        if wanted.name.slot is None:
            return found if found.name.startswith(f"{found.lineage:05d}") else None
        return found if fields_in(wanted.name.template) and self._verdicts.is_rejected(found) else None

    @cached_property
    def _files_by_line(self) -> dict[int, list[str | None]]:
        """As the last run's manifest lists them."""
        files = defaultdict(list)
        for entry in listed_before(self._journal.folder):
            files[entry.line].append(entry.file)
        return files

    def _stale_namesake(self, current: Picture, wanted: WantedPicture) -> Picture | None:
        """Earlier releases left an edited row's old picture as A.png, and wrote the new one as A-3.png."""
        if current.content is not None or wanted.name.slot is None:
            return None
        name = name_before_clash(current.id, current.name)
        if name == current.name or wanted.name.slot == Path(current.name).stem:
            return None
        return self._journal.picture("file = ? AND run < ? AND content IS NULL", name, self._journal.run)

    def _may_tidy(self, current: Picture, stale: Picture) -> bool:
        if self._verdicts.is_kept(stale) or self._verdicts.is_kept(current) or not self._is_there(current):
            return False
        return not self._redo or self._verdicts.is_rejected(current) or self._verdicts.is_rejected(stale)
