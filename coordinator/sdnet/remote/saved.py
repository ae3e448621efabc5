"""workers.json: the addresses at which workers have answered, for networks without multicast, and their names here."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Collection, Iterator

from sdnet_proto.addresses import is_ip, split_address
from sdnet_proto.errors import SdnetError
from sdnet_proto.home import home
from sdnet_proto.storage import locked, write_atomically

_VERSION = 1
_MAX_ENTRIES = 64
_KEPT_SECONDS = 30 * 24 * 3600
_RENEWED_SECONDS = 3600  # an entry that is younger is not written again, since that waits for the disk


class SavedWorkers:
    """The file is only a convenience, so one that is damaged, unwritable or of a newer version is silently ignored."""

    def __init__(self) -> None:
        self._path = home() / "workers.json"

    def addresses(self, tags: Collection[str]) -> dict[str, str]:
        """The addresses that answered to a key with one of these tags, each with that tag."""
        entries = (self._read() or {}).get("workers", [])
        return {entry["address"]: entry["cluster"] for entry in entries if entry["cluster"] in tags}

    def remember(self, address: str, name: str, tag: str) -> None:
        self._put("workers", "address", {"address": address, "name": name, "cluster": tag})

    def numbered_names(self, given_name: str) -> dict[str, str]:
        """The names, such as phone-2, of workers that shared this name with another, by each worker's identity."""
        entries = (self._read() or {}).get("names", [])
        return {entry["identity"]: entry["name"] for entry in entries if entry["given"] == given_name}

    def remember_name(self, identity: str, given_name: str, name: str) -> None:
        self._put("names", "identity", {"identity": identity, "given": given_name, "name": name})

    def _read(self) -> dict[str, list[dict]] | None:
        """None if a newer sdnet wrote the file."""
        try:
            stored = json.loads(self._path.read_bytes())
            if stored["version"] > _VERSION:
                return None
            workers = [entry for entry in _fresh(stored["workers"], "address", "cluster") if _is_ip(entry["address"])]
            return {"workers": workers, "names": list(_fresh(stored.get("names", []), "identity", "given", "name"))}
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            return {"workers": [], "names": []}

    def _put(self, section: str, unique: str, entry: dict[str, str]) -> None:
        for known in (self._read() or {}).get(section, []):
            if entry.items() <= known.items() and 0 <= time.time() - known["seen"] < _RENEWED_SECONDS:
                return
        with contextlib.suppress(OSError), locked(self._path.with_suffix(".lock")):
            if (stored := self._read()) is not None:
                others = [other for other in stored[section] if other[unique] != entry[unique]]
                stored[section] = [{**entry, "seen": int(time.time())}, *others][:_MAX_ENTRIES]
                write_atomically(self._path, json.dumps({"version": _VERSION, **stored}, indent=1).encode())


def _fresh(entries: list[dict], *texts: str) -> Iterator[dict]:
    """The entries that were seen lately and have text in each of these fields."""
    for entry in entries:
        with contextlib.suppress(KeyError, TypeError, OverflowError):
            if time.time() - entry["seen"] < _KEPT_SECONDS and all(isinstance(entry[field], str) for field in texts):
                yield entry


def _is_ip(address: str) -> bool:
    try:
        return is_ip(split_address(address)[0])
    except SdnetError:
        return False
