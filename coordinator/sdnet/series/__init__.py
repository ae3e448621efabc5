from sdnet.options.expansion import Cell as Cell  # noqa: F401 MOVED
from sdnet.options.expansion import Picks as Picks  # noqa: F401 MOVED
from sdnet.options.expansion import Series as Series  # noqa: F401 MOVED
from sdnet.options.expansion import expand as expand  # noqa: F401 MOVED
from sdnet.options.expansion import is_series as is_series  # noqa: F401 MOVED
from sdnet.options.expansion import picture_count as picture_count  # noqa: F401 MOVED
from sdnet.options.expansion import replaying as replaying  # noqa: F401 MOVED
from sdnet.options.expansion import varied_options as varied_options  # noqa: F401 MOVED
