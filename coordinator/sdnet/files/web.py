"""Makes the HTTP requests for models. Each host gets its own token and no other, and is left alone when it asks to be.

Hugging Face's own client needs a Rust extension that phones cannot install. `requests` is imported on first use,
because that takes a tenth of a second. Its errors hold whole links, so none of their text is passed on.
"""

from __future__ import annotations

import json
import logging
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple, TypeVar
from urllib.parse import urljoin, urlsplit

from sdnet.context import active_context
from sdnet.files.errors import ModelError
from sdnet.files.hosts import CIVITAI, HUGGING_FACE, host_name, host_of, without_secrets
from sdnet_proto.sizes import KIB, MIB

if TYPE_CHECKING:
    import requests

CONNECT_SECONDS = 3.1  # for each of the host's addresses; just over TCP's second retry
LISTING_SECONDS = 10
STALL_SECONDS = 60
PAUSES = (0.5, 2.0, 5.0)  # between attempts that brought nothing
BUSY_PAUSES = (2, 5, 15, 30, 60, 60)  # after each 429 that does not say how long to wait
MAX_WAIT_SECONDS = 24 * 3600
MAX_REDIRECTS = 10
MAX_LISTING_BYTES = 32 * MIB
CONNECTIONS = 16
CHUNK_BYTES = 128 * KIB

T = TypeVar("T")


class TransientError(Exception):
    """A failure that is worth another attempt. The message says what happened, and holds no link."""


class WebAnswer(NamedTuple):
    url: str  # after any redirects
    headers: Mapping[str, str]
    chunks: Iterator[bytes]
    start: int  # where in the file the chunks begin
    size: int | None  # of the whole file
    sha256: str  # of the whole file, if the hub stated it on the way
    next_page: str


@contextmanager
def get(url: str, start: int = 0, stop: int | None = None, patience: float = STALL_SECONDS) -> Iterator[WebAnswer]:
    """Ask for a file, or for its bytes from `start` to `stop`. A host may ignore the range and send it all."""
    headers = {"Accept-Encoding": "identity"}
    if start or stop:
        headers["Range"] = f"bytes={start}-{stop - 1 if stop else ''}"
    response, sha256 = _answered(url, headers, patience)

    def interrupt() -> None:
        with suppress(OSError, ValueError, RuntimeError):  # the answer has ended meanwhile
            response.raw.shutdown()

    with response, active_context().cancellation.attached(interrupt):
        following = response.links.get("next", {}).get("url")
        next_page = urljoin(response.url, following) if following else ""
        yield WebAnswer(response.url, response.headers, _chunks(response), *_extent(response), sha256, next_page)


def get_json(url: str, subject: str) -> tuple[object, str]:
    """Return the answer, or None if it is not JSON, and the address of its next page if it has one.

    There is one attempt, so that a machine with no network fails fast.
    """
    body = bytearray()
    try:
        with get(url, patience=LISTING_SECONDS) as answer:
            for chunk in answer.chunks:
                body += chunk
                if len(body) > MAX_LISTING_BYTES:
                    return None, ""
    except TransientError as problem:
        raise unreachable(url, subject, problem) from None
    try:
        return json.loads(body), answer.next_page
    except (ValueError, RecursionError):
        return None, ""


def unreachable(url: str, subject: str, problem: TransientError) -> ModelError:
    cause = f"cannot fetch {subject} from {host_name(url)}: {problem}"
    return ModelError(cause, remedy="check this machine's internet connection and try again")


def with_retries(attempt: Callable[[], T], progress: Callable[[], int] = int) -> T:
    """Repeat `attempt` for as long as it gets further by `progress`, and a few times when it does not."""
    pauses = iter(PAUSES)
    furthest = progress()
    while True:
        try:
            return attempt()
        except TransientError:
            if progress() > furthest:
                pauses = iter(PAUSES)
                furthest = progress()
            elif (pause := next(pauses, None)) is None:
                raise
            else:
                _sleep(pause)


