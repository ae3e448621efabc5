"""Errors that cross the wire as themselves."""

from __future__ import annotations

from sdnet_proto.errors import Cancelled, DeviceError, DoesNotFit, GraphError, SdnetError
from sdnet_proto.wire import Message, messages, printable

_LARGEST = (1 << 63) - 1


class ProtocolError(SdnetError):
    """A message is malformed or out of turn."""


class WorkerBusy(SdnetError):
    """A worker's queue is full."""


class CacheFull(SdnetError):
    """A worker's disk, or the limit on its cache, cannot take the weights."""


class LacksGraph(SdnetError):
    """The worker has forgotten a graph or lost one of its weights. Defining it again mends that."""


class LacksJob(SdnetError):
    """The worker has forgotten a job's inputs. Sending them again mends that."""


class StartAgain(SdnetError):
    """A share of a step has lost what its peers sent it. Starting all the shares again mends that."""


_KINDS = {
    kind.__name__: kind
    for kind in (
        *(Cancelled, DeviceError, GraphError),
        *(ProtocolError, WorkerBusy, CacheFull, LacksGraph, LacksJob, StartAgain),
    )
}


def to_failure(error: SdnetError) -> Message:
    if isinstance(error, DoesNotFit):
        needed, available = (min(int(size), _LARGEST) for size in (error.needed, error.available))
        return messages.Failure(kind="DoesNotFit", text=printable(error.what), needed=needed, available=available)
    kind = next((name for name, known in _KINDS.items() if isinstance(error, known)), "")
    return messages.Failure(kind=kind, text=printable(str(error)))


def from_failure(failure: Message, worker: str) -> SdnetError:
    text = printable(failure.text)
    error = (
        DoesNotFit(text, failure.needed, failure.available)
        if failure.kind == "DoesNotFit"
        else _KINDS.get(failure.kind, SdnetError)(f"{worker}: {text}")
    )
    error.worker = worker
    return error
