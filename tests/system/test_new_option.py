"""A new option takes one row of the field table. The test adds a row to a copy of the package, and runs the copy."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import sdnet
from support.workers import KEY

ROWS = {
    "a value": 'grain: float = SAMPLING.option(0.0, number(0, 1), "X", "Grain", "how much film grain to add")',
    "a model file": (
        'grain: FileName | None = MODEL.option(None, path, "FILE", "Grain", "how much film grain to add", '
        'kind=FieldKind.MODEL_FILE, file_kind="LoRA")'
    ),
}
SCRIPT = """
import contextlib, io, json, os, sys
from pathlib import Path

import sdnet
from sdnet.cli.main import main
from sdnet.options.serialise import from_json, to_json

first, second = sys.argv[1:]
small = ["-m", "demo", "-W", "64", "-H", "64", "--steps", "1"]


def printed(*words):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        assert main(words) == 0
    return output.getvalue()


def recorded(*pictures):
    return [os.path.basename(str(sdnet.options_from_picture(picture).grain)) for picture in pictures]


Path("jobs.csv").write_text(f"prompt,Grain\\na cat,{second}\\n")
printed("generate", "a cat", *small, "--grain", first, "-o", "one.png")
printed("generate", "--from", "one.png", "--seed", "1", "-o", "again.png")
printed("generate", "a cat", *small, "--vary", f"grain={first},{second}", "-o", "grid.png")
printed("farm", "jobs.csv", *small, "-o", "farmed")
options = sdnet.Options(grain=first)
found = {
    "package": sdnet.__file__,
    "help": [printed(command, "--help") for command in ("generate", "plan", "farm", "serve")],
    "recorded": recorded("one.png", "again.png"),
    "varied": recorded("grid_1.png", "grid_2.png"),
    "farmed": recorded(*Path("farmed").glob("*cat*.png")),
    "serialised": [to_json(options), from_json(json.loads(json.dumps(to_json(options)))) == options],
}
print(json.dumps(found))
"""


@pytest.mark.parametrize(("row", "first", "second"), [("a value", 0.25, 0.5), ("a model file", "a.pt", "b.pt")])
def test_a_new_option_takes_one_row(row, first, second, tmp_path, desk_and_phone):
    copy = shutil.copytree(Path(sdnet.__file__).parent, tmp_path / "copy/sdnet")
    table = copy / "options/table.py"
    assert table.read_text().count("    # fmt: on\n") == 1
    table.write_text(table.read_text().replace("    # fmt: on\n", f"    {ROWS[row]}\n    # fmt: on\n"))
    for name in ("a.pt", "b.pt"):
        (tmp_path / name).write_text(name)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(copy.parent), *sys.path]),
        "SDNET_HOME": str(tmp_path / "home"),
        "SDNET_KEY": KEY,
        "SDNET_WORKERS": desk_and_phone[0].address,
    }

    command = [sys.executable, "-c", SCRIPT, str(first), str(second)]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert Path(found["package"]).parent == copy
    assert all("--grain" in text and "how much film grain to add" in text for text in found["help"])
    assert found["recorded"] == [str(first), str(first)]
    assert found["varied"] == [str(first), str(second)]
    assert found["farmed"] == [str(second)]
    assert found["serialised"] == [{"grain": first}, True]
