"""Runs graphs on one back end: fusion, bands, probes, memory plans and pacing."""

from sdnet_kernels.engine.engine import Engine

__all__ = ["Engine"]
