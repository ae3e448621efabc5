"""Remembers each folder's last `sdnet farm` command, for `sdnet redo`.

It is kept under SDNET_HOME. A delivery folder is passed on to others, so it must neither tell this machine's paths
nor bring a command with it.
"""

from __future__ import annotations

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sdnet_proto.home import home
from sdnet_proto.storage import write_atomically


class LastCommand(NamedTuple):
    identity: str  # of the folder's journal
    working_folder: str
    words: list[str]  # those after `sdnet farm`
    jobs: str | None  # the job file's full path; None if it came from a pipe


def _path(folder: Path) -> Path:
    name = hashlib.sha256(os.fsencode(os.path.realpath(folder))).hexdigest()[:32]
    return home() / "farms" / "v1" / f"{name}.json"


def remember(folder: Path, command: LastCommand) -> None:
    write_atomically(_path(folder), json.dumps(command._asdict()).encode())


def last_command(folder: Path, identity: str) -> LastCommand | None:
    """It is None if the command was for another farm that has been at this path."""
    with suppress(OSError, ValueError, TypeError):
        command = LastCommand(**json.loads(_path(folder).read_bytes()))
        return command if command.identity == identity else None
    return None
