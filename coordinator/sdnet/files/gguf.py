"""The GGUF container, as stable-diffusion.cpp writes it: typed metadata, a table of tensors, then aligned data.

The gguf package decodes the quantised types. Its reader is not used because it trusts every count in a header.
"""

from __future__ import annotations

import math
import struct
from pathlib import Path
from typing import Any, BinaryIO

from sdnet.files.errors import ModelError, damaged, quoted, truncated
from sdnet.files.tensors import (
    MAX_DIMENSIONS,
    MAX_HEADER_BYTES,
    PLAIN,
    Encoding,
    Tensor,
    TensorFile,
    check_complete,
    check_count,
    checked_shape,
)
from sdnet_proto.sizes import format_size

MAX_VALUES = 1_000_000  # of metadata; a language model's vocabulary stays below, so that it can be named as one

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_PLAIN_TYPES = {0: "f32", 1: "f16", 24: "i8", 25: "i16", 26: "i32", 27: "i64", 28: "f64", 30: "bf16"}
_TRUE_SHAPE = "comfy.gguf.orig_shape."  # ComfyUI's converter reshapes tensors to suit the block size


class _Header:
    def __init__(self, path: Path, file: BinaryIO, size: int) -> None:
        self._path, self._file, self._size = path, file, size
        self.position = 0
        self._values = 0

    def take(self, count: int) -> bytes:
        self.position += count
        if self.position > MAX_HEADER_BYTES:
            raise damaged(self._path, f"its header is larger than the limit of {format_size(MAX_HEADER_BYTES)}")
        if self.position > self._size:
            raise truncated(self._path, self._size, self.position)
        return self._file.read(count)

    def integer(self, width: int) -> int:
        return int.from_bytes(self.take(width), "little")

    def text(self) -> str:
        return self.take(self.integer(8)).decode(errors="replace")

    def expect(self, count: int) -> range:
        self._values += count
        if self._values > MAX_VALUES:
            raise damaged(self._path, f"its metadata has more than {MAX_VALUES:,} values")
        return range(count)

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in _NUMBERS:
            return struct.unpack(f"<{_NUMBERS[kind]}", self.take(struct.calcsize(f"<{_NUMBERS[kind]}")))[0]
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY or depth > 4:
            raise damaged(self._path, "its metadata has a value of no known type")
        inner = self.integer(4)
        return [self.value(inner, depth + 1) for _ in self.expect(self.integer(8))]


def read_gguf(path: Path, file: BinaryIO, size: int) -> TensorFile:
    header = _Header(path, file, size)
    header.take(4)
    if (version := header.integer(4)) not in (2, 3):
        raise ModelError(f"{path} is GGUF version {version}, and sdnet reads 2 and 3; convert the model again")
    check_count(path, count := header.integer(8))
    metadata = {header.text(): header.value(header.integer(4)) for _ in header.expect(header.integer(8))}

    table = []
    for _ in range(count):
        name, rank = header.text(), header.integer(4)
        shape = checked_shape(path, name, [header.integer(8) for _ in range(min(rank, MAX_DIMENSIONS + 1))][::-1])
        encoding = _encoding(path, name, header.integer(4))
        true_shape = checked_shape(path, name, metadata.get(_TRUE_SHAPE + name, shape))
        if math.prod(shape[-1:]) % encoding.block_values or math.prod(true_shape) != math.prod(shape):
            raise damaged(path, f"the shape of {quoted(name)} does not suit its data")
        table.append((name, encoding, true_shape, header.integer(8)))

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1:
        raise damaged(path, "its alignment is not a positive number")
    start = -(-header.position // alignment) * alignment
    tensors = {name: Tensor(path, encoding, shape, start + offset) for name, encoding, shape, offset in table}
    check_complete(path, size, tensors)
    return TensorFile(
        path, tensors, {key: str(value) for key, value in metadata.items() if not isinstance(value, list)}
    )


def _encoding(path: Path, name: str, number: int) -> Encoding:
    if number in _PLAIN_TYPES:
        return PLAIN[_PLAIN_TYPES[number]]
    import gguf  # slow to import

    try:
        kind = gguf.GGMLQuantizationType(number)
    except ValueError:
        raise ModelError(
            f"{path} stores {quoted(name)} in the unknown type {number}; upgrade the gguf package or use Q8_0"
        ) from None
    values, length = gguf.GGML_QUANT_SIZES[kind]
    return Encoding(kind.name, length, values)
