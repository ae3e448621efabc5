"""A run that computes a share of the tokens, and trades values with its peers through the coordinator."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from sdnet_proto.failures import StartAgain
from sdnet_proto.framing import framed
from sdnet_proto.wire import Message, messages


class Share:
    """Nothing is kept of what it trades, so when the device begins a run again, all the peers must."""

    def __init__(self, send: Callable[[Message], None]) -> None:
        self.peers_run = False  # it is past its first exchange, so every peer has its own device
        self._send = send
        self._sender = ThreadPoolExecutor(1, "sender")  # so that a slow link does not hold up the device
        self._traded: set[str] = set()
        self._has_received = False

    def _trade(self, name: str) -> None:
        if name in self._traded:
            raise StartAgain("the device had to begin its share of the step again")
        self._traded.add(name)

    def send(self, name: str, tensor: np.ndarray) -> None:
        self._trade(name)
        self.peers_run = self._has_received
        self._sender.submit(self._send_frames, name, tensor)

    def _send_frames(self, name: str, tensor: np.ndarray) -> None:
        for reply in framed(messages.Reply, {name: tensor}):
            self._send(reply)

    def note_received(self, name: str) -> None:
        self._trade(name)
        self._has_received = True

    def finish(self) -> None:
        """Waits until all that it sends has left."""
        self._sender.shutdown()
