"""A worker that a coordinator starts on its own machine: `python -m sdnet_worker.local INSTANCE`.

One line of JSON on standard input holds the settings, the devices to try and a throw-away key. One on standard output
is the worker's record, which says where its control socket is. local_service.py goes on from there.

With the arguments `devices KIND`, it lists the devices of that kind instead.
"""

from __future__ import annotations

import dataclasses
import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TextIO

from sdnet_proto.errors import SdnetError
from sdnet_proto.gpus import AUTO
from sdnet_proto.reports import DeviceInfo
from sdnet_worker.device_choice import DeviceOpener
from sdnet_worker.device_lists import is_slow_to_list, likely_gpu
from sdnet_worker.local_service import LocalService
from sdnet_worker.local_setup import software_stamp
from sdnet_worker.pipe import take_standard_input
from sdnet_worker.settings import KEEP_WARM_SECONDS, WorkerSettings
from sdnet_worker.supervisor import device_environment
from sdnet_worker.warm import LocalWorkerRecord, record_path

_WATCH_SECONDS = 0.5
_SOFTWARE_SECONDS = 3.0  # between looks at the code, each of which reads hundreds of folder entries
_CLOSING_SECONDS = 1.5
_LIST_SECONDS = 120


def _say(**message: object) -> None:
    try:
        print(json.dumps(message), flush=True)
    except OSError:
        os._exit(0)


def _in_thread(target: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=target, args=arguments, name=target.__name__, daemon=True).start()


def _first_choice(settings: WorkerSettings, candidates: list[DeviceInfo]) -> str | None:
    """The device that is tried first, where another may be opened in its place."""
    if candidates:
        return candidates[0].spec
    return likely_gpu() if settings.device == AUTO and is_slow_to_list() else None


def _serve(instance: str) -> None:
    parent = os.getppid()
    pipe = take_standard_input()
    if not (line := pipe.readline()):
        return
    start = json.loads(line)
    is_warm = bool(start["keep_warm"])
    logging.basicConfig(format="%(message)s")
    # The device process keeps its first level, so a warm one must not take it from one command's -v.
    logging.getLogger("sdnet_worker").setLevel(max(start["log_level"], logging.INFO if is_warm else logging.DEBUG))
    settings = WorkerSettings(
        **start["settings"],
        host="127.0.0.1",
        port=0,
        announce=False,
        silent_seconds=None,
        keep_warm_seconds=max(start["keep_warm"], KEEP_WARM_SECONDS),
    )
    candidates = [DeviceInfo.from_json(fields) for fields in start["candidates"]]
    first_choice = _first_choice(settings, candidates)
    opener = DeviceOpener(settings, candidates)
    service = LocalService(start["key"])
    expected = candidates[0] if candidates else None
    record = LocalWorkerRecord(
        instance, os.getpid(), service.address, start["key"], start["setup"], settings.device, expected
    )
    signal.signal(signal.SIGTERM, lambda *_: _in_thread(service.ended.set))
    try:
        if is_warm:
            with suppress(OSError):  # with no record, as on a full disk, it ends with its first command
                record.save(record_path(instance))
        _say(record=record.to_json())
        os.dup2(2, 1)
        _in_thread(_watch_starter, pipe, service)
        if is_warm:
            _in_thread(_watch_home_and_software, service, record)
        else:
            _in_thread(_watch_parent, service, parent)
        _in_thread(_end_in_time, service, record)
        _open_and_serve(opener, settings, service, record, is_warm, first_choice)
    finally:
        record.remove_files()


def _open_and_serve(
    opener: DeviceOpener,
    settings: WorkerSettings,
    service: LocalService,
    record: LocalWorkerRecord,
    is_warm: bool,
    first_choice: str | None,
) -> None:
    # Imported only now, so that the device process loads its driver meanwhile.
    from sdnet_proto.failures import to_failure
    from sdnet_proto.key import Key, Membership
    from sdnet_worker.worker import Worker

    try:
        membership = Membership(Key(record.key))
        worker = Worker(settings, membership, opener.wait(), is_local=True, unix_socket=service.grpc_socket)
    except SdnetError as error:
        service.fail(to_failure(error).SerializeToString().hex())
        service.ended.wait()
        return
    with worker:
        path = record_path(record.instance)
        device = worker.resources.device.info
        if is_warm and path.exists():
            with suppress(OSError):  # on a full disk, it is still found by the text that asked for it
                dataclasses.replace(record, device=device).save(path)
        if first_choice not in (None, device.spec):
            service.retire()  # The first choice did not open, so the next command must try it again.
        service.serve(worker)
        service.ended.wait()
        if is_warm and not path.exists():  # An engine that closes may save its records, and make a home for them.
            worker.resources.device.close()


def _watch_starter(pipe: TextIO, service: LocalService) -> None:
    pipe.read()
    service.starter_has_left()


def _watch_parent(service: LocalService, parent: int) -> None:
    """A process that the coordinator forked may hold its connection open after it."""
    while os.getppid() == parent:
        time.sleep(_WATCH_SECONDS)
    service.ended.set()


def _watch_home_and_software(service: LocalService, record: LocalWorkerRecord) -> None:
    path = record_path(record.instance)
    software = software_stamp()
    looked_at = time.monotonic()
    while not service.ended.wait(_WATCH_SECONDS):
        service.end_if_due()
        if not os.path.exists(path):
            service.retire()
        if time.monotonic() > looked_at + _SOFTWARE_SECONDS:
            looked_at = time.monotonic()
            if software_stamp() != software:
                service.retire()


def _end_in_time(service: LocalService, record: LocalWorkerRecord) -> None:
    """The main thread may still be waiting for the driver."""
    service.ended.wait()
    time.sleep(_CLOSING_SECONDS if service.is_open else 0.05)
    record.remove_files()
    os._exit(0)


def _list_devices(kind: str) -> int:
    """List the devices in a further process, since the driver's environment must be set before it starts."""
    command = [sys.executable, "-P", "-m", "sdnet_worker.local", "devices-here", kind]
    return subprocess.run(command, env=device_environment(kind), timeout=_LIST_SECONDS).returncode


def main() -> None:
    code = 0
    match sys.argv[1:]:
        case "devices", kind if device_environment(kind).items() - os.environ.items():
            code = _list_devices(kind)
        case "devices" | "devices-here", kind:
            from sdnet_kernels.devices import list_devices

            print()  # a driver may have left a line unfinished
            _say(devices=[dataclasses.asdict(device) for device in list_devices([kind])])
        case (instance,):
            _serve(instance)
    sys.stderr.flush()
    os._exit(code)


if __name__ == "__main__":
    main()
