from sdnet.networks.layers import packed as packed  # noqa: F401 MOVED
from sdnet.networks.layers import regrouped as regrouped  # noqa: F401 MOVED
from sdnet.networks.layers import unpacked as unpacked  # noqa: F401 MOVED
