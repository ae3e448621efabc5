"""Reads data/catalogue.toml, which has the names that `sdnet pull` takes and the addresses of their files."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from sdnet.lookup.pulls import published_name
from sdnet_proto.errors import SdnetError


class CatalogueSource(NamedTuple):
    address: str  # a hub id, with or without a file
    listing: str = ""  # the maker's or peer's listing that the address is from
    sha256: str = ""  # of the file that the address names
    quant: str = ""  # that file's type, if its name does not give it


class CataloguePart(NamedTuple):
    """A text encoder, a vision tower, a VAE, or the detector that another works with."""

    licence: str
    sources: tuple[CatalogueSource, ...]


@dataclass(frozen=True, eq=False)
class CatalogueEntry:
    name: str
    title: str
    about: str
    kind: str  # as `ModelsFolder` names it
    licence: str
    page: str
    size: str
    sources: tuple[CatalogueSource, ...]
    needs: Mapping[str, CataloguePart]  # by the option that takes each
    family: str = ""
    base: str = ""  # the entry of the model that a LoRA or a ControlNet is for
    flags: str = ""  # which the command that `sdnet pull` prints needs too
    option: str = ""  # the one that takes a detector
    known_as: str = ""  # a pattern for the names that a detector's file has in other programs' folders


@cache
def entries() -> tuple[CatalogueEntry, ...]:
    import tomllib  # slow to import

    data = tomllib.loads((Path(__file__).parents[1] / "data" / "catalogue.toml").read_text("utf-8"))
    tables = data["entries"] | data["parts"]
    parts = {name: CataloguePart(table["licence"], _sources(table)) for name, table in tables.items()}
    found = []
    for name, entry in data["entries"].items():
        sources = _sources(entry)
        page = entry.get("page") or f"https://huggingface.co/{sources[0].address.partition(':')[0]}"
        needs = {field: parts[part] for field, part in entry.get("needs", {}).items()}
        found.append(CatalogueEntry(name, **entry | {"sources": sources, "page": page, "needs": needs}))
    return tuple(found)


def _sources(table: Mapping[str, Any]) -> tuple[CatalogueSource, ...]:
    return tuple(CatalogueSource(**source) for source in table["sources"])


def entry_named(name: str) -> CatalogueEntry | None:
    return next((entry for entry in entries() if entry.name == name.casefold()), None)


def entry_of_detector(path: str) -> CatalogueEntry | None:
    """The entry that a detector's file can stand for, going by its name."""
    file = Path(published_name(path))
    # An exporter's model.onnx or onnx/model_fp16.onnx has its name in the folders above it.
    name = "/".join(file.parts[-3:]) if file.name.startswith("model") else file.name
    return next((entry for entry in entries() if entry.known_as and re.search(entry.known_as, name.lower())), None)


class NotPulled(SdnetError):
    """A name is the catalogue's, and its files are not on this machine."""

    entry = ""  # the name to pull


def not_pulled(entry: CatalogueEntry, field: str) -> NotPulled:
    error = NotPulled(
        f"{entry.name} ({entry.title}) is not on this machine",
        field=field,
        remedy="download it from the catalogue",
        usage=f"run `sdnet pull {entry.name}` to download it",
    )
    error.entry = entry.name
    return error


def refuse_unpulled(kind: str, name: str, field: str) -> None:
    """Raise `NotPulled` if a name that was not found is that of a catalogue entry of this kind."""
    entry = entry_named(name)
    if entry and entry.kind == kind:
        raise not_pulled(entry, field)
