from datetime import datetime
from pathlib import PurePosixPath, PureWindowsPath

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdnet.options import OptionError, Options
from sdnet.options.name_templates import escaped, fields_in, filled, partly_filled

OPTIONS = Options(prompt="A red (house:1.2)", model="models/sd-1.5.safetensors", seed=7, cfg_scale=7.5)


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ("{prompt}_{seed:04}_{CFG Scale}.jpg", "a-red-house-1-2_0007_7.5.jpg"),
        ("{model}-{input}-{number:03d}", "sd-1.5-cat.v2-012"),
        ("{date}T{time}", "2027-01-04T093000"),
        ("{{seed}} {red|blue} {", "{seed} {red|blue} {"),
    ],
)
def test_fields_are_filled(template, name):
    assert filled(template, OPTIONS, number=12, source="in/cat.v2.png", when=datetime(2027, 1, 4, 9, 30)) == name


@pytest.mark.parametrize("field", ["sku", "lora", "init-img", "output", "place"])
def test_only_a_pictures_single_values_are_fields(field):
    with pytest.raises(OptionError, match="cannot use"):
        filled(f"{{{field}}}", OPTIONS, number=1)


@given(st.text())
def test_escaped_text_is_itself(text):
    assert not fields_in(escaped(text))
    assert filled(escaped(text), OPTIONS, number=1) == text


@given(st.text() | st.sampled_from(["../up", "{seed}", "}", "C:\\x", ".hidden", "a\nb"]))
def test_a_value_stays_text_within_the_folder(value):
    template = partly_filled("a{SKU}-{seed}", {"sku": value})
    assert fields_in(template) == ["seed"]
    name = filled(template, OPTIONS, number=1)
    assert name.endswith("-7") and name.isprintable()
    assert PurePosixPath(name).name == PureWindowsPath(name).name == name
