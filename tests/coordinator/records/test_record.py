"""Any options survive a picture's record, and a record from elsewhere can set nothing outside its scope."""

import os
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.numpy import save

from sdnet import Options, SdnetError, options_from_picture
from sdnet.lookup.files import is_built_in, is_read
from sdnet.options import (
    FIELDS,
    PROMPT_FILE_KINDS,
    PROMPT_OPTIONS,
    FieldKind,
    NamedPicture,
    Scope,
    field_names,
    files_of,
    map_files,
)
from sdnet.pictures import encode_picture
from sdnet.records.record import Record
from sdnet.text import wildcards
from support.any_options import any_options, texts

GREY = Image.new("RGB", (8, 8), "grey")
PNGS = st.sampled_from([encode_picture(Image.new("RGB", (8, 8), colour)) for colour in ("red", "green", "blue")])
PICTURES = PNGS | st.builds(NamedPicture, PNGS, st.sampled_from(["cat.png", "é 猫.png"]))
# A record is written once the wildcards have been drawn, so what looks like one is escaped.
DRAWN_PROMPTS = dict.fromkeys(PROMPT_OPTIONS, texts.map(wildcards.escaped))
OUTSIDE = [field for field in FIELDS.values() if field.scope is not Scope.PICTURE]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("SDNET_HOME", str(tmp_path / "home"))


def with_real_files(options, root):
    """Each model file becomes a small one under `root` that keeps its odd name, and has contents of its own."""

    def file(field_name, name):
        if is_built_in(name) and field_name not in PROMPT_FILE_KINDS:  # a prompt can only name a file
            return name
        path = root / field_name / f"a{name.replace('/', '_')}"
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(save({"weight": np.frombuffer(os.fsencode(path), "u1").astype("f4")}))
        return str(path)

    def folder(field_name, _name):
        (root / field_name).mkdir(exist_ok=True)
        return str(root / field_name)

    return map_files(map_files(options, FieldKind.MODEL_FILE, file), FieldKind.FOLDER, folder)


def in_scope(options):
    """What decides the pixels, and on this machine also the folders of the model files."""
    folders = set(field_names(FieldKind.FOLDER)) - {"wildcards_dir"}
    dropped = [field.name for field in OUTSIDE if field.name not in folders]
    dropped += [name for name in field_names(FieldKind.MODEL_FILE) if not is_read(options, name)]
    # The kinds are recorded in a fixed order, and a name without a file is only a word.
    called = sorted((each for each in options.prompt_files if each.path), key=lambda each: each.kind != "lora-tag")
    return replace(options, **{name: FIELDS[name].default for name in dropped} | {"prompt_files": called})


def picture_names(options):
    return [getattr(picture, "name", "") for _, picture in files_of(options, FieldKind.PICTURE)]


@given(any_options(pictures=PICTURES, vary=None, **DRAWN_PROMPTS))
def test_any_options_survive_the_record(tmp_path, options):
    options = with_real_files(options, tmp_path)
    record = Record(options, options)
    record.keep_inputs()
    again = options_from_picture(encode_picture(GREY, record=record.of(options.seed, options.subseed)))
    assert again == in_scope(options)
    assert picture_names(again) == picture_names(options)


def test_a_lone_denoiser_is_recorded_without_another_model(tmp_path):
    (tmp_path / "klein.gguf").write_text("weights")
    options = Options(diffusion_model=tmp_path / "klein.gguf")
    record = Record(options, options)
    record.keep_inputs()
    assert options_from_picture(encode_picture(GREY, record=record.of(options.seed))) == options


def with_settings(settings):
    return encode_picture(GREY, record={"options": {"model": "demo", **settings}, "files": {}, "pictures": {}})


@given(any_options(scopes=[Scope.RUN, Scope.SERVER]))
def test_a_record_cannot_set_a_folder_or_an_option_of_the_run(options):
    assert options_from_picture(with_settings(options.to_dict() | {"no-failover": True})) == Options(model="demo")


@pytest.mark.parametrize(
    "spelling", [each for name in field_names(FieldKind.PICTURE) for each in (name, *FIELDS[name].aliases)]
)
def test_a_record_cannot_name_an_input_picture_by_its_path(spelling, tmp_path):
    GREY.save(tmp_path / "private.png")
    assert options_from_picture(with_settings({spelling: str(tmp_path / "private.png")})) == Options(model="demo")


def test_an_unknown_option_is_from_a_newer_release():
    with pytest.raises(SdnetError, match="is from a newer sdnet: 'smell' is not an option"):
        options_from_picture(with_settings({"smell": "roses"}))
