"""Sends a graph's definition and weights to a worker. An upload that is cut off resumes where it stopped."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property

from sdnet.context import Context
from sdnet.remote.errors import changed_file
from sdnet.remote.work import Exchange
from sdnet.remote.worker_connection import WorkerConnection
from sdnet_proto.encoding import encode_graph, handle_of
from sdnet_proto.errors import GraphError, SdnetError
from sdnet_proto.failures import ProtocolError
from sdnet_proto.graph import Graph
from sdnet_proto.reports import LoadOptions
from sdnet_proto.sizes import KIB, MIB
from sdnet_proto.weights import FileSpan, Weight
from sdnet_proto.wire import FRAME_BYTES, Message, messages, printable

_LEAST_BYTES = 32 * KIB  # in a message
_MESSAGE_SECONDS = 0.1  # a message should take the link about this long
_TIMED_UPLOAD_BYTES = 16 * MIB  # a larger upload measures the link better than `WorkerClient.link` does


def _pieces(weight: Weight, offset: int, room: Callable[[], int]) -> Iterator[bytes]:
    """Read a weight in pieces of `room()` bytes. A file is not mapped, since one that shrank would kill the process."""
    location = weight.location
    size = weight.stored_bytes
    if location is None:
        raise GraphError(f"the weight {weight.digest[:12]} is not on this machine")
    if not isinstance(location, FileSpan):
        if len(location) != size:
            raise GraphError(f"the weight {weight.digest[:12]} has {len(location)} bytes, not {size}")
        while data := bytes(location[offset : offset + room()]):
            offset += len(data)
            yield data
        return
    try:
        with open(location.path, "rb") as file:
            file.seek(location.offset + offset)
            while length := min(room(), size - offset):
                offset += length
                if len(data := file.read(length)) < length:
                    raise changed_file(location.path)
                yield data
    except FileNotFoundError:
        raise changed_file(location.path) from None
    except OSError as error:
        raise SdnetError(f"cannot read {location.path}: {error.strerror}") from None


def _weight_requests(
    weights: Mapping[str, Weight], offsets: Mapping[str, int], on_sent: Callable[[int], None]
) -> Iterator[Message]:
    """The messages that carry each weight from its offset on. Small weights share a message.

    A worker keeps whole messages only, so they start small and grow with the link's rate: a link that is up for two
    seconds at a time must still carry some.
    """
    request = messages.Request()
    size = _LEAST_BYTES
    filled = sent = 0
    began = time.perf_counter()

    def room() -> int:
        return size - filled

    for digest, offset in offsets.items():
        for data in _pieces(weights[digest], offset, room):
            request.weights.pieces.add(digest=bytes.fromhex(digest), offset=offset, data=data)
            offset += len(data)
            filled += len(data)
            if not room():
                yield request
                on_sent(filled)
                sent += filled
                rate = sent / max(time.perf_counter() - began, 8 * _MESSAGE_SECONDS)
                size = min(max(int(rate * _MESSAGE_SECONDS), _LEAST_BYTES), FRAME_BYTES)
                request = messages.Request()
                filled = 0
    request.weights.last = True
    on_sent(filled)  # before the worker can answer
    yield request


class GraphUpload:
    """Defines one graph on one worker, and sends the weights that the worker asks for."""

    def __init__(self, worker: WorkerConnection, graph: Graph, options: LoadOptions, label: str, part: str) -> None:
        self._worker = worker
        self._graph = graph
        self._options = options
        self._label = printable(label, 200)
        self._part = printable(part, 200)
        self._total_bytes = 0  # of the unfinished upload, over all the connections that have carried it
        self._lacking_bytes = 0  # when it was last resumed

    @cached_property
    def _definition(self) -> bytes:
        return encode_graph(self._graph, self._options)

    @cached_property
    def handle(self) -> bytes:
        return handle_of(self._definition)

    def send(self, context: Context) -> None:
        """Raises LacksGraph if the weights that arrived do not match their hashes.

        A worker gets one upload at a time. That has the first module working soonest, and sends what two graphs share
        only once. A graph whose weights the worker already holds does not wait for its turn.
        """
        worker = self._worker
        stored = self._graph.stored
        if worker.process and not worker.process.share(stored.values()):
            raise worker.work.lose("its process ended")
        if worker.upload_lock.locked() and len(worker.held(stored)) == len(stored):
            worker.work.converse(context, self._send_definition)
            return
        with context.cancellation.holding(worker.upload_lock):
            worker.work.converse(context, self._send_definition)

    def _send_definition(self, exchange: Exchange) -> None:
        define = messages.Define(definition=self._definition, label=self._label, part=self._part)
        exchange.send([messages.Request(define=define)])
        reply = exchange.receive()
        if reply.WhichOneof("kind") == "wanted":
            self._send_weights(exchange, {piece.digest.hex(): piece.offset for piece in reply.wanted.pieces})
        exchange.note_left(self.handle, "upload", 0)

    def _send_weights(self, exchange: Exchange, offsets: dict[str, int]) -> None:
        worker = self._worker
        stored = self._graph.stored
        if not all(digest in stored and offset < stored[digest].stored_bytes for digest, offset in offsets.items()):
            raise ProtocolError(f"{worker.name} asked for a weight that the graph does not have")
        lacking = sum(stored[digest].stored_bytes - offset for digest, offset in offsets.items())
        # An upload has advanced by what the worker has kept, not by what was sent.
        exchange.note_left(self.handle, "upload", lacking)
        if lacking < self._lacking_bytes:
            worker.work.advanced()
        self._lacking_bytes = lacking
        total = self._total_bytes = max(self._total_bytes, lacking)
        done = total - lacking

        def on_sent(count: int) -> None:
            nonlocal done
            done += count
            exchange.count(weights_sent=count)
            if done < total:
                exchange.context.progress(worker.name, "upload", done, total)

        exchange.context.progress(worker.name, "upload", done, total)
        began = time.perf_counter()
        exchange.send(_weight_requests(stored, offsets, on_sent))
        exchange.receive()
        seconds = time.perf_counter() - began
        self._total_bytes = self._lacking_bytes = 0
        if lacking > _TIMED_UPLOAD_BYTES and seconds > 1:
            worker.upload_rate = lacking / seconds
        exchange.context.progress(worker.name, "upload", total, total)
