"""`Options`: the values of the field table, checked as soon as they are stated, and read and written by flag."""

from __future__ import annotations

import dataclasses
import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from sdnet.options.controls import CONTROL_FIELDS, merge_controls
from sdnet.options.fields import (
    Field,
    FieldKind,
    OptionError,
    Scope,
    fields_of,
    flag_of,
    read_fields,
)
from sdnet.options.ip_adapters import IpAdapterUse, ip_adapter_uses
from sdnet.options.parts import (
    MAX_SEED,
    MIN_SIDE,
    FileName,
    check_size,
)
from sdnet.options.table import ADETAILER, QUANTISED_TYPES, UPSCALE, OptionTable
from sdnet.options.values import (
    listed,
    shown,
)
from sdnet_proto.errors import Flag

SIDES = ("width", "height", "hires_width", "hires_height")
# What the width and the height mean for a picture that is not drawn.
UPSCALE_SIDES = {"width": "upscale_width", "height": "upscale_height"}


@dataclass(frozen=True, kw_only=True)
class Options(OptionTable):
    """Each field is the `generate` flag of the same name. None leaves the choice to the model or the preset."""

    def __post_init__(self) -> None:
        read_fields(self, _OWN_FIELDS)
        may_be_tiled = self.init_img is not None if self.tiled is None else self.tiled
        check_size(self.width or MIN_SIDE, self.height or MIN_SIDE, tiled=may_be_tiled)
        if self.upscale_scale and self.has_upscale_size:
            raise OptionError(
                Flag("upscale_scale"),
                " and ",
                Flag("upscale_width" if self.upscale_width else "upscale_height"),
                " both say how large the result is",
                remedy="leave one of them out",
            )
        may_redraw = self.init_img is not None or self.tiled or self.vary
        if not may_redraw and any(unit.image is None for unit in self.controls):
            raise OptionError("each ", Flag("control_net"), " needs a ", Flag("control_image"), field="control_image")
        if self.seed + self.batch_count - 1 > MAX_SEED:
            raise OptionError(
                f"the batch's last seed would be above {MAX_SEED}",
                field="seed",
                remedy="use a smaller seed",
                usage="use a smaller --seed",
            )

    @property
    def model_files(self) -> tuple[FileName | None, ...]:
        return tuple(getattr(self, name) for name in MODEL_FILES)

    @property
    def main_file(self) -> str:
        """The file that the model is known by."""
        return os.fspath(self.diffusion_model or self.model)

    @property
    def quantise(self) -> str:
        """The type that plain weights are stored in, if `type` is a quantised one."""
        return self.type if self.type in QUANTISED_TYPES else ""

    @property
    def compute_type(self) -> str:
        return "auto" if self.quantise else self.type

    @property
    def has_mask(self) -> bool:
        """Whether only a part of the picture is drawn, by a mask that is given or that sdnet makes."""
        return self.mask is not None or self.outpaint or self.remove_background == "mask" or self.mode == ADETAILER

    @property
    def only_cuts_out(self) -> bool:
        """Whether the start picture only loses its background, since nothing says what to draw from it."""
        guides = self.prompt or self.strength or self.controls or self.ref_image or self.ip_adapter_image
        repairs = self.ad_model or self.ad_model_2
        redraws = guides or repairs or self.has_mask or self.hires or self.tiled or self.vary
        return self.remove_background is True and self.init_img is not None and not redraws

    @property
    def only_upscales(self) -> bool:
        """Whether no diffusion model is used."""
        return self.mode == UPSCALE or self.only_cuts_out

    @property
    def has_upscale_size(self) -> bool:
        return bool(self.upscale_width or self.upscale_height)

    @property
    def ip_adapters(self) -> tuple[IpAdapterUse, ...]:
        """It raises if the adapters and their pictures do not go together."""
        return ip_adapter_uses(self.ip_adapter, self.ip_adapter_image, self.ip_adapter_counts, self.ip_adapter_strength)

    def seeds(self, index: int) -> tuple[int, int]:
        """The seed and the subseed of a picture in the batch. As in A1111, variations all keep the seed."""
        return (self.seed, self.subseed + index) if self.subseed_strength else (self.seed + index, self.subseed)

    @classmethod
    def from_dict(cls, given: Mapping[str, Any]) -> Options:
        return cls().updated(given)

    def updated(self, given: Mapping[str, Any]) -> Options:
        """A copy with some options changed. Keys are flags, values may be text, and None restores a default."""
        changes = {option_name(key): value for key, value in given.items()}
        if (forbidden := changes.pop("no_failover", None)) is not None:
            changes["failover"] = not Options(failover=forbidden).failover
        hires = {name for name, value in changes.items() if name.startswith("hires_") and value is not None}
        if changes.get("tiled", self.tiled) and changes.get("init_img", self.init_img) is not None:
            hires.discard("hires_upscaler")  # Here it enlarges the init image for the tiles.
        if hires:
            changes.setdefault("hires", True)
        if self.diffusion_model and changes.get("model") and "diffusion_model" not in changes:
            changes = dict.fromkeys((*SEPARATE_FILES, "vae")) | changes  # These files were the earlier model's.
        changes = dict.fromkeys(replaced_upscale_options(changes)) | self._with_preprocess_placed(changes)
        columns = {field.attribute: changes.pop(field.name) for field in CONTROL_FIELDS if field.name in changes}
        if columns:
            changes["controls"] = merge_controls(self.controls, columns)
        changes = {name: FIELDS[name].default if value is None else value for name, value in changes.items()}
        return dataclasses.replace(self, **changes)

    def sized_by(self, given: Mapping[str, Any]) -> Options:
        """If nothing is drawn, a width or a height that was `given` for this very picture is the result's.

        One that comes from defaults is meant for pictures that are drawn, and so is one that stands beside a scale.
        """
        own = {name for key, value in given.items() if (name := known_option(key)) and value is not None}
        if not self.only_upscales or "upscale_scale" in own:
            return self
        sides = {name: getattr(self, side) for side, name in UPSCALE_SIDES.items() if side in own and name not in own}
        return self.updated(sides)

    def _with_preprocess_placed(self, changes: dict[str, Any]) -> dict[str, Any]:
        """`preprocess` belongs to the ControlNets, or else to the references. With neither, it waits for the first."""
        changes = dict(changes)
        has_nets = listed(changes["control_net"] or ()) if "control_net" in changes else self.controls
        was_waiting = self.ref_preprocess and not changes.get("ref_image", self.ref_image)
        if not has_nets and "preprocess" in changes:
            changes.setdefault("ref_preprocess", changes.pop("preprocess"))
        elif has_nets and not self.controls and was_waiting:
            changes = {"preprocess": self.ref_preprocess, "ref_preprocess": None} | changes
        return changes

    def to_dict(self) -> dict[str, Any]:
        """What differs from the defaults, by flag. It is JSON unless a picture was given as bytes or an image."""
        given = {}
        for field in _OWN_FIELDS:
            if (value := getattr(self, field.name)) != field.default:
                given[field.name] = _plain(field, value)
        if any(name.startswith("hires_") for name in given):
            given["hires"] = self.hires  # Reading those options would otherwise switch it on.
        if self.lora:
            given["lora"] = [str(lora) for lora in self.lora]
        if given.pop("controls", None):
            for field in CONTROL_FIELDS:
                column = [getattr(unit, field.attribute) for unit in self.controls]
                if not field.sparse or any(value != field.default for value in column):
                    given[field.name] = column
        return {flag_of(name): value for name, value in given.items()}


