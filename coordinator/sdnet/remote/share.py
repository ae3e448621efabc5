"""A run of one share of the tokens, which trades values with the other shares through this coordinator."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping

import numpy as np

from sdnet.context import Context
from sdnet.remote.connection import Interrupted
from sdnet.remote.errors import LinkBroke
from sdnet.remote.graph import Outputs, RemoteGraph, run_requests
from sdnet.remote.lane import Exchange
from sdnet_proto.failures import LacksGraph, LacksJob, ProtocolError, StartAgain
from sdnet_proto.framing import Assembler
from sdnet_proto.reports import MemoryReport
from sdnet_proto.wire import Message, messages, unpack


class ShareRun:
    """Under way until `close`. Frames pass through as they come and are not kept, so it cannot resume by itself."""

    def __init__(self, remote: RemoteGraph, inputs: Mapping[str, np.ndarray], job: Hashable, context: Context) -> None:
        self._remote, self._job, self._context = remote, job, context
        self._finished = False
        checked = remote._checked(inputs)
        remote._define(context)
        number, new = remote._job_number(job)
        call = messages.Call(kind=messages.Call.RUN, handle=remote._handle, job=number)
        self._exchange = Exchange(remote.worker.lanes, context)
        self._exchange.send(run_requests(call, remote.graph, checked, new))

    def offer(self, frame: Message) -> None:
        """A frame that a peer has sent. From any thread, without waiting."""
        if frame.name in self._remote.graph.received:
            self._exchange.send([messages.Request(frames=[frame])])

    def result(self, on_sent: Callable[[Message], None]) -> Outputs:
        """Raises StartAgain where all the shares must be run again."""
        remote, worker = self._remote, self._remote.worker
        try:
            return self._collect(on_sent)
        except Interrupted:
            worker.lanes.await_repair(lambda: self._context.cancellation.cancelled)
            raise LinkBroke(f"the connection to {worker.name} broke in the middle of a step") from None
        except (LacksGraph, LacksJob) as error:
            remote._defined &= isinstance(error, LacksJob)
            raise StartAgain(str(error)) from None

    def _collect(self, on_sent: Callable[[Message], None]) -> Outputs:
        graph, worker = self._remote.graph, self._remote.worker
        assembler = Assembler({name: shape for name, shape in graph.output_shapes.items() if name not in graph.sent})
        while True:
            reply = self._exchange.receive()
            for frame in reply.frames:
                if frame.name in graph.sent:
                    on_sent(frame)
                else:
                    assembler.add([frame])
            if reply.WhichOneof("kind") == "done":
                break
        if not assembler.complete:
            raise ProtocolError(f"{worker.name} left out some of the run's outputs")
        self._finished, worker.memory = True, unpack(MemoryReport, reply.done.memory)
        return Outputs(assembler.tensors, reply.done, worker.memory)

    def close(self) -> None:
        self._exchange.close()
        if not self._finished:  # the job's inputs may never have arrived
            self._remote.forget_job(self._job)
