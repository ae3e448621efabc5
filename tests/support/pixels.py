"""Comparing pictures."""

import math
import struct

import numpy as np
from PIL import Image, ImageCms


def pixels(picture):
    if isinstance(picture, Image.Image):
        return np.asarray(picture.convert("RGB"), np.float64)
    with Image.open(picture) as file:
        return pixels(file)


def psnr(a, b):
    """In decibels, for Pillow images or files' names. Equal pictures give infinity."""
    error = np.mean((pixels(a) - pixels(b)) ** 2)
    return 10 * math.log10(255**2 / error) if error else math.inf


def difference(a, b):
    return np.abs(np.asarray(a, float) - np.asarray(b, float)).max(axis=-1)


def blotches(seed, size=(96, 64)):
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def swapped_profile():
    """sRGB with red and blue swapped, so that a lost profile or a missing conversion shows."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")


def grey_profile(gamma):
    """The smallest ICC profile for grey: a header, and one tag with the tone curve."""
    curve = struct.pack(">4s4xIH2x", b"curv", 1, round(gamma * 256))
    header = struct.pack(">I4xI12s12x4s28x3I48x", 160, 2 << 24, b"mntrGRAYXYZ ", b"acsp", 0xF6D6, 0x10000, 0xD32D)
    return header + struct.pack(">I4sII", 1, b"kTRC", 144, len(curve)) + curve
