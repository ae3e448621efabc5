"""Holds a folder's pictures to the model files that its earlier pictures were drawn with."""

from __future__ import annotations

import json
import logging
import os
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from sdnet.farm.journal import Journal, JournalError
from sdnet.option_parts import EMBEDDING, LORA_TAG, PromptFile, flag_of
from sdnet.options import UPSCALE, Options
from sdnet.pipeline.fingerprints import Fingerprints, at_commit
from sdnet.pipeline.library import absolute_if_local, is_local
from sdnet.pipeline.naming import (
    FOLDERS,
    KIND_OF_FLAG,
    KINDS,
    find_file,
    is_built_in,
    is_read,
    with_files,
    with_files_found,
)
from sdnet.pipeline.prompt_files import embeddings_on_offer, lora_for_tag, mentioned, pinned
from sdnet.text import extract_loras, wildcards
from sdnet_proto.errors import SdnetError

log = logging.getLogger(__name__)

_ROW_PROBLEMS = (SdnetError, OSError, ValueError)  # the pipeline meets these too, and fails that row alone


class Asked(NamedTuple):
    """A file as a row asks for it. A name means another file under another `scope`, such as --lora-model-dir."""

    flag: str
    name: str
    scope: str = ""


class Used(NamedTuple):
    path: str  # or a hub id
    fingerprint: str | None


class SameFiles:
    """A name keeps meaning the file that it meant. If that file has changed, the run stops."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._known: dict[Asked, Used] = {}
        self._were_words: set[Asked] = set()
        self._said: set[Asked] = set()
        # Listing a large models folder is slow, and ten thousand rows may ask for the same.
        self._find_file = lru_cache(1024)(_find_file)
        self._find_companions = lru_cache(1024)(_find_companions)
        self._embeddings = lru_cache(64)(_embeddings)
        for listed in journal.file_lists():
            self._known |= {asked: each for asked, each in _parsed(listed).items() if each.fingerprint}

    def settle(self, options: Options, earlier: str | None) -> tuple[Options, dict[Asked, str]]:
        """The options with their files found, and those files. `earlier` lists them if it was drawn before."""
        files: dict[Asked, str] = {}
        fingerprints = Fingerprints(options)
        folders = Options(**{name: getattr(options, name) for name in FOLDERS})

        def same(asked: Asked, found: str | None) -> str | None:
            if path := self._same_file(asked, found, fingerprints):
                files[asked] = path
            return path

        def named(flag: str, name: str) -> str:
            if is_built_in(name) or not is_read(options, flag):
                return name
            scope = str(options.upscalers_dir or "") if KIND_OF_FLAG[flag] == "upscaler" else ""
            return same(Asked(flag, name, scope), self._find_file(folders, flag, name)) or name

        settled = with_files(options, named)
        if options.models_dir and options.mode != UPSCALE:
            model = replace(folders, **{name: getattr(settled, name) for name in KINDS})
            for option, found in self._find_companions(model).items():
                owner = str(options.ip_adapter) if option == "clip_vision" else options.main_file
                settled = settled.updated({option: same(Asked(flag_of(option), "", owner), found)})

        called = list(settled.prompt_files)
        for name in sorted(_tags(options) - pinned(options, LORA_TAG).keys()):
            asked = Asked(LORA_TAG, name, str(options.lora_model_dir or ""))
            if path := same(asked, self._find_file(folders, LORA_TAG, name)):
                called.append(PromptFile(LORA_TAG, name, path))
        scope = str(options.embd_dir or "")
        offered = {asked.name: None for asked in self._known if (asked.flag, asked.scope) == (EMBEDDING, scope)}
        found_now = offered | self._embeddings(folders)
        for name in mentioned(sorted(found_now.keys() - pinned(options, EMBEDDING).keys()), options):
            asked = Asked(EMBEDDING, name, scope)
            if self._stays_a_word(asked, earlier):
                called.append(PromptFile(EMBEDDING, name, None))
            else:  # one that is gone fails its row, which would otherwise take its name for a word
                called.append(PromptFile(EMBEDDING, name, same(asked, found_now[name]) or self._known[asked].path))
        return replace(settled, prompt_files=tuple(called)), files

    def drawn(self, options: Options, files: dict[Asked, str]) -> str:
        """The list for the journal, once a picture is there."""
        fingerprints = Fingerprints(options)
        used = {
            asked: Used(absolute_if_local(path), fingerprints.of(asked.flag, path)) for asked, path in files.items()
        }
        self._known = {asked: each for asked, each in used.items() if each.fingerprint} | self._known
        return json.dumps(sorted([*asked, *each] for asked, each in used.items()))

    def _same_file(self, asked: Asked, found: str | None, fingerprints: Fingerprints) -> str | None:
        known = self._known.get(asked)
        if known is None or not known.fingerprint:
            return found
        if not os.path.isabs(known.path):
            return at_commit(known.path, known.fingerprint)
        present = [path for path in (found, known.path) if path and is_local(path)]
        for path in present:
            if fingerprints.of(asked.flag, path) == known.fingerprint:
                if found and path != found:
                    self._say(asked, f"using {path}, which drew the earlier pictures, and not {found}")
                return path
        if not present:
            return found  # a finished picture does without it, and the pipeline says what is missing
        raise JournalError(
            f"{present[0]} holds other weights or settings than when it drew the pictures in {self._journal.folder}. "
            "Put the earlier file back, or choose another -o. To draw with it here, give it a new name"
        )

    def _stays_a_word(self, asked: Asked, earlier: str | None) -> bool:
        """Whether the inversion is newer than the pictures that have its name in their prompts."""
        if earlier is not None and asked not in _parsed(earlier):
            self._were_words.add(asked)
        elif earlier is not None or asked in self._known or asked not in self._were_words:
            return False
        self._say(
            asked,
            f"{asked.name!r} stays a word, as it was in the earlier pictures; "
            "choose another -o to use the textual inversion of that name",
        )
        return True

    def _say(self, asked: Asked, text: str) -> None:
        if asked not in self._said:
            self._said.add(asked)
            log.warning("%s", text)


def _parsed(listed: str) -> dict[Asked, Used]:
    return {Asked(*entry[:3]): Used(*entry[3:]) for entry in json.loads(listed)}


def _tags(options: Options) -> set[str]:
    with suppress(*_ROW_PROBLEMS):
        return {tag.name for tag in extract_loras(wildcards.literal(options.prompt))[1]}
    return set()


def _find_file(folders: Options, flag: str, name: str) -> str | None:
    with suppress(*_ROW_PROBLEMS):
        return str(lora_for_tag(folders, name)) if flag == LORA_TAG else find_file(folders, flag, name)
    return None


def _embeddings(folders: Options) -> dict[str, str]:
    with suppress(*_ROW_PROBLEMS):
        return {name: str(path) for name, path in embeddings_on_offer(folders).items()}
    return {}


def _find_companions(model: Options) -> dict[str, str]:
    """Those that the models folder adds to a denoiser or an IP-Adapter."""
    with suppress(*_ROW_PROBLEMS):
        whole = with_files_found(model)
        return {name: getattr(whole, name) for name in KINDS if getattr(whole, name) and not getattr(model, name)}
    return {}
