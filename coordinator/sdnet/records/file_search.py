"""Searches this machine for the model files that a picture was drawn with, for `--from`."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

from sdnet.families.kinds import FileKind, kind_of
from sdnet.files.containers import ONNX, SUFFIXES, open_tensors
from sdnet.files.sources import DEMO
from sdnet.foreign.fields import Translation, warn_unfollowed
from sdnet.lookup.files import FOLDERS, KIND_OF_FLAG, KINDS
from sdnet.lookup.fingerprints import Fingerprints, at_commit
from sdnet.lookup.models_folder import ModelsFolder
from sdnet.options import DEFAULT_MODEL, FIELDS, Options, flag_of
from sdnet.pictures import PictureError
from sdnet.records.record import MODEL_FOLDERS, RecordedFile
from sdnet.text import named_files
from sdnet_proto.errors import SdnetError

log = logging.getLogger(__name__)

_MODULE_FLAGS = {
    FileKind.VAE: "vae",
    FileKind.LLM: "llm",
    FileKind.VISION: "llm-vision",
    FileKind.TEXT_ENCODER: "clip-l",
}
_CLIP_G_WIDTH = 1280


class FileSearch:
    """It looks for files by their bare names, so that a picture from elsewhere cannot point at any other file.

    `picture` is the path of the picture, and `changes` are the flags that the user gives beside it.
    """

    def __init__(self, picture: str, changes: Mapping[str, Any]) -> None:
        self._picture = picture
        self._changes = changes
        folders = Options.from_dict({flag: changes[flag] for flag in map(flag_of, FOLDERS) if flag in changes})
        self._models = ModelsFolder(Path(folders.models_dir) if folders.models_dir else None, flags=folders)
        model = changes.get("model") or changes.get("diffusion-model") or "."
        self._nearby = [Path(), Path(picture).parent, Path(model).parent]
        for name in MODEL_FOLDERS:
            if FIELDS[name].file_kind and (folder := getattr(folders, name)):
                self._nearby.append(Path(folder))

    def find(self, name: str, *kinds: str) -> str | None:
        """Look in the models folder under each kind, and then in the folders nearby."""
        if name == DEMO or ("upscaler" in kinds and name.startswith("Latent")):
            return name
        bare = PureWindowsPath(name).name
        for kind in kinds:
            for spelling in (name, bare):
                with suppress(SdnetError):
                    return self._models.find(kind, spelling)
        for folder in self._nearby:
            for suffix in ("", *SUFFIXES):
                if os.path.isfile(path := folder / (bare + suffix)):
                    return str(path)
        return None

    def find_recorded(self, flag: str, file: RecordedFile, fingerprints: Fingerprints) -> tuple[str | None, bool]:
        """Return the best match for a file of sdnet's own record, and whether it has the recorded contents."""
        if file.is_hub_id:
            name = at_commit(file.name, file.fingerprint) if file.fingerprint else file.name
            return name, True
        namesake = None
        for path in self._candidates(KIND_OF_FLAG[flag], file):
            if file.fingerprint is None or fingerprints.of(flag, path) == file.fingerprint:
                if file.path and os.path.abspath(path) != file.path:
                    log.info("using %s for %s", path, file.path)
                return path, True
            if namesake is None and os.path.basename(path) == file.name:
                namesake = path
        return namesake, False

    def _candidates(self, kind: str, file: RecordedFile) -> Iterator[str]:
        """Yield the path that the file had, then the files of its name, and then any that may be a renamed copy."""
        if file.path and os.path.exists(file.path):
            yield file.path
        if found := self.find(file.name, kind):
            yield found
        listed = list(self._models.listing(kind).values())
        nearby = [str(folder / file.name) for folder in self._nearby]
        yield from (path for path in listed + nearby if Path(path).name == file.name and os.path.exists(path))
        if not file.fingerprint:
            return
        if file.size is None:  # it is a diffusers folder
            yield from (path for path in listed if path != DEMO and os.path.isdir(path))
            return
        folders = [*self._nearby, Path(file.path).parent] if file.path else self._nearby
        suffixes = (*SUFFIXES, ONNX)
        nearby = [str(path) for folder in folders for path in sorted(folder.glob("*")) if path.suffix in suffixes]
        yield from (path for path in listed + nearby if os.path.isfile(path) and os.path.getsize(path) == file.size)

    def with_files(self, found: Translation) -> dict[str, Any]:
        """Return another tool's settings with paths for its names, and warn of all that the picture will lack."""
        given = found.given
        if "diffusion-model" in self._changes or ("model" in self._changes and "diffusion-model" in given):
            given |= {"model": DEFAULT_MODEL, "diffusion-model": None}
        # The model is first, so that its error can still name the other files.
        for option, kind in sorted(KINDS.items(), key=lambda each: each[1] != "model"):
            flag = flag_of(option)
            if flag in self._changes:
                given.pop(flag, None)
            elif given.get(flag) not in (None, DEFAULT_MODEL):
                name = str(given[flag])
                given[flag] = self.find(name, kind) or self._stand_in(flag, kind, name, found)
        for name in dict.fromkeys(found.modules):
            self._add_module(name, found)
        if "lora" in given and "lora" not in self._changes:
            self._find_loras(found)
        if found.embeddings:
            self._check_embeddings(found)
        warn_unfollowed(found.unfollowed)
        return given

    def _stand_in(self, flag: str, kind: str, name: str, found: Translation) -> str | None:
        """What takes the place of a file that is not here."""
        if kind == "model":
            raise PictureError(
                f"{self._picture} was drawn with the model {name[:100]}",
                field="model",
                usage="say where it is, with -m FILE or --models-dir" + self._downloads(name, found),
            )
        found.unfollowed.append(f"the {kind} {name[:80]}, which is not here{_how_to_get(name, found)}")
        return "Lanczos" if flag == "hires-upscaler" else None

    def _downloads(self, model: str, found: Translation) -> str:
        """The commands that fetch a missing model and the other missing files that it is used with, one on a line."""
        wanted = dict.fromkeys(found.modules, "text encoder")
        wanted |= {lora.path: "LoRA" for lora in found.given.get("lora", ())}
        wanted |= {found.given["vae"]: "VAE"} if found.given.get("vae") else {}
        missing = [name for name, kind in wanted.items() if found.pull_command(name) and not self.find(name, kind)]
        commands = "".join(f"\n  {found.pull_command(name)}" for name in (model, *missing))
        return f", or download it:{commands}" if found.pull_command(model) else ""

    def _add_module(self, name: str, found: Translation) -> None:
        path = self.find(name, "VAE", "text encoder")
        if path and (flag := _module_flag(path)):
            found.given[flag] = path
            return
        stem = PureWindowsPath(name).stem
        is_given = any(stem in value for value in self._changes.values() if isinstance(value, str))
        if not is_given:
            found.unfollowed.append(f"the VAE or text encoder {name[:80]}{_how_to_get(name, found)}")

    def _find_loras(self, found: Translation) -> None:
        loras = []
        for lora in found.given["lora"]:
            if path := self.find(lora.path, "LoRA"):
                loras.append(replace(lora, path=path))
            else:
                found.unfollowed.append(f"the LoRA {lora.path[:80]}{_how_to_get(lora.path, found)}")
        found.given["lora"] = loras

    def _check_embeddings(self, found: Translation) -> None:
        folders = self._models.folders("embedding")
        here = {path.stem.lower() for folder in folders for path in named_files(folder).values()}
        for name in found.embeddings:
            if name.lower() not in here:
                found.unfollowed.append(f"the textual inversion {name[:80]}")


def _how_to_get(name: str, found: Translation) -> str:
    return f" ({command})" if (command := found.pull_command(name)) else ""


def _module_flag(path: str) -> str | None:
    """The flag that takes this VAE or text encoder, going by its tensors."""
    tensors = open_tensors(Path(path)).tensors if os.path.isfile(path) else {}
    flag = _MODULE_FLAGS.get(kind_of(tensors) or FileKind.MODEL)
    token_tables = (tensor for key, tensor in tensors.items() if key.endswith("token_embedding.weight"))
    if flag == "clip-l" and any(_CLIP_G_WIDTH in table.shape for table in token_tables):
        return "clip-g"
    return flag
