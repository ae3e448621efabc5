"""`sdnet join`: adds another device's key to this machine's."""

from __future__ import annotations

import argparse
import logging
import os
import sys

from sdnet_proto.errors import SdnetError
from sdnet_proto.key import Key, KeyFile, KeyRing

_LISTEN_SECONDS = 1.0
log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "key",
        nargs="+",
        metavar="KEY",
        help="what `sdnet serve-worker` or `sdnet key` prints on another device; - reads it from standard input",
    )
    parser.add_argument("--replace", action="store_true", help="leave this machine's cluster, and keep only this key")


def is_overridden() -> bool:
    return bool(os.environ.get("SDNET_KEY", "").strip())


def explain_change(file: KeyFile, dropped: bool) -> None:
    if dropped:
        log.info("This machine has given up its earlier keys, which are kept in %s.", file.previous)
    if is_overridden():
        log.warning("SDNET_KEY is set, and is used in place of the stored keys")


def meet_workers() -> list[str]:
    """Share keys with the workers within reach, so that any one key leads to all. Returns their names."""
    from sdnet.remote import Roster  # imported late, since it brings in numpy and gRPC

    try:
        with Roster() as roster:
            roster.settle()
            roster.wait_for(lambda _: False, _LISTEN_SECONDS)
            roster.share_keys()
            return [worker.name for worker in roster.workers()]
    except SdnetError as problem:  # the key is stored, and the next command shares it
        log.warning("%s", problem)
        return []


def run(args: argparse.Namespace) -> int:
    key = Key.parse(sys.stdin.readline(200) if args.key == ["-"] else " ".join(args.key))
    file = KeyFile()
    dropped = file.change(lambda ring: KeyRing.of([key]) if args.replace else ring.joined(key))
    log.info("Joined. The key is in %s.", file.path)
    if dropped and not args.replace and key.replaces_others:
        log.info("This key comes from `sdnet key --new`. Every device that is to stay in the cluster must join it.")
    explain_change(file, dropped)
    if is_overridden():
        return 0
    if names := meet_workers():
        log.info("Workers within reach: %s.", ", ".join(names))
    else:
        log.info("No worker is within reach yet. Each is used as soon as it runs.")
    return 0
