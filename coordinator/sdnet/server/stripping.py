"""Removes from a picture file all that sdnet does not read, such as where and when a photo was taken.

The pixels, the orientation, the colour profile and A1111's parameters stay. JPEG, PNG and WebP files are not encoded
again, so they lose no quality and do not grow.
"""

from __future__ import annotations

import re
import zlib
from contextlib import suppress

from PIL import ExifTags, Image

from sdnet.pictures import PictureError, read_raster
from sdnet.pictures.metadata import Parameters, read_metadata
from sdnet.pictures.reading import opened
from sdnet.pictures.writing import encode_losslessly

_EXIF = b"Exif\0\0"
_WITHOUT_METADATA = ("BMP", "PPM", "QOI", "TGA")
_PNG_KEPT = (b"IHDR", b"PLTE", b"tRNS", b"iCCP", b"sRGB", b"gAMA", b"cHRM", b"cICP", b"sBIT", b"IDAT")
_WEBP_KEPT = (b"VP8X", b"ICCP", b"ANIM", b"ANMF", b"ALPH", b"VP8 ", b"VP8L")
_WEBP_EXIF_FLAG, _WEBP_XMP_FLAG = 0x08, 0x04
_JPEG_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")  # all but the start of the file and the restart markers
_JPEG_END, _JPEG_APP0, _JPEG_APP1 = b"\xff\xd9", b"\xff\xe0", b"\xff\xe1"
_JPEG_KEPT = (b"JFIF\0", b"ICC_PROFILE\0", b"Adobe")  # of the application segments, those that affect the colours
_JPEG_COMMENT_CHARACTERS = 16_000  # at four bytes each, these still fit in a segment


def stripped(data: bytes) -> bytes:
    """Return the file without its metadata. It must be one that `read_picture` accepts."""
    parameters = _parameters(data)
    with opened(data, "picture") as file:
        if file.format in _WITHOUT_METADATA:
            return data
        if file.format not in ("PNG", "JPEG", "MPO", "WEBP"):
            return encode_losslessly(read_raster(data), parameters)
        exif = _orientation(file)
        if file.format == "PNG":
            return _png(data, exif, parameters)
        if parameters and len(parameters) <= _JPEG_COMMENT_CHARACTERS:
            comment = b"UNICODE\0" + parameters.encode("utf-16-be", "replace")
            exif[ExifTags.IFD.Exif] = {ExifTags.Base.UserComment: comment}
        return _webp(data, exif) if file.format == "WEBP" else _jpeg(data, exif)


def _parameters(data: bytes) -> str:
    """An upscaled picture repeats how its source was drawn. Cameras put other comments in the same place."""
    with suppress(PictureError):
        text = read_metadata(data).parameters or ""
        if Parameters.parse(text).settings.keys() & {"Steps", "Postprocess upscaler"}:
            return text
    return ""


def _orientation(file: Image.Image) -> Image.Exif:
    exif = Image.Exif()
    with suppress(Exception):  # damaged EXIF data is common, and `read_picture` ignores it too
        if (orientation := file.getexif()[ExifTags.Base.Orientation]) in range(2, 9):
            exif[ExifTags.Base.Orientation] = int(orientation)
    return exif


def _jpeg(data: bytes, exif: Image.Exif) -> bytes:
    """Phones append further pictures and videos, each with its own location, so the file ends with its first."""
    pieces = []
    position = 2
    while (marker := _JPEG_MARKER.search(data, position)) and marker[0] != _JPEG_END:
        pieces.append(data[position : marker.start()])  # the compressed pixels, after the header of a scan
        position = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
        if marker[0] < _JPEG_APP0 or data.startswith(_JPEG_KEPT, marker.end() + 2):
            pieces.append(data[marker.start() : position])
    pieces.append(data[position : marker.end() if marker else None])
    tags = exif.tobytes()
    segment = _JPEG_APP1 + (len(tags) + 2).to_bytes(2) + tags if exif else b""
    return b"".join([data[:2], segment, *pieces])


def _png(data: bytes, exif: Image.Exif, parameters: str) -> bytes:
    def chunk(kind: bytes, body: bytes) -> bytes:
        return len(body).to_bytes(4) + kind + body + zlib.crc32(kind + body).to_bytes(4)

    chunks = []
    position = 8
    while (kind := data[position + 4 : position + 8]) not in (b"IEND", b""):
        end = position + 12 + int.from_bytes(data[position : position + 4])
        if kind in _PNG_KEPT:
            chunks.append(data[position:end])
        position = end
    if exif:
        chunks.insert(1, chunk(b"eXIf", exif.tobytes().removeprefix(_EXIF)))
    if parameters:
        chunks.insert(1, chunk(b"iTXt", b"parameters\0\0\0\0\0" + parameters.encode(errors="replace")))
    return b"".join([data[:8], *chunks, chunk(b"IEND", b"")])


def _webp(data: bytes, exif: Image.Exif) -> bytes:
    body = bytearray(b"WEBP")
    position = 12
    while kind := data[position : position + 4]:
        size = int.from_bytes(data[position + 4 : position + 8], "little")
        end = position + 8 + size + size % 2
        if kind in _WEBP_KEPT:
            body += data[position:end]
        position = end
    if body[4:8] == b"VP8X":  # the extended header, whose first byte says which chunks follow
        body[12] &= ~(_WEBP_EXIF_FLAG | _WEBP_XMP_FLAG)
        if exif:
            tags = exif.tobytes().removeprefix(_EXIF)
            body[12] |= _WEBP_EXIF_FLAG
            body += b"EXIF" + len(tags).to_bytes(4, "little") + tags + bytes(len(tags) % 2)
    return b"RIFF" + len(body).to_bytes(4, "little") + body