def replaced_upscale_options(changes: Mapping[str, Any]) -> tuple[str, ...]:
    """A new scale takes the place of an earlier size, and a new size that of an earlier scale."""
    stated = {known_option(key) for key, value in changes.items() if value}
    if "upscale_scale" in stated:
        return tuple(UPSCALE_SIDES.values())
    return () if stated.isdisjoint(UPSCALE_SIDES.values()) else ("upscale_scale",)


def _plain(field: Field, value: Any) -> Any:
    if not isinstance(value, tuple):
        return value
    can_be_bare = field.bare_if_single and len(value) == 1 and listed(value[0]) == [value[0]]
    return value[0] if can_be_bare else list(value)


_OWN_FIELDS = fields_of(Options)
FIELDS: Mapping[str, Field] = MappingProxyType({field.name: field for field in (*_OWN_FIELDS, *CONTROL_FIELDS)})


def field_names(kind: FieldKind | None = None, scope: Scope | None = None) -> tuple[str, ...]:
    return tuple(name for name, field in FIELDS.items() if kind in (None, field.kind) and scope in (None, field.scope))


PROMPT_OPTIONS = field_names(FieldKind.PROMPT)
PRESET_OPTIONS = tuple(name for name, field in FIELDS.items() if field.of_preset)
MODEL_FILES = tuple(name for name, field in FIELDS.items() if field.of_model)
# The parts of a model that comes as a lone denoiser. A whole model can also take a VAE or a tiny autoencoder.
SEPARATE_FILES = tuple(name for name in MODEL_FILES if name not in ("model", "vae", "taesd"))

# The option that each spelling means. `updated` turns no_failover into failover.
OPTION_NAMES = {spelling: name for name, field in FIELDS.items() for spelling in (name, *field.aliases)}
OPTION_NAMES["no_failover"] = "no_failover"


def _spelt(key: object) -> str:
    return "_".join(str(key)[:100].lower().replace("-", " ").replace("_", " ").split())


def known_option(key: object) -> str | None:
    """The field for a flag or a column's heading, however it is cased and spaced: 'CFG Scale' is cfg_scale."""
    return OPTION_NAMES.get(_spelt(key))


def option_name(key: object) -> str:
    """As `known_option`, but it raises with a suggestion, which is slow to find."""
    if name := known_option(key):
        return name
    cause = f"{shown(key)} is not an option"
    if close := difflib.get_close_matches(_spelt(key), OPTION_NAMES, n=1):
        raise OptionError(cause, remedy=f"did you mean {flag_of(close[0])!r}?")
    raise OptionError(cause, usage="'sdnet generate --help' lists them")
