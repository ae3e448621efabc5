"""Translates five of A1111's scripts into sdnet's own request fields."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from sdnet.lookup.models_folder import HIRES_ALIASES, ModelsFolder, upscaler_names
from sdnet.options import MAX_SIDE, MIN_SIDE, values
from sdnet.options.axes import read_axis
from sdnet.options.expansion import random_seed
from sdnet.options.values import Reader, number, shown, whole
from sdnet.pictures.regions import Size
from sdnet.server.schemas import DrawingRequest, Img2Img
from sdnet_proto.errors import SdnetError

PLOT, SD_UPSCALE, ULTIMATE = "x/y/z plot", "sd upscale", "ultimate sd upscale"
OUTPAINTING, POOR_MANS = "outpainting mk2", "poor man's outpainting"
IMG2IMG_SCRIPTS = (PLOT, SD_UPSCALE, ULTIMATE, OUTPAINTING, POOR_MANS)
_DIRECTIONS = ("left", "right", "up", "down")
_OUTPAINTING_STEP = 64  # A1111 rounds an extended side up to a multiple of it

# The flag for each axis in A1111's menu.
_AXES = {
    "seed": "seed",
    "var. seed": "subseed",
    "var. strength": "subseed-strength",
    "steps": "steps",
    "hires steps": "hires-steps",
    "cfg scale": "cfg-scale",
    "prompt s/r": "prompt-sr",
    "sampler": "sampling-method",
    "schedule type": "scheduler",
    "checkpoint name": "model",
    "eta": "eta",
    "clip skip": "clip-skip",
    "denoising": "strength",
    "hires upscaler": "hires-upscaler",
    "vae": "vae",
}
# Clients give an axis by its place in that menu, and further down the places differ from one version to the next.
_FIRST_AXES = ("nothing", "seed", "var. seed", "var. strength", "steps")
_TXT2IMG_AXES = (*_FIRST_AXES, "hires steps", "cfg scale", "prompt s/r", "prompt order", "sampler")
_IMG2IMG_AXES = (
    *_FIRST_AXES,
    "cfg scale",
    "image cfg scale",
    "prompt s/r",
    "prompt order",
    "sampler",
    "checkpoint name",
)
_CHOSEN_FROM_A_LIST = ("sampler", "schedule type", "checkpoint name", "hires upscaler", "vae")


class Plot(NamedTuple):
    vary: list[str]
    lone_images: bool  # whether the answer holds the pictures after the grid
    remarks: list[str]


class _ScriptArguments:
    """A script takes its arguments by position. Those left out have their defaults."""

    def __init__(self, request: DrawingRequest) -> None:
        self.given = list(request.script_args)
        self._script = request.script_name

    def read(self, index: int, name: str, reader: Reader, default: Any) -> Any:
        if index >= len(self.given) or self.given[index] in (None, ""):
            return default
        try:
            return reader(self.given[index])
        except ValueError as problem:
            raise SdnetError(f"in the script_args of {shown(self._script)}, {name} {problem}") from None


def name_of(request: DrawingRequest) -> str:
    """Return the script's name in lower case, or an empty text for no script."""
    name = request.script_name.strip().lower()
    offered = IMG2IMG_SCRIPTS if isinstance(request, Img2Img) else (PLOT,)
    if name not in ("", "none", *offered):
        raise SdnetError(
            f"sdnet does not support the script_name {shown(request.script_name)}; here it has {', '.join(offered)}"
        )
    return name if name in offered else ""


