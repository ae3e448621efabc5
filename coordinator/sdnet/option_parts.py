"""The options that have parts of their own: a LoRA, a ControlNet and a prompt's files."""

# `option` returns a dataclass field, which ruff cannot see.
# ruff: noqa: RUF009
from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeAlias

from sdnet import values
from sdnet.values import Reader, number, whole
from sdnet_proto.errors import SdnetError

if TYPE_CHECKING:
    from PIL.Image import Image

FileName: TypeAlias = "str | os.PathLike[str]"
PictureSource: TypeAlias = "str | os.PathLike[str] | bytes | Image"

MAX_LORAS = 32
MAX_CONTROLS = 8
MAX_PROMPT_FILES = 1000
LORA_TAG, EMBEDDING = PROMPT_FILE_KINDS = "lora-tag", "embedding"


class OptionError(SdnetError):
    """An option that does not exist, a value that it cannot take, or options that contradict each other."""


class NamedPicture(bytes):
    """A picture file's bytes, with the bare name that its user knows it by."""

    name: str

    def __new__(cls, data: bytes, name: str = "") -> Self:
        picture = super().__new__(cls, data)
        picture.name = name
        return picture


def option(default: Any, read: Reader) -> Any:
    return field(default=default, metadata={"read": read})


def flag_of(name: str) -> str:
    return name.replace("_", "-")


def read_fields(instance: Any, flags: Mapping[str, str]) -> None:
    for spec in dataclasses.fields(instance):
        value = getattr(instance, spec.name)
        if value is not None or spec.default is not None:
            try:
                object.__setattr__(instance, spec.name, spec.metadata["read"](value))
            except ValueError as problem:
                raise OptionError(f"--{flag_of(flags.get(spec.name, spec.name))} {problem}") from None


@dataclass(frozen=True)
class Lora:
    path: FileName = field(metadata={"read": values.path})
    weight: float = option(1.0, number(-100, 100))
    text_weight: float | None = option(None, number(-100, 100))  # the text encoders', where it is another
    rank: int | None = option(None, whole(1, 1 << 20))  # that it is cut down to

    def __post_init__(self) -> None:
        read_fields(self, {"path": "lora", "weight": "lora weight", "text_weight": "lora te", "rank": "lora dyn"})

    def __str__(self) -> str:
        named = {"te": self.text_weight, "dyn": self.rank}
        return f"{self.path}:{self.weight!r}" + "".join(f":{k}={v!r}" for k, v in named.items() if v is not None)


def split_lora(text: str) -> tuple[str, str]:
    """FILE[:WEIGHT][:te=X][:dyn=N] as the file and the rest."""
    name = re.sub(r"(:(te|dyn)=[^:/\\]{0,40}){1,2}$", "", text)
    head, colon, weight = name.rpartition(":")
    name = head if colon and values.is_number(weight) else name
    return name, text[len(name) :]


CONTROL_FLAGS = {
    "model": "control_net",
    "image": "control_image",
    "strength": "control_strength",
    "start": "control_start",
    "end": "control_end",
    "canny": "canny",
}


def _canny(value: Any) -> bool | str:
    """On, off, or the two thresholds as LOW:HIGH."""
    if isinstance(value, str) and ":" in value:
        return "{:g}:{:g}".format(*map(number(0, 1e6), value.split(":", 1)))
    return bool(values.switch(value))


@dataclass(frozen=True)
class Control:
    """One ControlNet. It acts from `start` to `end`, as shares of the steps. With no image, it sees what is redrawn."""

    model: FileName = field(metadata={"read": values.path})
    image: PictureSource | None = option(None, values.picture)
    strength: float = option(1.0, number(0, 10))
    start: float = option(0.0, number(0, 1))
    end: float = option(1.0, number(0, 1))
    canny: bool | str = option(False, _canny)

    def __post_init__(self) -> None:
        read_fields(self, CONTROL_FLAGS)
        if self.start > self.end:
            raise OptionError(f"--control-start {self.start:g} comes after --control-end {self.end:g}")

    @property
    def thresholds(self) -> tuple[float, ...]:
        """Empty for Canny's usual ones."""
        return tuple(map(float, self.canny.split(":"))) if isinstance(self.canny, str) else ()


def listed(value: Any) -> list[Any]:
    """Several values come as a list, or in one cell with | between them."""
    if isinstance(value, str):
        return [part.strip() for part in value.split("|")] if value.strip() else []
    return list(value) if isinstance(value, list | tuple) else [value]


def _lora(value: Any) -> Lora:
    if isinstance(value, Lora):
        return value
    if isinstance(value, list | tuple) and len(value) == 2:
        return Lora(*value)
    name, rest = split_lora(values.path(value))
    given: dict[str, Any] = dict(part.rpartition("=")[::2] for part in rest.split(":")[1:])
    return Lora(name, given.get("", 1.0), given.get("te"), given.get("dyn"))


def read_loras(value: Any) -> tuple[Lora, ...]:
    if len(loras := listed(value)) > MAX_LORAS:
        raise ValueError(f"may be given {MAX_LORAS} times, not {len(loras)}")
    return tuple(map(_lora, loras))


class PromptFile(NamedTuple):
    """The file that a name in a prompt means, whatever the folders hold. With no path, a word stays a word."""

    kind: str
    name: str
    path: str | None


def read_prompt_files(value: Any) -> tuple[PromptFile, ...]:
    entries = listed(value)
    if len(entries) > MAX_PROMPT_FILES or not all(
        isinstance(each, list | tuple) and len(each) == 3 for each in entries
    ):
        raise ValueError(f"takes up to {MAX_PROMPT_FILES} lists of a kind, a name and a file")
    read_kind, read_name = values.choice(*PROMPT_FILE_KINDS), values.text(values.MAX_PATH)
    return tuple(
        PromptFile(read_kind(kind), read_name(name), values.path(path) if path else None)
        for kind, name, path in entries
    )


def read_controls(value: Any) -> tuple[Control, ...]:
    controls = listed(value)
    if not all(isinstance(control, Control) for control in controls):
        raise ValueError("takes sdnet.Control objects; in a file, use control-net and control-image")
    if len(controls) > MAX_CONTROLS:
        raise ValueError(f"may be given {MAX_CONTROLS} times, not {len(controls)}")
    return tuple(controls)


def merge_controls(old: tuple[Control, ...], given: Mapping[str, Any]) -> tuple[Control, ...]:
    """One column for each control flag. What a column leaves out stays as it was; one setting serves every net."""
    columns = {name: [] if value is None else listed(value) for name, value in given.items()}
    count = len(columns.get("model", old))
    if count > MAX_CONTROLS:
        raise OptionError(f"--control-net may be given {MAX_CONTROLS} times, not {count}")
    units = [dict(vars(old[index])) if index < len(old) else {} for index in range(count)]
    for name, column in columns.items():
        if len(column) == 1 and name not in ("model", "image"):
            column = column * count
        elif column and not count:
            raise OptionError(f"--{flag_of(CONTROL_FLAGS[name])} needs a --control-net FILE")
        if column and len(column) != count:
            raise OptionError(
                f"there are {count} of --control-net but {len(column)} of --{flag_of(CONTROL_FLAGS[name])}; "
                "give one for each"
            )
        for unit, value in zip(units, column, strict=False):
            if value is not None and value != "":
                unit[name] = value
    if not all("model" in unit for unit in units):
        raise OptionError("each --control-image FILE needs a --control-net FILE")
    return tuple(Control(**unit) for unit in units)
