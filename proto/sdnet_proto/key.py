"""The cluster's keys. They are random, short enough to type on a phone, and kept in a private file.

Each new device makes a key, so a cluster has several, and any one of them admits its holder. A machine keeps every key
that it is given, and members share theirs when they connect. The order of joining therefore does not matter.
"""

from __future__ import annotations

import hashlib
import hmac
import logging
import os
import re
import secrets
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from sdnet_proto.errors import SdnetError
from sdnet_proto.home import home
from sdnet_proto.storage import PRIVATE_FILE, locked, write_atomically

_ALPHABET = "0123456789abcdefghjkmnpqrstvwxyz"  # Crockford's base 32, which has no look-alikes
_LOOK_ALIKES = str.maketrans("oil", "011")
_RANDOM = 18  # letters, which make 90 bits
_CHECK = 2  # letters that catch a typing mistake
MAX_KEYS = 64  # a worker's announcement lists their tags
_MAX_REVOKED = 1024
_FILE_VERSION = 2
_HEADER = re.compile(r"sdnet key file ([0-9]{1,9})\b")
_TAG = re.compile(r"[0-9a-f]{8}")
_REVOKED = "revoked "
_POLL_SECONDS = 0.25
log = logging.getLogger(__name__)


class BadKey(SdnetError):
    """A key is mistyped, or its file cannot be used. The text never holds the key."""


@dataclass(frozen=True)
class Key:
    text: str = field(repr=False)

    @classmethod
    def generate(cls, replaces_others: bool = False) -> Key:
        body = "".join(secrets.choice(_ALPHABET) for _ in range(_RANDOM))
        return cls.parse(body + _check(body, replaces_others))

    @classmethod
    def parse(cls, typed: str, origin: str = "the key") -> Key:
        """Case, spaces, quotes and dashes of any kind do not matter."""
        letters = re.sub(r"[\W_]", "", typed).lower().translate(_LOOK_ALIKES)
        usage = "`sdnet key` prints it on a machine of the cluster"
        if len(letters) != _RANDOM + _CHECK or not set(letters) <= set(_ALPHABET):
            raise BadKey(f"{origin} is not an sdnet key, which is five groups of four letters and digits", usage=usage)
        if letters[_RANDOM:] not in (_check(letters[:_RANDOM], False), _check(letters[:_RANDOM], True)):
            raise BadKey(f"{origin} has a typing mistake", usage=usage)
        return cls("-".join(letters[start : start + 4] for start in range(0, len(letters), 4)))

    @property
    def replaces_others(self) -> bool:
        """Whether `sdnet key --new` made it. A machine that joins such a key must not keep the revoked ones.

        The check letters carry this, so that it holds however the key is copied.
        """
        letters = self.text.replace("-", "")
        return letters[_RANDOM:] == _check(letters[:_RANDOM], True)

    def derive(self, purpose: str) -> bytes:
        """Derive 64 bytes that reveal neither the key nor those for any other purpose."""
        return hmac.digest(_stretched(self.text), purpose.encode(), "sha512")

    @property
    def tag(self) -> str:
        """A short public id of the key, which tells this cluster's announcements from a neighbour's."""
        return self.derive("tag")[:4].hex()


@lru_cache(maxsize=4 * MAX_KEYS)
def _stretched(text: str) -> bytes:
    return hashlib.pbkdf2_hmac("sha256", text.encode(), b"sdnet key 1", 1 << 14)


def _check(body: str, replaces_others: bool) -> str:
    shift = 16 if replaces_others else 0
    return "".join(_ALPHABET[(byte + shift) % 32] for byte in hashlib.sha256(body.encode()).digest()[:_CHECK])


