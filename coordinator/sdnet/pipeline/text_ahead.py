"""Encodes the next picture's prompts during a picture's steps, where the text encoder's workers would be idle."""

from __future__ import annotations

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial

from sdnet.cluster import Assignment, Cluster, PlanRequest, Session
from sdnet.cluster.survey import compete
from sdnet.context import Context
from sdnet.pipeline.denoise import Drawing
from sdnet.pipeline.task import Task, TaskRun
from sdnet.runs import Arrays, Phase, PhaseKind
from sdnet_proto.errors import SdnetError

log = logging.getLogger(__name__)


class _LazySession:
    """Opens its session for the first run. A prompt that is already encoded, as in a grid of seeds, makes none."""

    def __init__(self, open_session: Callable[[], Session]) -> None:
        self._open_session = open_session
        self._session: Session | None = None

    def run(self, phase: Phase, inputs: Arrays) -> Arrays:
        if self._session is None:
            self._session = self._open_session()
        return self._session.run(phase, inputs)

    def finish_text(self) -> None:
        if self._session is not None:
            self._session.finish_text()

    def close(self) -> None:
        if self._session is not None:
            self._session.close()


class TextAhead:
    """The results go to the texts that the request shares. An error is left for the next picture to meet again."""

    def __init__(self, cluster: Cluster, context: Context) -> None:
        self._cluster = cluster
        self._context = context.child()
        self._thread = ThreadPoolExecutor(1, "sdnet-text")

    def start(self, run: TaskRun, upcoming: Task) -> None:
        """`run` is about to take its steps, and `upcoming` will follow it on the same workers."""
        diffusion = upcoming.diffusion
        if diffusion is None or diffusion is run.task.diffusion or not diffusion.has_pixels:
            return
        assignment = run.session.assignment
        placement = assignment.plan.placement
        workload = upcoming.workload
        phases = tuple(phase for phase in workload.phases if phase.stage == PhaseKind.TEXT)
        encoding = {
            assignment.workers[name] for phase in phases for each in phase.runs for name in placement[each.module]
        }
        stepping = {assignment.workers[name] for name in workload.stepping_workers(placement)}
        if any(a is b or compete(a, b) for a in encoding for b in stepping):
            return
        request = replace(upcoming.plan_request, workload=replace(workload, phases=phases))
        drawing = Drawing(diffusion, run.shared.texts, run.shared.decode_seconds)
        self._thread.submit(self._encode, drawing, request, assignment)

    def _encode(self, drawing: Drawing, request: PlanRequest, assignment: Assignment) -> None:
        session = _LazySession(partial(self._cluster.open_side_session, request, assignment, self._context))
        try:
            with self._context.active(), closing(session):
                drawing.encoded_texts(session.run)
                session.finish_text()
        except SdnetError as error:
            log.debug("encoding ahead stopped: %s", error)

    def close(self) -> None:
        self._context.cancellation.cancel()
        self._thread.shutdown(cancel_futures=True)
