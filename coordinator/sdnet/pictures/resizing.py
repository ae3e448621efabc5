"""Resizes pictures, masks and latents, and converts between pictures and arrays."""

from __future__ import annotations

import numpy as np
from PIL import Image, ImageFilter, ImageOps

from sdnet_proto.pixels import pixel_levels

_OPAQUE = 224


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
    latent: np.ndarray, rows: int, columns: int, method: str = "bilinear", packing: int = 1
) -> np.ndarray:
    """Resize as torch's `interpolate` does, by "bilinear", "bicubic", "nearest" or "nearest-exact".

    With `packing`, each channel of a cell holds a square of values, which are unpacked before they are resized.
    """
    if packing > 1:
        n, h, w, _ = latent.shape
        fine = latent.reshape(n, h, w, -1, packing, packing).transpose(0, 1, 4, 2, 5, 3)
        fine = resize_latent(fine.reshape(n, h * packing, w * packing, -1), rows * packing, columns * packing, method)
        return (
            fine.reshape(n, rows, packing, columns, packing, -1)
            .transpose(0, 1, 3, 5, 2, 4)
            .reshape(n, rows, columns, -1)
        )
    for axis, size in ((1, rows), (2, columns)):
        indices, weights = _taps(latent.shape[axis], size, method)
        taps = np.moveaxis(latent, axis, -1)[..., indices.clip(0, latent.shape[axis] - 1)]
        latent = np.moveaxis((taps * weights).sum(axis=-1), -1, axis)
    return np.ascontiguousarray(latent, np.float32)


def _taps(old: int, new: int, method: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the old cells that each new one reads, and their weights. Both are (new, taps)."""
    cells = np.arange(new)[:, None]
    if method in ("nearest", "nearest-exact"):
        return (2 * cells + (method == "nearest-exact")) * old // (2 * new), np.ones((new, 1))
    centres = (cells + 0.5) * old / new - 0.5
    indices = np.floor(centres).astype(int) + {"bilinear": np.arange(2), "bicubic": np.arange(-1, 3)}[method]
    d = np.abs(centres - indices)
    if method == "bilinear":
        return indices, 1 - d
    # Keys' cubic with a = -0.75.
    return indices, np.where(d <= 1, (1.25 * d - 2.25) * d * d + 1, -0.75 * (d - 1) * (d - 2) ** 2)
