"""Where a machine keeps its key and caches."""

import os
from pathlib import Path


def home() -> Path:
    """`SDNET_HOME`, or `~/.sdnet`. Callers create what they need below it."""
    return Path(os.environ.get("SDNET_HOME") or "~/.sdnet").expanduser()
