"""Errors whose text is meant for the user. Any other exception is a bug and keeps its traceback."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TypeVar

from sdnet_proto.sizes import format_size

# What no message may hold: control characters but the newline, and those that turn the direction of text.
UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class Flag:
    """An option that a message names. The command line writes `--init-img`, and the page writes its own label."""

    name: str  # the option's field, such as "init_img"

    def __str__(self) -> str:
        return "--" + self.name.replace("_", "-")


@dataclass(frozen=True)
class Problem:
    """An error or a warning as data, so that each front end can word it without rewriting English.

    The text of `cause` and `remedy` never spells out a flag. Only `usage` does, and the page leaves that out.
    """

    cause: tuple[str | Flag, ...]  # to be joined
    field: str = ""  # the option that is at fault, if one is
    remedy: str = ""  # what anybody can do about it
    usage: str = ""  # the remedy for somebody at a terminal, who sees it in place of `remedy`

    @classmethod
    def of(cls, *cause: str | Flag, field: str = "", remedy: str = "", usage: str = "") -> Problem:
        """Without `field`, the first option that the cause names is the one at fault."""
        named = (part.name for part in cause if isinstance(part, Flag))
        return cls(cause, field or next(named, ""), remedy, usage)

    def __str__(self) -> str:
        cause, advice = "".join(map(str, self.cause)), self.usage or self.remedy
        return f"{cause}; {advice}" if advice else cause


class SdnetError(Exception):
    """Names the cause and, where there is one, the remedy. The arguments are those of `Problem`."""

    worker = ""  # the name of the worker that it came from or is about, if any

    def __init__(self, *cause: str | Flag, field: str = "", remedy: str = "", usage: str = "") -> None:
        super().__init__(*cause)
        self.problem = Problem.of(*cause, field=field, remedy=remedy, usage=usage)

    def __str__(self) -> str:
        return str(self.problem)


_Error = TypeVar("_Error", bound=SdnetError)


def error_from(kind: type[_Error], problem: Problem, *prefix: str | Flag, field: str = "") -> _Error:
    """An error of this class with the problem's cause and advice.

    `prefix` is put before the cause. `field`, if it is given, replaces the option that is at fault.
    """
    return kind(*prefix, *problem.cause, field=field or problem.field, remedy=problem.remedy, usage=problem.usage)


class GraphError(SdnetError):
    """A graph or weight breaks a shape rule or a limit."""


class DeviceError(SdnetError):
    """A device is absent, or cannot compute a right result."""


class Cancelled(SdnetError):
    """The work was stopped on request."""

    def __init__(self, message: str = "cancelled") -> None:
        super().__init__(message)


class DoesNotFit(SdnetError):
    """Even the leanest way to run a graph needs more memory, or a larger buffer, than the device has."""

    def __init__(self, what: str, needed: int, available: int) -> None:
        super().__init__(f"{what} needs {format_size(needed)}, but there is {format_size(available)}")
        self.args = (what, needed, available)  # which pickling passes back
        self.what, self.needed, self.available = what, needed, available
