import json
import sys

import pytest

from support import netns
from support.flapping import PHASES, flapping, run_trials
from support.workers import KEY, Worker

pytestmark = pytest.mark.skipif(not netns.available(), reason="needs root, iproute2 and nftables")


@pytest.mark.timeout(600)
def test_a_flapping_link_loses_no_worker_and_changes_no_picture():
    trials = run_trials([0, 1, 2])
    assert {trial["phase"] for trial in trials} == set(PHASES)
    for trial in trials:
        assert trial["identical"] and trial["cuts"] and not trial["losses"] and not trial["warnings"], trial


@pytest.mark.parametrize("found_by", ["announcement", "address"])
def test_a_command_that_starts_in_an_outage_waits_for_its_worker(tmp_path, found_by):
    with netns.Network() as network:
        desk, phone = network.host(), network.host(netns.Wifi(loss=0, bits_per_second=200e6))
        with Worker(name="phone", namespace=phone) as worker, flapping(phone, cuts=1, seconds=7):
            words = ["generate", "a boat", "-m", "demo", "--steps", 1, "--place", "phone", "--json", "-o", tmp_path]
            words += ["--worker", worker.address] if found_by == "address" else []
            done = desk.run(
                [sys.executable, "-m", "sdnet", *words], env={"SDNET_KEY": KEY, "SDNET_HOME": str(tmp_path)}
            )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["plan"]["unet"] == ["phone"]
