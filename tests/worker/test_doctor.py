import json
import os
from pathlib import Path

import pytest

from sdnet.cli.main import main
from sdnet_proto.device_kinds import DEVICE_KINDS, DeviceKind
from sdnet_worker import doctor
from sdnet_worker.device_check import check_kernels

WITH_SUPPORT = {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])}


def kernel_findings(backend):
    tested = []
    return list(doctor.kernel_findings("opencl", WITH_SUPPORT, tested.append, backend=backend)), tested


def test_it_lists_the_driver_and_its_limits(capsys, monkeypatch):
    monkeypatch.setenv("POCL_MEMORY_LIMIT", "4")
    assert main(["doctor", "--quick", "--device", "opencl", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["version"], report["healthy"]) == (1, True)
    [limits] = [each["facts"] for each in report["findings"] if "Portable" in each["facts"].get("driver", "")]
    assert limits["largest buffer bytes"] == 1 << 30 and limits["largest work-group"] >= 64


def test_with_no_driver_it_fails_and_names_the_packages(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
    assert main(["doctor", "--device", "opencl"]) == 1
    printed = capsys.readouterr().out
    assert "pocl-opencl-icd" in printed and "problem  devices: none matches 'opencl'" in printed


def test_a_phone_gets_its_own_advice(capsys, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SDNET_HOME", str(tmp_path / "file/home"))
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
    monkeypatch.setenv("TERMUX_VERSION", "1")
    assert main(["doctor", "--device", "opencl"]) == 1
    printed = capsys.readouterr().out
    for remedy in ("opencl-vendor-driver", "Termux:API", "termux-tools", "Set SDNET_HOME"):
        assert remedy in printed


def test_sound_kernels_pass():
    [finding], tested = kernel_findings("support.sick_device:healthy")
    assert finding.level == "ok" and tested and f"all {len(tested)} kernels" in finding.text


def test_a_wrong_and_a_crashing_kernel_are_named_and_the_rest_still_tested():
    (wrong, crashing, summary), tested = kernel_findings("support.sick_device:sick")
    assert wrong.text.startswith("the kernel wrong") and crashing.text.startswith("the kernel crashing: crashed")
    assert len(tested) == len(set(tested)) > 2
    assert summary.text == f"2 of {len(tested)} kernels fail" and summary.remedy


def test_a_hanging_kernel_is_stopped():
    results = check_kernels("opencl", WITH_SUPPORT, backend="support.sick_device:hanging", patience=0.5)
    assert next(results) == ("hanging", "hung for 0.5 s")


def test_a_device_that_will_not_open_is_a_problem():
    [finding], _ = kernel_findings("support.sick_device:absent")
    assert finding.level == "problem" and "opening the device failed: the card is gone" in finding.text


def test_the_advice_of_a_device_that_will_not_open_is_its_remedy():
    [finding], _ = kernel_findings("support.small_graphs:no_device")
    assert (finding.text, finding.remedy) == ("opening the device failed: no card suits --type", "try `sdnet doctor`")


def test_a_new_kind_of_device_needs_only_its_row(monkeypatch):
    monkeypatch.setitem(DEVICE_KINDS, "abacus", DeviceKind("abacus", "", "sdnet_no_such_library", "Buy an abacus."))
    findings = [each for each in doctor.examine("abacus:0") if each.subject in ("abacus", "OpenCL", "torch")]
    assert [(each.subject, each.remedy) for each in findings] == [("abacus", "Buy an abacus.")]


@pytest.mark.full_size
def test_every_kernel_of_every_device_passes(capsys):
    assert main(["doctor"]) == 0
    assert capsys.readouterr().out.count("kernels give right answers") >= 2
