"""`sdnet redo`: repeat a folder's last farm command with --redo."""

from __future__ import annotations

import argparse
import os
import shlex
from contextlib import chdir
from pathlib import Path

from sdnet.cli.main import run_command
from sdnet.cli.pick import farm_folder
from sdnet.farm.journal import FolderInUse, Journal
from sdnet.farm.last_command import LastCommand, last_command
from sdnet_proto.errors import SdnetError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", help="the -o of `sdnet farm`")
    parser.add_argument("--json", action="store_true", help="print the totals as JSON")


def run(args: argparse.Namespace) -> int:
    folder = farm_folder(args.folder)
    command = _repeatable_command(folder)
    words = [*command.words, f"--output={folder.resolve()}", "--redo", *["--verbose"] * args.verbose]
    if args.json:
        words.append("--json")
    with chdir(command.working_folder):
        return run_command("farm", words)


def _repeatable_command(folder: Path) -> LastCommand:
    try:
        with Journal(folder) as journal:
            command = last_command(folder, journal.identity)
    except FolderInUse:
        raise SdnetError(f"`sdnet farm` is still drawing in {folder}; redo the rejects when it has ended") from None
    if command is None:
        cause = f"no farm command is known for {folder}; it may be moved or copied, or drawn by an earlier sdnet"
    elif command.jobs is None:
        cause = f"the job file of {folder} came from a pipe, so it cannot be read again"
    elif not os.path.isdir(command.working_folder):
        cause = f"the farm was started in {command.working_folder}, which is gone"
    elif not os.path.isfile(command.jobs):
        cause = f"the job file {command.jobs} is gone"
    else:
        return command
    raise SdnetError(
        f"{cause}. Run `sdnet farm JOBS -o {shlex.quote(str(folder))} --redo`, with the flags that drew it"
    )
