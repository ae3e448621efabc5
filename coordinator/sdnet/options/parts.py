"""The limits of the options, and the options whose values have a structure: LoRAs, lists and files."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeAlias

from sdnet.options import values
from sdnet.options.fields import OptionError, read_value
from sdnet.options.values import choice, listed, number, shown, whole

if TYPE_CHECKING:
    from PIL.Image import Image

FileName: TypeAlias = "str | os.PathLike[str]"
PictureSource: TypeAlias = "str | os.PathLike[str] | bytes | Image"

MAX_AXES = 3
MAX_BATCH = 1000
MAX_CONTROLS = 8
MAX_IP_ADAPTERS = 4
MAX_LORAS = 32
MIN_SIDE = 64  # that a model draws. A smaller picture is drawn larger and scaled down
MAX_SIDE = 8192
MAX_UPSCALED_SIDE = 65_500  # the most that a JPEG holds
MAX_PIXELS = 4096 * 4096
MAX_PROMPT_CHARACTERS = 20_000
MAX_PROMPT_FILES = 1000
MAX_REFERENCES = 10
MAX_SEED = 2**63 - 1
MAX_STEPS = 1000

LORA_TAG = "lora-tag"
EMBEDDING = "embedding"
PROMPT_FILE_KINDS = (LORA_TAG, EMBEDDING)
UPSCALERS = ("Latent", "Latent (nearest)", "Latent (nearest-exact)", "Latent (bicubic)", "Lanczos", "Nearest")


def check_size(width: int, height: int, tiled: bool = False) -> None:
    if max(width, height) > MAX_SIDE or (width * height > MAX_PIXELS and not tiled):
        raise OptionError(
            f"a picture of {width}x{height} is too large: a side may be {MAX_SIDE}, "
            f"and the whole {MAX_PIXELS:,} pixels (4096x4096) unless it is redrawn in tiles",
            field="width",
        )


class NamedPicture(bytes):
    """A picture file's bytes, with the bare name that its user knows it by."""

    name: str

    def __new__(cls, data: bytes, name: str = "") -> Self:
        picture = super().__new__(cls, data)
        picture.name = name
        return picture


def read_pictures(value: Any) -> tuple[PictureSource, ...]:
    return tuple(map(values.picture, listed(value, MAX_REFERENCES)))


def read_axes(value: Any) -> tuple[str, ...]:
    """Each axis of a grid is OPTION=A,B,C. In one cell | divides them, but not the | of a prompt's {red|blue}."""
    if isinstance(value, Mapping):
        value = [f"{name}={values.commas(each)}" for name, each in value.items()]
    elif isinstance(value, str):
        value = re.split(r"\|(?=[\w -]{1,40}=)", value) if value.strip() else []
    return tuple(values.read_text(MAX_PROMPT_CHARACTERS, axis).strip() for axis in listed(value, MAX_AXES))


def read_upscaler(value: Any) -> str:
    """One of `UPSCALERS`, or else a network's file."""
    name = values.path(value)
    plain = re.sub(r" \(antialiased\)| antialiased", "", name.strip().lower())  # Antialiasing acts only in shrinking.
    return next((known for known in UPSCALERS if known.lower() == plain), name)


def listed_numbers(value: Any) -> list[Any]:
    """The entries of a list, or of text such as "1,2", "1 2" or "[1, 2]"."""
    return value.strip("[] ").replace(",", " ").split() if isinstance(value, str) else listed(value)


def read_sigmas(value: Any) -> tuple[float, ...]:
    levels = tuple(map(number(0, 1e6), listed_numbers(value)[: MAX_STEPS + 2]))
    if levels and not (1 < len(levels) <= MAX_STEPS + 1 and all(a > b for a, b in pairwise(levels))):
        raise ValueError(f"takes 2 to {MAX_STEPS + 1} falling levels, as in 14.6,7.8,3.5,0, not {shown(value)}")
    return levels


def read_steps(value: Any) -> tuple[int, ...]:
    """Some steps' numbers, which count through both passes of hires fix."""
    return tuple(sorted(set(map(whole(1, 2 * MAX_STEPS), listed_numbers(value)))))


