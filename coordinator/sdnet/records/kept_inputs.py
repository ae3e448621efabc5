"""Keeps what `--from` needs and a shared picture must not reveal: its input pictures and its model files' paths.

Both are files under SDNET_HOME, which a record refers to by their fingerprints.
"""

from __future__ import annotations

import hmac
import os
import re
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from PIL.Image import Image

from sdnet.context import warn
from sdnet.pictures.writing import write_if_absent
from sdnet_proto.home import home
from sdnet_proto.storage import write_atomically

VERSION = 1
PICTURES = "pictures"
LOCATIONS = "locations"
MAX_PICTURE_BYTES = 10 << 30
_FINGERPRINT = re.compile(r"[0-9a-f]{32}")
_SPARE_KEY = secrets.token_bytes(32)  # used if SDNET_HOME cannot be written


def folder(kind: str) -> Path:
    return home() / "inputs" / f"v{VERSION}" / kind


def fingerprint(*parts: bytes) -> str:
    """An HMAC with a secret from SDNET_HOME.

    With a plain hash, whoever has an inpainted screenshot could try each number that the mask may have covered, until
    the hash agreed.
    """
    digest = hmac.new(_key(), digestmod="sha256")
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:32]


def image_fingerprint(picture: Image) -> str:
    return fingerprint(f"{picture.mode} {picture.size}".encode(), picture.tobytes())


def _key() -> bytes:
    path = folder("key")
    with suppress(OSError):
        if not path.exists():
            write_if_absent(path, secrets.token_bytes(32))
        return path.read_bytes() or _SPARE_KEY
    return _SPARE_KEY


def keep(files: Mapping[tuple[str, str], Callable[[], bytes]]) -> None:
    """Store files by kind and fingerprint. The function that gives a file's bytes is called only if the file is new."""
    for (kind, name), data in files.items():
        path = folder(kind) / name
        try:
            if path.exists():
                os.utime(path)
                continue
            write_atomically(path, data())
            if kind == PICTURES:
                _trim(path.parent)
        except OSError as problem:  # the picture itself must still be saved
            warn(
                f"{path.parent} cannot be written ({problem.strerror}), so the inputs will be asked for",
                " when this picture is drawn again",
            )
            return


def read(kind: str, name: object) -> bytes | None:
    """The bytes of a kept file, or None if this machine does not have it. `name` may come from anybody's record."""
    if isinstance(name, str) and _FINGERPRINT.fullmatch(name):
        with suppress(OSError):
            return (folder(kind) / name).read_bytes()
    return None


def _trim(pictures: Path) -> None:
    """Delete the least recently used pictures until the rest are within the limit."""
    found = []
    for entry in os.scandir(pictures):
        with suppress(FileNotFoundError):  # another process may be doing the same
            found.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    total = 0
    for _, size, path in sorted(found, reverse=True):
        total += size
        if total > MAX_PICTURE_BYTES:
            Path(path).unlink(missing_ok=True)
