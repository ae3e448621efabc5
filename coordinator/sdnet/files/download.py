"""Downloads from the hub over HTTP. A download resumes where it stopped, and is checked against its hash."""

from __future__ import annotations

import json
import re
import time
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import urlsplit

import requests

from sdnet.context import report_reading
from sdnet.files.errors import ModelError
from sdnet.files.integrity import sha256_of
from sdnet.files.tensors import MAX_HEADER_BYTES

CONNECT_SECONDS = 3.1  # for each of the host's addresses; just over TCP's second retry
LISTING_SECONDS = 10
STALL_SECONDS = 60
PAUSES = (0.5, 2.0, 5.0)  # between attempts that brought nothing
CHUNK_BYTES = 1 << 16


class ExpectedFile(NamedTuple):
    size: int | None
    sha256: str  # empty for small files


class _TransientError(Exception):
    """A failure that is worth another attempt."""


class HubClient:
    def __init__(self, repository: str, token: str) -> None:
        self._repository = repository
        self._session = requests.Session()
        self._session.headers["User-Agent"] = "sdnet"
        if token:  # requests drops it when a redirect leaves the host
            self._session.headers["Authorization"] = f"Bearer {token}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._session.close()

    def json(self, url: str) -> object:
        """Return None if the answer is not JSON. There is one attempt, so that a machine with no network fails fast."""
        body = bytearray()
        try:
            with self._get(url, {}, LISTING_SECONDS) as response:
                for chunk in response.iter_content(CHUNK_BYTES):
                    if len(body) + len(chunk) > MAX_HEADER_BYTES:
                        return None
                    body += chunk
        except (requests.RequestException, _TransientError) as problem:
            raise ModelError(f"cannot fetch {self._repository} from {_host(url)}: {_cause(problem)}") from None
        try:
            return json.loads(body)
        except (ValueError, RecursionError):
            return None

    def download(self, url: str, name: str, partial: Path, expected: ExpectedFile) -> str:
        """Complete `partial`, which may hold the start of the file from an earlier run, and return its SHA-256."""
        partial.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
        pauses = iter(PAUSES)
        furthest = partial.stat().st_size
        while expected.size is None or partial.stat().st_size < expected.size:
            try:
                expected = self._continue(url, partial, expected, f"downloading {name}")
                break
            except (requests.RequestException, _TransientError) as problem:
                if partial.stat().st_size > furthest:
                    pauses = iter(PAUSES)
                    furthest = partial.stat().st_size
                elif (pause := next(pauses, None)) is not None:
                    time.sleep(pause)
                else:
                    raise ModelError(
                        f"the download of {name} from {self._repository} broke off: {_cause(problem)}",
                        remedy="try again to resume it",
                        usage="run the command again to resume it",
                    ) from None
        sha256 = sha256_of(partial)
        if expected.sha256 not in ("", sha256) or expected.size not in (None, partial.stat().st_size):
            partial.unlink()
            cause = f"{name} from {self._repository} arrived damaged"
            raise ModelError(cause, remedy="try again", usage="run the command again")
        return sha256

    def _continue(self, url: str, partial: Path, expected: ExpectedFile, task: str) -> ExpectedFile:
        # Asking for the last byte again keeps the range valid when the file is in fact complete.
        done = max(0, partial.stat().st_size - 1)
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={done}-"} if done else {})
        with self._get(url, headers, STALL_SECONDS) as response, open(partial, "r+b") as file:
            if not response.headers.get("Content-Range", "").startswith(f"bytes {done}-"):
                done = 0  # the server sends it all
            expected = _completed(expected, response, done)
            file.truncate(file.seek(done))
            for chunk in response.iter_content(CHUNK_BYTES):
                done += file.write(chunk)
                if expected.size is not None and done > expected.size:
                    break
                if expected.size is not None and expected.size > CHUNK_BYTES:
                    report_reading(task, done, expected.size)
        if done < (expected.size or 0):
            raise _TransientError("the connection closed early")
        return expected

    def _get(self, url: str, headers: dict[str, str], patience: float) -> requests.Response:
        response = self._session.get(url, headers=headers, stream=True, timeout=(CONNECT_SECONDS, patience))
        if (status := response.status_code) in (200, 206):
            return response
        response.close()
        if status in (408, 429) or status >= 500:
            raise _TransientError(f"the server answered {status}")
        if status in (401, 403):
            raise ModelError(
                f"{_host(url)} refuses {self._repository} ({status}): there is no such model, or it is private or "
                "gated and needs a token in HF_TOKEN"
            )
        raise ModelError(
            f"{_host(url)} does not have {self._repository} ({status})", remedy="check the name, or the folder's path"
        )


def _completed(expected: ExpectedFile, response: requests.Response, start: int) -> ExpectedFile:
    """Take the size and the hash from the headers, because mirrors list files without them."""
    length = "" if "Content-Encoding" in response.headers else response.headers.get("Content-Length", "")
    size = start + int(length) if re.fullmatch(r"[0-9]{1,18}", length) else None
    linked = (response.history or [response])[0].headers.get("X-Linked-Etag", "").strip('"')
    sha256 = linked if re.fullmatch(r"[0-9a-f]{64}", linked) else ""
    return ExpectedFile(size if expected.size is None else expected.size, expected.sha256 or sha256)


def _host(url: str) -> str:
    """Return the host without any password that the address holds."""
    try:
        return urlsplit(url).netloc.rpartition("@")[2] or "HF_ENDPOINT"
    except ValueError:
        return "HF_ENDPOINT"


def _cause(problem: Exception) -> str:
    match problem:
        case requests.exceptions.SSLError():
            return "its certificate is not trusted"
        case requests.Timeout():
            return "it did not answer in time"
        case requests.ConnectionError():
            return "there is no connection"
        case ValueError():
            return "that is not an http or https address"
        case _TransientError():
            return str(problem)
    return "the connection was lost"
