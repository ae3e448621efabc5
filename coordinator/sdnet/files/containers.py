"""Opens a file of tensors by its content, whatever its suffix, and reads the headers of safetensors and GGUF.

The gguf package decodes the quantised types. Its reader is not used, because it trusts every count in a header.
"""

from __future__ import annotations

import json
import math
import os
import stat
import struct
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from sdnet.files.errors import ModelError, damaged, quoted, truncated, unreadable
from sdnet.files.integrity import lasting_stamp
from sdnet.files.quantisation import with_quantisation
from sdnet.files.stand_ins import open_bytes, remote_behind
from sdnet.files.tensors import (
    MAX_DIMENSIONS,
    MAX_HEADER_BYTES,
    PLAIN,
    Encoding,
    StoredTensor,
    TensorFile,
    check_complete,
    check_count,
    checked_shape,
    is_count,
)
from sdnet.files.unsupported import USE_A_READABLE_FILE, unsupported
from sdnet_proto.quants import QUANTS
from sdnet_proto.sizes import format_size

SUFFIXES = (".safetensors", ".sft", ".gguf", ".ckpt", ".pt", ".pth", ".bin")  # the safest first
ONNX = ".onnx"  # of detectors, which ONNX Runtime reads

_LFS_POINTER = b"version https://git-lfs"
_ZIP = b"PK\x03\x04"
_UNPACK = "unpack it and give the model inside"
# For the first bytes of a file in lower case, these say what the file is and what to do about it.
_OTHER_FILES = {
    b"<": ("is a web page, not a model", "download it again from the direct link, logged in if the site asks for that"),
    b"{": ("is JSON, not a model; it may be a configuration, or a site's error message in place of the download", ""),
    b"\x89png": ("is a picture, not a model", ""),
    b"\xff\xd8\xff": ("is a picture, not a model", ""),
    b"\x1f\x8b": ("is a gzip archive", _UNPACK),
    b"7z\xbc\xaf": ("is a 7z archive", _UNPACK),
    b"rar!": ("is a RAR archive", _UNPACK),
}

_SAFETENSORS_TYPES: dict[str, Encoding] = {
    name.upper().replace("F8", "F8_"): encoding for name, encoding in PLAIN.items()
}
_SAFETENSORS_TYPES["F8_E8M0"] = PLAIN["u8"]  # MXFP8's scales, which most files declare as bytes

_METADATA_FIRST = '{"__metadata__":'
_HEADERS_KEPT = 8  # a request opens its files to find their companions, to load them and to record them

MAX_VALUES = 1_000_000  # of metadata; a language model's vocabulary stays below, so that it can be named as one

