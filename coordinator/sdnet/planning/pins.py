from sdnet.planning.place import Pin as Pin
from sdnet.planning.place import Pins as Pins
from sdnet.planning.place import allowed_workers as anyone  # noqa: F401 MOVED
from sdnet.planning.place import can_satisfy as can_fill  # noqa: F401 MOVED
from sdnet.planning.place import worker_combinations as seatings  # noqa: F401 MOVED
