"""Running graphs on a real worker, alone and in company."""

import _thread
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from sdnet.context import Cancellation, Context, Traffic
from sdnet.remote import WorkerBusy
from sdnet.remote.connection import Heartbeat
from sdnet.remote.worker_connection import SILENT_BEATS
from sdnet_proto.errors import Cancelled, DoesNotFit, GraphError
from sdnet_proto.graph import Builder
from sdnet_proto.graph_cache import LEAST_NODES, NODES_KEPT
from sdnet_worker.device_queue import MAX_WAITING_EACH
from sdnet_worker.graph_registry import MAX_JOBS
from support.faulty_device import SLOW, SLOW_SECONDS
from support.small_graphs import F32, SHAPE, Recorder, X, affine, assert_close, projection, sum_of_lifetimes
from support.workers import wait_until


def test_a_worker_describes_itself_and_its_link(client):
    assert (client.name, client.device.kind, client.same_host, client.is_local) == ("phone", "opencl", True, False)
    assert client.threads == len(client.cores) > 0
    link = client.link()
    assert link.bytes_per_second > 0 and link.round_trip_seconds > 0


def test_loading_reports_progress_and_a_profile(client):
    graph, expected = projection(1)
    events, remote = Recorder(), client.graph(graph, F32)
    report = remote.load(context=Context(events))
    assert report.dtype == "f32" and report.weight_bytes > 0
    assert {"upload", "load"} <= {stage for stage, done, total in events.stages if done == total}
    assert events.decisions
    assert_close(remote.run({"x": X}), expected)
    assert sum(timing.flops for timing in remote.profile()) == graph.flops
    assert graph.key in client.status().loaded


def test_job_inputs_travel_once_and_large_tensors_in_frames(client):
    shape = (1, 160, 256, 8)
    x, job, late = np.random.default_rng(0).standard_normal((3, *shape), np.float32)
    remote = client.graph(sum_of_lifetimes(shape), F32)
    remote.upload()
    for key, value, tensors_sent in [("a", job, 3), ("a", job, 2), ("b", -job, 3), ("a", job, 2), (None, x, 3)]:
        traffic = Traffic()
        assert_close(
            remote.run({"x": x, "job": value, "late": late}, key, context=Context(traffic=traffic)), x + value + late
        )
        assert 0 < traffic.sent - tensors_sent * x.nbytes < 500


def test_a_guided_step_moves_at_most_256_kib(client):
    b = Builder("unet")
    latent, text = b.input("x", (1, 64, 64, 4)), b.input("text", (2, 77, 1, 768), "job")
    remote = client.graph(b.finish(y=b.repeat(latent, text.shape.n)), F32)
    inputs = {"x": np.ones(latent.shape, np.float32), "text": np.ones(text.shape, np.float32)}
    remote.run(inputs, "picture")
    traffic = Traffic()
    remote.run(inputs, "picture", context=Context(traffic=traffic))
    assert 192 << 10 < traffic.sent + traffic.received < 193 << 10


def test_a_late_input_may_follow_the_start(client):
    run = client.graph(sum_of_lifetimes(), F32).start({"x": X, "job": X})
    wait_until(lambda: client.status().queued)
    run.supply({"late": X.astype(np.float16)})
    early = {}
    assert_close(run.result(on_output=early.__setitem__), 2 * X + X.astype(np.float16))
    assert list(early) == ["y"]


def test_a_run_gives_way_to_the_work_that_makes_its_late_input(client):
    run = client.graph(sum_of_lifetimes(), F32).start({"x": X, "job": X}, "job")
    wait_until(lambda: client.status().queued)
    run.supply({"late": client.graph(affine(2), F32).run({"x": X})["y"]})
    assert_close(run.result(), 4 * X)


def test_wrong_inputs_are_refused_before_they_travel(client):
    remote = client.graph(affine(2), F32)
    for inputs in ({}, {"x": X[0]}, {"x": X, "other": X}):
        with pytest.raises(GraphError):
            remote.run(inputs)


def test_a_graph_that_does_not_fit_says_so_as_itself(client):
    b = Builder("vae")
    value = b.input("x", SHAPE)
    for _ in range(10):
        value = b.upsample(value)
    with pytest.raises(DoesNotFit) as refusal:
        client.graph(b.finish(y=value), F32).load()
    assert refusal.value.needed > 256 << 20 >= refusal.value.available


