"""Where the pictures of a batch are saved."""

from __future__ import annotations

import os
import re
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from sdnet.context import warn
from sdnet.lookup.files import files_in
from sdnet.options import PRESET_OPTIONS, FieldKind, FileName, Options, files_of, name_templates
from sdnet.options.axes import with_paths
from sdnet.pictures import PictureError, check_destination, read_metadata, write_new
from sdnet.pictures.writing import SUFFIXES, check_fits, format_of, numbered_names
from sdnet.pipeline.result import Picture
from sdnet_proto.errors import Flag
from sdnet_proto.home import home
from sdnet_proto.storage import clear_partials

if TYPE_CHECKING:
    from sdnet.pipeline.request import Request
    from sdnet.pipeline.task import Task

_COUNTER = re.compile(r"%0?[0-9]?d")


def _is_folder(output: FileName) -> bool:
    return os.fspath(output).endswith(("/", os.sep)) or os.path.isdir(output)


def _suffix(options: Options, default: str = ".png") -> str:
    return SUFFIXES[options.output_format] if options.output_format else default


class _Destination(NamedTuple):
    """What -o means: a folder, a file in it, or a template for the names in it."""

    folder: Path
    file: str = ""
    template: str = ""  # without its ending
    suffix: str = ""  # the template's, if it has one

    @classmethod
    def of(cls, options: Options) -> _Destination:
        assert options.output is not None
        path = Path(options.output)
        if _is_folder(options.output):
            return cls(path)
        if not name_templates.is_template(path.name):
            return cls(path.parent, file=path.name + ("" if path.suffix else _suffix(options, "")))
        suffix = "" if "}" in path.suffix else path.suffix
        return cls(path.parent, template=path.name.removesuffix(suffix), suffix=suffix)

    def path(self, index: int) -> Path:
        """out.png, out_2.png and so on, unless the name has a printf counter such as %03d, which starts at 0."""
        path = self.folder / self.file
        if _COUNTER.search(self.file):
            return path.with_name(_counted(self.file, index))
        return path.with_stem(f"{path.stem}_{index + 1}") if index else path


def _grid_path(destination: _Destination) -> Path:
    return destination.folder / _COUNTER.sub("grid", destination.file)


def _counted(name: str, index: int) -> str:
    return _COUNTER.sub(lambda counter: counter[0] % index, name)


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
    if options.output is None:
        return
    destination = _Destination.of(options)
    name_templates.check_fields(destination.template)
    if name_templates.fields_in(destination.folder.name) and not destination.folder.exists():
        raise PictureError(
            f"a field may be in a file's name, but not in a folder's: {destination.folder}", field="output"
        )
    paths = [destination.folder / f"output{destination.suffix or _suffix(options)}"]
    if destination.file:
        paths = [destination.path(index) for index in range(count)]
    for path in paths:
        check_destination(path)
    if options.embed_inputs and format_of(path) == "JPEG" and _input_pictures(options):
        raise PictureError("a JPEG has no room for ", Flag("embed_inputs"), remedy=f"save {path.name} as PNG or WebP")
    # Permissions tell only part: a disk may be read-only, and root is told that it may write anywhere.
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as problem:
        raise PictureError(
            f"{path} cannot be written, as no file can be made in {folder}: {problem.strerror}"
        ) from None


def output_names(request: Request) -> list[str]:
    """The name that each picture is meant to have. It raises for one that cannot be written, before any is drawn."""
    options = request.asked
    if options.output is None:
        return []
    destination = _Destination.of(options)
    now = datetime.now()
    names = []
    for index, (task, cell) in enumerate(zip(request.tasks, request.series.cells, strict=True)):
        suffix = destination.suffix or _suffix(options, task.suffix)
        if destination.file:
            name = destination.path(index).name
        elif destination.template:
            size = {"width": str(task.size[0]), "height": str(task.size[1])}
            template = name_templates.partly_filled(_counted(destination.template, index), size)
            settings = _as_drawn(task, request.options)
            name = name_templates.filled(template, settings, number=index + 1, source=cell.source, when=now) + suffix
            check_destination(destination.folder / name)
        else:
            is_named_after_input = cell.own_input or task.diffusion is None or task.only_repairs
            name = (Path(cell.source).stem if is_named_after_input and cell.source else "output") + suffix
        check_fits(Path(name), task.size)
        names.append(name)
    if options.quality and all(format_of(Path(name)) == "PNG" for name in names):
        warn(Flag("quality"), " has no effect on a PNG", usage="end the name in .jpg or .webp, or give --format")
    return names


def _as_drawn(task: Task, of_request: Options) -> Options:
    """A task that has forgotten its pixels has also forgotten the model's defaults, which its request still has."""
    defaults = {name: getattr(of_request, name) for name in PRESET_OPTIONS if getattr(task.options, name) is None}
    return replace(task.options, seed=task.seed, subseed=task.subseed, **defaults)


def _is_ours(path: Path) -> bool:
    with suppress(PictureError):
        return path.is_file() and read_metadata(path).record is not None
    return False


class Output:
    """Thread-safe. A file that the user named is replaced. In a folder or by a template, a picture takes a free name.

    `names` are those of `output_names`. A grid takes the name that was given, and its cells count from 1.
    """

    def __init__(self, options: Options, names: Sequence[str], inputs: InputFiles) -> None:
        self._options = options
        self._destination = None if options.output is None else _Destination.of(options)
        self._names = names
        self._inputs = inputs
        self._free_names: list[Path] = []
        self._candidates: dict[str, Iterator[Path]] = {}
        self._lock = threading.Lock()
        if (destination := self._destination) is None:
            return
        if destination.file:
            named = [destination.path(index) for index in range(len(names)) if self._is_named(destination, index)]
            for path in [*named, _grid_path(destination)] if options.vary else named:
                inputs.refuse("-o", path)
        clear_partials([destination.folder], {})

    def save(self, picture: Picture, index: int) -> None:
        if (destination := self._destination) is None:
            return
        if not destination.file:
            self._write(picture, self._free_name(destination.folder, index), overwrite=False)
        elif self._is_named(destination, index):
            self._write(picture, destination.path(index), overwrite=True)
        else:
            first = destination.path(0)
            path = first.with_stem(f"{first.stem}_{index + 1}")
            self._write(picture, path, overwrite=self._may_replace(path))

    def save_grid(self, grid: Picture) -> None:
        if (destination := self._destination) is None:
            return
        if destination.file:
            self._write(grid, _grid_path(destination), overwrite=True)
        else:
            suffix = destination.suffix or _suffix(self._options)
            self._write(grid, destination.folder / f"grid{suffix}", overwrite=False)

    def _is_named(self, destination: _Destination, index: int) -> bool:
        """The user named out.png and every out_%d.png, but not out_2.png."""
        return bool(_COUNTER.search(destination.file)) or not (index or self._options.vary)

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
            picture.save(path, overwrite=overwrite, quality=self._options.quality)
        except PictureError as problem:
            # The temporary folder is everyone's, so the picture gets one of its own there.
            for folder in (lambda: home() / "rescued", lambda: Path(tempfile.mkdtemp(prefix="sdnet-rescued-"))):
                with suppress(OSError):
                    rescued = write_new(folder() / f"sdnet-{picture.seed}.png", picture.png())
                    raise PictureError(f"{problem}. The picture was saved as {rescued} instead") from None
            raise
