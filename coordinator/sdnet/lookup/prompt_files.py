"""Finds the files of the LoRAs and textual inversions that a prompt refers to by name."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from sdnet import text
from sdnet.lookup.catalogue import refuse_unpulled
from sdnet.lookup.files import folder_of
from sdnet.lookup.pulls import pull_named
from sdnet.options import EMBEDDING, LORA_TAG, PROMPT_OPTIONS, Options
from sdnet.text import PromptError, named_files

_WORD = re.compile(r"[^\W\d_]+|\d")  # words as CLIP's tokenizer cuts them, without the punctuation


def pinned(options: Options, kind: str) -> dict[str, Path | None]:
    """The files of a kind that `options.prompt_files` fixes, by name. None means that the name is a plain word."""
    return {each.name: Path(each.path) if each.path else None for each in options.prompt_files if each.kind == kind}


def lora_for_tag(options: Options, name: str) -> Path:
    """The file that <lora:name> means."""
    if path := pinned(options, LORA_TAG).get(name):
        return path
    try:
        return _lora_in_folders(options, name)
    except PromptError:
        if pull := pull_named(name, "LoRA"):
            return Path(pull.main.path)
        refuse_unpulled("LoRA", name, "prompt")
        raise


def _lora_in_folders(options: Options, name: str) -> Path:
    folders = [options.lora_model_dir] if options.lora_model_dir else folder_of(options).folders("LoRA")
    if options.models_dir and not folders:
        raise PromptError(
            f"the prompt names a LoRA, but {options.models_dir} has no folder Lora or loras", field="prompt"
        )
    return text.find_lora(name, *folders)


def embedding_name(path: Path) -> str:
    return path.stem.lower()


def embeddings_on_offer(options: Options) -> dict[str, Path]:
    """The textual inversions that a prompt can use, by name. They are in `--embd-dir`, or else in a models folder."""
    found: dict[str, Path] = {}
    folders = [options.embd_dir] if options.embd_dir else folder_of(options).folders("embedding")
    for folder in folders:
        for path in named_files(folder).values():
            found.setdefault(embedding_name(path), path)
    return {name: path for name, path in (found | pinned(options, EMBEDDING)).items() if path}


def mentioned(names: Iterable[str], options: Options) -> list[str]:
    """The names that occur in a prompt. Only a model's tokenizer can tell for certain, so this may give too many."""
    prompts = "\n".join(getattr(options, name) for name in PROMPT_OPTIONS).lower()
    words = _spaced(prompts)

    def occurs(name: str) -> bool:
        return _spaced(name) in words if _WORD.search(name) else name in prompts

    return list(filter(occurs, names))


def _spaced(text: str) -> str:
    return f" {' '.join(_WORD.findall(text))} "
