"""Lists devices and tests their kernels in a child process, since a driver may crash or hang whoever calls it."""

from __future__ import annotations

import dataclasses
import json
import os
import pkgutil
import queue
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sdnet_kernels.observer import Observer
from sdnet_proto.errors import DeviceError, SdnetError
from sdnet_proto.reports import DeviceInfo
from sdnet_worker.settings import Settings

SILENT_SECONDS = 180.0  # importing torch on a phone, or one slow compilation


def _ask(request: Sequence[str], environment: Mapping[str, str], patience: float) -> Iterator[list[Any]]:
    """The child's messages. The last is ["stopped", why] unless it finished."""
    command = [sys.executable, "-m", __name__, *request]
    with tempfile.TemporaryFile() as noise:
        child = subprocess.Popen(
            command, env={**os.environ, **environment}, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=noise
        )
        lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=_pump, args=(child.stdout, lines), daemon=True).start()
        allowed = SILENT_SECONDS  # `patience` begins once the device is open
        try:
            while line := lines.get(timeout=allowed):
                allowed = patience
                yield json.loads(line)
            if code := child.wait():
                noise.seek(0)
                last_words = noise.read().decode(errors="replace").strip().splitlines()[-1:]
                yield ["stopped", ": ".join([f"crashed (signal {-code})" if code < 0 else "failed", *last_words])[:300]]
        except queue.Empty:
            yield ["stopped", f"hung for {allowed:g} s"]
        finally:
            child.kill()
            child.wait()


def _pump(stream: Any, lines: queue.SimpleQueue[bytes]) -> None:
    with stream:
        for line in stream:
            lines.put(line)
    lines.put(b"")


def list_devices(kinds: Sequence[str], environment: Mapping[str, str]) -> list[tuple[DeviceInfo, dict[str, Any]]]:
    """Each device with the limits that only its kind has."""
    found = []
    for kind, *content in _ask(["list", *kinds], environment, SILENT_SECONDS):
        if kind == "stopped":
            raise DeviceError(f"listing the {' and '.join(kinds)} devices {content[0]}")
        found.append((DeviceInfo(**{**content[0], "dtypes": tuple(content[0]["dtypes"])}), content[1]))
    return found


def check_kernels(
    device: str, environment: Mapping[str, str], *, backend: str = Settings.backend, patience: float = SILENT_SECONDS
) -> Iterator[tuple[str, str | None]]:
    """Each variant's name, with its problem or None. After a crash a new child goes on with the next variant."""
    tested: list[str] = []
    while True:
        attempted = None
        for kind, *content in _ask(["test", backend, device, *tested], environment, patience):
            if kind == "attempt":
                attempted = content[0]
            elif kind == "result":
                tested.append(content[0])
                attempted = None
                yield content[0], content[1]
            elif attempted is None:
                raise DeviceError(f"opening the device {content[0]}")
            else:
                tested.append(attempted)
                yield attempted, content[0]
                break
        else:
            return


class _Child(Observer):
    def __init__(self) -> None:
        # Drivers print on standard output, so the messages get a descriptor of their own.
        self._channel = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)

    def say(self, *message: object) -> None:
        print(json.dumps(message), file=self._channel, flush=True)

    def attempt(self, variant: str | None, seconds: float = 0) -> None:
        if variant is not None:
            self.say("attempt", variant)

    def describe(self, *kinds: str) -> None:
        from sdnet_kernels import devices

        for device in devices.list_devices(kinds):
            self.say("device", dataclasses.asdict(device), _opencl_limits(device) if device.kind == "opencl" else {})

    def test(self, opener: str, device: str, *tested: str) -> None:
        from sdnet_kernels.selftest import self_test

        backend = pkgutil.resolve_name(opener)(device, None)
        offered = backend.variants
        backend.variants = lambda task: [variant for variant in offered(task) if variant.name not in tested]
        for name, problem in self_test(backend, self):
            self.say("result", name, problem)


def _opencl_limits(info: DeviceInfo) -> dict[str, Any]:
    import pyopencl as cl

    from sdnet_kernels.opencl.traits import read_traits

    platforms = [platform for platform in cl.get_platforms() if info.driver.startswith(platform.name.strip())]
    device = next(each for platform in platforms for each in platform.get_devices() if each.name.strip() == info.name)
    traits = read_traits(device)
    return {
        "version": device.opencl_c_version.strip(),
        "compute units": traits.compute_units,
        "largest work-group": traits.max_group,
        "local memory bytes": traits.local_bytes,
        "image texels": traits.image_texels,
        "half arithmetic": bool(traits.half_prelude),
    }


def main() -> None:
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    child = _Child()
    try:
        (child.describe if sys.argv[1] == "list" else child.test)(*sys.argv[2:])
    except SdnetError as error:
        sys.exit(str(error))
    os._exit(0)  # some drivers crash in their exit handlers


if __name__ == "__main__":
    main()
