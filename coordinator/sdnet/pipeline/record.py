"""What a saved picture records of how it was drawn."""

from __future__ import annotations

import base64
import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from PIL.Image import Image

from sdnet import pictures
from sdnet.option_parts import flag_of
from sdnet.options import MODEL_FILES, PROMPT_OPTIONS, UPSCALERS, OptionError, Options, PictureSource, option_name
from sdnet.pictures import PictureError
from sdnet.pictures.regions import Region
from sdnet.pipeline.library import is_local
from sdnet.text import dialects, wildcards

log = logging.getLogger(__name__)

# Pillow refuses to open a PNG with more than 64 MiB of text.
MAX_EMBEDDED_BYTES = 60 << 20
_NETWORKS = (*MODEL_FILES, "ip_adapter", "clip_vision", "upscale_model", "hires_upscaler")
_FILES = (*map(flag_of, _NETWORKS), "control-net", "models-dir", "lora-model-dir", "embd-dir")
PICTURES = ("init-img", "mask", "control-image", "ref-image", "ip-adapter-image")
PROMPTS = tuple(map(flag_of, PROMPT_OPTIONS))  # recorded as they were drawn, so nothing in them is a wildcard
# These belong to one run. They are not written, and a picture from elsewhere may not set them.
_UNRECORDED = (
    *("output", "place", "split", "failover", "no_failover", "batch_count", "disable_image_metadata"),
    *("vary", "wildcards_dir", "upscalers_dir"),
)
_OF_THE_INIT_IMAGE = ("width", "height", "only-masked", "only-masked-padding")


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
        self._given |= {flag: wildcards.literal(str(given[flag])) for flag in PROMPTS if flag in given}

    @cached_property
    def _pictures(self) -> dict[str, Any]:
        sizes = []

        def embedded(picture: Any) -> str:
            text = base64.b64encode(pictures.encode_picture(picture)).decode()
            sizes.append(len(text))
            return text

        given = self._given | ({"init-img": self._region.whole.crop(self._region.box)} if self._region else {})
        found = {flag: _each(embedded, given[flag]) for flag in PICTURES if flag in given}
        if sum(sizes) > MAX_EMBEDDED_BYTES:
            log.warning("the input pictures are too large to keep in the PNG, so --from will need them given again")
            return dict.fromkeys(found)
        return found

    def of(self, seed: int, subseed: int = 0) -> dict[str, Any]:
        settings = {flag: value for flag, value in self._given.items() if flag not in PICTURES} | {"seed": seed}
        settings |= {"subseed": subseed} if "subseed-strength" in settings else {}
        region = {"region": {"corner": self._region.box[:2], "of": self._region.whole.size}} if self._region else {}
        return {"options": dict(sorted(settings.items())), "pictures": self._pictures, **region}


def recorded(source: PictureSource, record: Mapping[str, Any], name: str, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Options by flag. A picture that was too large to keep is None, and `changes` must give it."""
    try:
        # Input pictures come only from within the file, so that it cannot point at others on this machine.
        barred = (*_UNRECORDED, *map(option_name, PICTURES))
        given = {flag: value for flag, value in record["options"].items() if option_name(flag) not in barred}
        for flag in set(PICTURES).intersection(record["pictures"]):
            if (stored := record["pictures"][flag]) is None and flag not in changes:
                raise PictureError(f"{name} was too large to hold its --{flag}; give it again")
            given[flag] = stored and _each(base64.b64decode, stored)
        if "region" in record and given["init-img"] and "init-img" not in changes:
            given["init-img"] = _restored(source, name, given["init-img"], record["region"])
        # Later releases state the syntax wherever it matters.
        if given.get("lora") or dialects.meant_otherwise_at_first(*(str(given.get(flag, "")) for flag in PROMPTS)):
            given.setdefault("prompt-syntax", dialects.FIRST_RELEASE)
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
