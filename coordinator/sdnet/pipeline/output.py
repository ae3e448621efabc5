"""Where the pictures of a batch are saved."""

from __future__ import annotations

import os
import re
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from sdnet.context import warn
from sdnet.lookup.files import files_in
from sdnet.options import FieldKind, FileName, Options, files_of
from sdnet.options.axes import with_paths
from sdnet.pictures import PictureError, check_destination, read_metadata, write_new
from sdnet.pictures.writing import FORMATS, numbered_names
from sdnet.pipeline.result import Picture
from sdnet_proto.errors import Flag
from sdnet_proto.home import home
from sdnet_proto.storage import clear_partials

DEFAULT_NAME, GRID_NAME = "output.png", "grid.png"
_COUNTER = re.compile(r"%0?[0-9]?d")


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


class InputFiles:
    """The files that a run reads, which none of its outputs may replace under any name."""

    def __init__(self, options: Options, further: Iterable[FileName] = ()) -> None:
        names = [*further, *(each for each in _input_pictures(options) if isinstance(each, str))]
        for axis in options.vary:
            with_paths(axis, names.append)
        names += [file for name in names if os.path.isdir(name) for file in Path(name).glob("*")]
        names += [name for _, name in files_in(options)]
        self._identities = set(map(_identity, names)) - {None}

    def __contains__(self, path: FileName) -> bool:
        return _identity(path) in self._identities

    def refuse(self, flag: str, path: FileName) -> None:
        if path in self:
            raise PictureError(f"{flag} would replace {os.fspath(path)}, which this run reads; choose another name")


def _input_pictures(options: Options) -> list[object]:
    return [picture for _, picture in files_of(options, FieldKind.PICTURE)]


def _identity(path: FileName) -> tuple[int, int] | None:
    with suppress(OSError, ValueError):
        status = os.stat(os.path.expanduser(path))
        return status.st_dev, status.st_ino
    return None


def check_output(options: Options, count: int) -> None:
    if (output := options.output) is None:
        return
    for path in dict.fromkeys(_name(output, index) for index in range(count)):
        check_destination(path)
    if options.embed_inputs and FORMATS.get(path.suffix.lower()) == "JPEG" and _input_pictures(options):
        raise PictureError("a JPEG has no room for ", Flag("embed_inputs"), remedy=f"save {path.name} as PNG or WebP")
    # Permissions tell only part: a disk may be read-only, and root is told that it may write anywhere.
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as problem:
        raise PictureError(
            f"{path} cannot be written, as no file can be made in {folder}: {problem.strerror}"
        ) from None


def _is_ours(path: Path) -> bool:
    with suppress(PictureError):
        return path.is_file() and read_metadata(path).record is not None
    return False


class Output:
    """Thread-safe. A file that the user named is replaced. In a folder, a picture takes the first free name.

    `names` has each picture's name in a folder. A grid takes the name that was given, and its cells count from 1.
    """

    def __init__(self, options: Options, names: Sequence[str], inputs: InputFiles) -> None:
        self._output = options.output
        self._has_grid = bool(options.vary)
        self._names = names
        self._inputs = inputs
        self._free_names: list[Path] = []
        self._candidates: dict[str, Iterator[Path]] = {}
        self._lock = threading.Lock()
        if self._output is not None and not _is_folder(self._output):
            named = [*map(self._named, range(len(names))), self._grid_name() if self._has_grid else None]
            for path in filter(None, named):
                inputs.refuse("-o", path)
        if self._output is not None:
            clear_partials([_name(self._output, 0).parent], {})

    def save(self, picture: Picture, index: int) -> None:
        if (output := self._output) is None:
            return
        if _is_folder(output):
            self._write(picture, self._free_name(Path(output), index), overwrite=False)
        elif path := self._named(index):
            self._write(picture, path, overwrite=True)
        else:
            path = Path(output).with_stem(f"{Path(output).stem}_{index + 1}")
            self._write(picture, path, overwrite=self._may_replace(path))

    def save_grid(self, grid: Picture) -> None:
        if (output := self._output) is None:
            return
        if _is_folder(output):
            self._write(grid, Path(output, GRID_NAME), overwrite=False)
        else:
            self._write(grid, self._grid_name(), overwrite=True)

    def _named(self, index: int) -> Path | None:
        """The user named out.png and every out_%d.png, but not out_2.png."""
        assert self._output is not None
        is_named = _COUNTER.search(Path(self._output).name) or not (index or self._has_grid)
        return _name(self._output, index) if is_named else None

    def _grid_name(self) -> Path:
        assert self._output is not None
        return Path(self._output).with_name(_COUNTER.sub("grid", Path(self._output).name))

    def _may_replace(self, path: Path) -> bool:
        if path in self._inputs:
            warn(f"{path} is an input of this run, so it is kept")
        elif os.path.lexists(path) and not _is_ours(path):
            warn(f"{path} was not drawn by sdnet, so it is kept")
        else:
            return True
        return False

    def _free_name(self, folder: Path, index: int) -> Path:
        """Names are handed out in the batch's order, whichever worker finishes first."""
        with self._lock:
            for wanted in self._names[len(self._free_names) : index + 1]:
                candidates = self._candidates.setdefault(wanted, numbered_names(folder / wanted))
                free = (path for path in candidates if not os.path.lexists(path))
                self._free_names.append(
                    next(path for path in free if path.name == wanted or path.name not in self._names)
                )
            return self._free_names[index]

    def _write(self, picture: Picture, path: Path, overwrite: bool) -> None:
        try:
            picture.save(path, overwrite=overwrite)
        except PictureError as problem:
            # The temporary folder is everyone's, so the picture gets one of its own there.
            for folder in (lambda: home() / "rescued", lambda: Path(tempfile.mkdtemp(prefix="sdnet-rescued-"))):
                with suppress(OSError):
                    rescued = write_new(folder() / f"sdnet-{picture.seed}.png", picture.png())
                    raise PictureError(f"{problem}. The picture was saved as {rescued} instead") from None
            raise
