"""Chooses a subcommand, imports only that one, and turns errors into exit codes."""

from __future__ import annotations

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import NamedTuple, NoReturn

from sdnet.cli import INTERRUPTED
from sdnet.cli.streams import on_one_line, safe_streams
from sdnet_proto.errors import SdnetError


class Command(NamedTuple):
    module: str
    summary: str
    add_arguments: str = "add_arguments"  # the module's function that takes the parser
    run: str = "run"  # its function that takes the parsed arguments and returns the exit code


COMMANDS = {
    "pull": Command(
        "sdnet.cli.pull", "Download a model in the best type that your devices hold, or list the catalogue."
    ),
    "generate": Command("sdnet.cli.generate", "Draw a picture."),
    "upscale": Command(
        "sdnet.cli.generate",
        "Enlarge a picture with an ESRGAN network, over all workers.",
        "add_upscale_arguments",
        "run_upscale",
    ),
    "plan": Command("sdnet.cli.plan", "Show where each module would run, its memory and time, and why."),
    "invite": Command("sdnet.cli.invite", "Add a phone, tablet or computer by a link that it opens in a browser."),
    "serve-worker": Command("sdnet.cli.serve_worker", "Offer one of this machine's devices to the cluster."),
    "workers": Command("sdnet.cli.workers", "List the workers with their devices, limits, load and cached models."),
    "stop": Command("sdnet.cli.stop", "End this machine's warm workers, and free their memory."),
    "models": Command("sdnet.cli.models", "List the pulled files and those in --models-dir, with each one's family."),
    "cache": Command("sdnet.cli.cache", "List or free what this machine and each worker keep on disk, by model."),
    "doctor": Command(
        "sdnet.cli.doctor", "Find this machine's drivers, test the kernels and say how to fix what fails."
    ),
    "bench": Command("sdnet.cli.bench", "Measure a worker, with no model file."),
    "key": Command("sdnet.cli.key", "Print the cluster's key, making one if there is none."),
    "join": Command("sdnet.cli.join", "Join this machine's cluster with another device's, by its key."),
    "farm": Command("sdnet.cli.farm", "Draw every row of a job file, over all workers."),
    "pick": Command("sdnet.cli.pick", "Mark a farm's pictures as kept or rejected, or go back to an earlier one."),
    "redo": Command("sdnet.cli.redo", "Draw a farm's rejected pictures again, with new seeds and under their names."),
    "serve": Command("sdnet.cli.serve", "Serve the web page, and A1111's and OpenAI's APIs."),
}
USER_ERROR = 2
BROKEN_PIPE = 141
_PACKAGES = ("sdnet", "sdnet_worker", "sdnet_kernels", "sdnet_proto")


class _CommandParser(argparse.ArgumentParser):
    """Reports a mistake in a line or two, where argparse would bury it under the whole usage text."""

    _hint = ""

    def error(self, message: str) -> NoReturn:
        self.exit(USER_ERROR, f"error: {message}\nSee '{self.prog} --help'.{self._hint}\n")

    def with_values_attached(self, words: Sequence[str]) -> list[str]:
        """argparse takes the text in `-n -ugly` for a flag, unless it is written `-n=-ugly`."""
        attached: list[str] = []
        for word in words:
            action = self._option_string_actions.get(attached[-1]) if attached else None
            is_flag = word.partition("=")[0] in self._option_string_actions or word.startswith("--")
            if action and action.nargs is None and word.startswith("-") and not is_flag:
                attached[-1] += f"={word}"
            else:
                attached.append(word)
        return attached

    def parsed(self, words: Sequence[str]) -> argparse.Namespace:
        args, leftovers = self.parse_known_args(words)
        if leftovers:
            self.refuse(leftovers)
        return args

    def parsed_over(self, words: Sequence[str], defaults: Sequence[str]) -> argparse.Namespace:
        """Parse the typed words over the saved ones.

        The saved options of a picture go to `args.saved`, because one typed option can make several of them invalid.
        """
        from sdnet.cli import saved

        actions = self._option_string_actions

        def dest(word: str) -> str | None:
            action = actions.get(word.partition("=")[0])
            return action.dest if action else None

        typed = set(map(dest, words)) - {"given"}
        kept = [word for word in defaults if dest(word) not in typed]
        of_picture = sum(dest(word) == "given" for word in kept)
        self._hint = f" Some flags come from {saved.path()}." if kept else ""
        args = self.parsed([*kept, *words])
        if of_picture:
            args.saved = args.given[:of_picture]
            args.given = args.given[of_picture:]
        return args

    def refuse(self, leftovers: list[str]) -> NoReturn:
        flag = next((word.partition("=")[0] for word in leftovers if word.startswith("-")), None)
        if flag is None:
            self.error(f"unexpected words: {' '.join(leftovers)[:200]}. Put quotes around text that has spaces.")
        self.error(f"{self.prog} has no option {flag[:80]}.{_suggestion(flag, self._own_flags())}")

    def _own_flags(self) -> list[str]:
        """The flags that --help shows. Those of other tools, which are only reported, would be poor suggestions."""
        return [flag for flag, action in self._option_string_actions.items() if action.help != argparse.SUPPRESS]


