from sdnet.planning.pipeline_parallel import blocks_of as blocks_of
from sdnet.planning.pipeline_parallel import is_carried as is_carried
