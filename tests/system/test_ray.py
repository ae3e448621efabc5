"""`sdnet farm --engine ray`. Ray runs only inside a network namespace that has nothing but loopback."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from sdnet import options_from_picture
from support import netns
from support.models_folder import write_models
from support.upscalers import write_upscaler
from support.workers import wait_until

pytestmark = pytest.mark.skipif(not netns.available(), reason="needs network namespaces")

PICTURES = 40
LOOPBACK_RAY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}


@pytest.fixture
def host():
    with (
        netns.Network() as network,
        tempfile.TemporaryDirectory(prefix="ray") as short,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("RAY_TMPDIR", short)  # its sockets' paths must be short
        host = network.host()
        host.run(["ip", "link", "delete", "eth0"], check=True)
        yield host


def farm(jobs, folder, *flags):
    common = ["-m", "demo", "-W", "64", "-H", "64", "--steps", "3", "--place", "opencl", "--type", "f32", "--json"]
    return [sys.executable, "-m", "sdnet", "farm", jobs, "-o", folder, *common, *flags]


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())["pictures"]


def pixels(folder):
    return {
        entry["file"]: np.asarray(Image.open(folder / entry["file"])) for entry in manifest(folder) if entry["file"]
    }


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    path = tmp_path_factory.mktemp("ray") / "jobs.csv"
    Image.radial_gradient("L").save(path.with_name("start.png"))
    write_models(path.with_name("models"))
    rows = ["a boat in fog,1,start.png", *(f"a red house,{seed}," for seed in range(1, PICTURES))]
    path.write_text("\n".join(["prompt,seed,init-img", *rows]))
    return path


@pytest.fixture(scope="module")
def expected(jobs):
    subprocess.run(farm(jobs, "local", "--models-dir", "models"), cwd=jobs.parent, check=True, capture_output=True)
    return pixels(jobs.parent / "local")


@contextmanager
def running(host, command, **options):
    environment = {**os.environ, **LOOPBACK_RAY}
    with subprocess.Popen(
        host.command(command), env=environment, stdout=subprocess.PIPE, text=True, **options
    ) as process:
        try:
            yield process
        finally:
            process.stdin.close() if process.stdin else process.kill()


def test_two_nodes_draw_the_local_pictures_and_finish_when_one_is_killed(host, jobs, expected, tmp_path):
    script = Path(netns.__file__).with_name("ray_cluster.py")
    with running(host, [sys.executable, "-P", script], stdin=subprocess.PIPE) as cluster:
        address, doomed = cluster.stdout.readline().split()
        command = farm(jobs, tmp_path, "--engine", "ray", "--ray-address", address, "--models-dir", "models")
        with running(host, command, cwd=jobs.parent) as batch:  # the nodes run in another folder
            wait_until(lambda: len(list(tmp_path.glob("*.png"))) >= PICTURES // 4 or batch.poll() is not None, 200)
            assert batch.poll() is None
            print("kill", file=cluster.stdin, flush=True)
            assert cluster.stdout.readline() == "killed\n"
            assert len(list(tmp_path.glob("*.png"))) < PICTURES
            totals = json.loads(batch.communicate()[0])
    assert (totals["drawn"], totals["failed"]) == (PICTURES, 0)
    assert any(doomed[:6] not in name for name in totals["workers"])
    np.testing.assert_equal(pixels(tmp_path), expected)
    assert unroutable_attempts(host) == 0


def unroutable_attempts(host):
    names, counts = (line.split() for line in host.run(["cat", "/proc/net/snmp"]).stdout.splitlines()[:2])
    return int(counts[names.index("OutNoRoutes")])


def test_a_local_ray_draws_reports_bad_rows_and_calls_nobody(host, jobs, expected, tmp_path):
    Image.radial_gradient("L").resize((64, 64)).save(tmp_path / "start.png")
    write_upscaler(tmp_path / "x2.safetensors", "compact", 2)
    (few := tmp_path / "jobs.csv").write_text(
        "prompt,seed,vae,mode,init-img,upscale-model,output\nbad,1,absent.safetensors\na {red|red} house,1\n"
        ",,,upscale,start.png,x2.safetensors\na boat,,,,,,boat.webp\n"
    )
    done = host.run(farm(few, tmp_path / "out", "--engine", "ray"))
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    assert "line 2" in done.stderr and "absent.safetensors" in done.stderr
    house, enlarged, _ = pixels(tmp_path / "out").values()
    assert Image.open(tmp_path / "out/boat.webp").format == "WEBP"
    np.testing.assert_equal(house, list(expected.values())[1])
    assert enlarged.shape == (128, 128)
    kept = options_from_picture(tmp_path / "out" / manifest(tmp_path / "out")[-2]["file"]).init_img
    assert (kept.name, kept) == ("start.png", (tmp_path / "start.png").read_bytes())
    assert unroutable_attempts(host) == 0
    wait_until(lambda: not subprocess.check_output(["ip", "netns", "pids", host.name]), what="Ray's processes to end")


WATCH_A_LOCAL_RAY = """
import json, os, psutil
from sdnet import Options
from sdnet.farm.ray_engine import RayEngine

