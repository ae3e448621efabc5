"""The ways in which a worker can be out of reach."""

from sdnet_proto.errors import SdnetError
from sdnet_proto.failures import StartAgain


class WorkerUnreachable(SdnetError):
    """No connection was made: nothing answers, or what answers has another key or protocol."""


class NoAnswer(WorkerUnreachable):
    """Nothing came back, not even a refusal, so the link may be down for a moment only."""


class OtherKey(WorkerUnreachable):
    """A worker answered, but its certificate is not from the key that was tried."""

    def __init__(self, message: str, certificate: bytes = b"") -> None:
        super().__init__(message)
        self.certificate = certificate


class LinkBroke(StartAgain):
    """A connection was replaced while it carried a share of the tokens."""


class WorkerLost(SdnetError):
    """A worker died, froze or was cut off. Its client stays lost; if the worker rejoins, it gets a new one."""

    def __init__(self, worker: str, reason: str = "the connection closed") -> None:
        super().__init__(f"lost the worker {worker}: {reason}")
        self.args = (worker, reason)  # which pickling passes back
        self.worker, self.reason = worker, reason
