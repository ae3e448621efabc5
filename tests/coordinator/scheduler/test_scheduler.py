"""The scheduler's decisions, over simulated workers."""

import gc
import threading
import time
import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby

import pytest
from PIL import Image

from sdnet import Cancelled, Options, Picture, SdnetError
from sdnet.jobs import Busy, JobQueue
from sdnet.scheduler.replicas import Replica
from support.simulated import SimulatedPipeline, SimulatedWorker, drawn_by
from support.workers import wait_until

JOB = Options(prompt="a house", model="demo", steps=4)
HOUR = 3600


@contextmanager
def scheduled(*workers, stages=(), **settings):
    with SimulatedPipeline(*workers, stages=stages) as pipeline, JobQueue(pipeline, **settings) as scheduler:
        if len(workers) > 1:
            scheduler.snapshot()
            wait_until(lambda: sum(bool(view.flops) for view in scheduler.snapshot().workers) == len(workers))
        yield scheduler, pipeline.roster


def results(jobs):
    return [name for job in jobs for name in drawn_by(job)]


def test_every_worker_draws_by_its_speed():
    with scheduled(SimulatedWorker("fast", 0.01), SimulatedWorker("slow", 0.05), bulk=True) as (scheduler, _):
        jobs = [scheduler.submit(JOB) for _ in range(40)]
        scheduler.drain()
        counts = Counter(results(jobs))
        assert counts["fast"] > counts["slow"] > 0
        assert {view.name: view.pictures for view in scheduler.snapshot().workers} == counts


def test_a_job_waits_for_a_fast_worker_rather_than_take_a_slow_one():
    phone = SimulatedWorker("phone", HOUR)
    with scheduled(SimulatedWorker("gpu", 0.01), phone) as (scheduler, _):
        assert set(results([scheduler.submit(JOB) for _ in range(6)])) == {"gpu"}
    assert not phone.models


@pytest.mark.parametrize("claimed", [HOUR, 0.01])
def test_a_slow_phone_never_holds_up_the_end(claimed):
    phone = SimulatedWorker("phone", HOUR, claimed)
    with scheduled(SimulatedWorker("gpu", 0.02), phone, bulk=True) as (scheduler, _):
        jobs = [scheduler.submit(JOB) for _ in range(6)]
        wait_until(lambda: phone.models)
        scheduler.drain()
        assert set(results(jobs)) == {"gpu"}


def test_workers_join_and_leave():
    first = SimulatedWorker("first", 0.05)
    with scheduled(first, bulk=True) as (scheduler, roster):
        jobs = [scheduler.submit(JOB) for _ in range(20)]
        jobs[0].result(60)
        roster.join(SimulatedWorker("second", 0.005))
        roster.lose(first)
        assert Counter(results(jobs))["second"] >= 10
        assert [view.name for view in scheduler.snapshot().workers] == ["second"]


def test_jobs_for_a_warm_model_go_first_but_none_starves():
    worker, other = SimulatedWorker("a", 0.001), replace(JOB, prediction="v")
    with scheduled(worker, bulk=True) as (scheduler, _):
        with worker.busy:
            jobs = [scheduler.submit(options) for options in [JOB, other] * 5 + [JOB] * 30]
        results(jobs)
    runs = [len(list(run)) for _, run in groupby(worker.models)]
    assert len(runs) == 3 and runs[1] == 5 and runs[0] <= 18


def test_the_next_job_starts_before_the_last_one_ends():
    with scheduled(SimulatedWorker("a", 0.2), bulk=True) as (scheduler, _):
        first, second, third = (scheduler.submit(replace(JOB, steps=2)) for _ in range(3))
        states = []
        first.add_done_callback(lambda _: states.extend([second.state, third.state]))
        wait_until(lambda: states)
        assert states[0] == "running"


def test_a_full_queue_is_busy_and_cancelling_makes_room():
    with scheduled(SimulatedWorker("a", HOUR), queue_size=2) as (scheduler, _):
        running = scheduler.submit(JOB)
        wait_until(lambda: running.state == "running")
        waiting = [scheduler.submit(JOB) for _ in range(2)]
        with pytest.raises(Busy, match="busy"):
            scheduler.submit(JOB)
        snapshot = scheduler.snapshot()
        assert snapshot.jobs == (running, *waiting) and running.workers == ("a",) and running.steps == 4
        assert (snapshot.workers[0].job, snapshot.workers[0].modules) == (running.id, ("clip", "unet", "vae"))

        waiting[0].cancel()
        last = scheduler.submit(JOB)
        running.cancel()
        wait_until(lambda: waiting[1].state == "running")
        with pytest.raises(Cancelled):
            running.result(0)
    assert {job.state for job in (running, *waiting, last)} == {"cancelled"}


