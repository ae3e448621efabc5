"""A picture with the depth, colour mode and colour profile that its file has. Upscaling and inpainting keep them."""

from __future__ import annotations

import io
import re
import sys
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from PIL import Image

from sdnet.context import warn
from sdnet.pictures.masks import spread_colours
from sdnet.pictures.reading import (
    MAX_INPUT_PIXELS,
    PictureSource,
    grey_levels,
    is_deep_grey,
    opened,
    read_picture,
    upright,
)

_INVISIBLE = 4  # the alpha, of 255, below which editors keep no meaningful colour
_EDGE_LEVELS = range(1, 6, 2)  # of `spread_colours`; an upscaler sees no further than 32 pixels
_DEEP_COLOUR = re.compile(r"(RGB[AX]?|[RGBA]|LA);16([BLN])")
_PROFILE_SPACES = {"L": b"GRAY", "RGB": b"RGB ", "CMYK": b"CMYK"}


@dataclass(frozen=True, eq=False)
class Raster:
    values: np.ndarray  # (height, width, channels) in uint8 or uint16
    mode: str  # L, LA, RGB, RGBA or CMYK
    profile: bytes | None = None

    @classmethod
    def of(cls, picture: Image.Image) -> Raster:
        return cls(np.atleast_3d(np.asarray(picture)), picture.mode)

    @property
    def size(self) -> tuple[int, int]:
        return self.values.shape[1], self.values.shape[0]

    @property
    def is_deep(self) -> bool:
        return self.values.dtype == np.uint16

    @property
    def has_alpha(self) -> bool:
        return self.mode.endswith("A")

    def image(self) -> Image.Image:
        """Return it at 8 bits, in its own mode and with its own profile."""
        values = ((self.values.astype(np.uint32) + 128) // 257).astype(np.uint8) if self.is_deep else self.values
        picture = Image.frombytes(self.mode, self.size, np.ascontiguousarray(values).data)
        picture.info = {"icc_profile": self.profile} if self.profile else {}
        return picture

    def in_srgb(self) -> Image.Image:
        """Return it as `read_picture` would, with its transparency."""
        if self.mode in ("RGB", "RGBA") and not self.profile:
            return self.image()
        return read_picture(self.image(), alpha=True)

    def with_clean_edges(self) -> Raster:
        """Most editors save black under transparent pixels, and enlarging would draw it into the edge."""
        if not self.has_alpha:
            return self
        picture = self.image()
        hidden = np.asarray(picture.getchannel("A")) < _INVISIBLE
        if hidden.all() or not hidden.any():
            return self
        spread = spread_colours(picture.convert("RGB"), Image.fromarray(hidden).convert("L"), _EDGE_LEVELS)
        colours = np.asarray(spread.convert(self.mode[:-1]))[hidden].reshape(-1, len(self.mode) - 1)
        values = self.values.copy()
        values[hidden, :-1] = colours.astype(values.dtype) * (257 if self.is_deep else 1)
        return replace(self, values=values)

    def repainted(self, drawn: Image.Image, mask: Image.Image) -> Raster:
        """Return a colour copy that shows `drawn`, an sRGB picture, where `mask` is white. It cannot take CMYK."""
        if self.profile and self.mode in ("L", "LA"):
            return self._with_srgb_greys().repainted(drawn, mask)
        box = mask.getbbox() or (0, 0, *self.size)
        patch = drawn.crop(box)
        values = self.values
        if self.profile:
            from PIL import ImageCms

            try:
                profile = ImageCms.ImageCmsProfile(io.BytesIO(self.profile))
                patch = cast(Image.Image, ImageCms.profileToProfile(patch, ImageCms.createProfile("sRGB"), profile))
            except (OSError, ImageCms.PyCMSError):  # a camera's or scanner's profile may only convert one way
                return Raster.of(drawn)
        white = np.iinfo(values.dtype).max
        result = np.full((*values.shape[:2], len(drawn.mode)), white, values.dtype)
        result[..., :3] = values[..., :-1] if self.has_alpha else values
        if self.has_alpha and drawn.mode == "RGBA":
            result[..., 3] = values[..., -1]
        part = result[box[1] : box[3], box[0] : box[2]]
        share = np.asarray(mask.crop(box), np.float32)[..., None] / 255
        part[...] = np.rint(part + (np.asarray(patch, np.float32) * (white // 255) - part) * share)
        return Raster(result, drawn.mode, self.profile)

    def _with_srgb_greys(self) -> Raster:
        """A grey profile cannot describe colours. Pillow applies it only at 8 bits, so its curve is interpolated."""
        ramp = Raster(np.arange(256, dtype=np.uint8).reshape(1, 256, 1), "L", self.profile)
        levels, first, counts = np.unique(np.asarray(ramp.in_srgb())[0, :, 0], return_index=True, return_counts=True)
        white = np.iinfo(self.values.dtype).max
        curve = np.interp(np.linspace(0, 255, white + 1), first + (counts - 1) / 2, levels) * (white // 255)
        values = self.values.copy()
        values[..., 0] = np.rint(curve).astype(values.dtype)[values[..., 0]]
        return Raster(values, self.mode)


def resize_values(values: np.ndarray, size: tuple[int, int], *, nearest: bool = False) -> np.ndarray:
    """Resize each channel separately, at its own depth."""
    if values.shape[1::-1] == size:
        return values
    method = Image.Resampling.NEAREST if nearest else Image.Resampling.LANCZOS
    resized = np.empty((size[1], size[0], values.shape[2]), values.dtype)
    for channel in range(values.shape[2]):
        if values.dtype == np.uint8:
            resized[..., channel] = Image.fromarray(values[..., channel]).resize(size, method)
        else:
            plane = Image.fromarray(values[..., channel].astype(np.float32)).resize(size, method)
            resized[..., channel] = np.rint(np.asarray(plane)).clip(0, 65535)
    return resized


def read_raster(source: PictureSource, what: str = "picture", *, max_pixels: int = MAX_INPUT_PIXELS) -> Raster:
    """Read a picture upright. A palette becomes its colours, one bit becomes eight, and an opaque alpha is dropped."""
    with opened(source, what, max_pixels) as file:
        layout = None if file is source else _deep_layout(file)
        if getattr(file, "is_animated", False) and file.format in ("GIF", "PNG", "WEBP"):
            warn(f"the {what} is an animation, and only its first frame is read")
        file.load()
        profile = file.info.get("icc_profile")
        if is_deep_grey(file):
            raster = Raster(np.asarray(upright(grey_levels(file, np.uint16), file))[..., None], "L")
        else:
            mode = "LA" if layout == "LA" else _mode_of(file)
            colours = file.convert("RGB") if file.mode == "LAB" else file
            raster = Raster.of(upright(colours.convert(mode), file))
    if layout:
        with opened(source, what, max_pixels) as file:
            low = _low_bytes(file, layout)
        values = raster.values.astype(np.uint16) * 257
        values[..., : low.shape[2]] = raster.values[..., : low.shape[2]].astype(np.uint16) << 8 | low
        raster = replace(raster, values=values)
    if raster.has_alpha and raster.values[..., -1].min() == np.iinfo(raster.values.dtype).max:
        raster = Raster(raster.values[..., :-1], raster.mode[:-1])
    suits = profile and profile[16:20] == _PROFILE_SPACES[raster.mode.removesuffix("A")]
    return replace(raster, profile=profile if suits else None)


def _mode_of(file: Image.Image) -> str:
    if file.mode == "CMYK":
        return "CMYK"
    palette = file.getpalette() if file.mode in ("P", "PA") else None
    is_grey = palette[::3] == palette[1::3] == palette[2::3] if palette else file.mode in ("1", "L", "LA", "La")
    mode = "L" if is_grey else "RGB"
    return f"{mode}A" if file.has_transparency_data else mode


def _raw_mode(tile: Any) -> str:
    return str(tile[3][0] if isinstance(tile[3], tuple) else tile[3])


def _deep_layout(file: Any) -> str | None:
    """Return the channels of a PNG or TIFF file with several of 16 bits. The file must not be loaded yet."""
    found = file.format in ("PNG", "TIFF") and _DEEP_COLOUR.fullmatch(_raw_mode(file.tile[0]))
    return found[1] if found else None


def _low_bytes(file: Any, layout: str) -> np.ndarray:
    """Pillow keeps only the high byte of such values. Told that they have the other byte order, it gives the low."""

    def swapped(tile: Any) -> Any:
        channels, _, order = _raw_mode(tile).partition(";16")
        is_big = order == "B" or (order == "N" and sys.byteorder == "big")
        mode = "RGBA" if layout == "LA" else f"{channels};16{'L' if is_big else 'B'}"
        arguments = (mode, *tile[3][1:]) if isinstance(tile[3], tuple) else mode
        return tile._replace(args=arguments)

    file.tile = list(map(swapped, file.tile))
    file.load()
    low = np.asarray(upright(file, file))
    return low[..., 1::2] if layout == "LA" else low
