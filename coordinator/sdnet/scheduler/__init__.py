"""The one queue of tasks, which are pictures and tiles, and the replicas that run them. It knows no model."""

from typing import Any

from sdnet.scheduler.losses import Notice
from sdnet.scheduler.pool import WorkerView

__all__ = ["Notice", "WorkerView"]


def __getattr__(name: str) -> Any:  # MOVED
    from importlib import import_module

    if name not in ("Scheduler", "Job", "Busy", "Snapshot"):
        raise AttributeError(name)
    return getattr(import_module("sdnet.jobs"), "JobQueue" if name == "Scheduler" else name)
