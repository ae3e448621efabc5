"""Makes a remote file's stand-in, which is enough to tell what the file is and to plan with it."""

from __future__ import annotations

import hashlib
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from sdnet.files.archives import ZIP_ERRORS
from sdnet.files.containers import read_safetensors
from sdnet.files.errors import ModelError
from sdnet.files.hosts import HUGGING_FACE
from sdnet.files.listings import RemoteFile
from sdnet.files.stand_ins import (
    NeedsDownload,
    RemoteBytes,
    add_stand_in,
    remote_behind,
    side_by_side,
    stand_ins_folder,
)
from sdnet.files.tensors import MAX_HEADER_BYTES

SMALL_TENSOR_BYTES = 1024
ZIP_ENTRY_BYTES = 512  # an entry's own header, its padding and its first values


def header_of(file: RemoteFile) -> Path:
    """Return a path that opens like the file in this process. It can be planned with, but not hashed or drawn with.

    The files of one repository lie as they do there, so shards find each other. A JSON file is fetched whole.
    It raises NeedsDownload for a large pickle in torch's old format, or a host that sends no parts of files.
    """
    path = place_of(file)
    if (known := remote_behind(path)) and known.file == file:
        return path
    remote = RemoteBytes(file)
    start = remote.read(0, 16)
    if start.startswith(b"\x80") and start[8:9] != b"{" and remote.size > MAX_HEADER_BYTES:
        raise NeedsDownload(f"{file.name} is in torch's old format, whose header cannot be read alone")
    try:
        if path.suffix == ".json":
            add_stand_in(path, remote, remote.open().read(MAX_HEADER_BYTES))
        else:
            remote.prefetch(_read_on_opening(remote, start))
            add_stand_in(path, remote)
    except OSError as problem:
        raise ModelError(f"cannot keep the header of {file.name} in {path.parent}: {problem.strerror}") from None
    return path


def headers_of(files: Iterable[RemoteFile]) -> list[Path]:
    """As `header_of`, for several files side by side."""
    return side_by_side(header_of, files)


def place_of(file: RemoteFile) -> Path:
    """The folders are named as in a hub's cache, from which a model takes its name."""
    owner = HUGGING_FACE.repository_of(file.url).replace("/", "--") or "link"
    origin = hashlib.sha256(file.url.removesuffix(quote(file.name)).encode()).hexdigest()[:16]
    return stand_ins_folder() / owner / "snapshots" / origin / file.name


def _read_on_opening(remote: RemoteBytes, start: bytes) -> list[tuple[int, int]]:
    """Return the spans that opening the file would otherwise fetch one by one, of which there may be hundreds.

    They are each layer's scale, alpha and description of its quantisation, or the headers of an archive's entries.
    """
    with remote.open() as opened:
        if start.startswith(b"PK\x03\x04"):
            with suppress(*ZIP_ERRORS):  # opening the file says what is wrong with it
                return [(entry.header_offset, ZIP_ENTRY_BYTES) for entry in zipfile.ZipFile(opened).infolist()]
        elif start[8:].lstrip().startswith(b"{"):
            tensors = read_safetensors(Path(remote.file.name), opened, remote.size).tensors.values()
            small = (each for each in tensors if 0 < each.length <= SMALL_TENSOR_BYTES)
            return [(each.offset, each.length) for each in small if each.size == 1 or each.encoding.name == "u8"]
    return []
