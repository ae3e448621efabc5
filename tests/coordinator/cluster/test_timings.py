import json
from dataclasses import replace

import pytest

from sdnet.cluster.timings import GRAPHS_KEPT, VERSION, Timings
from sdnet.planning.forecast import Forecaster
from sdnet.runs import graph_of
from support.invented import device, workload
from support.simulated import SimulatedWorker

WORKER = SimulatedWorker("a", 1)


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("SDNET_HOME", str(tmp_path))
    return tmp_path / "timings.json"


def cost_in(module, halved=False, **settings):
    asked = workload(**settings)
    return Forecaster(asked, []).cost(*asked.runs_of(module)[0], halved)


def note(cost, *samples):
    timings = Timings()
    for seconds in samples:
        timings.note(WORKER, "auto", cost, seconds)
    timings.save()


def note_run(seconds):
    """A run of the VAE, as a new command would note it."""
    phase, run = workload().runs_of("vae")[0]
    timings = Timings()
    timings.note_run(WORKER, "auto", graph_of(run.blueprint), phase.stage, seconds)
    timings.save()


def test_a_real_run_corrects_the_forecasts_of_similar_graphs():
    unet, decode, tiny = cost_in("unet"), cost_in("vae"), cost_in("unet", True, side=64)
    by_rates = device("a", 1)
    real = 2 * by_rates.compute_seconds(unet)
    note(unet, real, 9 * real, real)
    taught = replace(by_rates, timings=Timings().of(WORKER, "auto"))

    def ratio(cost):
        return taught.compute_seconds(cost) / by_rates.compute_seconds(cost)

    assert ratio(unet) == pytest.approx(2)
    assert 1.9 < ratio(cost_in("unet", True)) < 2 and ratio(tiny) < 1.1 and ratio(decode) == 1
    assert not Timings().of(WORKER, "f32")


def test_coordinators_add_to_one_bounded_file():
    cost, other = cost_in("vae"), Timings()
    note(cost, 1)
    other.note(WORKER, "auto", cost_in("clip"), 2)
    other.save()
    assert [timing.seconds for timing in Timings().of(WORKER, "auto")] == [1, 2]
    for parameters in range(1, 2 * GRAPHS_KEPT):
        other.note(WORKER, "auto", replace(cost, parameters=parameters), 1)
    other.save()
    assert len(Timings().of(WORKER, "auto")) == GRAPHS_KEPT


@pytest.mark.parametrize("text", ["", "[]", '{"version": 1}', '{"version": 1, "devices": {"a": {"[1, 2]": []}}}'])
def test_a_damaged_file_is_replaced(file, text):
    file.write_text(text)
    note(cost_in("vae"), 1)
    assert len(Timings().of(WORKER, "auto")) == 1


def test_times_of_work_that_an_earlier_release_counted_are_measured_again(file):
    note_run(1)
    [key] = json.loads(file.read_text())["outlines"].values()
    file.write_text(file.read_text().replace(key, str(json.loads(key)[:7])))
    assert not Timings().of(WORKER, "auto")
    note_run(1.01)
    assert [timing.seconds for timing in Timings().of(WORKER, "auto")] == [1.01]


def test_a_newer_file_is_left_alone(file):
    file.write_text(newer := json.dumps({"version": VERSION + 1}))
    note(cost_in("vae"), 1)
    assert file.read_text() == newer


def test_a_later_command_notes_a_run_only_if_its_time_is_news(file):
    def samples_after(seconds):
        note_run(seconds)
        [graphs] = json.loads(file.read_text())["devices"].values()
        return list(graphs.values())

    assert [samples_after(seconds) for seconds in (1, 1.05, 2)] == [[[1]], [[1]], [[1, 2]]]
