"""The addresses at which workers have answered, for networks on which multicast fails."""

from __future__ import annotations

import contextlib
import json
import time

from sdnet_proto.addresses import is_ip, split_address
from sdnet_proto.errors import SdnetError
from sdnet_proto.home import home
from sdnet_proto.storage import locked, write_atomically

_VERSION = 1
_MAX_ADDRESSES = 64
_KEPT_SECONDS = 30 * 24 * 3600


class SavedAddresses:
    """Only a convenience, so a file that is damaged, unwritable or of a newer version is passed over in silence."""

    def __init__(self, cluster: str) -> None:
        self._cluster = cluster
        self._path = home() / "workers.json"

    def _read(self) -> list[dict] | None:
        """None if a newer sdnet wrote the file."""
        try:
            stored = json.loads(self._path.read_bytes())
            if stored["version"] > _VERSION:
                return None
            return [entry for entry in stored["workers"] if _usable(entry)]
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            return []

    def addresses(self) -> list[str]:
        return [entry["address"] for entry in self._read() or [] if entry["cluster"] == self._cluster]

    def remember(self, address: str, name: str) -> None:
        with contextlib.suppress(OSError), locked(self._path.with_suffix(".lock")):
            if (entries := self._read()) is not None:
                others = [entry for entry in entries if entry["address"] != address]
                newest = {"address": address, "name": name, "cluster": self._cluster, "seen": int(time.time())}
                stored = {"version": _VERSION, "workers": [newest, *others][:_MAX_ADDRESSES]}
                write_atomically(self._path, json.dumps(stored, indent=1).encode())


def _usable(entry: dict) -> bool:
    try:
        fresh = time.time() - entry["seen"] < _KEPT_SECONDS
        return fresh and "cluster" in entry and is_ip(split_address(entry["address"])[0])
    except (KeyError, TypeError, AttributeError, OverflowError, SdnetError):
        return False