def plain_fields(request: DrawingRequest, picture: Size | None, library: ModelsFolder) -> dict[str, Any]:
    """What the request's script changes in it. `picture` is the size of its init image."""
    script = name_of(request)
    if script == PLOT:
        if request.vary:
            raise SdnetError("vary and X/Y/Z plot both describe the grid; leave one of them out")
        return {"vary": plot(request).vary}
    if not script or not picture:
        return {}
    if script in (OUTPAINTING, POOR_MANS):
        return _outpainting(request, picture)
    read = _sd_upscale if script == SD_UPSCALE else _ultimate
    size, tile, overlap, upscaler = read(request, picture, _upscaler_reader(library))
    width, height = (max(int(side), MIN_SIDE) for side in size)
    if max(width, height) > MAX_SIDE:
        raise SdnetError(f"{request.script_name} would draw {width}x{height}, and a side may be {MAX_SIDE}")
    fields = {"tiled": True, "width": width, "height": height, "tile_size": tile, "upscale_model": upscaler}
    fields["tile_overlap"] = min(overlap, tile // 2) if tile else overlap
    # There batch_size is the number of tiles that are drawn at once.
    return fields | {"batch_size": 1}


def remarks(request: DrawingRequest) -> list[str]:
    """Return a sentence for each argument of the script that has no effect here."""
    script = name_of(request)
    if script == ULTIMATE and _ultimate_arguments(request).read(13, "seams_fix_type", whole(0, 3), 0):
        return ["No seams fix was run: the tiles overlap and are blended."]
    if script in (OUTPAINTING, POOR_MANS):
        return ["The script's pixels and direction were followed. sdnet fills and blends the new part in its own way."]
    return plot(request).remarks if script == PLOT else []


def _upscaler_reader(library: ModelsFolder) -> Reader:
    def read(value: Any) -> str:
        if isinstance(value, str) and not value.isdecimal():
            return value
        names = upscaler_names(library)
        return str(names[whole(0, len(names) - 1)(value)])

    return read


_Tiling = tuple[Sequence[float], int | None, int, str]  # the size to reach, a tile's side, the overlap and the upscaler


def _sd_upscale(request: DrawingRequest, picture: Size, upscalers: Reader) -> _Tiling:
    read = _ScriptArguments(request).read
    upscaler = read(2, "upscaler_index", upscalers, "None")
    scale = read(3, "scale_factor", number(1, 64), 2.0)
    size = [side * (1 if upscaler == "None" else scale) for side in picture]
    tile = max(request.width or 0, request.height or 0) or None
    return size, tile, read(1, "overlap", whole(0, 1024), 64), upscaler


def _ultimate_arguments(request: DrawingRequest) -> _ScriptArguments:
    arguments = _ScriptArguments(request)
    if len(arguments.given) == 17:  # from before a tile had a height of its own
        arguments.given.insert(2, 0)
    return arguments


def _ultimate(request: DrawingRequest, picture: Size, upscalers: Reader) -> _Tiling:
    read: Callable[..., Any] = _ultimate_arguments(request).read
    if read(10, "redraw_mode", whole(0, 2), 0) == 2:
        raise SdnetError("with the redraw_mode None nothing is redrawn; use /sdapi/v1/extra-single-image")
    size: Sequence[float] = request.width or picture[0], request.height or picture[1]
    if (sizing := read(14, "target_size_type", whole(0, 2), 0)) == 1:
        size = [read(index, "the custom size", whole(MIN_SIDE, MAX_SIDE), 2048) for index in (15, 16)]
    elif sizing == 2:
        size = [side * read(17, "custom_scale", number(1, 64), 2.0) for side in picture]
    tile = max(read(1, "tile_width", whole(0, MAX_SIDE), 512), read(2, "tile_height", whole(0, MAX_SIDE), 0)) or None
    return size, tile, 2 * read(4, "padding", whole(0, 512), 32), read(8, "upscaler_index", upscalers, "None")


def _outpainting(request: DrawingRequest, picture: Size) -> dict[str, Any]:
    """Both scripts have the directions in fourth place, and only one has a remark before the pixels."""
    read = _ScriptArguments(request).read
    pixels = read(1 if name_of(request) == OUTPAINTING else 0, "pixels", whole(1, MAX_SIDE), 128)
    directions = read(3, "direction", _read_directions, _DIRECTIONS)
    width, left = _extended(picture[0], pixels, "left" in directions, "right" in directions)
    height, top = _extended(picture[1], pixels, "up" in directions, "down" in directions)
    if max(width, height) > MAX_SIDE:
        raise SdnetError(f"{request.script_name} would draw {width}x{height}, and a side may be {MAX_SIDE}")
    return {"outpaint": True, "outpaint_anchor": f"{left},{top}", "width": width, "height": height}


def _read_directions(value: Any) -> list[str]:
    """A1111 only asks whether each word is in the value, so clients send a list or a text."""
    found = [direction for direction in _DIRECTIONS if isinstance(value, str | list) and direction in value]
    if not found:
        raise ValueError(f"must hold some of {', '.join(_DIRECTIONS)}, not {shown(value)}")
    return found


def _extended(side: int, pixels: int, before: bool, after: bool) -> tuple[int, int]:
    """Return the new length of a side, and where the picture begins on it."""
    ends = before + after
    if not ends:
        return side, 0
    length = math.ceil((side + ends * pixels) / _OUTPAINTING_STEP) * _OUTPAINTING_STEP
    return length, (length - side) // ends if before else 0


def plot(request: DrawingRequest) -> Plot:
    arguments = _ScriptArguments(request)
    given = arguments.given
    each = 2 if len(given) > 2 and _is_axis(given[2]) else 3  # later versions add a list to each axis
    as_text = len(given) >= 15 and str(given[-1]).lower() == "true"  # csv_mode, which is always the last
    axes = [_axis(request, given[at : at + each], as_text) for at in range(0, 3 * each, each)]

    def switch(offset: int, name: str, default: bool = False) -> bool:
        return bool(arguments.read(3 * each + offset, name, values.switch, default))

    if len(given) >= 18 and any(switch(offset, "vary_seeds") for offset in (4, 5, 6)):
        raise SdnetError("sdnet does not support vary_seeds in X/Y/Z plot; add an axis of seeds")
    notes = [] if switch(0, "draw_legend", True) else ["The grid is labelled, although draw_legend is off."]
    if switch(2, "include_sub_grids"):
        notes.append("There are no sub-grids: the one grid holds every panel.")
    if switch(3, "no_fixed_seeds") and request.seed < 0 and not any(axis.startswith("seed=") for axis in axes):
        notes.append("All cells have one seed, although no_fixed_seeds is on.")
    return Plot(list(filter(None, axes)), switch(1, "include_lone_images"), notes)


def _is_axis(argument: Any) -> bool:
    return type(argument) is int or str(argument).lower() in ("nothing", *_AXES)


def _axis(request: DrawingRequest, arguments: list[Any], as_text: bool) -> str:
    """Clients leave stale values in whichever of the text and the list A1111 does not read."""
    kind, typed, chosen = [*arguments, None, None, None][:3]
    places = _IMG2IMG_AXES if isinstance(request, Img2Img) else _TXT2IMG_AXES
    name = places[kind] if type(kind) is int and 0 <= kind < len(places) else str(kind or "nothing").lower()
    if name == "nothing":
        return ""
    if name not in _AXES:
        raise SdnetError(
            f"X/Y/Z plot: sdnet has no axis {shown(name)}, or its number differs between versions of A1111; "
            f"give one of these names in its place: {', '.join(_AXES)}"
        )
    flag = "hires-denoising-strength" if name == "denoising" and not isinstance(request, Img2Img) else _AXES[name]
    chosen = chosen if isinstance(chosen, list) else []
    given = chosen or typed if name in _CHOSEN_FROM_A_LIST and not as_text else typed or chosen
    text = f"{flag}={values.commas(given or '')}"
    if flag not in ("seed", "subseed", "vae", "hires-upscaler"):
        return text
    entries = read_axis(text).entries
    if flag == "hires-upscaler":
        return f"{flag}={values.commas([HIRES_ALIASES.get(entry.lower(), entry) for entry in entries])}"
    if flag == "vae":
        return f"vae={values.commas(['none' if entry.lower() == 'automatic' else entry for entry in entries])}"
    return f"{flag}={values.commas([random_seed() if entry == '-1' else entry for entry in entries])}"
