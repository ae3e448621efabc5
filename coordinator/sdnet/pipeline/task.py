"""A task is one picture: the list of stages that make it, and the state that those stages pass along."""

from __future__ import annotations

import pkgutil
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from importlib import import_module
from typing import ClassVar, TypeVar
from weakref import WeakSet

import numpy as np
from PIL.Image import Image

from sdnet.cluster import ClusterReport, PlanRequest, Session
from sdnet.context import Context, Events, Step
from sdnet.families import Model
from sdnet.options import ADETAILER, Options
from sdnet.pictures import Raster
from sdnet.pictures.regions import Size
from sdnet.pipeline.denoise import Drawing
from sdnet.pipeline.model_cache import ModelCache, OnceCache
from sdnet.pipeline.prepare import DiffusionSetup
from sdnet.pipeline.prompting import MAX_READINGS
from sdnet.pipeline.repairs import RepairSetup
from sdnet.pipeline.result import Picture
from sdnet.pipeline.upscaling import Upscaling
from sdnet.planning import Place
from sdnet.records.record import Record
from sdnet.runs import Workload
from sdnet.sampling import Noise
from sdnet.scheduler.replicas import Replica
from sdnet.scheduler.scheduler import Scheduler
from sdnet.scheduler.tasks import Attempt, TaskGroup
from sdnet.threads import InOrder
from sdnet_proto.reports import LoadOptions

T = TypeVar("T")

STAGES_PACKAGE = "sdnet.pipeline.stages"
DRAWING_ORDERS = range(10, 61)  # of the stages that a photo skips if it is only repaired
SHARED_KEPT = 6  # a batch shares a few values, and each cell of a grid has its own

_recorded_models: WeakSet[Model] = WeakSet()  # their files' fingerprints are known


@dataclass(frozen=True, eq=False)
class Task:
    """One picture that is ready to be made, any number of times and on any placement."""

    options: Options  # with every default filled in. A batch's tasks share them, so use `seed` and `subseed` below
    asked: Options  # as they were given
    seed: int
    subseed: int
    place: Place
    load_options: LoadOptions
    diffusion: DiffusionSetup | None = None  # None for a picture that is only upscaled
    repairs: tuple[RepairSetup, ...] = ()  # one for each detector
    upscaling: Upscaling | None = None  # of the finished picture
    size: Size = (0, 0)  # after the stages so far, and so in the end that of the saved picture
    suffix: str = ".png"  # of its name in an output folder
    stages: tuple[Stage, ...] = ()

    @property
    def model(self) -> Model | None:
        return self.diffusion.model if self.diffusion else None

    @property
    def only_repairs(self) -> bool:
        """Whether it is a photo of which only the regions are drawn. Its `diffusion` then holds the photo."""
        return self.asked.mode == ADETAILER

    @cached_property
    def workload(self) -> Workload:
        """What the cluster is planned for. Tiles of an upscaler, or a region, count only if they are the whole task."""
        regions = (drawing for repair in self.repairs for drawing in repair.drawings if self.only_repairs)
        main = next(regions, None) or self.diffusion or self.upscaling
        assert main is not None
        return main.workload

    @property
    def plan_request(self) -> PlanRequest:
        return PlanRequest(self.workload, self.place, self.load_options, self.options.failover)

    @property
    def steps(self) -> int:
        """Those of sampling, with one region for each repair, or the tiles of a picture that is only upscaled."""
        if self.diffusion is None:
            return self.upscaler_tiles
        own = 0 if self.only_repairs else self.diffusion.steps
        return own + sum(repair.steps for repair in self.repairs)

    @property
    def upscaler_tiles(self) -> int:
        between = self.diffusion.between if self.diffusion else None
        return sum(upscaling.tiles for upscaling in (between, self.upscaling) if upscaling)

    @property
    def is_all_tiles(self) -> bool:
        """Whether its main work is spread over the workers in tiles."""
        return self.diffusion is None or self.diffusion.inputs.tiles is not None

    def with_stage(self, stage: Stage) -> Task:
        return replace(self, stages=(*self.stages, stage))


class Stage(ABC):
    """One thing that is done to a picture. Every subclass in `sdnet.pipeline.stages` is offered each task."""

    order: ClassVar[int]  # Stages run by rising order. Sampling is 30, upscaling is 70 and saving is 100.

    @classmethod
    @abstractmethod
    def add_to(cls, task: Task, models: ModelCache) -> Task:
        """The task with this stage, or as it is if it has no use for it. This reads and checks, and uses no worker."""

    @abstractmethod
    def run(self, run: TaskRun) -> None:
        """Do the work, and leave the result in `run`."""


@cache
def _load_stages() -> None:
    for module in pkgutil.iter_modules(import_module(STAGES_PACKAGE).__path__):
        import_module(f"{STAGES_PACKAGE}.{module.name}")


def with_stages(task: Task, models: ModelCache) -> Task:
    _load_stages()
    kinds = [Stage]
    for kind in kinds:
        kinds += kind.__subclasses__()
    for kind in sorted((kind for kind in kinds if hasattr(kind, "order")), key=lambda kind: kind.order):
        if not (task.only_repairs and kind.order in DRAWING_ORDERS):
            task = kind.add_to(task, models)
    return task


