from sdnet.files.disk_cache import DiskCacheEntry as Holding  # noqa: F401 MOVED
from sdnet.files.disk_cache import cache_entries as holdings  # noqa: F401 MOVED
from sdnet.files.disk_cache import size_of as size_of  # noqa: F401 MOVED
