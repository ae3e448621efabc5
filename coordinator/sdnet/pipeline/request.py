"""What a call asks for, once it is read and checked: a batch to draw, a picture to enlarge, or a series of those."""

from __future__ import annotations

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TypeAlias

from sdnet import pictures
from sdnet.families import Model
from sdnet.families.upscalers import Upscaler
from sdnet.options import MAX_BATCH, UPSCALE, OptionError, Options
from sdnet.pictures.regions import Size
from sdnet.pipeline.enlargement import Enlargement, Enlargements
from sdnet.pipeline.library import Library
from sdnet.pipeline.naming import with_files_found, with_wildcards_found
from sdnet.pipeline.output import check_output
from sdnet.pipeline.prepare import Prepared, load_options_of, prepare, read_place
from sdnet.planning import Place
from sdnet.runs import Workload
from sdnet.series import Series, expand
from sdnet.series.upscaling import relevant
from sdnet.text.files import listing_once
from sdnet_proto.reports import LoadOptions

RANDOM_SEEDS = 2**32  # other tools take no larger seed
PICTURES_HELD = 16  # a longer run keeps its inputs and its saved pictures on disk alone


@dataclass(frozen=True, eq=False)
class Upscaling:
    """One picture to enlarge. It is decoded when its turn comes, since a folder of photos would not fit in memory."""

    options: Options
    how: Enlargement
    place: Place
    load_options: LoadOptions
    mode: str  # its colour mode
    pictures = 1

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


@listing_once()
def read_request(options: Options, library: Library) -> Request:
    options = _with_seeds(relevant(options))
    series = expand(with_wildcards_found(options))
    if series is None:
        return _part(options, library)
    check_output(options, len(series.cells))
    parts: list[Part] = []
    latest = None
    for cell in series.cells:
        latest = _part(cell.options, library, latest)
        if (
            parts
            and isinstance(latest, Prepared)
            and len(series.cells) > PICTURES_HELD
            and _has_own_pixels(latest, parts[0])
        ):
            parts.append(latest.without_pixels())
        else:
            parts.append(latest)
    return PreparedSeries(_as_filled(options, parts[0].options), series, tuple(parts))


def _has_own_pixels(part: Prepared, first: Part) -> bool:
    inputs = part.inputs
    is_shared = isinstance(first, Prepared) and inputs is first.inputs
    return not is_shared and bool(inputs.start or inputs.maps or inputs.references)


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


def _part(options: Options, library: Library, before: Part | None = None) -> Part:
    options = with_files_found(options)
    if options.mode != UPSCALE:
        return prepare(options, library, before if isinstance(before, Prepared) else None)
    check_output(options, 1)
    if options.init_img is None:
        raise OptionError("--init-img must name the picture to enlarge")
    raster = pictures.read_raster(options.init_img)  # decoded now, so that a damaged file is refused early
    how = Enlargements(options, library).of_finished(raster.size)
    if how is None:
        raise OptionError("--upscale-model must name the network's file, or Lanczos")
    # Half precision has too few digits for 16 bits.
    computed = replace(options, type="f32") if raster.is_deep and options.type == "auto" else options
    return Upscaling(options, how, read_place(options.place, "auto"), load_options_of(computed), raster.mode)
