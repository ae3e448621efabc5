from sdnet.planning.parts import join_runs as joined  # noqa: F401 MOVED
