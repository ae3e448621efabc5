"""Remembered hashes and converted tensors."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from sdnet.files import digests, disk_cache
from sdnet.files.containers import open_tensors
from sdnet.files.errors import ModelError
from sdnet_proto.evaluate import evaluate, local_bytes
from support.gguf_files import write_gguf
from support.overwriting import overwrite_unseen
from support.preparing import reporting_to
from support.small_models import draw, save

CONVERTED = "MXFP4"  # a type that workers do not keep
STATE = {name: draw(name, (8, 32)) for name in "abc"}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("SDNET_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(digests, "WORTH_REMEMBERING", 0)
    return tmp_path / "home"


def load(path, names=None):
    """The weights, checked against their bytes, and the reports of progress."""
    tensors, reports = open_tensors(path).tensors, []
    with reporting_to(lambda *report: reports.append(report)):
        weights = digests.to_weights({n: tensors[n] for n in names or tensors})
    for name, weight in weights.items():
        assert hashlib.sha256(local_bytes(weight)).hexdigest() == weight.digest
        np.testing.assert_array_equal(evaluate(weight).floats(), tensors[name].floats())
    return weights, reports


def test_hashes_once_and_only_what_is_asked_for(tmp_path):
    path = save(tmp_path / "m.safetensors", STATE)
    assert load(path, "a")[1] == [("hashing m.safetensors", 0, 512), ("hashing m.safetensors", 512, 512)]
    weights, reports = load(path)
    assert reports[-1] == ("hashing m.safetensors", 1024, 1024)
    assert load(path) == (weights, [])
    assert weights["a"].location.path == path.resolve()


def test_a_replaced_file_is_hashed_again_even_with_its_size_and_time(tmp_path):
    path = save(tmp_path / "m.safetensors", STATE)
    before, status = load(path)[0], path.stat()
    while path.stat().st_ctime_ns == status.st_ctime_ns:  # until the file system's clock has ticked
        save(path, {name: -value for name, value in STATE.items()})
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert load(path)[0]["a"] != before["a"]


def test_an_interrupted_run_keeps_its_work(tmp_path):
    path = save(tmp_path / "m.safetensors", STATE)

    def interrupt(task, done, total):
        if done >= 1024:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), reporting_to(interrupt):
        digests.to_weights(open_tensors(path).tensors)
    assert load(path)[1][-1][1:] == (512, 512)


def test_a_file_that_grows_while_it_is_hashed_is_refused(tmp_path):
    path = save(tmp_path / "m.safetensors", STATE)

    def grow(task, done, total):
        with open(path, "ab") as file:
            file.write(b"more")

    with pytest.raises(ModelError, match="changed while"), reporting_to(grow):
        digests.to_weights(open_tensors(path).tensors)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda r: "{",
        lambda r: json.dumps(r | {"digests": dict.fromkeys(r["digests"], 5)}),
        lambda r: json.dumps(r | {"digests": dict.fromkeys(r["digests"], min(r["digests"].values()))}),
    ],
)
def test_a_spoiled_record_is_made_again(tmp_path, home, spoil):
    path = save(tmp_path / "m.safetensors", STATE)
    weights = load(path)[0]
    (record,) = home.glob("hashes/v1/*.json")
    record.write_text(spoil(json.loads(record.read_text())))
    assert load(path)[0] == weights


def test_another_version_is_neither_read_nor_touched(tmp_path, home, monkeypatch):
    path = write_gguf(tmp_path / "m.gguf", STATE, CONVERTED)
    with monkeypatch.context() as newer:
        newer.setattr(digests, "VERSION", 2)
        newer.setattr(disk_cache, "VERSION", 2)
        load(path)
    kept = {file: file.read_bytes() for file in home.rglob("*") if file.is_file()}
    assert load(path)[1]
    assert all(file.read_bytes() == content for file, content in kept.items())


def test_a_home_that_cannot_be_written_stops_only_conversion(tmp_path, home):
    home.write_text("a file in the way")
    assert len(load(save(tmp_path / "m.safetensors", STATE))[0]) == 3
    with pytest.raises(ModelError, match="SDNET_HOME"):
        load(write_gguf(tmp_path / "m.gguf", STATE, CONVERTED))


def test_converts_once_and_again_if_the_cache_is_deleted(tmp_path, home, caplog):
    path = write_gguf(tmp_path / "m.gguf", STATE, CONVERTED)
    weights, reports = load(path)
    assert reports[0][0] == "converting m.gguf"
    assert caplog.messages == ["3 tensors of m.gguf cannot stay in MXFP4, so they are converted to f16"]
    assert load(path) == (weights, [])
    shutil.rmtree(home / "converted")
    assert load(path) == (weights, reports)


def test_a_damaged_converted_tensor_is_made_again_and_no_other(tmp_path, home):
    path = write_gguf(tmp_path / "m.gguf", STATE, CONVERTED)
    weights = load(path)[0]
    others = {name: weights[name].location.path.stat().st_ino for name in "bc"}
    overwrite_unseen(weights["a"].location.path)
    assert load(path)[0] == weights
    assert others == {name: weights[name].location.path.stat().st_ino for name in "bc"}
    assert load(path) == (weights, [])


def test_a_record_without_a_checksum_is_used_and_its_converted_tensors_are_checked(tmp_path, home):
    plain, narrow = save(tmp_path / "m.safetensors", STATE), write_gguf(tmp_path / "m.gguf", STATE, CONVERTED)
    hashed, converted = load(plain)[0], load(narrow)[0]
    records = list(home.glob("hashes/v1/*.json"))
    assert len(records) == 2
    for file in records:
        record = json.loads(file.read_text())
        file.write_text(json.dumps({key: record[key] for key in ("version", "path", "stamp", "digests")}))
    overwrite_unseen(converted["a"].location.path)
    assert load(plain) == (hashed, []) and load(narrow)[0] == converted


def test_conversions_of_changed_and_deleted_files_are_dropped(tmp_path, home):
    load(write_gguf(tmp_path / "gone.gguf", STATE, CONVERTED))
    load(write_gguf(tmp_path / "m.gguf", STATE, CONVERTED))
    (tmp_path / "gone.gguf").unlink()
    weights, _ = load(write_gguf(tmp_path / "m.gguf", {"d": draw("d", (8, 32))}, CONVERTED))
    assert {file.name for file in home.glob("converted/v1/*/*")} == {weight.digest for weight in weights.values()}


def test_conversion_holds_one_tensor_at_a_time(tmp_path):
    state = {str(number): draw(str(number), (256, 256)) for number in range(48)}
    tensors = open_tensors(write_gguf(tmp_path / "m.gguf", state, CONVERTED)).tensors
    tracemalloc.start()
    digests.to_weights(tensors)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < sum(value.nbytes for value in state.values()) / 4


def test_processes_share_the_work(tmp_path):
    path = write_gguf(
        tmp_path / "m.gguf", {str(number): draw(str(number), (64, 64)) for number in range(40)}, CONVERTED
    )
    script = (
        "import pathlib, sys; from sdnet.files import containers, digests; tasks = []; "
        "from sdnet.context import Context; context = Context(); context.events.reading = lambda *r: tasks.append(r)\n"
        "with context.active(): digests.to_weights(containers.open_tensors(pathlib.Path(sys.argv[1])).tensors)\n"
        "print(len(tasks), *(name for name in ('torch', 'safetensors') if name in sys.modules))"
    )
    runs = [subprocess.Popen([sys.executable, "-c", script, path], stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert sorted(run.communicate()[0].strip() for run in runs) == ["0", "41"]
    assert load(path)[1] == []
