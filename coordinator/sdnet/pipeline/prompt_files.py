from sdnet.lookup.prompt_files import embedding_name as embedding_name  # noqa: F401 MOVED
from sdnet.lookup.prompt_files import embeddings_on_offer as embeddings_on_offer  # noqa: F401 MOVED
from sdnet.lookup.prompt_files import lora_for_tag as lora_for_tag  # noqa: F401 MOVED
from sdnet.lookup.prompt_files import mentioned as mentioned  # noqa: F401 MOVED
from sdnet.lookup.prompt_files import pinned as pinned  # noqa: F401 MOVED
