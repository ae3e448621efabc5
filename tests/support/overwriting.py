"""Damage that leaves a file's size and modification time as they were."""

import os


def overwrite_unseen(path):
    """Zeros its second half."""
    status, data = path.stat(), path.read_bytes()
    while path.stat().st_ctime_ns == status.st_ctime_ns:  # until the file system's clock has ticked
        path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
