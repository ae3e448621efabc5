"""Building and calling the C kernels. Each takes under a second to build, so none is kept on disk."""

from __future__ import annotations

import ctypes
import shutil
import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

import torch

from sdnet_kernels.backend import KernelFailure, Precision
from sdnet_kernels.pytorch.variant import Action
from sdnet_proto.home import home
from sdnet_proto.quants import BLOCK_TYPES, QUANTS

_FLAGS = ("-O3", "-std=gnu11", "-fopenmp", "-fno-trapping-math", "-fno-math-errno", "-shared", "-fPIC", "-w")


def can_build() -> bool:
    """GCC's OpenMP is torch's own on Linux, so the kernels share its threads."""
    x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return x86 and sys.platform == "linux" and bool(shutil.which("gcc"))


@cache
def build(name: str, precision: Precision, target: str = "native", **macros: int) -> ctypes.CDLL:
    quant = QUANTS[precision.weights]
    macros |= {each.upper(): each == precision.weights for each in BLOCK_TYPES}
    macros |= {"BLOCK_VALUES": quant.values, "BLOCK_BYTES": quant.nbytes, "BF16": precision.activations == "bf16"}
    command = ["gcc", *_FLAGS, f"-march={target}", "-mprefer-vector-width=512"]
    command += [f"-D{macro}={value:d}" for macro, value in macros.items()]
    with tempfile.TemporaryDirectory(dir=home()) as folder:  # the system's own may forbid running code
        library = Path(folder, f"{name}.so")
        source = Path(__file__).with_name(f"{name}.c")
        done = subprocess.run([*command, source, "-o", library], capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise KernelFailure(f"gcc could not build {source.name}: {done.stderr}")
        return ctypes.CDLL(str(library))


def call(library: ctypes.CDLL, function: str, *arguments: torch.Tensor | int | None) -> Action:
    """Every kernel takes pointers and longs, and last the number of threads."""
    return partial(_run, library[function], (*arguments, torch.get_num_threads()))


def _run(function: ctypes._NamedFuncPointer, arguments: tuple[torch.Tensor | int | None, ...]) -> None:
    function(*(ctypes.c_void_p(each.data_ptr() if isinstance(each, torch.Tensor) else each) for each in arguments))
