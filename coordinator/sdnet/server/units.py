"""The ControlNet extension's units, which may be ControlNets or IP-Adapters."""

from __future__ import annotations

from functools import partial
from typing import Any

from sdnet import pictures
from sdnet.foreign.fields import described, unless, warn_unfollowed
from sdnet.options import MAX_CONTROLS, Control
from sdnet.pictures.regions import Size
from sdnet.pipeline.models_folder import ModelsFolder, is_adapter
from sdnet.server import inputs
from sdnet.server.inputs import Start
from sdnet.server.schemas import ControlUnit, Drawing, Txt2Img
from sdnet.values import shown
from sdnet_proto.errors import SdnetError

# The extension's names and Forge's. Which encoder suits an adapter is found from their weights.
ADAPTER_MODULES = ("ip-adapter-auto", "ip-adapter_clip_sd15", "ip-adapter_clip_sdxl", "ip-adapter_clip_sdxl_plus_vith")
_ADAPTER_ALIASES = ("ip-adapter_clip_h", "ip-adapter_clip_g", "clip-vit-h (ipadapter)", "clip-vit-bigg (ipadapter)")
_FITS = {"0": "stretch", "just resize": "stretch", "1": "crop", "2": "fill", "resize and fill": "fill"}
_FITS["envelope (outer fit)"] = "fill"  # its name in older versions


def script_arguments(name: str, script: Any) -> list[Any]:
    arguments = (script.get("args") or []) if isinstance(script, dict) else None
    if not isinstance(arguments, list):
        raise SdnetError(f'alwayson_scripts[{shown(name)}] must look like {{"args": [...]}}')
    return arguments


def units_of(request: Drawing) -> tuple[list[ControlUnit], list[ControlUnit]]:
    """The ControlNets that are switched on, and the IP-Adapters."""
    scripts = [(name, script) for name, script in request.alwayson_scripts.items() if name.lower() == "controlnet"]
    given = [unit for script in scripts for unit in script_arguments(*script) if unit]
    if len(given) > 4 * MAX_CONTROLS:
        raise SdnetError(f"a request may have {MAX_CONTROLS} ControlNet units")
    units = [unit for unit in map(ControlUnit.model_validate, given) if unit.enabled]
    for unit in units:
        if not _has_adapter_module(unit):
            inputs.preprocessor(unit.module)  # some, such as reference_only, are switched on with no model
    units = [unit for unit in units if unit.model.lower() not in ("", "none") or _has_adapter_module(unit)]
    if len(units) > MAX_CONTROLS:
        raise SdnetError(f"a request may have {MAX_CONTROLS} ControlNet units")
    for unit in units:
        if str(unit.control_mode).lower() not in ("0", "balanced"):
            raise SdnetError("sdnet has only the control_mode 'Balanced'; change the unit's weight instead")
        if isinstance(request, Txt2Img) and request.enable_hr and str(unit.hr_option).lower() not in ("0", "both"):
            raise SdnetError("a ControlNet acts on both passes of hires fix; set its hr_option to 'Both'")
        if unit.mask and inputs.read_picture(unit.mask, "ControlNet mask", control=True).getbbox():
            raise SdnetError("sdnet does not support a mask on a ControlNet unit; leave it out")
    adapters = [unit for unit in units if _has_adapter_module(unit) or is_adapter(unit.model)]
    return [unit for unit in units if unit not in adapters], adapters


def _has_adapter_module(unit: ControlUnit) -> bool:
    return unit.module.strip().lower() in (*ADAPTER_MODULES, *_ADAPTER_ALIASES)


def _pictures_of(unit: ControlUnit) -> list[str]:
    """It has one, a list of objects that hold one each, or the pair of one and its mask."""
    given = unit.image if isinstance(unit.image, list) else [unit.image]
    given = given if given and isinstance(given[0], dict) else given[:1]
    return [str(found) for each in given if (found := each.get("image") if isinstance(each, dict) else each)]


def control(unit: ControlUnit, size: Size | None, start: Start | None, tiled: bool, library: ModelsFolder) -> Control:
    """With no `size` the pipeline cuts the map itself, to a region or into tiles."""
    model, module = library.find("ControlNet", unit.model), inputs.preprocessor(unit.module)
    if len(encoded := _pictures_of(unit)) > 1:
        raise SdnetError(f"the ControlNet unit {shown(unit.model)} may have one image, not {len(encoded)}")
    thresholds = unit.threshold_a, unit.threshold_b
    # Where it can, the pipeline finds the edges, which it does afresh for each pass, region or tile.
    canny: bool | str = False
    if module == "canny" and (levels := inputs.canny_levels(*thresholds)) == inputs.CANNY_LEVELS:
        canny = True
    elif module == "canny" and not size:
        canny = f"{levels[0]:g}:{levels[1]:g}"
    if (
        module == "canny"
        and size
        and not unit.pixel_perfect
        and not unless(-1, 0, min(size)).covers(unit.processor_res)
    ):
        warn_unfollowed([described("processor_res", unit.processor_res)])
    with_map = partial(
        Control, model, strength=unit.weight, start=unit.guidance_start, end=unit.guidance_end, canny=canny
    )
    if tiled and not encoded and (canny or inputs.changes_nothing(module, unit.threshold_a)):
        return with_map(None)  # each tile then sees its own part of the enlarged picture
    if encoded:
        picture = inputs.read_picture(encoded[0], "control image", control=module == "none")
    elif start:
        picture = pictures.flattened(start.picture)
    else:
        raise SdnetError(f"the ControlNet unit {shown(unit.model)} has no image")
    if size:
        picture = pictures.resize_picture(picture, size, _FITS.get(str(unit.resize_mode).lower(), "crop"))
    return with_map(picture if canny else inputs.preprocess(picture, module, *thresholds))


def adapter_fields(units: list[ControlUnit], request: Drawing, init_image: str | None) -> dict[str, Any]:
    """The units as the request's own fields. Several pool their pictures."""
    if not units:
        return {}
    if request.ip_adapter_images or len({(unit.model, unit.weight) for unit in units}) > 1:
        raise SdnetError("a request may use one IP-Adapter at one weight; give all its pictures to one unit")
    if any((unit.guidance_start, unit.guidance_end) != (0, 1) for unit in units):
        raise SdnetError("an IP-Adapter acts on every step; set its guidance_start to 0 and its guidance_end to 1")
    encoded = [each for unit in units for each in _pictures_of(unit) or [init_image or ""] if each]
    if not encoded:
        raise SdnetError(f"the IP-Adapter unit {shown(units[0].model)} has no image")
    name = "" if units[0].model.lower() == "none" else units[0].model
    return {"ip_adapter": name, "ip_adapter_images": encoded, "ip_adapter_strength": units[0].weight}
