from sdnet_proto.transformer_ops import Receive as Receive
from sdnet_proto.transformer_ops import Send as Send
