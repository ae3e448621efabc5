from sdnet.networks.clip import CLASS_TOKEN as CLASS_TOKEN
from sdnet.networks.clip import PATCH_FILTERS as PATCH_FILTERS
from sdnet.networks.clip import PROJECTION as PROJECTION
from sdnet.networks.clip import ClipVision as ClipVision
from sdnet.networks.clip import ClipVisionConfig as ClipVisionConfig
from sdnet.networks.clip import clip_vision as clip_vision