_GGUF_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_GGUF_PLAIN_TYPES = {0: "f32", 1: "f16", 24: "i8", 25: "i16", 26: "i32", 27: "i64", 28: "f64", 30: "bf16"}
# These are read without the gguf package, which is slow to import.
_GGUF_USUAL_TYPES = {
    **{2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0"},
    **{10: "Q2_K", 11: "Q3_K", 12: "Q4_K", 13: "Q5_K", 14: "Q6_K"},
}
# ggml has dropped the first three. The gguf package lacks the others, and the last two are stable-diffusion.cpp's own.
_GGUF_OTHER_TYPES = {31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8", 42: "Q2_0", 43: "F8_E4M3", 44: "F8_E5M2"}
_GGUF_LENGTH = struct.Struct("<Q")
_TRUE_SHAPE = "comfy.gguf.orig_shape."  # ComfyUI's converter reshapes tensors to suit the block size


def open_tensors(path: Path) -> TensorFile:
    return open_shards([path])


def open_shards(paths: Sequence[Path]) -> TensorFile:
    """Open several files as one."""
    return with_quantisation([_open_container(path) for path in paths])


def _open_container(path: Path) -> TensorFile:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
            raise ModelError(f"{path} is not a regular file, so it cannot be a model")
        stamp = None if remote_behind(path) else lasting_stamp(status)
        return _remembered_container(path, stamp) if stamp else _read_container(path)
    except OSError as problem:
        raise unreadable(path, problem) from None


@lru_cache(maxsize=_HEADERS_KEPT)
def _remembered_container(path: Path, _stamp: tuple[int, ...]) -> TensorFile:
    return _read_container(path)


def _read_container(path: Path) -> TensorFile:
    with open_bytes(path) as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        start = file.read(256)
        file.seek(0)
        if start.startswith(b"GGUF"):
            return read_gguf(path, file, size)
        if _is_safetensors(start):
            return read_safetensors(path, file, size)
        from sdnet.files import checkpoint  # few models still come as pickles

        if start.startswith(_ZIP):
            return checkpoint.read_zip_checkpoint(path, file, size)
        if start[:1] == b"\x80" and start[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05"):
            return checkpoint.read_legacy_checkpoint(path, file, size)
    if path.suffix.lower() == ONNX:
        cause = f"{path} is an ONNX file, which sdnet cannot run unless it is a detector"
        raise not_a_model(path, start, ModelError(cause, remedy="use the model's safetensors file"))
    cause = f"{path} is not a model file: sdnet reads safetensors, GGUF and torch checkpoints (.ckpt, .pt, .bin)"
    raise not_a_model(path, start, ModelError(cause))


def _is_safetensors(start: bytes) -> bool:
    if start.startswith((b"GGUF", _ZIP)):
        return False
    return start[8:].lstrip().startswith(b"{") and (start[7] == 0 or not _looks_like_text(start))


class HeaderGlance(NamedTuple):
    """A safetensors header whose tensors have been neither parsed nor checked."""

    metadata: dict[str, str]
    table: str  # the JSON text that describes the tensors
    data_bytes: int  # after the header


def glance_at(path: str | os.PathLike[str]) -> HeaderGlance | None:
    """It is for looking through thousands of files. The result is None for any but a readable safetensors file."""
    try:
        if not os.path.isfile(path):
            return None
        with open(path, "rb") as file:
            start = file.read(256)
            length = int.from_bytes(start[:8], "little")
            if not _is_safetensors(start) or length > MAX_HEADER_BYTES:
                return None
            file.seek(8)
            table = _header_text(file, length)
            data_bytes = file.seek(0, os.SEEK_END) - 8 - length
        metadata = None
        if table.startswith(_METADATA_FIRST):  # as the safetensors library writes it
            table = table.removeprefix(_METADATA_FIRST).lstrip()
            metadata, end = json.JSONDecoder(strict=False).raw_decode(table)
            table = table[end:].rstrip()
        elif "__metadata__" in table:
            metadata = json.loads(table, strict=False).get("__metadata__")
    except (OSError, ValueError, RecursionError):
        return None
    return HeaderGlance(_as_text(metadata), table, data_bytes)


def is_lfs_pointer(path: Path) -> bool:
    try:
        return path.stat().st_size < 1024 and path.read_bytes().startswith(_LFS_POINTER)
    except OSError:
        return False


def _looks_like_text(start: bytes) -> bool:
    return all(byte in b"\t\r\n" or 32 <= byte < 127 for byte in start[:8])


def not_a_model(path: Path, start: bytes, otherwise: ModelError) -> ModelError:
    """Say what a file is that begins with `start`, if it is one of the usual results of a failed download."""
    if not start.strip(b"\0"):
        state = "starts with zeros" if start else "is empty"
        return ModelError(f"{path} {state}: its download has not finished", remedy="download it again")
    if len(start) <= 8:
        return ModelError(f"{path} is truncated: it has only {len(start)} bytes", remedy="download it again")
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(_LFS_POINTER):
        cause = f"{path} is a Git LFS pointer, not the model itself"
        return ModelError(cause, remedy="download the file", usage="run 'git lfs pull' or download the file")
    for magic, (description, remedy) in _OTHER_FILES.items():
        if text.startswith(magic):
            return ModelError(f"{path} {description}", remedy=remedy)
    return otherwise


def read_safetensors(path: Path, file: BinaryIO, size: int) -> TensorFile:
    """The file holds the length of a JSON header, the header, and then the tensors' bytes."""
    length = int.from_bytes(file.read(8), "little")
    if length > MAX_HEADER_BYTES:
        raise damaged(
            path, f"its header claims {format_size(length)}, and the limit is {format_size(MAX_HEADER_BYTES)}"
        )
    if 8 + length > size:
        raise truncated(path, size, 8 + length)
    try:
        header = json.loads(_header_text(file, length), strict=False)
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise damaged(path, "its header is not a JSON object")

    metadata = header.pop("__metadata__", None)
    check_count(path, len(header))
    tensors = {name: _safetensors_tensor(path, name, entry, 8 + length) for name, entry in header.items()}
    check_complete(path, size, tensors)
    return TensorFile(path, tensors, _as_text(metadata))


def _header_text(file: BinaryIO, length: int) -> str:
    """Trainers have written metadata in other encodings, and padded with zeros."""
    return file.read(length).rstrip(b"\0").decode(errors="replace")


def _as_text(metadata: object) -> dict[str, str]:
    items = metadata.items() if isinstance(metadata, dict) else ()
    return {key: str(value) for key, value in items if isinstance(value, str | int | float)}


def _safetensors_tensor(path: Path, name: str, entry: Any, data_start: int) -> StoredTensor:
    match entry:
        case {"dtype": str(dtype), "shape": shape, "data_offsets": [start, end]} if is_count(start) and is_count(end):
            if dtype not in _SAFETENSORS_TYPES:
                raise ModelError(
                    f"{path} stores {quoted(name)} as {quoted(dtype)}, which sdnet cannot read",
                    remedy=USE_A_READABLE_FILE,
                )
            tensor = StoredTensor(path, _SAFETENSORS_TYPES[dtype], checked_shape(path, name, shape), data_start + start)
            if tensor.length == end - start:
                return tensor
    raise damaged(path, f"the entry for {quoted(name)} does not describe a tensor")


class _GgufHeader:
    def __init__(self, path: Path, file: BinaryIO, size: int) -> None:
        self._path = path
        self._file = file
        self._size = size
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
        if kind in _GGUF_NUMBERS:
            return struct.unpack(f"<{_GGUF_NUMBERS[kind]}", self.take(struct.calcsize(f"<{_GGUF_NUMBERS[kind]}")))[0]
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY or depth > 4:
            raise damaged(self._path, "its metadata has a value of no known type")
        inner = self.integer(4)
        count = len(self.expect(self.integer(8)))
        # The only arrays that sdnet reads are shapes. A language model's vocabulary is passed over.
        if count > MAX_DIMENSIONS and inner == _STRING:
            self._skip_texts(count)
        elif count > MAX_DIMENSIONS and inner in _GGUF_NUMBERS:
            self.take(count * struct.calcsize(f"<{_GGUF_NUMBERS[inner]}"))
        else:
            return [self.value(inner, depth + 1) for _ in range(count)]
        return [None]

    def _skip_texts(self, count: int) -> None:
        """Each text has 8 bytes of length. So much is read at once, which never goes beyond the last text."""
        length_at = _GGUF_LENGTH.unpack_from
        left = b""  # the start of a length that the last read cut
        while count:
            data = left + self.take(8 * count - len(left))
            last = len(data) - 8
            position = 0
            while position <= last:
                position += 8 + length_at(data, position)[0]
                count -= 1
            left = data[position:]
            self.take(max(position - len(data), 0))


def read_gguf(path: Path, file: BinaryIO, size: int) -> TensorFile:
    """The file holds typed metadata, a table of tensors, and then their aligned data."""
    header = _GgufHeader(path, file, size)
    header.take(4)
    if (version := header.integer(4)) not in (2, 3):
        raise ModelError(f"{path} is GGUF version {version}, and sdnet reads 2 and 3", remedy="convert the model again")
    check_count(path, count := header.integer(8))
    metadata = {header.text(): header.value(header.integer(4)) for _ in header.expect(header.integer(8))}

    table = []
    for _ in range(count):
        name = header.text()
        rank = min(header.integer(4), MAX_DIMENSIONS + 1)
        *lengths, number, offset = struct.unpack(f"<{rank}QIQ", header.take(8 * rank + 12))
        shape = true_shape = checked_shape(path, name, lengths[::-1])
        encoding = _gguf_encoding(path, name, number)
        if _TRUE_SHAPE + name in metadata:
            true_shape = checked_shape(path, name, metadata[_TRUE_SHAPE + name])
        if math.prod(shape[-1:]) % encoding.block_values or math.prod(true_shape) != math.prod(shape):
            raise damaged(path, f"the shape of {quoted(name)} does not suit its data")
        table.append((name, encoding, true_shape, offset))

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1:
        raise damaged(path, "its alignment is not a positive number")
    start = -(-header.position // alignment) * alignment
    tensors = {name: StoredTensor(path, encoding, shape, start + offset) for name, encoding, shape, offset in table}
    check_complete(path, size, tensors)
    return TensorFile(
        path, tensors, {key: str(value) for key, value in metadata.items() if not isinstance(value, list)}
    )


def _gguf_encoding(path: Path, name: str, number: int) -> Encoding:
    if number in _GGUF_PLAIN_TYPES:
        return PLAIN[_GGUF_PLAIN_TYPES[number]]
    if usual := _GGUF_USUAL_TYPES.get(number):
        quant = QUANTS[usual.lower()]
        return Encoding(usual, quant.nbytes, quant.values)
    import gguf

    try:
        kind = gguf.GGMLQuantizationType(number)
    except ValueError:
        if number in _GGUF_OTHER_TYPES:
            raise unsupported(path, f"GGUF's {_GGUF_OTHER_TYPES[number]}") from None
        raise ModelError(
            f"{path} stores {quoted(name)} in the unknown type {number}", remedy="upgrade the gguf package or use Q8_0"
        ) from None
    values, length = gguf.GGML_QUANT_SIZES[kind]
    return Encoding(kind.name, length, values)
