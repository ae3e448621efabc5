"""`sdnet workers`: lists the workers within reach, and this machine's own devices."""

from __future__ import annotations

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from sdnet.cli.flags import add_worker_flag, addresses
from sdnet.cli.table import table
from sdnet.remote import Roster, WorkerClient, WorkerLost
from sdnet_proto.errors import SdnetError
from sdnet_proto.gpus import is_offered, is_usable, physical_gpus
from sdnet_proto.reports import DeviceInfo
from sdnet_proto.sizes import format_size
from sdnet_proto.wire import printable
from sdnet_worker.device_choice import in_order_of_use
from sdnet_worker.warm import LocalWorkerRecord, warm_workers

LISTEN_SECONDS = 1.0  # longer than a picture waits, since a phone may answer late


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_worker_flag(parser)
    add("--json", action="store_true", help="print the list as JSON")


def _device(device: DeviceInfo) -> dict[str, Any]:
    return {
        "kind": device.kind,
        "index": device.index,
        "device": device.name,
        "types": device.dtypes,
        "memory_bytes": device.memory_bytes,
        "max_alloc_bytes": device.max_alloc_bytes,
    }


def _local_devices(listed: list[DeviceInfo]) -> list[dict[str, Any]]:
    """A GPU's other drivers, and software adapters, have a note that says why they get no worker by themselves."""
    notes = {device: "only on request" for device in listed if not is_offered(device)}
    for gpu in physical_gpus(filter(is_usable, listed)):
        used, *others = in_order_of_use(gpu)
        notes |= dict.fromkeys(others, f"the same GPU as {used.spec}")
    return [{**_device(device), "note": notes.get(device, "")} for device in listed if is_usable(device)]


def _worker(worker: WorkerClient) -> dict[str, Any] | None:
    with suppress(WorkerLost):
        status = worker.status()
        return {
            "name": worker.name,
            "address": worker.address,
            "version": worker.version,
            **_device(worker.device),
            "budget_bytes": status.memory.budget_bytes,
            "held_bytes": status.memory.held_bytes,
            "duty": worker.duty,
            "paused": status.paused,
            "queued": status.queued,
            "other_coordinators": max(status.coordinators - 1, 0),
            "cache_bytes": status.cache_bytes,
            "cache_limit_bytes": status.cache_limit_bytes,
            "models": status.models,
            "parts": status.parts,
        }
    return None


def _load(worker: dict[str, Any]) -> str:
    if worker["paused"]:
        words = ["paused (hot)"]
    elif worker["queued"]:
        words = [f"{worker['queued']} running or queued"]
    else:
        words = ["idle"]
    if count := worker["other_coordinators"]:
        words.append(f"{count} connected")
    if worker["duty"] < 1:
        words.append(f"duty {worker['duty']:.0%}")
    return ", ".join(words)


def _warm_row(worker: dict[str, Any]) -> tuple[str, ...]:
    if not worker["answers"]:
        state = "does not answer"
    elif worker["seconds_left"] is None:
        state = "in use"
    else:
        minutes, seconds = divmod(worker["seconds_left"], 60)
        state = f"idle, and ends in {minutes}:{seconds:02}"
    held = format_size(worker["held_bytes"]) if worker["answers"] else ""
    return f"  {worker['name']}", worker["device"], held, state


def _describe(
    workers: list[dict[str, Any]], warm: list[dict[str, Any]], devices: list[dict[str, Any]], problems: dict[str, str]
) -> str:
    rows = [("NAME", "ADDRESS", "VERSION", "DEVICE", "MEMORY", "LARGEST BUFFER", "LOAD", "CACHE")]
    for worker in workers:
        memory = f"{format_size(worker['held_bytes'])} of {format_size(worker['budget_bytes'])}"
        cache = f"{format_size(worker['cache_bytes'])} of {format_size(worker['cache_limit_bytes'])}"
        device = f"{worker['device']} ({worker['kind']})"
        largest = format_size(worker["max_alloc_bytes"])
        rows.append(
            (worker["name"], worker["address"], worker["version"], device, memory, largest, _load(worker), cache)
        )
    none = "No worker is within reach. Start one with `sdnet serve-worker`, or give its address with --worker."
    parts = [table(rows) if workers else none]
    if loaded := [(f"  {worker['name']}", ", ".join(worker["parts"])) for worker in workers if worker["parts"]]:
        parts.append(f"Loaded parts of models:\n{table(loaded)}")
    if cached := [(f"  {worker['name']}", ", ".join(worker["models"])) for worker in workers if worker["models"]]:
        parts.append(f"Cached models:\n{table(cached)}")
    if warm:
        parts.append(f"This machine's warm workers, which `sdnet stop` ends:\n{table(list(map(_warm_row, warm)))}")
    if devices:
        own = [(f"  {d['kind']}:{d['index']}", d["device"], format_size(d["memory_bytes"]), d["note"]) for d in devices]
        parts.append(f"This machine's devices, which get a worker when a picture needs one:\n{table(own)}")
    if problems:
        parts.append("\n".join(printable(f"Not usable: {address}: {why}") for address, why in problems.items()))
    return "\n\n".join(parts)


def run(args: argparse.Namespace) -> int:
    failure: SdnetError | None = None
    with Roster(addresses(args), warn=False) as roster, ThreadPoolExecutor(16) as pool:
        local = pool.submit(roster.local_devices)
        try:
            roster.settle()
        except SdnetError as error:  # the others are still worth listing
            failure = error
        roster.wait_for(lambda _: False, LISTEN_SECONDS)
        devices = _local_devices(local.result())
        workers = list(filter(None, pool.map(_worker, roster.workers())))
        warm = list(filter(None, pool.map(LocalWorkerRecord.status, warm_workers())))
        problems = roster.problems()
    if args.json:
        print(json.dumps({"workers": workers, "warm_workers": warm, "local_devices": devices, "problems": problems}))
    else:
        # The failure is reported as the command's error, so it is not listed as well.
        others = {address: why for address, why in problems.items() if why != str(failure)}
        print(_describe(workers, warm, devices, others))
    if failure:
        raise failure
    return 0
