"""Single connections that fall silent or are reset, while the worker lives."""

import shutil
import time
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from sdnet import Options, Pipeline, SdnetError
from sdnet.context import Context
from sdnet.remote import Roster, WorkerClient, WorkerLost, worker_connection
from sdnet.remote.connection import Heartbeat
from sdnet_proto.errors import DeviceError
from sdnet_proto.key import Key
from sdnet_proto.reports import LoadOptions
from sdnet_proto.sizes import KIB, MIB
from support.faulty_device import FAULTY, SLOW
from support.proxy import Proxy
from support.small_graphs import F32, Recorder, X, affine, assert_close, projection, sum_of_lifetimes
from support.workers import KEY, Worker, wait_until

pytestmark = pytest.mark.timeout(120)
PICTURE = Options(prompt="a red house", model="demo", steps=2, place="phone")


@pytest.fixture(scope="module")
def worker():
    with Worker(name="phone", args=["--cache-size", "12M"], settings={**FAULTY, "silent_seconds": 8}) as worker:
        yield worker


@pytest.fixture(autouse=True)
def quick_beats(monkeypatch):
    monkeypatch.setattr(Heartbeat, "BEAT_SECONDS", 0.3)


@contextmanager
def proxied(worker, **settings):
    with Proxy(worker, **settings) as proxy, WorkerClient(proxy.address, Key.parse(KEY)) as client:
        client.graph(projection(0, 4096)[0], F32).upload()
        client.link()  # so that the work connection is the busiest
        yield proxy, client


@pytest.mark.parametrize("fault", ["silence", "reset"])
def test_a_long_step_outlasts_its_connection(worker, fault):
    with proxied(worker) as (proxy, client):
        remote = client.graph(affine(SLOW, 1, 200), F32)
        remote.load()
        run = remote.start({"x": X})
        wait_until(lambda: client.status().queued)
        if fault == "silence":
            proxy.busiest().silent = True
        else:
            proxy.busiest().reset()
        outputs = run.result()
        assert_close(outputs, X + 200)
        assert client.alive
        if fault == "silence":  # it did not queue behind its own first try
            assert outputs.queued_seconds < outputs.seconds / 4


def test_a_result_that_was_lost_on_the_way_is_not_computed_again(worker):
    with proxied(worker) as (proxy, client):
        remote = client.graph(affine(SLOW, 2, 40), F32)
        remote.run({"x": X})
        run = remote.start({"x": X})
        wait_until(lambda: client.status().queued)
        proxy.busiest().silent = True
        wait_until(lambda: not client.status().queued)
        busy = client.status().busy_seconds
        assert_close(run.result(), X + 80)
        assert client.status().busy_seconds == busy


def test_progress_and_warnings_that_were_lost_on_the_way_come_once(worker):
    with proxied(worker) as (proxy, client):
        events, remote = Recorder(), client.graph(projection(5)[0], LoadOptions("bf16"))
        remote.upload()
        proxy.busiest().deaf = True
        remote.load(context=Context(events))
    assert [text.endswith("does not compute in bf16, so f16 is used") for text in events.warnings] == [True]
    assert any(stage == "load" and done == total for stage, done, total in events.stages)


def test_a_late_input_reaches_a_run_over_the_new_connection(worker):
    with proxied(worker) as (proxy, client):
        run, passed_on = client.graph(sum_of_lifetimes(), F32).start({"x": X, "job": X}, "job"), []
        wait_until(lambda: client.status().queued)
        proxy.busiest().silent = True
        run.supply({"late": X})
        assert_close(run.result(lambda name, _: passed_on.append(name)), 3 * X)
        assert passed_on == ["y"]


def test_a_run_that_starts_on_a_silent_connection_gets_a_new_one(worker):
    with proxied(worker) as (proxy, client):
        proxy.busiest().silent = True
        run = client.graph(affine(2), F32).start({"x": X})
        assert_close(run.result(), 2 * X)
        assert client.alive


def test_a_silent_heartbeat_moves_and_the_worker_keeps_the_graphs(worker):
    with proxied(worker) as (proxy, client):
        graph, expected = projection(1)
        client.graph(graph, F32).load()
        silenced = [each for each in proxy.connections if each is not proxy.busiest()]
        for connection in silenced:
            connection.silent = True
        assert client.status().coordinators == 1
        for connection in silenced:
            connection.reset()
        assert_close(client.graph(graph, F32).run({"x": X}), expected)
        assert graph.key in client.status().loaded and client.alive


def test_one_weight_crosses_many_connections_within_the_caches_limit(worker):
    def silence_soon(connection):
        connection.silent = connection.sent > 2 * MIB

    graph, expected = projection(2, 10 * MIB // 32)
    with Proxy(worker, silence_soon) as proxy, WorkerClient(proxy.address, Key.parse(KEY)) as client:
        events = Recorder()
        assert_close(client.graph(graph, F32).run({"x": X}, context=Context(events)), expected)
        assert sum(each.silent for each in proxy.connections) >= 4
    assert {total for stage, _, total in events.stages if stage == "upload"} == {10 * MIB}


def test_a_link_that_carries_only_small_messages_loses_the_worker(worker, monkeypatch):
    def silence_large(connection):
        connection.silent = connection.sent > 20 * KIB

    monkeypatch.setattr(worker_connection, "STALLED_BEATS", 12)
    with Proxy(worker, silence_large) as proxy, WorkerClient(proxy.address, Key.parse(KEY)) as client:
        x = np.ones((1, 64, 64, 8), np.float32)
        with pytest.raises(WorkerLost, match="carries none of its work"):
            client.graph(sum_of_lifetimes(x.shape), F32).run({"x": x, "job": x, "late": x})


@contextmanager
def dropping(worker, monkeypatch, every):
    """A pipeline with no spare, all of whose connections are reset whenever one has carried so many bytes."""

    def no_device(roster, device):
        raise DeviceError("this machine has no device")

    def drop(connection):
        if connection.sent > every:
            # gRPC discards what a reset finds unread, so a busy worker needs a moment to take in what has arrived.
            time.sleep(0.05)
            for each in proxy.connections[::-1]:
                each.reset()

    monkeypatch.setattr(Roster, "local", no_device)
    shutil.rmtree(worker.cache)
    with Proxy(worker, drop) as proxy, Pipeline([proxy.address], discover=False) as pipeline:
        yield pipeline


@pytest.mark.parametrize("failover", [True, False])
def test_a_picture_goes_on_through_any_number_of_losses_while_its_upload_advances(
    member, worker, monkeypatch, failover
):
    with dropping(worker, monkeypatch, 250 * KIB) as pipeline:
        result = pipeline.generate(replace(PICTURE, failover=failover))
    assert len(result.statistics["failovers"]) > 14
    with Pipeline([worker.address], discover=False) as pipeline:
        assert pipeline.generate(PICTURE).image.tobytes() == result.image.tobytes()


def test_a_picture_gives_up_when_nothing_advances(member, worker, monkeypatch):
    with dropping(worker, monkeypatch, 20 * KIB) as pipeline, pytest.raises(SdnetError, match="again and again"):
        pipeline.generate(PICTURE)
