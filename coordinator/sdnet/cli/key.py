"""`sdnet key`: prints, revokes or gives up the cluster's keys."""

from __future__ import annotations

import argparse
import logging

from sdnet.cli.join import explain_change, is_overridden, meet_workers
from sdnet_proto.key import Key, KeyFile, KeyRing, ensure_key

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("--new", action="store_true", help="revoke the cluster's keys; every device that stays must join the new one")
    add("--leave", action="store_true", help="take this machine out of its cluster, and give it a key of its own")


def run(args: argparse.Namespace) -> int:
    file = KeyFile()
    if args.new:
        key = Key.generate(replaces_others=True)
        explain_change(file, file.change(lambda ring: ring.revoked_for(key)))
        log.info("Run `sdnet join` with this key on every device that stays. Until then, it accepts the old keys.")
    elif args.leave:
        key = Key.generate()
        explain_change(file, file.change(lambda _: KeyRing.of([key])))
    else:
        key, _ = ensure_key()
        if not is_overridden() and len(file.read().keys) > 1:
            meet_workers()  # some may have been asleep when this machine joined them
    print(key.text)
    return 0
