"""Translates the units of A1111's ControlNet extension, which may be ControlNets or IP-Adapters."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

from PIL import Image, ImageOps

from sdnet import pictures
from sdnet.foreign.fields import described, unless, warn_unfollowed
from sdnet.foreign.modules import MODULES, preprocess_of_module
from sdnet.lookup.models_folder import ModelsFolder, is_adapter
from sdnet.options import CONTROL_TYPES, MAX_CONTROLS, MAX_IP_ADAPTERS, MAX_REFERENCES, Control, Options
from sdnet.options.values import shown
from sdnet.pictures.regions import Size
from sdnet.server.inputs import StartPicture, arguments_for, read_picture
from sdnet.server.schemas import ControlUnit, DrawingRequest, Img2Img, Txt2Img
from sdnet.server.settings import image_encoders_for
from sdnet_proto.errors import SdnetError

SCRIPT = "controlnet"
_OWN_MODULES = ("invert", "tile_resample")  # the pipeline has no such preprocessor, so they are run here
PREPROCESSORS = tuple(dict.fromkeys(("none", "canny", *_OWN_MODULES, *MODULES)))
DETECTED = ("pose", "depth", "lineart")
CANNY_LEVELS = (100, 200)
_RATES = (1.1, 8)  # at which tile_resample shrinks a picture; the extension takes any other for 1
# The extension's names and Forge's. Which encoder suits an adapter is found from their weights.
ADAPTER_MODULES = (
    "ip-adapter-auto",
    "ip-adapter_clip_sd15",
    "ip-adapter_clip_sdxl",
    "ip-adapter_clip_sdxl_plus_vith",
    "ip-adapter_face_id",
    "ip-adapter_face_id_plus",
)
_ADAPTER_ALIASES = (
    "ip-adapter_clip_h",
    "ip-adapter_clip_g",
    "clip-vit-h (ipadapter)",
    "clip-vit-bigg (ipadapter)",
    "insightface+clip-h (ipadapter)",
)
# By the extension's names for them. It gives edges and line art one type, as the network does.
_UNION_TYPES = {
    "unknown": "auto",
    "openpose": "pose",
    "depth": "depth",
    "soft edge": "softedge",
    "hard edge": "canny",
    "normal map": "normal",
    "segmentation": "segment",
    "tile": "tile",
    "inpaint": "repaint",
}
_UNIT_FITS = {"0": "stretch", "just resize": "stretch", "1": "crop", "2": "fill", "resize and fill": "fill"}
_UNIT_FITS["envelope (outer fit)"] = "fill"  # its name in older versions


def preprocessor(module: str) -> str:
    """Return the value of `Control.preprocess` that a module means, or the name of one that only the server has."""
    name = module.strip().lower().partition(" (")[0]
    if found := name if name in _OWN_MODULES else preprocess_of_module(name):
        return found
    raise SdnetError(
        f"sdnet has no preprocessor {shown(module)}; "
        "send a ready map with the module 'none', or use one from /controlnet/module_list"
    )


def canny_levels(low: float, high: float) -> tuple[float, float]:
    """A negative threshold asks for the default."""
    return low if low >= 0 else CANNY_LEVELS[0], high if high >= 0 else CANNY_LEVELS[1]


def changes_nothing(module: str, first: float) -> bool:
    return module == "none" or (module == "tile_resample" and not _RATES[0] <= first <= _RATES[1])


def preprocess(picture: Image.Image, name: str, first: float, second: float) -> Image.Image:
    """Run a preprocessor that needs no detector. `first` and `second` are a unit's two thresholds."""
    if changes_nothing(name, first):
        return picture
    if name == "canny":
        return pictures.canny(picture, *canny_levels(first, second))
    if name == "tile_resample":
        size = max(int(picture.width / first), 1), max(int(picture.height / first), 1)
        return picture.resize(size, Image.Resampling.BOX)
    return ImageOps.invert(picture)


