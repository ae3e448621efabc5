"""Runs a request: gives its tasks to the scheduler, takes each through its stages, and collects the result."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import groupby

from sdnet.cluster import PlanRequest
from sdnet.context import Context, Step, warn
from sdnet.families.interface import UPSCALER
from sdnet.options import FileName
from sdnet.pipeline.model_cache import ModelCache
from sdnet.pipeline.output import InputFiles, Output, output_names
from sdnet.pipeline.request import PICTURES_HELD, Request, prepare_task
from sdnet.pipeline.result import Picture, Result
from sdnet.pipeline.stages.adetailer import ADetailer
from sdnet.pipeline.stages.diffusion import Decode, Denoise
from sdnet.pipeline.stages.save import Save
from sdnet.pipeline.task import SharedState, StepCounter, Task, TaskRun
from sdnet.pipeline.text_ahead import TextAhead
from sdnet.planning.splits import in_flight
from sdnet.scheduler.replicas import Replica
from sdnet.scheduler.scheduler import Scheduler
from sdnet.scheduler.tasks import Attempt, TaskGroup
from sdnet.threads import InOrder

PIXELS_HELD = 64_000_000  # beyond these too, a run keeps its saved pictures on disk alone


class RequestRun:
    """Each picture is saved as soon as it is drawn, so a later failure loses none. The caller hears of them in order.

    No output replaces one of the request's files, or one of `also_read`.
    """

    def __init__(
        self,
        request: Request,
        models: ModelCache,
        scheduler: Scheduler,
        context: Context,
        *,
        job_id: int | None = None,
        also_read: Sequence[FileName] = (),
    ) -> None:
        self.request = request
        self.context = context
        self.began: float | None = None
        self.watcher: Callable[[], None] | None = None  # hears when a picture starts, and when one is announced
        self.announced: dict[int, Picture] = {}
        self._models = models
        self._scheduler = scheduler
        self._options = request.options
        self._shared = SharedState(scheduler, job_id, saves_files=request.options.output is not None)
        self._output = Output(request.asked, output_names(request), InputFiles(request.asked, also_read))
        self._steps = [
            StepCounter(index, request.pictures, task.steps, context.events) for index, task in enumerate(request.tasks)
        ]
        self._saved: dict[int, Picture] = {}
        self._in_order: InOrder[Picture] = InOrder()
        self._savers = ThreadPoolExecutor(thread_name_prefix="sdnet-save")
        self._saving: dict[frozenset[str], Future[None]] = {}  # by the workers that drew it, the latest picture
        self._saving_error: BaseException | None = None
        self._text_ahead = TextAhead(scheduler.cluster, context)
        self._calibrating = threading.Lock()
        pixels = sum(map(math.prod, request.sizes))
        self._unloads = request.pictures > PICTURES_HELD or (request.pictures > 1 and pixels > PIXELS_HELD)

    @property
    def steps_done(self) -> int:
        return sum(len(counter.seconds) for counter in self._steps)

    @property
    def total_steps(self) -> int:
        """It changes when a detector finds more or fewer regions to repair than one."""
        return sum(counter.total for counter in self._steps)

    @property
    def latest_step(self) -> Step | None:
        return self._shared.latest_step

    def run_on_own_plan(self) -> Result:
        """Plan each batch as if it had the cluster to itself, and wait for all the pictures."""
        try:
            for batch in self.request.batches():
                self.context.cancellation.check()
                plan_request = self.request.plan_request(batch)
                group = self._group(plan_request, batch, self._planned_replicas(plan_request, batch))
                self._scheduler.run(group, self.context)
        finally:
            self._text_ahead.close()
            self._savers.shutdown()
            self.announce_the_rest()
            if self._saving_error:  # it is what cancelled the rest
                raise self._saving_error
        return self.result()

    def shared_groups(self) -> list[TaskGroup]:
        """For a job, whose pictures wait their turn on replicas that other jobs use too."""
        tasks = self.request.tasks
        neighbours = groupby(range(len(tasks)), lambda index: (tasks[index].model, tasks[index].plan_request))
        return [self._group(plan_request, list(indices), None) for (_, plan_request), indices in neighbours]

    def announce_the_rest(self) -> None:
        """After a failure, the caller still hears of the pictures that were waiting for an earlier one."""
        self._in_order.flush(self._announce)

    def result(self) -> Result:
        assert self.began is not None
        pictures = tuple(self._saved[index] for index in range(self.request.pictures))
        grid = self._grid(pictures)
        return Result(
            pictures,
            self._options,
            step_seconds=tuple(seconds for counter in self._steps for seconds in counter.seconds.values()),
            decode_seconds=sum(self._shared.decode_seconds),
            seconds=time.perf_counter() - self.began,
            statistics=self._shared.report.statistics(self.context.traffic),
            grid=grid,
            stage_seconds=self.context.clock.seconds(),
        )

    def _planned_replicas(self, request: PlanRequest, batch: Sequence[int]) -> list[Replica]:
        workload = request.workload
        if self.request.tasks[batch[0]].diffusion is None:  # it runs nothing itself, and only hands out tiles
            return [Replica(workload, {})]
        with self.context.span("plan"), self.context.stage("plan"):
            assignment = self._scheduler.cluster.planner.assign(request, self.context)
        self.context.events.planned(assignment.plan)
        placements = in_flight(workload, assignment.plan.placement)
        return [Replica(workload, placement, workers=assignment.workers) for placement in placements]

    def _group(self, request: PlanRequest, indices: Sequence[int], replicas: list[Replica] | None) -> TaskGroup:
        tasks = [self.request.tasks[index] for index in indices]
        are_alike = len({(task.steps, task.size) for task in tasks}) == 1
        has_tiles = any(task.is_all_tiles or task.upscaler_tiles or task.repairs for task in tasks)
        return TaskGroup(
            request,
            indices,
            self._run_task,
            self._shared.report,
            replicas,
            model=tasks[0].model,
            is_uniform=are_alike and not has_tiles,
            one_at_a_time=tasks[0].is_all_tiles,
        )

    def _run_task(self, attempt: Attempt) -> None:
        index = attempt.index
        self.began = self.began or time.perf_counter()
        self._tell_watcher()
        with attempt.context.active():
            task = self._ready(self.request.tasks[index], attempt)
            self._steps[index].total = task.steps
            run = TaskRun(task, attempt, self._shared, self._steps[index], partial(self._save, index))
            if task.diffusion:
                start = partial(self._shared.start_record, task.options, task.asked, task.model)
                run.record = self._shared.values.get(("record", task.diffusion), start)
            with attempt.context.span(f"picture {index + 1}", _track_of(attempt)):
                self._run_stages(run)
                has_next = attempt.entry.is_reserved and index < self.request.pictures - 1
                if has_next and self._shared.saves_files and isinstance(task.stages[-1], Save):
                    attempt.claim()  # before it is closed
                    self._saving[frozenset(attempt.workers)] = self._savers.submit(self._finish_beside_next, run)
                else:
                    self._finish(run)

    def _ready(self, task: Task, attempt: Attempt) -> Task:
        """A task is prepared again if it has forgotten its pixels, or if a trial run shows its model's true size."""
        diffusion = task.diffusion
        if diffusion is None:
            return task
        if task.upscaler_tiles:  # a wrong place for them is refused before anything is drawn
            self._scheduler.cluster.resolver.pins(task.place, [UPSCALER])
        session = attempt.session
        with attempt.context.cancellation.holding(self._calibrating):
            if found := diffusion.model.calibrate(session.run):
                self.context.events.decision("", found)
        if diffusion.has_pixels and diffusion.model.defaults.size == diffusion.native_size:
            return task
        fresh = self._shared.values.get(("task", diffusion), partial(prepare_task, task.asked, self._models))
        if self.request.series.is_plain_batch:
            self._options = fresh.options
        return replace(fresh, seed=task.seed, subseed=task.subseed, place=task.place)

    def _run_stages(self, run: TaskRun) -> None:
        """Runs all but the last, which saves. The picture before it has until this one's decode to be saved."""
        *stages, save = run.task.stages
        try:
            for stage in stages:
                if stage.order >= Decode.order and (saving := self._saving.get(frozenset(run.attempt.workers))):
                    saving.result()
                if isinstance(stage, Denoise) and (upcoming := self._next_on_same_workers(run.attempt)):
                    self._text_ahead.start(run, upcoming)
                stage.run(run)
        except BaseException:
            was_repairing = isinstance(stage, ADetailer)
            was_drawn = run.task.diffusion and run.image is not None and not (was_repairing and run.task.only_repairs)
            if was_drawn and self._shared.saves_files:
                save.run(run)  # a picture that was drawn is not lost to a later stage
                path = self._saved[run.attempt.index].path
                usage = "`-M adetailer` can repair it" if was_repairing else "`sdnet upscale` can enlarge it"
                warn(f"{path} is saved as it was drawn", usage=usage)
            raise

    def _next_on_same_workers(self, attempt: Attempt) -> Task | None:
        """It is known only where one replica draws the whole batch."""
        group = attempt.group
        if len(group.replicas or ()) == 1 and attempt.index < group.indices[-1]:
            return self.request.tasks[attempt.index + 1]
        return None

    def _finish(self, run: TaskRun) -> None:
        index = run.attempt.index
        run.task.stages[-1].run(run)
        self._in_order.add(index, self._saved[index], self._announce)

    def _finish_beside_next(self, run: TaskRun) -> None:
        try:
            with run.context.active():
                self._finish(run)
        except BaseException as error:
            self._saving_error = self._saving_error or error
            self.context.cancellation.cancel()

    def _save(self, index: int, picture: Picture) -> None:
        picture.index = index
        picture.varied = self.request.series.cells[index].varied
        self._saved[index] = picture
        self._output.save(picture, index)

    def _announce(self, index: int, picture: Picture) -> None:
        self.announced[index] = picture
        self.context.events.picture(picture)
        self._tell_watcher()
        if self._unloads:
            picture.unload()

    def _tell_watcher(self) -> None:
        if watcher := self.watcher:
            watcher()

    def _grid(self, pictures: Sequence[Picture]) -> Picture | None:
        image = self.request.series.grid(picture.image for picture in pictures)
        if image is None:
            return None
        grid = Picture(image, pictures[0].seed, pictures[0].parameters, None)
        self._output.save_grid(grid)
        return grid


def _track_of(attempt: Attempt) -> str:
    """On the trace, pictures that are drawn side by side have a track each."""
    number = attempt.group.replicas.index(attempt.replica) if attempt.group.replicas else 0
    return f"pictures {number + 1}" if number else "picture"
