"""Prepares a photo that is only repaired (`-M adetailer`).

It is read as if all of it were to be inpainted, so it keeps its size, depth and profile as an inpainted one does.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from sdnet.context import warn
from sdnet.options import OptionError, Options
from sdnet.pipeline.model_cache import ModelCache
from sdnet.pipeline.prepare import DiffusionSetup, prepare_diffusion
from sdnet.pipeline.repairs import WITHOUT_LAYOUT
from sdnet.planning import Place
from sdnet.planning.splits import PATCHES
from sdnet_proto.errors import Flag

_KEPT = ("init_img", "mask", "mask_blur", "mask_invert", "remove_background")
_OF_THE_REGIONS = ("width", "height", "strength")
_WITHOUT_EFFECT = ("controls", "ref_image", "hires", "tiled", "outpaint", "patches")


def prepare_photo(asked: Options, place: Place, models: ModelCache, like: DiffusionSetup | None) -> DiffusionSetup:
    """The photo is in the result's `inputs.region`. Its passes are never drawn."""
    if asked.init_img is None:
        raise OptionError(Flag("mode"), " adetailer needs the picture to repair", usage="give it as --init-img FILE")
    if place.split == PATCHES:
        raise OptionError(Flag("split"), " patches cannot be used for a repair alone", remedy="split it by layers")
    for name in _WITHOUT_EFFECT:
        if getattr(asked, name):
            warn(Flag("control_net" if name == "controls" else name), " has no effect on a photo that is only repaired")

    changes = {name: value for name, value in WITHOUT_LAYOUT.items() if name not in _KEPT}
    changes["only_masked"] = True
    return prepare_diffusion(replace(asked, **changes), Place(), models, like)


def photo_options(setup: DiffusionSetup, asked: Options) -> Options:
    """The settled options of the repair, without what only served to read the photo."""
    own: dict[str, Any] = {name: getattr(asked, name) for name in _OF_THE_REGIONS}
    return replace(setup.options, **own, only_masked=None)
