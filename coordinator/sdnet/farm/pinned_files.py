"""Makes a resumed run draw with the same model files as the earlier pictures in its folder."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from sdnet.context import warn
from sdnet.farm.journal import Journal, JournalError
from sdnet.lookup.detectors import find_detector
from sdnet.lookup.files import absolute_if_local, find_file, is_built_in, is_read, with_files_found
from sdnet.lookup.fingerprints import Fingerprints, at_commit, is_local
from sdnet.lookup.prompt_files import embeddings_on_offer, lora_for_tag, mentioned, pinned
from sdnet.options import (
    ADETAILER,
    EMBEDDING,
    FILE_KIND_OF,
    LORA_TAG,
    MODEL_FILES,
    UPSCALE,
    FieldKind,
    Options,
    PromptFile,
    field_names,
    files_of,
    flag_of,
    map_files,
)
from sdnet.pipeline.controls import preprocess_for
from sdnet.pipeline.maps import BACKGROUND, detector_options
from sdnet.text import extract_loras, wildcards
from sdnet_proto.errors import SdnetError

_ROW_PROBLEMS = (SdnetError, OSError, ValueError)  # the pipeline meets these too, and fails that row alone
_FOLDERS = field_names(kind=FieldKind.FOLDER)
_WITH_COMPANIONS = (*MODEL_FILES, "ip_adapter", "clip_vision")


class _AskedFile(NamedTuple):
    """A file as a row asks for it. A name means another file under another `scope`, such as --lora-model-dir."""

    flag: str
    name: str
    scope: str = ""


class _UsedFile(NamedTuple):
    path: str  # or a hub id
    fingerprint: str | None


# It takes a name and the file that it means today, and gives the file to use.
_SameFile = Callable[[_AskedFile, str | None], str | None]


class PinnedFiles:
    """A name keeps meaning the file that it meant in earlier pictures. If that file has changed, the run stops."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._known: dict[_AskedFile, _UsedFile] = {}
        self._were_words: set[_AskedFile] = set()
        # Listing a large models folder is slow, and ten thousand rows may ask for the same.
        self._find_file = lru_cache(1024)(_find_file)
        self._find_companions = lru_cache(1024)(_find_companions)
        self._find_detector = lru_cache(64)(_find_detector)
        self._embeddings = lru_cache(64)(_embeddings)
        for listed in journal.file_lists():
            self._known |= {asked: each for asked, each in _parsed(listed).items() if each.fingerprint}

    def resolve(self, options: Options, earlier: str | None) -> tuple[Options, dict[_AskedFile, str]]:
        """The options with their files found, and those files. `earlier` lists them if the picture was drawn before."""
        files: dict[_AskedFile, str] = {}
        fingerprints = Fingerprints(options)
        folders = Options(**{name: getattr(options, name) for name in _FOLDERS})

        def same(asked: _AskedFile, found: str | None) -> str | None:
            if path := self._same_file(asked, found, fingerprints):
                files[asked] = path
            return path

        def same_as_named(field: str, name: str) -> str:
            flag = flag_of(field)
            if is_built_in(name) or not is_read(options, flag):
                return name
            scope = str(options.upscalers_dir or "") if FILE_KIND_OF[field] == "upscaler" else ""
            return same(_AskedFile(flag, name, scope), self._find_file(folders, flag, name)) or name

        resolved = map_files(options, FieldKind.MODEL_FILE, same_as_named)
        if options.mode != UPSCALE:
            model = replace(folders, **{name: getattr(resolved, name) for name in _WITH_COMPANIONS})
            for field, paths in self._find_companions(model).items():
                owner = "|".join(map(str, options.ip_adapter)) if field == "clip_vision" else options.main_file
                asked = (_AskedFile(flag_of(field), str(index or ""), owner) for index in range(len(paths)))
                found = tuple(map(same, asked, paths))
                resolved = resolved.updated({field: found if field == "clip_vision" else found[0]})

        for field in _default_detectors(options):
            usual = self._find_detector(folders, field)
            if (path := same(_AskedFile(flag_of(field), ""), usual)) != usual:
                resolved = resolved.updated({field: path})

        loras = self._tagged_loras(options, folders, same)
        embeddings = self._named_embeddings(options, folders, same, earlier)
        return replace(resolved, prompt_files=(*resolved.prompt_files, *loras, *embeddings)), files

    def _tagged_loras(self, options: Options, folders: Options, same: _SameFile) -> Iterator[PromptFile]:
        for name in sorted(_tags(options) - pinned(options, LORA_TAG).keys()):
            asked = _AskedFile(LORA_TAG, name, str(options.lora_model_dir or ""))
            if path := same(asked, self._find_file(folders, LORA_TAG, name)):
                yield PromptFile(LORA_TAG, name, path)

    def _named_embeddings(
        self, options: Options, folders: Options, same: _SameFile, earlier: str | None
    ) -> Iterator[PromptFile]:
        scope = str(options.embd_dir or "")
        used_before = {asked.name: None for asked in self._known if (asked.flag, asked.scope) == (EMBEDDING, scope)}
        found_now = used_before | self._embeddings(folders)
        for name in mentioned(sorted(found_now.keys() - pinned(options, EMBEDDING).keys()), options):
            asked = _AskedFile(EMBEDDING, name, scope)
            if self._stays_a_word(asked, earlier):
                yield PromptFile(EMBEDDING, name, None)
            else:  # A file that is gone must fail its row, which would otherwise take the name for a word.
                yield PromptFile(EMBEDDING, name, same(asked, found_now[name]) or self._known[asked].path)

    def pin(self, options: Options, files: dict[_AskedFile, str]) -> str:
        """Hold later rows to the files of a finished picture, and return their list for the journal."""
        fingerprints = Fingerprints(options)
        used = {}
        for asked, path in files.items():
            used[asked] = _UsedFile(absolute_if_local(path), fingerprints.of(asked.flag, path))
            if used[asked].fingerprint:
                self._known.setdefault(asked, used[asked])
        return json.dumps(sorted([*asked, *each] for asked, each in used.items()))

    def _same_file(self, asked: _AskedFile, found: str | None, fingerprints: Fingerprints) -> str | None:
        known = self._known.get(asked)
        if known is None or not known.fingerprint:
            return found
        if not os.path.isabs(known.path):
            return at_commit(known.path, known.fingerprint)
        present = [path for path in (found, known.path) if path and is_local(path)]
        for path in present:
            if fingerprints.of(asked.flag, path) == known.fingerprint:
                if found and path != found:
                    warn(f"using {path}, which drew the earlier pictures, and not {found}")
                return path
        if not present:
            return found  # a finished picture does without it, and the pipeline says what is missing
        raise JournalError(
            f"{present[0]} holds other weights or settings than when it drew the pictures in {self._journal.folder}. "
            "Put the earlier file back, or choose another -o. To draw with it here, give it a new name"
        )

    def _stays_a_word(self, asked: _AskedFile, earlier: str | None) -> bool:
        """Whether the textual inversion is newer than the pictures that have its name in their prompts."""
        if earlier is not None and asked not in _parsed(earlier):
            self._were_words.add(asked)
        elif earlier is not None or asked in self._known or asked not in self._were_words:
            return False
        warn(
            f"{asked.name!r} stays a word, as it was in the earlier pictures",
            usage="choose another -o to use the textual inversion of that name",
        )
        return True


