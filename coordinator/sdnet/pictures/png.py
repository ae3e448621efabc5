"""Encodes PNG files.

Pillow tries every filter on every row, and then searches for repeats that a photograph does not have. Paeth's filter
with run-length coding gives a smaller file in a third of the time, and its bands can be compressed side by side.
"""

from __future__ import annotations

import io
import os
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import PngImagePlugin

from sdnet_proto.sizes import KIB

COLOUR_TYPES = {"L": 0, "RGB": 2, "LA": 4, "RGBA": 6}
_PAETH = 4
_BAND_BYTES = 96 * KIB  # the filter's arrays then stay in the processor's cache
_MAX_THREADS = 8
_ZLIB_HEADER = b"\x78\x01"
_LAST_BLOCK = b"\x03\x00"  # an empty one, which ends the stream


def encode_png(values: np.ndarray, mode: str, profile: bytes | None, text: PngImagePlugin.PngInfo) -> bytes:
    """`values` has rows, columns and perhaps channels, of 8 or 16 bits. The bytes do not depend on the threads."""
    height, width = values.shape[:2]
    big_endian = np.ascontiguousarray(values, values.dtype.newbyteorder(">"))
    rows = big_endian.view(np.uint8).reshape(height, -1)
    file = io.BytesIO()
    file.write(b"\x89PNG\r\n\x1a\n")
    header = struct.pack(">IIBBBBB", width, height, 8 * values.itemsize, COLOUR_TYPES[mode], 0, 0, 0)
    PngImagePlugin.putchunk(file, b"IHDR", header)
    if profile:
        PngImagePlugin.putchunk(file, b"iCCP", b"ICC Profile\0\0", zlib.compress(profile))
    for kind, data, _ in text.chunks:
        PngImagePlugin.putchunk(file, kind, data)
    for piece in _zlib_stream(rows, rows.shape[1] // width):
        PngImagePlugin.putchunk(file, b"IDAT", piece)
    PngImagePlugin.putchunk(file, b"IEND")
    return file.getvalue()


def _zlib_stream(rows: np.ndarray, pixel_bytes: int) -> list[bytes]:
    """One piece for each band. This thread filters the next band while others compress, as pigz does."""
    band_rows = max(1, _BAND_BYTES // rows.shape[1])
    checksum = zlib.adler32(b"")
    compressing = []
    with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1), "png") as pool:
        for start in range(0, len(rows), band_rows):
            above = rows[start - 1] if start else np.zeros_like(rows[0])
            lines = _filtered(rows[start : start + band_rows], above, pixel_bytes)
            checksum = zlib.adler32(lines.data, checksum)
            compressing.append(pool.submit(_deflated, lines))
    pieces = [each.result() for each in compressing]
    pieces[0] = _ZLIB_HEADER + pieces[0]
    pieces[-1] += _LAST_BLOCK + checksum.to_bytes(4, "big")
    return pieces


def _filtered(rows: np.ndarray, row_above: np.ndarray, pixel_bytes: int) -> np.ndarray:
    """Each byte less its neighbour that is nearest to left + above - corner. Each line starts with the filter."""
    padded = np.zeros((len(rows) + 1, rows.shape[1] + pixel_bytes), np.int16)
    padded[0, pixel_bytes:] = row_above
    padded[1:, pixel_bytes:] = rows
    corner = padded[:-1, :-pixel_bytes]
    left_step = padded[1:, :-pixel_bytes] - corner
    above_step = padded[:-1, pixel_bytes:] - corner
    to_left = np.abs(above_step)
    to_above = np.abs(left_step)
    to_corner = np.abs(left_step + above_step)
    takes_left = (to_left <= to_above) & (to_left <= to_corner)
    takes_above = (to_above <= to_corner) & ~takes_left
    predicted = corner + left_step * takes_left + above_step * takes_above
    lines = np.full((len(rows), 1 + rows.shape[1]), _PAETH, np.uint8)
    np.subtract(rows, predicted.astype(np.uint8), out=lines[:, 1:])
    return lines


def _deflated(lines: np.ndarray) -> bytes:
    """Blocks that end on a whole byte and refer to nothing before them, so that they can be joined."""
    compressor = zlib.compressobj(1, wbits=-zlib.MAX_WBITS, strategy=zlib.Z_RLE)
    return compressor.compress(lines.data) + compressor.flush(zlib.Z_SYNC_FLUSH)
