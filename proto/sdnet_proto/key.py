"""The cluster's key: made at random, short enough to type on a phone, and kept in a private file."""

from __future__ import annotations

import hashlib
import hmac
import logging
import os
import re
import secrets
import sys
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from sdnet_proto.errors import SdnetError
from sdnet_proto.home import home
from sdnet_proto.storage import locked, write_atomically

_ALPHABET = "0123456789abcdefghjkmnpqrstvwxyz"  # Crockford's base 32, which has no look-alikes
_LOOK_ALIKES = str.maketrans("oil", "011")
_RANDOM, _CHECK = 18, 2  # letters: 90 bits, and 10 that catch a typing mistake
_FILE_VERSION = 1
log = logging.getLogger(__name__)


class BadKey(SdnetError):
    """A key is mistyped, or its file cannot be used. The text never holds the key."""


@dataclass(frozen=True)
class Key:
    text: str = field(repr=False)

    @classmethod
    def generate(cls) -> Key:
        body = "".join(secrets.choice(_ALPHABET) for _ in range(_RANDOM))
        return cls.parse(body + _check(body))

    @classmethod
    def parse(cls, typed: str, origin: str = "the key") -> Key:
        """Case, spaces, quotes and dashes of any kind do not matter."""
        letters = re.sub(r"[\W_]", "", typed).lower().translate(_LOOK_ALIKES)
        remedy = "`sdnet key` prints it on a machine of the cluster"
        if len(letters) != _RANDOM + _CHECK or not set(letters) <= set(_ALPHABET):
            raise BadKey(f"{origin} is not an sdnet key, which is five groups of four letters and digits; {remedy}")
        if letters[_RANDOM:] != _check(letters[:_RANDOM]):
            raise BadKey(f"{origin} has a typing mistake; {remedy}")
        return cls("-".join(letters[start : start + 4] for start in range(0, len(letters), 4)))

    @cached_property
    def _stretched(self) -> bytes:
        return hashlib.pbkdf2_hmac("sha256", self.text.encode(), b"sdnet key 1", 1 << 14)

    def derive(self, purpose: str) -> bytes:
        """64 bytes that reveal neither the key nor those for any other purpose."""
        return hmac.digest(self._stretched, purpose.encode(), "sha512")

    @property
    def tag(self) -> str:
        """Public: tells this cluster's announcements from a neighbour's."""
        return self.derive("tag")[:4].hex()


def _check(body: str) -> str:
    return "".join(_ALPHABET[byte % 32] for byte in hashlib.sha256(body.encode()).digest()[:_CHECK])


def key_path() -> Path:
    return home() / "key"


def current_key() -> Key | None:
    """From SDNET_KEY, or else from this machine's file."""
    given = os.environ.get("SDNET_KEY", "").strip()
    return Key.parse(given, "SDNET_KEY") if given else stored_key()


def stored_key() -> Key | None:
    path = key_path()
    text = _read(path)
    if text is None:
        return None
    if sys.platform != "win32" and path.stat().st_mode & 0o077:
        try:
            path.chmod(0o600)
            log.warning("%s could be read by other users; it is private again", path)
        except OSError:  # such as a secret that is mounted read-only
            log.warning("%s can be read by other users", path)
    try:
        return Key.parse(text, f"the key in {path}")
    except BadKey as problem:
        raise BadKey(f"{problem}, and `sdnet join KEY` stores it here") from None


def _read(path: Path) -> str | None:
    """The key's text, after the line with the file's version. A file written by hand may lack that line."""
    try:
        text = path.read_text("utf-8-sig", "replace").strip()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise BadKey(f"cannot read the key in {path}: {error.strerror}") from None
    header = re.match(r"sdnet key file ([0-9]{1,9})\b", text)
    if header and int(header[1]) > _FILE_VERSION:
        raise BadKey(f"{path} was written by a newer sdnet; upgrade sdnet on this machine")
    return text[header.end() :] if header else text


def store_key(key: Key) -> Path | None:
    """Returns where the key that it replaces was put, since that may be the only copy."""
    path = key_path()
    try:
        old, kept = _read(path), None
        if old is not None and old.strip() != key.text:
            kept = path.with_name("key.previous")
            write_atomically(kept, path.read_bytes(), mode=0o600)
        write_atomically(path, f"sdnet key file {_FILE_VERSION}\n{key.text}\n".encode(), mode=0o600)
    except OSError as error:
        raise _unwritable(error) from None
    return kept


def ensure_key() -> tuple[Key, bool]:
    """The current key, and whether it had to be made. Workers that start together end with the same one."""
    if key := current_key():
        return key, False
    try:
        with locked(home() / "key.lock"):
            if key := current_key():
                return key, False
            key = Key.generate()
            store_key(key)
            return key, True
    except OSError as error:
        raise _unwritable(error) from None


def _unwritable(error: OSError) -> BadKey:
    return BadKey(f"cannot store the key in {home()}: {error.strerror}. Set SDNET_HOME to a folder that you can write")
