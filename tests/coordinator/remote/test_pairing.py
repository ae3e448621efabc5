"""Devices that each made a key of their own, joined in any order, and revoked."""

import json
import re
import shutil
import sys
import threading

import pytest

from sdnet.cli.main import main
from sdnet.remote import Roster, WorkerClient, WorkerUnreachable
from sdnet_proto.key import Key, KeyFile, KeyRing, Membership
from support import netns
from support.workers import Worker, start_workers, wait_until

pytestmark = pytest.mark.timeout(300)


def new_device(home, name, **settings):
    return Worker(name=name, key="", env={"SDNET_HOME": str(home)}, **settings)


def printed_key(worker):
    return re.search(r"sdnet join (\S+)", worker.log())[1]


@pytest.mark.skipif(not netns.available(), reason="network namespaces need root")
def test_the_readme_for_two_devices_and_two_computers_makes_one_cluster(tmp_path):
    def sdnet(machine, *words):
        env = {"SDNET_HOME": str(tmp_path / machine), "SDNET_INTERFACE": ""}
        done = desk.run([sys.executable, "-m", "sdnet", *words], env)
        assert done.returncode == 0, done.stderr
        return done

    def listed(machine):
        return [worker["name"] for worker in json.loads(sdnet(machine, "workers", "--json").stdout)["workers"]]

    with netns.Network() as network:
        desk, far = network.host(), network.host()
        devices = [new_device(tmp_path / name, name, namespace=far) for name in ("phone", "tablet")]
        with start_workers(*devices) as (phone, tablet):
            phone.freeze()
            sdnet("desk", "join", printed_key(phone))
            phone.thaw()
            sdnet("desk", "join", printed_key(tablet))
            wait_until(lambda: listed("desk") == ["phone", "tablet"], 60)
            sdnet("laptop", "join", printed_key(phone))
            wait_until(lambda: listed("laptop") == ["phone", "tablet"], 60)


@pytest.fixture(scope="module")
def devices(tmp_path_factory):
    """Two phones that were both started as the README says. They are found by address alone."""
    homes = [tmp_path_factory.mktemp("phone") for _ in range(2)]
    with start_workers(*(new_device(home, "phone") for home in homes)) as workers:
        for worker, home in zip(workers, homes, strict=True):
            worker.home, worker.key = home, printed_key(worker)
        yield workers


@pytest.fixture
def on(monkeypatch, tmp_path, capsys, devices):
    """Runs a command on the machine with this home, and stays there. Each device begins with its own key alone."""

    def run(home, *words, code=0):
        monkeypatch.setenv("SDNET_HOME", str(tmp_path / home))
        assert not words or main(list(words)) == code
        out, err = capsys.readouterr()
        return err if code else out.strip()

    monkeypatch.setattr("sdnet.cli.join.meet_workers", list)
    monkeypatch.setattr("sdnet.cli.key.meet_workers", list)
    for device in devices:
        run(device.home)
        if (ring := KeyFile().read()) != KeyRing.of([Key.parse(device.key)]):
            # The worker closes its connections only for keys that it has accepted, and a handshake makes it read them.
            wait_until(lambda device=device, ring=ring: any(answers_to(device, key) for key in ring.texts))
            closings = device.log().count("connections are closed")
            run(device.home, "join", "--replace", device.key)
            wait_until(lambda device=device, closings=closings: device.log().count("connections are closed") > closings)
        wait_until(lambda device=device: answers_to(device, device.key))
    return run


def answers_to(device, key):
    try:
        WorkerClient(device.address, Key.parse(key)).close()
    except WorkerUnreachable:
        return False
    return True


def reached(*devices):
    with Roster([device.address for device in devices], discover=False) as roster:
        names = {worker.address: worker.name for worker in roster.settle()}
        roster.share_keys()
    return [names[device.address] for device in devices]


def test_any_one_key_leads_to_every_device(on, devices, monkeypatch):
    first, second = devices
    for key in (first.key, second.key, first.key):
        on("desk", "join", key)
    assert len(reached(first, second)) == 2
    on("laptop", "join", first.key)
    assert reached(second)
    assert set(KeyFile().read().texts) == {first.key, second.key}
    on("container")
    monkeypatch.setenv("SDNET_KEY", second.key)
    assert reached(first)
    assert not KeyFile().path.exists()


def test_a_running_worker_and_a_running_coordinator_follow_a_join(on, devices, monkeypatch):
    first, second = devices
    monkeypatch.setenv("SDNET_WORKERS", f"{first.address},{second.address}")
    on("desk")
    with Roster(discover=False) as roster:
        assert roster.settle() == []
        on("desk", "join", first.key)
        client = roster.wait_for(lambda worker: worker.address == first.address, 60)
        on(second.home, "join", on("desk", "key"))
        assert roster.wait_for(lambda worker: worker.address == second.address, 60)
        assert client.alive


def test_a_new_key_shuts_out_a_lost_device_even_on_an_open_connection(on, devices, tmp_path):
    kept, lost = devices
    on("desk", "join", kept.key)
    on("desk", "join", lost.key)
    reached(kept, lost)
    shutil.copytree(lost.home, tmp_path / "thief")
    with kept.connect() as stolen:
        new = on("desk", "key", "--new")
        on(kept.home, "join", new)
        wait_until(lambda: not stolen.alive)
    wait_until(lambda: answers_to(kept, new))
    on("thief")
    with pytest.raises(WorkerUnreachable, match="another cluster's key"):
        reached(kept)
    assert "was revoked" in on("desk", "join", lost.key, code=2)
    assert reached(kept)
    with pytest.raises(WorkerUnreachable, match="another cluster's key"):
        reached(lost)
    assert "was revoked" in on(kept.home, "join", lost.key, code=2)


def test_a_key_that_comes_and_goes_between_two_polls_counts_as_a_change(tmp_path, monkeypatch):
    monkeypatch.setenv("SDNET_HOME", str(tmp_path))
    monkeypatch.delenv("SDNET_KEY", raising=False)
    KeyFile().create()
    membership, stop = Membership(), threading.Event()
    own = membership.ring
    membership.learn(own.joined(Key.generate()))
    KeyFile().change(lambda _: own)
    watcher = threading.Thread(target=membership.watch, args=(stop.set, stop), daemon=True)
    watcher.start()
    assert stop.wait(30) and membership.ring == own


def test_a_worker_gives_its_keys_only_to_a_caller_that_offers_one_of_them(on, devices):
    with devices[0].connect() as client:
        assert client.share_keys(KeyRing.of([Key.generate()])) == KeyRing()
        assert client.share_keys(KeyRing.of([client.key])) == KeyRing.of([client.key])


def test_two_devices_of_one_name_keep_their_names_whichever_answers_first(on, devices):
    first, second = devices
    on("desk", "join", first.key)
    on("desk", "join", second.key)
    assert reached(second) == ["phone"], "alone, any device has the name that it was given"
    with Roster(discover=False) as roster:
        assert [roster.connect(device.address).name for device in devices] == ["phone", "phone-2"]
    second.restart()
    with Roster(discover=False) as roster:
        assert [roster.connect(device.address).name for device in (second, first)] == ["phone-2", "phone"]
