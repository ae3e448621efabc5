"""Translates the arguments of A1111's ADetailer extension into the options of a face repair."""

from __future__ import annotations

from typing import Any

from sdnet.foreign.adetailer import from_a1111
from sdnet.lookup.models_folder import ModelsFolder
from sdnet.options import ADETAILER
from sdnet.options.adetailer import AD_OPTIONS, AD_SUFFIXES
from sdnet.server.inputs import arguments_for
from sdnet.server.schemas import DrawingRequest, Img2Img
from sdnet_proto.errors import SdnetError

SCRIPT = "adetailer"
VERSION = "25.3.0"  # of the extension whose fields are read
_MOST_UNITS = 32  # counting those that are switched off


def repair_options(request: DrawingRequest, library: ModelsFolder) -> dict[str, Any]:
    """The arguments are two optional switches, `enable` and `skip_img2img`, and then an object for each detector."""
    arguments = arguments_for(request, SCRIPT)
    if not arguments or arguments[0] is False:
        return {}
    given = [each for each in arguments if isinstance(each, dict)]
    if len(given) > _MOST_UNITS or len(units := list(filter(None, map(from_a1111, given)))) > len(AD_SUFFIXES):
        raise SdnetError(f"a request may have {len(AD_SUFFIXES)} ADetailer units that are switched on")
    if not units:
        return {}
    options: dict[str, Any] = {name + suffix: None for name in AD_OPTIONS for suffix in AD_SUFFIXES}
    for suffix, unit in zip(AD_SUFFIXES, units, strict=False):
        unit["ad_model"] = library.find("detector", str(unit["ad_model"]))
        options |= {name + suffix: value for name, value in unit.items()}
    # Clients send this switch to txt2img too, where it means nothing.
    if isinstance(request, Img2Img) and len(arguments) > 1 and arguments[1] is True:
        if request.mask:
            raise SdnetError("ADetailer's skip_img2img would skip the inpainting; switch it off, or send no mask")
        options["mode"] = ADETAILER
    return options
