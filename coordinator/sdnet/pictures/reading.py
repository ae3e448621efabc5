"""Reads pictures and masks as cameras and editors save them, and gives what a viewer would show."""

from __future__ import annotations

import io
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import IO, TypeAlias

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from sdnet_proto.errors import SdnetError

log = logging.getLogger(__name__)

Source: TypeAlias = "str | os.PathLike[str] | bytes | Image.Image"

MAX_INPUT_PIXELS = 160_000_000
_SPECK = 32
# Not all that Pillow knows: some of its readers, such as the one for EPS, start other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF", "PPM", "PSD", "JPEG2000", "QOI", "TGA")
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
    source: Source,
    what: str = "picture",
    *,
    control: bool = False,
    alpha: bool = False,
    max_pixels: int = MAX_INPUT_PIXELS,
) -> Image.Image:
    """Upright 8-bit sRGB, with transparency laid on white unless `alpha` is kept. `what` names the picture in errors.

    In a `control` map (pose, depth, edges) the values are data: no colour profile applies, and transparency is black
    unless all that is drawn is black too.
    """
    with opened(source, what, max_pixels) as file:
        picture = _rgba(file, colour_managed=not control)
    if picture.getchannel("A").getextrema() == (255, 255):
        return picture.convert("RGB")
    if alpha:
        return picture
    on_black = _flatten(picture, "black") if control else None
    return on_black if on_black and on_black.getbbox() else _flatten(picture, "white")


def read_size(source: Source, what: str = "picture") -> tuple[int, int]:
    """That `read_picture` will give. It decodes the file too, so that a damaged one is refused early."""
    return read_picture(source, what, control=True, alpha=True).size


