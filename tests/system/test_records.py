"""A picture gives nothing away, and `--from` gives the same picture or says what it lacks."""

import base64
import hashlib
import io
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

from sdnet import Control, Options, SdnetError, options_from_picture
from sdnet.cli.main import main
from sdnet.families import load_model
from sdnet.pictures import read_metadata
from sdnet.pictures.metadata import exif_bytes, read_texts
from sdnet.records import kept_inputs
from support import small_models, small_transformers
from support.models_folder import write_models
from support.pixels import blotches

SMALL = {"width": 64, "height": 64, "steps": 2}
MODELS = Path("alice/acme-merger/models")
RELEASE = Path(__file__).parents[1] / "releases/f0e39ad"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SDNET_HOME", str(tmp_path / "home"))
    write_models(MODELS)


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    return lambda: monkeypatch.setenv("SDNET_HOME", str(tmp_path / "another home"))


@pytest.fixture
def again(pipeline):
    def again(picture, **changes):
        return pipeline.generate(options_from_picture(picture, {"place": "desk", **changes})).pictures[0]

    return again


@pytest.fixture
def repair(draw):
    """Of a photo with a comment, in a private folder."""
    photo = blotches(1, (96, 64))
    photo.paste(Image.effect_noise((24, 24), 80).convert("RGB"), (20, 20))
    photo.save("alice/my photo.png", exif=exif_bytes("12 Acacia Avenue", None))
    mask = Image.new("L", photo.size)
    mask.paste(255, (16, 16, 48, 48))
    mask.save("alice/mask.png")
    given = {"init_img": "alice/my photo.png", "mask": "alice/mask.png", "strength": 1, "steps": 2}
    return lambda **more: draw(**given, **more).pictures[0]


def retrain(file):
    state = {name: tensor.copy() for name, tensor in load_file(file).items()}
    state[max(name for name in state if name.endswith(("weight", "emb_params")))] *= 0.5
    file.unlink()
    save_file(state, file)


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp"])
def test_a_picture_holds_no_input_and_no_folder_and_is_drawn_again_byte_for_byte(repair, again, suffix, tmp_path):
    everything = {
        "prompt": "a house in fog <lora:ink:0.3>",
        "model": "dreamy",
        "models_dir": MODELS,
        "lora": [f"{MODELS}/Lora/ink.safetensors:0.2:te=0"],
        "controls": [Control(MODELS / "Stable-diffusion/dreamy/controlnet", "alice/my photo.png", canny=True)],
        "upscale_model": "x2",
    }
    saved = repair(**everything, output=f"out.{suffix}").path
    parameters, record = read_metadata(saved)
    text = parameters + json.dumps(record)
    assert not re.search(f"alice|acme|Acacia|{tmp_path.name}|Stable-diffusion", text) and len(text) < 3000
    assert (record["version"], record["options"]["prompt-syntax"]) == (2, "sdnet")
    assert [each["name"] for each in record["pictures"]["init-img"]] == ["my photo.png"]
    sha256 = hashlib.sha256((MODELS / "Lora/ink.safetensors").read_bytes()).hexdigest()
    assert [(each["name"], each["fingerprint"]) for each in record["files"]["lora"]] == [("ink.safetensors", sha256)]

    os.unlink("alice/my photo.png")
    os.chdir(tmp_path / "home")
    assert again(tmp_path / saved).save(f"again.{suffix}").read_bytes() == (tmp_path / saved).read_bytes()
    kept = [path for path in (tmp_path / "home/inputs").rglob("*") if path.is_file()]
    assert len(kept) > 3 and not any(path.stat().st_mode & 0o077 for path in kept)


def test_a_fingerprint_cannot_confirm_a_guess_at_what_was_painted_out(repair, elsewhere):
    ours = read_metadata(repair().png()).record["pictures"]["init-img"]
    elsewhere()
    assert read_metadata(repair().png()).record["pictures"]["init-img"] != ours


@pytest.mark.parametrize("size", [{}, {"width": 64, "height": 64}, {"only_masked": True}], ids=str)
def test_elsewhere_it_says_which_pictures_to_give_again(repair, again, elsewhere, size):
    first = repair(output="out.png", **size)
    given = {"init_img": "alice/my photo.png", "mask": "alice/mask.png"}
    assert again("out.png", **given).image == first.image
    elsewhere()
    with pytest.raises(SdnetError, match=r"Give them again: --init-img 'my photo\.png' --mask mask\.png$"):
        again("out.png")
    assert again("out.png", **given).image == first.image


