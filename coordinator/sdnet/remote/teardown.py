"""Closing gRPC's calls and channels when the link may be dead."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable

_PATIENCE_SECONDS = 0.25


def in_background(close: Callable[[], None], wait_seconds: float = 0) -> None:
    closer = threading.Thread(target=close, name="grpc-close", daemon=True)
    with contextlib.suppress(RuntimeError):  # Python 3.12 may refuse threads at exit, which closes everything anyway
        closer.start()
        closer.join(wait_seconds)


def close_without_hanging(close: Callable[[], None]) -> None:
    """Wait briefly for `close`, and then leave it to finish alone.

    gRPC cannot take back a write that the socket has no room for. On a dead link, closing waits for that write until
    TCP gives up, which takes a quarter of an hour.
    """
    in_background(close, _PATIENCE_SECONDS)
