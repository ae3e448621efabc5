"""Reads data/catalogue.toml, which has the names that `sdnet pull` takes and the addresses of their files."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from sdnet_proto.errors import SdnetError


class CatalogueSource(NamedTuple):
    address: str  # a hub id, with or without a file
    listing: str = ""  # the maker's or peer's listing that the address is from
    sha256: str = ""  # of the file that the address names
    quant: str = ""  # that file's type, if its name does not give it


class CataloguePart(NamedTuple):
    """A text encoder, a vision tower or a VAE."""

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


@cache
def entries() -> tuple[CatalogueEntry, ...]:
    import tomllib  # slow to import

    data = tomllib.loads((Path(__file__).parents[1] / "data" / "catalogue.toml").read_text("utf-8"))
    parts = {name: CataloguePart(part["licence"], _sources(part)) for name, part in data["parts"].items()}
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


class NotPulled(SdnetError):
    """A name is the catalogue's, and its files are not on this machine."""


def refuse_unpulled(kind: str, name: str, field: str) -> None:
    """Raise `NotPulled` if a name that was not found is that of a catalogue entry of this kind."""
    entry = entry_named(name)
    if entry and entry.kind == kind:
        raise NotPulled(
            f"{entry.name} ({entry.title}) is not on this machine",
            field=field,
            remedy="download it from the catalogue",
            usage=f"run `sdnet pull {entry.name}` to download it",
        )
