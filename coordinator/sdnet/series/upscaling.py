from sdnet.options.expansion import relevant as relevant  # noqa: F401 MOVED
