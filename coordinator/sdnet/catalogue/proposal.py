"""What a pull would do, and the doing of it."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from sdnet.catalogue.local_files import LocalFiles
from sdnet.catalogue.offers import Offer
from sdnet.catalogue.recognition import recognise
from sdnet.context import active_context
from sdnet.files.download import bytes_left, check_room, download
from sdnet.files.errors import ModelError
from sdnet.files.integrity import note_download
from sdnet.files.listings import RemoteFile
from sdnet.files.onnx_files import check_onnx
from sdnet.lookup import pulls
from sdnet.lookup.models_folder import ModelsFolder
from sdnet.lookup.pulls import Pull, PulledFile

MAIN = "main"


@dataclass(frozen=True)
class ProposedFile:
    """The file, or the diffusers folder, that one option will take."""

    role: str  # such as "denoiser" or "text encoder"
    path: Path
    size: int
    offer: Offer | None = None  # None if the user has it
    published: str = ""
    sha256: str = ""
    licence: str = ""  # if it is not the main file's
    copies: Mapping[str, Path] = field(default_factory=dict)  # the user's, of some files of a folder, by remote name

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def is_here(self) -> bool:
        return self.offer is None

    @property
    def downloads(self) -> dict[Path, RemoteFile]:
        """A folder is filled under a hidden name, so that no listing shows half a model."""
        if self.offer is None:
            return {}
        if not self.offer.is_folder:
            return {self.path: self.offer.files[0]}
        return {self.unfinished / self.offer.inner_name(file): file for file in self.offer.files}

    @property
    def unfinished(self) -> Path:
        return self.path.with_name(f".{self.path.name}.part")

    @property
    def lacking(self) -> dict[Path, RemoteFile]:
        """The downloads of which the user has no copy."""
        return {target: file for target, file in self.downloads.items() if file.name not in self.copies}

    @property
    def bytes_left(self) -> int:
        return sum(bytes_left(file, target) for target, file in self.lacking.items())


@dataclass(frozen=True)
class Proposal:
    name: str  # what -m, --lora or the like then takes
    title: str
    kind: str  # as `ModelsFolder` names it; empty if only the whole file can tell
    by_option: Mapping[str, ProposedFile]  # the main file is first, under MAIN
    folder: ModelsFolder
    pulled_as: str = ""  # the catalogue's name, which one of the user's own files may have taken
    address: str = ""
    licence: str = ""
    page: str = ""
    family: str = ""
    quant: str = ""
    quants: tuple[str, ...] = ()  # all that can be asked for
    reasons: tuple[str, ...] = ()
    fits: bool = True  # whether the present devices hold it with nothing streamed
    is_pulled: bool = False  # an earlier pull left nothing to do

    @property
    def files(self) -> tuple[ProposedFile, ...]:
        return tuple(self.by_option.values())

    @property
    def bytes(self) -> int:
        """What is left to download, as far as the host states sizes."""
        return sum(file.bytes_left for file in self.files)


def check_disk(proposal: Proposal) -> None:
    check_room({target: remote for file in proposal.files for target, remote in file.lacking.items()})


def pull(proposal: Proposal) -> Proposal:
    """Download what is missing, with progress and cancellation through the active context. Calling it again resumes.

    It returns the proposal, completed if the file's kind was not known before.
    """
    if proposal.is_pulled:
        return proposal
    pulls.check_writable()
    check_disk(proposal)
    try:
        for file in reversed(proposal.files):  # the main file comes last, since listings show it as a model that works
            _fetch(file)
        if not proposal.kind:
            proposal = _filed(proposal)
        files = {option: _as_pulled(file) for option, file in proposal.by_option.items()}
        main = files.pop(MAIN)
        name = proposal.pulled_as or proposal.name
        pulls.remember(Pull(name, proposal.kind, proposal.address, proposal.quant, main, files, proposal.quants))
    except OSError as problem:
        raise ModelError(f"cannot save {problem.filename or proposal.title}: {problem.strerror}") from None
    return proposal


def _fetch(file: ProposedFile) -> None:
    is_folder = file.offer is not None and file.offer.is_folder
    if is_folder and file.path.exists():  # the same proposal was pulled before
        return
    for target, remote in file.downloads.items():
        active_context().cancellation.check()
        if (copy := file.copies.get(remote.name)) and not target.exists():
            _link_or_copy(copy, target)
        download(remote, target, replace=is_folder)
    if is_folder:
        file.unfinished.rename(file.path)
    elif file.offer is not None and file.offer.is_detector:
        try:
            check_onnx(file.path)
        except ModelError:
            file.path.unlink()
            raise


def _link_or_copy(copy: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(copy.resolve(), target)
    except (OSError, AttributeError):  # another disk, or Android
        shutil.copyfile(copy, target)


def _filed(proposal: Proposal) -> Proposal:
    """Move a file whose header could not be read beforehand to the folder for its kind."""
    [file] = proposal.files
    assert file.offer is not None
    try:
        found = recognise(str(file.path), file.offer.name)
    except ModelError:
        file.path.unlink()
        raise
    path = LocalFiles(proposal.folder).free_path(file.offer, found.kind, found.model_folder)
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(file.path, path)
    filed = {MAIN: replace(file, role=found.kind, path=path)}
    return replace(proposal, name=path.stem, kind=found.kind, family=found.family, by_option=filed)


def _as_pulled(file: ProposedFile) -> PulledFile:
    if file.sha256:
        note_download(file.path, file.sha256)
    return PulledFile(str(file.path.absolute()), file.published, file.sha256, file.is_here)
