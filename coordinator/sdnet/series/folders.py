from sdnet.options.folders import folders_in as folders_in  # noqa: F401 MOVED