def seconds_asked(headers: Mapping[str, str]) -> float | None:
    """Return how long a host asks to be left alone, by Retry-After or by the hub's RateLimit header."""
    retry_after = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]{1,12}", retry_after):
        return int(retry_after)
    from email.utils import parsedate_to_datetime  # slow to import

    with suppress(ValueError, OverflowError):
        now = parsedate_to_datetime(headers["Date"]).timestamp() if "Date" in headers else time.time()
        return max(0, parsedate_to_datetime(retry_after).timestamp() - now)
    # Every answer has this header, and it explains a refusal only if no requests remain.
    spent = re.findall(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*([0-9]{1,12})", headers.get("RateLimit", ""))
    return max(map(int, spent), default=None)


def _answered(url: str, headers: dict[str, str], patience: float) -> tuple[requests.Response, str]:
    pauses = iter(BUSY_PAUSES)
    while True:
        response, sha256 = _redirected(url, headers, patience)
        status = response.status_code
        if status in (200, 206):
            return response, sha256
        response.close()
        asked = seconds_asked(response.headers)
        if status == 429 or (status == 503 and asked is not None):
            _wait_for(host_name(response.url), asked, next(pauses, None))
        elif status == 408 or status >= 500:
            raise TransientError(f"the server answered {status}")
        else:
            raise host_of(response.url).refusal(response.url, status, response.headers)


def _wait_for(host: str, asked: float | None, pause: float | None) -> None:
    if pause is None or (asked or 0) > MAX_WAIT_SECONDS:
        raise ModelError(
            f"{host} has had too many requests from this address, and waiting does not end that",
            remedy="try again later; a host allows more to those who give their token",
        )
    seconds = pause if asked is None else asked
    active_context().events.decision("", f"{host} has had too many requests, so sdnet waits {seconds:.0f} s", True)
    _sleep(seconds)


def _sleep(seconds: float) -> None:
    cancellation = active_context().cancellation
    cancellation.wait(seconds)
    cancellation.check()


def _redirected(url: str, headers: dict[str, str], patience: float) -> tuple[requests.Response, str]:
    """Redirects are followed here, because `requests` would add passwords from .netrc to them."""
    sha256 = ""
    for _ in range(MAX_REDIRECTS):
        if HUGGING_FACE.is_forbidden and HUGGING_FACE.owns(url):
            raise ModelError(f"HF_HUB_OFFLINE forbids fetching {without_secrets(url)}")
        with _translated_errors():
            response = _send(url, headers, patience)
            location = _session().get_redirect_target(response)
            following = urljoin(url, location or "")
        if linked := re.fullmatch(r'"?([0-9a-f]{64})"?', response.headers.get("X-Linked-Etag", "")):
            sha256 = sha256 or linked[1]
        if not location:
            return response, sha256
        response.close()
        if CIVITAI.owns(url) and urlsplit(following).path == "/login":
            raise CIVITAI.refusal(url, 401, {})
        if urlsplit(url).scheme == "https" != urlsplit(following).scheme:
            raise ModelError(f"{host_name(url)} redirects to {host_name(following)} without HTTPS, which is not safe")
        url = following
    raise ModelError(f"{host_name(url)} redirects more than {MAX_REDIRECTS} times", remedy="check the link")


def _send(url: str, headers: dict[str, str], patience: float) -> requests.Response:
    import requests
    import urllib3

    timeout = (CONNECT_SECONDS, patience)
    send = partial(_session().get, url, headers=headers, stream=True, allow_redirects=False, timeout=timeout)
    try:
        return send()
    except requests.ConnectionError as problem:
        if not any(isinstance(cause, urllib3.exceptions.ProtocolError) for cause in problem.args):
            raise
    return send()  # the host had closed a connection that was kept from an earlier request


@cache
def _session() -> requests.Session:
    """One session serves all threads, so that connections are used again."""
    import requests

    def authorise(request: requests.PreparedRequest) -> requests.PreparedRequest:
        url = request.url or ""  # as it is sent, so that no other reading of the link decides who gets a token
        if any(login := requests.utils.get_auth_from_url(url)):
            return requests.auth.HTTPBasicAuth(*login)(request)
        if token := host_of(url).token():
            request.headers["Authorization"] = f"Bearer {token}"
        return request

    logging.getLogger("urllib3").setLevel(logging.CRITICAL)  # it logs whole links
    session = requests.Session()
    session.headers["User-Agent"] = "sdnet"
    session.auth = authorise
    for scheme in ("http://", "https://"):
        session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=CONNECTIONS, pool_block=True))
    return session


def _chunks(response: requests.Response) -> Iterator[bytes]:
    chunks = response.iter_content(CHUNK_BYTES)
    while True:
        with _translated_errors():  # It ends before each yield, since a reader may drop this generator at any time.
            chunk = next(chunks, None)
        if chunk is None:
            return
        yield chunk


def _extent(response: requests.Response) -> tuple[int, int | None]:
    if response.status_code == 206:
        part = re.fullmatch(r"bytes ([0-9]{1,18})-[0-9]+/([0-9]{1,18}|\*)", response.headers.get("Content-Range", ""))
        if part is None:
            raise TransientError("the server did not say which part it sent")
        return int(part[1]), None if part[2] == "*" else int(part[2])
    length = "" if "Content-Encoding" in response.headers else response.headers.get("Content-Length", "")
    return 0, int(length) if re.fullmatch(r"[0-9]{1,18}", length) else None


@contextmanager
def _translated_errors() -> Iterator[None]:
    import requests

    cancellation = active_context().cancellation
    cancellation.check()
    try:
        yield
    except requests.exceptions.SSLError:
        raise TransientError("its certificate is not trusted") from None
    except requests.Timeout:
        raise TransientError("it did not answer in time") from None
    except requests.ConnectionError:
        raise TransientError("there is no connection") from None
    except (ValueError, requests.exceptions.InvalidSchema):
        raise TransientError("that is not an http or https address") from None
    except requests.RequestException:
        raise TransientError("the connection was lost") from None
    finally:
        cancellation.check()  # cancelling breaks the connection, and is then the true cause
