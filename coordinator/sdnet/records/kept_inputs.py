"""What `--from` needs and a shared picture must not give away: its input pictures, and where its model files lay.

Both are kept under SDNET_HOME, where a record finds them by their fingerprints.
"""

from __future__ import annotations

import hmac
import logging
import os
import re
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from sdnet.pictures.writing import write_if_absent
from sdnet_proto.home import home
from sdnet_proto.storage import write_atomically

log = logging.getLogger(__name__)

VERSION = 1
PICTURES, LOCATIONS = "pictures", "locations"
MAX_PICTURE_BYTES = 10 << 30
_FINGERPRINT = re.compile(r"[0-9a-f]{32}")
_SPARE_KEY = secrets.token_bytes(32)  # for a home that cannot be written


def folder(kind: str) -> Path:
    return home() / "inputs" / f"v{VERSION}" / kind


def fingerprint(*parts: bytes) -> str:
    """It depends on a secret of this home. With a plain hash, whoever has an inpainted screenshot could try each
    number that the mask may have covered, until the hash agreed."""
    digest = hmac.new(_key(), digestmod="sha256")
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:32]


def _key() -> bytes:
    path = folder("key")
    with suppress(OSError):
        if not path.exists():
            write_if_absent(path, secrets.token_bytes(32))
        return path.read_bytes() or _SPARE_KEY
    return _SPARE_KEY


def keep(files: Mapping[tuple[str, str], Callable[[], bytes]]) -> None:
    """By kind and fingerprint. Only those that are new are asked for their bytes."""
    for (kind, name), data in files.items():
        path = folder(kind) / name
        try:
            if path.exists():
                os.utime(path)
                continue
            write_atomically(path, data())
            if kind == PICTURES:
                _trim(path.parent)
        except OSError as problem:  # which must not cost the picture
            log.warning("%s cannot be written (%s), so --from will ask for the inputs", path.parent, problem.strerror)
            return


def read(kind: str, name: object) -> bytes | None:
    """None unless this machine has it."""
    if isinstance(name, str) and _FINGERPRINT.fullmatch(name):
        with suppress(OSError):
            return (folder(kind) / name).read_bytes()
    return None


def _trim(pictures: Path) -> None:
    """Beyond the limit, those that were used longest ago make room."""
    found = []
    for entry in os.scandir(pictures):
        with suppress(FileNotFoundError):  # another process may be doing the same
            found.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    total = 0
    for _, size, path in sorted(found, reverse=True):
        total += size
        if total > MAX_PICTURE_BYTES:
            Path(path).unlink(missing_ok=True)
