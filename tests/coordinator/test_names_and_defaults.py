"""No file name drives a terminal, and neither a name nor defaults.toml ends a command in a traceback."""

import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from sdnet.cli.main import main
from sdnet.cli.progress import open_bar
from sdnet.cli.streams import safe_streams

NAME = b"a\x1b]0;title\x07\xff\xe2\x80\xae"
# Python's own default in a locale such as en_US.UTF-8, where a name that is not UTF-8 could not be printed.
STRICT = {"PYTHONIOENCODING": "utf-8:strict"}
ASCII = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("SDNET_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def sdnet(*words, env, **streams):
    return subprocess.run([sys.executable, "-m", "sdnet", *words], env=os.environ | env, **streams)


def upscale(home, **streams):
    (home / "in").mkdir()
    Image.new("RGB", (64, 64)).save(home / "in" / os.fsdecode(NAME + b".png"))
    done = sdnet("upscale", "in", "--upscale-model", "Lanczos", "-o", "out/", env=STRICT, **streams)
    assert done.returncode == 0
    return done


def all_that_is_shown(terminal):
    shown = b""
    with suppress(OSError):  # which is how a terminal says that its other end has closed
        while block := os.read(terminal, 65536):
            shown += block
    os.close(terminal)
    return shown


def test_a_terminal_is_shown_a_name_escaped(home):
    terminal, other_end = pty.openpty()
    upscale(home, stdout=other_end, stderr=other_end)
    os.close(other_end)
    shown = all_that_is_shown(terminal)
    assert shown.count(rb"out/a\x1b]0;title\x07\udcff\u202e.png") == 2 and b"\x07" not in shown


def test_a_script_gets_a_names_true_bytes(home):
    done = upscale(home, capture_output=True)
    assert done.stdout == b"out/" + NAME + b".png\n" and b"\x1b" not in done.stderr


def test_json_and_tables_hold_any_name(home, capsys):
    (home / "checkpoints").mkdir()
    path = home / "checkpoints" / os.fsdecode(NAME + b"\n.safetensors")
    path.touch()
    assert main(["models", "--models-dir", str(home), "--json"]) == 0
    assert str(path) in [model["path"] for model in json.loads(capsys.readouterr().out)["models"]]
    assert main(["models", "--models-dir", str(home)]) == 0
    assert r"a\x1b]0;title\x07\udcff\u202e\n" in capsys.readouterr().out


def test_bars_still_move_but_their_titles_cannot(monkeypatch):
    terminal, other_end = pty.openpty()
    with open(other_end, "w") as stream:
        monkeypatch.setattr(sys, "stderr", stream)
        with safe_streams():
            for bar in [open_bar("reading \r\x1b[2J\n", 2, 0) for _ in range(2)]:
                bar.close()
        monkeypatch.undo()
    shown = all_that_is_shown(terminal)
    assert b"\r" + rb"reading \r\x1b[2J\n" in shown and b"\x1b[A" in shown and b"\x1b[2J" not in shown


def test_a_name_that_the_locale_cannot_spell_is_refused(home):
    (home / "defaults.toml").write_text("models-dir = 'modèles'", "utf-8")
    done = sdnet("models", env=ASCII, capture_output=True)
    assert done.returncode == 2 and b"models-dir cannot be" in done.stderr


def test_an_unknown_users_folder_is_only_a_folder_that_is_not_there(capsys):
    assert main(["models", "--models-dir", "~nosuchuser/models"]) == 2
    assert "~nosuchuser" in capsys.readouterr().err


def exit_code(*words):
    try:
        return main(list(words))
    except SystemExit as leaving:
        return leaving.code


@pytest.mark.parametrize(
    "text",
    [
        "place." + "a." * 2000 + "a = 1",
        "a." * 20000 + "a = 1",
        "steps = 0x" + "f" * 10000,
        "steps = " + "9" * 10000,
        "sigmas = " + "[" * 300 + "]" * 300,
        "sigmas = " + "[" * 5000 + "]" * 5000,
        'models-dir = "a\\u0000"',
        '[generate]\ntrace = "a\\u0000"',
    ],
    ids=lambda text: text[:16],
)
def test_defaults_that_cannot_be_used_are_named(home, text, capsys):
    (home / "defaults.toml").write_text(text)
    assert exit_code("generate", "a", "-m", "demo", "-W", "63") == 2
    assert "defaults.toml" in capsys.readouterr().err


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_a_folder_or_a_pipe_in_place_of_the_defaults_is_named(home, make, capsys):
    make(home / "defaults.toml")
    assert main(["models"]) == 2 and "not an ordinary file" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_defaults_are_read_as_windows_saves_them(home, encoding, capsys):
    (home / "modèles").mkdir()
    (home / "modèles/dreamy.safetensors").touch()
    (home / "defaults.toml").write_text("models-dir = 'modèles'\n", encoding, newline="\r\n")
    assert main(["models"]) == 0 and "dreamy" in capsys.readouterr().out


FLAGS = (
    "version steps width seed model prompt lora sigmas place worker threads max-memory models-dir hires failover vary "
    "control-net control-strength preset conv-direct sampling-method output trace json generate models '' 'a=b'"
)
WORDS = r"""0 -1 1e999 nan true 1979-05-27 07:32:00 '' '-' 'demo' '~nosuchuser' "\u0000" "\n" """
KEYS = st.sampled_from(FLAGS.split())
SCALARS = st.sampled_from([*WORDS.split(), "0x" + "f" * 5000, f"'{'x' * 5000}'"])
VALUES = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=3).map(lambda each: f"[{', '.join(each)}]")
        | st.builds("{{ {} = {} }}".format, KEYS, inner)
    ),
    max_leaves=4,
)
LINES = st.builds("{} = {}".format, KEYS, VALUES) | st.builds("[{}]".format, KEYS)


@given(st.lists(LINES, max_size=3))
def test_any_defaults_end_in_an_exit_code(home, lines):
    (home / "defaults.toml").write_text("\n".join(lines))
    assert exit_code("generate", "a", "--steps", "0") == 2
    assert exit_code("models") in (0, 2)
