"""A request is what `Options` ask for, once they are read and checked: a list of tasks, one for each picture."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from sdnet.cluster import PlanRequest
from sdnet.lookup.files import with_files_found, with_wildcards_found
from sdnet.options import ADETAILER, UPSCALE, Options
from sdnet.options.expansion import Cell, Series, expand, relevant, with_seeds
from sdnet.pictures.regions import Size
from sdnet.pipeline.model_cache import ModelCache
from sdnet.pipeline.output import check_output
from sdnet.pipeline.photo_repair import photo_options, prepare_photo
from sdnet.pipeline.prepare import load_options_of, prepare_diffusion, read_place
from sdnet.pipeline.task import Task, with_stages
from sdnet.text.files import listing_once
from sdnet_proto.errors import SdnetError

PICTURES_HELD = 16  # a longer run keeps its inputs and its saved pictures on disk alone


@dataclass(frozen=True, eq=False)
class Request:
    options: Options  # with the defaults that hold for all its pictures filled in, and a random seed drawn
    asked: Options  # before they were filled in, so that the input pictures still have their names
    series: Series
    tasks: tuple[Task, ...]  # one for each cell of the series

    @property
    def pictures(self) -> int:
        return len(self.tasks)

    @property
    def sizes(self) -> tuple[Size, ...]:
        """Those of the finished pictures."""
        return tuple(task.size for task in self.tasks)

    def batches(self) -> list[list[int]]:
        """The indices of neighbouring tasks that one plan serves, so that they can be drawn side by side."""

        def key(index: int) -> object:
            task = self.tasks[index]
            if task.is_all_tiles:
                return task.diffusion or task
            return task.model, task.workload.modules, task.place.key, task.load_options, task.options.failover

        return [list(indices) for _, indices in groupby(range(self.pictures), key)]

    def plan_request(self, batch: Sequence[int]) -> PlanRequest:
        """A batch is planned as so many pictures like its first."""
        first = self.tasks[batch[0]].plan_request
        pictures = sum(self.tasks[index].workload.pictures for index in batch)
        return replace(first, workload=replace(first.workload, pictures=pictures))

    def left_out_of_plan(self) -> Iterator[str]:
        """Sentences on what the plan of the first batch does not cover."""
        planned = [self.tasks[index] for index in self.batches()[0]]
        if len(planned) < self.pictures:
            yield f"this covers {len(planned)} of the {self.pictures} pictures; the rest are planned in their turn"
        for number, repair in enumerate(planned[0].repairs):
            each = "each region takes {} steps at {}x{}".format(repair.steps, *repair.size)
            is_planned = planned[0].only_repairs and not number
            yield f"the time {'is for one region of' if is_planned else 'leaves out'} the repair, in which {each}"
        if tiles := sum(task.upscaler_tiles for task in planned if task.diffusion):
            yield f"the time leaves out the upscaler, whose tiles ({tiles}) go to its workers as they come free"


@listing_once()
def read_request(options: Options, models: ModelCache) -> Request:
    options = with_seeds(relevant(options))
    series = expand(with_wildcards_found(options))
    check_output(options, len(series.cells))
    if series.is_plain_batch:
        first = prepare_task(options, models)
        rest = (replace(first, seed=cell.options.seed, subseed=cell.options.subseed) for cell in series.cells[1:])
        return Request(first.options, first.asked, series, (first, *rest))
    tasks = _tasks_of(series.cells, models)
    # The other defaults depend on what the series varies.
    names = () if options.vary else ("steps", "cfg_scale", "sampling_method", "scheduler")
    filled = replace(options, **{name: getattr(tasks[0].options, name) for name in names})
    return Request(filled, options, series, tuple(tasks))


def prepare_task(options: Options, models: ModelCache, like: Task | None = None) -> Task:
    """The task for the first seed of `options`. It shares the input pictures of `like`, if they are the same."""
    asked = with_files_found(options)
    only_upscales = asked.mode == UPSCALE
    place = read_place(asked.place, "auto" if only_upscales else asked.split)
    task = Task(asked, asked, asked.seed, asked.subseed, place, load_options_of(asked))
    if not only_upscales:
        earlier = like.diffusion if like else None
        if asked.mode == ADETAILER:
            diffusion = prepare_photo(asked, place, models, earlier)
            settled = photo_options(diffusion, asked)
        else:
            diffusion = prepare_diffusion(asked, place, models, earlier)
            settled = diffusion.options
        task = replace(task, options=settled, diffusion=diffusion, size=diffusion.inputs.final_size)
    return with_stages(task, models)


def _tasks_of(cells: Sequence[Cell], models: ModelCache) -> list[Task]:
    tasks: list[Task] = []
    latest = None
    for cell in cells:
        try:
            latest = prepare_task(cell.options, models, latest)
        except SdnetError as error:
            if error.problem.field in cell.varied_fields:  # the value at fault is the grid's, and not the option's own
                error.problem = replace(error.problem, field="vary")
            raise
        is_too_much = tasks and len(cells) > PICTURES_HELD
        tasks.append(_without_own_pixels(latest, tasks[0]) if is_too_much else latest)
    return tasks


def _without_own_pixels(task: Task, first: Task) -> Task:
    """A task that has input pictures of its own forgets them, and is prepared again when its turn comes."""
    if task.diffusion is None or first.diffusion is None:
        return task
    inputs = task.diffusion.inputs
    if inputs is first.diffusion.inputs or not (inputs.start or inputs.maps or inputs.references):
        return task
    return replace(task, options=task.asked, diffusion=task.diffusion.without_pixels())
