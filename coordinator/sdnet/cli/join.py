"""`sdnet join`."""

from __future__ import annotations

import argparse
import logging
import os
import sys

from sdnet_proto.key import Key, key_path, store_key

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "key",
        nargs="+",
        metavar="KEY",
        help="what `sdnet key` prints on another device; - reads it from standard input",
    )


def adopt(key: Key) -> None:
    if kept := store_key(key):
        log.info("The old key is kept in %s. Restart this machine's workers to use the new one.", kept)
    if os.environ.get("SDNET_KEY", "").strip():
        log.warning("SDNET_KEY is set, and is used in place of the stored key")


def run(args: argparse.Namespace) -> int:
    adopt(Key.parse(sys.stdin.readline(200) if args.key == ["-"] else " ".join(args.key)))
    log.info("Joined. The key is in %s.", key_path())
    return 0
