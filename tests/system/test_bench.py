import json
import statistics

import pytest

from sdnet.cli.main import main
from support.workers import KEY

QUICK = ["bench", "-m", "demo", "--runs", "3"]


@pytest.fixture(scope="module")
def worker(desk_and_phone):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SDNET_KEY", KEY)
        yield desk_and_phone[1]


def test_the_report_adds_up_and_names_nobody(worker, capsys):
    assert main([*QUICK, "--worker", worker.address, "--type", "f32", "--json"]) == 0
    printed = capsys.readouterr().out
    assert worker.name not in printed and worker.address not in printed
    report = json.loads(printed)
    assert (report["version"], report["size"], report["device"]["kind"]) == (1, 128, "opencl")
    assert report["peak_flops_per_second"] >= report["rates"]["conv_flops"] > 0
    for part in (report["step"], report["decode"]):
        assert part["dtype"] == "f32" and len(part["run_seconds"]) == 3
        assert part["seconds"] == statistics.median(part["run_seconds"]) <= part["round_trip_seconds"]
        assert part["flops_per_second"] * part["seconds"] == pytest.approx(part["flops"])
        # The graph's count and the worker's count of what it ran are made separately.
        assert sum(each["flops"] for each in part["operations"]) == pytest.approx(part["flops"], rel=0.1)
        seconds = [each["seconds"] for each in part["operations"]]
        assert seconds == sorted(seconds, reverse=True)


def test_the_table_shows_both_parts_beside_the_peak(worker, capsys):
    assert main([*QUICK, worker.address, "--type", "f32"]) == 0
    printed = capsys.readouterr().out
    assert printed.count("of the peak") == 2 and "conv 3x3" in printed and "FLOP/s" in printed


def test_a_device_that_is_too_small_says_what_is_needed(capsys, monkeypatch):
    monkeypatch.delenv("SDNET_KEY", raising=False)  # so that it starts a worker of its own
    assert main(["bench", "opencl", "-m", "demo", "--max-memory", "48M", "--size", "4096"]) == 2
    printed = capsys.readouterr()
    assert printed.out.count("needs") == 2 and "smaller --size" in printed.err


@pytest.mark.parametrize(("flags", "cause"), [(["--size", "100"], "--size must"), (["--runs", "0"], "--runs must")])
def test_bad_flags(flags, cause, capsys):
    assert main(["bench", *flags]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.full_size
def test_the_full_size_model_needs_no_upload(worker, capsys):
    held = sorted(worker.cache.rglob("*"))
    assert main(["bench", worker.address, "--size", "64", "--runs", "1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["step"]["weight_bytes"] > 1.5e9
    assert sorted(worker.cache.rglob("*")) == held