_read_plain_fill = choice("original", "colours", "grey", "noise", colors="colours", fill="colours", gray="grey")


def read_fill(value: Any) -> str:
    """Noise may have a seed of its own, as noise:SEED."""
    if isinstance(value, str) and re.fullmatch(r"noise:[0-9]{1,19}", value):
        return value
    return str(_read_plain_fill(value))


@dataclass(frozen=True)
class Lora:
    path: FileName
    weight: float = 1.0
    text_weight: float | None = None  # the weight for the text encoders, where it differs
    rank: int | None = None  # the rank that it is cut down to

    def __post_init__(self) -> None:
        read = {
            "path": read_value("lora", values.path, self.path),
            "weight": read_value("lora", number(-100, 100), self.weight, "weight"),
        }
        if self.text_weight is not None:
            read["text_weight"] = read_value("lora", number(-100, 100), self.text_weight, "te")
        if self.rank is not None:
            read["rank"] = read_value("lora", whole(1, 1 << 20), self.rank, "dyn")
        for name, value in read.items():
            object.__setattr__(self, name, value)

    def __str__(self) -> str:
        settings = {"te": self.text_weight, "dyn": self.rank}
        further = "".join(f":{name}={value!r}" for name, value in settings.items() if value is not None)
        return f"{self.path}:{self.weight!r}{further}"


def split_lora(text: str) -> tuple[str, str]:
    """FILE[:WEIGHT][:te=X][:dyn=N] as the file and the rest."""
    name = re.sub(r"(:(te|dyn)=[^:/\\]{0,40}){1,2}$", "", text)
    head, colon, weight = name.rpartition(":")
    name = head if colon and values.is_number(weight) else name
    return name, text[len(name) :]


def _read_lora(value: Any) -> Lora:
    if isinstance(value, Lora):
        return value
    if isinstance(value, list | tuple) and len(value) == 2:
        return Lora(*value)
    name, rest = split_lora(value if isinstance(value, str) else values.path(value))
    given: dict[str, Any] = {}
    for setting in rest.split(":")[1:]:
        key, _, setting_value = setting.rpartition("=")
        given[key] = setting_value
    return Lora(name, given.get("", 1.0), given.get("te"), given.get("dyn"))


def read_loras(value: Any) -> tuple[Lora, ...]:
    return tuple(map(_read_lora, listed(value, MAX_LORAS)))


class PromptFile(NamedTuple):
    """The file that a name in a prompt means, whatever the folders hold. With no path, a word stays a word."""

    kind: str
    name: str
    path: str | None


def read_prompt_files(value: Any) -> tuple[PromptFile, ...]:
    entries = listed(value)
    are_triples = all(isinstance(each, list | tuple) and len(each) == 3 for each in entries)
    if len(entries) > MAX_PROMPT_FILES or not are_triples:
        raise ValueError(f"takes up to {MAX_PROMPT_FILES} lists of a kind, a name and a file")
    read_kind = choice(*PROMPT_FILE_KINDS)
    return tuple(
        PromptFile(read_kind(kind), values.read_text(values.MAX_PATH, name), values.path(path) if path else None)
        for kind, name, path in entries
    )


def read_background(value: Any) -> bool | str:
    """On, off, or "mask"."""
    if isinstance(value, str) and value.strip().lower() == "mask":
        return "mask"
    try:
        return values.switch(value)
    except ValueError:
        raise ValueError(f"must be true, false or mask, not {shown(value)}") from None


_read_side = choice("centre", "left", "right", "top", "bottom", center="centre")


def read_anchor(value: Any) -> str:
    """A side, or the position of the top left corner as X,Y."""
    if isinstance(value, str) and "," not in value:
        return str(_read_side(value))
    corner = [whole(0, MAX_SIDE)(each) for each in listed_numbers(value)]
    if len(corner) != 2:
        raise ValueError(f"takes a side, or a position as in 128,0, not {shown(value)}")
    return "{},{}".format(*corner)
