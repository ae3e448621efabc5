"""Runs the networks of a picture on workers: planning, splitting, failover and tiling."""

from sdnet.cluster.cluster import Cluster
from sdnet.cluster.directory import NoWorker
from sdnet.cluster.events import Events
from sdnet.cluster.place import Place, parse_place
from sdnet.cluster.planner import Plan
from sdnet.cluster.session import Session
from sdnet.cluster.trace import Trace
from sdnet.cluster.workload import Conditioning, EncodedText, Pass, Workload

__all__ = [
    "Cluster",
    "Conditioning",
    "EncodedText",
    "Events",
    "NoWorker",
    "Pass",
    "Place",
    "Plan",
    "Session",
    "Trace",
    "Workload",
    "parse_place",
]
