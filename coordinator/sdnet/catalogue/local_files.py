"""Finds the copies that the user has of remote files, and free names for new ones."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from functools import cached_property
from itertools import count
from pathlib import Path, PureWindowsPath

from sdnet.catalogue.offers import Offer
from sdnet.files.containers import ONNX, SUFFIXES
from sdnet.files.download import bytes_left, cached_copy
from sdnet.files.integrity import remembered_sha256
from sdnet.files.listings import RemoteFile
from sdnet.lookup.models_folder import FILE_KINDS, MODULES, ModelsFolder
from sdnet.lookup.pulls import PulledFile, pulls
from sdnet.text.files import SUFFIXES as LISTED_SUFFIXES

MAX_STEM_BYTES = 160  # which leaves room for a number, a suffix and an unfinished download's own


class LocalFiles:
    """The files in the models folders, as they are when it is first asked."""

    def __init__(self, folder: ModelsFolder) -> None:
        self.folder = folder

    @cached_property
    def _listed(self) -> list[Path]:
        paths = (path for kind in FILE_KINDS for path in self.folder.listing(kind).values())
        return [Path(path) for path in dict.fromkeys(paths) if os.path.isabs(path)]

    @cached_property
    def _pulled_companions(self) -> list[PulledFile]:
        """They may lie in another models folder than the one that is given now."""
        return [file for pull in pulls() for file in pull.companions.values()]

    @cached_property
    def _by_size(self) -> dict[int, list[Path]]:
        """It has the files that lie in the folder of another kind too, and those inside diffusers folders."""
        found: dict[int, list[Path]] = {}
        pulled = (Path(file.path) for file in self._pulled_companions)
        for path in dict.fromkeys([*self._listed, *self.folder.all_files(), *pulled]):
            with suppress(OSError):
                found.setdefault(path.stat().st_size, []).append(path)
        return found

    def copy_of_file(self, file: RemoteFile) -> Path | None:
        """Only a hash can tell, since the fine-tunes of one model all have one size, and often one name."""
        candidates = self._by_size.get(file.size or -1, []) if file.sha256 else []
        published = file.name.rpartition("/")[2]
        for path in sorted(candidates, key=lambda path: path.name != published):
            with suppress(OSError):
                if remembered_sha256(path) == file.sha256:
                    return path
        return None

    def copy_of(self, offer: Offer) -> Path | None:
        """The user's file, or folder, that has the offer's weights."""
        largest = max(offer.files, key=lambda file: file.size or 0)
        copy = self.copy_of_file(largest)
        if copy is None or not offer.is_folder:
            return copy
        folder = copy.parents[offer.inner_name(largest).count("/")]
        for file in offer.files:
            path = folder / offer.inner_name(file)
            if not path.is_file() or (path.suffix in SUFFIXES and remembered_sha256(path) != file.sha256):
                return None
        return folder

    def has(self, offer: Offer) -> bool:
        """Whether it costs no download, since a models folder or a hub's cache holds it."""
        weights = (file for file in offer.files if not file.name.endswith(".json"))
        return all(self.copy_of_file(file) or cached_copy(file) for file in weights)

    def has_begun(self, offer: Offer, kind: str, model_folder: str = "") -> bool:
        """Whether it is here, or a stopped download of it is. Measuring the devices again must not waste that."""
        target = self.folder.destination(kind, model_folder) / "".join(safe_name(offer.name, offer.is_folder))
        return self.has(offer) or (
            not target.exists() and bytes_left(offer.files[0], target) < (offer.files[0].size or 0)
        )

    def companions(self) -> list[str]:
        """Every text encoder and VAE, and last those inside diffusers folders."""
        found = [path for kind in MODULES for path in self.folder.listing(kind).values()]
        found += [file.path for file in self._pulled_companions]
        for pipeline in filter(Path.is_dir, self._listed):
            for part in ("text_encoder", "vae"):
                found += map(str, sorted((pipeline / part).glob("*.safetensors"))[:1])
        damaged = {file.path for file in self._pulled_companions if not file.is_whole()}
        return [path for path in dict.fromkeys(found) if path not in damaged]

    def free_path(self, offer: Offer, kind: str, model_folder: str) -> Path:
        """A path for the offer that replaces no file, and whose name hides no other in a listing."""
        stem, suffix = safe_name(offer.name, offer.is_folder)
        parent = self.folder.destination(kind, model_folder)
        listing = self.folder.listing(kind)
        taken = {name.rpartition("/")[2].casefold() for name in listing}
        taken |= {Path(path).stem.casefold() for path in listing.values()}
        stems = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
        paths = (parent / (each + suffix) for each in stems if each.casefold() not in taken)
        return next(path for path in paths if not os.path.lexists(path))


def safe_name(name: str, is_folder: bool) -> tuple[str, str]:
    """The stem and the suffix for a name that a host gave. Listings show it, and no shell or prompt misreads it."""
    stem, _, ending = name.rpartition(".")
    suffix = f".{ending.lower()}"
    if is_folder or suffix not in (*SUFFIXES, ONNX):
        stem = name
    if suffix not in (*LISTED_SUFFIXES, ONNX):
        suffix = ".safetensors"  # a file is read by its content, whatever its suffix
    stem = re.sub(r"[^\w.+ -]", "_", stem).strip(" .-")
    stem = stem.encode()[:MAX_STEM_BYTES].decode(errors="ignore") or "model"
    if PureWindowsPath(stem).is_reserved():
        stem = f"_{stem}"
    return stem, "" if is_folder else suffix
