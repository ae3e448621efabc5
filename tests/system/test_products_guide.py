"""The commands of docs/products.md run as they are written, at small sizes, on the demo model."""

import csv
import re
import shlex
from pathlib import Path

import numpy as np
from PIL import Image

from sdnet.cli.main import main
from sdnet.lookup.catalogue import entry_named
from sdnet.pictures import read_metadata
from support.onnx_maps import photo, write_detectors
from support.workers import KEY

PAGE = (Path(__file__).parents[2] / "docs/products.md").read_text(encoding="utf-8")
STAND_INS = {"1200": "120", "630": "63", "sdxl": "demo"}
SKUS = ("00123", "00124", "B-7")


def test_the_commands_run(desk_and_phone, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SDNET_KEY", KEY)
    sheet = PAGE.partition("```csv\n")[2].partition("```")[0].splitlines(keepends=True)
    Path("products.csv").write_text("".join(sheet), encoding="cp1252", newline="\r\n")
    Path("photos").mkdir()
    for sku in SKUS:
        photo((48, 63)).save(f"photos/{sku}.jpg", quality=95)
    here = ["--worker", desk_and_phone[0].address, "--place", "desk", "--type", "f32", "--steps", "1"]
    here += ["--background-detector", str(write_detectors(tmp_path)["background_detector"])]

    shop_after = []
    for line in re.findall(r"^(?:sdnet|head) .*", PAGE.replace("\\\n", ""), re.MULTILINE):
        program, command, *words = shlex.split(line)
        if program == "head":
            Path(words[-1]).write_text("".join(sheet[: int(words[0])]), encoding="utf-16")
        elif command == "pull":
            assert entry_named(words[0]), words
        elif command != "serve":  # The library's own tests run that.
            words = [STAND_INS.get(word, word) for word in words]
            assert main([command, *words, *(here if command == "farm" else [])]) == 0, words
            shop_after.append({sku: path.read_bytes() for sku in SKUS if (path := Path(f"shop/{sku}.jpg")).exists()})

    trial, whole, _, redone, taken_back, *_ = shop_after
    assert len(trial) == 2 and trial.items() < whole.items()
    assert [sku for sku in SKUS if redone[sku] != whole[sku]] == ["00124", "B-7"]
    assert taken_back == redone | {"B-7": whole["B-7"]}
    for name in (f"{folder}/{sku}.jpg" for folder in ("shop", "banners") for sku in SKUS):
        with Image.open(name) as picture:
            assert (picture.format, picture.size) == ("JPEG", (120, 63))
    assert "a red Mug \\(large\\) on an oak table" in read_metadata("shop/00123.jpg").record["options"]["prompt"]
    with open("shop/manifest.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file, delimiter=";"))
    assert [(row["SKU"], row["Product name"], row["file"], row["verdict"]) for row in rows] == [
        ("'00123", "Mug (large)", "00123.jpg", "kept"),
        ("'00124", "Salt & pepper mill", "00124.jpg", ""),
        ("B-7", "Crème jug", "B-7.jpg", "kept"),
    ]
    cut_out, banner = (np.array(Image.open(name), int) for name in ("cut-outs/B-7.png", "banners/B-7.jpg"))
    assert (cut_out[2, 2, 3], cut_out[32, 24, 3]) == (0, 255)
    assert np.abs(banner[32, 60] - cut_out[32, 24, :3]).max() < 20
