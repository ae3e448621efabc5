"""--keep-warm, for the commands that share this machine's warm workers."""

from __future__ import annotations

import argparse
import os
from typing import TYPE_CHECKING

from sdnet.cli import flags
from sdnet.options import values
from sdnet_worker.settings import MAX_KEEP_WARM_SECONDS, WorkerSettings

if TYPE_CHECKING:
    from sdnet.pipeline import Pipeline

VARIABLE = "SDNET_KEEP_WARM"


def add_flag(parser: argparse.ArgumentParser) -> None:
    help = f"how long this machine's worker and its model stay afterwards (default: {WorkerSettings.keep_warm_seconds})"
    group = next(group for group in parser._action_groups if group.title == "workers")
    group.add_argument("--keep-warm", metavar="SECONDS", help=help)


def seconds(args: argparse.Namespace) -> float:
    read = values.whole(0, MAX_KEEP_WARM_SECONDS)
    if args.keep_warm is not None:
        return flags.read_flag("--keep-warm", read, args.keep_warm)
    if text := os.environ.get(VARIABLE):
        return flags.read_flag(VARIABLE, read, text)
    return WorkerSettings.keep_warm_seconds


def open_pipeline(args: argparse.Namespace) -> Pipeline:
    from sdnet.pipeline import Pipeline  # imported late, so that --help and a mistyped flag answer at once

    return Pipeline(**flags.cluster_settings(args), keep_warm=seconds(args))
