"""Reads what `torch.save` writes (.ckpt, .pt, .pth, .bin): a pickle and the storages that it points at.

The pickle is read as data. Nothing that it names is imported or called, and a call becomes an `Invocation`.
`pickle.Unpickler` with a harmless `find_class` would run no code either, but a few bytes can make it allocate gigabytes
or hash a tuple for ever.
"""

from __future__ import annotations

import io
import pickletools
import re
import struct
import warnings
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from sdnet.files.archives import ZIP_ERRORS
from sdnet.files.errors import ModelError, damaged, quoted, truncated
from sdnet.files.tensors import (
    MAX_HEADER_BYTES,
    MAX_NAME_LENGTH,
    PLAIN,
    Encoding,
    StoredTensor,
    TensorFile,
    check_complete,
    check_count,
    checked_shape,
    is_count,
)
from sdnet.files.unsupported import unsupported
from sdnet_proto.sizes import format_size

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
MAX_NESTING = 32

# The key is the name of a storage's class, or of a dtype that is too new to have one.
_ENCODINGS = {
    name: PLAIN[plain]
    for name, plain in {
        "DoubleStorage": "f64",
        "FloatStorage": "f32",
        "HalfStorage": "f16",
        "BFloat16Storage": "bf16",
        "LongStorage": "i64",
        "IntStorage": "i32",
        "ShortStorage": "i16",
        "CharStorage": "i8",
        "ByteStorage": "u8",
        "BoolStorage": "bool",
        "UntypedStorage": "u8",
        "float8_e4m3fn": "f8e4m3",
        "float8_e5m2": "f8e5m2",
    }.items()
}
_QUANTISER = re.compile(r"(torchao|(optimum\.)?quanto)\.")
_MODULE_FIELDS = ("_parameters", "_buffers", "_modules")

