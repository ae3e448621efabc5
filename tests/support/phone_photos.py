"""HEIC files that are laid out as an iPhone's are."""

import io

import numpy as np
import pillow_heif
from PIL import ExifTags, Image

from sdnet.pictures.colour_codes import profile_for

PLACE = b"12 Elm Street"
DISPLAY_P3 = {"color_primaries": 12, "transfer_characteristics": 13}
# Two colours in Display P3, and the same in sRGB by the matrices of CSS Color 4.
TOP, BOTTOM = (200, 80, 60), (70, 120, 200)
TOP_IN_SRGB, BOTTOM_IN_SRGB = (216, 69, 50), (51, 121, 206)


def heic(values, bits=8, **options):
    """`values` is an array of 8-bit RGB."""
    mode, data = ("RGB", values.astype(np.uint8)) if bits == 8 else ("RGB;16", values.astype(np.uint16) * 257)
    file = pillow_heif.from_bytes(mode, values.shape[1::-1], data.tobytes())
    file.add_from_pillow(Image.new("RGB", (64, 64), "green"))  # a second picture, as a burst or a spatial photo has
    file[0].info.update(options.pop("info", {}))
    file.save(saved := io.BytesIO(), quality=95, **options)
    return saved.getvalue()


def iphone_photo(bits=8):
    """It shows 128x192, TOP above BOTTOM. It is stored on its side, in tiles, with a profile and a location."""
    values = np.empty((128, 192, 3))
    values[:, :96], values[:, 96:] = TOP, BOTTOM
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSAreaInformation: PLACE}
    info = {"icc_profile": profile_for(*DISPLAY_P3.values()), "exif": exif.tobytes(), "xmp": PLACE}
    return heic(values, bits, info=info, tile_size=64)


def shows_the_photo(picture):
    pixels = np.asarray(picture.convert("RGB").resize((128, 192)), int)
    return np.abs(pixels[[40, 150], 64] - [TOP_IN_SRGB, BOTTOM_IN_SRGB]).max() <= 4
