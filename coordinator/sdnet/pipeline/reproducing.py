from sdnet.records.from_image import Lack as Lack  # noqa: F401 MOVED
from sdnet.records.from_image import nearest_options as nearest_options  # noqa: F401 MOVED
from sdnet.records.from_image import options_from_picture as options_from_picture  # noqa: F401 MOVED
