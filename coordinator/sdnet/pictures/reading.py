"""Reads pictures as cameras and editors save them, and gives what a viewer would show."""

from __future__ import annotations

import io
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import IO, TypeAlias

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from sdnet.context import warn
from sdnet.pictures.colour_codes import profile_for
from sdnet_proto.errors import SdnetError

PictureSource: TypeAlias = "str | os.PathLike[str] | bytes | Image.Image"

MAX_INPUT_PIXELS = 160_000_000
# Pillow knows more formats, but some of its readers, such as the one for EPS, start other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF", "PPM", "PSD", "JPEG2000", "QOI", "TGA")
_BRANDS = {
    **dict.fromkeys((b"heic", b"heix", b"hevc", b"hevx", b"heim", b"heis", b"mif1", b"msf1"), "HEIF"),
    **dict.fromkeys((b"avif", b"avis"), "AVIF"),
}
_WITHOUT_READER = {
    "HEIF": "a HEIC file, which needs the Python package pillow-heif",
    "AVIF": "an AVIF file, which needs Pillow 11.3 or later, built with libavif",
}
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class PictureError(SdnetError):
    """A picture cannot be read or written."""


def read_picture(
    source: PictureSource,
    what: str = "picture",
    *,
    control: bool = False,
    alpha: bool = False,
    max_pixels: int = MAX_INPUT_PIXELS,
) -> Image.Image:
    """Return upright 8-bit sRGB. Transparency is laid on white unless `alpha` is set. `what` names it in errors.

    In a `control` map (pose, depth, edges) the values are data: no colour profile applies, and transparency is black
    unless all that is drawn is black too.
    """
    with opened(source, what, max_pixels) as file:
        picture = as_rgba(file, colour_managed=not control)
    if picture.getchannel("A").getextrema() == (255, 255):
        return picture.convert("RGB")
    if alpha:
        return picture
    on_black = flattened(picture, "black") if control else None
    return on_black if on_black and on_black.getbbox() else flattened(picture)


@contextmanager
def opened(source: PictureSource, what: str, max_pixels: int = MAX_INPUT_PIXELS) -> Iterator[Image.Image]:
    """Open a picture and read only its header. Any failure inside the block becomes a PictureError."""
    name = f"the {what}" if isinstance(source, bytes | Image.Image) else f"the {what} {os.fspath(source)}"
    too_large = PictureError(f"{name} has more than {max_pixels:,} pixels", remedy="scale it down first")
    try:
        with ExitStack() as stack, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"PIL\.")  # of sizes and oddities that are dealt with here
            if isinstance(source, Image.Image):
                picture = source
            else:
                file = io.BytesIO(source) if isinstance(source, bytes) else stack.enter_context(open(source, "rb"))
                picture = _identify(file if file.seekable() else io.BytesIO(file.read()), name)
            if picture.width * picture.height > max_pixels:
                raise too_large
            if not picture.width * picture.height:
                raise PictureError(f"{name} has no pixels")
            yield picture
    except (SdnetError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except Exception as problem:  # Pillow's decoders raise nearly every kind on damaged files
        if isinstance(problem, OSError) and problem.strerror:
            raise unreadable(name, problem) from None
        raise PictureError(f"{name} is damaged or cut short ({problem})", remedy="copy or export it again") from None


def unreadable(name: str, problem: OSError) -> PictureError:
    if isinstance(problem, FileNotFoundError):
        return PictureError(f"{name} does not exist")
    return PictureError(f"{name} cannot be read: {problem.strerror}")


@cache
def _formats() -> list[str]:
    with suppress(ImportError):  # it has no build for Android, so sdnet installs there without it
        import pillow_heif

        pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _identify(file: IO[bytes], name: str) -> Image.Image:
    head = file.read(256)
    file.seek(0)
    with suppress(UnidentifiedImageError):  # the common ones first, which spares loading every plug-in
        return Image.open(file, formats=("PNG", "JPEG"))
    with suppress(UnidentifiedImageError):
        picture = Image.open(file, formats=_formats())
        if codes := picture.info.get("nclx_profile"):
            picture.info["icc_profile"] = profile_for(codes["color_primaries"], codes["transfer_characteristics"])
        return picture
    if not head:
        raise PictureError(f"{name} is empty")
    if head[4:8] == b"ftyp" and (format := _BRANDS.get(head[8:12])):
        if format in _formats():
            raise PictureError(f"{name} is damaged or cut short", remedy="copy or export it again")
        raise PictureError(f"{name} is {_WITHOUT_READER[format]}", remedy="install that, or export it as JPEG or PNG")
    marks = {b"ftyp": "a video or raw file", b"<svg": "an SVG drawing", b"%PDF": "a PDF"}
    kind = next((kind for mark, kind in marks.items() if mark in head), "damaged, or not a picture")
    raise PictureError(f"{name} is {kind}", remedy="sdnet reads PNG, JPEG, HEIC, AVIF, WebP, TIFF, BMP and GIF")


def as_rgba(file: Image.Image, *, colour_managed: bool) -> Image.Image:
    file.load()
    picture = grey_levels(file, np.uint8) if is_deep_grey(file) else file
    if picture.mode == "LAB":
        picture = picture.convert("RGB")
    result = picture.convert("RGBA")
    if colour_managed and (profile := file.info.get("icc_profile")) and (converted := _to_srgb(picture, profile)):
        converted.putalpha(result.getchannel("A"))
        result = converted
    result = upright(result, file)
    result.info = {}
    return result


def upright(picture: Image.Image, file: Image.Image) -> Image.Image:
    """Apply the file's EXIF orientation. The file must be loaded, because loading a TIFF already applies it."""
    with suppress(Exception):  # damaged EXIF data is common, and viewers ignore it
        return picture.transpose(_UPRIGHT[file.getexif()[ExifTags.Base.Orientation]])
    return picture


def is_deep_grey(file: Image.Image) -> bool:
    return file.mode == "F" or file.mode.startswith("I")


def grey_levels(picture: Image.Image, depth: type[np.uint8] | type[np.uint16]) -> Image.Image:
    """Pillow's own conversion clips deep greys, which turns a 16-bit depth map white."""
    values = np.nan_to_num(np.asarray(picture, np.float32), posinf=0, neginf=0)
    highest = float(values.max())
    ranges: tuple[int, ...] = (255, 65535)
    if picture.mode == "F":
        ranges = (1, 255, 65535)
    elif picture.mode.startswith("I;16"):
        ranges = (65535,)
    white = next((limit for limit in ranges if highest <= limit), highest)
    return Image.fromarray(np.rint(values.clip(0) * (np.iinfo(depth).max / white)).astype(depth))


def _to_srgb(picture: Image.Image, profile: bytes) -> Image.Image | None:
    try:
        from PIL import ImageCms

        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = {"GRAY": "L", "CMYK": "CMYK"}.get(source.profile.xcolor_space.strip(), "RGB")
        return ImageCms.profileToProfile(
            picture.convert(mode), source, ImageCms.createProfile("sRGB"), outputMode="RGB"
        )
    except Exception as problem:  # a damaged profile, or a Pillow built without littlecms
        warn(f"a picture's colour profile cannot be used ({problem}), so it is read as sRGB")
        return None


def flattened(picture: Image.Image, background: str = "white") -> Image.Image:
    """Lay an RGBA picture on a background, giving RGB. Any other picture is returned as it is."""
    if picture.mode != "RGBA":
        return picture
    return Image.alpha_composite(Image.new("RGBA", picture.size, background), picture).convert("RGB")
