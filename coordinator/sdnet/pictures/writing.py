"""Saves pictures so that a crash leaves no half of one, and a default name never replaces one."""

from __future__ import annotations

import io
import itertools
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from PIL import Image, PngImagePlugin

from sdnet.pictures.metadata import RECORD_KEY, Parameters, exif_bytes, record_text
from sdnet.pictures.reading import PictureError, flattened
from sdnet_proto.storage import partial_beside, write_atomically

log = logging.getLogger(__name__)

FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
_JPEG_EXIF_BYTES = 65_000


def encode_picture(
    picture: Image.Image,
    format: str = "PNG",
    *,
    parameters: Parameters | str | None = None,
    record: Mapping[str, Any] | None = None,
) -> bytes:
    """The file's bytes. `record` is any JSON object; its "version" is added here and checked by `read_metadata`."""
    text, file = str(parameters) if parameters else None, io.BytesIO()
    if format == "PNG":
        chunks = PngImagePlugin.PngInfo()
        if text:
            chunks.add_text("parameters", text)
        if record is not None:
            chunks.add_text(RECORD_KEY, record_text(record))
        # The default level takes several times as long, to save a few percent.
        picture.save(file, format, pnginfo=chunks, compress_level=1)
        return file.getvalue()
    exif = exif_bytes(text, record)
    if format == "JPEG" and len(exif) > _JPEG_EXIF_BYTES:
        log.warning("a JPEG has no room for all of this picture's settings; save it as PNG to keep them")
        exif = exif_bytes(text if text and len(text.encode("utf-16-be", "replace")) < _JPEG_EXIF_BYTES else None, None)
    if format == "JPEG" and picture.mode == "RGBA":
        log.warning("a JPEG has no transparency, so the picture is laid on white; save it as PNG to keep that")
        picture = flattened(picture)
    picture.save(file, format, quality=95, exif=exif)
    return file.getvalue()


def check_destination(path: str | os.PathLike[str]) -> None:
    """Refuse, before any drawing, a name that `save_picture` could not write."""
    path = Path(path)
    try:
        if path.is_dir():
            raise PictureError(f"{path} is a folder; name a file in it, such as {path / 'out.png'}")
        _format(path)
        folder = next(parent for parent in path.absolute().parents if parent.exists())
    except OSError as problem:
        raise PictureError(f"{path} cannot be written: {problem.strerror}") from None
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise PictureError(f"{path} cannot be written, because {folder} is not a folder that you may write to")


def save_picture(
    picture: Image.Image,
    path: str | os.PathLike[str],
    *,
    overwrite: bool,
    parameters: Parameters | str | None = None,
    record: Mapping[str, Any] | None = None,
) -> Path:
    """Write in the format of the suffix, and return the name used: see `write_new` unless `overwrite` is set."""
    path = Path(path)
    data = encode_picture(picture, _format(path), parameters=parameters, record=record)
    try:
        if not overwrite:
            return write_new(path, data)
        write_atomically(path, data)
    except OSError as problem:
        raise PictureError(f"{path} cannot be written: {problem.strerror}") from None
    return path


def write_new(path: Path, data: bytes) -> Path:
    """Write under the first free name of out.png, out_2.png, out_3.png..., even if other processes do the same."""
    names = (path.with_stem(f"{path.stem}_{number}") if number > 1 else path for number in itertools.count(1))
    with _staged(path, data) as whole:
        return next(name for name in names if _claim(whole, name))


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


def _format(path: Path) -> str:
    if path.suffix and path.suffix.lower() not in FORMATS:
        raise PictureError(f"sdnet cannot write {path.suffix} files; end the name in .png, .jpg or .webp")
    return FORMATS.get(path.suffix.lower(), "PNG")
