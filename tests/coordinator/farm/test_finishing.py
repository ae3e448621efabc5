"""`sdnet farm` with the options for finishing and exploring, on a real worker.

Release e26d022 wrote all of releases/e26d022/wildcards/, where Ctrl-C ended the run on stopped/.
"""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image, ImageDraw

from sdnet import Options, Pipeline, options_from_picture
from sdnet.cli.main import main
from support import ip_adapters
from support.pixels import blotches, psnr
from support.upscalers import write_upscaler
from support.workers import KEY, Worker, wait_until

RELEASE = Path(__file__).parents[2] / "releases/e26d022/wildcards"
DEFAULTS = {"model": "demo", "steps": 2, "type": "f32", "place": "a"}
SMALL = {"width": 64, "height": 64}
SAME = 55  # dB: the release drew on another processor, which may round differently


@pytest.fixture(scope="module")
def worker():
    with pytest.MonkeyPatch.context() as patch, Worker(name="a", args=["-t", 1]) as worker:
        patch.setenv("SDNET_KEY", KEY)
        yield worker


@pytest.fixture(scope="module")
def pipeline(worker):
    with Pipeline([worker.address], discover=False) as pipeline:
        yield pipeline


def command(worker, jobs, out, **more):
    flags = (f"--{flag}={value}" for flag, value in (DEFAULTS | more).items())
    return ["farm", str(jobs), "-o", str(out), f"--worker={worker.address}", *flags]


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text(encoding="utf-8"))


