"""An output that has stayed on its worker, so that it never crosses the link on its way to the next graph."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence

import numpy as np

from sdnet.context import Context
from sdnet.remote.work import Exchange
from sdnet.remote.worker_connection import WorkerConnection
from sdnet_proto.failures import ProtocolError
from sdnet_proto.framing import Assembler
from sdnet_proto.wire import messages

_numbers = itertools.count(1)


class KeptTensor:
    """It may be given in place of an array, as an input of the same size, to any graph on the same worker.

    The worker may lose it, and then a run or `fetch` raises LacksKept. Once this object is garbage, the next run on
    that worker frees the tensor.
    """

    def __init__(self, worker: WorkerConnection, shape: Sequence[int]) -> None:
        self.worker = worker
        self.shape = tuple(shape)
        self.number = next(_numbers)
        weakref.finalize(self, worker.work.dropped.append, self.number)

    def fetch(self, context: Context | None = None) -> np.ndarray:
        """Bring a copy here. This waits for a turn on the worker's device."""
        return self.worker.work.converse(context or Context(), self._fetch)

    def _fetch(self, exchange: Exchange) -> np.ndarray:
        call = messages.Call(kind=messages.Call.FETCH, kept_inputs={"kept": self.number})
        exchange.send([messages.Request(call=call)])
        assembler = Assembler({"kept": self.shape})
        while True:
            reply = exchange.receive()
            assembler.add(reply.frames)
            if reply.HasField("done"):
                break
        if not assembler.complete:
            raise ProtocolError(f"{self.worker.name} left out a part of a kept tensor")
        return assembler.tensors["kept"]
