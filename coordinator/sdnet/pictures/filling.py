from sdnet.pictures.masks import fill_masked as fill_masked  # noqa: F401 MOVED
