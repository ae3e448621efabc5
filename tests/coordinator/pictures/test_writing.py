import errno
import io
import os
import re
import subprocess
import sys
import zlib
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from sdnet.pictures import (
    Parameters,
    PictureError,
    check_destination,
    encode_picture,
    read_metadata,
    save_picture,
    write_new,
)

PICTURE = Image.new("RGB", (16, 8), "teal")
PARAMETERS = Parameters("灯台 at dusk,\nSteps: many", "fog", {"Steps": "20", "Sampler": "Euler a", "Lora": 'a: "1", b'})


def test_reads_a1111_text():
    parsed = Parameters.parse(
        "a (boat:1.2)\r\nat sea\r\nNegative prompt: fog,\r\nrain\r\nSteps: 20, Sampler: DPM++ 2M, CFG scale: 7.5, "
        'Size: 512x768, Lora hashes: "a: 12, b: 34", stray, Hashes: {"x": 1}, Version: v1.10.1\r\nTemplate: a boat'
    )
    assert (parsed.prompt, parsed.negative_prompt) == ("a (boat:1.2)\nat sea", "fog,\nrain")
    assert parsed.settings["Lora hashes"] == "a: 12, b: 34"
    assert (parsed.settings["Sampler"], parsed.settings["Version"]) == ("DPM++ 2M", "v1.10.1")
    assert Parameters.parse("style: ink, a boat") == Parameters("style: ink, a boat")


def test_writes_a1111_text():
    text = str(Parameters("a boat", "", {"Steps": 20, "CFG scale": 7.0, "Eta": None, "Model": "a, b"}))
    assert text == 'a boat\nSteps: 20, CFG scale: 7, Model: "a, b"'


PROMPTS = st.text(st.characters(exclude_characters="\r", codec="utf-8")).map(str.strip)


@given(PROMPTS, PROMPTS, st.dictionaries(st.sampled_from(["Model", "CFG scale", "Hires upscaler"]), st.text()))
def test_parameters_survive_a_round_trip(prompt, negative, settings):
    parameters = Parameters(prompt, negative, {"Steps": "4", **settings})
    assert Parameters.parse(str(parameters)) == parameters


@given(st.lists(st.sampled_from(["Steps: 1", ",", ":", '"', "\\", "\n", " ", "a", "Negative prompt:"])).map("".join))
def test_any_text_parses(text):
    assert all(isinstance(value, str) for value in Parameters.parse(text).settings.values())


@pytest.mark.parametrize("name", ["a.png", "a.JPG", "a.webp", "new/folder/a"])
def test_files_carry_their_settings(tmp_path, name):
    check_destination(tmp_path / name)
    path = save_picture(PICTURE, tmp_path / name, overwrite=True, parameters=PARAMETERS, record={"prompt": "灯台"})
    assert read_metadata(path) == (str(PARAMETERS), {"version": 2, "prompt": "灯台"})
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("version", [3, "1", None])
def test_a_newer_or_damaged_record_is_ignored(caplog, version):
    data = encode_picture(PICTURE, parameters="a boat", record={"version": version})
    assert read_metadata(data) == ("a boat", None)
    assert "newer sdnet" in caplog.text


def test_bad_destinations_are_refused_early(tmp_path):
    (tmp_path / "file").touch()
    for name, cause in (("", "is a folder"), ("a.txt", "end the name in"), ("file/a.png", "not a folder")):
        with pytest.raises(PictureError, match=cause):
            check_destination(tmp_path / name)


def test_a_failed_write_keeps_the_old_picture(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "a.png").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(PictureError, match="No space left"):
        save_picture(PICTURE, tmp_path / "a.png", overwrite=True)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize("setup", ["pass", "del os.link"])
def test_processes_never_overwrite_each_other(tmp_path, setup):
    script = (
        f"import os, sys, pathlib; from sdnet.pictures import write_new; {setup}; print(flush=True); input()\n"
        "for i in range(20): write_new(pathlib.Path('out.png'), f'{sys.argv[1]} {i}'.encode())"
    )
    assert write_new(tmp_path / "out.png", b"first").name == "out.png"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([sys.executable, "-c", script, name], cwd=tmp_path, **pipes) for name in "abc"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        os.write(writer.stdin.fileno(), b"\n")
    for writer in writers:
        writer.communicate()
    expected = ["first", *(f"{name} {i}" for name in "abc" for i in range(20))]
    assert sorted(path.read_text() for path in tmp_path.iterdir()) == sorted(expected)
    assert (tmp_path / "out.png").read_text() == "first"


@given(st.sampled_from(["L", "LA", "RGB", "RGBA"]), st.integers(1, 40), st.integers(1, 40), st.sampled_from([2, 256]))
def test_a_png_in_several_bands_gives_back_its_pixels(mode, width, height, levels):
    values = np.random.default_rng(width).integers(levels, size=width * height * len(mode), dtype=np.uint8)
    picture = Image.frombytes(mode, (width, height), values.tobytes())
    with mock.patch("sdnet.pictures.png._BAND_BYTES", 200):
        data = encode_picture(picture)
    opened = Image.open(io.BytesIO(data))
    assert (opened.mode, opened.size, opened.tobytes()) == (mode, picture.size, picture.tobytes())
    # Pillow stops at the last pixel, and other readers check the end of the stream.
    starts = [found.start() for found in re.finditer(b"IDAT", data)]
    stream = b"".join(data[start + 4 :][: int.from_bytes(data[start - 4 : start])] for start in starts)
    assert len(zlib.decompress(stream)) == height + len(values)
