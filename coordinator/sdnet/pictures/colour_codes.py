"""Makes an ICC profile from the code points of ITU-T H.273, by which a HEIC file may state its colours instead."""

from __future__ import annotations

import struct
from functools import cache

import numpy as np

_DISPLAY_P3, _BT_2020 = 12, 9
_PQ, _HLG = 16, 18
# The chromaticities of red, green and blue. Other codes are read as sRGB's, which most of them are or come close to.
_SRGB = ((0.64, 0.33), (0.3, 0.6), (0.15, 0.06))
_WIDE = {
    _DISPLAY_P3: ((0.68, 0.32), (0.265, 0.69), (0.15, 0.06)),
    _BT_2020: ((0.708, 0.292), (0.17, 0.797), (0.131, 0.046)),
}
_D65 = np.array([0.95046, 1, 1.08906])
_D50 = np.array([0.9642, 1, 0.8249])
_BRADFORD = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])
_PQ_WHITE = 203 / 10_000  # paper white, by ITU-R BT.2408
_HLG_WHITE = 0.265
_KNEE = 0.6  # of white; HDR's highlights are compressed into the range above it


@cache
def profile_for(primaries: int, transfer: int) -> bytes | None:
    """Return None for sRGB, which needs no profile."""
    if primaries not in _WIDE and transfer not in (_PQ, _HLG):
        return None
    levels = np.rint(_light(np.linspace(0, 1, 1024), transfer) * 65535).astype(">u2")
    curve = b"curv" + struct.pack(">4xI", len(levels)) + levels.tobytes()
    name = f"H.273 primaries {primaries}, transfer {transfer}\0".encode()
    tags = {b"desc": b"desc" + struct.pack(">4xI", len(name)) + name + bytes(78), b"wtpt": _xyz_tag(_D50)}
    for channel, colour in zip((b"r", b"g", b"b"), _colourants(primaries), strict=True):
        tags[channel + b"XYZ"] = _xyz_tag(colour)
        tags[channel + b"TRC"] = curve
    return _profile(tags)


def _light(signal: np.ndarray, transfer: int) -> np.ndarray:
    """Return linear light from 0 to 1."""
    if transfer == _PQ:
        root = signal ** (32 / 2523)
        light = (np.maximum(root - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * root)) ** (8192 / 1305) / _PQ_WHITE
    elif transfer == _HLG:
        upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = (np.where(signal <= 0.5, signal**2 / 3, upper) / _HLG_WHITE) ** 1.2
    else:
        return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return np.where(light <= _KNEE, light, _KNEE + (1 - _KNEE) * np.tanh((light - _KNEE) / (1 - _KNEE)))


def _colourants(primaries: int) -> np.ndarray:
    """Return the XYZ of red, green and blue as rows, adapted to ICC's white."""
    x, y = np.array(_WIDE.get(primaries, _SRGB)).T
    unscaled = np.stack([x, y, 1 - x - y])
    to_xyz = unscaled * np.linalg.solve(unscaled, _D65)
    gains = np.diag((_BRADFORD @ _D50) / (_BRADFORD @ _D65))
    return np.linalg.solve(_BRADFORD, gains @ _BRADFORD @ to_xyz).T


def _fixed_point(numbers: np.ndarray) -> bytes:
    return np.rint(numbers * 65536).astype(">i4").tobytes()


def _xyz_tag(colour: np.ndarray) -> bytes:
    return b"XYZ " + bytes(4) + _fixed_point(colour)


def _profile(tags: dict[bytes, bytes]) -> bytes:
    """Lay out a display profile of version 2.1: the header, the table of tags, and their data."""
    start = 128 + 4 + 12 * len(tags)
    table = struct.pack(">I", len(tags))
    data = b""
    for signature, tag in tags.items():
        table += struct.pack(">4sII", signature, start + len(data), len(tag))
        data += tag + bytes(-len(tag) % 4)
    header = struct.pack(">I4xI12s12x4s28x", start + len(data), 0x02100000, b"mntrRGB XYZ ", b"acsp")
    return (header + _fixed_point(_D50)).ljust(128, b"\0") + table + data
