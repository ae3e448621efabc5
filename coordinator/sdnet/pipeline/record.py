"""What a saved picture records of how it was drawn, and the options that draw it again."""

from __future__ import annotations

import base64
import logging
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Any

from PIL.Image import Image

from sdnet import pictures
from sdnet.files.containers import SUFFIXES
from sdnet.files.sources import DEMO
from sdnet.options import DEFAULT_MODEL, MODEL_FILES, UPSCALERS, OptionError, Options, PictureSource, option_name
from sdnet.pictures import Parameters, PictureError
from sdnet.pictures.regions import Region
from sdnet.pipeline import a1111
from sdnet.pipeline.library import is_local
from sdnet.text import wildcards

log = logging.getLogger(__name__)

# Pillow refuses to open a PNG with more than 64 MiB of text.
MAX_EMBEDDED_BYTES = 60 << 20
_NETWORKS = (*MODEL_FILES, "ip_adapter", "clip_vision", "upscale_model", "hires_upscaler")
_FILES = (*(name.replace("_", "-") for name in _NETWORKS), "control-net", "lora-model-dir", "embd-dir")
_PICTURES = ("init-img", "mask", "control-image", "ref-image", "ip-adapter-image")
_PROMPTS = ("prompt", "negative-prompt")  # recorded as they were drawn, so nothing in them is a wildcard
# These belong to one run. They are not written, and a picture from elsewhere may not set them.
_UNRECORDED = (
    *("output", "place", "split", "failover", "no_failover", "batch_count", "disable_image_metadata"),
    *("vary", "wildcards_dir", "upscalers_dir"),
)
_HUB_ID = re.compile(r"[\w.-]+/.+")  # a recorded path is absolute, and A1111 gives a bare name
_OF_THE_INIT_IMAGE = ("width", "height", "only-masked", "only-masked-padding")
_SET_BY_PRESET = ("sampling-method", "scheduler", "steps", "cfg-scale", "eta")


def _each(change: Any, value: Any) -> Any:
    """The control flags hold a list, with an entry for each ControlNet. So do references."""
    return [each and change(each) for each in value] if isinstance(value, list) else change(value)


def _absolute(name: Any) -> str:
    return os.path.abspath(name) if is_local(name) and name not in UPSCALERS else str(name)


class Record:
    """For `Prepared.options`. The input pictures are encoded when first needed, and once for the batch.

    Outside a `region`, the picture itself is the init image, so only what lay within is kept.
    """

    def __init__(self, options: Options, region: Region | None = None) -> None:
        self._region = region
        loras = tuple(replace(lora, path=_absolute(lora.path)) for lora in options.lora)
        given = replace(options, lora=loras, seed=0).to_dict() | {"model": options.model}
        self._given = {
            flag: _each(_absolute, value) if flag in _FILES else value
            for flag, value in given.items()
            if option_name(flag) not in _UNRECORDED
        }
        self._given |= {flag: wildcards.literal(str(given[flag])) for flag in _PROMPTS if flag in given}

    @cached_property
    def _pictures(self) -> dict[str, Any]:
        sizes = []

        def embedded(picture: Any) -> str:
            text = base64.b64encode(pictures.encode_picture(picture)).decode()
            sizes.append(len(text))
            return text

        given = self._given | ({"init-img": self._region.whole.crop(self._region.box)} if self._region else {})
        found = {flag: _each(embedded, given[flag]) for flag in _PICTURES if flag in given}
        if sum(sizes) > MAX_EMBEDDED_BYTES:
            log.warning("the input pictures are too large to keep in the PNG, so --from will need them given again")
            return dict.fromkeys(found)
        return found

    def of(self, seed: int, subseed: int = 0) -> dict[str, Any]:
        settings = {flag: value for flag, value in self._given.items() if flag not in _PICTURES} | {"seed": seed}
        settings |= {"subseed": subseed} if "subseed-strength" in settings else {}
        region = {"region": {"corner": self._region.box[:2], "of": self._region.whole.size}} if self._region else {}
        return {"options": dict(sorted(settings.items())), "pictures": self._pictures, **region}


