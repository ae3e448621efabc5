from sdnet.jobs import JobQueue as Scheduler  # noqa: F401 MOVED
from sdnet.jobs import Busy as Busy  # noqa: F401 MOVED
