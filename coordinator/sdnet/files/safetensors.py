"""The safetensors container: the length of a JSON header, the header, then the tensors' bytes."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, BinaryIO

from sdnet.files.errors import ModelError, damaged, quoted, truncated
from sdnet.files.tensors import (
    MAX_HEADER_BYTES,
    PLAIN,
    Encoding,
    Tensor,
    TensorFile,
    check_complete,
    check_count,
    checked_shape,
    is_count,
)
from sdnet_proto.sizes import format_size

_ENCODINGS: dict[str, Encoding] = {name.upper().replace("F8", "F8_"): encoding for name, encoding in PLAIN.items()}


def read_safetensors(path: Path, file: BinaryIO, size: int) -> TensorFile:
    length = int.from_bytes(file.read(8), "little")
    if length > MAX_HEADER_BYTES:
        raise damaged(
            path, f"its header claims {format_size(length)}, and the limit is {format_size(MAX_HEADER_BYTES)}"
        )
    if 8 + length > size:
        raise truncated(path, size, 8 + length)
    try:
        # Trainers have written metadata in other encodings, and padded with zeros.
        header = json.loads(file.read(length).rstrip(b"\0").decode(errors="replace"), strict=False)
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise damaged(path, "its header is not a JSON object")

    metadata = header.pop("__metadata__", None)
    check_count(path, len(header))
    tensors = {name: _tensor(path, name, entry, 8 + length) for name, entry in header.items()}
    check_complete(path, size, tensors)
    items = metadata.items() if isinstance(metadata, dict) else ()
    return TensorFile(path, tensors, {key: str(value) for key, value in items if isinstance(value, str | int | float)})


def _tensor(path: Path, name: str, entry: Any, data_start: int) -> Tensor:
    match entry:
        case {"dtype": str(dtype), "shape": shape, "data_offsets": [start, end]} if is_count(start) and is_count(end):
            if dtype not in _ENCODINGS:
                raise ModelError(
                    f"{path} stores {quoted(name)} as {quoted(dtype)}, which sdnet cannot read; "
                    "use a file in F32, F16, BF16 or FP8"
                )
            tensor = Tensor(path, _ENCODINGS[dtype], checked_shape(path, name, shape), data_start + start)
            if tensor.length == end - start:
                return tensor
    raise damaged(path, f"the entry for {quoted(name)} does not describe a tensor")
