from sdnet.planning.splits import in_flight as in_flight
from sdnet.planning.splits import pipeline_depth as depth  # noqa: F401 MOVED
from sdnet.planning.splits import placement_of_picture as turn  # noqa: F401 MOVED
