"""Finds the lines of a vocabulary. A dictionary of them all takes longer to build than a picture's text to encode."""

from __future__ import annotations

import gzip
from pathlib import Path

import numpy as np

_DATA = Path(__file__).parents[1] / "data"
_PREFIX_BYTES = 8
_MASKS = np.array([(1 << 8 * length) - 1 for length in range(_PREFIX_BYTES + 1)], np.uint64)


def unpacked(name: str) -> bytes:
    """The content of a gzipped file in sdnet's data."""
    return gzip.decompress((_DATA / name).read_bytes())


class LineIndex:
    """The lines of a gzipped file in sdnet's data, each known by the bytes before its one `key_end`."""

    def __init__(self, name: str, key_end: bytes) -> None:
        self._key_end = key_end
        lines = unpacked(name).removesuffix(b"\n")
        self._text = b"".join([b"\n", lines, b"\n", bytes(_PREFIX_BYTES)])
        characters = np.frombuffer(self._text, np.uint8)
        self._starts = np.flatnonzero(characters[: len(lines) + 1] == ord("\n")) + 1
        ends = np.flatnonzero(characters[1:] == ord(key_end)) + 1
        # Each key's first bytes are read as one number, and the lines are sorted by it.
        numbers = np.ndarray(len(self._text) - _PREFIX_BYTES, "<u8", self._text, strides=(1,))
        prefixes = numbers[self._starts] & _MASKS[np.minimum(ends - self._starts, _PREFIX_BYTES)]
        self._order = np.argsort(prefixes)
        self._prefixes = prefixes[self._order]

    def find(self, key: bytes) -> int | None:
        """The number of the key's line, from 0."""
        prefix = np.uint64(int.from_bytes(key[:_PREFIX_BYTES], "little"))
        first = self._prefixes.searchsorted(prefix)
        last = self._prefixes.searchsorted(prefix, "right")
        for line in self._order[first:last].tolist():
            if self._text.startswith(key + self._key_end, self._starts[line]):
                return line
        return None