def test_a_bad_request_is_refused_at_once():
    with scheduled(SimulatedWorker("a", 0)) as (scheduler, _), pytest.raises(SdnetError, match="sampl"):
        scheduler.submit(replace(JOB, sampling_method="nonesuch"))


def test_a_place_limits_the_workers():
    with scheduled(*(SimulatedWorker(name, 0.005) for name in "abc"), bulk=True) as (scheduler, _):
        assert set(results([scheduler.submit(replace(JOB, place="unet=b")) for _ in range(4)])) == {"b"}
        assert set(results([scheduler.submit(replace(JOB, place="cuda")) for _ in range(30)])) == set("abc")


def test_finished_jobs_are_freed_without_the_garbage_collector():
    with scheduled(SimulatedWorker("a", 0)) as (scheduler, _):
        gc.disable()
        try:
            job = scheduler.submit(JOB)
            job.result(60)
            job = weakref.ref(job)
            assert wait_until(lambda: job() is None)
        finally:
            gc.enable()


def test_a_job_that_must_run_alone_has_nothing_beside_it():
    with scheduled(SimulatedWorker("a", HOUR), SimulatedWorker("b", HOUR)) as (scheduler, _):
        unguided = replace(JOB, cfg_scale=1)  # so that it leaves the second worker free
        jobs = [scheduler.submit(unguided, alone=alone) for alone in (False, True, False)]
        for turn, job in enumerate(jobs):
            wait_until(lambda job=job: job.state != "queued")
            time.sleep(0.1)  # in which the next would start
            assert [each.state for each in jobs[turn + 1 :]] == ["queued"] * (2 - turn)
            job.cancel()


def test_a_notice_says_who_was_lost_and_where_its_job_went():
    def told():
        return [notice.text for notice in scheduler.losses.notices()]

    busy, idle = SimulatedWorker("busy", 0.05), SimulatedWorker("idle", HOUR)
    with scheduled(busy, idle, SimulatedWorker("heir", 10)) as (scheduler, roster):
        job = scheduler.submit(replace(JOB, steps=1000, place="busy"))
        wait_until(lambda: job.step)
        roster.lose(idle)
        wait_until(lambda: told() == ["idle was lost. It was idle."])
        roster.lose(busy)
        wait_until(lambda: told()[1:] == ["busy was lost. Its work (text encoder, denoiser and VAE) went to heir."])
        assert [view.name for view in scheduler.snapshot().workers if not view.online] == ["busy", "idle"]
        roster.join(SimulatedWorker("idle", HOUR))
        wait_until(lambda: len(told()) == 1)


def test_the_pictures_of_one_job_spread_over_the_workers_and_come_in_order():
    with scheduled(SimulatedWorker("a", 0.02), SimulatedWorker("b", 0.03)) as (scheduler, _):
        job = scheduler.submit(replace(JOB, batch_count=8, cfg_scale=1))
        assert set(drawn_by(job)) == {"a", "b"}
        assert [picture.seed for picture in job.finished().values()] == list(range(42, 50))
        assert job.step == job.steps == 32


def test_a_worker_belongs_to_its_job_between_two_tiles():
    seen = []

    class Tiles:
        def run(self, run):
            workload = run.task.plan_request.workload
            replicas = [Replica(workload, dict.fromkeys(workload.modules, (name,))) for name in "ab"]
            submitted.wait()
            run.run_tiles(run.task.plan_request, replicas, 40, self.tile, lambda index, result: None)
            run.attempt.claim()
            run.save(Picture(Image.new("RGB", (1, 1)), 0, "", None))

        def tile(self, attempt):
            time.sleep(0.1 if "b" in attempt.workers else 0.01)  # so b has nothing to do while a makes the last ones
            if attempt.index > 1:
                seen.append((set(job.workers), {view.job for view in scheduler.snapshot().workers}))

    submitted = threading.Event()
    with scheduled(SimulatedWorker("a", 0.01), SimulatedWorker("b", 0.1), stages=(Tiles(),)) as (scheduler, _):
        job = scheduler.submit(replace(JOB, place="a"))
        submitted.set()
        job.result(60)
        assert len(seen) > 20 and all(each == ({"a", "b"}, {job.id}) for each in seen)
        assert {view.job for view in scheduler.snapshot().workers} == {None}


def test_a_worker_that_stalls_in_a_batch_of_generate_is_overtaken():
    stalled = SimulatedWorker("stalled", HOUR, claimed=0.05)
    with SimulatedPipeline(SimulatedWorker("quick", 0.05), stalled) as pipeline:
        result = pipeline.generate(pipeline.prepare(replace(JOB, batch_count=6, cfg_scale=1)))
    assert stalled.models and {picture.parameters for picture in result.pictures} == {"quick"}
    assert len(result.step_seconds) == 6 * 4
