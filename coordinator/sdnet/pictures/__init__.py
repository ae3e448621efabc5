"""Reads, converts and writes pictures. A picture is a Pillow image in RGB, and a mask is one in L.

A size is (width, height).
"""

from sdnet.pictures.edges import canny
from sdnet.pictures.masks import read_mask
from sdnet.pictures.metadata import Metadata, Parameters, read_metadata
from sdnet.pictures.preview import Previewer
from sdnet.pictures.raster import Raster, read_raster
from sdnet.pictures.reading import PictureError, flattened, read_picture
from sdnet.pictures.resizing import blur_mask, latent_mask, resize_latent, resize_picture, to_array, to_picture
from sdnet.pictures.writing import check_destination, encode_picture, save_picture, write_new

__all__ = [
    "Metadata",
    "Parameters",
    "PictureError",
    "Previewer",
    "Raster",
    "blur_mask",
    "canny",
    "check_destination",
    "encode_picture",
    "flattened",
    "latent_mask",
    "read_mask",
    "read_metadata",
    "read_picture",
    "read_raster",
    "resize_latent",
    "resize_picture",
    "save_picture",
    "to_array",
    "to_picture",
    "write_new",
]
