"""The errors that a coordinator raises about its workers."""

from sdnet_proto.errors import SdnetError
from sdnet_proto.failures import StartAgain

JOIN_REMEDY = "give this machine the worker's key"
JOIN_USAGE = "run `sdnet key` on the worker's machine, and then `sdnet join KEY` on this one"


class WorkerUnreachable(SdnetError):
    """No connection was made: nothing answers, or what answers has another key or protocol."""


class NoAnswer(WorkerUnreachable):
    """Nothing came back, not even a refusal, so the link may be down for a moment only."""


class OtherKey(WorkerUnreachable):
    """A worker answered, but its certificate is not from the key that was tried."""

    certificate = b""


class ProtocolMismatch(WorkerUnreachable):
    """A worker of this cluster speaks another version of the protocol."""


class LinkBroke(StartAgain):
    """A connection was replaced while it carried a share of the tokens."""


class WorkerLost(SdnetError):
    """A worker died, froze or was cut off. Its client stays lost; if the worker rejoins, it gets a new one."""

    def __init__(self, worker: str, reason: str = "the connection closed") -> None:
        super().__init__(f"lost the worker {worker}: {reason}")
        self.args = (worker, reason)  # which pickling passes back
        self.worker = worker
        self.reason = reason


def changed_file(path: object) -> SdnetError:
    return SdnetError(f"{path} was changed, moved or deleted while it was in use", remedy="load the model again")
