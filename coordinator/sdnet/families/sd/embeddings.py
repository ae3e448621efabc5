"""Loads textual inversions (embeddings), and finds those that a prompt names."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from sdnet.families.interface import FileKind
from sdnet.families.kinds import expect
from sdnet.families.lora_files import BUNDLED
from sdnet.families.sd.versions import SdNetworks, Version, refuse_version
from sdnet.files.errors import ModelError, damaged
from sdnet.files.sources import Name, Source, open_part
from sdnet.files.tensors import StoredTensor, Tensors, under
from sdnet.text.files import SUFFIXES, existing_folder, named_files
from sdnet.text.tokenizer import words

MAX_VECTORS = 1024  # the longest in use have about 75

_VERSIONS = {(768,): Version.SD1, (1024,): Version.SD2, (768, 1280): Version.SDXL, (1280,): Version.SDXL}


@dataclass(frozen=True, eq=False)
class Embedding:
    name: str
    vectors: tuple[np.ndarray, ...]  # (tokens, width) for each of the model's text encoders

    @property
    def tokens(self) -> int:
        return len(self.vectors[0])


def load_embedding(path: Name, model: SdNetworks) -> Embedding:
    """Load an inversion, which is named after its file. One that does not suit `model` raises ModelError."""
    source = open_part(path, "textual inversion", "")
    expect(source.shown, source.file, FileKind.EMBEDDING, model=f"{model.label} is {model.version}")
    return _embedding(source, source.label, source.file.tensors, model)


def bundled_embeddings(lora: Source, model: SdNetworks) -> list[Embedding]:
    named: dict[str, Tensors] = {}
    for key, tensor in under(lora.file.tensors, BUNDLED).items():
        name, _, role = key.replace(".string_to_param.", ".").rpartition(".")
        named.setdefault(name, {})[role] = tensor
    return [_embedding(lora, name, tensors, model) for name, tensors in named.items()]


def _embedding(source: Source, name: str, stored: Tensors, model: SdNetworks) -> Embedding:
    tensors = _vectors(stored)
    if not tensors or not all(tensor.shape and tensor.size for tensor in tensors):
        raise damaged(source.file.path, "it holds no vectors")

    widths = tuple(tensor.shape[-1] for tensor in tensors)
    wanted = tuple(encoder.config.width for encoder in model.text_encoders)
    if widths != wanted:
        detail = f"its vectors are {' and '.join(map(str, widths))} wide, not {' and '.join(map(str, wanted))}"
        refuse_version(source.shown, FileKind.EMBEDDING, embedding_version(stored), model, detail)
    counts = {tensor.size // tensor.shape[-1] for tensor in tensors}
    if max(counts) > MAX_VECTORS:
        raise ModelError(
            f"{source.shown} has {max(counts):,} vectors, and a textual inversion may have {MAX_VECTORS:,}"
        )
    if len(counts) > 1:
        raise damaged(source.file.path, "it has more vectors for one text encoder than for the other")
    vectors = tuple(tensor.floats().reshape(-1, tensor.shape[-1]) for tensor in tensors)
    if not all(np.isfinite(rows).all() for rows in vectors):
        raise damaged(source.file.path, "some of its values are not finite")
    return Embedding(name, vectors)


def embedding_version(stored: Tensors) -> Version | None:
    widths = tuple(tensor.shape[-1] for tensor in _vectors(stored) if tensor.shape)
    return _VERSIONS.get(widths, Version.SDXL if len(widths) == 2 else None)


def _vectors(tensors: Tensors) -> list[StoredTensor]:
    if halves := [tensors[name] for name in ("clip_l", "clip_g") if name in tensors]:
        return halves
    if "emb_params" in tensors:
        return [tensors["emb_params"]]
    return list((under(tensors, "string_to_param.") or tensors).values())[:1]


class InversionIndex:
    """Finds the textual inversions below some folders by name, and loads only those that a prompt uses."""

    def __init__(
        self,
        folders: Sequence[Name],
        load: Callable[[Path], Embedding],
        bundled: Sequence[Embedding] = (),
        chosen: Mapping[str, Path | None] = {},
    ) -> None:
        """As in A1111, a file replaces an inversion of the same name that is `bundled` with a LoRA.

        `chosen` replaces the folders' files of the same bare names. Where it has None, it hides them.
        """
        self._load = cache(load)
        self._chosen = {name: path for name, path in chosen.items() if path}
        self._by_name: dict[str, Path | Embedding] = {**self._chosen}
        for folder in folders:
            for name, path in named_files(existing_folder(folder, "embd_dir")).items():
                if path.stem.lower() not in chosen:
                    self._by_name.setdefault(name.lower(), path)
        for own in bundled:
            self._by_name.setdefault(own.name.lower(), own)
        self._by_first_word: dict[str, list[tuple[list[str], Path | Embedding]]] = {}
        spelled = [(words(name.rpartition("/")[2]), each) for name, each in self._by_name.items()]
        for spelling, each in sorted(spelled, key=lambda entry: -len(entry[0])):
            if spelling:
                self._by_first_word.setdefault(spelling[0], []).append((spelling, each))

    def _loaded(self, found: Path | Embedding) -> Embedding:
        return self._load(found) if isinstance(found, Path) else found

    def named(self, name: str) -> Embedding | None:
        """Find an inversion as ComfyUI does, by its path below the folder, with or without its suffix."""
        name = name.replace("\\", "/").lower()
        name = name.rpartition(".")[0] if name.endswith(SUFFIXES) else name
        if path := self._chosen.get(name.rpartition("/")[2]):
            return self._load(path)
        matches = (each for known, each in self._by_name.items() if name in (known, known.rpartition("/")[2]))
        return next(map(self._loaded, matches), None)

    def match(self, text: Sequence[str], start: int) -> tuple[Embedding, int] | None:
        """Return the inversion with the longest name that starts at `text[start]`, and the words in that name."""
        for name, found in self._by_first_word.get(text[start], ()):
            if text[start : start + len(name)] == name:
                return self._loaded(found), len(name)
        return None
