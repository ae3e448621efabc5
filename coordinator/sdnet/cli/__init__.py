"""The `sdnet` command: `main.py` lists its subcommands and their modules."""
