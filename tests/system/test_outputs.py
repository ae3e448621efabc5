"""No output replaces an input, a batch is numbered in its order, and a folder's pictures are not held in memory."""

import gc
import os
import weakref
from pathlib import Path

import pytest
from PIL import Image

from sdnet import Events, Options, Picture, pictures
from sdnet.cli.main import main
from sdnet.pictures import read_metadata
from sdnet.pipeline import request
from sdnet.pipeline.output import InputFiles, Output
from sdnet.pipeline.stages import upscale
from sdnet_proto.storage import partial_beside
from support.pixels import blotches
from support.workers import KEY


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def generate(desk_and_phone, monkeypatch):
    monkeypatch.setenv("SDNET_KEY", KEY)
    flags = f"-m demo -W 64 -H 64 --steps 1 --type f32 --place desk --worker {desk_and_phone[0].address}"
    return lambda words: main(["generate", *words.split(), *flags.split()])


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "words",
    [
        "a -i in/0.png -o in/0.png",
        "a -i in/0.png -o link.png",
        "a -i in/1.png --mask in/0.png -o in/../in/0.png",
        "a --control-net demo --control-image in/0.png -o in/0.png",
        "a -i in -o in/%d.png",
        "a -i in/1.png -b 2 -o in/%d.png",
        "a --vary init-img=in/0.png,in/1.png -o in/1.png",
        "--from drawn.png -o drawn.png",
        "a -i in/0.png --preview proj --preview-path in/0.png",
        "a -i in/0.png --trace in/0.png",
        "--prompt-file prompt.txt --trace prompt.txt",
        "a -o new.png --trace new.png",
        "-M upscale -i in/0.png --upscale-model Lanczos -o in/0.png",
    ],
)
def test_a_named_output_that_is_an_input_is_refused(generate, capsys, words):
    Path("in").mkdir()
    for number in range(2):
        blotches(number, (64, 64)).save(f"in/{number}.png")
    os.symlink("in/0.png", "link.png")
    Path("prompt.txt").write_text("a boat")
    pictures.save_picture(blotches(3), "drawn.png", overwrite=True, parameters="a\nSteps: 1, Seed: 1, Model: demo")
    before = contents()
    assert generate(words) == 2 and "would replace" in capsys.readouterr().err
    assert contents() == before


@pytest.mark.parametrize("words", ["a -i out_2.png -b 2", "--from out_2.png -b 2", "a -i out_2.png --vary seed=1,2"])
def test_a_derived_name_that_is_an_input_gives_way(generate, words):
    assert generate("a -b 2 -o out.png") == 0
    before = Path("out_2.png").read_bytes()
    assert generate(f"{words} -o out.png") == 0
    assert Path("out_2.png").read_bytes() == before and read_metadata("out_2_2.png").record


def test_what_a_kill_left_half_written_is_cleared(generate):
    stale, recent = (partial_beside(Path("out.png")) for _ in range(2))
    for path in (stale, recent):
        path.touch()
    os.utime(stale, (0, 0))
    assert generate("a -o out.png") == 0 and (stale.exists(), recent.exists()) == (False, True)


def test_a_preview_replaces_only_an_earlier_preview(generate):
    blotches(1).save("preview.png")
    before = Path("preview.png").read_bytes()
    for _ in range(2):
        assert generate("a --preview proj -o out.png") == 0
    assert sorted(os.listdir()) == ["out.png", "preview.png", "preview_2.png"]
    assert Path("preview.png").read_bytes() == before


@pytest.mark.parametrize(
    ("wanted", "names"),
    [
        (["output.png"] * 4, ["output_2.png", "output_4.png", "output_5.png", "output_6.png"]),
        (["cat.png", "cat.png", "cat_2.png", "cat_2.png"], ["cat.png", "cat_3.png", "cat_2.png", "cat_2_2.png"]),
    ],
)
def test_names_follow_the_batchs_order_whoever_finishes_first(wanted, names):
    for name in ("output.png", "output_3.png"):
        Path(name).touch()
    options = Options(output=".")
    output = Output(options, wanted, InputFiles(options))
    drawn = [Picture(blotches(seed), seed, "", None) for seed in range(4)]
    for index in (2, 0, 3, 1):
        output.save(drawn[index], index)
    assert [picture.path.name for picture in drawn] == names


@pytest.mark.parametrize(
    "given",
    [
        {"mode": "upscale", "upscale_model": "Lanczos", "output": "out/"},
        {"mode": "upscale", "upscale_model": "Lanczos", "output": "out/%d.jpg"},
        {"mask": Image.new("L", (96, 64), 255), "output": "out/"},
    ],
    ids=["upscale", "upscale to JPEG", "inpaint"],
)
def test_a_long_folder_holds_few_of_its_photos_at_once(pipeline, monkeypatch, given):
    Path("in").mkdir()
    for number in range(request.PICTURES_HELD + 4):
        blotches(number).save(f"in/{number}.png")
    decoded, alive = [], []

    def watch(module, name):
        own = getattr(module, name)

        def read(*arguments, **more):
            decoded.append(weakref.ref(picture := own(*arguments, **more)))
            return picture

        monkeypatch.setattr(module, name, read)

    watch(pictures, "read_raster")
    watch(pictures.Raster, "in_srgb")
    watch(upscale, "read_raster")

    class Counter(Events):
        def picture(self, picture):
            if picture.index in (1, request.PICTURES_HELD + 3):
                gc.collect()
                alive.append(sum(each() is not None for each in decoded))

    options = Options(model="demo", init_img="in", steps=1, type="f32", place="desk").updated(given)
    result = pipeline.generate(options, Counter())
    assert len(decoded) >= 20 and max(alive) <= 4
    assert all(isinstance(each._pixels, Path) and each._record is None for each in result.pictures)
    alone = pipeline.generate(options.updated({"init_img": "in/19.png", "output": None})).pictures[0]
    assert alone.save(f"alone{result.pictures[-1].path.suffix}").read_bytes() == result.pictures[-1].path.read_bytes()
