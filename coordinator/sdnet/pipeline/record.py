from sdnet.records.record import PICTURES as PICTURES  # noqa: F401 MOVED
from sdnet.records.record import Record as Record  # noqa: F401 MOVED
from sdnet.records.record import input_pictures as input_pictures  # noqa: F401 MOVED
