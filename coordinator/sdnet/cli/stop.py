"""`sdnet stop`: ends this machine's warm workers."""

from __future__ import annotations

import argparse

from sdnet_worker.warm import warm_workers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A worker that is drawing ends when its command does. `sdnet serve-worker` is not affected."


def run(args: argparse.Namespace) -> int:
    lines = []
    for record in warm_workers():
        commands = record.retire()
        if commands:
            users = "the command that uses it has" if commands == 1 else f"the {commands} commands that use it have"
            lines.append(f"{record.name} is at work, and stops when {users} ended.")
        elif commands is not None:
            lines.append(f"Stopped {record.name}.")
    print("\n".join(lines) or "No warm worker is running.")
    return 0
