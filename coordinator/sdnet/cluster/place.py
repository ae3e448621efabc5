"""The text of `--place`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from sdnet_proto.errors import SdnetError

_MODULES = {
    "clip": "clip",
    "te": "clip",
    "unet": "unet",
    "diffusion": "unet",
    "vae": "vae",
    "controlnet": "controlnet",
    "control": "controlnet",
}
_MODULE = re.compile(r"([a-z]+)([1-9][0-9]?)?")
AUTO = "auto"


def controlnet_name(index: int) -> str:
    """The module name of the ControlNet at `index`. People count them from one."""
    return f"controlnet{index + 1}"


@dataclass(frozen=True)
class Place:
    """Where the user wants modules. An empty tuple leaves a module to the planner."""

    default: tuple[str, ...] = ()
    modules: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    scheduled: bool = False  # chosen by a scheduler rather than the user, so free to change without a fuss

    def of(self, module: str) -> tuple[str, ...]:
        """The places of clip, unet, vae or controlnet1, controlnet2, ..."""
        return self.modules.get(module, self.modules.get(module.rstrip("0123456789"), self.default))


def parse_place(text: str | None) -> Place:
    """Read `unet=a+b,vae=cpu,controlnet2=c`. A bare place is the default for all modules. The last repeat wins."""
    default: tuple[str, ...] = ()
    modules: dict[str, tuple[str, ...]] = {}
    for item in filter(None, map(str.strip, (text or "").split(","))):
        name, equals, places = item.partition("=")
        if equals:
            modules[_module(name)] = _places(places, item)
        else:
            default = _places(item, item)
    return Place(default, modules)


def _module(name: str) -> str:
    match = _MODULE.fullmatch(name.strip().lower())
    module = _MODULES.get(match[1]) if match else None
    if not match or module is None or (match[2] and module != "controlnet"):
        raise SdnetError(
            f"--place names the unknown module {name.strip()!r}; the modules are clip (or te), unet (or diffusion), "
            "vae and controlnet (or control), and controlnet1, controlnet2, ... for one of several"
        )
    return module + (match[2] or "")


def _places(text: str, item: str) -> tuple[str, ...]:
    places = tuple(place.strip() for place in text.split("+"))
    if not all(places) or "=" in text:
        raise SdnetError(f"--place cannot read {item!r}; write it like unet=phone,vae=cpu or unet=desk+laptop")
    if len(places) > 2:
        raise SdnetError(
            f"--place {item} names {len(places)} workers, but a module is shared by at most two, one for each "
            "guidance half; `sdnet farm` spreads many pictures over any number"
        )
    if AUTO not in map(str.lower, places):
        return places
    if len(places) > 1:
        raise SdnetError(f"--place {item} mixes auto with a worker; name both workers, or write auto alone")
    return ()
