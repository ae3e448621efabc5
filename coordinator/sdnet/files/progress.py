"""How long work on files is reported."""

from collections.abc import Callable

# Called with what is being done ("hashing model.safetensors"), the bytes done and the bytes in all. The last call for
# a task has the two equal. It runs in the caller's thread, and an exception from it stops the work.
Progress = Callable[[str, int, int], None]


def silent(task: str, done: int, total: int) -> None:
    """The progress of a caller that shows none."""
