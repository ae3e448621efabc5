"""The examples of docs/api.md run as they are written."""

import re
from pathlib import Path

from PIL import Image

from sdnet.pictures import read_metadata
from support.workers import KEY

PAGE = Path(__file__).parents[2] / "docs/api.md"


def test_the_examples_run(desk_and_phone, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SDNET_KEY", KEY)
    monkeypatch.setenv("SDNET_WORKERS", desk_and_phone[0].address)  # spares each example the start of a worker
    for example in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL):
        exec(example, {})
    sizes = {path.name: Image.open(path).size for path in tmp_path.iterdir()}
    assert sizes == {"house.png": (128, 128), "night.png": (128, 128), "preview.png": (16, 16)}
    assert read_metadata("house.png").record["options"]["steps"] == 12
    assert capsys.readouterr().out.splitlines()[-1] == "stopped"
