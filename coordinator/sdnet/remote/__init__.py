"""Workers as a coordinator sees them. Everything here blocks, and is safe to use from several threads."""

from sdnet.remote.calls import CancelToken, RemoteEvents, Traffic
from sdnet.remote.client import Link, WorkerClient, WorkerStatus
from sdnet.remote.errors import WorkerLost, WorkerUnreachable
from sdnet.remote.graph import Outputs, RemoteGraph, RemoteRun
from sdnet.remote.roster import Roster
from sdnet_proto.failures import CacheFull, WorkerBusy

__all__ = [
    "CacheFull",
    "CancelToken",
    "Link",
    "Outputs",
    "RemoteEvents",
    "RemoteGraph",
    "RemoteRun",
    "Roster",
    "Traffic",
    "WorkerBusy",
    "WorkerClient",
    "WorkerLost",
    "WorkerStatus",
    "WorkerUnreachable",
]
