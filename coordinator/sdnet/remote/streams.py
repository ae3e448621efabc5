"""A Work stream that stays open."""

from __future__ import annotations

import queue
from collections.abc import Iterable, Iterator
from typing import Any

from sdnet_proto.channel import grpc
from sdnet_proto.wire import SERVICE

_METHOD = f"/{SERVICE.full_name}/Work"


class StreamEnded(Exception):
    def __init__(self, code: grpc.StatusCode, details: str = "") -> None:
        self.code, self.details = code, details


class Stream:
    """gRPC's threads send whatever is queued, whether or not anyone is waiting for a reply."""

    def __init__(self, channel: grpc.Channel, headers: Any) -> None:
        self._outbox: queue.SimpleQueue[Iterable[bytes] | None] = queue.SimpleQueue()
        self._error: Exception | None = None
        self._call = channel.stream_stream(_METHOD)(self._requests(), metadata=headers)

    def _requests(self) -> Iterator[bytes]:
        """Each message is drawn only when the last has left, so an upload is read as the link takes it."""
        while (batch := self._outbox.get()) is not None:
            try:
                yield from batch
            except Exception as error:  # gRPC would log it, and hide it from the caller
                self._error = error
                self._call.cancel()
                return

    def send(self, requests: Iterable[bytes]) -> None:
        self._outbox.put(requests)

    def receive(self) -> bytes:
        try:
            return next(self._call)
        except StopIteration:
            raise StreamEnded(grpc.StatusCode.OK) from None
        except grpc.RpcError as error:
            raise self._error or StreamEnded(error.code(), error.details() or "") from None
        except ValueError:  # the channel was closed by another thread
            raise StreamEnded(grpc.StatusCode.CANCELLED) from None

    def cancel(self) -> None:
        self._call.cancel()

    def close(self) -> None:
        self._call.cancel()
        self._outbox.put(None)