MAX_OPERATIONS = 1_000_000  # a tensor takes about 30

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_LITERALS = frozenset(
    {
        *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
        *("STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "BINUNICODE8", "SHORT_BINUNICODE"),
        *("BINBYTES", "BINBYTES8", "SHORT_BINBYTES", "BYTEARRAY8"),
    }
)


class PickleError(Exception):
    """A pickle is malformed. The message says how."""


@dataclass(frozen=True)
class Global:
    module: str
    name: str


@dataclass(frozen=True, eq=False)
class Persistent:
    """A reference to data outside the pickle."""

    identifier: Any


@dataclass(eq=False)
class Invocation:
    """The object that a call would have made, with what the pickle then put into it."""

    function: Any
    arguments: Any
    state: Any = None
    items: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.function.name if isinstance(self.function, Global) else ""


def unpickle(stream: BinaryIO, references: list[Persistent] | None = None) -> Any:
    """Read one pickle from `stream`. Sets become lists, and dictionaries keep only text and number keys, as text.

    `references` is given every reference in the pickle, even those under keys that are dropped.
    """
    machine = _PickleMachine([] if references is None else references)
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # bad escapes in old-style strings
            for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
                if count > MAX_OPERATIONS:
                    raise PickleError(f"its pickle has more than {MAX_OPERATIONS:,} operations")
                machine.step(opcode.name, argument)
        return machine.stack.pop()
    except (ValueError, LookupError, OverflowError):
        raise PickleError("its pickle is malformed or cut short") from None


class _PickleMachine:
    def __init__(self, references: list[Persistent]) -> None:
        self._references = references
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[str, Any] = {}  # by text, as numbers can be chosen to collide

    def step(self, name: str, argument: Any) -> None:
        stack = self.stack
        if name in _LITERALS:
            stack.append(argument)
        elif name in ("BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"):
            self._memo[str(len(self._memo) if argument is None else argument)] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET", "GET"):
            stack.append(self._memo[str(argument)])
        elif name == "MARK":
            self._marks.append(len(stack))
        elif name in _TUPLES:
            stack.append(tuple(self._take(_TUPLES[name])))
        elif name in _CONSTANTS:
            stack.append(_CONSTANTS[name])
        else:
            self._build(name, argument)

    def _build(self, name: str, argument: Any) -> None:
        stack = self.stack
        match name:
            case "TUPLE":
                stack.append(tuple(self._take_marked()))
            case "REDUCE" | "NEWOBJ":
                stack.append(Invocation(*self._take(2)))
            case "BINPERSID":
                stack.append(Persistent(stack.pop()))
                self._references.append(stack[-1])
            case "EMPTY_DICT":
                stack.append({})
            case "EMPTY_LIST" | "EMPTY_SET":
                stack.append([])
            case "LIST" | "FROZENSET":
                stack.append(self._take_marked())
            case "DICT":
                stack.append(dict(_text_keyed(self._take_marked())))
            case "SETITEM" | "SETITEMS":
                pairs = _text_keyed(self._take(2) if name == "SETITEM" else self._take_marked())
                target = stack[-1].items if isinstance(stack[-1], Invocation) else stack[-1]
                if isinstance(target, dict):
                    target.update(pairs)
            case "APPEND" | "APPENDS" | "ADDITEMS":
                values = self._take(1) if name == "APPEND" else self._take_marked()
                if isinstance(stack[-1], list):
                    stack[-1].extend(values)
            case "GLOBAL":
                module, _, attribute = argument.partition(" ")
                stack.append(Global(module, attribute))
            case "STACK_GLOBAL":
                stack.append(Global(*(part if isinstance(part, str) else "" for part in self._take(2))))
            case "BUILD":
                state = stack.pop()
                if isinstance(stack[-1], Invocation):
                    stack[-1].state = state
            case "NEWOBJ_EX":
                stack.append(Invocation(*self._take(3)[:2]))
            case "INST" | "OBJ":
                stack.append(Invocation(None, self._take_marked()))
            case "DUP":
                stack.append(stack[-1])
            case "POP":
                stack.pop()
            case "POP_MARK":
                self._take_marked()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise PickleError(f"its pickle uses {name}, which torch never writes")

    def _take(self, count: int) -> list[Any]:
        if not 0 <= count <= len(self.stack):
            raise IndexError
        start = len(self.stack) - count
        values = self.stack[start:]
        del self.stack[start:]
        return values

    def _take_marked(self) -> list[Any]:
        return self._take(len(self.stack) - self._marks.pop())


def _text_keyed(flat: list[Any]) -> list[tuple[str, Any]]:
    """Pair up a list in which keys and values alternate."""
    pairs = zip(flat[::2], flat[1::2], strict=True)
    return [
        (str(key), value) for key, value in pairs if isinstance(key, str) or (type(key) is int and abs(key) < 1 << 64)
    ]


class _Storage(NamedTuple):
    offset: int
    length: int
    member: str = ""


def read_zip_checkpoint(path: Path, file: BinaryIO, size: int) -> TensorFile:
    try:
        archive = zipfile.ZipFile(file)
    except (*ZIP_ERRORS, OSError):
        raise ModelError(
            f"{path} is truncated or damaged: its archive has no index", remedy="download it again"
        ) from None
    entries = {entry.filename: entry for entry in archive.infolist()}
    pickle_name = next((name for name in entries if name.rpartition("/")[2] == "data.pkl"), None)
    if pickle_name is None:
        raise ModelError(f"{path} is a zip archive, not a model", remedy="unpack it and give the model inside")
    if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in entries.values()):
        raise damaged(path, "its archive is compressed in a way that torch does not read either")
    if entries[pickle_name].file_size > MAX_HEADER_BYTES:
        raise damaged(path, f"its pickle is larger than the limit of {format_size(MAX_HEADER_BYTES)}")
    folder = pickle_name.removesuffix("data.pkl")

    def read(name: str) -> bytes:
        with archive.open(name) as entry:
            return entry.read(MAX_HEADER_BYTES)

    def storage(key: str) -> _Storage:
        entry = entries[f"{folder}data/{key}"]
        if entry.compress_type != zipfile.ZIP_STORED:
            return _Storage(0, entry.file_size, entry.filename)
        file.seek(entry.header_offset + 26)  # the local header's own name and padding lengths
        return _Storage(entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4))), entry.file_size)

    try:
        if f"{folder}byteorder" in entries and read(f"{folder}byteorder") == b"big":
            raise ModelError(f"{path} was saved on a big-endian machine", remedy="save it again as safetensors")
        return _collect(path, size, unpickle(io.BytesIO(read(pickle_name))), storage)
    except PickleError as problem:
        raise damaged(path, str(problem)) from None
    except (*ZIP_ERRORS, OSError, struct.error):
        raise damaged(path, "a part of its archive is missing or cannot be unpacked") from None


def read_legacy_checkpoint(path: Path, file: BinaryIO, size: int) -> TensorFile:
    """torch's format without a zip file has five pickles, and then each storage after its count of values."""
    stream = io.BytesIO(file.read(MAX_HEADER_BYTES))
    references: list[Persistent] = []
    try:
        if unpickle(stream) != LEGACY_MAGIC:
            raise ModelError(f"{path} is a Python pickle, but not one that torch saved")
        _version, _machine, root, keys = (unpickle(stream, references) for _ in range(4))
    except PickleError as problem:
        raise damaged(path, str(problem)) from None
    if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys):
        raise damaged(path, "it does not list its storages")
    check_count(path, len(keys))

    item_bytes = _item_bytes(references)
    storages: dict[str, _Storage] = {}
    position = stream.tell()
    for key in keys:
        if key not in item_bytes:
            break  # those after it cannot be found, which matters only if a tensor needs one
        if position + 8 > size:
            raise truncated(path, size, position + 8)
        file.seek(position)
        storages[key] = _Storage(position + 8, int.from_bytes(file.read(8), "little") * item_bytes[key])
        position += 8 + storages[key].length
    try:
        return _collect(path, size, root, storages.__getitem__)
    except KeyError:
        raise damaged(path, "a tensor's storage is missing") from None


