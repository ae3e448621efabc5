"""Standard output and error, made safe for any file name. A name must neither drive a terminal nor fail to print."""

from __future__ import annotations

import codecs
import io
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

from sdnet_proto.errors import UNPRINTABLE

# A progress bar begins each of its writes by returning to the start of the line, or by moving up.
_BAR_MOVEMENT = re.compile(r"\r|(?:\x1b\[A)+\Z")
_NAME_BYTES = "sdnet-name-bytes"


def escaped(text: str) -> str:
    """The text with control and bidirectional characters written out, as in \\x1b. Line breaks stay."""
    return UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def on_one_line(text: str) -> str:
    return escaped(text).replace("\n", "\\n")


class _EscapingStream:
    def __init__(self, stream: TextIO, shows_bars: bool) -> None:
        self._stream = stream
        self._shows_bars = shows_bars

    def write(self, text: str) -> int:
        movement = _BAR_MOVEMENT.match(text) if self._shows_bars else None
        start = movement.end() if movement else 0
        self._stream.write(text[:start] + escaped(text[start:]))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _name_bytes(error: UnicodeError) -> tuple[str | bytes, int]:
    """The bytes of a name that could not be decoded, or an escape for other text that the encoding lacks."""
    assert isinstance(error, UnicodeEncodeError)
    try:
        return codecs.lookup_error("surrogateescape")(error)
    except UnicodeError:
        return codecs.backslashreplace_errors(error)


codecs.register_error(_NAME_BYTES, _name_bytes)


@contextmanager
def safe_streams() -> Iterator[None]:
    """Text for people is escaped. Standard output in a pipe or a file is for scripts, and keeps its true bytes."""
    with ExitStack() as stack:
        # Python has None for a stream that was closed before the command started.
        output: Any = sys.stdout or stack.enter_context(open(os.devnull, "w"))
        errors: Any = sys.stderr or stack.enter_context(open(os.devnull, "w"))
        if isinstance(output, io.TextIOWrapper):
            encoding = output.encoding if output.isatty() else sys.getfilesystemencoding()
            output.reconfigure(encoding=encoding, errors=_NAME_BYTES)
        output = _EscapingStream(output, shows_bars=False) if output.isatty() else output
        errors = _EscapingStream(errors, shows_bars=errors.isatty())
        with redirect_stdout(output), redirect_stderr(errors):
            yield
