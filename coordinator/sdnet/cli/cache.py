"""`sdnet cache`: what this machine and each worker keep on disk, by model."""

from __future__ import annotations

import argparse
import json
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from sdnet.cli import flags, workers
from sdnet.cli.table import table
from sdnet.files.holdings import Holding, holdings, size_of
from sdnet.pipeline import kept_inputs
from sdnet.remote import Roster, WorkerClient, WorkerLost
from sdnet.values import shown
from sdnet_proto.errors import SdnetError
from sdnet_proto.home import home
from sdnet_proto.sizes import format_size
from sdnet_worker.cache import WeightCache

log = logging.getLogger(__name__)

HERE, UNNAMED, WEIGHTS, INPUTS = "here", "(unnamed)", "weights", "inputs"


class Entry(NamedTuple):
    place: str
    model: str
    what: str
    nbytes: int | None  # None where an older worker does not say
    free: Callable[[], int] | None  # gives the bytes that it freed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("action", nargs="?", choices=("list", "free"), default="list", help="default: list")
    add("models", nargs="*", metavar="MODEL", help="as the list names it")
    add("--all", action="store_true", help="free everything that is listed")
    add("--on", action="append", default=[], metavar="PLACE", help=f"only on this worker, or '{HERE}'")
    add("--worker", action="append", default=[], metavar="HOST:PORT", help="a worker that discovery cannot find")
    add("--json", action="store_true", help="print the list, or what was freed, as JSON")


def _weights(place: str, sizes: dict[str, int], free: Callable[[str], int]) -> list[Entry]:
    return [Entry(place, model or UNNAMED, WEIGHTS, size, partial(free, model)) for model, size in sizes.items()]


def _of_worker(worker: WorkerClient) -> list[Entry]:
    return _weights(worker.name, worker.cached(), worker.free_cached)


def _entries(reached: Sequence[WorkerClient]) -> Iterator[Entry]:
    inputs = Holding(INPUTS, "input pictures, for --from", kept_inputs.folder(kept_inputs.PICTURES))
    for each in (*holdings(), *([inputs] if size_of(inputs.folder) else [])):
        yield Entry(HERE, each.model, each.what, size_of(each.folder), each.free)
    cache = WeightCache(home() / "weights", None)
    own = _weights(HERE, cache.by_model(), cache.free)
    for worker in reached:
        try:
            entries = _of_worker(worker)
        except WorkerLost as loss:
            log.warning("%s", loss)
            continue
        if worker.same_host and [each[1:4] for each in entries] == [each[1:4] for each in own]:
            own = []  # it serves from that folder, and knows what is in use
        yield from entries
    yield from own


def _chosen(entries: list[Entry], args: argparse.Namespace, places: list[str]) -> list[Entry]:
    if unknown := [place for place in args.on if place not in places]:
        raise SdnetError(f"there is no place {shown(unknown[0])}; the places are {', '.join(places)}")
    entries = [entry for entry in entries if not args.on or entry.place in args.on]

    def means(name: str, entry: Entry) -> bool:
        stem = re.sub(r"\.(safetensors|sft|gguf|ckpt)$", "", name).casefold()
        return entry.model.casefold() == stem or (entry.free is None and entry.model.casefold().startswith(f"{stem} "))

    if unknown := [name for name in args.models if not any(means(name, entry) for entry in entries)]:
        held = ", ".join(list(dict.fromkeys(entry.model for entry in entries))[:20]) or "nothing"
        raise SdnetError(f"no cache holds {shown(unknown[0])}; they hold {held}")
    return [entry for entry in entries if not args.models or any(means(name, entry) for name in args.models)]


def _freed(entry: Entry) -> Entry:
    freed = entry.free() if entry.free else 0
    if entry.nbytes and freed < entry.nbytes:
        kept = format_size(entry.nbytes - freed)
        log.warning("%s keeps %s of %s, which is in use or shared with another model", entry.place, kept, entry.model)
    return entry._replace(nbytes=freed)


def run(args: argparse.Namespace) -> int:
    freeing = args.action == "free"
    if freeing and args.all == bool(args.models):
        raise SdnetError("say what to free: either models, as `sdnet cache` lists them, or --all")
    with Roster(flags.addresses(args)) as roster:
        if args.on != [HERE]:
            roster.settle()
            roster.wait_for(lambda _: False, workers.LISTEN_SECONDS)
        reached = sorted(roster.workers(), key=lambda worker: worker.name)
        entries = _chosen(list(_entries(reached)), args, [HERE, *(worker.name for worker in reached)])
        if freeing and args.all:  # weights that two models share go with the second
            entries = [entry._replace(nbytes=entry.free()) for entry in entries if entry.free]
        elif freeing:
            entries = [_freed(entry) for entry in entries if entry.free]
    if args.json:
        rows = [{"place": each.place, "model": each.model, "what": each.what, "bytes": each.nbytes} for each in entries]
        print(json.dumps({"freed" if freeing else "cached": rows}))
    elif entries:
        cells = [(*each[:3], "?" if each.nbytes is None else format_size(each.nbytes)) for each in entries]
        print(table([("WHERE", "MODEL", "WHAT", "FREED" if freeing else "SIZE"), *cells]))
    else:
        print("Nothing is cached.")
    return 0
