from sdnet.networks.clip import CLASS_TOKEN as CLASS_TOKEN  # noqa: F401 MOVED
from sdnet.networks.clip import PATCH_FILTERS as PATCH_FILTERS  # noqa: F401 MOVED
from sdnet.networks.clip import PROJECTION as PROJECTION  # noqa: F401 MOVED
from sdnet.networks.clip import ClipVision as ClipVision  # noqa: F401 MOVED
from sdnet.networks.clip import ClipVisionConfig as ClipVisionConfig  # noqa: F401 MOVED
from sdnet.networks.clip import clip_vision as clip_vision  # noqa: F401 MOVED
