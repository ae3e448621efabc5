"""Saves pictures atomically, so that a crash leaves no partial file and a default name never replaces a picture."""

from __future__ import annotations

import io
import itertools
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

from sdnet.context import warn
from sdnet.pictures.metadata import RECORD_KEY, Parameters, exif_bytes, read_metadata, record_text
from sdnet.pictures.png import COLOUR_TYPES, encode_png
from sdnet.pictures.raster import Raster, read_raster
from sdnet.pictures.reading import PictureError, PictureSource, flattened, unreadable
from sdnet_proto.storage import partial_beside, write_atomically

FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
SUFFIXES = {"png": ".png", "jpeg": ".jpg", "webp": ".webp"}  # by --format
DEFAULT_QUALITY = 95
_JPEG_EXIF_BYTES = 65_000
_LONGEST_SIDES = {"JPEG": 65_500, "WEBP": 16_383}
_COMPRESSION = 1  # the default level takes several times as long, to save a few percent
_WEBP_METHOD = 2  # the default of 4 takes over twice as long, for a third of a decibel
_MODES = {"PNG": tuple(COLOUR_TYPES), "JPEG": ("L", "RGB", "CMYK"), "WEBP": ("RGB", "RGBA")}


def encode_picture(
    picture: Image.Image | Raster,
    format: str = "PNG",
    *,
    parameters: Parameters | str | None = None,
    record: Mapping[str, Any] | None = None,
    quality: int | None = None,
) -> bytes:
    """Return the file's bytes. `record` is any JSON object, and gets the current "version" unless it has one."""
    text = str(parameters) if parameters else None
    file = io.BytesIO()
    chunks = PngImagePlugin.PngInfo()
    if format == "PNG":
        if text:
            chunks.add_text("parameters", text)
        if record is not None:
            chunks.add_text(RECORD_KEY, record_text(record))
    profile = None
    if isinstance(picture, Raster):
        if picture.is_deep and format == "PNG":
            return encode_png(picture.values, picture.mode, picture.profile, chunks)
        picture = _in_format(picture, format)
        profile = picture.info.get("icc_profile")
    if format == "PNG":
        if picture.mode in COLOUR_TYPES and "transparency" not in picture.info:
            return encode_png(np.asarray(picture), picture.mode, picture.info.get("icc_profile"), chunks)
        picture.save(file, format, pnginfo=chunks, compress_level=_COMPRESSION)
        return file.getvalue()
    exif = exif_bytes(text, record)
    if format == "JPEG" and len(exif) > _JPEG_EXIF_BYTES:
        warn("a JPEG has no room for all of this picture's settings", remedy="save it as PNG to keep them")
        exif = exif_bytes(text if text and len(text.encode("utf-16-be", "replace")) < _JPEG_EXIF_BYTES else None, None)
    if format == "JPEG" and picture.mode == "RGBA":
        warn("a JPEG has no transparency, so the picture is laid on white", remedy="save it as PNG to keep that")
        picture = flattened(picture)
    picture.save(file, format, quality=quality or DEFAULT_QUALITY, method=_WEBP_METHOD, exif=exif, icc_profile=profile)
    return file.getvalue()


def file_bytes(source: PictureSource, what: str = "picture") -> bytes:
    """Return a file that holds the picture. A Pillow image keeps the parameters that it was opened with."""
    if isinstance(source, bytes):
        return source
    if isinstance(source, Image.Image):
        return encode_losslessly(read_raster(source), read_metadata(source).parameters)
    try:
        return Path(source).read_bytes()
    except OSError as problem:
        raise unreadable(f"the {what} {os.fspath(source)}", problem) from None


def encode_losslessly(raster: Raster, parameters: str | None = None) -> bytes:
    """Encode as PNG, or as TIFF where PNG lacks the colour mode."""
    if raster.mode in _MODES["PNG"]:
        return encode_picture(raster, parameters=parameters)
    file = io.BytesIO()
    raster.image().save(file, "TIFF", compression="tiff_adobe_deflate", icc_profile=raster.profile)
    return file.getvalue()


