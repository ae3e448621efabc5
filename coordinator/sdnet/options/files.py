"""Walks the model files, the input pictures or the folders that `Options` names."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

from sdnet.options.fields import Field, FieldKind
from sdnet.options.options import FIELDS, Options
from sdnet.options.parts import EMBEDDING, LORA_TAG, Lora

FileChange = Callable[[str, Any], Any]

# Which list of the models folder a model file is looked up in, by the name that `map_files` gives with it.
FILE_KIND_OF = {name: field.file_kind for name, field in FIELDS.items() if field.kind is FieldKind.MODEL_FILE}
FILE_KIND_OF |= {LORA_TAG: "LoRA", EMBEDDING: "embedding"}


def map_files(options: Options, kind: FieldKind, change: FileChange) -> Options:
    """A copy in which each file of a kind is replaced by `change(field_name, value)`. Unset options are skipped.

    It reaches into `lora`, `controls` and `prompt_files`, where the name is "lora-tag" or "embedding". The files in
    `vary` are still text, and `axes.with_paths` changes those.
    """
    changes: dict[str, Any] = {}
    for field in _fields_of_kind(kind):
        if field.is_control_column:
            units = changes.get("controls", options.controls)
            changes["controls"] = tuple(_with_part(unit, field.attribute, field.name, change) for unit in units)
        elif isinstance(value := getattr(options, field.name), tuple):
            changes[field.name] = tuple(_changed(field.name, each, change) for each in value)
        elif value is not None:
            changes[field.name] = change(field.name, value)
    if kind is FieldKind.MODEL_FILE:
        changes["prompt_files"] = tuple(
            file._replace(path=change(file.kind, file.path)) if file.path else file for file in options.prompt_files
        )
    is_same = all(value is getattr(options, name) or value == () for name, value in changes.items())
    return options if is_same else replace(options, **changes)


def files_of(options: Options, kind: FieldKind) -> list[tuple[str, Any]]:
    """The field name and the value of each file that `map_files` walks, in the same order."""
    found: list[tuple[str, Any]] = []
    for field in _fields_of_kind(kind):
        if field.is_control_column:
            files = [getattr(unit, field.attribute) for unit in options.controls]
        elif isinstance(value := getattr(options, field.name), tuple):
            files = [each.path if isinstance(each, Lora) else each for each in value]
        else:
            files = [value]
        found += [(field.name, file) for file in files if file is not None]
    if kind is FieldKind.MODEL_FILE:
        found += [(file.kind, file.path) for file in options.prompt_files if file.path]
    return found


@cache
def _fields_of_kind(kind: FieldKind) -> tuple[Field, ...]:
    return tuple(field for field in FIELDS.values() if field.kind is kind)


def _changed(name: str, value: Any, change: FileChange) -> Any:
    return _with_part(value, "path", name, change) if isinstance(value, Lora) else change(name, value)


def _with_part(holder: Any, attribute: str, name: str, change: FileChange) -> Any:
    """A `Lora` or a `Control` with its file changed."""
    file = getattr(holder, attribute)
    return holder if file is None else replace(holder, **{attribute: change(name, file)})
