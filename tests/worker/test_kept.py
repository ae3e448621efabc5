"""Outputs that stay on a real worker and feed its later runs."""

import copy

import numpy as np
import pytest

from sdnet.context import Context, Traffic
from sdnet.remote import KeptTensor, LacksKept
from sdnet_proto.chain import Chain, NextRun
from sdnet_proto.errors import GraphError
from sdnet_proto.graph import Builder
from sdnet_worker.kept import KeptTensors
from support.small_graphs import F32, SHAPE, X, affine, assert_close


def kept_multiple(client, factor):
    outputs = client.graph(affine(2), F32).run({"x": factor / 2 * X}, keep=["y"])
    assert not outputs
    return outputs.kept["y"]


def with_job_input(shape=SHAPE):
    b = Builder("unet")
    return b.finish(y=b.input("x", shape) + b.input("job", shape, "job"))


def test_a_kept_output_is_an_input_of_any_shape_of_its_size_and_never_travels(client):
    kept, flat = kept_multiple(client, 2), (1, 1, 16, 8)
    remote, traffic = client.graph(with_job_input(flat), F32), Traffic()
    remote.load()
    outputs = remote.run({"x": kept, "job": kept}, context=Context(traffic=traffic))
    assert_close(outputs, 4 * X.reshape(flat))
    assert traffic.sent < X.nbytes
    np.testing.assert_array_equal(kept.fetch(), 2 * X, strict=True)
    with pytest.raises(GraphError, match="has the shape"):
        client.graph(with_job_input((1, 1, 2, 8)), F32).run({"x": kept, "job": kept})


def test_jobs_that_alternate_or_reload_read_their_kept_inputs_again(client):
    remote = client.graph(with_job_input(), F32)
    kept = {factor: kept_multiple(client, factor) for factor in (2, 4)}
    for factor in (2, 4, 2, 2):
        assert_close(remote.run({"x": X, "job": kept[factor]}, factor), (1 + factor) * X)
    assert_close(remote.run({"x": X, "job": 4 * X}, 4), 5 * X)
    remote.release()
    run = remote.start({"x": X, "job": kept[2]}, 2, chain=Chain([NextRun([], {"x": 0})]))
    assert_close(run.result(), 3 * X)
    assert_close(run.result(), 5 * X)


def test_an_input_is_kept_as_it_arrived(client):
    remote = client.graph(with_job_input(), F32)
    remote.run({"x": X, "job": 2 * X}, "job")
    run = remote.start({"x": X, "job": 2 * X}, "job", keep=["x", "job"], chain=Chain([NextRun([], {"x": 0})]))
    kept = run.result().kept
    run.result()
    assert_close(remote.run(kept), 3 * X)


def test_another_coordinator_cannot_read_it(worker, client):
    kept = kept_multiple(client, 2)
    with worker.connect() as other:
        with pytest.raises(GraphError, match="is kept on"):
            other.graph(affine(2), F32).run({"x": kept})
        guess = KeptTensor(other, SHAPE)
        guess.number = kept.number
        with pytest.raises(LacksKept):
            guess.fetch()


def test_it_is_freed_once_it_is_garbage(client):
    kept = kept_multiple(client, 2)
    witness = copy.copy(kept)
    del kept
    with pytest.raises(LacksKept):
        client.graph(affine(2), F32).run({"x": witness})


def test_a_crash_of_the_device_loses_it_and_the_job_goes_on_with_a_new_one(worker, client):
    remote, kept = client.graph(with_job_input(), F32), kept_multiple(client, 2)
    remote.run({"x": X, "job": kept}, "job")
    worker.processes()[1].kill()
    with pytest.raises(LacksKept):
        remote.run({"x": X, "job": kept}, "job")
    assert_close(remote.run({"x": X, "job": kept_multiple(client, 2)}, "job"), 3 * X)


def test_the_least_recently_used_go_first_and_all_go_with_their_coordinator():
    def has(key):
        try:
            return store.get(key) is X
        except LacksKept:
            return False

    store, keys = KeptTensors(3 * X.nbytes), [("a", 1), ("a", 2), ("b", 1), ("b", 2)]
    store.put(dict.fromkeys(keys[:3], X))
    store.get(keys[0])
    store.put({keys[3]: X})
    assert list(map(has, keys)) == [True, False, True, True]
    store.drop("b", None)
    assert list(map(has, keys)) == [True, False, False, False]