class StepCounter:
    """Counts one picture's steps over its passes and tiles. A step that two attempts both make counts once."""

    def __init__(self, picture: int, pictures: int, total: int, events: Events) -> None:
        self.total = total
        self.seconds: dict[Hashable, float] = {}
        self._picture = picture
        self._pictures = pictures
        self._events = events
        self._has_begun = False
        self._lock = threading.Lock()

    def begin(self) -> None:
        with self._lock:
            if not self._has_begun:
                self._has_begun = True
                self._events.sampling(self._picture, self._pictures, self.total)

    def change_total(self, more: int) -> None:
        """For when a detector has found how many regions there are to repair."""
        with self._lock:
            self.total += more

    def add(self, key: Hashable, seconds: float, preview: Callable[[], Image]) -> Step | None:
        with self._lock:
            if key in self.seconds:
                return None
            self.seconds[key] = seconds
            step = Step(self._picture, self._pictures, len(self.seconds), self.total, seconds, preview)
            self._events.step(step)
            return step


@dataclass(eq=False)
class SharedState:
    """What the tasks of one request share while they run."""

    scheduler: Scheduler
    job_id: int | None
    saves_files: bool
    report: ClusterReport = field(default_factory=ClusterReport)
    texts: OnceCache = field(default_factory=lambda: OnceCache(MAX_READINGS))  # so that each prompt is encoded once
    values: OnceCache = field(default_factory=lambda: OnceCache(SHARED_KEPT))
    decode_seconds: list[float] = field(default_factory=list)
    latest_step: Step | None = None
    records_due: deque[threading.Thread] = field(default_factory=deque)

    def start_record(self, options: Options, asked: Options, model: Model | None = None) -> Record | None:
        """The record's files are hashed, and its inputs are stored, while the picture is drawn.

        For a model that has been recorded before, that is quick. It then leaves the interpreter to the first step.
        """
        if options.disable_image_metadata:
            return None
        record = Record(options, asked)
        work = record.keep_inputs if self.saves_files else record.work_out
        thread = threading.Thread(target=work, name="sdnet-record", daemon=True)
        if model in _recorded_models:
            self.records_due.append(thread)
        else:
            thread.start()
        if model:
            _recorded_models.add(model)
        return record

    def start_due_records(self) -> None:
        with suppress(IndexError):  # another picture's thread took the last
            while self.records_due:
                self.records_due.popleft().start()


@dataclass(eq=False)
class TaskRun:
    """One attempt at a task. Each stage reads what the earlier ones left here."""

    task: Task
    attempt: Attempt
    shared: SharedState
    steps: StepCounter
    save: Callable[[Picture], None]
    drawing: Drawing | None = None
    latent: np.ndarray | None = None
    image: Image | Raster | None = None
    record: Record | None = None
    source_file: bytes = b""  # of a picture that is only upscaled
    # A tile or a repaired region is drawn by a run of its own, within that of its picture.
    parent: TaskRun | None = None
    part: Hashable = None  # tells it from the picture's other tiles and regions
    tile_noise: Callable[[], Noise] | None = None
    frame: Callable[[Image], Image] | None = None  # shows a tile's preview within the whole picture
    steps_made: int = 0
    exact_at: list[int] = field(default_factory=list)  # the steps that could not be drawn in patches as planned

    @property
    def context(self) -> Context:
        return self.attempt.context

    @property
    def session(self) -> Session:
        return self.attempt.session

    def for_part(
        self, part: Hashable, diffusion: DiffusionSetup, attempt: Attempt, frame: Callable[[Image], Image]
    ) -> TaskRun:
        """A run that draws one tile or region of this picture."""
        task = replace(self.task, diffusion=diffusion, asked=diffusion.asked, repairs=())
        drawing = Drawing(diffusion, self.shared.texts, self.shared.decode_seconds)
        return replace(
            self, task=task, attempt=attempt, drawing=drawing, parent=self, part=part, frame=frame, steps_made=0
        )

    def new_noise(self) -> Noise:
        """Each pass of the sampler starts its noise afresh."""
        if self.tile_noise:
            return self.tile_noise()
        task = self.task
        options = task.options
        return Noise(
            task.seed,
            options.rng,
            task.subseed,
            options.subseed_strength,
            options.sampler_rng,
            options.eta_noise_seed_delta,
        )

    def note_step(self, seconds: float, preview: Callable[[], Image]) -> None:
        self.steps_made += 1
        self.shared.start_due_records()
        key = (self.part, self.steps_made)
        frame = self.frame
        step = self.steps.add(key, seconds, (lambda: frame(preview())) if frame else preview)
        self.shared.latest_step = step or self.shared.latest_step
        self.attempt.note_step(seconds, self.steps_made, self.task.steps)
        if self.parent:
            self.parent.attempt.note_step(seconds, len(self.steps.seconds), self.steps.total)
        self.context.cancellation.check()

    def run_tiles(
        self,
        request: PlanRequest,
        replicas: Sequence[Replica],
        count: int,
        make: Callable[[Attempt], T],
        take: Callable[[int, T], None],
    ) -> None:
        """Have the scheduler spread tiles over the replicas. `take` gets each index and result once, in their order."""
        results: InOrder[T] = InOrder()

        def run(attempt: Attempt) -> None:
            result = make(attempt)
            attempt.claim()
            results.add(attempt.index, result, take)

        group = TaskGroup(request, range(count), run, self.shared.report, replicas, are_tiles=True)
        self.shared.scheduler.run(group, self.context, self.shared.job_id)
