"""A resumed farm draws with the files that its earlier pictures had, or stops."""

import shutil
from pathlib import Path

import pytest

from sdnet.cli.main import main
from sdnet.families import load_model
from support import onnx_maps, small_models, small_transformers
from support.models_folder import write_models
from support.pixels import psnr
from support.workers import KEY, Worker

MODELS, OUT = Path("models"), Path("out")
ROWS = ["a house in fog <lora:ink:0.5>", "a red house <lora:ink:0.5>"]


@pytest.fixture(scope="module")
def worker():
    with Worker("cpu", "desk", args=["-t", 1]) as worker:
        yield worker


@pytest.fixture
def farm(worker, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SDNET_KEY", KEY)
    write_models(MODELS)

    def farm(rows, model="dreamy", out=OUT):
        Path("jobs.txt").write_text("\n".join(rows))
        flags = f"-m {model} --models-dir models -W 64 -H 64 --steps 1 --type f32 --place desk"
        return main(["farm", "jobs.txt", "-o", str(out), "--worker", worker.address, *flags.split()])

    return farm


def drawn(folder=OUT):
    return {path.name: path.read_bytes() for path in sorted(folder.glob("*.png"))}


@pytest.mark.parametrize("file", ["Lora/ink.safetensors", "embeddings/fog.safetensors"])
def test_other_weights_stop_it_until_the_earlier_ones_are_back(farm, capsys, file):
    assert farm(ROWS[:1]) == 0
    before, earlier = drawn(), (MODELS / file).read_bytes()
    write = small_models.write_lora if "Lora" in file else small_models.write_embedding
    write(MODELS / file, load_model("demo"), seed=5)
    for rows in (ROWS[:1], ROWS):
        assert farm(rows) == 2 and drawn() == before
        assert (
            f"{file} holds other weights or settings than when it drew the pictures in out" in capsys.readouterr().err
        )
    (MODELS / file).write_bytes(earlier)
    assert farm(ROWS) == 0 and len(drawn()) == 2


def test_what_the_models_folder_has_gained_changes_no_picture(farm, caplog):
    for folder, name in (("Lora", "ink.safetensors"), ("Stable-diffusion", "dreamy")):
        (MODELS / folder / "old").mkdir()
        (MODELS / folder / name).rename(MODELS / folder / "old" / name)
    assert farm(ROWS[:1]) == 0 and farm(ROWS, out="whole") == 0
    demo = load_model("demo")
    small_models.write_lora(MODELS / "Lora/ink.safetensors", demo, seed=5)
    small_models.write_embedding(MODELS / "embeddings/house.safetensors", demo, seed=5)
    small_models.write_checkpoint(MODELS / "Stable-diffusion/dreamy.safetensors")
    next(OUT.glob("*.png")).unlink()
    assert farm(ROWS) == 0 and drawn() == drawn(Path("whole"))
    assert "'house' stays a word" in caplog.text and "old/dreamy, which drew the earlier pictures" in caplog.text


def test_a_denoiser_keeps_the_vae_that_was_found_for_it(farm):
    files = small_transformers.write_files(Path(), "klein")
    for name, folder in (("diffusion_model", "unet"), ("llm", "text_encoders"), ("vae", "VAE")):
        (MODELS / folder).mkdir()
        shutil.move(files[name], MODELS / folder)
    assert farm(["a boat"], Path(files["diffusion_model"]).stem) == 0
    before, [vae] = drawn(), (MODELS / "VAE").iterdir()
    state = {name: tensor * 0.9 for name, tensor in small_models.load_file(vae).items()}
    small_models.save(MODELS / "VAE/another.safetensors", state)
    next(OUT.glob("*.png")).unlink()
    assert farm(["a boat"], Path(files["diffusion_model"]).stem) == 0 and drawn() == before
    assert farm(["a boat"], Path(files["diffusion_model"]).stem, "new") == 0
    assert psnr(next(OUT.glob("*.png")), next(Path("new").glob("*.png"))) < 45


def test_finished_pictures_do_without_their_files_and_a_lost_one_does_not(farm):
    assert farm(ROWS) == 0
    before = drawn()
    (MODELS / "embeddings/fog.safetensors").rename("fog.safetensors")
    assert farm(ROWS) == 0
    next(OUT.glob("00001*")).unlink()
    assert farm(ROWS) == 1 and len(drawn()) == 1
    Path("fog.safetensors").rename(MODELS / "embeddings/fog.safetensors")
    assert farm(ROWS) == 0 and drawn() == before


def test_a_detector_that_no_flag_names_is_held_to_as_well(farm, capsys):
    (MODELS / "detectors").mkdir()
    detector = MODELS / "detectors/BiRefNet-general.onnx"
    onnx_maps.write_background(detector, (64, 64))
    assert farm(["--prompt house --remove-background"]) == 0
    onnx_maps.write_background(detector, (32, 32))
    assert farm(["--prompt house --remove-background"]) == 2
    assert "BiRefNet-general.onnx holds other weights" in capsys.readouterr().err


def test_a_line_that_begins_with_a_colour_is_a_prompt(farm):
    assert farm(["#a note", "# another", "#ff0000 walls"]) == 0
    assert list(drawn()) == ["00001-ff0000-walls.png"]
