"""Workers and coordinators in network namespaces."""

import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from sdnet_proto.key import Key
from support import netns
from support.workers import KEY, Worker, wait_until

pytestmark = pytest.mark.skipif(not netns.available(), reason="network namespaces need root, iproute2 and nftables")

# Answers each line with the value of that expression.
COORDINATOR = """
import faulthandler, json, sys, threading
from support.small_graphs import *
from sdnet.context import Cancellation, Context
from sdnet.remote import Roster, WorkerLost
from sdnet.remote.connection import Heartbeat
from sdnet_proto.errors import Cancelled
Heartbeat.BEAT_SECONDS = 0.4
roster = Roster()

def use():
    worker = roster.wait_for(lambda worker: True, 60)
    graph, expected = projection(60)
    try:
        assert_close(worker.graph(graph, F32).run({"x": X}), expected)
    except WorkerLost as loss:
        return str(loss)
    return worker.address

def warm(kib):
    global large, inputs, reported
    inputs, reported = {"x": np.ones((1, kib, 32, 8), np.float32)}, threading.Event()
    b = Builder("unet")
    worker = roster.wait_for(lambda worker: True, 60)
    worker.on_lost(lambda _: reported.set())
    large = worker.graph(b.finish(y=b.affine(b.input("x", inputs["x"].shape), 2, 0)), F32)
    large.load()

def send(cancel_after=60):
    cancel = Cancellation()
    timer = threading.Timer(cancel_after, cancel.cancel)
    timer.start()
    try:
        large.run(inputs, context=Context(cancellation=cancel))
    except (Cancelled, WorkerLost) as error:
        return type(error).__name__
    finally:
        timer.cancel()

def ask_for_many_weights():
    try:
        large.worker.held(f"{number:064x}" for number in range(50_000))
    except WorkerLost as error:
        return type(error).__name__

for line in sys.stdin:
    faulthandler.dump_traceback_later(90, exit=True)
    print(json.dumps(eval(line)), flush=True)
"""


@contextmanager
def coordinator(host, home, key=KEY, interface=""):
    env = {"SDNET_HOME": str(home), "SDNET_KEY": key, "SDNET_INTERFACE": interface}
    env["PYTHONPATH"] = os.pathsep.join(
        [*os.environ.get("PYTHONPATH", "").split(os.pathsep), str(Path(__file__).parents[2])]
    )
    command = host.command([sys.executable, "-c", COORDINATOR])
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=os.environ | env
    ) as process:

        def ask(expression):
            print(expression, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        try:
            yield ask
            process.stdin.close()
            assert process.wait(60) == 0
        finally:
            process.kill()


@pytest.fixture(scope="module")
def home_network():
    with netns.Network() as network:
        desk, phone = network.host(), network.host()
        phone.add_address("10.99.0.2")  # announced too, but the desk has no route to it
        with Worker(name="phone", namespace=phone, settings={"silent_seconds": 4}) as worker:
            yield network, desk, phone, worker


@pytest.fixture
def hosts(home_network):
    yield home_network[1:]
    for host in home_network[1:3]:
        host.heal()


def test_a_worker_in_another_namespace_is_found_and_used_and_later_found_without_multicast(hosts, tmp_path):
    desk, phone, worker = hosts
    with coordinator(desk, tmp_path) as ask:
        assert ask("use()") == f"{phone.ip}:{worker.port}"
        assert ask("[worker.name for worker in roster.settle()], roster.problems()") == [["phone"], {}]
    desk.drop("udp dport 5353", "udp dport 5353")
    with coordinator(desk, tmp_path) as ask:
        assert ask("use(), roster.workers()[0].traffic.weights_sent") == [f"{phone.ip}:{worker.port}", 0]


def test_a_phone_that_hears_no_query_is_found_by_its_repeated_announcement(hosts, tmp_path):
    desk, phone, worker = hosts
    phone.drop(incoming="udp dport 5353")
    with coordinator(desk, tmp_path) as ask:
        assert ask("use()") == f"{phone.ip}:{worker.port}"


def test_a_neighbours_worker_is_named_but_never_dialled(hosts, tmp_path):
    with coordinator(hosts[0], tmp_path, key=Key.generate().text) as ask:
        [problem] = wait_until(lambda: ask("list(roster.problems().values())"))
        assert "the worker phone has another cluster's key" in problem
        assert ask("len(roster.settle()), len(roster._remote._targets)") == [0, 0]


def test_an_interface_confines_discovery(hosts, tmp_path):
    with coordinator(hosts[0], tmp_path, interface="127.0.0.1") as ask:
        assert ask("roster.wait_for(lambda worker: True, 3), roster.problems()") == [None, {}]


def test_both_sides_notice_a_partition_and_a_new_address_rejoins(hosts, tmp_path):
    desk, phone, worker = hosts
    with coordinator(desk, tmp_path) as ask, coordinator(phone, tmp_path / "own") as ask_on_phone:
        ask("use()")
        status = "roster.wait_for(lambda worker: True, 60).status()"
        # The phone reaches itself at both addresses, and counts twice until it has dropped the second connection.
        wait_until(
            lambda: ask_on_phone("[target.tried for target in list(roster._remote._targets.values())]") == [True] * 2
        )
        assert ask_on_phone(f"{status}.coordinators") == 2
        phone.partition()
        assert "has not answered" in ask("use()")
        wait_until(lambda: ask_on_phone(f"{status}.coordinators, {status}.memory.held_bytes") == [1, 0])
        phone.change_address("10.77.0.99")
        phone.heal()
        assert ask("use()") == f"10.77.0.99:{worker.port}"


@pytest.mark.parametrize(
    ("kib", "call"),
    [(900, "send()"), (6000, "send()"), (1, "ask_for_many_weights()")],
    ids=["one request", "frames", "a question"],
)
def test_a_worker_that_is_cut_off_in_a_large_write_is_lost_and_rejoins(hosts, tmp_path, kib, call):
    desk, phone, worker = hosts
    with coordinator(desk, tmp_path) as ask:
        ask(f"warm({kib})")
        phone.partition()
        assert ask(f"{call}, reported.wait(60)") == ["WorkerLost", True]
        phone.heal()
        assert ask("use()") == f"{phone.ip}:{worker.port}"


@pytest.mark.parametrize("kib", [900, 6000], ids=["one request", "frames"])
def test_a_stalled_write_holds_up_no_cancel_no_later_call_and_no_exit(hosts, tmp_path, kib):
    desk, phone, _ = hosts
    with coordinator(desk, tmp_path) as ask:
        ask(f"setattr(Heartbeat, 'BEAT_SECONDS', 60), warm({kib})")
        phone.partition()
        assert ask("[send(cancel_after=0.3) for _ in range(2)]") == ["Cancelled"] * 2


def test_dropping_only_the_work_connections_packets_hangs_nothing(hosts, tmp_path):
    desk, phone, _ = hosts
    with coordinator(desk, tmp_path) as ask:
        ask("warm(900), send()")
        listed = desk.run(["ss", "-HtiOn", "state", "established", "dst", phone.ip]).stdout
        port = max(re.findall(rf"{desk.ip}\]?:(\d+).*bytes_acked:(\d+)", listed), key=lambda found: int(found[1]))[0]
        phone.drop(f"tcp sport {port}", f"tcp dport {port}")
        assert ask("send(), large.worker.alive") == [None, True]
