"""`sdnet serve-worker`: offers one of this machine's devices to the cluster."""

from __future__ import annotations

import argparse
import logging
import math
import os
import re
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields

from sdnet_proto.addresses import DEFAULT_PORT
from sdnet_proto.device_kinds import device_syntax, parse_device
from sdnet_proto.errors import SdnetError
from sdnet_proto.key import Membership, ensure_key, key_from_environment
from sdnet_proto.sizes import format_size, parse_size
from sdnet_worker.device_choice import DeviceOpener, gpus_to_try
from sdnet_worker.device_lists import forget_device_lists
from sdnet_worker.names import check_name
from sdnet_worker.phone import wake_lock
from sdnet_worker.settings import CACHE_SIZE, MAX_KEEP_WARM_SECONDS, WorkerSettings
from sdnet_worker.warm import end_idle_workers

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(*flags: str, **settings: object) -> None:
        parser.add_argument(*flags, default=argparse.SUPPRESS, **settings)  # type: ignore[arg-type]

    add("--device", help=f"gpu, {device_syntax()} or part of a device's name (default: the best one)")
    add("--name", type=_name, help="what --place calls it (default: the host's name and the kind of device)")
    add("--host", help="the address to listen on (default: SDNET_INTERFACE, or else all)")
    add("--port", type=whole_number(0, 65535), help=f"0 takes any (default: the first free one from {DEFAULT_PORT})")
    add("--max-memory", type=_size, metavar="SIZE", help="the budget, such as 5G (default: from free memory)")
    add("--max-alloc", type=_size, metavar="SIZE", help="the largest buffer, such as 1024M (default: the driver's)")
    add("--duty", type=_duty, metavar="SHARE", help="the share of the time the device may be busy, such as 0.7")
    add("-t", "--threads", type=_threads, metavar="N", help="for a CPU device (default: one a core)")
    add(
        "--max-temperature",
        type=_temperature,
        metavar="CELSIUS",
        help=f"pause while a phone's battery is hotter, or 'off' (default: {WorkerSettings.max_temperature:g})",
    )
    add("--cache-dir", metavar="FOLDER", help="where uploaded weights are kept (default: weights in SDNET_HOME)")
    limit = f"their limit (default: {format_size(CACHE_SIZE)}, or on a phone three quarters of the free space)"
    add("--cache-size", type=_size, metavar="SIZE", help=limit)
    add(
        "--keep-warm",
        dest="keep_warm_seconds",
        type=whole_number(0, MAX_KEEP_WARM_SECONDS),
        metavar="SECONDS",
        help=f"how long an unused model stays on the device (default: {WorkerSettings.keep_warm_seconds:g})",
    )
    add("--no-announce", dest="announce", action="store_false", help="be found only by address")


def _name(text: str) -> str:
    try:
        return check_name(text)
    except SdnetError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def whole_number(least: int, most: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not (re.fullmatch(r"-?[0-9]{1,12}", text.strip()) and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text[:40]!r} is not a whole number from {least} to {most}")
        return int(text)

    return read


def _threads(text: str) -> int | None:
    """0 and -1 both mean the default."""
    count = whole_number(-1, 4096)(text)
    return count if count > 0 else None


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as problem:
        raise argparse.ArgumentTypeError(str(problem)) from None


def _number(text: str) -> float:
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return math.nan


def _duty(text: str) -> float:
    share = _number(text[:-1]) / 100 if text.endswith("%") else _number(text)
    if not 0.01 <= share <= 1:
        raise argparse.ArgumentTypeError(f"{text[:40]!r} is not a share from 0.01 to 1; write one like 0.7 or 70%")
    return share


def _temperature(text: str) -> float | None:
    if text.lower() == "off":
        return None
    if not 20 <= _number(text) <= 80:
        raise argparse.ArgumentTypeError(f"{text[:40]!r} is not 'off' or a temperature from 20 to 80 degrees Celsius")
    return _number(text)


def read_settings(args: argparse.Namespace) -> WorkerSettings:
    given = [field.name for field in fields(WorkerSettings) if field.name in args]
    return WorkerSettings(**{name: getattr(args, name) for name in given})


def run(args: argparse.Namespace) -> int:
    settings = read_settings(args)
    key, made = ensure_key()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    if not parse_device(settings.device):
        forget_device_lists()  # a service may start before the drivers are ready, and is then started again
    candidates = gpus_to_try(settings.device)
    end_idle_workers(candidates[0] if candidates else None)
    opener = DeviceOpener(settings, candidates)
    # Imported only now, so that the device process loads its driver meanwhile.
    from sdnet_worker.worker import Worker

    device = opener.wait()
    with Worker(settings, Membership(), device) as worker, wake_lock():
        info = device.info
        budget = format_size(device.memory.budget_bytes)
        log.info("%s serves %s (%s:%d), with %s of memory.", worker.name, info.name, info.kind, info.index, budget)
        if not key_from_environment():
            # A service's log is often read by more people than its key file, so the key is not repeated there.
            if sys.stderr.isatty() or (made and not _writes_to_journal()):
                log.info("On each other device, run:\n\n    sdnet join %s\n", key.text)
            else:
                log.info("To add a device, run `sdnet key` here and `sdnet join KEY` there.")
        log.info("Listening on %s", ", ".join(worker.addresses))
        with suppress(KeyboardInterrupt):
            worker.follow_keys()
    return 0


def _writes_to_journal() -> bool:
    """systemd names the stream that leads to its journal, which other users may read."""
    with suppress(OSError):
        status = os.fstat(2)
        return os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"
    return False
