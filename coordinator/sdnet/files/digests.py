"""Turns tensors in files into weights, which are addressed by the hash of their bytes.

Hashes are remembered until the file changes. A tensor that a worker could not map as it lies (strided, compressed, f64,
in a rare quantised type, or with its block scales in another tensor) is converted once, into a file of its own, and
again if that file is damaged.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

import numpy as np

from sdnet.context import report_reading, warn
from sdnet.files.disk_cache import VERSION, converted_folder, digests_file, lease
from sdnet.files.errors import ModelError, truncated, unreadable
from sdnet.files.integrity import (
    WORTH_REMEMBERING,
    Stamp,
    name_for_path,
    read_record,
    relies_on,
    sha256_of,
    stamp_of,
    write_record,
)
from sdnet.files.stand_ins import RemoteBytes, remote_behind
from sdnet.files.tensors import StoredTensor, hadamard
from sdnet_proto.quants import BLOCK_TYPES
from sdnet_proto.sizes import MIB
from sdnet_proto.storage import locked, write_atomically
from sdnet_proto.weights import MAX_ELEMENTS, FileSpan, Weight, from_array, stored

_VALUES_AT_ONCE = 1 << 22  # of a tensor that is converted
_HASHING_THREADS = 8

_DIGEST = re.compile(r"[0-9a-f]{64}")
Key = TypeVar("Key")


def to_weights(tensors: Mapping[Key, StoredTensor]) -> dict[Key, Weight]:
    """Return a weight for each tensor, of the same shape. Tensors are hashed or converted as needed."""
    sources = {key: _source(tensor) for key, tensor in tensors.items()}
    scales = {key: tensor.scale for key, tensor in tensors.items() if isinstance(tensor.scale, StoredTensor)}
    by_file: dict[Path, dict[str, StoredTensor]] = defaultdict(dict)
    for tensor in (*sources.values(), *scales.values()):
        if not 0 < tensor.size <= MAX_ELEMENTS or len(tensor.shape) > 4:
            raise ModelError(f"{tensor.path} has a weight of shape {tensor.shape}, which no network of sdnet takes")
        by_file[tensor.path][_recipe(tensor)] = tensor
    records = {path: _digests_of(path) for path in by_file}
    for path, wanted in by_file.items():
        blocks = (tensor for tensor in wanted.values() if tensor.encoding.block_values > 1)
        if rare := [tensor.encoding.name for tensor in blocks if tensor.stored_type == "f16"]:
            kinds = ", ".join(sorted(set(rare)))
            warn(f"{len(rare)} tensors of {path.name} cannot stay in {kinds}, so they are converted to f16")
        records[path].complete(wanted)

    weights = {}
    for key, source in sources.items():
        weight = records[source.path].weight(source)
        tensor = tensors[key]
        weight = weight if source is tensor else weight.transpose()
        if isinstance(tensor.scale, StoredTensor):
            weight *= records[tensor.scale.path].weight(tensor.scale)
        elif tensor.scale != 1:
            weight = weight.scale(tensor.scale)
        weights[key] = weight.rotate(_rotation(tensor.rotation)) if tensor.rotation else weight
    return weights


def note_digests(path: Path, digests: Mapping[tuple[int, int], str]) -> None:
    """Remember the hashes of a new file's tensors, each by its offset and its length."""
    if digests and path.stat().st_size >= WORTH_REMEMBERING:
        _FileDigests(path).save({_span_recipe(*span): digest for span, digest in digests.items()})


@cache
def _rotation(size: int) -> Weight:
    return from_array(hadamard(size).astype(np.float16))


def _source(tensor: StoredTensor) -> StoredTensor:
    """A transposed matrix is sent as it lies in the file, and the worker transposes it."""
    if tensor.strides is not None and len(tensor.shape) == 2 and (turned := tensor.transposed()).strides is None:
        return turned
    return tensor


def _recipe(tensor: StoredTensor) -> str:
    """Return a key for everything that decides a tensor's bytes, within one version of a file."""
    if tensor.mappable:
        return _span_recipe(tensor.offset, tensor.length)
    recipe = repr((tensor.offset, tensor.encoding.name, tensor.shape, tensor.strides, tensor.member))
    return f"{recipe} {tensor.target}" if tensor.target in BLOCK_TYPES else recipe


