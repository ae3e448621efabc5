"""The columns of the field table. Its rows are in `OptionTable` and `Control`."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Any

from sdnet.options.values import Reader
from sdnet_proto.errors import Flag, SdnetError

REQUIRED: Any = dataclasses.MISSING  # in place of a default


class OptionError(SdnetError):
    """An option that does not exist, a value that it cannot take, or options that contradict each other."""


class FieldKind(Enum):
    VALUE = "value"
    PROMPT = "prompt"
    MODEL_FILE = "model file"
    PICTURE = "picture"
    FOLDER = "folder"


class Scope(Enum):
    PICTURE = "picture"  # It decides the pixels, so it is in the picture's record.
    RUN = "run"  # It belongs to one request, as the batch count does.
    SERVER = "server"  # It belongs to the machine, as the placement and the folders do.


def flag_of(name: str) -> str:
    return name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Field:
    """All that is declared about one option."""

    name: str  # such as "cfg_scale"
    attribute: str  # where `Options` holds it, or `Control` does
    annotation: str  # its type, without "| None". With `bare_if_single`, it is that of one value
    default: Any
    read: Reader
    label: str  # what the page calls it
    help: str
    kind: FieldKind = FieldKind.VALUE
    scope: Scope = Scope.PICTURE
    file_kind: str = ""  # which list of the models folder a file is looked up in, or which a folder adds to
    repeats: bool = False  # Its flag may be given several times, and the values add up.
    # These two keep the stored form of what earlier releases could say, since journal keys depend on it.
    bare_if_single: bool = False  # A single value is stored without a list.
    sparse: bool = False  # This column of the ControlNets is stored only if one of them sets it.
    aliases: tuple[str, ...] = ()  # other names, both for its flag and for its column in a job file

    group: str  # its heading in --help
    # Further flags and the value's name, as in "-W N". A switch has no value, and None means no flag.
    usage: str | None
    hidden: bool = False  # --help leaves it out.
    off_help: str = ""  # for --no-NAME, where --help shows both forms of a switch
    upscale_help: str = ""  # for `sdnet upscale`, where `help` does not fit there

    needs: str = ""  # It has no effect unless this other option is set.
    goes_with: str = ""  # A grid that varies this option to "none" leaves that one out too.
    fixed: bool = False  # A grid cannot vary it, although its scope is the picture.
    in_upscale: bool = False  # `--mode upscale` uses it.
    of_model: bool = False  # It names the diffusion model or one of that model's own parts.
    of_preset: bool = False  # A preset replaces it.
    of_machine: bool = False  # It suits a device, so its saved default also holds beside --from.
    incidental: bool = False  # A farm does not draw a row again when it changes. Journal keys depend on this.
    per_request: bool = False  # `sdnet serve` cannot take it as a default for every request.
    server_only: bool = False  # Only whoever starts the server may set it, and no request may.

    @property
    def flag(self) -> str:
        return flag_of(self.name)

    @property
    def is_control_column(self) -> bool:
        """Whether each `Control` holds a value of it, in place of `Options`."""
        return self.group == CONTROLNETS.title and self.name != "controls"

    @property
    def can_vary(self) -> bool:
        return self.scope is Scope.PICTURE and not self.fixed


@dataclass(frozen=True)
class HelpGroup:
    """A heading in --help. Each row of the table is made by the group that it is listed under."""

    title: str

    def option(self, default: Any, read: Reader, usage: str | None, label: str, help: str, **columns: Any) -> Any:
        """One row, as a dataclass field. `columns` are the other attributes of `Field`."""
        row: dict[str, Any] = {"read": read, "usage": usage, "label": label, "help": help, "group": self.title}
        if columns.get("scope") is Scope.SERVER:
            row |= {"of_machine": True, "server_only": True}
        return dataclasses.field(default=default, metadata=row | columns)


HELP_GROUPS = (
    PROMPTING := HelpGroup("prompt"),
    MODEL := HelpGroup("model"),
    SAMPLING := HelpGroup("sampling"),
    FROM_PICTURE := HelpGroup("starting from a picture"),
    IP_ADAPTER := HelpGroup("IP-Adapters (repeat the group for each)"),
    CONTROLNETS := HelpGroup("ControlNets (repeat the group for each)"),
    HIRES := HelpGroup("hires fix (any of these switches it on)"),
    TILES := HelpGroup("redrawing in tiles"),
    REPAIR := HelpGroup("face repair (ADetailer)"),
    DETECTORS := HelpGroup("detectors in ONNX (default: what `sdnet pull` fetched)"),
    UPSCALING := HelpGroup("upscaling"),
    PLACEMENT := HelpGroup("placement and kernels"),
    SAVING := HelpGroup("saving"),
)


def fields_of(table: type) -> tuple[Field, ...]:
    """The rows of a dataclass whose attributes were made by `HelpGroup.option`."""
    rows = []
    for spec in dataclasses.fields(table):
        columns: dict[str, Any] = {"name": spec.name, **spec.metadata}
        default = None if spec.default is REQUIRED else spec.default
        annotation = str(spec.type).removesuffix(" | None")
        if columns.get("bare_if_single"):
            annotation = annotation.removeprefix("tuple[").removesuffix(", ...]")
        rows.append(Field(attribute=spec.name, annotation=annotation, default=default, **columns))
    return tuple(rows)


def read_value(name: str, read: Reader, value: Any, part: str = "") -> Any:
    """A refusal names the option, and the `part` of it that is meant, such as a LoRA's weight."""
    try:
        return read(value)
    except ValueError as problem:
        raise OptionError(Flag(name), f" {part} {problem}" if part else f" {problem}") from None


def read_fields(instance: Any, fields: Iterable[Field]) -> None:
    """Check each attribute of a frozen dataclass, and replace it with its usual form."""
    for field in fields:
        value = getattr(instance, field.attribute)
        if value is not field.default:
            name = "control_net" if field.name == "controls" else field.name  # `controls` has no flag of its own.
            object.__setattr__(instance, field.attribute, read_value(name, field.read, value))
