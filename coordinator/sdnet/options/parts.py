"""The limits of the options, and the options whose values have a structure: LoRAs, ControlNets, lists and files."""

# `option` returns a dataclass field, which ruff cannot see.
# ruff: noqa: RUF009
from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeAlias

from sdnet.options import values
from sdnet.options.fields import CONTROLNETS, REQUIRED, FieldKind, OptionError, fields_of, read_fields, read_value
from sdnet.options.values import choice, listed, number, shown, whole
from sdnet_proto.errors import Flag

if TYPE_CHECKING:
    from PIL.Image import Image

FileName: TypeAlias = "str | os.PathLike[str]"
PictureSource: TypeAlias = "str | os.PathLike[str] | bytes | Image"

MAX_AXES = 3
MAX_BATCH = 1000
MAX_CONTROLS = 8
MAX_IP_ADAPTERS = 4
MAX_LORAS = 32
MIN_SIDE = 64
MAX_SIDE = 8192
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
PREPROCESSORS = ("pose", "depth", "lineart", "canny")
CONTROL_TYPES = ("pose", "depth", "softedge", "canny", "lineart", "normal", "segment", "tile", "repaint")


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


def _listed_numbers(value: Any) -> list[Any]:
    """The entries of a list, or of text such as "1,2", "1 2" or "[1, 2]"."""
    return value.strip("[] ").replace(",", " ").split() if isinstance(value, str) else listed(value)


def read_sigmas(value: Any) -> tuple[float, ...]:
    levels = tuple(map(number(0, 1e6), _listed_numbers(value)[: MAX_STEPS + 2]))
    if levels and not (1 < len(levels) <= MAX_STEPS + 1 and all(a > b for a, b in pairwise(levels))):
        raise ValueError(f"takes 2 to {MAX_STEPS + 1} falling levels, as in 14.6,7.8,3.5,0, not {shown(value)}")
    return levels


def read_steps(value: Any) -> tuple[int, ...]:
    """Some steps' numbers, which count through both passes of hires fix."""
    return tuple(sorted(set(map(whole(1, 2 * MAX_STEPS), _listed_numbers(value)))))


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


def read_canny(value: Any) -> bool | str:
    """On, off, or the two thresholds as LOW:HIGH."""
    if isinstance(value, str) and ":" in value:
        low, high = map(number(0, 1e6), value.split(":", 1))
        return f"{low:g}:{high:g}"
    return values.switch(value)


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
    corner = [whole(0, MAX_SIDE)(each) for each in _listed_numbers(value)]
    if len(corner) != 2:
        raise ValueError(f"takes a side, or a position as in 128,0, not {shown(value)}")
    return "{},{}".format(*corner)


def read_strengths(value: Any) -> tuple[float, ...]:
    """Those of the IP-Adapters. One that is left out is 1."""
    return values.read_several(number(-10, 10), MAX_IP_ADAPTERS, 1.0, value) or (1.0,)


class IpAdapterUse(NamedTuple):
    model: FileName
    images: tuple[PictureSource, ...]
    strength: float


def ip_adapter_uses(
    models: Sequence[FileName], images: Sequence[PictureSource], counts: Sequence[int], strengths: Sequence[float]
) -> tuple[IpAdapterUse, ...]:
    """Without `counts`, a lone adapter has every picture, a lone picture serves every adapter, or they pair up."""
    adapter, image = Flag("ip_adapter"), Flag("ip_adapter_image")
    if not models and not images:
        return ()
    if not models or not images:
        raise OptionError(adapter, " and ", image, " go together", remedy="give both")
    if len(strengths) not in (1, len(models)):
        cause = (f"there are {len(models)} of ", adapter, f" but {len(strengths)} of ", Flag("ip_adapter_strength"))
        raise OptionError(*cause, field="ip_adapter_strength", remedy="give one for each")
    if len(models) == 1:
        counts = [len(images)]
    elif len(images) == 1:
        images, counts = [*images] * len(models), [1] * len(models)
    elif not counts:
        counts = [1] * len(models)
    if len(counts) != len(models) or sum(counts) != len(images):
        raise OptionError(
            *(f"it is unclear which of the {len(images)} of ", image, " go with each ", adapter),
            field=image.name,
            remedy="give each adapter one picture",
            usage="put each adapter's pictures after it, or say how many each has, as in --ip-adapter-counts '2|1'",
        )
    waiting = iter(images)
    own = [tuple(islice(waiting, count)) for count in counts]
    return tuple(map(IpAdapterUse, models, own, cycle(strengths)))


