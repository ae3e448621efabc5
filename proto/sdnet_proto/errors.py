"""Errors whose text is meant for the user. Any other exception is a bug and keeps its traceback."""

import re

from sdnet_proto.sizes import format_size

# What no message may hold: control characters but the newline, and those that turn the direction of text.
UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class SdnetError(Exception):
    """Names the cause and, where there is one, the remedy."""

    worker = ""  # the name of the worker that it came from or is about, if any


class GraphError(SdnetError):
    """A graph or weight breaks a shape rule or a limit."""


class Unsupported(GraphError):
    """A graph needs a feature that a worker is too old to have."""


class DeviceError(SdnetError):
    """A device is absent, or cannot compute a right result."""


class Cancelled(SdnetError):
    """The work was stopped on request."""

    def __init__(self, message: str = "cancelled") -> None:
        super().__init__(message)


class DoesNotFit(SdnetError):
    """Even the leanest way to run a graph needs more memory, or a larger buffer, than the device has."""

    def __init__(self, what: str, needed: int, available: int) -> None:
        super().__init__(what, needed, available)
        self.what, self.needed, self.available = what, needed, available

    def __str__(self) -> str:
        return f"{self.what} needs {format_size(self.needed)}, but there is {format_size(self.available)}"
