"""The error for a model file that cannot be used, and the messages that several readers share."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from sdnet_proto.errors import Cancelled, SdnetError
from sdnet_proto.sizes import format_size


class ModelError(SdnetError):
    """A model file is missing, damaged, of another kind or for another family."""


@contextmanager
def about_option(field: str) -> Iterator[None]:
    """Mark `field` as the option at fault in any error from the block that does not name one itself."""
    try:
        yield
    except SdnetError as error:
        if not error.problem.field and not isinstance(error, Cancelled):
            error.problem = replace(error.problem, field=field)
        raise


def damaged(path: Path, why: str) -> ModelError:
    return ModelError(f"{path} is damaged: {why}", remedy="download it again")


def truncated(path: Path, size: int, needed: int) -> ModelError:
    return ModelError(
        f"{path} is truncated: it has {format_size(size)} and lacks at least {format_size(needed - size)}",
        remedy="download it again",
    )


def unreadable(path: Path, problem: OSError) -> ModelError:
    return ModelError(f"cannot read {path}: {problem.strerror or problem}")


def quoted(name: object) -> str:
    """Quote a name that came from a file, so that it is short and safe to show on a terminal."""
    text = name if isinstance(name, str) else type(name).__name__
    return repr(text if len(text) <= 160 else text[:157] + "...")
