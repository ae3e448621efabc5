"""From nothing to a picture, on real workers whose budgets are as small beside a household's as the model is."""

import shutil
from pathlib import Path

import pytest
from PIL import Image

from support.pixels import pixels, psnr
from support.workers import Worker, start_workers

SIZE = ("-W", 64, "-H", 64)
BUDGETS = {"card": 42, "phone1": 27, "phone2": 27, "phone3": 27, "laptop": 80}  # in MiB; the card also plays the tab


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
        assert not any("stream" in measure for measure in used["measures"]), f"{pulled} {drawn}"
        assert 0 < used["peak_bytes"] <= used["budget_bytes"]
    return pulled, drawn


def test_one_card_and_then_from_and_the_farm(sdnet, hub, klein, workers, home):
    pulled, drawn = pull_and_draw(sdnet, hub, [workers["card"]])
    assert pulled["quant"] == "Q8_0"
    assert "fits on card; BF16 (47 MiB) does not fit without streaming" in pulled["reasons"][0]
    assert hub.sent < 1.1 * pulled["bytes"], "of the other types, only headers were read"

    on = ("--worker", workers["card"].address)
    [picture] = drawn["images"]
    with Image.open(picture) as opened:
        assert "flux-2-klein-4b-Q8_0" in opened.text["parameters"]
    shutil.rmtree(home / "inputs")  # which says where the files were, so that they must be searched for
    again = sdnet("generate", "--from", picture, *on, "--json")
    assert psnr(again["images"][0], picture) > 60
    Path("jobs.txt").write_text("a lighthouse at dusk\n")
    sdnet("farm", "jobs.txt", "-o", "farmed", "-m", "klein", "--steps", 1, *SIZE, *on)
    assert psnr(next(Path("farmed").glob("0*.png")), picture) > 60


def test_three_phones_hold_together_what_none_holds_alone(sdnet, hub, klein, workers):
    """At this size a call to a worker costs as much as its work, so the planner is told which devices to pool."""
    phones = [workers[f"phone{number}"] for number in (1, 2, 3)]
    pulled, drawn = pull_and_draw(sdnet, hub, phones, "--place", "unet=phone1+phone2+phone3", "--split", "layers")
    assert pulled["quant"] in ("Q8_0", "Q6_K") and "together" in pulled["reasons"][0], pulled["reasons"]
    assert sum(used["peak_bytes"] for used in drawn["workers"].values()) > 2 * BUDGETS["phone1"] << 20
    assert drawn["splits"]["unet"]["method"] == "layers"


def test_a_laptop_with_a_tab(sdnet, hub, klein, workers):
    pulled, _ = pull_and_draw(sdnet, hub, [workers["laptop"], workers["card"]])
    assert pulled["quant"] in ("BF16", "Q8_0")  # which of them depends on the two devices' speeds