def units_of(request: DrawingRequest) -> tuple[list[ControlUnit], list[ControlUnit]]:
    """The ControlNets that are switched on, and the IP-Adapters."""
    given = list(filter(None, arguments_for(request, SCRIPT)))
    if len(given) > 4 * MAX_CONTROLS:
        raise SdnetError(f"a request may have {MAX_CONTROLS} ControlNet units")
    units = [unit for unit in map(ControlUnit.model_validate, given) if unit.enabled]
    for unit in units:
        if not _has_adapter_module(unit):
            preprocessor(unit.module)  # some, such as reference_only, are switched on with no model
    units = [unit for unit in units if unit.model.lower() not in ("", "none") or _has_adapter_module(unit)]
    if len(units) > MAX_CONTROLS:
        raise SdnetError(f"a request may have {MAX_CONTROLS} ControlNet units")
    for unit in units:
        if str(unit.control_mode).lower() not in ("0", "balanced"):
            raise SdnetError("sdnet has only the control_mode 'Balanced'; change the unit's weight instead")
        if isinstance(request, Txt2Img) and request.enable_hr and str(unit.hr_option).lower() not in ("0", "both"):
            raise SdnetError("a ControlNet acts on both passes of hires fix; set its hr_option to 'Both'")
        if unit.mask and read_picture(unit.mask, "ControlNet mask", control=True).getbbox():
            raise SdnetError("sdnet does not support a mask on a ControlNet unit; leave it out")
    adapters = [unit for unit in units if _has_adapter_module(unit) or is_adapter(unit.model)]
    return [unit for unit in units if unit not in adapters], adapters


def _has_adapter_module(unit: ControlUnit) -> bool:
    return unit.module.strip().lower() in (*ADAPTER_MODULES, *_ADAPTER_ALIASES)


def _pictures_of(unit: ControlUnit) -> list[str]:
    """A unit has one picture, a list of objects that hold one each, or a picture and its mask."""
    given = unit.image if isinstance(unit.image, list) else [unit.image]
    given = given if given and isinstance(given[0], dict) else given[:1]
    images = [each.get("image") if isinstance(each, dict) else each for each in given]
    return [str(image) for image in images if image]


def control(
    unit: ControlUnit, size: Size | None, start: StartPicture | None, tiled: bool, library: ModelsFolder
) -> Control:
    """With no `size` the pipeline cuts the map itself, to a region or into tiles."""
    model = library.find("ControlNet", unit.model)
    module = preprocessor(unit.module) if unit.module.strip() else "auto"
    if len(encoded := _pictures_of(unit)) > 1:
        raise SdnetError(f"the ControlNet unit {shown(unit.model)} may have one image, not {len(encoded)}")
    thresholds = unit.threshold_a, unit.threshold_b
    # Where it can, the pipeline finds the edges, which it does afresh for each pass, region or tile.
    canny: bool | str = False
    if module == "canny" and (levels := canny_levels(*thresholds)) == CANNY_LEVELS:
        canny = True
    elif module == "canny" and not size:
        canny = f"{levels[0]:g}:{levels[1]:g}"
    asks_for_own_size = module == "canny" and not unit.pixel_perfect
    if asks_for_own_size and size and not unless(-1, 0, min(size)).covers(unit.processor_res):
        warn_unfollowed([described("processor_res", unit.processor_res)])
    is_left = bool(canny) or module in ("auto", *DETECTED)  # to the pipeline
    with_map = partial(
        Control,
        model,
        strength=unit.weight,
        start=unit.guidance_start,
        end=unit.guidance_end,
        canny=canny,
        preprocess=module if is_left else "none",
        type=_union_type(unit),
    )
    if not encoded and (tiled or (start and not size)) and (is_left or changes_nothing(module, unit.threshold_a)):
        return with_map(None)  # it then sees what is redrawn, which is a tile, a region or an extended picture
    if encoded:
        picture = read_picture(encoded[0], "control image", control=module in ("none", "auto", "pose"))
    elif start:
        picture = pictures.flattened(start.picture)
    else:
        raise SdnetError(f"the ControlNet unit {shown(unit.model)} has no image")
    if size:
        picture = pictures.resize_picture(picture, size, _UNIT_FITS.get(str(unit.resize_mode).lower(), "crop"))
    return with_map(picture if is_left else preprocess(picture, module, *thresholds))


