from sdnet.cli.progress import LINE_SECONDS as LINE_SECONDS  # noqa: F401 MOVED
