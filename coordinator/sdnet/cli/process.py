"""The `sdnet` command as a whole process: Ctrl-C, and how it ends. It imports little, so as to be ready early."""

from __future__ import annotations

import atexit
import gc
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from sdnet.cli import INTERRUPTED

_START_SECONDS = 2.0
_FRAME_WORDS = 1 << 16


def _end(code: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()
    os._exit(code)


def _report_unraisable(unraisable: Any) -> None:
    if isinstance(unraisable.exc_value, KeyboardInterrupt):  # Ctrl-C fell into a finaliser, which would swallow it.
        _end(INTERRUPTED)
    sys.__unraisablehook__(unraisable)


def _favour_a_quick_start() -> None:
    # Importing and reading a model make many objects and little garbage, so collecting would only walk them again.
    gc.disable()
    collect_again = threading.Timer(_START_SECONDS, gc.enable)
    collect_again.daemon = True
    collect_again.start()
    # numpy's OpenBLAS starts a thread for each core, and by default each spins for 2**28 cycles before it sleeps.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")


def _with_room_for_frames(function: Callable[[], int]) -> int:
    """CPython keeps frames in chunks of 16 KiB, and maps and unmaps one whenever a call crosses into the next.

    Nested imports do that 1,500 times. One very large frame gets a chunk of twice its size, in which all others fit.
    """

    def call() -> int:
        return function()

    call.__code__ = call.__code__.replace(co_stacksize=_FRAME_WORDS)
    return call()


def script() -> NoReturn:
    """Run the command, and end the process after the exit handlers and before the interpreter is taken apart.

    Taking it apart would kill each background thread where it stands, and a thread that is killed inside a native
    library aborts the process.
    """
    code = 1
    pressed = False
    finished = False

    def interrupt(*_: object) -> None:
        nonlocal pressed
        if finished:
            _end(INTERRUPTED)
        pressed = True
        raise KeyboardInterrupt

    sys.unraisablehook = _report_unraisable
    atexit.register(lambda: _end(code))  # The first handler to be registered runs last.
    try:
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # A shell's background job ignores Ctrl-C.
            signal.signal(signal.SIGINT, interrupt)
        _favour_a_quick_start()
        from sdnet.cli.main import main

        code = _with_room_for_frames(main)
    except SystemExit as leaving:
        code = leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None)
    except BaseException:
        if not pressed:  # A library that is interrupted while it is imported may raise any error.
            raise
        code = INTERRUPTED
    finally:
        finished = True
    sys.exit(code)