def options_from_picture(source: PictureSource, changes: Mapping[str, Any] | None = None) -> Options:
    """The options that draw a picture of sdnet's or A1111's again, with `changes` as `Options.updated` takes them."""
    changes = {option_name(key).replace("_", "-"): value for key, value in (changes or {}).items()}
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the picture"
    text, record = pictures.read_metadata(source)
    if record is not None:
        given = _recorded(source, record, name, changes)
    elif text and (parameters := Parameters.parse(text)).settings:
        given = a1111.given_by(parameters, changes)
    else:
        raise PictureError(
            f"{name} does not say how it was drawn; editors and chat programs strip that. "
            "To start from its pixels, use --init-img"
        )

    given |= {flag: wildcards.escaped(given[flag]) for flag in _PROMPTS if isinstance(given.get(flag), str)}
    if "preset" in changes:
        given = {flag: value for flag, value in given.items() if flag not in _SET_BY_PRESET}
    folders = [Path(), Path(name).parent, Path(changes.get("model") or changes.get("diffusion-model") or ".").parent]
    folders += [Path(changes[flag]) for flag in ("lora-model-dir", "upscalers-dir") if changes.get(flag)]
    try:
        options = _found_here(Options.from_dict(given | _pictures_in(changes, given)), folders)
    except OptionError as problem:
        raise PictureError(f"the settings in {name} cannot be used: {problem}") from None
    if record is None:
        options = _with_named_files(options, given, changes, name)
    return options.updated(changes)


def _pictures_in(changes: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Those that stand in for pictures which were too large to record."""
    return {flag: changes[flag] for flag in _PICTURES if flag in given and given[flag] is None}


def _recorded(
    source: PictureSource, record: Mapping[str, Any], name: str, changes: Mapping[str, Any]
) -> dict[str, Any]:
    try:
        # Input pictures come only from within the file, so that it cannot point at others on this machine.
        barred = (*_UNRECORDED, *map(option_name, _PICTURES))
        given = {flag: value for flag, value in record["options"].items() if option_name(flag) not in barred}
        for flag in set(_PICTURES).intersection(record["pictures"]):
            if (stored := record["pictures"][flag]) is None and flag not in changes:
                raise PictureError(f"{name} was too large to hold its --{flag}; give it again")
            given[flag] = stored and _each(base64.b64decode, stored)
        if "region" in record and given["init-img"] and "init-img" not in changes:
            given["init-img"] = _restored(source, name, given["init-img"], record["region"])
        another = changes.get("init-img") and changes.get("mask") and given.get("init-img", True)
        if another or (given.get("only-masked") and changes.get("only-masked") is False):
            given = {flag: value for flag, value in given.items() if flag not in _OF_THE_INIT_IMAGE}
    except OptionError as problem:
        raise PictureError(f"{name} is from a newer sdnet: {problem}") from None
    except (KeyError, TypeError, AttributeError, ValueError):
        raise PictureError(f"the record of how {name} was drawn is damaged") from None
    return given


def _restored(source: PictureSource, name: str, part: bytes, region: Mapping[str, Any]) -> Image:
    whole, (left, top) = pictures.read_picture(source, alpha=True), region["corner"]
    if list(whole.size) != region["of"]:
        raise PictureError(
            f"{name} was resized after it was drawn; give the picture that it started from as --init-img"
        )
    whole.paste(pictures.read_picture(part, alpha=True), (left, top))
    return whole


def _found_here(options: Options, folders: list[Path]) -> Options:
    """A file that has moved, or is on another machine, is looked for by its name in `folders`."""

    def found(name: Any) -> Any:
        if name in (None, DEMO, *UPSCALERS) or os.path.exists(name) or _HUB_ID.fullmatch(name):
            return name
        candidates = (folder / (PureWindowsPath(name).name + end) for folder in folders for end in ("", *SUFFIXES))
        match = next(filter(os.path.isfile, candidates), None)
        if match:
            log.info("using %s for %s", match, name)
            return match
        return name

    return replace(
        options,
        **{name: found(getattr(options, name)) for name in _NETWORKS},
        lora=tuple(replace(lora, path=found(lora.path)) for lora in options.lora),
        controls=tuple(replace(unit, model=found(unit.model)) for unit in options.controls),
    )


def _with_named_files(options: Options, given: Mapping[str, Any], changes: Mapping[str, Any], name: str) -> Options:
    """A1111 records only what a model is called, which must not be taken for a hub id."""
    model = given.get("model")
    if "diffusion-model" in changes:
        return replace(options, model=DEFAULT_MODEL, vae=None)
    if model and model != DEMO and "model" not in changes and not os.path.exists(options.model):
        raise PictureError(f"{name} was drawn with the model {model[:100]}; say where it is, with -m FILE")
    if options.vae and "vae" not in changes and not os.path.exists(options.vae):
        log.warning("%s was drawn with the VAE %s, which is not here; the model's own is used", name, options.vae)
        return replace(options, vae=None)
    return options