def returns_map(unit: ControlUnit, prepared: Control) -> bool:
    """A client has the picture that it sent, so by default only a detector's map is returned."""
    return prepared.detector in DETECTED if unit.save_detected_map is None else unit.save_detected_map


def _union_type(unit: ControlUnit) -> str:
    name = unit.union_control_type.strip().lower() or "unknown"
    if name not in (*_UNION_TYPES, *CONTROL_TYPES):
        offered = ", ".join(known.title() for known in _UNION_TYPES).replace("Openpose", "OpenPose")
        raise SdnetError(f"union_control_type must be one of {offered}, not {shown(unit.union_control_type)}")
    return _UNION_TYPES.get(name, name)


class _Adapter(NamedTuple):
    name: str  # empty for the server's own
    strength: float | None


def _wanted_adapters(units: list[ControlUnit], request: DrawingRequest) -> dict[_Adapter, list[str]]:
    """Return the pictures of each adapter. Units with the same model and weight pool theirs."""
    wanted: dict[_Adapter, list[str]] = {}
    own = "" if request.ip_adapter.lower() == "none" else request.ip_adapter
    if request.ip_adapter_images:
        wanted[_Adapter(own, request.ip_adapter_strength)] = list(request.ip_adapter_images)
    elif own and not units:
        raise SdnetError("ip_adapter needs the pictures to follow, as ip_adapter_images")
    init_images = request.init_images[:1] if isinstance(request, Img2Img) else []
    for unit in units:
        if (unit.guidance_start, unit.guidance_end) != (0, 1):
            raise SdnetError("an IP-Adapter acts on every step; set its guidance_start to 0 and its guidance_end to 1")
        if not (encoded := _pictures_of(unit) or init_images):
            raise SdnetError(f"the IP-Adapter unit {shown(unit.model)} has no image")
        name = "" if unit.model.lower() == "none" else unit.model
        wanted.setdefault(_Adapter(name, unit.weight), []).extend(encoded)
    return wanted


def adapter_options(
    units: list[ControlUnit], request: DrawingRequest, base: Options, library: ModelsFolder
) -> dict[str, Any]:
    """Return the options for the IP-Adapter in the request's own fields, and for those in its units."""
    wanted = _wanted_adapters(units, request)
    if not wanted:
        return {}
    if len(wanted) > MAX_IP_ADAPTERS:
        raise SdnetError(f"a request may have {MAX_IP_ADAPTERS} IP-Adapters, not {len(wanted)}")
    encoded = [picture for own in wanted.values() for picture in own]
    if len(encoded) > MAX_REFERENCES:
        raise SdnetError(f"the IP-Adapters may have {MAX_REFERENCES} pictures in all, not {len(encoded)}")
    if not base.ip_adapter and not all(adapter.name for adapter in wanted):
        offered = ", ".join(list(library.listing("IP-Adapter"))[:20]) or "none"
        raise SdnetError(f"name the IP-Adapter that is to follow the pictures; this server has {offered}")
    files = [library.find("IP-Adapter", name) if name else base.ip_adapter[0] for name, _ in wanted]
    named = request.clip_vision and library.find("image encoder", request.clip_vision)
    return {
        "ip_adapter": files,
        "ip_adapter_image": [read_picture(each, "IP-Adapter image") for each in encoded],
        "ip_adapter_counts": [len(own) for own in wanted.values()] if len(wanted) > 1 else None,
        "ip_adapter_strength": [base.ip_adapter_strength[0] if given is None else given for _, given in wanted],
        "clip_vision": [named] if named else image_encoders_for(files, library),
    }
