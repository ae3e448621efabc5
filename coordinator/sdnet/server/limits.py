"""What one request may ask for.

Its pictures are held in memory until all of them are drawn, so their number and size are bounded. Its grid may name the
files that the models folder offers, but never a path.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from sdnet.lookup.models_folder import ModelsFolder
from sdnet.options import FIELDS, FieldKind, Options
from sdnet.options.axes import Axis, is_unset, named_files, read_axis, with_paths
from sdnet.options.expansion import picture_count
from sdnet.pictures.regions import Size
from sdnet.server.messages import blaming
from sdnet_proto.errors import Flag, SdnetError

MAX_PICTURES = 64
MAX_BATCH_PIXELS = 64 * 1024 * 1024
_USE_THE_FARM = "'sdnet farm' draws more"


def check_count(options: Options) -> None:
    """Refuse too many pictures. Call it before any of them is prepared."""
    if (count := picture_count(options)) > MAX_PICTURES:
        field = "vary" if options.vary else "batch_count"
        raise SdnetError(
            f"a request may ask for {MAX_PICTURES} pictures, not {count}", field=field, usage=_USE_THE_FARM
        )


def check_pixels(sizes: Sequence[Size], grid: bool = False) -> None:
    """`sizes` are those of the finished pictures. A grid holds them all once more. One picture may have any size."""
    pixels = sum(width * height for width, height in sizes) * (2 if grid else 1)
    if len(sizes) > 1 and pixels > MAX_BATCH_PIXELS:
        most = max(1, len(sizes) * MAX_BATCH_PIXELS // pixels)
        where = " in a grid" if grid else ""
        raise SdnetError(
            f"a request may ask for {most} pictures of this size{where}, not {len(sizes)}",
            field="vary" if grid else "batch_count",
            usage=_USE_THE_FARM,
        )


def check_axes(vary: object) -> None:
    """Refuse a grid that is too large or not allowed. No folder is listed and no file is read, so do this first."""
    options = Options().updated({"vary": vary})
    for text in options.vary:
        _check_axis(read_axis(text))  # `read_axis` refuses folders and places.
    check_count(options)


def _check_axis(axis: Axis) -> None:
    field = FIELDS.get(axis.name)  # Prompt S/R is an axis with no field.
    if field is None:
        return
    if field.server_only:  # A quantised type, for example, writes a copy of the model to the server's disk.
        raise SdnetError(f"the server cannot vary {axis.flag}, which is for whoever starts it to choose", field="vary")
    if field.kind is FieldKind.PICTURE:
        cause = f"the server cannot vary {axis.flag}, whose values are files"
        raise SdnetError(cause, field="vary", remedy="send a request for each")
    if field.kind is not FieldKind.MODEL_FILE:
        return
    if axis.name == "model" and any(is_unset(axis, entry) for entry in axis.entries):
        raise SdnetError("to vary the model, give the name of each", field="vary")  # The default one is on the hub.
    if (count := len(named_files(axis))) > MAX_PICTURES:  # One value may join many files with |.
        raise SdnetError(
            Flag("vary"), f" {axis.flag} has {count:,} different files, and a request may have {MAX_PICTURES}"
        )


def with_library_axes(options: Options, library: ModelsFolder) -> Options:
    """Return the options with each name in their grid replaced by its file in the models folder."""
    check_axes(options.vary)
    with blaming("vary"):
        return replace(options, vary=tuple(_looked_up(text, library) for text in options.vary))


def _looked_up(text: str, library: ModelsFolder) -> str:
    field = FIELDS.get(read_axis(text).name)
    if field is None or field.kind is not FieldKind.MODEL_FILE:
        return text
    return with_paths(text, partial(library.find, field.file_kind))
