"""The examples in the manual of release f0e39ad still work. They are copied into f0e39ad-manual/, and never edited.

The commands name models and workers that a test does not have, so they are parsed and their options are checked, but
they are not run. The Python examples are run.
"""

import re
import shlex
import shutil
from importlib import import_module
from pathlib import Path

import pytest
from PIL import Image

from sdnet import Options
from sdnet.cli import flags
from sdnet.cli.main import COMMANDS, main
from sdnet.farm.jobfile import read_jobs
from support.server import Server
from support.workers import KEY, Worker

MANUAL = Path(__file__).with_name("f0e39ad-manual")
LINES = [line for line in (MANUAL / "commands.txt").read_text().splitlines() if line.startswith("sdnet ")]
PYTHON = re.findall(r"^## (\S+)\n(.*?)(?=^## |\Z)", (MANUAL / "python.txt").read_text(), re.DOTALL | re.MULTILINE)
TAKE_OPTIONS = ("generate", "upscale", "plan", "farm", "serve")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def parse(tmp_path, monkeypatch):
    """Gives the arguments that a command line would run with."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SDNET_HOME", str(tmp_path / "home"))
    (tmp_path / "stable-diffusion-webui/models").mkdir(parents=True)
    for name in ("their-picture.png", "house.png", "out.png", "00012-1234.png"):  # for --from
        shutil.copy(MANUAL.with_name("f0e39ad") / "pictures/comment.png", name)

    def parse(line):
        words = shlex.split(line)[1:]
        command = COMMANDS[words[0]]
        parsed = []
        monkeypatch.setattr(import_module(command.module), command.run, lambda args: parsed.append(args) or 0)
        assert main(words) == 0
        return parsed[0]

    return parse


@pytest.fixture(scope="module")
def worker():
    with Worker("cpu", "desk", args=["-t", 1]) as worker:
        yield worker


def examples(*pages):
    return [code for page, code in PYTHON if page in pages]


def test_the_lists_are_whole():
    assert (len(LINES), len(PYTHON)) == (84, 5)


@pytest.mark.parametrize("line", [line for line in LINES if "--help" not in line])
def test_a_command_is_accepted(line, parse, caplog):
    args = parse(line)
    if line.split()[1] in TAKE_OPTIONS:
        options = flags.read_options(args)
        assert isinstance(options, Options)
        assert options.prompt == (getattr(args, "bare_prompt", None) or options.prompt)
    assert not caplog.text


def test_the_help_is_printed(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["generate", "--help"])
    assert "--cfg-scale" in capsys.readouterr().out


def test_the_saved_defaults_are_read(parse, tmp_path):
    (tmp_path / "home").mkdir()
    shutil.copy(MANUAL / "defaults.toml", tmp_path / "home")
    options = flags.read_options(parse("sdnet generate lighthouse"))
    assert (options.model, options.steps, options.place) == ("dreamy", 30, "unet=phone")
    assert parse("sdnet serve-worker").name == "laptop"


@pytest.mark.parametrize(("name", "seeds"), [("jobs.txt", [42, 7]), ("jobs.csv", [1, 2]), ("jobs.jsonl", [1, 42])])
def test_a_job_file_is_read(name, seeds):
    assert [row.options.seed for row in read_jobs(MANUAL / name, Options())] == seeds


def test_the_python_examples_run(worker, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SDNET_KEY", KEY)
    monkeypatch.setenv("SDNET_WORKERS", worker.address)  # which spares each example the start of a worker
    for code in examples("docs/api.md"):
        exec(code, {})
    sizes = {path.name: Image.open(path).size for path in tmp_path.iterdir()}
    assert sizes == {"house.png": (128, 128), "night.png": (128, 128), "preview.png": (16, 16)}
    assert capsys.readouterr().out.splitlines()[-1] == "stopped"


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # an example leaves its file for Python to close
def test_the_examples_for_the_servers_clients_run(worker, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    first, second = examples("docs/openai.md", "docs/server.md")
    with Server("--place", "desk", workers=[worker]) as server:
        for code in (first, second):
            exec(code.replace("7860", str(server.port)), {})
            assert Image.open("house.png").size == (128, 128)
            Path("house.png").unlink()
