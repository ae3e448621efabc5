from sdnet.pipeline.sizes import scaled as scaled  # noqa: F401 MOVED
