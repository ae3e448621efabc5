"""Finds the files that a picture was drawn with on this machine, for `--from`."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

from sdnet.families.kinds import Kind, kind_of
from sdnet.files.containers import SUFFIXES, open_tensors
from sdnet.files.sources import DEMO
from sdnet.foreign.fields import Translation, warn_unfollowed
from sdnet.lookup.files import KIND_OF_FLAG, KINDS
from sdnet.lookup.fingerprints import Fingerprints, at_commit
from sdnet.lookup.models_folder import ModelsFolder
from sdnet.option_parts import flag_of
from sdnet.options import DEFAULT_MODEL, Options
from sdnet.pictures import PictureError
from sdnet.records.reading import RecordedFile
from sdnet.text import named_files
from sdnet_proto.errors import SdnetError

log = logging.getLogger(__name__)

_MODULE_FLAGS = {Kind.VAE: "vae", Kind.LLM: "llm", Kind.VISION: "llm-vision", Kind.TEXT_ENCODER: "clip-l"}


class Finder:
    """Looks for files by their bare names, so that a picture from elsewhere cannot point at any other."""

    def __init__(self, picture: str, changes: Mapping[str, Any]) -> None:
        self._picture, self._changes = picture, changes
        model = changes.get("model") or changes.get("diffusion-model") or "."
        self._folders = [Path(), Path(picture).parent, Path(model).parent]
        self._folders += [Path(changes[flag]) for flag in ("lora-model-dir", "upscalers-dir") if changes.get(flag)]
        own = Options.from_dict({flag: value for flag, value in changes.items() if flag.endswith("-dir")})
        self._models = ModelsFolder(Path(own.models_dir) if own.models_dir else None, flags=own)

    def find(self, name: str, *kinds: str) -> str | None:
        if name == DEMO or ("upscaler" in kinds and name.startswith("Latent")):
            return name
        for kind in kinds:
            for spelling in (name, PureWindowsPath(name).name):
                with suppress(SdnetError):
                    return self._models.find(kind, spelling)
        candidates = (
            folder / (PureWindowsPath(name).name + end) for folder in self._folders for end in ("", *SUFFIXES)
        )
        return next((str(path) for path in candidates if os.path.isfile(path)), None)

    def find_recorded(self, flag: str, file: RecordedFile, fingerprints: Fingerprints) -> tuple[str | None, bool]:
        """For sdnet's own record: the best that there is, and whether it holds what the picture was drawn with."""
        if file.is_hub_id:
            return at_commit(file.name, file.fingerprint) if file.fingerprint else file.name, True
        namesake = None
        for path in self._candidates(flag, file):
            if file.fingerprint is None or fingerprints.of(flag, path) == file.fingerprint:
                if file.path and os.path.abspath(path) != file.path:
                    log.info("using %s for %s", path, file.path)
                return path, True
            if namesake is None and os.path.basename(path) == file.name:
                namesake = path
        return namesake, False

    def _candidates(self, flag: str, file: RecordedFile) -> Iterator[str]:
        """Where it lay, then files of its name, and then any that may be the same under another name."""
        if file.path and os.path.exists(file.path):
            yield file.path
        if found := self.find(file.name, KIND_OF_FLAG[flag]):
            yield found
        listed = list(self._models.listing(KIND_OF_FLAG[flag]).values())
        beside = [str(folder / file.name) for folder in self._folders]
        yield from (path for path in (*listed, *beside) if Path(path).name == file.name and os.path.exists(path))
        if file.fingerprint and file.size is None:
            yield from (path for path in listed if path != DEMO and os.path.isdir(path))
        elif file.fingerprint:
            folders = [*self._folders, *([Path(file.path).parent] if file.path else [])]
            beside = [str(path) for folder in folders for path in sorted(folder.glob("*")) if path.suffix in SUFFIXES]
            yield from (
                path for path in (*listed, *beside) if os.path.isfile(path) and os.path.getsize(path) == file.size
            )

    def with_files(self, found: Translation) -> dict[str, Any]:
        """For another tool's names. Warns of all that the picture is drawn without."""
        given, changes = found.given, self._changes
        if "diffusion-model" in changes or ("model" in changes and "diffusion-model" in given):
            given |= {"model": DEFAULT_MODEL, "diffusion-model": None}
        for option, kind in KINDS.items():
            flag = flag_of(option)
            if flag in changes:
                given.pop(flag, None)
            elif given.get(flag) not in (None, DEFAULT_MODEL):
                given[flag] = self.find(name := str(given[flag]), kind) or self._stand_in(flag, kind, name, found)
        for name in dict.fromkeys(found.modules):
            self._add_module(name, found)
        if "lora" in given and "lora" not in changes:
            loras = [(lora, self.find(lora.path, "LoRA")) for lora in given["lora"]]
            given["lora"] = [replace(lora, path=path) for lora, path in loras if path]
            found.unfollowed += [f"the LoRA {lora.path[:80]}" for lora, path in loras if not path]
        folders = self._models.folders("embedding") if found.embeddings else ()
        here = {path.stem.lower() for folder in folders for path in named_files(folder).values()}
        missing = [name for name in found.embeddings if name.lower() not in here]
        warn_unfollowed([*found.unfollowed, *(f"the textual inversion {name[:80]}" for name in missing)])
        return given

    def _stand_in(self, flag: str, kind: str, name: str, found: Translation) -> str | None:
        if kind == "model":
            raise PictureError(
                f"{self._picture} was drawn with the model {name[:100]}; say where it is, with -m FILE or --models-dir"
            )
        found.unfollowed.append(f"the {kind} {name[:80]}, which is not here")
        return "Lanczos" if flag == "hires-upscaler" else None

    def _add_module(self, name: str, found: Translation) -> None:
        flag = None
        if path := self.find(name, "VAE", "text encoder"):
            tensors = open_tensors(Path(path)).tensors if os.path.isfile(path) else {}
            flag = _MODULE_FLAGS.get(kind_of(tensors) or Kind.MODEL)
            is_large = any(key.endswith("token_embedding.weight") and 1280 in t.shape for key, t in tensors.items())
            flag = "clip-g" if flag == "clip-l" and is_large else flag
        if flag:
            found.given[flag] = path
        elif not any(
            PureWindowsPath(name).stem in str(value) for value in self._changes.values() if type(value) is str
        ):
            found.unfollowed.append(f"the VAE or text encoder {name[:80]}")
