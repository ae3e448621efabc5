"""Rewrites an ONNX file that declares one size of picture, so that ONNX Runtime runs it at any size.

The `onnx` package is large, so this edits the few fields of the protocol buffer itself.
"""

from __future__ import annotations

from collections.abc import Iterator

# The numbers of the fields in onnx.proto, by message.
_MODEL_GRAPH = 7
_GRAPH_INPUT, _GRAPH_OUTPUT, _GRAPH_VALUE_INFO = 11, 12, 13
_VALUE_TYPE = 2
_TYPE_TENSOR = 1
_TENSOR_SHAPE = 2

_VARINT, _LENGTH_PREFIXED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type


def with_free_size(model: bytes) -> bytes:
    """The model without the shapes that it declares for its inputs, its outputs and the values between them."""
    for declared in (_GRAPH_INPUT, _GRAPH_OUTPUT):
        model = _without(model, _MODEL_GRAPH, declared, _VALUE_TYPE, _TYPE_TENSOR, _TENSOR_SHAPE)
    return _without(model, _MODEL_GRAPH, _GRAPH_VALUE_INFO)


def _without(message: bytes, number: int, *inner: int) -> bytes:
    """Remove every field at the end of this path of field numbers."""
    kept = []
    for own_number, field, payload in _fields(message):
        if own_number != number:
            kept.append(field)
        elif inner:
            payload = _without(payload, *inner)
            kept += [_varint(number << 3 | _LENGTH_PREFIXED), _varint(len(payload)), payload]
    return b"".join(kept)


def _fields(message: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    """Yield each field's number, all its bytes, and those after its key and its length."""
    start = 0
    while start < len(message):
        key, position = _read_varint(message, start)
        wire_type = key & 7
        if wire_type == _LENGTH_PREFIXED:
            length, position = _read_varint(message, position)
            end = position + length
        elif wire_type == _VARINT:
            _, end = _read_varint(message, position)
        else:
            end = position + _FIXED_BYTES[wire_type]
        yield key >> 3, message[start:end], message[position:end]
        start = end


def _read_varint(data: bytes, position: int) -> tuple[int, int]:
    """Return the number, and the position after it."""
    value = shift = 0
    while True:
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return value, position


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
