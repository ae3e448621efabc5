from sdnet.files.integrity import remembered_sha256 as remembered_sha256  # noqa: F401 MOVED
