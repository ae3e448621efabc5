"""Workers as a coordinator sees them. Everything here blocks, and is safe to use from several threads."""

from sdnet.remote.client import Link, WorkerClient, WorkerStatus
from sdnet.remote.errors import LinkBroke, WorkerLost, WorkerUnreachable
from sdnet.remote.graph import Outputs, RemoteGraph, RemoteRun, ShareRun
from sdnet.remote.kept import KeptTensor
from sdnet.remote.roster import Roster
from sdnet_proto.failures import CacheFull, LacksKept, StartAgain, WorkerBusy

__all__ = [
    "CacheFull",
    "KeptTensor",
    "LacksKept",
    "Link",
    "LinkBroke",
    "Outputs",
    "RemoteGraph",
    "RemoteRun",
    "Roster",
    "ShareRun",
    "StartAgain",
    "WorkerBusy",
    "WorkerClient",
    "WorkerLost",
    "WorkerStatus",
    "WorkerUnreachable",
]
