"""The kernels of every kind of device on Oclgrind, which checks each access and looks for races."""

import os
import re
import subprocess
import sys
from importlib import resources
from pathlib import Path

TESTS = Path(__file__).parents[2]
OVERRUN = """
from sdnet_kernels.backend import *
from sdnet_kernels.opencl.backend import *
from sdnet_proto.ops import Affine, Shape
backend, shape = open_device(list_devices()[0]), Shape(1, 1, 1, 9)
task = KernelTask(Affine(2.0), (shape,), (), shape, Precision("f32", "f32"))
x, y = (Tensor(BufferRegion(backend.allocate(size), 0, size), shape, "f32") for size in (32, 36))
backend.record(backend.variants(task)[0].bind(task, Operands([x], [], y, None), 1))()
backend.synchronize()
"""


def simulate(tmp_path, *arguments):
    """The program's output and Oclgrind's complaints. The device has Adreno's limits."""
    log = tmp_path / "oclgrind.log"
    limits = ["--local-mem-size", "32768", "--max-wgsize", "128"]
    command = ["oclgrind", "--data-races", "--max-errors", "5", "--log", log, *limits, sys.executable]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(TESTS), *sys.path]), "OMP_NUM_THREADS": "1"}
    done = subprocess.run([*command, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout, log.read_text() + "".join(re.findall(r"(?is)oclgrind.*", done.stderr))


def test_every_kernel_is_clean(tmp_path):
    output, complaints = simulate(tmp_path, "-m", "support.under_oclgrind")
    assert complaints == ""
    kernels = {
        f"ran {file.name} {name}"
        for file in (resources.files("sdnet_kernels.opencl") / "cl").iterdir()
        for name in re.findall(r"(?m)^kernel .*?void (\w+)", file.read_text())
    }
    trials = {f"ran {name}_trial.cl {name}_trial" for name in ("half", "dot", "mma")}  # no variant launches these
    assert kernels - set(output.splitlines()) == trials


def test_the_simulator_notices_an_overrun(tmp_path):
    assert "Invalid read" in simulate(tmp_path, "-c", OVERRUN)[1]
