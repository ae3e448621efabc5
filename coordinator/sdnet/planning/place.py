"""Places, which are what the user asks for with `--place`, and placements, which are the workers chosen."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from sdnet.planning.splits import AUTO, GUIDANCE, LAYERS, MOST_WORKERS, Seats
from sdnet.values import MODULES
from sdnet_proto.errors import SdnetError

Placement = Mapping[str, Seats]  # by module

_MODULE = re.compile(r"([a-z]+)([1-9][0-9]?)?")


def kind_of(module: str) -> str:
    """A picture may have several modules of a kind, which are then numbered from one, as controlnet1 is."""
    return module.rstrip("0123456789")


def by_public_name(placement: Placement) -> dict[str, list[str]]:
    """For JSON reports: a kind has the workers of all its numbered modules. Several are listed singly as well."""
    named = {module: list(seats) for module, seats in placement.items()}
    for kind in dict.fromkeys(kind_of(module) for module in placement if module != kind_of(module)):
        numbered = [module for module in placement if kind_of(module) == kind]
        named[kind] = list(dict.fromkeys(name for module in numbered for name in placement[module]))
        if len(numbered) == 1:
            del named[numbered[0]]
    return named


@dataclass(frozen=True)
class Place:
    """Where the user wants modules. An empty tuple leaves a module to the planner."""

    default: tuple[str, ...] = ()
    modules: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    split: str = AUTO

    def of(self, module: str) -> tuple[str, ...]:
        return self.modules.get(module, self.modules.get(kind_of(module), self.default))

    def method(self, module: str, denoiser: str) -> str:
        """How the module must be divided, or nothing. `--split layers` also holds for one that is named with a+b."""
        named = self.split == LAYERS and len(self.modules.get(module, self.modules.get(kind_of(module), ()))) > 1
        return self.split if self.split != AUTO and (module == denoiser or named) else ""

    @property
    def key(self) -> tuple[object, ...]:
        return self.default, *self.modules.items(), self.split

    def check(self, modules: Collection[str]) -> None:
        """`modules` are those of a picture."""
        for module in self.modules:
            if module != kind_of(module) and module not in modules:
                count = sum(kind_of(name) == kind_of(module) for name in modules)
                raise SdnetError(f"--place names {module}, but this picture has {count} of --control-net")


def parse_place(text: str | None, further: Collection[str] = (), split: str = AUTO) -> Place:
    """Read `unet=a+b,vae=cpu,controlnet2=c`. A bare place is the default for all modules. The last repeat wins.

    `further` are the modules that some family has beyond the usual ones.
    """
    default: tuple[str, ...] = ()
    modules: dict[str, tuple[str, ...]] = {}
    for item in filter(None, map(str.strip, (text or "").split(","))):
        name, equals, places = item.partition("=")
        if equals:
            modules[_module(name, further)] = _places(places, item)
        else:
            default = _places(item, item)
    place = Place(default, modules, split=split)
    if split == GUIDANCE and len(named := place.of("unet")) > 2:
        raise SdnetError(f"--split guidance is for two workers, not {'+'.join(named)}; use layers or tokens")
    return place


def _module(name: str, further: Collection[str]) -> str:
    if name.strip().lower() in further:
        return name.strip().lower()
    match = _MODULE.fullmatch(name.strip().lower())
    module = MODULES.get(match[1]) if match else None
    if not match or module is None or (match[2] and module != "controlnet"):
        raise SdnetError(
            f"--place names the unknown module {name.strip()!r}; the modules are clip (or te), unet (or diffusion), "
            f"{''.join(f'{each}, ' for each in further)}vae and controlnet (or control), and controlnet1, "
            "controlnet2, ... for one of several"
        )
    return module + (match[2] or "")


def _places(text: str, item: str) -> tuple[str, ...]:
    places = tuple(place.strip() for place in text.split("+"))
    if not all(places) or "=" in text:
        raise SdnetError(f"--place cannot read {item!r}; write it like unet=phone,vae=cpu or unet=desk+laptop")
    if len(places) > MOST_WORKERS:
        raise SdnetError(
            f"--place names {len(places)} workers for one module, but at most {MOST_WORKERS} can share it; "
            "`sdnet farm` spreads many pictures over any number"
        )
    if AUTO not in map(str.lower, places):
        return places
    if len(places) > 1:
        raise SdnetError(f"--place {item} mixes auto with a worker; name every worker, or write auto alone")
    return ()
