"""What a call asks for, once it is read and checked: a batch to draw, a picture to enlarge, or a series of those."""

from __future__ import annotations

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TypeAlias

from PIL.Image import Image

from sdnet import pictures
from sdnet.families import Model
from sdnet.families.upscalers import Upscaler
from sdnet.files.progress import Progress
from sdnet.options import MAX_BATCH, UPSCALE, OptionError, Options
from sdnet.pictures.regions import Size
from sdnet.pipeline.enlargement import Enlargement, Enlargements, find_upscaler
from sdnet.pipeline.library import Library
from sdnet.pipeline.naming import with_files_found, with_wildcards_found
from sdnet.pipeline.output import check_output
from sdnet.pipeline.prepare import Prepared, load_options_of, prepare, read_place
from sdnet.planning import Place
from sdnet.runs import Workload
from sdnet.series import Series, expand
from sdnet.series.upscaling import relevant
from sdnet_proto.reports import LoadOptions

RANDOM_SEEDS = 2**32  # other tools take no larger seed


@dataclass(frozen=True, eq=False)
class Upscaling:
    """One picture to enlarge. It is decoded when its turn comes, since a folder of photos would not fit in memory."""

    options: Options
    how: Enlargement
    place: Place
    load_options: LoadOptions
    pictures = 1

    def picture(self) -> Image:
        assert self.options.init_img is not None
        return pictures.read_picture(self.options.init_img, alpha=True)

    @property
    def model(self) -> Upscaler | None:
        return self.how.network

    @property
    def workload(self) -> Workload:
        return self.how.workload

    @property
    def total_steps(self) -> int:
        return self.how.tiles

    @property
    def sizes(self) -> tuple[Size, ...]:
        return (self.how.size,)


Part: TypeAlias = Prepared | Upscaling


@dataclass(frozen=True, eq=False)
class PreparedSeries:
    """Pictures that differ in more than their seeds. To a scheduler it is a batch like its first ones."""

    options: Options
    series: Series
    parts: tuple[Part, ...]  # one for each cell

    @property
    def model(self) -> Model | Upscaler | None:
        return self.parts[0].model

    @property
    def place(self) -> Place:
        return self.parts[0].place

    @property
    def load_options(self) -> LoadOptions:
        return self.parts[0].load_options

    @property
    def workload(self) -> Workload:
        return workload_of(groups(self.parts)[0])

    @property
    def pictures(self) -> int:
        return len(self.parts)

    @property
    def total_steps(self) -> int:
        return sum(part.total_steps for part in self.parts)

    @property
    def sizes(self) -> tuple[Size, ...]:
        return tuple(part.sizes[0] for part in self.parts)


Request: TypeAlias = Prepared | Upscaling | PreparedSeries


def groups(parts: Sequence[Part]) -> list[list[Part]]:
    """Neighbours that one plan serves, so that they can be drawn side by side."""

    def key(part: Part) -> object:
        if isinstance(part, Upscaling) or part.inputs.tiles:
            return part
        return part.model, part.workload.modules, part.place.key, part.load_options, part.options.failover

    return [list(group) for _, group in groupby(parts, key)]


def workload_of(group: Sequence[Part]) -> Workload:
    return replace(group[0].workload, pictures=sum(part.workload.pictures for part in group))


def unplanned(request: Request) -> Iterator[str]:
    """What its `workload` leaves out."""
    planned = groups(request.parts)[0] if isinstance(request, PreparedSeries) else [request]
    if isinstance(request, PreparedSeries) and len(planned) < request.pictures:
        yield f"this covers {len(planned)} of the {request.pictures} pictures; the rest are planned in their turn"
    drawn = [part for part in planned if isinstance(part, Prepared)]
    if tiles := sum(how.tiles for part in drawn for how in (part.between, part.after) if how):
        yield f"the time leaves out the upscaler, whose tiles ({tiles}) go to its workers as they come free"


def read_request(options: Options, library: Library, progress: Progress) -> Request:
    options = _with_seeds(relevant(options))
    series = expand(with_wildcards_found(options))
    if series is None:
        return _part(options, library, progress)
    check_output(options.output, len(series.cells))
    parts: list[Part] = []
    for cell in series.cells:
        parts.append(_part(cell.options, library, progress, parts[-1] if parts else None))
    return PreparedSeries(_as_filled(options, parts[0].options), series, tuple(parts))


def _with_seeds(options: Options) -> Options:
    if min(options.seed, options.subseed) >= 0:
        return options
    seed, subseed = (
        secrets.randbelow(RANDOM_SEEDS - MAX_BATCH) if each < 0 else each for each in (options.seed, options.subseed)
    )
    return replace(options, seed=seed, subseed=subseed if options.subseed_strength or options.vary else 0)


def _as_filled(options: Options, first: Options) -> Options:
    """With the defaults that hold for the whole series. Others depend on what it varies."""
    names = () if options.vary else ("steps", "cfg_scale", "sampling_method", "scheduler")
    return replace(options, **{name: getattr(first, name) for name in names})


def _part(options: Options, library: Library, progress: Progress, before: Part | None = None) -> Part:
    if (folder := options.upscalers_dir) is not None:
        options = replace(
            options,
            upscale_model=options.upscale_model and find_upscaler(options.upscale_model, folder),
            hires_upscaler=str(find_upscaler(options.hires_upscaler, folder)),
            upscalers_dir=None,
        )
    options = with_files_found(options)
    if options.mode != UPSCALE:
        return prepare(options, library, progress, before if isinstance(before, Prepared) else None)
    check_output(options.output, 1)
    if options.init_img is None:
        raise OptionError("--init-img must name the picture to enlarge")
    how = Enlargements(options, library, progress).of_finished(pictures.read_size(options.init_img))
    if how is None:
        raise OptionError("--upscale-model must name the network's file, or Lanczos")
    return Upscaling(options, how, read_place(options.place, "auto"), load_options_of(options))