class _LogFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        # No name with a line break in it may pose as another message.
        if record.levelno >= logging.WARNING:
            return f"{record.levelname.lower()}: {_indented(text)}"
        return text if "\n" in str(record.msg) or record.exc_info else on_one_line(text)


def _indented(text: str) -> str:
    return text.replace("\n", "\n  ")


def _suggestion(word: str, known: list[str]) -> str:
    import difflib

    close = difflib.get_close_matches(word[:80], known, n=1, cutoff=0.7)
    return f" Did you mean {close[0]}?" if close else ""


def _overview() -> str:
    commands = "\n".join(f"  {name:<14}{command.summary}" for name, command in COMMANDS.items())
    return (
        "usage: sdnet COMMAND [OPTIONS]\n\nStable Diffusion across the devices you already own.\n\n"
        f"{commands}\n\n'sdnet COMMAND --help' lists a command's options. A first picture, with no download:\n"
        '  sdnet generate "a red house at sunset" -m demo\n'
        "A current model:\n"
        "  sdnet pull klein\n"
        '  sdnet generate "a lighthouse at dusk" -m klein'
    )


def _set_up_logging(verbosity: int) -> None:
    """Warnings and INFO always show; -v adds DEBUG, where the reasons for automatic choices go."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_LogFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(logging.DEBUG if verbosity else logging.INFO)


def run_command(name: str, words: Sequence[str]) -> int:
    from sdnet.cli import saved  # imported late, so that `sdnet --help` answers at once

    command = COMMANDS[name]
    module = import_module(command.module)
    # Flags cannot be abbreviated, since a script that relied on that would break when a new flag is added.
    parser = _CommandParser(prog=f"sdnet {name}", description=command.summary, allow_abbrev=False)
    getattr(module, command.add_arguments)(parser)
    if "--verbose" not in parser._option_string_actions:
        parser.add_argument("-v", "--verbose", action="count", default=0, help="log each automatic choice and why")
    if "--models-dir" not in parser._option_string_actions:  # so that an alias may give it to every command
        parser.add_argument("--models-dir", help=argparse.SUPPRESS)
    parser.add_argument("--no-defaults", action="store_true", help=f"ignore the saved defaults, {saved.NAME}")
    words = parser.with_values_attached(words)
    if "--no-defaults" in words or {"-h", "--help"} & set(words):
        args = parser.parsed(words)
    else:
        args = parser.parsed_over(words, saved.words_for(name, list(COMMANDS), parser._option_string_actions))
    args.words = words
    _set_up_logging(args.verbose)
    return int(getattr(module, command.run)(args))


def main(argv: Sequence[str] | None = None) -> int:
    with safe_streams():
        return _main(list(sys.argv[1:] if argv is None else argv))


def _main(words: list[str]) -> int:
    if words[:1] == ["help"]:
        words = [*words[1:2], "--help"]
    if not words or words[0] in ("-h", "--help"):
        print(_overview(), file=sys.stdout if words else sys.stderr)
        return 0 if words else USER_ERROR
    if words[0] in ("-V", "--version"):
        print("sdnet", import_module("sdnet").__version__)
        return 0
    try:
        if words[0] not in COMMANDS:
            hint = _suggestion(words[0], list(COMMANDS)) or " To draw a picture, put 'generate' before it."
            raise SdnetError(f"{words[0][:80]!r} is not a command.{hint} The commands are {', '.join(COMMANDS)}.")
        code = run_command(words[0], words[1:])
        sys.stdout.flush()
        return code
    except BrokenPipeError:
        # The reader, such as `head`, has gone. Without this Python fails again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE
    except (SdnetError, OSError) as error:
        _say(f"error: {_indented(str(error))}")
        return USER_ERROR
    except KeyboardInterrupt:
        _say("\ninterrupted")
        return INTERRUPTED


def _say(text: str) -> None:
    with suppress(OSError):  # The log may be on the disk that is full.
        print(text, file=sys.stderr, flush=True)
