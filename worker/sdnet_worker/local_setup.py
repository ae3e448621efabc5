"""All that a local worker takes over from the command that starts it. A warm worker serves only the same setup."""

from __future__ import annotations

import hashlib
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from sdnet_proto.device_kinds import DEVICE_KINDS, package_folder
from sdnet_proto.home import home

# Prefixes of the variables that Python, the loader, the numerical libraries and the drivers read. The whole environment
# cannot be compared, since each terminal, login and working directory has variables of its own.
_WORKER_VARIABLES = (
    *("SDNET_", "PYTHON", "LD_", "DYLD_", "MALLOC_", "GLIBC_", "NPY_"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "VECLIB_", "ONEDNN_", "DNNL_", "ATEN_"),
    *("TORCH", "PYTORCH_", "TRITON_", "CUBLAS", "CUDNN_", "MIOPEN_", "ROCM_", "ROCBLAS_", "PYOPENCL_"),
    *("GPU_", "AMD_", "RADV_", "INTEL_", "IGC_", "NEO", "ZE_", "CL_", "MTL_"),
    *("MESA_", "GALLIUM_", "LP_", "DRI_PRIME", "__NV_", "__VK_"),
    *(prefix for kind in DEVICE_KINDS.values() for prefix in kind.driver_variables),
)
_COMPILERS = ("CC", "CXX")
_OF_THE_COORDINATOR = ("SDNET_KEY", "SDNET_WORKERS", "SDNET_INTERFACE", "SDNET_KEEP_WARM", "OPENBLAS_THREAD_TIMEOUT")
_HOLDS_PATHS = re.compile("PATH|DIR|FILE|HOME|VENDORS|PRELOAD")
_PACKAGES = ("sdnet_worker", "sdnet_kernels", "sdnet_proto")
_LIBRARIES = ("numpy", *sorted({kind.library for kind in DEVICE_KINDS.values()}))


def worker_variables() -> dict[str, str]:
    """The variables that can change a worker. Paths are made absolute, since it leaves the working directory."""
    variables = {}
    for name, value in os.environ.items():
        if name in _COMPILERS or (name.startswith(_WORKER_VARIABLES) and name not in _OF_THE_COORDINATOR):
            is_paths = name in _COMPILERS or _HOLDS_PATHS.search(name)
            variables[name] = os.pathsep.join(map(_absolute, value.split(os.pathsep))) if is_paths else value
    return variables | {"SDNET_HOME": os.path.abspath(home(make=False))}


def _absolute(text: str) -> str:
    return os.path.abspath(text) if os.path.exists(text) else text


def _file_stamps(folder: str) -> Iterator[tuple[str, int, int]]:
    with suppress(OSError), os.scandir(folder) as entries:  # an installer may be at work there
        for entry in entries:
            if entry.name == "__pycache__" or entry.name.startswith("."):
                continue
            if entry.is_dir():
                yield from _file_stamps(entry.path)
            else:
                status = entry.stat()
                yield entry.path, status.st_size, status.st_mtime_ns


def _installed_versions(site: Path) -> Iterator[tuple[str, int, int]]:
    """An installer may keep the times of sdnet's files, but it writes the package's own entry afresh."""
    with suppress(OSError):
        for name in os.listdir(site):
            if name.endswith(".dist-info"):
                yield name, 0, (site / name).stat().st_mtime_ns if name.startswith("sdnet-") else 0


def software_stamp() -> str:
    """A hash that changes with any file of the worker's code, and whenever a package is installed or removed."""
    stamps = [stamp for folder in map(package_folder, _PACKAGES) for stamp in _file_stamps(str(folder))]
    for site in {folder.parent for folder in map(package_folder, _LIBRARIES) if folder}:
        stamps += _installed_versions(site)
    return hashlib.sha256(repr((sys.prefix, sys.version, sorted(stamps))).encode()).hexdigest()


def setup_hash(settings: Mapping[str, object]) -> str:
    """A hash of the worker's flags, its variables, the software, and this process's cores and priority."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    niceness = os.getpriority(os.PRIO_PROCESS, 0) if hasattr(os, "getpriority") else 0
    setup = sorted(settings.items()), sorted(worker_variables().items()), software_stamp(), cores, niceness
    return hashlib.sha256(repr(setup).encode()).hexdigest()
