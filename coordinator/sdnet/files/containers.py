"""Opens a file of tensors by what it holds, whatever its name ends in."""

from __future__ import annotations

import os
import stat
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sdnet.files.checkpoint import read_legacy_checkpoint, read_zip_checkpoint
from sdnet.files.errors import ModelError, unreadable
from sdnet.files.gguf import read_gguf
from sdnet.files.safetensors import read_safetensors
from sdnet.files.scaled import with_scales
from sdnet.files.tensors import TensorFile, by_name

SUFFIXES = (".safetensors", ".sft", ".gguf", ".ckpt", ".pt", ".pth", ".bin")  # the safest first

_LFS_POINTER = b"version https://git-lfs"
_OTHER_FILES = {
    _LFS_POINTER: "is a Git LFS pointer, not the model itself; run 'git lfs pull' or download the file",
    b"<": "is a web page, not a model; download it again from the direct link, logged in if the site asks for that",
    b"{": "is JSON, not a model; it may be a configuration, or a site's error message in place of the download",
    b"\x89png": "is a picture, not a model",
    b"\xff\xd8\xff": "is a picture, not a model",
    b"\x1f\x8b": "is a gzip archive; unpack it and give the model inside",
    b"7z\xbc\xaf": "is a 7z archive; unpack it and give the model inside",
    b"rar!": "is a RAR archive; unpack it and give the model inside",
}


def open_tensors(path: Path) -> TensorFile:
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
            raise ModelError(f"{path} is not a regular file, so it cannot be a model")
        with open(path, "rb") as file:
            size, start = os.fstat(file.fileno()).st_size, file.read(256)
            file.seek(0)
            if start.startswith(b"GGUF"):
                opened = read_gguf(path, file, size)
            elif start.startswith(b"PK\x03\x04"):
                opened = read_zip_checkpoint(path, file, size)
            elif start[8:].lstrip().startswith(b"{") and (start[7] == 0 or not _looks_like_text(start)):
                opened = read_safetensors(path, file, size)
            elif start[:1] == b"\x80" and start[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05"):
                opened = read_legacy_checkpoint(path, file, size)
            else:
                raise ModelError(f"{path} {_describe(path, start)}")
    except OSError as problem:
        raise unreadable(path, problem) from None
    return with_scales(opened)


def open_shards(paths: Sequence[Path]) -> TensorFile:
    """Several files as one."""
    shards = [open_tensors(path) for path in paths]
    tensors = by_name(named for shard in shards for named in shard.tensors.items())
    return with_scales(replace(shards[0], tensors=tensors))  # a scale may lie in the shard after its weight


def is_lfs_pointer(path: Path) -> bool:
    try:
        return path.stat().st_size < 1024 and path.read_bytes().startswith(_LFS_POINTER)
    except OSError:
        return False


def _looks_like_text(start: bytes) -> bool:
    return all(byte in b"\t\r\n" or 32 <= byte < 127 for byte in start[:8])


def _describe(path: Path, start: bytes) -> str:
    if not start.strip(b"\0"):
        return f"{'starts with zeros' if start else 'is empty'}: its download has not finished; download it again"
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if len(start) <= 8:
        return f"is truncated: it has only {len(start)} bytes; download it again"
    if path.suffix.lower() == ".onnx":
        return "is an ONNX file, which sdnet cannot run; use the model's safetensors file"
    known = (description for magic, description in _OTHER_FILES.items() if text.startswith(magic))
    return next(known, "is not a model file: sdnet reads safetensors, GGUF and torch checkpoints (.ckpt, .pt, .bin)")
