"""What release f0e39ad stored, in f0e39ad/. That release wrote every file there, so none is ever rewritten.

It drew with the files of `write_models` in /tmp/example/models. The key is of a cluster that never existed.
"""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from sdnet import Options, options_from_picture
from sdnet.cli.main import main
from sdnet.cluster.timings import Timings
from sdnet_proto.key import stored_key
from support.models_folder import write_models
from support.pixels import psnr
from support.workers import KEY, Worker, pipeline_on

SAMPLES = Path(__file__).with_name("f0e39ad")
SAME = 55  # dB, since another processor may round differently


@pytest.fixture(scope="module")
def worker():
    with Worker("cpu", "desk", args=["-t", 1]) as worker:
        yield worker


@pytest.fixture(scope="module")
def pipeline(worker):
    with pipeline_on(worker) as pipeline:
        yield pipeline


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return write_models(tmp_path_factory.mktemp("release") / "models")


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("SDNET_HOME", str(shutil.copytree(SAMPLES / "home", tmp_path / "home")))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home"


def on(worker, monkeypatch):
    monkeypatch.setenv("SDNET_KEY", KEY)
    return ["--place", "desk", "--worker", worker.address]


@pytest.mark.parametrize("picture", sorted((SAMPLES / "pictures").iterdir()), ids=lambda path: path.name)
def test_its_pictures_are_drawn_again(pipeline, models, picture, tmp_path):
    options = options_from_picture(picture, {"place": "desk"}, {"models-dir": models})
    [again] = pipeline.generate(options).pictures
    assert psnr(again.save(tmp_path / picture.name), picture) > (SAME if picture.suffix == ".png" else 40)
    # Today's record says the same.
    [third] = pipeline.generate(options_from_picture(again.png(), {"place": "desk"})).pictures
    assert third.image.tobytes() == again.image.tobytes()


def test_its_farm_keeps_what_is_there_and_draws_what_was_lost(worker, models, home, tmp_path, monkeypatch):
    folder = shutil.copytree(SAMPLES / "farm", tmp_path / "farm")
    for name in ("jobs.jsonl", "photo.png", "mask.png"):
        shutil.copy(SAMPLES / name, tmp_path)
    theirs = sorted((SAMPLES / "farm").glob("*.png"))
    lost = [path for path in theirs if path.name.startswith(("00001", "00003", "00007"))]
    for path in lost:
        (folder / path.name).unlink()
    flags = f"-m dreamy -W 64 -H 64 --steps 3 --type f32 --no-defaults --models-dir {models}".split()
    for _ in range(2):  # the second run reads the journal as the first has migrated it
        assert main(["farm", "jobs.jsonl", "-o", "farm", *flags, *on(worker, monkeypatch)]) == 0
        assert [path.name for path in sorted(folder.glob("*.png"))] == [path.name for path in theirs]
        assert all((folder / path.name).read_bytes() == path.read_bytes() for path in theirs if path not in lost)
        assert len(lost) == 3 and all(psnr(folder / path.name, path) > SAME for path in lost)
        listed, before = (json.loads((each / "manifest.json").read_text()) for each in (folder, SAMPLES / "farm"))
        assert [each["seed"] for each in listed["pictures"]] == [each["seed"] for each in before["pictures"]]
        for path in lost:
            (folder / path.name).unlink()


def test_its_upscale_rows_keep_their_sizes_and_a_jpg_name_becomes_a_jpeg(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(SAMPLES / "upscales", tmp_path / "upscales")
    for name in ("upscales.csv", "photo.png"):
        shutil.copy(SAMPLES / name, tmp_path)
    for _ in range(2):
        assert main(["farm", "upscales.csv", "-o", "upscales", "--no-defaults", "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["drawn"] == 0
        assert (folder / "own.png").read_bytes() == (SAMPLES / "upscales/own.png").read_bytes()
        assert (Image.open(folder / "half.jpg").format, Image.open(folder / "half.jpg").size) == ("JPEG", (45, 35))
        [earlier] = (folder / "earlier").iterdir()
        assert earlier.read_bytes() == (SAMPLES / "upscales/half.jpg.png").read_bytes()


def test_its_saved_defaults_and_wildcards_draw_the_same_picture(worker, home, monkeypatch):
    assert main(["generate", "a __colour__ house", *on(worker, monkeypatch)]) == 0
    assert psnr("drawn/output.png", SAMPLES / "pictures/saved-defaults.png") > SAME


def test_its_key_and_timings_open(home, monkeypatch):
    monkeypatch.delenv("SDNET_KEY", raising=False)
    assert stored_key().tag == json.loads((home / "workers.json").read_text())["workers"][0]["cluster"]
    assert Timings()._table == json.loads((home / "timings.json").read_text())["devices"]


def test_its_caches_are_listed_and_its_download_is_used(pipeline, home, capsys, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert main(["cache", "--on", "here", "--json"]) == 0
    listed = {(each["model"], each["what"]) for each in json.loads(capsys.readouterr().out)["cached"]}
    assert {("example/x2", "download"), ("x2", "weights")} <= listed and "converted tensors" in dict(listed).values()
    options = Options(mode="upscale", init_img=SAMPLES / "photo.png", upscale_model="example/x2", place="desk")
    assert pipeline.generate(options).image.size == (180, 140)
