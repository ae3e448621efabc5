"""Tensors that pass between the processes of one machine as offsets."""

import mmap
import os

import numpy as np
import pytest

from sdnet.context import Context
from sdnet.remote import WorkerClient
from sdnet_proto.chain import Chain, NextRun
from sdnet_proto.failures import ProtocolError
from sdnet_proto.framing import BYTE
from sdnet_proto.key import Key
from sdnet_proto.shared_memory import MemoryAddress, SharedMemory
from sdnet_proto.wire import messages
from support.faulty_device import SLOW
from support.proxy import Proxy
from support.small_graphs import F32, X, affine, assert_close
from support.workers import wait_until

PAGE = mmap.PAGESIZE


def loaded(client, graph):
    remote = client.graph(graph, F32)
    remote.load()
    return remote


def test_a_stretch_is_reused_or_trimmed_only_when_no_view_of_it_is_left():
    memory = SharedMemory.create(2 * PAGE)
    first, second = (memory.allocate((PAGE,), BYTE) for _ in range(2))
    first[:] = second[:] = 7
    view = first[8:].view(np.float32)[::2]
    del first
    assert memory.allocate((1,), BYTE) is None
    del view
    memory.trim()
    assert not memory.allocate((PAGE,), BYTE).any() and (second == 7).all()


def test_only_a_sealed_memory_of_that_name_is_opened(tmp_path):
    memory = SharedMemory.create(PAGE)
    memory[0] = 5
    assert SharedMemory.open(memory.address)[0] == 5
    with pytest.raises(PermissionError):
        os.ftruncate(memory.address.descriptor, 1)
    assert SharedMemory.open(memory.address._replace(name="other")) is None
    for file in (open(os.memfd_create("sdnet-name"), "wb"), open(tmp_path / "sdnet-name", "wb")):  # noqa: SIM115
        with file:
            file.truncate(PAGE)
            assert SharedMemory.open(MemoryAddress(os.getpid(), file.fileno(), "name")) is None


def test_outputs_stay_right_while_the_caller_has_them_and_after_the_worker_has_let_go(worker):
    with worker.connect() as client:
        remote = loaded(client, affine(2))
        held = [remote.run({"x": count * X}) for count in range(4)]
        assert_close(remote.run({"x": held[1]["y"]}), 4 * X)
        memory = SharedMemory.holding(held[0]["y"])
    for process in worker.processes():
        wait_until(lambda: not any(memory.address.name in each.path for each in process.memory_maps()))  # noqa: B023
    for count, outputs in enumerate(held):
        assert_close(outputs, 2 * count * X)


def test_the_memory_of_a_cancelled_call_is_not_used_again(client):
    quick, slow = loaded(client, affine(2)), loaded(client, affine(SLOW, 1, 2))
    run = slow.start({"x": X}, chain=Chain([NextRun([], {"x": index}) for index in range(64)]))
    first = run.result()
    run.cancel()
    later = [quick.run({"x": X}) for _ in range(2)][-1]
    assert len({SharedMemory.holding(each["y"]) for each in (first, later)} - {None}) == 2
    assert_close(first, X + 2)


def test_a_relay_in_the_way_carries_the_bytes(worker):
    with Proxy(worker) as proxy, WorkerClient(proxy.address, Key.parse(worker.key)) as client:
        outputs = loaded(client, affine(2)).run({"x": X})
    assert SharedMemory.holding(outputs["y"]) is None
    assert_close(outputs, 2 * X)


@pytest.mark.parametrize(("room_at", "shared_at"), [(0, 1 << 40), (0, 2), (1 << 63, 0)])
def test_a_bad_offset_is_refused_and_the_worker_serves_on(client, room_at, shared_at):
    remote = loaded(client, affine(2))
    call = messages.Call(kind=messages.Call.RUN, handle=remote._handle, room_at=room_at)

    def talk(exchange):
        exchange.send([messages.Request(call=call, frames=[{"name": "x", "shared_at": shared_at}])])
        exchange.receive()

    with pytest.raises(ProtocolError, match="outside the shared memory"):
        client.work.converse(Context(), talk)
    assert_close(remote.run({"x": X}), 2 * X)
