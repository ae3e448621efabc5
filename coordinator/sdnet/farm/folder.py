"""Opens a farm's folder for one command, and writes its manifest and contact sheets."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sdnet.farm.contact_sheets import earlier_sheets, write_contact_sheets
from sdnet.farm.delivery import Delivery
from sdnet.farm.journal import Journal, JournalError
from sdnet.farm.listing import Listing
from sdnet.farm.manifest import JobFile, listed_before, was_unfinished, write_manifest
from sdnet.farm.verdicts import Verdicts


class FarmFolder:
    def __init__(self, journal: Journal) -> None:
        self.path = journal.folder
        self.journal = journal
        self.verdicts = Verdicts(self.path)
        self.listing = Listing(journal)
        self.delivery = Delivery(journal, self.listing, self.verdicts)
        self.delivery.recover()

    def write_lists(self, job_file: JobFile | None, *, unfinished: bool) -> Path | None:
        """Returns the manifest. With no picture to list, an earlier run's stays, since a flag may be mistyped."""
        if not self.listing.has_pictures():
            return None
        try:
            sheets = earlier_sheets(self.path)
            if unfinished:
                self.listing.carry_over(listed_before(self.path))
            # The manifest is quick, and a process that is told to stop may soon be killed.
            manifest = write_manifest(self.path, self.listing.entries(), unfinished=unfinished, job_file=job_file)
            write_contact_sheets(self.path, self.listing.entries(), sheets)
        except OSError as error:
            raise JournalError(
                f"the pictures are in {self.path}, but the manifest and contact sheets cannot be written there: "
                f"{error.strerror}. The same command writes them"
            ) from error
        return manifest


@contextmanager
def opened_folder(path: Path) -> Iterator[FarmFolder]:
    with Journal(path) as journal:
        yield FarmFolder(journal)


def go_back(path: Path) -> None:
    """Give the delivery names to the pictures in earlier/ that are marked as kept. No job file is needed."""
    with opened_folder(path) as folder:
        folder.listing.carry_over(listed_before(path), with_errors=True)
        if folder.delivery.bring_back_kept():
            folder.write_lists(None, unfinished=was_unfinished(path))
