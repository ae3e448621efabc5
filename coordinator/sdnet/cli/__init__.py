"""The `sdnet` command: `main.py` lists its subcommands and their modules."""

INTERRUPTED = 130  # the exit code after Ctrl-C
