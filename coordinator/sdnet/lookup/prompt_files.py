"""The LoRAs and textual inversions that prompts call up by name, and the files that those names mean."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from sdnet import text
from sdnet.lookup.files import folder_of
from sdnet.option_parts import EMBEDDING, LORA_TAG
from sdnet.options import PROMPT_OPTIONS, Options
from sdnet.text import PromptError, named_files

_WORD = re.compile(r"[^\W\d_]+|\d")  # as CLIP's tokenizer cuts them, but for punctuation


def pinned(options: Options, kind: str) -> dict[str, Path | None]:
    """What `prompt_files` says, by name. None keeps a word from calling up an inversion."""
    return {each.name: Path(each.path) if each.path else None for each in options.prompt_files if each.kind == kind}


def lora_for_tag(options: Options, name: str) -> Path:
    if path := pinned(options, LORA_TAG).get(name):
        return path
    folders = [options.lora_model_dir] if options.lora_model_dir else folder_of(options).folders("LoRA")
    if options.models_dir and not folders:
        raise PromptError(f"the prompt names a LoRA, but {options.models_dir} has no folder Lora or loras")
    return text.find_lora(name, *folders)


def embedding_name(path: Path) -> str:
    return path.stem.lower()


def embeddings_on_offer(options: Options) -> dict[str, Path]:
    """By name, from --embd-dir and --models-dir."""
    found: dict[str, Path] = {}
    for folder in [options.embd_dir] if options.embd_dir else folder_of(options).folders("embedding"):
        for path in named_files(folder).values():
            found.setdefault(embedding_name(path), path)
    return {name: path for name, path in (found | pinned(options, EMBEDDING)).items() if path}


def mentioned(names: Iterable[str], options: Options) -> list[str]:
    """Those that a prompt may call up. Only a model can tell for certain, so there may be more than it would."""
    prompts = "\n".join(getattr(options, name) for name in PROMPT_OPTIONS).lower()
    words = _spaced(prompts)
    return [name for name in names if (_spaced(name) in words if _WORD.search(name) else name in prompts)]


def _spaced(text: str) -> str:
    return f" {' '.join(_WORD.findall(text))} "
