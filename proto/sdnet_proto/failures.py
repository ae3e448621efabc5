"""The errors that a worker can send to a coordinator. They keep their class, cause and advice on the way."""

from __future__ import annotations

from sdnet_proto.errors import Cancelled, DeviceError, DoesNotFit, Flag, GraphError, Problem, SdnetError, error_from
from sdnet_proto.wire import MAX_NAME, Message, messages, printable

_MAX_INT64 = (1 << 63) - 1
_MAX_CAUSE_PARTS = 32


class ProtocolError(SdnetError):
    """A message is malformed or out of turn."""


class WorkerBusy(SdnetError):
    """A worker's queue is full."""


class CacheFull(SdnetError):
    """A worker's disk, or the limit on its cache, cannot take the weights."""


class LacksGraph(SdnetError):
    """The worker has forgotten a graph or lost one of its weights. The coordinator then defines it again."""


class LacksJob(SdnetError):
    """The worker has forgotten a job's inputs. The coordinator then sends them again."""


class LacksKept(SdnetError):
    """The worker no longer has a tensor that it kept. The coordinator must then compute it again."""


class StartAgain(SdnetError):
    """A share of a step has lost what its peers sent it. The coordinator then starts all the shares again."""


_ERROR_CLASSES = (
    DeviceError,
    GraphError,
    ProtocolError,
    WorkerBusy,
    CacheFull,
    LacksGraph,
    LacksJob,
    LacksKept,
    StartAgain,
)
_BY_NAME = {kind.__name__: kind for kind in _ERROR_CLASSES}


def portable(error: SdnetError) -> SdnetError:
    """The same error in the nearest class that every process knows, even one that has not imported the kernels."""
    if isinstance(error, DoesNotFit):
        return DoesNotFit(error.what, error.needed, error.available)
    if isinstance(error, Cancelled):
        return Cancelled(str(error))
    kind = next((kind for kind in _ERROR_CLASSES if isinstance(error, kind)), SdnetError)
    return error_from(kind, error.problem)


def to_failure(error: SdnetError) -> Message:
    failure = messages.Failure(kind=type(portable(error)).__name__)
    if isinstance(error, DoesNotFit):
        failure.cause.add(text=printable(error.what))
        failure.needed = min(int(error.needed), _MAX_INT64)
        failure.available = min(int(error.available), _MAX_INT64)
        return failure
    for part in error.problem.cause:
        if isinstance(part, Flag):
            failure.cause.add(flag=part.name)
        else:
            failure.cause.add(text=printable(str(part)))
    failure.field = error.problem.field
    failure.remedy = printable(error.problem.remedy)
    failure.usage = printable(error.problem.usage)
    return failure


def problem_in(failure: Message) -> Problem:
    """The text comes from another machine, so it is shortened and stripped of control characters."""
    cause = tuple(
        Flag(printable(part.flag, MAX_NAME)) if part.HasField("flag") else printable(part.text)
        for part in failure.cause[:_MAX_CAUSE_PARTS]
    )
    return Problem(cause, printable(failure.field, MAX_NAME), printable(failure.remedy), printable(failure.usage))


def from_failure(failure: Message, worker: str) -> SdnetError:
    problem = problem_in(failure)
    error: SdnetError
    if failure.kind == "DoesNotFit":
        error = DoesNotFit(str(problem), failure.needed, failure.available)
    elif failure.kind == "Cancelled":
        error = Cancelled(f"{worker}: {problem}")
    else:
        error = error_from(_BY_NAME.get(failure.kind, SdnetError), problem, f"{worker}: ")
    error.worker = worker
    return error
