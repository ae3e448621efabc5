"""`sdnet generate` as a user runs it."""

import json
import os
import pty
import re
import shlex
import signal
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
from PIL import Image

from sdnet_kernels.portable.layouts import STAGING_BYTES
from sdnet_proto.key import Key
from sdnet_proto.sizes import MIB
from support import small_models
from support.pixels import psnr
from support.workers import has_ended, wait_until

DEMO = ("a red house in a meadow at sunset", "-m", "demo", "--steps", "3", "--type", "f32")


def test_a_split_picture_and_its_report(served):
    report = served.report(*DEMO, "--place", "UNet=phone,te=cpu,vae=desk", "-o", "out.png", "--trace", "trace.json")
    assert report["images"] == ["out.png"] and report["seed"] == 42
    assert report["plan"] == {"clip": ["desk"], "unet": ["phone"], "vae": ["desk"]}
    assert len(report["step_seconds"]) == 3 and report["decode_seconds"] > 0
    stages = report["stage_seconds"]
    assert (
        stages.keys() >= {"upload", "probe", "load", "sampling", "decode"} and max(stages.values()) < report["seconds"]
    )
    assert (
        stages["load"] > 0
        and stages["sampling"] <= sum(report["step_seconds"]) < report["seconds"] - stages["load"] / 2
    )
    assert report["bytes_sent"] > 0 and report["bytes_received"] > 0
    assert all(0 < each["largest_buffer_bytes"] <= each["peak_bytes"] for each in report["workers"].values())
    with Image.open(served.folder / "out.png") as picture:
        assert picture.info["parameters"].startswith(f"{DEMO[0]}\nSteps: 3, Sampler: Euler, ")
    events = json.loads((served.folder / "trace.json").read_text())["traceEvents"]
    assert {e["args"]["name"] for e in events if e["name"] == "process_name"} == {"coordinator", "desk", "phone"}

    second = served.report("--from", "out.png", "--place", "desk,unet=phone")
    assert second["weight_bytes_sent"] == 0
    assert (served.folder / second["images"][0]).read_bytes() == (served.folder / "out.png").read_bytes()


def test_a_default_name_overwrites_nothing(served):
    (served.folder / "output.png").write_text("precious")
    out, err = served(*DEMO, "--place", "desk", "-b", 2, "-n", "-ugly")
    assert out.split() == ["output_2.png", "output_3.png"]
    assert (served.folder / "output.png").read_text() == "precious"
    assert "3/3" in err and "\r" not in err
    assert re.fullmatch(r"took .*upload .*, probe .*, load .*sampling .*, decode .*s", err.splitlines()[-1])


def test_a_preview_is_written_and_a_step_cache_is_named(served):
    _, err = served(*DEMO, "--place", "desk", "--preview", "proj", "--preview-path", "p.png", "--cache-mode", "ucache")
    with Image.open(served.folder / "p.png") as preview:
        assert preview.size == (16, 16) and len(preview.getcolors()) > 20
    assert "warning: --cache-mode has no effect" in err


def test_a_batch_replaces_only_the_named_file_and_sdnets_own_pictures(served):
    for name in ("out.png", "out_2.png"):
        Image.new("RGB", (8, 8)).save(served.folder / name)
    mine = (served.folder / "out_2.png").read_bytes()
    served(*DEMO, "--place", "desk", "-o", "out_3.png")
    out, err = served(*DEMO, "--place", "desk", "-b", 3, "-o", "out.png")
    assert out.split() == ["out.png", "out_2_2.png", "out_3.png"] and "out_2.png was not drawn by sdnet" in err
    assert (served.folder / "out_2.png").read_bytes() == mine


def test_a_terminal_gets_bars(served):
    ours, theirs = pty.openpty()
    process = served.start(*DEMO, "--place", "desk", stderr=theirs)
    os.close(theirs)
    shown = b""
    with suppress(OSError):
        while more := os.read(ours, 4096):
            shown += more
    os.close(ours)
    assert process.communicate()[0].strip() == "output.png"
    assert b"\rsampling: 100%" in shown and b"saved output.png" in shown


def test_the_stable_diffusion_cpp_command_of_a_phone_user(alone):
    """With no --place, so on a worker that it starts for itself."""
    small_models.write_checkpoint(alone.folder / "model.safetensors")
    small_models.save(alone.folder / "vae.safetensors", small_models.ldm_vae_tensors(seed=5))
    line = (
        "-m model.safetensors --verbose --type f16 --width 512 --height 512 --steps 2 --vae vae.safetensors "
        '-t 5 --cfg-scale 7.5 --sampling-method dpm++2m --prompt "a cat" --negative-prompt "a dog" -o out.png'
    )
    _, err = alone(*shlex.split(line))
    with Image.open(alone.folder / "out.png") as picture:
        assert picture.size == (512, 512) and "DPM++ 2M" in picture.info["parameters"]
        assert all(high - low > 50 for low, high in picture.getextrema())
    assert "the unet runs in" in err