@dataclass(frozen=True)
class KeyRing:
    """The keys that a machine holds, and the tags of those that its cluster has revoked."""

    keys: tuple[Key, ...] = ()
    revoked: tuple[str, ...] = ()

    @classmethod
    def of(cls, keys: Iterable[Key], revoked: Iterable[str] = ()) -> KeyRing:
        tags = tuple(dict.fromkeys(revoked))[-_MAX_REVOKED:]
        valid = [key for key in dict.fromkeys(keys) if not (tags and key.tag in tags)]
        return cls(tuple(valid[:MAX_KEYS]), tags)

    @classmethod
    def parse(cls, keys: Iterable[str], revoked: Iterable[str], origin: str = "a shared key") -> KeyRing:
        texts = list(keys)[:MAX_KEYS]
        return cls.of([Key.parse(text, origin) for text in texts], filter(_TAG.fullmatch, revoked))

    @property
    def texts(self) -> list[str]:
        return [key.text for key in self.keys]

    @property
    def tags(self) -> list[str]:
        return [key.tag for key in self.keys]

    @property
    def main(self) -> Key | None:
        """The key to give to others. After a revocation it is the new one, so that they drop the old ones too."""
        candidates = [key for key in self.keys if key.replaces_others] or self.keys
        return candidates[0] if candidates else None

    def with_tag(self, tag: str) -> Key | None:
        return next((key for key in self.keys if key.tag == tag), None)

    def overlaps(self, other: KeyRing) -> bool:
        return not set(self.keys).isdisjoint(other.keys)

    def merged(self, other: KeyRing) -> KeyRing:
        return KeyRing.of([*self.keys, *other.keys], [*self.revoked, *other.revoked])

    def joined(self, key: Key) -> KeyRing:
        """The keys as they are after `sdnet join KEY`."""
        if key in self.keys:
            return self
        if key.tag in self.revoked:
            raise BadKey(
                "that key was revoked by `sdnet key --new`. To bring its device back, run `sdnet key` here and "
                "`sdnet join KEY` there. To return this machine to the old key, use `sdnet join --replace KEY`"
            )
        if key.replaces_others:
            return KeyRing.of([key], self.revoked)
        if len(self.keys) >= MAX_KEYS:
            raise BadKey(
                f"this cluster has {MAX_KEYS} keys, which is the limit. Run `sdnet key` here, and "
                "`sdnet join --replace KEY` on the new device"
            )
        return KeyRing.of([key, *self.keys], self.revoked)

    def revoked_for(self, key: Key) -> KeyRing:
        """The keys as they are after `sdnet key --new`."""
        return KeyRing.of([key], [*self.revoked, *self.tags])


class KeyFile:
    """The file has a line for each key and for each revoked tag. Version 1, which holds one key, is still read."""

    def __init__(self) -> None:
        self.path = key_path()
        self.previous = self.path.with_name("key.previous")

    def stamp(self) -> tuple[int, int, int] | None:
        """A value that differs after each change of the file."""
        try:
            status = self.path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns

    def read(self) -> KeyRing:
        found = self._text()
        if found is None:
            return KeyRing()
        self._keep_private()
        try:
            return self._parse(*found)
        except BadKey as error:
            usage = f"{error.problem.usage}, and `sdnet join KEY` stores it here"
            raise BadKey(*error.problem.cause, usage=usage) from None

    def change(self, changed: Callable[[KeyRing], KeyRing]) -> bool:
        """Returns whether a key was dropped. The old file is then kept as `previous`, since it may be the only copy."""
        with self._locked():
            found = self._text()
            is_damaged = False
            try:
                old = self._parse(*found) if found else KeyRing()
            except BadKey:
                old = KeyRing()
                is_damaged = True
            new = changed(old)
            dropped = is_damaged or not set(old.keys) <= set(new.keys)
            if dropped:
                write_atomically(self.previous, self.path.read_bytes(), mode=PRIVATE_FILE)
            if new != old:
                self._write(new)
            return dropped

    def merge(self, shared: KeyRing) -> None:
        """Add a member's keys, unless this machine has left that cluster meanwhile."""
        with self._locked():
            stored = self.read()
            if stored.overlaps(shared):
                self._write(stored.merged(shared))

    def create(self) -> bool:
        """Make a key if there is none, and return whether it did. Workers that start together get the same key."""
        with self._locked():
            is_missing = not self.read().keys
            if is_missing:
                self._write(KeyRing.of([Key.generate()]))
            return is_missing

    def _text(self) -> tuple[int, str] | None:
        """The file's version and the rest of it. A file written by hand may lack the line with the version."""
        try:
            text = self.path.read_text("utf-8-sig", "replace").strip()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise BadKey(f"cannot read the key in {self.path}: {error.strerror}") from None
        header = _HEADER.match(text)
        if header and int(header[1]) > _FILE_VERSION:
            raise BadKey(f"{self.path} was written by a newer sdnet; upgrade sdnet on this machine")
        return (int(header[1]), text[header.end() :]) if header else (1, text)

    def _parse(self, version: int, text: str) -> KeyRing:
        lines = [line.strip() for line in text.splitlines() if line.strip()] if version == 2 else [text]
        keys = [line for line in lines if not line.startswith(_REVOKED)]
        revoked = [line.removeprefix(_REVOKED) for line in lines if line.startswith(_REVOKED)]
        return KeyRing.parse(keys, revoked, f"the key in {self.path}")

    def _write(self, ring: KeyRing) -> None:
        lines = [f"sdnet key file {_FILE_VERSION}", *ring.texts, *(_REVOKED + tag for tag in ring.revoked)]
        write_atomically(self.path, "".join(f"{line}\n" for line in lines).encode(), mode=PRIVATE_FILE)

    def _keep_private(self) -> None:
        try:
            if sys.platform != "win32" and self.path.stat().st_mode & 0o077:
                self.path.chmod(PRIVATE_FILE)
                log.warning("%s could be read by other users; it is private again", self.path)
        except OSError:  # such as a secret that is mounted read-only
            log.warning("%s can be read by other users", self.path)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            with locked(self.path.with_name("key.lock")):
                yield
        except OSError as error:
            raise BadKey(
                f"cannot store the key in {self.path.parent}: {error.strerror}. "
                "Set SDNET_HOME to a folder that you can write"
            ) from None