@pytest.mark.parametrize("how", ["token", "run", "ctrl-c"])
def test_cancelling_stops_the_work_between_submissions(client, how):
    steps, token = 3000, Cancellation()  # a minute's work
    busy = client.status().busy_seconds
    run = client.graph(affine(SLOW, 1, steps), F32).start({"x": X}, context=Context(cancellation=token))
    wait_until(lambda: client.status().queued)
    threading.Timer(0.5, {"token": token.cancel, "run": run.cancel, "ctrl-c": _thread.interrupt_main}[how]).start()
    with pytest.raises(KeyboardInterrupt if how == "ctrl-c" else Cancelled):
        run.result()
    assert_close(client.graph(affine(2), F32).run({"x": X}), 2 * X)
    assert client.alive and client.status().busy_seconds - busy < steps * SLOW_SECONDS / 2


def test_the_heartbeat_is_answered_during_a_long_step(worker, monkeypatch):
    monkeypatch.setattr(Heartbeat, "BEAT_SECONDS", 0.15)
    with worker.connect() as client:
        remote = client.graph(affine(SLOW, 1, 120), F32)
        remote.load()
        outputs = remote.run({"x": X})
    assert outputs.seconds > SILENT_BEATS * Heartbeat.BEAT_SECONDS
    assert_close(outputs, X + 120)


def test_a_flood_from_one_coordinator_is_bounded_and_starves_no_other(worker, client):
    slow = client.graph(affine(SLOW, 1, 10), F32)
    slow.run({"x": X})
    with worker.connect() as other, ThreadPoolExecutor(MAX_WAITING_EACH + 4) as pool:
        quick = other.graph(affine(2), F32)
        quick.run({"x": X})
        token = Cancellation()
        flood = [
            pool.submit(slow.run, {"x": X}, context=Context(cancellation=token)) for _ in range(MAX_WAITING_EACH + 4)
        ]
        wait_until(lambda: any(each.done() and isinstance(each.exception(), WorkerBusy) for each in flood))
        assert_close(quick.run({"x": X}), 2 * X)
        assert other.status().queued > MAX_WAITING_EACH // 2
        token.cancel()
    wait_until(lambda: not client.status().queued)


def test_what_the_worker_forgets_is_sent_again(client):
    first, inputs = client.graph(sum_of_lifetimes(), F32), {"x": X, "job": X, "late": X}
    first.run(inputs, "kept")
    crowd = client.graph(sum_of_lifetimes((1, 1, 1, 8)), F32)
    for job in range(MAX_JOBS):
        crowd.run(dict.fromkeys(inputs, X[:, :1, :1]), job)
    traffic = Traffic()
    assert_close(first.run(inputs, "kept", context=Context(traffic=traffic)), 3 * X)
    assert traffic.sent > 5 * X.nbytes
    kept = NODES_KEPT // LEAST_NODES
    for offset in range(kept + 4):
        assert_close(client.graph(affine(2, offset), F32).run({"x": X}), 2 * X + offset)
    wait_until(lambda: first.graph.key not in client.status().loaded)
    assert len(wait_until(lambda: not client.status().queued and client.status().loaded)) <= kept
    run = first.start({"x": X, "job": X}, "kept")
    run.supply({"late": X})
    assert_close(run.result(), 3 * X)


def test_a_coordinator_that_leaves_keeps_its_graphs_warm_and_one_that_vanishes_does_not(worker, client):
    (warm, _), (cold, _) = projection(2), projection(3)
    with worker.connect() as polite:
        polite.graph(warm, F32).run({"x": X})
    with worker.connect() as abrupt:
        abrupt.graph(cold, F32).run({"x": X})
        held = client.status().memory.held_bytes
        abrupt._control._heartbeats[0][0]._call.cancel()
        wait_until(lambda: cold.key not in client.status().loaded and client.status().memory.held_bytes < held)
    events = Recorder()
    client.graph(warm, F32).load(context=Context(events))
    assert not events.stages


def test_releasing_frees_a_graph_only_when_nobody_else_holds_it(worker, client):
    graph, expected = projection(4)
    ours = client.graph(graph, F32)
    with worker.connect() as other:
        theirs = other.graph(graph, F32)
        ours.load(), theirs.load()
        ours.release()
        assert_close(theirs.run({"x": X}), expected)
        assert graph.key in client.status().loaded
        theirs.release()
        wait_until(lambda: graph.key not in client.status().loaded)
    client.reset_peak()
    assert_close(ours.run({"x": X}), expected)
