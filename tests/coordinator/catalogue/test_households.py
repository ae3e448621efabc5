"""From nothing to a picture, on real workers whose budgets are as small beside a household's as the model is."""

import pytest

from support.pixels import pixels
from support.workers import Worker, start_workers

SIZE = ("-W", 64, "-H", 64)
BUDGETS = {"card": 42, "phone1": 23, "phone2": 23, "phone3": 23, "laptop": 80}  # in MiB; the card also plays the tab


@pytest.fixture(scope="module")
def workers():
    started = [
        Worker("opencl", name, args=["-t", 1, "--max-memory", f"{size}M", "--duty", 0.2 if name == "laptop" else 1])
        for name, size in BUDGETS.items()
    ]
    with start_workers(*started):
        yield {worker.name: worker for worker in started}


def pull_and_draw(sdnet, hub, household, *words):
    on = ("--worker", ",".join(worker.address for worker in household), *SIZE, *words)
    pulled = sdnet("pull", "klein", *on, "--json")
    hub.close()
    drawn = sdnet("generate", "a lighthouse at dusk", "-m", "klein", "--steps", 1, *on, "--json")
    assert pulled["fits"], pulled["reasons"]
    assert pixels(drawn["images"][0]).std() > 1
    for used in drawn["workers"].values():
        assert not any("stream" in measure for measure in used["measures"]), (pulled["reasons"], drawn)
        assert 0 < used["peak_bytes"] <= used["budget_bytes"]
    return pulled, drawn


def test_one_card(sdnet, hub, klein, workers):
    pulled, _ = pull_and_draw(sdnet, hub, [workers["card"]])
    assert pulled["quant"] == "Q8_0"
    assert "fits on card; BF16 (47 MiB) does not fit without streaming" in pulled["reasons"][0]
    assert hub.sent < 1.1 * pulled["bytes"], "of the other types, only headers were read"


def test_three_phones_hold_together_what_none_holds_alone(sdnet, hub, klein, workers):
    """At this size streaming costs less than the timer's noise, so the planner is told to pool."""
    phones = [workers[f"phone{number}"] for number in (1, 2, 3)]
    pulled, drawn = pull_and_draw(sdnet, hub, phones, "--split", "layers")
    assert pulled["files"][0]["bytes"] > BUDGETS["phone1"] << 20 and "together" in pulled["reasons"][0]
    assert drawn["splits"]["unet"]["method"] == "layers"


def test_a_laptop_with_a_tab(sdnet, hub, klein, workers):
    pulled, _ = pull_and_draw(sdnet, hub, [workers["laptop"], workers["card"]])
    assert pulled["quant"] in ("BF16", "Q8_0")  # which of them depends on the two devices' speeds
