"""What peers.py draws with each family, and who takes part."""

from __future__ import annotations

import itertools
import os
from collections.abc import Collection, Iterator
from typing import NamedTuple

PORTABLE = ("opencl", "webgpu")
UNETS = ("sd15", "sdxl")


class Case(NamedTuple):
    size: int
    steps: int
    guidance: float
    parameters: tuple[float, float]  # of the denoiser and of the text encoder, in billions


# In the order that suits an 80 GB card: a small one while the peers compile, and the largest once the rest have gone.
CASES = {
    "anima": Case(1024, 30, 4, (2.1, 0.6)),
    "klein": Case(1024, 4, 1, (3.9, 4.0)),
    "z-image": Case(1024, 8, 1, (6.2, 4.0)),
    "flux3": Case(1024, 16, 1, (5.7, 4.4)),
    "sdxl": Case(1024, 20, 7, (2.6, 0.8)),
    "sd15": Case(512, 20, 7, (0.9, 0.1)),
    "qwen-image": Case(1024, 8, 1, (7.1, 8.2)),
    "krea2": Case(1024, 8, 1, (12.8, 4.4)),
}

_SDCPP_UNET = "sdcpp sdcpp::direct sdcpp::no-tensor-cores sdcpp::no-tensor-cores+direct"
_SDCPP_KLEIN = "sdcpp:q4_0 sdcpp:q4_0:no-tensor-cores"
# By device, and then by family, by "unet" or by "transformer".
_USUAL = {
    "cuda": {
        "unet": "sdnet::f16 diffusers::f16",
        "klein": "sdnet sdnet:q4_0 sdnet:f8e4m3 sdnet:i8 diffusers::bf16",
        "transformer": "sdnet sdnet:f8e4m3 diffusers::bf16",
    },
    "opencl": {
        "unet": f"sdnet::f16 {_SDCPP_UNET}",
        "klein": f"sdnet:q4_0 sdnet:q4_0:phone {_SDCPP_KLEIN}",
        "transformer": "sdnet:q4_0",
    },
    "webgpu": {"unet": f"sdnet::f16 {_SDCPP_UNET}", "klein": f"sdnet:q4_0 {_SDCPP_KLEIN}", "transformer": "sdnet:q4_0"},
    "cpu": {
        "unet": "sdnet::bf16 sdnet::f32 diffusers::bf16 diffusers::f32 sdcpp",
        "klein": "sdnet:q4_0 diffusers::bf16 sdcpp:q4_0",
        "transformer": "sdnet:q4_0 diffusers::bf16",
    },
    "idle": {"unet": "sdnet::f16", "transformer": "sdnet"},
}
DEVICES = tuple(_USUAL)
_TYPES = {"f16", "bf16", "f32"}
_SETTINGS = {"sdnet": {"phone", "no-triton"}, "diffusers": set(), "sdcpp": {"no-tensor-cores", "direct"}}


class Entrant(NamedTuple):
    """One contender in one family. As text it is NAME:WEIGHTS:SETTING+SETTING, where a setting may be a type."""

    family: str
    device: str
    name: str
    weights: str
    settings: str

    def has(self, setting: str) -> bool:
        return setting in self.settings.split("+")

    @property
    def dtype(self) -> str:
        return next(filter(self.has, _TYPES), "auto")

    def is_peer_of(self, other: Entrant) -> bool:
        return self.name != "sdnet" == other.name and self.device == peers_device(other.device)

    def __str__(self) -> str:
        return f"{self.name}:{self.weights}:{self.settings}".rstrip(":") + f" on {self.device}"


def peers_device(device: str) -> str:
    return "vulkan" if device in PORTABLE else device


def entrants(family: str, device: str, given: list[str] | None) -> Iterator[Entrant]:
    usual = _USUAL[device].get(family) or _USUAL[device]["unet" if family in UNETS else "transformer"]
    for text in given or usual.split():
        name, weights, settings = f"{text}::".split(":")[:3]
        if name not in _SETTINGS or not {*settings.split("+")} <= _SETTINGS[name] | _TYPES | {""}:
            raise ValueError(f"{text} is not a contender")
        yield Entrant(family, device if name == "sdnet" else peers_device(device), name, weights or "plain", settings)


def card_gibibytes(entrant: Entrant, rows: Collection[str]) -> float:
    """A little more than a contender takes once it has loaded."""
    denoiser, encoder = CASES[entrant.family].parameters
    bytes_each = {"plain": 2, "q4_0": 0.6, "q4_k": 0.6}.get(entrant.weights, 1)
    if entrant.name != "sdnet":
        return (denoiser + encoder) * bytes_each * 0.93 + 6
    copies = ("picture" in rows) + ("step" in rows)  # a step is timed on weights that the worker makes up
    return (copies * denoiser + 0.85 * encoder) * bytes_each * 0.93 + 4


def new_prompts() -> Iterator[str]:
    """They are all of one length, and none is in a cache."""
    return (f"a lighthouse at dusk {number % 10000:04}" for number in itertools.count(os.getpid()))