def test_each_row_draws_the_pictures_of_generate_and_only_once(worker, pipeline, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    for seed, name in enumerate(("in/café.png", "in/ёлка.png")):
        blotches(seed, (64, 64)).save(name)
    blotches(3, (200, 150)).save("photo.png")
    ImageDraw.Draw(mask := Image.new("L", (200, 150))).ellipse((20, 20, 60, 60), 255)
    mask.save("mask.png")
    upscaler, (adapter, _) = str(write_upscaler("x2.safetensors", "compact", 2)), ip_adapters.write_for_demo(".")
    rows = [
        {"mode": "upscale", "init-img": "in", "upscale-model": upscaler},
        {"init-img": "in/café.png", "tiled": True, "tile-size": 64, "width": 100, "height": 64, "control-net": "demo"},
        {"init-img": "photo.png", "mask": "mask.png", "only-masked": True, **SMALL},
        {"ip-adapter": str(adapter), "ip-adapter-image": "photo.png", "upscale-model": upscaler, **SMALL},
        {"prompt": "a red house", "subseed": 7, "subseed-strength": 0.2, "batch-count": 2, **SMALL},
        {"prompt": "a {red|blue} boat", "control-net": "demo", "vary": "control-image=in", **SMALL},
    ]
    Path("jobs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for drawn in (9, 0):
        assert main([*command(worker, "jobs.jsonl", "out"), "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["drawn"] == drawn

    listed = manifest(Path("out"))
    results = [pipeline.generate(Options.from_dict(DEFAULTS | row)) for row in rows]
    alone = [*(picture for result in results for picture in result.pictures), results[-1].grid]
    for entry, picture in zip(listed["pictures"] + listed["grids"], alone, strict=True):
        with Image.open(Path("out", entry["file"])) as stored:
            assert (stored.size, stored.tobytes()) == (picture.image.size, picture.image.tobytes()), entry
    assert [entry["prompt"] for entry in listed["pictures"]] == [picture.prompt for picture in alone[:-1]]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupted_farm_lists_its_pictures(worker, tmp_path, monkeypatch, stop):
    monkeypatch.setenv("SDNET_HOME", str(tmp_path))
    (jobs := tmp_path / "jobs.txt").write_text("ёлка __x__ {red|blue}\n" * 500, encoding="utf-8")
    words = [sys.executable, "-m", "sdnet", *command(worker, jobs, out := tmp_path / "out", seed=-1, **SMALL)]
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as farm:
        signal.signal(signal.SIGHUP, before)
        wait_until(lambda: len(list(out.glob("0*.png"))) > 1 or farm.poll() is not None, 120)
        farm.send_signal(stop)
        log = farm.communicate()[1]
    assert farm.returncode in (128 + stop, -stop) and "Traceback" not in log, log
    assert log.count("__x__ is drawn as text") == 1
    listed, files = manifest(out), sorted(path.name for path in out.glob("0*.png"))
    assert listed["unfinished"] and [entry["file"] for entry in listed["pictures"]] == files
    assert all(entry["prompt"] == f"ёлка __x__ {entry['varied']['wildcards']}" for entry in listed["pictures"])
    assert (out / "contact-sheet.jpg").exists()


def test_a_warning_that_every_row_would_give_is_given_once(worker, tmp_path, caplog):
    rows = (f'--prompt "a [red|blue:0.5] C# house" --prompt-syntax a1111 --seed {seed}\n' for seed in range(3))
    (jobs := tmp_path / "jobs.txt").write_text("".join(rows))
    assert main(command(worker, jobs, tmp_path / "out", **SMALL)) == 0
    assert caplog.text.count("is drawn as text") == caplog.text.count("is left out as a comment") == 1


@pytest.fixture
def lists(tmp_path, monkeypatch):
    """What the release's prompts would draw from, if they were taken for wildcards."""
    monkeypatch.setenv("SDNET_HOME", str(tmp_path))
    (tmp_path / "wildcards").mkdir()
    (tmp_path / "wildcards/colour.txt").write_text("green")


def test_the_releases_picture_keeps_its_braces_as_text(pipeline, lists):
    result = pipeline.generate(options_from_picture(RELEASE / "picture.png", {"place": "a"}))
    [picture] = result.pictures
    assert (picture.prompt, picture.negative_prompt) == (r"a {red|blue} __colour__ \{house|boat}", "{day|night}")
    assert psnr(result.image, Image.open(RELEASE / "picture.png")) > SAME


def test_the_releases_finished_farm_keeps_its_text_and_new_rows_get_wildcards(worker, lists, tmp_path):
    out, old = shutil.copytree(RELEASE / "finished", tmp_path / "out"), manifest(RELEASE / "finished")["pictures"]
    for entry in old[1:]:
        (out / entry["file"]).unlink()
    (jobs := tmp_path / "jobs.txt").write_text((RELEASE / "jobs.txt").read_text() + "a __colour__ tree\n")
    assert main(command(worker, jobs, out, **SMALL)) == 0
    *listed, new = manifest(out)["pictures"]
    assert new["prompt"] == "a green tree" and listed[0] == old[0]
    for ours, theirs in zip(listed, old, strict=True):
        assert all(ours[key] == theirs[key] for key in ("file", "prompt", "seed"))
        assert psnr(Image.open(out / ours["file"]), Image.open(RELEASE / "finished" / ours["file"])) > SAME


def test_the_releases_stopped_farm_is_finished_as_text(worker, lists, tmp_path, caplog):
    out, whole = shutil.copytree(RELEASE / "stopped", tmp_path / "out"), manifest(RELEASE / "finished")["pictures"]
    before = {path: path.read_bytes() for path in out.glob("*.png")}
    (jobs := tmp_path / "jobs.txt").write_text((RELEASE / "jobs.txt").read_text() + "a __colour__ tree\n")
    assert main(command(worker, jobs, out, **SMALL)) == 0
    *listed, unread = manifest(out)["pictures"]
    assert [(entry["file"], entry["prompt"]) for entry in listed] == [
        (entry["file"], entry["prompt"]) for entry in whole
    ]
    assert len(before) == 2 and all(path.read_bytes() == png for path, png in before.items())
    assert psnr(Image.open(out / whole[-1]["file"]), Image.open(RELEASE / "finished" / whole[-1]["file"])) > SAME
    assert unread["prompt"] == "a __colour__ tree" and caplog.text.count("drew wildcards as text") == 1