def _in_format(raster: Raster, format: str) -> Image.Image:
    if raster.is_deep:
        warn(f"{format} has only 8 bits a channel", remedy="save the picture as PNG to keep its 16")
    if raster.mode in _MODES[format]:
        return raster.image()
    if raster.mode == "CMYK":
        warn(f"{format} has no CMYK, so the picture is converted to sRGB", remedy="save it as JPEG to keep its inks")
    return raster.in_srgb()


def check_destination(path: str | os.PathLike[str]) -> None:
    """Refuse, before any drawing, a name that `save_picture` could not write."""
    path = Path(path)
    try:
        if path.is_dir():
            raise PictureError(
                f"{path} is a folder", field="output", remedy=f"name a file in it, such as {path / 'out.png'}"
            )
        format_of(path)
        folder = next(parent for parent in path.absolute().parents if parent.exists())
    except OSError as problem:
        raise PictureError(f"{path} cannot be written: {problem.strerror}", field="output") from None
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise PictureError(
            f"{path} cannot be written, because {folder} is not a folder that you may write to", field="output"
        )


def check_fits(path: Path, size: tuple[int, int]) -> None:
    format = format_of(path)
    if max(size) > _LONGEST_SIDES.get(format, math.inf):
        cause = (
            f"a {format} has at most {_LONGEST_SIDES[format]:,} pixels a side, and {path.name} is {size[0]}x{size[1]}"
        )
        raise PictureError(cause, field="output", remedy="save it as PNG")


def save_picture(
    picture: Image.Image | Raster,
    path: str | os.PathLike[str],
    *,
    overwrite: bool,
    parameters: Parameters | str | None = None,
    record: Mapping[str, Any] | None = None,
    quality: int | None = None,
) -> Path:
    """Write in the format of the suffix, and return the name used: see `write_new` unless `overwrite` is set."""
    path = Path(path)
    check_fits(path, picture.size)
    data = encode_picture(picture, format_of(path), parameters=parameters, record=record, quality=quality)
    try:
        if not overwrite:
            return write_new(path, data)
        write_atomically(path, data)
    except OSError as problem:
        raise PictureError(f"{path} cannot be written: {problem.strerror}", field="output") from None
    return path


def numbered_names(path: Path) -> Iterator[Path]:
    """Yield out.png, out_2.png, out_3.png and so on."""
    yield path
    yield from (path.with_stem(f"{path.stem}_{number}") for number in itertools.count(2))


def write_new(path: Path, data: bytes) -> Path:
    """Write under the first free one of `numbered_names`, even if other processes do the same."""
    with _staged(path, data) as whole:
        return next(name for name in numbered_names(path) if _claim(whole, name))


def write_if_absent(path: Path, data: bytes) -> bool:
    with _staged(path, data) as whole:
        return _claim(whole, path)


@contextmanager
def _staged(beside: Path, data: bytes) -> Iterator[Path]:
    whole = partial_beside(beside)
    write_atomically(whole, data)
    try:
        yield whole
    finally:
        whole.unlink(missing_ok=True)


def _claim(whole: Path, name: Path) -> bool:
    try:
        try:
            os.link(whole, name)
        except FileExistsError:
            raise
        except (OSError, AttributeError):  # Android and FAT have no hard links: reserve the name, then fill it
            name.touch(exist_ok=False)
            os.replace(whole, name)
    except FileExistsError:
        return False
    return True


def format_of(path: Path) -> str:
    """Pillow's name for the format that a file of this name is written in."""
    if path.suffix and path.suffix.lower() not in FORMATS:
        raise PictureError(
            f"sdnet cannot write {path.suffix} files", field="output", remedy="end the name in .png, .jpg or .webp"
        )
    return FORMATS.get(path.suffix.lower(), "PNG")
