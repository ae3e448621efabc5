"""Runs the networks of a picture on workers: planning, splitting, failover and tiling."""

from sdnet.cluster.cluster import Cluster
from sdnet.cluster.deferred import Deferred
from sdnet.cluster.directory import NoWorker
from sdnet.cluster.events import Events
from sdnet.cluster.lookahead import Call, Lookahead, Upcoming
from sdnet.cluster.place import Place, parse_place
from sdnet.cluster.planner import Plan
from sdnet.cluster.session import Session
from sdnet.cluster.trace import Trace
from sdnet.cluster.workload import Conditioning, EncodedText, Pass, Workload

__all__ = [
    "Call",
    "Cluster",
    "Conditioning",
    "Deferred",
    "EncodedText",
    "Events",
    "Lookahead",
    "NoWorker",
    "Pass",
    "Place",
    "Plan",
    "Session",
    "Trace",
    "Upcoming",
    "Workload",
    "parse_place",
]