def key_path() -> Path:
    return home() / "key"


def key_from_environment() -> Key | None:
    given = os.environ.get("SDNET_KEY", "").strip()
    return Key.parse(given, "SDNET_KEY") if given else None


def stored_key() -> Key | None:
    return KeyFile().read().main


def current_key() -> Key | None:
    """The key to give to others: SDNET_KEY, or else the main one in this machine's file."""
    return key_from_environment() or stored_key()


def ensure_key() -> tuple[Key, bool]:
    """The current key, and whether it had to be made."""
    made = current_key() is None and KeyFile().create()
    key = current_key()
    assert key
    return key, made


class Membership:
    """The keys of a running coordinator or worker. They follow the key file, and grow by what other members share.

    With a `key`, or with SDNET_KEY, the file is neither read nor written, and shared keys stay in memory.
    """

    def __init__(self, key: Key | None = None) -> None:
        key = key or key_from_environment()
        self._file = None if key else KeyFile()
        self._lock = threading.Lock()
        self._stamp = self._file.stamp() if self._file else None
        self.ring = self._file.read() if self._file else KeyRing.of([key] if key else [])
        self._changes = 0  # counted, since a key may come, admit a caller and go again between two polls

    def learn(self, shared: KeyRing) -> KeyRing | None:
        """Take in another member's keys, and return all that are now held.

        Returns None if the two have no key in common, as on a connection that was opened before a revocation.
        """
        with self._lock:
            self._follow_file()
            if not self.ring.overlaps(shared):
                return None
            merged = self.ring.merged(shared)
            if merged != self.ring and self._file:
                with suppress(BadKey):  # a home that cannot be written; the keys then last as long as this process
                    self._file.merge(merged)
            self._hold(merged)
            return merged

    def current(self) -> KeyRing:
        with self._lock:
            self._follow_file()
            return self.ring

    def watch(self, on_change: Callable[[], None], stop: threading.Event) -> None:
        """Call `on_change` whenever the keys have changed, until `stop` is set."""
        applied = 0
        while not stop.wait(_POLL_SECONDS):
            self.current()
            if self._changes != applied:
                applied = self._changes
                on_change()

    def _hold(self, ring: KeyRing) -> None:
        if ring != self.ring:
            self.ring = ring
            self._changes += 1

    def _follow_file(self) -> None:
        if self._file is None or (stamp := self._file.stamp()) == self._stamp:
            return
        self._stamp = stamp
        try:
            stored = self._file.read()
        except BadKey as problem:
            log.warning("%s. The keys that were read before stay in use", problem)
            return
        if stored.keys:
            self._hold(stored)
