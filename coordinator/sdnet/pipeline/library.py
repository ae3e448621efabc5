from sdnet.lookup.files import absolute_if_local as absolute_if_local  # noqa: F401 MOVED
from sdnet.lookup.fingerprints import file_version as file_version  # noqa: F401 MOVED
from sdnet.lookup.fingerprints import is_local as is_local  # noqa: F401 MOVED
from sdnet.pipeline.model_cache import ModelCache as Library  # noqa: F401 MOVED
