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
from sdnet.files.disk_cache import DiskCacheEntry, cache_entries, size_of
from sdnet.lookup.pulls import home_models, pull_named
from sdnet.options.values import shown
from sdnet.records import kept_inputs
from sdnet.remote import Roster, WorkerClient, WorkerLost
from sdnet_proto.errors import SdnetError
from sdnet_proto.home import home
from sdnet_proto.sizes import format_size
from sdnet_worker.cache import WeightCache

log = logging.getLogger(__name__)

HERE = "here"
_TO_REMOVE = "to remove one, delete its files, which `sdnet pull NAME` lists"


class CacheRow(NamedTuple):
    place: str
    model: str
    what: str
    nbytes: int
    free: Callable[[], int]  # returns the bytes that it freed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("action", nargs="?", choices=("list", "free"), default="list", help="default: list")
    add("models", nargs="*", metavar="MODEL", help="as the list names it")
    add("--all", action="store_true", help="free everything that is listed")
    add("--on", action="append", default=[], metavar="PLACE", help=f"only on this worker, or '{HERE}'")
    flags.add_worker_flag(parser)
    add("--json", action="store_true", help="print the list, or what was freed, as JSON")


def _weight_rows(place: str, sizes: dict[str, int], free: Callable[[str], int]) -> list[CacheRow]:
    return [
        CacheRow(place, model or "(unnamed)", "weights", size, partial(free, model)) for model, size in sizes.items()
    ]


def _rows(reached: Sequence[WorkerClient]) -> Iterator[CacheRow]:
    for entry in cache_entries():
        yield CacheRow(HERE, entry.model, entry.what, size_of(entry.folder), entry.free)
    inputs = DiskCacheEntry("inputs", "input pictures, for --from", kept_inputs.folder(kept_inputs.PICTURES))
    if size := size_of(inputs.folder):
        yield CacheRow(HERE, inputs.model, inputs.what, size, inputs.free)
    cache = WeightCache(home() / "weights", None)
    own = cache.by_model()
    for worker in reached:
        try:
            sizes = worker.cached()
        except WorkerLost as loss:
            log.warning("%s", loss)
            continue
        if worker.same_host and sizes == own:
            own = {}  # the worker serves from that folder, and knows what is in use
        yield from _weight_rows(worker.name, sizes, worker.free_cached)
    yield from _weight_rows(HERE, own, cache.free)


def _is_named(row: CacheRow, name: str) -> bool:
    """A model may also be named by its file."""
    return row.model.casefold() == re.sub(r"\.(safetensors|sft|gguf|ckpt)$", "", name).casefold()


def _chosen(rows: list[CacheRow], args: argparse.Namespace, places: list[str]) -> list[CacheRow]:
    for place in args.on:
        if place not in places:
            raise SdnetError(f"there is no place {shown(place)}; the places are {', '.join(places)}")
    if args.on:
        rows = [row for row in rows if row.place in args.on]
    for name in args.models:
        if not any(_is_named(row, name) for row in rows):
            if pull := pull_named(name):
                raise SdnetError(f"{pull.name} is a pulled model, which no cache holds; {_TO_REMOVE}")
            models = list(dict.fromkeys(row.model for row in rows))
            raise SdnetError(f"no cache holds {shown(name)}; they hold {', '.join(models[:20]) or 'nothing'}")
    if args.models:
        rows = [row for row in rows if any(_is_named(row, name) for name in args.models)]
    return rows


def _free(row: CacheRow, is_one_of_all: bool) -> CacheRow:
    freed = row.free()
    # When everything is freed, the weights that two models share go with the second.
    if freed < row.nbytes and not is_one_of_all:
        kept = format_size(row.nbytes - freed)
        log.warning("%s keeps %s of %s, which is in use or shared with another model", row.place, kept, row.model)
    return row._replace(nbytes=freed)


def run(args: argparse.Namespace) -> int:
    freeing = args.action == "free"
    if freeing and args.all == bool(args.models):
        raise SdnetError("say what to free: either models, as `sdnet cache` lists them, or --all")
    with Roster(flags.addresses(args)) as roster:
        if args.on != [HERE]:
            roster.settle()
            roster.wait_for(lambda _: False, workers.LISTEN_SECONDS)
        reached = roster.workers()
        rows = _chosen(list(_rows(reached)), args, [HERE, *(worker.name for worker in reached)])
        if freeing:
            rows = [_free(row, args.all) for row in rows]
    pulled = 0 if freeing else size_of(home_models())
    if args.json:
        listed = [{"place": row.place, "model": row.model, "what": row.what, "bytes": row.nbytes} for row in rows]
        kept = {"pulled": {"folder": str(home_models()), "bytes": pulled}} if pulled else {}
        print(json.dumps({"freed" if freeing else "cached": listed, **kept}))
    elif rows:
        cells = [(row.place, row.model, row.what, format_size(row.nbytes)) for row in rows]
        print(table([("WHERE", "MODEL", "WHAT", "FREED" if freeing else "SIZE"), *cells]))
    else:
        print("Nothing is cached.")
    if pulled and not args.json:
        print(f"\nPulled models take {format_size(pulled)} in {home_models()}. They are no cache: {_TO_REMOVE}.")
    return 0