def test_a_control_image_is_given_again_for_the_net_that_had_one(draw, again, elsewhere):
    blotches(1, (64, 64)).save("start.png")
    blotches(2, (64, 64)).save("edges.png")
    first = draw(init_img="start.png", controls=[Control("demo"), Control("demo", "edges.png")], output="out.png")
    elsewhere()
    assert again("out.png", init_img="start.png", control_image=["edges.png"]).image == first.image


def test_embedded_inputs_make_a_file_that_needs_no_other(repair, again, elsewhere):
    first = repair(embed_inputs=True, output="out.png")
    elsewhere()
    redrawn = again("out.png")
    assert redrawn.image == first.image and "data" not in json.dumps(read_metadata(redrawn.png()).record)
    with pytest.raises(SdnetError, match="JPEG has no room for --embed-inputs"):
        repair(embed_inputs=True, output="out.jpg")


def test_the_cache_shows_and_frees_the_inputs(repair, again, capsys):
    repair(output="out.png", model=MODELS / "Stable-diffusion/dreamy")
    assert main(["cache", "--on", "here", "--json"]) == 0
    [entry] = (each for each in json.loads(capsys.readouterr().out)["cached"] if each["model"] == "inputs")
    assert entry["bytes"] > 1000 and main(["cache", "free", "inputs", "--on", "here"]) == 0
    with pytest.raises(SdnetError, match=r"^out\.png was drawn from pictures"):  # the model is still found
        again("out.png")


def test_the_inputs_that_were_used_longest_ago_make_room(monkeypatch):
    monkeypatch.setattr(kept_inputs, "MAX_PICTURE_BYTES", 25)
    for age, name in enumerate("abac"):
        kept_inputs.keep({(kept_inputs.PICTURES, name * 32): lambda: bytes(10)})
        os.utime(kept_inputs.folder(kept_inputs.PICTURES) / (name * 32), (age, age))
    assert [bool(kept_inputs.read(kept_inputs.PICTURES, name * 32)) for name in "abc"] == [True, False, True]


def test_nothing_is_kept_of_a_picture_that_is_not_saved_with_its_settings(repair):
    repair()
    repair(output="out.png", disable_image_metadata=True)
    assert not kept_inputs.folder(kept_inputs.PICTURES).exists()


@pytest.mark.parametrize("embed", [False, True])
def test_an_upscale_keeps_how_a_picture_was_drawn_but_no_comment_or_folder(pipeline, embed):
    drawn = r"a boat\nSteps: 3, Seed: 1, Model: C:\alice\dreamy.ckpt, User: alice, Source: /home/alice/a.png"
    for comment, kept in (("At alice's, 12 Acacia Avenue", ""), (drawn.replace(r"\n", "\n"), "a boat")):
        blotches(1).save("photo.jpg", exif=exif_bytes(comment, None))
        options = Options(mode="upscale", init_img="photo.jpg", upscale_model="Lanczos", embed_inputs=embed)
        png = pipeline.generate(options).pictures[0].png()
        assert "alice" not in str(read_texts(png)) and read_metadata(png).parameters.startswith(kept)
        embedded = read_metadata(png).record["pictures"]["init-img"][0].get("data")
        assert bool(embedded) == embed and not (embed and Image.open(io.BytesIO(base64.b64decode(embedded))).getexif())


def test_the_changelogs_command_cleans_earlier_pictures():
    changelog = (Path(__file__).parents[2] / "CHANGELOG.md").read_text()
    [command] = re.findall(r"^ *sdnet (upscale .*Nearest.*)$", changelog, re.MULTILINE)
    shutil.copytree(RELEASE / "pictures", "earlier")
    assert main(command.split()) == 0
    for old in Path("earlier").iterdir():
        new = Path("clean", f"{old.stem}.png")
        assert np.array_equal(Image.open(new), Image.open(old))
        assert not re.search("iVBOR|/tmp/example", str(read_texts(new)))
        assert (
            read_metadata(new).parameters.split("\n")[0] == read_metadata(old).parameters.split("\n")[0]
            or old.stem == "upscale"
        )


