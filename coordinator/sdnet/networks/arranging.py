from sdnet.networks.layers import packed as packed
from sdnet.networks.layers import regrouped as regrouped
from sdnet.networks.layers import unpacked as unpacked
