"""Any options survive a job row and the form that travels to a Ray node. No Ray is started."""

import csv
import io
import json
import os
import pickle

import pytest
from hypothesis import assume, given

from sdnet.farm.jobfile import read_jobs
from sdnet.farm.ray_engine import pack_options, unpack_options
from sdnet.options import FIELDS, Control, FieldKind, NamedPicture, OptionError, Options, files_of, option_name
from sdnet.options.serialise import to_json
from support.any_options import any_options, files, picture_bytes

CONTROL_COLUMNS = {field.flag for field in FIELDS.values() if field.is_control_column}
# A row names its pictures by file, and its `output` is not an option.
# If it only upscales, its own width and height are the result's too.
ROWS = any_options(pictures=files, output=None)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def names_nothing_on_disk(options):
    """A name such as "." is meant to become a full path."""
    kinds = (FieldKind.MODEL_FILE, FieldKind.PICTURE, FieldKind.FOLDER)
    names = (name for kind in kinds for _, name in files_of(options, kind) if isinstance(name, str))
    return not any(os.path.exists(os.path.normpath(name)) for name in names)


def read_back(path, text):
    path.write_text(text, encoding="utf-8", newline="")
    [row] = read_jobs(path, Options())
    return getattr(row, "options", row)


@given(ROWS.filter(names_nothing_on_disk))
def test_any_options_survive_a_json_line(folder, options):
    row = {"prompt": ""} | to_json(options)
    found = read_back(folder / "jobs.jsonl", json.dumps(row))
    assert found == options.sized_by(row)


def fits_a_cell(value):
    """A cell is plain text that loses its outer spaces. A bar divides its values, so those cannot hold one."""
    if isinstance(value, list):
        return not any(isinstance(each, list) or "|" in str(each) or not fits_a_cell(each) for each in value)
    text = str(value)
    return text and text == text.strip() and text.replace("\n", "").isprintable()


def cell(flag, value):
    if not isinstance(value, list):
        return value
    separator = "|" if FIELDS[option_name(flag)].repeats else ","
    return separator.join("" if each is None else str(each) for each in value)


@given(ROWS.filter(names_nothing_on_disk))
def test_any_options_that_cells_can_hold_survive_a_csv_row(folder, options):
    row = to_json(options)
    unfit = {flag for flag, value in row.items() if not fits_a_cell(value)}
    if unfit & CONTROL_COLUMNS:
        unfit |= CONTROL_COLUMNS
    row = {"prompt": "a boat"} | {flag: value for flag, value in row.items() if flag not in unfit}
    try:
        expected = Options.from_dict(row).sized_by(row)
    except OptionError:  # What is left needed something that was dropped.
        assume(False)
    text = io.StringIO()
    csv.writer(text).writerows([["id", *row], [1, *map(cell, row, row.values())]])
    assert read_back(folder / "jobs.csv", text.getvalue()) == expected


def sent_to_a_node(options):
    return unpack_options(pickle.loads(pickle.dumps(pack_options(options))))


def picture_names(options):
    return [getattr(picture, "name", None) for _, picture in files_of(options, FieldKind.PICTURE)]


@given(any_options(pictures=picture_bytes).filter(names_nothing_on_disk))
def test_any_options_survive_the_way_to_a_ray_node(folder, options):
    arrived = sent_to_a_node(options)
    assert arrived == options and picture_names(arrived) == picture_names(options)


def test_a_ray_node_gets_the_content_of_pictures_and_the_full_paths_of_models(folder):
    (folder / "in.png").write_bytes(b"pixels")
    (folder / "net.safetensors").touch()

    def naming(picture, model):
        controls = [Control(model, picture)]
        return Options(model="owner/name", vae=model, controls=controls, mask=picture, ref_image=[picture, picture])

    arrived = sent_to_a_node(naming("in.png", "net.safetensors"))
    assert arrived == naming(NamedPicture(b"pixels"), folder / "net.safetensors")
    assert picture_names(arrived) == ["in.png"] * 4