def _item_bytes(references: list[Persistent]) -> dict[str, int]:
    found = {}
    for reference in references:
        match reference.identifier:
            case ("storage", Global(_, kind), str(key), *_) if kind in _ENCODINGS:
                found[key] = _ENCODINGS[kind].block_bytes
    return found


def _collect(path: Path, size: int, root: Any, storage: Callable[[str], _Storage]) -> TensorFile:
    """Gather the tensors, joining nested names with dots. Plain values at the top become metadata."""
    top = _children(root)
    state = _children(top.get("state_dict"))
    if state:  # optimiser state and callbacks lie beside it
        root = {name: value for name, value in top.items() if _as_tensor(value)} | state

    tensors: dict[str, StoredTensor] = {}
    seen: set[int] = set()
    visits = 0

    def visit(name: str, value: Any, depth: int) -> None:
        nonlocal visits
        if visits > MAX_OPERATIONS or len(name) > MAX_NAME_LENGTH:
            raise damaged(path, "its contents are nested beyond reason")
        if quantisation := _quantisation_of(value):
            raise unsupported(path, quantisation)
        if call := _as_tensor(value):
            if tensor := _tensor(path, name, call, storage):
                tensors[name] = tensor
                check_count(path, len(tensors))
        elif depth < MAX_NESTING and id(value) not in seen:
            seen.add(id(value))
            visits += len(children := _children(value))
            for key, child in children.items():
                if isinstance(child, Invocation | dict | list | tuple):
                    child_name = f"{name}.{key}" if name else key
                    visit(name if key in _MODULE_FIELDS else child_name, child, depth + 1)

    visit("", root, 0)
    check_complete(path, size, tensors)
    plain = {name: value for name, value in (top | state).items() if isinstance(value, str | float | bool)}
    return TensorFile(path, tensors, {name: str(value) for name, value in plain.items()})


def _children(value: Any) -> dict[str, Any]:
    match value:
        case dict():
            return value
        case list() | tuple():
            return {str(index): child for index, child in enumerate(value)}
        case Invocation(Global(_, "OrderedDict"), [list(pairs)]):  # as Python 2 wrote it
            return dict(_pair(index, pair) for index, pair in enumerate(pairs))
        case Invocation():
            return value.items or (value.state if isinstance(value.state, dict) else {})
    return {}


def _pair(index: int, pair: Any) -> tuple[str, Any]:
    match pair:
        case [str(key), value]:
            return key, value
    return str(index), None


def _quantisation_of(value: Any) -> str:
    """Name a tensor subclass that holds quantised values. Any other value gives an empty string."""
    match value:
        case Invocation(Global(_, "_rebuild_from_type_v2"), [_, Global(module, name), *_]) if _QUANTISER.match(module):
            return f"a pickle of {quoted(f'{module}.{name}')}"
        case Invocation(Global(_, "_rebuild_qtensor")):
            return "torch's own qint8"
    return ""


def _as_tensor(value: Any) -> Invocation | None:
    """Return the call that rebuilds a tensor, which may be wrapped in a parameter or a subclass."""
    for _ in range(4):
        match value:
            case Invocation(Global("torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2" | "_rebuild_tensor_v3")):
                return value
            case Invocation(Global(_, "_rebuild_parameter" | "_rebuild_parameter_with_state"), [inner, *_]):
                value = inner
            case Invocation(Global(_, "_rebuild_from_type" | "_rebuild_from_type_v2"), [function, _, arguments, *_]):
                value = Invocation(function, arguments)
            case _:
                break
    return None


def _tensor(path: Path, name: str, call: Invocation, storage: Callable[[str], _Storage]) -> StoredTensor | None:
    """Return None for a type that holds no weights, such as a complex one."""
    encoding: Encoding | None
    match call.arguments:
        case [Persistent(("storage", Global(_, kind), str(key), *_)), start, dims, steps, *rest] if is_count(start):
            if call.name == "_rebuild_tensor_v3" and len(rest) > 2 and isinstance(rest[2], Global):
                kind = rest[2].name
            if (encoding := _ENCODINGS.get(kind)) is None:
                return None
            shape, strides = checked_shape(path, name, dims), checked_shape(path, name, steps)
            place = storage(key)
            skipped = start * encoding.block_bytes
            if len(shape) == len(strides):
                tensor = StoredTensor(path, encoding, shape, place.offset + skipped, member=place.member)
                tensor = tensor.with_strides(shape, strides)
                if skipped + tensor.length <= place.length:
                    return tensor
    raise damaged(path, f"the tensor {quoted(name)} does not lie within its storage")
