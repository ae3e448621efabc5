"""Finding, losing and regaining workers on loopback."""

import json
import socket
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdnet.remote import Roster, WorkerLost, WorkerUnreachable, remote_workers
from sdnet.remote.connection import Heartbeat
from sdnet.remote.saved import SavedWorkers
from sdnet_proto.key import Key
from support.small_graphs import F32, X, assert_close, projection, sum_of_lifetimes
from support.workers import KEY, Worker, start_workers, wait_until


@pytest.fixture(scope="module")
def twins():
    with start_workers(Worker(name="phone"), Worker(name="phone")) as workers:
        yield workers


def test_one_worker_by_two_addresses_is_one_and_two_with_one_name_are_two(member, twins):
    first, second = twins
    with Roster([first.address, f"localhost:{first.port}", second.address], discover=False) as roster:
        workers = roster.settle()
        assert [(worker.name, worker.given_name) for worker in workers] == [("phone", "phone"), ("phone-2", "phone")]
        assert roster.connect(second.address).address == second.address
        assert roster.workers() == workers


def test_a_name_stands_for_all_its_addresses_as_they_change(member, twins, monkeypatch):
    found = [twins[0].address]
    monkeypatch.setattr(remote_workers, "resolve", lambda name: list(found))
    monkeypatch.setattr(remote_workers, "_LOOKUP_SECONDS", 0.1)
    monkeypatch.setenv("SDNET_WORKERS", "workers.test:7733, ")
    with Roster(discover=False) as roster:
        assert roster.wait_for(lambda worker: worker.address == twins[0].address, 30)
        found.append(twins[1].address)
        assert roster.wait_for(lambda worker: worker.address == twins[1].address, 30)


def test_each_way_of_being_unreachable_is_named(member, twins, monkeypatch):
    def complaint(address):
        with Roster([address], discover=False) as roster, pytest.raises(WorkerUnreachable, match=address) as refusal:
            roster.settle()
        return str(refusal.value)

    def hang_up(server):
        for _ in range(2):
            server.accept()[0].close()

    with socket.socket() as other:
        other.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{other.getsockname()[1]}"
        assert "nothing listens there" in complaint(address)
        other.listen()
        threading.Thread(target=hang_up, args=(other,), daemon=True).start()
        assert "not an sdnet worker" in complaint(address)
        assert "no answer" in complaint(address)
    monkeypatch.setenv("SDNET_KEY", Key.generate().text)
    assert "another cluster's key" in complaint(twins[0].address)
    monkeypatch.delenv("SDNET_KEY")
    assert "this machine has no key" in complaint(twins[0].address)


def test_a_killed_worker_is_lost_at_once_and_rejoins_with_its_weights(member, twins):
    worker, (graph, expected), changes = twins[1], projection(50), []
    with Roster([worker.address], discover=False) as roster:
        [client] = roster.settle()
        roster.subscribe(lambda: changes.append(len(roster.workers())))
        client.graph(graph, F32).upload()
        run = client.graph(sum_of_lifetimes(), F32).start({"x": X, "job": X})
        worker.kill()
        with pytest.raises(WorkerLost, match="phone: the connection closed"):
            run.result()
        with pytest.raises(WorkerLost):
            client.status()
        worker.restart()
        rejoined = roster.wait_for(lambda each: each is not client, 30)
        assert_close(rejoined.graph(graph, F32).run({"x": X}), expected)
        assert (rejoined.name, rejoined.traffic.weights_sent, client.alive) == ("phone", 0, False)
        assert changes == [0, 1]


def test_a_frozen_worker_is_lost_by_its_heartbeat_and_rejoins_when_thawed(member, twins, monkeypatch):
    monkeypatch.setattr(Heartbeat, "BEAT_SECONDS", 0.2)
    with Roster([twins[1].address], discover=False) as roster:
        [client] = roster.settle()
        twins[1].freeze()
        try:
            with pytest.raises(WorkerLost, match="has not answered"):
                client.graph(sum_of_lifetimes(), F32).load()
        finally:
            twins[1].thaw()
        rejoined = roster.wait_for(lambda each: each is not client, 30)
        wait_until(lambda: rejoined.status().coordinators == 1)


def test_a_worker_that_never_announces_is_found_by_its_saved_address(member, twins, shared_home):
    with Roster([twins[0].address], discover=False) as roster:
        roster.settle()
        wait_until((shared_home / "workers.json").exists)
    assert KEY not in (shared_home / "workers.json").read_text()
    with Roster() as roster:
        assert roster.wait_for(lambda worker: worker.address == twins[0].address, 30)
    assert SavedWorkers().addresses([Key.generate().tag]) == {}


def test_a_newer_list_of_addresses_is_left_alone_and_a_damaged_one_replaced(member, shared_home):
    saved, path = SavedWorkers(), shared_home / "workers.json"
    path.write_text('{"version": 2}')
    saved.remember("127.0.0.1:1", "phone", "tag")
    assert (saved.addresses(["tag"]), path.read_text()) == ({}, '{"version": 2}')
    path.write_text('{"version": 1, "work')
    saved.remember("127.0.0.1:1", "phone", "tag")
    assert saved.addresses(["tag"]) == {"127.0.0.1:1": "tag"}


FIELDS = st.sampled_from([None, 7, 10**400, [], "tag", "127.0.0.1:1", "name:1", time.time()])


@given(st.lists(FIELDS | st.dictionaries(st.sampled_from(["address", "cluster", "seen"]), FIELDS)))
def test_odd_entries_in_the_list_are_ignored(tmp_path, monkeypatch, entries):
    monkeypatch.setenv("SDNET_HOME", str(tmp_path))
    (tmp_path / "workers.json").write_text(json.dumps({"version": 1, "workers": entries}))
    assert set(SavedWorkers().addresses(["tag"])) <= {"127.0.0.1:1"}
