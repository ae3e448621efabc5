"""What has been learnt about one device, driver and kernel version, kept on disk for all its workers."""

from __future__ import annotations

import hashlib
import json
import logging
from typing import Any

from sdnet_kernels.backend import Backend
from sdnet_proto.home import home
from sdnet_proto.storage import locked, write_atomically

VERSION = 1
log = logging.getLogger(__name__)


class Records:
    """JSON values by section and key. When two workers settle the same thing at once, the first wins for both."""

    def __init__(self, backend: Backend) -> None:
        device = backend.device
        self._about = {
            "kind": device.kind,
            "name": device.name,
            "driver": device.driver,
            "kernels": backend.kernel_version,
        }
        digest = hashlib.sha256(json.dumps(self._about).encode()).hexdigest()[:16]
        self.path = home() / "probes" / f"v{VERSION}" / f"{device.kind}-{digest}.json"
        self._stored = self._read()
        self._pending: dict[str, Any] = {}

    def _read(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.path.read_bytes())["records"])
        except (OSError, ValueError, KeyError, TypeError):
            return {}  # everything here can be measured again

    def get(self, section: str, key: str = "") -> Any:
        name = f"{section}/{key}"
        return self._pending.get(name, self._stored.get(name))

    def put(self, section: str, key: str, value: Any) -> None:
        self._pending[f"{section}/{key}"] = value

    def sync(self) -> None:
        """Write what is new here, and take in what other workers wrote."""
        if not self._pending:
            self._stored |= self._read()
            return
        merged = self._stored | self._pending
        try:
            with locked(self.path.with_suffix(".lock")):
                merged |= {name: value for name, value in self._read().items() if value != self._stored.get(name)}
                content = {"version": VERSION, "device": self._about, "records": merged}
                write_atomically(self.path, json.dumps(content, indent=0).encode())
        except OSError as error:
            log.warning("cannot keep probe results in %s: %s", self.path, error.strerror)
        self._stored, self._pending = merged, {}
