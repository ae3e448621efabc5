"""The ways in which a worker can be out of reach."""

from sdnet_proto.errors import SdnetError


class WorkerUnreachable(SdnetError):
    """No connection was made: nothing answers, or what answers has another key or protocol."""


class NoAnswer(WorkerUnreachable):
    """Nothing came back, not even a refusal, so the link may be down for a moment only."""


class WorkerLost(SdnetError):
    """A worker died, froze or was cut off. Its client stays lost; if the worker rejoins, it gets a new one."""

    def __init__(self, worker: str, reason: str = "the connection closed") -> None:
        super().__init__(worker, reason)
        self.worker, self.reason = worker, reason

    def __str__(self) -> str:
        return f"lost the worker {self.worker}: {self.reason}"
