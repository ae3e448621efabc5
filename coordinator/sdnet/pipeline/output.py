"""Where the pictures of a batch are saved."""

from __future__ import annotations

import logging
import os
import re
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from sdnet.options import FileName
from sdnet.pictures import PictureError, check_destination, read_metadata, write_new
from sdnet.pipeline.result import Picture
from sdnet_proto.home import home

DEFAULT_NAME, GRID_NAME = "output.png", "grid.png"
_COUNTER = re.compile(r"%0?[0-9]?d")
log = logging.getLogger(__name__)


def _is_folder(output: FileName) -> bool:
    return os.fspath(output).endswith(("/", os.sep)) or os.path.isdir(output)


def _name(output: FileName, index: int) -> Path:
    """out.png, out_2.png and so on, unless the name has a printf counter such as %03d, which starts at 0."""
    path = Path(output)
    if _is_folder(output):
        return path / DEFAULT_NAME
    if _COUNTER.search(path.name):
        return path.with_name(_COUNTER.sub(lambda counter: counter[0] % index, path.name))
    return path.with_stem(f"{path.stem}_{index + 1}") if index else path


def check_output(output: FileName | None, count: int) -> None:
    if output is None:
        return
    for path in dict.fromkeys(_name(output, index) for index in range(count)):
        check_destination(path)
    # Permissions tell only part: a disk may be read-only, and root is told that it may write anywhere.
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as problem:
        raise PictureError(
            f"{path} cannot be written, as no file can be made in {folder}: {problem.strerror}"
        ) from None


def _is_ours(path: Path) -> bool:
    """The user named out.png, but not out_2.png."""
    if not os.path.lexists(path):
        return True
    with suppress(PictureError):
        if path.is_file() and read_metadata(path).record is not None:
            return True
    log.warning("%s was not drawn by sdnet, so it is kept", path)
    return False


class Output:
    """Thread-safe. A file that the user named is replaced. In a folder, a picture takes the first free name."""

    def __init__(self, output: FileName | None, has_grid: bool) -> None:
        self._output, self._has_grid, self._lock = output, has_grid, threading.Lock()

    def save(self, picture: Picture, index: int, stem: str | None = None) -> None:
        """`stem` is its name in a folder. A grid takes the name that was given, and its cells count from 1."""
        if (output := self._output) is None:
            return
        if _is_folder(output):
            self._write(picture, Path(output, f"{stem}.png" if stem else DEFAULT_NAME), named=False)
        elif _COUNTER.search(Path(output).name) or not (index or self._has_grid):
            self._write(picture, _name(output, index), named=True)
        else:
            path = Path(output).with_stem(f"{Path(output).stem}_{index + 1}")
            self._write(picture, path, named=_is_ours(path))

    def save_grid(self, grid: Picture) -> None:
        if (output := self._output) is None:
            return
        if _is_folder(output):
            self._write(grid, Path(output, GRID_NAME), named=False)
        else:
            self._write(grid, Path(output).with_name(_COUNTER.sub("grid", Path(output).name)), named=True)

    def _write(self, picture: Picture, path: Path, named: bool) -> None:
        try:
            with self._lock:
                picture.save(path, overwrite=named)
        except PictureError as problem:
            for folder in (home() / "rescued", Path(tempfile.gettempdir())):
                with suppress(OSError):
                    rescued = write_new(folder / f"sdnet-{picture.seed}.png", picture.png())
                    raise PictureError(f"{problem}. The picture was saved as {rescued} instead") from None
            raise
