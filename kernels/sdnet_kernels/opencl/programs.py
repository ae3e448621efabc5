"""Compiles the .cl files, and keeps the binaries for each device, driver and source."""

from __future__ import annotations

import hashlib
import logging
import time
import warnings
from pathlib import Path
from typing import Any

import pyopencl as cl

from sdnet_kernels.backend import KernelFailure
from sdnet_kernels.opencl.traits import KHRONOS_DOT, kernel_text
from sdnet_kernels.portable.calls import KernelProgram
from sdnet_kernels.portable.traits import Traits
from sdnet_proto.home import home
from sdnet_proto.storage import write_atomically

# A stored program is this line, the SHA-256 of the binary, and the binary. Each format has its own folder.
CACHE_FORMAT = 1
_MAGIC = b"sdnet opencl program %d\n" % CACHE_FORMAT
log = logging.getLogger(__name__)


def program_source(wanted: KernelProgram, traits: Traits) -> str:
    """The macros that the files do not mention are left out, so that they cause no second compilation."""
    text = "".join(kernel_text(f"{name}.cl") for name in ("common", *wanted.files))
    macros = {"WHOLE": 0, "ON_CPU": int(traits.on_cpu), "HALF_TYPES": int(bool(traits.half_prelude))}
    lines = [f"#define {name} {value}\n" for name, value in (macros | dict(wanted.macros)).items() if name in text]
    dots = traits.dot_prelude if wanted.has("DOTS") else ""
    mma = traits.mma_prelude if wanted.has("MMA") else ""
    return "".join([traits.half_prelude, dots, mma, *lines, text])


def _options(wanted: KernelProgram, traits: Traits) -> str:
    # Never fast-math, which would let a compiler drop the infinities and NaNs that reveal an overflow.
    flush = "" if wanted.has("HALF_MATH") else " -cl-denorms-are-zero"
    version = "3.0" if wanted.has("DOTS") and traits.dot_prelude == KHRONOS_DOT else "1.2"
    return f"-cl-std=CL{version} -cl-mad-enable -w{flush}"


class ProgramCompiler:
    def __init__(self, context: Any, device: Any) -> None:
        self._context = context
        self._device = device
        self._identity = "\n".join((device.platform.version, device.name, device.version, device.driver_version))
        self._built: dict[tuple[KernelProgram, Traits], Any] = {}
        self._by_digest: dict[str, Any] = {}
        # PoCL has a cache of its own, and asking it for a binary compiles every kernel a second time.
        self.keeps_binaries = device.platform.name != "Portable Computing Language"

    def build(self, wanted: KernelProgram, traits: Traits) -> Any:
        if (wanted, traits) not in self._built:
            source = program_source(wanted, traits)
            options = _options(wanted, traits)
            name = hashlib.sha256(f"{self._identity}\n{options}\n{source}".encode()).hexdigest()[:32]
            if name not in self._by_digest:
                self._by_digest[name] = self._load_or_compile(wanted, source, options, name)
            self._built[wanted, traits] = self._by_digest[name]
        return self._built[wanted, traits]

    def _load_or_compile(self, wanted: KernelProgram, source: str, options: str, name: str) -> Any:
        path = home() / "programs" / f"opencl-{CACHE_FORMAT}" / f"{name}.bin"
        built = self._load(path, options)
        if built is None:
            started = time.monotonic()
            built = self._compile(source, options, wanted.files[-1])
            if self.keeps_binaries:
                self._keep(path, built)
            log.debug("compiled %s in %.1f s", wanted, time.monotonic() - started)
        return built

    def _compile(self, source: str, options: str, name: str) -> Any:
        try:
            return self._build(cl.Program(self._context, source), options)
        except cl.Error as error:
            raise KernelFailure(f"{name}.cl did not compile: {str(error)[:2000]}") from error

    def _build(self, unbuilt: Any, options: str) -> Any:
        # Some drivers write a log for every program, which pyopencl would pass on as a warning.
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            return unbuilt.build(options, [self._device])

    def _load(self, path: Path, options: str) -> Any | None:
        try:
            stored = path.read_bytes()
            digest = stored[len(_MAGIC) :][:32]
            binary = stored[len(_MAGIC) + 32 :]
            # A driver may crash on a damaged binary, so it never sees one.
            if not stored.startswith(_MAGIC) or hashlib.sha256(binary).digest() != digest:
                return None
            return self._build(cl.Program(self._context, [self._device], [binary]), options)
        except (OSError, cl.Error):
            return None

    def _keep(self, path: Path, built: Any) -> None:
        try:
            for binary in filter(None, built.get_info(cl.program_info.BINARIES)):
                write_atomically(path, _MAGIC + hashlib.sha256(binary).digest() + binary)
                return
        except (OSError, cl.Error) as error:
            log.debug("a compiled program was not kept: %s", error)
