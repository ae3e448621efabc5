"""Where the pictures of a batch are saved."""

from __future__ import annotations

import logging
import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path

from sdnet.options import FileName
from sdnet.pictures import PictureError, check_destination, read_metadata, write_new
from sdnet.pipeline.result import Picture
from sdnet_proto.home import home

DEFAULT_NAME = "output.png"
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


def check_output(output: FileName, count: int) -> None:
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


def _may_replace(output: FileName, path: Path, index: int) -> bool:
    """The user named out.png, but not out_2.png."""
    if _is_folder(output):
        return False
    if not index or _COUNTER.search(Path(output).name) or not os.path.lexists(path):
        return True
    with suppress(PictureError):
        if path.is_file() and read_metadata(path).record is not None:
            return True
    log.warning("%s was not drawn by sdnet, so it is kept", path)
    return False


def save(picture: Picture, output: FileName, index: int) -> None:
    """A file that the user named is replaced. In a folder, the picture takes the first free name."""
    try:
        path = _name(output, index)
        picture.save(path, overwrite=_may_replace(output, path, index))
    except PictureError as problem:
        for folder in (home() / "rescued", Path(tempfile.gettempdir())):
            with suppress(OSError):
                rescued = write_new(folder / f"sdnet-{picture.seed}.png", picture.png())
                raise PictureError(f"{problem}. The picture was saved as {rescued} instead") from None
        raise
