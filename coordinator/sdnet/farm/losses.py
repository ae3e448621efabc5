from sdnet.words import listed as listed  # noqa: F401 MOVED
