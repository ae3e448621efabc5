"""The families that sdnet knows."""

from __future__ import annotations

import pkgutil
from functools import cache
from importlib import import_module
from pathlib import Path

from sdnet.families.interface import Family

_registered: list[Family] = []


def register(family: Family) -> None:
    """Add a family from outside the package. It is tried before sdnet's own."""
    _registered.append(family)


@cache
def _built_in() -> list[Family]:
    """Import each folder of this package, and take its FAMILY if it has one. Stable Diffusion is tried first."""
    folders = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]) if module.ispkg]
    modules = [import_module(f"{__package__}.{folder}") for folder in sorted(folders, key=lambda name: name != "sd")]
    return [module.FAMILY for module in modules if hasattr(module, "FAMILY")]


def families() -> list[Family]:
    return [*_registered, *_built_in()]


def what_runs() -> str:
    """List the supported models, as the remedy in an error about an unsupported one."""
    *others, last = [name for family in (*_built_in(), *_registered) for name in family.names]
    return f"sdnet runs {', '.join(others)} and {last}"
