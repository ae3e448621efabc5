"""Resizes pictures, masks and latents, and converts between pictures and arrays."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFilter, ImageOps

from sdnet_proto.pixels import pixel_levels

_OPAQUE = 224


class Span(NamedTuple):
    """A part of a side, in shares of that side. It may reach beyond either end."""

    start: float = 0.0
    length: float = 1.0


_WHOLE = Span(), Span()


def to_array(picture: Image.Image) -> np.ndarray:
    """Return (1, height, width, 3), with values from -1 to 1."""
    return np.asarray(picture, np.float32)[None] / 127.5 - 1


def to_picture(pixels: np.ndarray) -> Image.Image:
    """Convert (1, height, width, 3 or 4) of bytes, or of values from -1 to 1. A nearly opaque alpha is dropped."""
    levels = pixels[0] if pixels.dtype == np.uint8 else pixel_levels(pixels[0])
    return Image.fromarray(levels[..., :3] if levels.shape[2] == 4 and levels[..., 3].min() >= _OPAQUE else levels)


def resize_picture(
    picture: Image.Image, size: tuple[int, int], fit: str = "stretch", *, nearest: bool = False
) -> Image.Image:
    """`fit` is "stretch", "crop" (cover the size and cut the rest) or "fill" (fit inside and extend the edges)."""
    method = Image.Resampling.NEAREST if nearest else Image.Resampling.LANCZOS
    if picture.size == size or fit == "stretch":
        return picture.resize(size, method)
    if fit == "crop":
        return ImageOps.fit(picture, size, method)
    if fit != "fill":
        raise ValueError(f"unknown fit {fit!r}")
    scale = min(size[0] / picture.width, size[1] / picture.height)
    width, height = max(1, round(picture.width * scale)), max(1, round(picture.height * scale))
    inner = np.asarray(picture.resize((width, height), method))
    margins = [(gap // 2, gap - gap // 2) for gap in (size[1] - height, size[0] - width, 0)]
    return Image.fromarray(np.pad(inner, margins[: inner.ndim], mode="edge"))


def blur_mask(mask: Image.Image, sigma: float) -> Image.Image:
    return mask.filter(ImageFilter.GaussianBlur(sigma)) if sigma else mask


def latent_mask(mask: Image.Image, rows: int, columns: int) -> np.ndarray:
    """Return the share of each latent cell that is repainted, as (1, rows, columns, 1)."""
    return np.asarray(mask.resize((columns, rows), Image.Resampling.BOX), np.float32)[None, :, :, None] / 255


def resize_latent(
    latent: np.ndarray,
    rows: int,
    columns: int,
    method: str = "bilinear",
    packing: int = 1,
    spans: tuple[Span, Span] = _WHOLE,
) -> np.ndarray:
    """Resize as torch's `interpolate` does, by "bilinear", "bicubic", "nearest" or "nearest-exact".

    With `packing`, each channel of a cell holds a square of values, which are unpacked before they are resized.
    `spans` say which part of `latent` the result shows, across and down.
    """
    if packing > 1:
        n, h, w, _ = latent.shape
        fine = latent.reshape(n, h, w, -1, packing, packing).transpose(0, 1, 4, 2, 5, 3)
        fine = fine.reshape(n, h * packing, w * packing, -1)
        fine = resize_latent(fine, rows * packing, columns * packing, method, spans=spans)
        return (
            fine.reshape(n, rows, packing, columns, packing, -1)
            .transpose(0, 1, 3, 5, 2, 4)
            .reshape(n, rows, columns, -1)
        )
    for axis, size, span in ((1, rows, spans[1]), (2, columns, spans[0])):
        indices, weights = _taps(latent.shape[axis], size, method, span)
        taps = np.moveaxis(latent, axis, -1)[..., indices.clip(0, latent.shape[axis] - 1)]
        latent = np.moveaxis((taps * weights).sum(axis=-1), -1, axis)
    return np.ascontiguousarray(latent, np.float32)


def _taps(old: int, new: int, method: str, span: Span) -> tuple[np.ndarray, np.ndarray]:
    """Return the old cells that each new one reads, and their weights. Both are (new, taps)."""
    cells = np.arange(new)[:, None]
    start, length = span.start * old, span.length * old
    if method in ("nearest", "nearest-exact"):
        positions = start + (cells + 0.5 * (method == "nearest-exact")) * length / new
        return np.floor(positions).astype(int), np.ones((new, 1))
    centres = start + (cells + 0.5) * length / new - 0.5
    indices = np.floor(centres).astype(int) + {"bilinear": np.arange(2), "bicubic": np.arange(-1, 3)}[method]
    d = np.abs(centres - indices)
    if method == "bilinear":
        return indices, 1 - d
    # Keys' cubic with a = -0.75.
    return indices, np.where(d <= 1, (1.25 * d - 2.25) * d * d + 1, -0.75 * (d - 1) * (d - 2) ** 2)
