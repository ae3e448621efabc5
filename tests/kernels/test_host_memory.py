"""The host's memory under the limits of cgroups."""

import psutil
import pytest

from sdnet_kernels import host_memory


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({"": 900}, (700, 900)),
        ({"user.slice/sdnet.service": 500, "user.slice": "max"}, (300, 500)),
        ({"user.slice/sdnet.service": 500, "user.slice": 400, "other.slice": 250}, (200, 400)),
        ({}, None),
    ],
)
def test_the_tightest_limit_around_the_process_holds(tmp_path, monkeypatch, limits, expected):
    monkeypatch.setattr(host_memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(host_memory, "MEMBERSHIP", tmp_path / "membership")
    (tmp_path / "membership").write_text("1:cpu:/elsewhere\n0::/user.slice/sdnet.service\n")
    for name, limit in limits.items():
        files = {"memory.max": limit, "memory.current": 230, "memory.stat": "active_file 10\ninactive_file 20"}
        (tmp_path / name).mkdir(parents=True, exist_ok=True)
        for file, text in files.items():
            (tmp_path / name / file).write_text(f"{text}\n")
    available, total = host_memory.host_memory()
    assert (available, total) == expected if expected else total == psutil.virtual_memory().total
