"""Reads a pickle as data. Nothing that it names is imported or called: a call becomes an `Invocation`.

`pickle.Unpickler` with a harmless `find_class` would run no code either, but a few bytes can make it allocate
gigabytes or hash a tuple for ever.
"""

from __future__ import annotations

import pickletools
import warnings
from dataclasses import dataclass, field
from typing import Any, BinaryIO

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
    """Says what is wrong with the pickle."""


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
    """Leaves `stream` just after the pickle. Sets become lists, and dictionaries keep text and number keys as text.

    `references` is given every reference in the pickle, even those under keys that are dropped.
    """
    machine = _Machine([] if references is None else references)
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # bad escapes in old-style strings
            for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
                if count > MAX_OPERATIONS:
                    raise PickleError(f"its pickle has more than {MAX_OPERATIONS:,} operations")
                machine.step(opcode.name, argument)
        return machine.stack.pop()
    except (ValueError, LookupError, OverflowError):
        raise PickleError("its pickle is malformed or cut short") from None


class _Machine:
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
    """From keys and values in turn."""
    pairs = zip(flat[::2], flat[1::2], strict=True)
    return [
        (str(key), value) for key, value in pairs if isinstance(key, str) or (type(key) is int and abs(key) < 1 << 64)
    ]
