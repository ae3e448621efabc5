from sdnet_proto.transformer_ops import Receive as Receive  # noqa: F401 MOVED
from sdnet_proto.transformer_ops import Send as Send  # noqa: F401 MOVED