@pytest.mark.parametrize(
    ("file", "remedy"),
    [
        ("Stable-diffusion/dreamy/unet/diffusion_pytorch_model.safetensors", "give it as --model"),
        ("Lora/ink.safetensors", "type the prompt that names it again"),
        ("embeddings/fog.safetensors", "type the prompt that names it again"),
        ("ESRGAN/x2.safetensors", "give it as --upscale-model"),
    ],
)
def test_other_weights_stop_it_and_the_earlier_ones_are_found_under_any_name(draw, again, file, remedy):
    prompt = "a house in fog <lora:ink:0.5>"
    first = draw(prompt=prompt, model="dreamy", models_dir=MODELS, upscale_model="x2", output="out.png", **SMALL)
    top = MODELS.joinpath(*Path(file).parts[:2])
    (shutil.copytree if top.is_dir() else shutil.copy)(top, "backup")
    retrain(MODELS / file)
    with pytest.raises(SdnetError, match=f"{top.name} now holds other weights.*{remedy}"):
        again("out.png")
    assert again("out.png", prompt=prompt, model="dreamy", upscale_model="x2").image != first.image
    shutil.move("backup", top.with_stem("last-year"))
    assert again("out.png").image == first.image


def test_what_was_assumed_from_a_name_outlasts_the_name(draw, again):
    files = small_transformers.write_files(Path(), "klein")
    files["diffusion_model"] = Path(files["diffusion_model"]).rename("flux-2-klein-9b-kv.gguf")
    first = draw(**files, ref_image=[blotches(1, (64, 64))], output="out.png", **SMALL)
    files["diffusion_model"].rename("editor.gguf")
    assert first.options.preset == "kv" and again("out.png").image == first.image
    assert options_from_picture("out.png", {"diffusion-model": "editor.gguf"}).preset is None


def test_a_changed_setting_of_a_folder_counts_too(draw, again):
    draw(model=MODELS / "Stable-diffusion/dreamy", output="out.png", **SMALL)
    config = MODELS / "Stable-diffusion/dreamy/scheduler/scheduler_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"beta_end": 0.02}))
    with pytest.raises(SdnetError, match="other weights or settings"):
        again("out.png")


def test_what_the_models_folder_has_gained_changes_nothing(draw, again):
    (MODELS / "Lora/styles").mkdir()
    (MODELS / "Lora/ink.safetensors").rename(MODELS / "Lora/styles/ink.safetensors")
    options = {"prompt": "a house in fog <lora:ink:0.5>", "model": "dreamy", "models_dir": MODELS, **SMALL}
    first = draw(**options, output="out.png")
    demo = load_model("demo")
    small_models.write_lora(MODELS / "Lora/ink.safetensors", demo, seed=5)
    small_models.write_embedding(MODELS / "embeddings/House.safetensors", demo, seed=5)
    assert again("out.png").png() == Path("out.png").read_bytes()
    assert again("out.png", prompt=options["prompt"]).image == draw(**options).image != first.image


def test_elsewhere_files_are_found_by_name_or_asked_for(draw, again, elsewhere, caplog):
    first = draw(prompt="fog <lora:ink:0.5>", model="dreamy", models_dir=MODELS, output="out.png", **SMALL)
    elsewhere()
    with pytest.raises(SdnetError) as refusal:
        again("out.png")
    assert re.findall(r"drawn with the (.*); say where it is, with (\S+)", str(refusal.value)) == [
        ("model dreamy", "--model"),
        ("LoRA ink.safetensors", "--lora-model-dir"),
        ("embedding fog.safetensors", "--embd-dir"),
    ]
    assert again("out.png", models_dir=MODELS).image == first.image
    folders = {"lora_model_dir": MODELS / "Lora", "embd_dir": MODELS / "embeddings"}
    assert again("out.png", model=MODELS / "Stable-diffusion/dreamy", **folders).image == first.image
    assert "other weights" not in caplog.text
    retrain(MODELS / "Stable-diffusion/dreamy/unet/diffusion_pytorch_model.safetensors")
    again("out.png", model=MODELS / "Stable-diffusion/dreamy", **folders)
    assert "dreamy holds other weights" in caplog.text


def test_a_hub_model_is_held_to_its_commit(pipeline, elsewhere, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    shutil.copytree(RELEASE / "home/hub", "home/hub")
    options = Options(mode="upscale", init_img=blotches(1), upscale_model="example/x2", embed_inputs=True, place="desk")
    png = pipeline.generate(options).pictures[0].png()
    assert options_from_picture(png).upscale_model == "example/x2"
    elsewhere()
    assert options_from_picture(png).upscale_model == f"example/x2@{'1' * 40}"


def test_a_colour_in_a_prompt_is_text(draw, again):
    boat, tree = (draw(prompt=f"colour #ff0000, {rest}", **SMALL) for rest in ("a boat at night", "a tree"))
    assert boat.image != tree.image
    Path("parameters.txt").write_text(boat.pictures[0].parameters)
    assert again("parameters.txt", type="f32").image == boat.image
