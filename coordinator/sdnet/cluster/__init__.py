"""Runs a workload on workers: measuring them, loading ahead, running ahead, tiling and failover. It knows no model.

Locks are taken in this order, and a thread that holds one never waits for an earlier one:

1. `Planner._choosing`
2. `PlaceResolver._lock` or `Failover._lock`
3. `PlacedGraph._lock`
4. in `sdnet.remote`: `RemoteGraph._define_lock`, `WorkerClient.upload_lock`, `RemoteRun._lock`, `Exchange._lock` and
   `WorkConnection._changed`

Every other lock here guards one table, and nothing else is locked while it is held.
"""

from sdnet.cluster.cluster import Cluster
from sdnet.cluster.failover import FailoverLog
from sdnet.cluster.lookahead import Deferred, DenoiserCall, Lookahead, Upcoming
from sdnet.cluster.planner import Assignment, PlanRequest
from sdnet.cluster.report import ClusterReport
from sdnet.cluster.resolver import NoWorker
from sdnet.cluster.session import Session
from sdnet.planning import Place, Plan, parse_place

__all__ = [
    "Assignment",
    "Cluster",
    "ClusterReport",
    "Deferred",
    "DenoiserCall",
    "FailoverLog",
    "Lookahead",
    "NoWorker",
    "Place",
    "Plan",
    "PlanRequest",
    "Session",
    "Upcoming",
    "parse_place",
]
