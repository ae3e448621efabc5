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


@pytest.mark.parametrize(
    ("words", "names"),
    [
        ("a --control-net demo --control-image in -o out/", ["cat.png", "dog.png"]),
        ("a -i in/cat.png --control-net demo --control-image in -o out/ --format webp", ["cat.webp", "dog.webp"]),
        ("a --control-net demo --control-image in/cat.png -o out/ --format jpg", ["output.jpg"]),
        ("a -o out/plain --format jpeg", ["plain.jpg"]),
        ("a -i in -o out/{input}-{Width}x{height}.jpg", ["cat-64x64.jpg", "dog-64x64.jpg"]),
        ("A/b:c -b 2 -s 7 -o out/{number:03}-{prompt}-{seed}", ["001-a-b-c-7.png", "002-a-b-c-8.png"]),
        ("a -b 2 -o out/{model}-{sampler}.webp", ["demo-euler.webp", "demo-euler_2.webp"]),
        ("a --vary cfg=1,7.5 -o out/{{{cfg}}}.jpg", ["grid.jpg", "{1}.jpg", "{7.5}.jpg"]),
    ],
)
def test_names_follow_the_inputs_the_template_and_the_format(generate, words, names):
    Path("in").mkdir()
    blotches(1, (64, 64)).save("in/cat.png")
    blotches(2, (64, 64)).save("in/dog.jpg")
    assert generate(words) == 0
    assert sorted(os.listdir("out")) == names
    for path in Path("out").iterdir():
        assert Image.open(path).format == Image.registered_extensions()[path.suffix]
        assert path.stem == "grid" or read_metadata(path).record


def test_a_template_replaces_no_file(generate):
    assert generate("a -o {seed}.png") == 0
    before = Path("42.png").read_bytes()
    assert generate("b -o {seed}.png") == 0
    assert Path("42.png").read_bytes() == before and read_metadata("42_2.png").record["options"]["prompt"] == "b"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("a -o {sede}.png", "did you mean {seed}?"),
        ("a -o {input}.png", "no picture's file"),
        ("a -o {vae}.png", "has no vae"),
        ("a -o {model}/{seed}.png", "not in a folder's"),
        ("a -o {seed}.gif", "cannot write .gif"),
        ("x" * 60 + " -o " + "{prompt}" * 5, "too long"),
        ("a -o a.jpg --quality 0", "from 1 to 100"),
        ("-M upscale -i wide.png --upscale-model Nearest --upscale-scale 20 -o a.webp", "16,383 pixels a side"),
    ],
)
def test_a_name_that_cannot_be_written_is_refused_before_drawing(generate, capsys, words, message):
    blotches(1, (900, 8)).save("wide.png")
    assert generate(words) == 2 and message in capsys.readouterr().err
    assert os.listdir() == ["wide.png"]


def test_quality_sets_the_size_of_a_jpeg_or_webp_and_is_no_part_of_the_record(generate, caplog):
    for suffix in ("jpg", "webp"):
        assert generate(f"a -o low.{suffix} --quality 20") == generate(f"a -o high.{suffix}") == 0
        assert os.path.getsize(f"low.{suffix}") < os.path.getsize(f"high.{suffix}")
        assert read_metadata(f"low.{suffix}") == read_metadata(f"high.{suffix}")
    assert "no effect" not in caplog.text
    assert generate("a -o a.png --quality 20") == 0 and "--quality has no effect on a PNG" in caplog.text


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
