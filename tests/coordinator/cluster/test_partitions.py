import pytest

from support import netns
from support.trials import FAULTS, STEPS, run_trials


@pytest.mark.skipif(not netns.available(), reason="needs root, iproute2 and nftables")
def test_killed_frozen_and_cut_off_workers_cost_no_picture():
    trials = run_trials([0, 1, 2, 3, 9])
    assert {trial["fault"] for trial in trials} == set(FAULTS)
    assert len({trial["module"] for trial in trials}) == 5
    for trial in trials:
        assert trial["identical"] and trial["steps"] == STEPS, trial
        assert len(trial["failovers"]) == 1, trial
        assert any("though --place put it on" in warning for warning in trial["warnings"]), trial