@pytest.mark.parametrize(
    ("flag", "size", "key"),
    [("--max-alloc", MIB, "largest_buffer_bytes"), ("--max-memory", STAGING_BYTES + 6 * MIB, "peak_bytes")],
)
def test_a_memory_limit_leaves_the_picture_alone(alone, draw, flag, size, key):
    report = alone.report(*DEMO, "--place", "opencl", "-t", 1, flag, size)
    worker = report["workers"]["local-opencl"]
    assert worker[key] <= size and worker["measures"]
    assert psnr(alone.folder / report["images"][0], draw(steps=3, place="phone").image) >= 50


def interrupt_while_sampling(command, *words):
    """The first picture of a long batch says that sampling is under way. Returns the processes that it had started."""
    process = command.start(*DEMO, "-b", 1000, *words, start_new_session=True)
    next(line for line in process.stderr if line.startswith("saved"))
    started = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, signal.SIGINT)  # as a terminal does
    _, err = process.communicate(timeout=20)
    assert process.returncode == 130 and "Traceback" not in err, err
    for path in command.folder.iterdir():
        with Image.open(path) as picture:
            picture.load()
    return started


def test_ctrl_c_stops_a_served_workers_work(served):
    interrupt_while_sampling(served, "--place", "desk")
    client = served.workers[0].connect()
    try:
        wait_until(lambda: client.status().queued == 0, 5)
    finally:
        client.close()


def test_ctrl_c_on_a_huge_picture_frees_a_processor(served):
    """Each of its attentions is minutes of work."""
    process = served.start(*DEMO, "--place", "desk", "-W", 4096, "-H", 4096, "-v")
    next(line for line in process.stderr if "the unet runs in" in line)
    time.sleep(8)  # for the first convolutions
    with served.workers[0].connect() as client:
        assert client.status().queued
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=20)
        wait_until(lambda: client.status().queued == 0)


@pytest.mark.parametrize("runs", [20, pytest.param(200, marks=pytest.mark.full_size)])
def test_a_mistake_exits_2_while_workers_are_still_being_dialled(served, runs):
    def run(_):
        process = served.start("cat", "-m", "nope.safetensors")
        return process.communicate()[1], process.returncode

    with ThreadPoolExecutor(10) as pool:
        endings = list(pool.map(run, range(runs)))
    assert Counter((err.count("\n"), code) for err, code in endings) == {(1, 2): runs}, set(endings)


def test_ctrl_c_that_a_library_turns_into_another_error_is_still_ctrl_c(alone, tmp_path):
    swallows = "import signal\ntry: signal.raise_signal(2)\nexcept KeyboardInterrupt: pass\nraise ImportError"
    (tmp_path / "numpy.py").write_text(swallows)  # Ctrl-C reaches only the main thread, which imports this one.
    alone(*DEMO, code=130, env={"PYTHONPATH": str(tmp_path)})


def test_ctrl_c_ends_local_workers(alone):
    started = interrupt_while_sampling(alone, "--place", "opencl", "-t", 1)
    assert started
    wait_until(lambda: all(map(has_ended, started)), 5)


def test_an_unknown_place_lists_those_that_exist(served):
    _, err = served(*DEMO, "--place", "unet=fone", code=2)
    assert all(word in err for word in ("'fone'", "desk", "phone"))


def test_a_wrong_key_is_named(served):
    assert "key" in served(*DEMO, code=2, env={"SDNET_KEY": Key.generate().text})[1]


def test_a_worker_that_has_gone_is_named(alone, closed_port):
    _, err = alone(*DEMO, "--worker", f"127.0.0.1:{closed_port}", code=2, env={"SDNET_KEY": Key.generate().text})
    assert f"127.0.0.1:{closed_port}" in err


@pytest.fixture
def closed_port():
    """Bound by this test, so that nothing else can be listening there."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ((), "say what to draw"),
        (("cat", "--stpes", "3"), "Did you mean --steps?"),
        (("a", "red", "house"), "Put quotes"),
        (("cat", "-W", "9000"), "from 1 to 8192"),
        (("cat", "--max-memory", "lots"), "not a size"),
        (("cat", "-m", "absent.safetensors"), "absent.safetensors"),
        (("cat", "-m", "demo", "--trace", "no/folder/t.json"), "--trace"),
        (("cat",), "-m demo"),
    ],
)
def test_a_mistake_exits_2_with_its_cause(alone, words, cause):
    out, err = alone(*words, code=2, env={"HF_HUB_OFFLINE": "1", "HF_HOME": str(alone.folder / "hub")})
    assert cause in err and not out and not list(alone.folder.iterdir())
