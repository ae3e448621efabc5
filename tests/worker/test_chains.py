"""Several runs in one call, on a real worker."""

import numpy as np
import pytest

from sdnet.context import Context
from sdnet_proto.chain import Chain, NextRun, given_name
from sdnet_proto.errors import Cancelled
from sdnet_proto.failures import ProtocolError
from support.faulty_device import SLOW, SLOW_SECONDS
from support.small_graphs import F32, SHAPE, Recorder, X, affine, assert_close
from support.workers import wait_until

LAUNCHES = 5  # of a slow graph, each of which adds 1


def adding_x(next_runs):
    """Each run is fed the last one's output, plus X."""
    chain = Chain([NextRun([("given", SHAPE, 0), ("add", (0, 1), 0)], {"x": 2})], {given_name(1): X})
    chain.next_runs += [NextRun([("add", (value, 1), 0)], {"x": value + 1}) for value in range(3, 2 * next_runs + 1, 2)]
    return chain


@pytest.fixture
def remote(client):
    remote = client.graph(affine(SLOW, 1, LAUNCHES), F32)
    remote.run({"x": X})
    return remote


def assert_results(run, runs):
    for count in runs:
        outputs = run.result()
        assert_close(outputs, count * (X + LAUNCHES))
        assert outputs.seconds >= LAUNCHES * SLOW_SECONDS


def test_each_run_is_fed_by_the_one_before(remote):
    run = remote.start({"x": X}, chain=adding_x(3))
    assert_results(run, [1, 2, 3, 4])
    assert not run.results_left
    assert_close(remote.run({"x": X}), X + LAUNCHES)


def test_a_crash_of_the_device_repeats_no_result(worker, remote):
    events = Recorder()
    run = remote.start({"x": X}, chain=adding_x(19), context=Context(events))
    assert_results(run, [1, 2])
    worker.processes()[1].kill()
    assert_results(run, range(3, 21))
    assert "killed by the system" in events.warnings[0]


def test_a_graph_that_the_worker_has_forgotten_is_sent_again(client, remote):
    client.release(remote._handle)
    wait_until(lambda: remote.graph.key not in client.status().loaded)
    assert_results(remote.start({"x": X}, chain=adding_x(2)), [1, 2, 3])


def test_cancelling_between_results_stops_the_work(client, remote):
    busy, run = client.status().busy_seconds, remote.start({"x": X}, chain=adding_x(64))
    run.result()
    run.cancel()
    with pytest.raises(Cancelled):
        run.result()
    wait_until(lambda: not client.status().queued)
    assert client.status().busy_seconds - busy < 60 * LAUNCHES * SLOW_SECONDS


def test_a_bad_chain_is_refused_and_the_worker_serves_on(remote):
    with pytest.raises(ProtocolError, match="cannot feed"):
        remote.start({"x": X}, chain=Chain([NextRun([], {"x": 9})])).result()
    with pytest.raises(ProtocolError, match="not expected"):
        remote.start({"x": X}, chain=Chain([NextRun([], {"x": 0})], {given_name(1): np.ones(SHAPE)})).result()
    assert_close(remote.run({"x": X}), X + LAUNCHES)