def read_mask(
    source: Source, what: str = "mask", *, cleaned: bool = False, max_pixels: int = MAX_INPUT_PIXELS
) -> Image.Image:
    """255 where to repaint and 0 where to keep.

    An opaque mask repaints its white. With transparency, strokes painted on an empty layer are repainted, and so are
    holes erased from a picture or from a black sheet. `cleaned` takes a lossy file's specks for black and white.
    """
    with opened(source, what, max_pixels) as file:
        picture = _rgba(file, colour_managed=False)
        if cleaned and file.format in ("JPEG", "MPO", "WEBP", "AVIF", "HEIF"):
            picture = picture.point(lambda value: 0 if value < _SPECK else 255 if value > 255 - _SPECK else value)
    alpha = np.asarray(picture.getchannel("A"))
    colours = np.asarray(picture)[..., :3]
    if alpha.min() >= 250:
        # The brightest channel, so that a red brush counts in full.
        return Image.fromarray(colours.max(axis=-1))
    visible = colours[alpha > alpha.max() // 2]
    if not len(visible):
        raise PictureError(f"the {what} is wholly transparent; paint in white what should be repainted")
    visible = visible[:: len(visible) // 100_000 + 1].astype(np.int16)
    black, white = visible.max(axis=-1) < 16, visible.min(axis=-1) > 239
    if black.any() and white.any() and (black | white).mean() > 0.9:
        return _flatten(picture, "black").convert("L")
    one_colour = (np.abs(visible - np.median(visible, axis=0)).max(axis=-1) < 16).mean() > 0.98
    border = np.concatenate([alpha[0], alpha[-1], alpha[:, 0], alpha[:, -1]])
    if one_colour and not (black.mean() > 0.5 and border.mean() > 127):
        # Brushes are often half transparent, so that the picture shows through while one paints.
        return Image.fromarray((alpha.astype(np.uint16) * 255 // alpha.max()).astype(np.uint8))
    return Image.fromarray(255 - alpha)


@contextmanager
def opened(source: Source, what: str, max_pixels: int = MAX_INPUT_PIXELS) -> Iterator[Image.Image]:
    """The file with only its header read. Whatever goes wrong with it inside the block becomes a PictureError."""
    name = f"the {what}" if isinstance(source, bytes | Image.Image) else f"the {what} {os.fspath(source)}"
    too_large = f"{name} has more than {max_pixels:,} pixels; scale it down first"
    try:
        with ExitStack() as stack, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"PIL\.")  # of sizes and oddities that are dealt with here
            if isinstance(source, Image.Image):
                picture = source
            else:
                file = io.BytesIO(source) if isinstance(source, bytes) else stack.enter_context(open(source, "rb"))
                picture = _identify(file if file.seekable() else io.BytesIO(file.read()), name)
            if picture.width * picture.height > max_pixels:
                raise PictureError(too_large)
            if not picture.width * picture.height:
                raise PictureError(f"{name} has no pixels")
            yield picture
    except (SdnetError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise PictureError(too_large) from None
    except FileNotFoundError:
        raise PictureError(f"{name} does not exist") from None
    except Exception as problem:  # Pillow's decoders raise nearly every kind on damaged files
        if isinstance(problem, OSError) and problem.strerror:
            raise PictureError(f"{name} cannot be read: {problem.strerror}") from None
        raise PictureError(f"{name} is damaged or cut short ({problem}); copy or export it again") from None


@cache
def _formats() -> list[str]:
    with suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _identify(file: IO[bytes], name: str) -> Image.Image:
    head = file.read(256)
    file.seek(0)
    with suppress(UnidentifiedImageError):  # the common ones first, which spares loading every plug-in
        return Image.open(file, formats=("PNG", "JPEG"))
    with suppress(UnidentifiedImageError):
        return Image.open(file, formats=_formats())
    if not head:
        raise PictureError(f"{name} is empty")
    if head[4:8] == b"ftyp" and head[8:12] in (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1"):
        raise PictureError(f"{name} is a HEIC file; export it as JPEG or PNG, or run 'pip install pillow-heif'")
    marks = {b"ftypavi": "an AVIF file", b"ftyp": "a video or raw file", b"<svg": "an SVG drawing", b"%PDF": "a PDF"}
    kind = next((kind for mark, kind in marks.items() if mark in head), "damaged, or not a picture")
    raise PictureError(f"{name} is {kind}; sdnet reads PNG, JPEG, WebP, TIFF, BMP and GIF")


def _rgba(file: Image.Image, *, colour_managed: bool) -> Image.Image:
    file.load()  # before asking for the orientation, because loading a TIFF already applies it
    picture = _eight_bit(file) if file.mode == "F" or file.mode.startswith("I") else file
    if picture.mode == "LAB":
        picture = picture.convert("RGB")
    result = picture.convert("RGBA")
    if colour_managed and (profile := file.info.get("icc_profile")) and (converted := _to_srgb(picture, profile)):
        converted.putalpha(result.getchannel("A"))
        result = converted
    with suppress(Exception):  # damaged EXIF data is common, and viewers ignore it
        result = result.transpose(_UPRIGHT[file.getexif()[ExifTags.Base.Orientation]])
    result.info = {}
    return result


def _eight_bit(picture: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep greys, which turns a 16-bit depth map white."""
    values = np.nan_to_num(np.asarray(picture, np.float32), posinf=0, neginf=0)
    highest = float(values.max())
    ranges = (65535,) if picture.mode.startswith("I;16") else (1, 255, 65535) if picture.mode == "F" else (255, 65535)
    white = next((limit for limit in ranges if highest <= limit), highest)
    return Image.fromarray(np.rint(values.clip(0) * (255 / white)).astype(np.uint8))


def _to_srgb(picture: Image.Image, profile: bytes) -> Image.Image | None:
    try:
        from PIL import ImageCms

        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = {"GRAY": "L", "CMYK": "CMYK"}.get(source.profile.xcolor_space.strip(), "RGB")
        return ImageCms.profileToProfile(
            picture.convert(mode), source, ImageCms.createProfile("sRGB"), outputMode="RGB"
        )
    except Exception as problem:  # a damaged profile, or a Pillow built without littlecms
        log.warning("a picture's colour profile cannot be used (%s), so it is read as sRGB", problem)
        return None


def flattened(picture: Image.Image) -> Image.Image:
    """RGB, from that or RGBA."""
    return _flatten(picture, "white") if picture.mode == "RGBA" else picture


def _flatten(picture: Image.Image, background: str) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", picture.size, background), picture).convert("RGB")
