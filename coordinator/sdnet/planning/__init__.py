"""Pure functions from a workload and measured devices to a plan. Nothing here talks to a worker or knows a model."""

from sdnet.planning.place import Place, Placement, parse_place
from sdnet.planning.search import Plan

__all__ = ["Place", "Placement", "Plan", "parse_place"]
