"""`sdnet key`."""

from __future__ import annotations

import argparse

from sdnet.cli.join import adopt
from sdnet_proto.key import Key, ensure_key


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--new", action="store_true", help="replace the key; the other devices must then join again")


def run(args: argparse.Namespace) -> int:
    if args.new:
        key = Key.generate()
        adopt(key)
    else:
        key, _ = ensure_key()
    print(key.text)
    return 0