def _span_recipe(offset: int, length: int) -> str:
    return f"{offset}+{length}"


def _converted(tensor: StoredTensor) -> Iterator[bytes]:
    """Convert a tensor a few rows at a time, where its rows can be read separately."""
    parts = [tensor]
    if (
        len(tensor.shape) > 1
        and not tensor.member
        and (columns := tensor.size // tensor.shape[0]) % tensor.encoding.block_values == 0
    ):
        rows = tensor.shape[0]
        step = max(1, _VALUES_AT_ONCE // columns)
        parts = [tensor.rows(start, min(start + step, rows)) for start in range(0, rows, step)]
    for values in (part.decode() for part in parts):
        if tensor.target in BLOCK_TYPES:
            import gguf  # slow to import

            yield gguf.quantize(
                values.floats().reshape(1, -1), gguf.GGMLQuantizationType[tensor.target.upper()]
            ).tobytes()
        else:
            yield values.data.tobytes()


def _digests_of(path: Path) -> _FileDigests | _StandInDigests:
    remote = remote_behind(path)
    return _StandInDigests(path, remote) if remote else _FileDigests(path)


class _StandInDigests:
    """Gives a remote file's weights their true types and sizes, but no bytes, and names that no worker holds."""

    def __init__(self, path: Path, remote: RemoteBytes) -> None:
        self._path = path
        self._identity = remote.file.sha256 or str(path)

    def weight(self, tensor: StoredTensor) -> Weight:
        name = hashlib.sha256(f"a stand-in for {self._identity} {_recipe(tensor)}".encode()).hexdigest()
        return stored(name, tensor.stored_type, tensor.shape)

    def complete(self, wanted: Mapping[str, StoredTensor]) -> None:
        relies_on(self._path)


class _FileDigests:
    """The hashes of one file's tensors, and the copies of those that were converted."""

    def __init__(self, path: Path) -> None:
        self._path = path.resolve()
        name = name_for_path(self._path)
        self._file = digests_file(name)
        self._converted = converted_folder() / name
        self._stamp = self._read_stamp()
        self._digests: dict[str, str] = {}
        self._checked: dict[str, Stamp] = {}  # each converted file's stamp when it last matched its digest

    def weight(self, tensor: StoredTensor) -> Weight:
        if tensor.mappable:
            span = FileSpan(self._path, tensor.offset, tensor.length)
            digest = self._digests[_span_recipe(span.offset, span.length)]
        else:
            digest = self._digests[_recipe(tensor)]
            span = FileSpan(self._converted / digest, 0, stored(digest, tensor.stored_type, tensor.shape).stored_bytes)
            relies_on(span.path)
        return stored(digest, tensor.stored_type, tensor.shape, span)

    def complete(self, wanted: Mapping[str, StoredTensor]) -> None:
        converts = not all(tensor.mappable for tensor in wanted.values())
        if converts:
            lease(self._converted)
        if self._stamp[0] < WORTH_REMEMBERING and not converts:
            self._digests = {recipe: self._digest(tensor) for recipe, tensor in wanted.items()}
        elif self._lacking(wanted):
            with ExitStack() as stack:
                with suppress(OSError):  # a read-only home costs only time
                    stack.enter_context(locked(self._file.with_suffix(".lock")))
                if lacking := self._lacking(wanted):  # another process may have done the work meanwhile
                    self._add(lacking)

    def save(self, digests: dict[str, str]) -> None:
        record = {"version": VERSION, "path": str(self._path), "stamp": self._stamp, "digests": digests}
        write_record(self._file, record | {"checksum": _checksum(digests), "converted": self._checked})

    def _read_stamp(self) -> Stamp:
        try:
            return stamp_of(self._path)
        except OSError as problem:
            raise unreadable(self._path, problem) from None

    def _lacking(self, wanted: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        match read_record(self._file):
            case {"version": version, "stamp": self._stamp, "digests": dict(digests), **rest} if version == VERSION:
                if rest.get("checksum") in (None, _checksum(digests)):  # a stored record may have none
                    self._digests = {k: v for k, v in digests.items() if isinstance(v, str) and _DIGEST.fullmatch(v)}
                    self._checked = checked if isinstance(checked := rest.get("converted"), dict) else {}
        return {recipe: tensor for recipe, tensor in wanted.items() if not self._has(recipe, tensor)}

    def _has(self, recipe: str, tensor: StoredTensor) -> bool:
        digest = self._digests.get(recipe)
        if digest is None or tensor.mappable:
            return digest is not None
        try:
            return stamp_of(self._converted / digest) == self._checked.get(digest)
        except OSError:
            return False

    def _add(self, lacking: Mapping[str, StoredTensor]) -> None:
        converting = not all(tensor.mappable for tensor in lacking.values())
        if converting:
            self._drop_orphans()
        task = f"{'converting' if converting else 'hashing'} {next(iter(lacking.values())).path.name}"
        ordered = sorted(lacking.items(), key=lambda item: item[1].offset)
        done = 0
        total = sum(tensor.length for tensor in lacking.values())
        # Conversion holds a whole tensor in memory, so it uses one thread. Only the caller's thread reports progress.
        pool = ThreadPoolExecutor(1 if converting else min(_HASHING_THREADS, os.cpu_count() or 1))
        try:
            report_reading(task, done, total)
            for (recipe, tensor), digest in zip(ordered, pool.map(self._digest, [t for _, t in ordered]), strict=True):
                self._digests[recipe] = digest
                done += tensor.length
                report_reading(task, done, total)
        finally:  # an interrupted run keeps what it has done
            pool.shutdown(cancel_futures=True)
            self.save(self._digests)
        if self._read_stamp()[:2] != self._stamp[:2]:
            raise ModelError(f"{self._path} changed while it was being read", remedy="try again when it is complete")
        self._drop_unlisted()

    def _digest(self, tensor: StoredTensor) -> str:
        if tensor.mappable:
            return _hash_span(tensor)
        digest = self._digests.get(_recipe(tensor))
        if digest is None or not self._is_intact(digest):
            digest = self._convert(tensor)
        self._checked[digest] = stamp_of(self._converted / digest)
        return digest

    def _is_intact(self, digest: str) -> bool:
        try:
            return sha256_of(self._converted / digest) == digest
        except OSError:
            return False

    def _convert(self, tensor: StoredTensor) -> str:
        data = b"".join(_converted(tensor))
        digest = hashlib.sha256(data).hexdigest()
        try:
            write_atomically(self._converted / digest, data)
        except OSError as problem:
            raise ModelError(
                f"cannot keep the converted weights of {self._path.name} in {self._converted}: {problem.strerror}",
                remedy="make room there, or point SDNET_HOME at another disk",
            ) from None
        return digest

    def _drop_unlisted(self) -> None:
        """Delete the tensors that were converted from an earlier version of this file."""
        listed = set(self._digests.values())
        with suppress(OSError):
            for file in self._converted.iterdir():
                if file.name not in listed:
                    file.unlink()

    def _drop_orphans(self) -> None:
        """Delete the tensors that were converted from files that are gone."""
        for folder in self._converted.parent.glob("*"):
            match read_record(digests_file(folder.name)):
                case {"path": str(source)} if not os.path.exists(source):
                    shutil.rmtree(folder, ignore_errors=True)


def _checksum(digests: Mapping[str, object]) -> str:
    """A local worker takes a digest on trust, so a damaged one could pass one tensor off as another."""
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()


def _hash_span(tensor: StoredTensor) -> str:
    """The bytes are read and not mapped, so that the file's pages never count towards this process's memory."""
    digest = hashlib.sha256()
    left = tensor.length
    try:
        with open(tensor.path, "rb", buffering=0) as file:
            file.seek(tensor.offset)
            while left and (block := file.read(min(left, MIB))):
                digest.update(block)
                left -= len(block)
    except OSError as problem:
        raise unreadable(tensor.path, problem) from None
    if left:
        raise truncated(tensor.path, tensor.offset + tensor.length - left, tensor.offset + tensor.length)
    return digest.hexdigest()