def proxies(environment):
    return [environment.get(name) for name in ("http_proxy", "https_proxy", "no_proxy")]

engine = RayEngine()
engine.draw(Options(model="demo", width=64, height=64, steps=1, place="opencl")).result()
children = [(" ".join(each.cmdline()), each) for each in psutil.Process().children(recursive=True)]
seen = {
    "listening": sorted({each.laddr.ip for each in psutil.net_connections("tcp") if each.status == "LISTEN"}),
    "api server": [each.environ() for command, each in children if "dashboard.py" in command],
    "workers": [proxies(each.environ()) for command, each in children if "sdnet_worker" in command],
    "own": proxies(os.environ),
}
engine.close()
print(json.dumps(seen))
"""


def test_a_local_ray_stays_on_loopback_and_only_its_drawing_gets_the_users_proxy(host):
    users = {"http_proxy": "http://127.0.0.1:3128", "https_proxy": "http://127.0.0.1:3129", "no_proxy": "example.test"}
    done = host.run([sys.executable, "-c", WATCH_A_LOCAL_RAY], env=users)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    assert seen["listening"] and set(seen["listening"]) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    [server] = seen["api server"]
    assert server["RAY_AUTH_MODE"] == "token" and server["no_proxy"] == "127.0.0.1,localhost"
    assert server["http_proxy"] == server["https_proxy"] not in users.values()
    assert server["http_proxy"].startswith("http://127.0.0.1:")
    assert seen["workers"] and all(each == list(users.values()) for each in (*seen["workers"], seen["own"]))
    assert unroutable_attempts(host) == 0


@pytest.mark.parametrize(("address", "cause"), [("127.0.0.1:6379", "refused"), ("head", "HOST:PORT")])
def test_a_wrong_address_ends_at_once_with_the_cause(host, jobs, tmp_path, address, cause):
    done = host.run(farm(jobs, tmp_path, "--engine", "ray", "--ray-address", address), timeout=60)
    assert done.returncode == 2 and cause in done.stderr and "Traceback" not in done.stderr


def test_a_local_ray_that_is_slow_to_start_ends_in_a_message(host, jobs, tmp_path):
    stalled = "import ray\ndef init(*a, **k): raise Exception('The current node timed out during startup.')\n"
    script = f"{stalled}ray.init = init\nfrom sdnet.cli.process import script\nscript()"
    done = host.run([sys.executable, "-c", script, *farm(jobs, tmp_path, "--engine", "ray")[3:]])
    assert done.returncode == 2 and "a local Ray did not start: The current node timed out" in done.stderr
    assert "Traceback" not in done.stderr
