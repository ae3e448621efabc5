"""The families that sdnet knows."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from importlib import import_module
from pathlib import Path

from sdnet.families.interface import Family

_registered: list[Family] = []


def register(family: Family) -> None:
    """Add a family from outside the package. It is tried before sdnet's own."""
    _registered.append(family)


@cache
def _folders() -> list[str]:
    """Stable Diffusion is tried first."""
    names = sorted(path.parent.name for path in Path(__file__).parent.glob("*/__init__.py"))
    return sorted(names, key=lambda name: name != "sd")


@cache
def _family_in(folder: str) -> Family | None:
    return getattr(import_module(f"{__package__}.{folder}"), "FAMILY", None)


def _built_in() -> Iterator[Family]:
    """Import each folder of this package in turn, and take its FAMILY if it has one."""
    return filter(None, map(_family_in, _folders()))


def families() -> Iterator[Family]:
    """A caller that stops at the family it looks for never imports the later ones."""
    yield from _registered
    yield from _built_in()


def families_from_outside() -> list[Family]:
    return list(_registered)


def what_runs() -> str:
    """List the supported models, as the remedy in an error about an unsupported one."""
    *others, last = [name for family in (*_built_in(), *_registered) for name in family.names]
    return f"sdnet runs {', '.join(others)} and {last}"