@dataclass(frozen=True)
class Control:
    """One ControlNet. It acts from `start` to `end`, as shares of the steps. With no image, it sees what is redrawn."""

    # These are rows of the field table too. Each is a flag, and a column with one value for each ControlNet.
    # fmt: off
    model: FileName = CONTROLNETS.option(
        REQUIRED, values.path, "FILE", "ControlNet", "a ControlNet, or 'demo'",
        name="control_net", aliases=("controlnet",), kind=FieldKind.MODEL_FILE, file_kind="ControlNet",
        repeats=True, per_request=True)
    image: PictureSource | None = CONTROLNETS.option(
        None, values.picture, "FILE", "Control picture",
        "a photo, a ready map, or a folder of them (default: what is redrawn)",
        name="control_image", kind=FieldKind.PICTURE, repeats=True, needs="control_net", per_request=True)
    strength: float = CONTROLNETS.option(
        1.0, number(0, 10), "X", "ControlNet weight", "default: 1",
        name="control_strength", repeats=True, needs="control_net")
    start: float = CONTROLNETS.option(
        0.0, number(0, 1), "X", "ControlNet start", "the share of the steps after which it acts (default: 0)",
        name="control_start", repeats=True, needs="control_net")
    end: float = CONTROLNETS.option(
        1.0, number(0, 1), "X", "ControlNet end", "the share of the steps after which it stops (default: 1)",
        name="control_end", repeats=True, needs="control_net")
    canny: bool | str = CONTROLNETS.option(
        False, read_canny, "", "Edge thresholds", "the same as --preprocess canny",
        repeats=True, needs="control_net")
    preprocess: str = CONTROLNETS.option(
        "auto", choice("auto", "none", *PREPROCESSORS, openpose="pose"), "KIND", "Preprocessor",
        "make a pose, depth, lineart or canny map of its picture, or none; also after -r (default: auto)",
        repeats=True, sparse=True, needs="control_net")
    type: str = CONTROLNETS.option(
        "auto", choice("auto", *CONTROL_TYPES, openpose="pose", scribble="softedge"), "TYPE", "Control type",
        "what a Union ControlNet is given, such as softedge, tile or repaint (default: by the map)",
        name="control_type", repeats=True, sparse=True, needs="control_net")
    # fmt: on

    def __post_init__(self) -> None:
        read_value("control_net", values.path, self.model)  # `read_fields` would take None for its default.
        read_fields(self, CONTROL_FIELDS)
        if self.start > self.end:
            raise OptionError(
                Flag("control_start"), f" {self.start:g} comes after ", Flag("control_end"), f" {self.end:g}"
            )
        if self.canny and self.preprocess not in ("auto", "none", "canny"):
            cause = (Flag("preprocess"), f" {self.preprocess} and ", Flag("canny"), " are given for one ControlNet")
            raise OptionError(*cause, remedy="leave one of them out")

    @property
    def detector(self) -> str:
        """One of `PREPROCESSORS`, "none", or "auto" until the picture is prepared."""
        return "canny" if self.canny else self.preprocess

    @property
    def thresholds(self) -> tuple[float, ...]:
        """It is empty for Canny's usual thresholds."""
        return tuple(map(float, self.canny.split(":"))) if isinstance(self.canny, str) else ()


CONTROL_FIELDS = fields_of(Control)
CONTROL_FLAGS = {field.attribute: field.name for field in CONTROL_FIELDS}


def read_controls(value: Any) -> tuple[Control, ...]:
    controls = listed(value, MAX_CONTROLS)
    if not all(isinstance(control, Control) for control in controls):
        raise ValueError("takes sdnet.Control objects; in a file, use control-net and control-image")
    return tuple(controls)


def merge_controls(old: tuple[Control, ...], given: Mapping[str, Any]) -> tuple[Control, ...]:
    """Change the ControlNets by columns, which are keyed by the attributes of `Control`.

    What a column leaves out stays as it was, and a single setting serves every ControlNet.
    """
    net = Flag("control_net")
    columns = {attribute: [] if value is None else listed(value) for attribute, value in given.items()}
    count = len(columns.get("model", old))
    if count > MAX_CONTROLS:
        raise OptionError(net, f" may be given {MAX_CONTROLS} times, not {count}")
    units = [dict(vars(old[index])) if index < len(old) else {} for index in range(count)]
    for attribute, column in columns.items():
        flag = Flag(CONTROL_FLAGS[attribute])
        if len(column) == 1 and attribute not in ("model", "image"):
            column = column * count
        elif column and not count:
            raise OptionError(flag, " needs a ", net)
        if column and len(column) != count:
            cause = (f"there are {count} of ", net, f" but {len(column)} of ", flag)
            raise OptionError(*cause, field=flag.name, remedy="give one for each")
        for unit, value in zip(units, column, strict=False):
            if value is None or value == "":
                continue
            unit[attribute] = value
            # These two say the same thing, so a change to one replaces the other.
            if attribute == "preprocess" and "canny" not in columns and value != "canny":
                unit.pop("canny", None)
            elif attribute == "canny" and "preprocess" not in columns and value is True:
                unit.pop("preprocess", None)
    if not all("model" in unit for unit in units):
        raise OptionError("each ", Flag("control_image"), " needs a ", net, field=net.name)
    return tuple(Control(**unit) for unit in units)
