"""Runs a workload on workers: measuring them, loading ahead, running ahead, tiling and failover. It knows no model.

Locks are taken in this order, and a thread that holds one never waits for an earlier one:

1. `Planner._choosing`
2. `PlaceResolver._lock` or `Failover._lock`
3. `WarmGraph._lock`
4. in `sdnet.remote`: `RemoteGraph._define_lock`, `WorkerClient.upload_lock`, `RemoteRun._lock`, `Exchange._lock` and
   `Lanes._changed`

Every other lock here guards one table, and nothing else is locked while it is held.
"""

from sdnet.cluster.batch import Batch
from sdnet.cluster.cluster import Cluster
from sdnet.cluster.deferred import Deferred
from sdnet.cluster.lookahead import DenoiserCall, Lookahead, Upcoming
from sdnet.cluster.resolver import NoWorker
from sdnet.cluster.session import Session
from sdnet.planning import Place, Plan, parse_place

__all__ = [
    "Batch",
    "Cluster",
    "Deferred",
    "DenoiserCall",
    "Lookahead",
    "NoWorker",
    "Place",
    "Plan",
    "Session",
    "Upcoming",
    "parse_place",
]
