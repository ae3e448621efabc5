"""The options of a ControlNet, which are flags and columns with one value for each."""

# `option` returns a dataclass field, which ruff cannot see.
# ruff: noqa: RUF009
from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sdnet.options import values
from sdnet.options.fields import CONTROLNETS, REQUIRED, FieldKind, OptionError, fields_of, read_fields, read_value
from sdnet.options.parts import MAX_CONTROLS, FileName, PictureSource
from sdnet.options.values import choice, listed, number
from sdnet_proto.errors import Flag

PREPROCESSORS = ("pose", "depth", "lineart", "canny")
CONTROL_TYPES = ("pose", "depth", "softedge", "canny", "lineart", "normal", "segment", "tile", "repaint")


def read_canny(value: Any) -> bool | str:
    """On, off, or the two thresholds as LOW:HIGH."""
    if isinstance(value, str) and ":" in value:
        low, high = map(number(0, 1e6), value.split(":", 1))
        return f"{low:g}:{high:g}"
    return values.switch(value)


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
