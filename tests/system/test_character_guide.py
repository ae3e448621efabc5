"""The commands of docs/character.md run as they are written, at small sizes, on small models with their names."""

import re
import shlex
from pathlib import Path

import numpy as np
from PIL import Image

from sdnet.cli.main import main
from sdnet.families import load_model
from sdnet.lookup.catalogue import entry_named
from sdnet.pictures import read_metadata
from support import ip_adapters, small_models, small_transformers, unions
from support.onnx_faces import with_faces, write_fixed_yolo, write_yunet
from support.onnx_maps import photo, write_detectors
from support.upscalers import write_upscaler
from support.workers import KEY

PAGE = Path(__file__).parents[2] / "docs/character.md"
SMALLER = {"512": "64", "768": "96", "832": "64", "1216": "96", "1024": "128"}


def write_models(root):
    for name in ("checkpoints", "controlnet", "upscale_models", "ipadapter", "loras"):
        (root / name).mkdir(parents=True)
    sd15 = small_models.write_checkpoint(root / "checkpoints/sd15.safetensors")
    small_models.write_checkpoint(root / "checkpoints/sdxl.safetensors", "sdxl")
    small_transformers.write_folder(root / "checkpoints/klein", "klein")
    small_models.write_controlnet(root / "controlnet/openpose")
    small_models.save(root / "controlnet/union-sdxl.safetensors", unions.sdxl_union(6).state_dict())
    small_models.write_lora(root / "loras/Hyper-SD15-4steps-lora.safetensors", load_model(sd15))
    ip_adapters.write_faceid(root / "ipadapter/ip-adapter-faceid-plusv2_sdxl.safetensors", "sdxl", plus=True)
    ip_adapters.write_encoder(root / "ipadapter/image_encoder")
    write_upscaler(root / "upscale_models/realesrgan.safetensors")
    write_detectors(root / "detectors")
    write_yunet(root / "detectors/face_detection_yunet_2023mar.onnx")


def test_the_commands_run(desk_and_phone, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SDNET_KEY", KEY)
    write_models(tmp_path / "models")
    ip_adapters.write_arcface(tmp_path / "w600k_r50.onnx")
    with_faces((160, 128), [(40, 30, 88, 78)]).save("ada.jpg", quality=95)
    Path("poses").mkdir()
    for number in range(1, 7):
        photo((128, 192), [(10 * number, 20, 50 + 10 * number, 170)]).save(f"poses/{number}.jpg")
    # A random model draws no face, so the repair's detector is one that always finds the same box.
    stand_ins = SMALLER | {"yunet": write_fixed_yolo(tmp_path / "box.onnx", [(20, 8, 40, 28)])}
    here = ["--models-dir", "models", "--worker", desk_and_phone[0].address, "--place", "desk", "--type", "f32"]

    commands = re.findall(r"^sdnet .*", PAGE.read_text().replace("\\\n", ""), re.MULTILINE)
    for _, command, *words in (shlex.split(line, comments=True) for line in commands):
        if command == "pull":
            assert entry_named(words[0]), words
            continue
        words = [Path(word.rpartition(":")[2]).stem if ":" in word else stand_ins.get(word, word) for word in words]
        words += ["--extra-ad-args", "inpaint_width=64,inpaint_height=64"] * ("--ad-model" in words)
        assert main([command, *map(str, words), *here, "--steps", "2"]) == 0, words

    for folder, size in (("sketches", (64, 96)), ("finished", (128, 192))):
        pictures = [Image.open(path) for path in Path(folder).iterdir()]
        assert [picture.size for picture in pictures] == [size] * 6
        assert len({picture.tobytes() for picture in pictures}) == 6
    assert read_metadata("sketches/1.png").record["options"]["preset"] == "hyper-sd-4"
    third = read_metadata("third.png").record
    assert third["pictures"]["control-image"][0]["name"] == "3.jpg" and third["options"]["control-type"] == ["pose"]
    assert not np.array_equal(Image.open("third.png"), Image.open("finished/3.png"))
    assert [Image.open(name).size for name in ("cut-out.png", "wide.png", "klein.png")] == [
        (128, 192),
        (128, 96),
        (64, 96),
    ]
