"""Any options survive JSON, and the walks over their files miss none."""

import io
import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from sdnet.options import (
    FIELDS,
    FILE_KIND_OF,
    Control,
    FieldKind,
    Lora,
    OptionError,
    Options,
    Scope,
    field_names,
    files_of,
    map_files,
)
from sdnet.options.serialise import from_json, to_json
from support.any_options import any_options


def through_text(data):
    return json.loads(json.dumps(data, allow_nan=False))


def picture_names(options):
    return [getattr(picture, "name", None) for _, picture in files_of(options, FieldKind.PICTURE)]


def test_the_strategy_sets_every_field_of_the_table():
    unset = set(FIELDS)

    @settings(max_examples=300, derandomize=True)
    @given(any_options())
    def note(options):
        for field in FIELDS.values():
            holders = options.controls if field.is_control_column else [options]
            if any(getattr(holder, field.attribute) != field.default for holder in holders):
                unset.discard(field.name)

    note()
    assert not unset


@given(any_options())
def test_any_options_survive_json(options):
    again = from_json(through_text(to_json(options)))
    assert again == options and picture_names(again) == picture_names(options)


@given(any_options(), st.sets(st.sampled_from(list(Scope))))
def test_each_scope_survives_alone_and_the_rest_is_left_out(options, scopes):
    outside = [field for field in FIELDS.values() if field.scope not in scopes and not field.is_control_column]
    wanted = replace(options, **{field.name: field.default for field in outside})
    assert from_json(through_text(to_json(options, scopes=scopes))) == wanted


@given(any_options())
def test_pictures_can_be_stored_elsewhere(options):
    stored = []

    def store(name, picture):
        stored.append((name, picture))
        return [len(stored) - 1]

    data = through_text(to_json(options, store_picture=store))
    assert stored == files_of(options, FieldKind.PICTURE)
    assert from_json(data, load_picture=lambda _, place: stored[place[0]][1]) == options


@pytest.mark.parametrize("mode", ["RGBA", "I;16", "CMYK"])
def test_a_pillow_image_keeps_its_pixels(mode):
    image = Image.frombytes(mode, (2, 2), bytes(range(16)))
    again = Image.open(io.BytesIO(from_json(through_text(to_json(Options(mask=image)))).mask))
    assert (again.mode, again.tobytes()) == (mode, image.tobytes())


def test_a_damaged_stored_picture_is_refused():
    with pytest.raises(OptionError, match="--mask holds a stored picture that is damaged"):
        from_json({"mask": {"base64": "?"}})


def test_a_lora_with_the_longest_name_survives():
    options = Options(lora=[Lora("a" * 4096, 0.5, 0.25, 4)])
    assert from_json(to_json(options)) == options


@given(any_options(), st.sampled_from([FieldKind.MODEL_FILE, FieldKind.PICTURE, FieldKind.FOLDER]))
def test_mapping_changes_exactly_the_files_that_are_listed(options, kind):
    seen = []

    def change(name, file):
        seen.append((name, file))
        return f"file-{len(seen)}"

    changed = map_files(options, kind, change)
    assert seen == files_of(options, kind)
    assert files_of(changed, kind) == [(name, f"file-{at + 1}") for at, (name, _) in enumerate(seen)]
    assert map_files(changed, kind, lambda _, file: seen[int(file[5:]) - 1][1]) == options


def test_files_are_found_inside_loras_controlnets_and_prompts():
    named = [("lora-tag", "x", "t"), ("embedding", "y", "e"), ("embedding", "z", None)]
    options = Options(model="m", lora="l:0.5", controls=[Control("c", "edges")], prompt_files=named, embd_dir="d")
    found = dict(files_of(options, FieldKind.MODEL_FILE))
    inside = {"lora": "l", "control_net": "c", "lora-tag": "t", "embedding": "e"}
    assert found == {"model": "m", "hires_upscaler": "Latent", **inside}
    assert files_of(options, FieldKind.PICTURE) == [("control_image", "edges")]
    assert files_of(options, FieldKind.FOLDER) == [("embd_dir", "d")]
    assert all(FILE_KIND_OF[name] for name in (*found, *field_names(FieldKind.MODEL_FILE)))
