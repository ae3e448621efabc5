import pytest

from support import netns
from support.small_transformers import write_folder
from support.trials import FAULTS, SPLITS, STEPS, run_split_trials, run_trials

pytestmark = pytest.mark.skipif(not netns.available(), reason="needs root, iproute2 and nftables")


def test_killed_frozen_and_cut_off_workers_cost_no_picture():
    trials = run_trials([0, 1, 2, 3, 9])
    assert {trial["fault"] for trial in trials} == set(FAULTS)
    assert len({trial["module"] for trial in trials}) == 5
    for trial in trials:
        assert trial["matches"] and trial["steps"] == STEPS, trial
        assert len(trial["failovers"]) == 1, trial
        assert any("though --place put it on" in warning for warning in trial["warnings"]), trial


def test_a_lost_share_of_the_layers_the_tokens_or_the_patches_costs_no_picture(tmp_path):
    trials = run_split_trials([0, 1, 2], write_folder(tmp_path, "klein"))
    assert {trial["fault"] for trial in trials} == set(FAULTS) and {each["module"] for each in trials} == set(SPLITS)
    for trial in trials:
        assert trial["matches"] and trial["steps"] == STEPS and trial["failovers"] and trial["exact_steps"] <= 1, trial
