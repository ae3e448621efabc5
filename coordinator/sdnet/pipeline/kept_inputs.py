from sdnet.records.kept_inputs import PICTURES as PICTURES  # noqa: F401 MOVED
from sdnet.records.kept_inputs import folder as folder  # noqa: F401 MOVED
from sdnet.records.kept_inputs import keep as keep  # noqa: F401 MOVED
