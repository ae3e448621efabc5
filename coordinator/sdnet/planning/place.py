"""Where the user wants modules to run.

A `Place` is the parsed text of `--place` and `--split`. The cluster looks up which workers its words match, and gives
the planner a `Pin` for each module that the user has placed.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice

from sdnet.options.values import MODULES
from sdnet.planning.splits import AUTO, BY_BLOCKS, GUIDANCE, LAYERS, MOST_WORKERS, Placement, WorkerNames
from sdnet_proto.errors import Flag, SdnetError

# For each term of `a+b+c`, a pin lists the workers that match it. A term such as `cuda` may match several.
Pin = tuple[tuple[str, ...], ...]
Pins = Mapping[str, Pin]  # by module

MOST_COMBINATIONS = 4096
_MODULE = re.compile(r"([a-z]+)([1-9][0-9]?)?")


def kind_of(module: str) -> str:
    """Return a module's name without its number. Several modules of a kind are numbered from one, as in controlnet1."""
    return module.rstrip("0123456789")


def by_public_name(placement: Placement) -> dict[str, list[str]]:
    """Return a placement as the JSON reports show it.

    A kind of module lists the workers of all its numbered modules. If there are several, each is listed as well.
    """
    named = {module: list(workers) for module, workers in placement.items()}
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
        """Return the method that must divide the module, or an empty string if the planner may choose.

        `split` applies to the denoiser. With layers or patches, any other module that was given several workers is
        split by layers.
        """
        if self.split == AUTO:
            return ""
        if module == denoiser:
            return self.split
        own_terms = self.modules.get(module, self.modules.get(kind_of(module), ()))
        return LAYERS if self.split in BY_BLOCKS and len(own_terms) > 1 else ""

    @property
    def key(self) -> tuple[object, ...]:
        return self.default, *self.modules.items(), self.split

    def check(self, modules: Collection[str]) -> None:
        """Refuse a numbered ControlNet that is not among the picture's `modules`."""
        for module in self.modules:
            if module != kind_of(module) and module not in modules:
                count = sum(kind_of(name) == kind_of(module) for name in modules)
                raise SdnetError(
                    Flag("place"), f" names {module}, but this picture has {count} of ", Flag("control_net")
                )


def parse_place(text: str | None, further: Collection[str] = (), split: str = AUTO) -> Place:
    """Read `unet=a+b,vae=cpu,controlnet2=c`. A bare place is the default for all modules. The last repeat wins.

    `further` are the modules that some family has beyond the usual ones.
    """
    default: tuple[str, ...] = ()
    modules: dict[str, tuple[str, ...]] = {}
    for item in filter(None, map(str.strip, (text or "").split(","))):
        name, equals, places = item.partition("=")
        if equals:
            modules[_module(name, further)] = _terms(places, item)
        else:
            default = _terms(item, item)
    place = Place(default, modules, split=split)
    terms = place.of("unet")
    if split == GUIDANCE and len(terms) > 2:
        cause = f" guidance is for two workers, not {'+'.join(terms)}"
        raise SdnetError(Flag("split"), cause, remedy="use layers or tokens")
    return place


def _module(name: str, further: Collection[str]) -> str:
    word = name.strip().lower()
    if word in further:
        return word
    if match := _MODULE.fullmatch(word):
        module = MODULES.get(match[1])
        number = match[2] or ""
        if module and (module == "controlnet" or not number):
            return module + number
    known = ", ".join(["clip (or te)", "unet (or diffusion)", *further, "vae"])
    raise SdnetError(
        Flag("place"),
        f" names the unknown module {name.strip()!r}",
        remedy=f"the modules are {known} and controlnet (or control), and controlnet1, controlnet2, ... "
        "for one of several",
    )


def _terms(text: str, item: str) -> tuple[str, ...]:
    """Read `a+b+c`. Errors quote `item`, which is the whole of `unet=a+b+c`."""
    terms = tuple(term.strip() for term in text.split("+"))
    if not all(terms) or "=" in text:
        remedy = "write it like unet=phone,vae=cpu or unet=desk+laptop"
        raise SdnetError(Flag("place"), f" cannot read {item!r}", remedy=remedy)
    if len(terms) > MOST_WORKERS:
        raise SdnetError(
            Flag("place"),
            f" names {len(terms)} workers for one module, but at most {MOST_WORKERS} can share it",
            usage="`sdnet farm` spreads many pictures over any number",
        )
    if AUTO not in map(str.lower, terms):
        return terms
    if len(terms) > 1:
        remedy = "name every worker, or write auto alone"
        raise SdnetError(Flag("place"), f" {item} mixes auto with a worker", remedy=remedy)
    return ()


def worker_combinations(pin: Pin, most: int = MOST_COMBINATIONS) -> list[WorkerNames]:
    """Return the first `most` ways to choose a different worker for each term of a pin."""

    def extend(taken: WorkerNames) -> Iterator[WorkerNames]:
        left = [set(term).difference(taken) for term in pin[len(taken) :]]
        if not left:
            yield taken
        # The search stops early where more terms depend on some workers than there are of them (Hall's condition).
        elif all(sum(other <= term for other in left) <= len(term) for term in left):
            for name in pin[len(taken)]:
                if name not in taken:
                    yield from extend((*taken, name))

    return list(islice(extend(()), most))


def can_satisfy(pin: Pin) -> bool:
    return bool(worker_combinations(pin, 1))


def allowed_workers(pin: Pin) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for term in pin for name in term))
