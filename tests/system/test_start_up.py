"""What a command imports, since its start is most of a quick picture's time."""

import os
import subprocess
import sys
from pathlib import Path

from support import small_models
from support.idle_device import IDLE

# The real command, whose local worker gets a card that computes nothing. It lists its modules in a file as it ends.
COMMAND = f"""
import sys
from sdnet.cli import process
end = process._end
process._end = lambda code: (open(sys.argv[0], "w").write(" ".join(sys.modules)), end(code))
del sys.argv[0]
if sys.argv[1] == "generate" and "--help" not in sys.argv:
    from sdnet.remote.local_process import LocalProcess
    start = LocalProcess.start
    LocalProcess.start = lambda settings, *rest: start(settings | {IDLE}, *rest)
process.script()
"""
NEVER_FOR_A_PICTURE = {
    *("torch", "pyopencl", "wgpu", "gguf", "safetensors", "yaml", "chardet", "pillow_heif", "requests", "urllib3"),
    *("cryptography", "zeroconf", "starlette", "uvicorn", "jinja2", "segno", "sqlite3", "tomllib", "pickletools"),
    *("sdnet_kernels", "sdnet.server", "sdnet.farm", "sdnet.catalogue", "sdnet.foreign.comfyui"),
    *("sdnet.families.dit", "sdnet.files.download", "onnxruntime", "sdnet.vision.detectors"),
}
NEVER_FOR_HELP = {*NEVER_FOR_A_PICTURE, "numpy", "PIL", "grpc", "google.protobuf", "asyncio", "psutil", "tqdm"}


def modules_of(folder, *words):
    listed = folder / "modules"
    tests = str(Path(__file__).parents[1])
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), tests]))
    environment = {**os.environ, "SDNET_HOME": str(folder / "home"), "PYTHONPATH": paths}
    environment.pop("SDNET_KEY", None)
    command = [sys.executable, "-c", COMMAND, listed, *words]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(listed.read_text().split())


def test_help_imports_no_library(tmp_path):
    assert not modules_of(tmp_path, "--help") & {*NEVER_FOR_HELP, "sdnet.options"}
    assert not modules_of(tmp_path, "generate", "--help") & NEVER_FOR_HELP


def test_a_picture_from_a_checkpoint_imports_only_what_it_uses(tmp_path):
    model = small_models.write_checkpoint(tmp_path / "model.safetensors")
    flags = ["-m", model, "--place", "cpu", "--steps", "2", "-W", "64", "-H", "64", "-o", "out.png"]
    modules = modules_of(tmp_path, "generate", "a house", *flags)
    assert "sdnet.families.sd" in modules and (tmp_path / "out.png").exists()
    assert not modules & NEVER_FOR_A_PICTURE
