"""A TCP connection to a worker, which the watchdog may replace while calls are under way."""

from __future__ import annotations

from abc import ABC, abstractmethod

from sdnet_proto.channel import grpc


class Interrupted(Exception):
    """The connection failed or was replaced, and the worker is not lost. Make the call again."""


class Connection(ABC):
    """Times are in beats and not by the clock, so a coordinator that was suspended blames nobody."""

    def __init__(self, channel: grpc.Channel) -> None:
        self.channel = channel
        self.broken = False  # it has failed outright
        self.silence = 0.0  # since it last carried anything
        self.answers = 0  # messages from the worker
        self.replacements, self.stalled = 0, 0.0  # and the silence before them, since work last advanced

    def heard(self) -> None:
        self.silence, self.answers = 0.0, self.answers + 1

    def advanced(self) -> None:
        self.replacements, self.stalled = 0, 0.0

    @abstractmethod
    def tick(self, beats: float) -> None:
        """Count some time as silence, if an answer is due."""

    @abstractmethod
    def replace(self, channel: grpc.Channel) -> None:
        """Go on over `channel`, without waiting. Calls that were under way are made again."""
