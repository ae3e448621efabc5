from sdnet.lookup.models_folder import FILE_KINDS as FILE_KINDS  # noqa: F401 MOVED
from sdnet.lookup.models_folder import HIRES_ALIASES as HIRES_ALIASES  # noqa: F401 MOVED
from sdnet.lookup.models_folder import MODULES as MODULES  # noqa: F401 MOVED
from sdnet.lookup.models_folder import ModelsFolder as ModelsFolder  # noqa: F401 MOVED
from sdnet.lookup.models_folder import is_adapter as is_adapter  # noqa: F401 MOVED
from sdnet.lookup.models_folder import upscaler_names as upscaler_names  # noqa: F401 MOVED
