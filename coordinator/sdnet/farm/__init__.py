"""The farm: job files, the journal that lets a run resume, the manifest, and Ray."""

from sdnet.jobs import JobQueue as Scheduler  # noqa: F401 MOVED
from sdnet.jobs import Busy as Busy  # noqa: F401 MOVED
from sdnet.jobs import Job as Job  # noqa: F401 MOVED
from sdnet.scheduler.losses import Notice as Notice  # noqa: F401 MOVED