def _parsed(listed: str) -> dict[_AskedFile, _UsedFile]:
    return {_AskedFile(*entry[:3]): _UsedFile(*entry[3:]) for entry in json.loads(listed)}


def _tags(options: Options) -> set[str]:
    with suppress(*_ROW_PROBLEMS):
        return {tag.name for tag in extract_loras(wildcards.literal(options.prompt))[1]}
    return set()


def _find_file(folders: Options, flag: str, name: str) -> str | None:
    with suppress(*_ROW_PROBLEMS):
        return str(lora_for_tag(folders, name)) if flag == LORA_TAG else find_file(folders, flag, name)
    return None


def _default_detectors(options: Options) -> list[str]:
    """The options whose detectors the picture may need, though no flag names them."""
    kinds = {*options.ref_preprocess, *(preprocess_for(unit, None) for unit in options.controls)}
    if options.remove_background:
        kinds.add(BACKGROUND)
    fields = detector_options(kinds)
    if options.mode == ADETAILER and not (options.ad_model or options.ad_model_2):
        fields.append("face_detector")
    return [field for field in fields if not getattr(options, field)]


def _find_detector(folders: Options, field: str) -> str | None:
    with suppress(*_ROW_PROBLEMS):
        return find_detector(folders, field)
    return None


def _embeddings(folders: Options) -> dict[str, str]:
    with suppress(*_ROW_PROBLEMS):
        return {name: str(path) for name, path in embeddings_on_offer(folders).items()}
    return {}


def _find_companions(model: Options) -> dict[str, list[str]]:
    """The files that the models folder adds to a denoiser or to IP-Adapters, by option."""
    added: dict[str, list[str]] = {}
    with suppress(*_ROW_PROBLEMS):
        for field, path in files_of(with_files_found(model), FieldKind.MODEL_FILE):
            if not getattr(model, field):
                added.setdefault(field, []).append(path)
    return added
