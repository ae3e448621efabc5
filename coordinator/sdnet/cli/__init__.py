"""The `sdnet` command: one module for each subcommand."""
