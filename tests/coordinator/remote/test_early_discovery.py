"""A command asks for workers before it has a roster. They are used as if the roster had asked."""

from sdnet import mdns_browser
from sdnet.cli.flags import start_discovery
from sdnet.remote import Roster
from sdnet_proto.key import Key
from support.idle_device import IDLE
from support.workers import Worker, wait_until


def test_a_new_worker_that_answered_before_the_roster_was_made_is_used(tmp_path, monkeypatch):
    monkeypatch.setenv("SDNET_HOME", str(tmp_path))
    monkeypatch.delenv("SDNET_KEY", raising=False)
    start_discovery()
    assert not mdns_browser._started_early  # a machine with no key does not look

    key = Key.generate().text
    monkeypatch.setenv("SDNET_KEY", key)
    with Worker("cpu", "phone", key, announce=True, settings=IDLE) as phone:
        start_discovery()
        [browser] = mdns_browser._started_early
        wait_until(lambda: phone.port in [each.port for each in list(browser._held.values())])
        with Roster() as roster:
            assert not mdns_browser._started_early
            assert roster.wait_for(lambda worker: worker.name == "phone", 60)
