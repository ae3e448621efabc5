"""Many pictures over all workers: the scheduler, and the journal that lets a batch resume."""

from sdnet.farm.job import Job
from sdnet.farm.losses import Notice
from sdnet.farm.scheduler import Busy, Scheduler
from sdnet.farm.snapshot import Snapshot, WorkerView

__all__ = ["Busy", "Job", "Notice", "Scheduler", "Snapshot", "WorkerView"]
