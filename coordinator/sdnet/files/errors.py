"""The error for every file that cannot serve as the model it was given for."""

from pathlib import Path

from sdnet_proto.errors import SdnetError
from sdnet_proto.sizes import format_size


class ModelError(SdnetError):
    """A model file is missing, damaged, of another kind or for another family."""


def damaged(path: Path, why: str) -> ModelError:
    return ModelError(f"{path} is damaged: {why}; download it again")


def truncated(path: Path, size: int, needed: int) -> ModelError:
    return ModelError(
        f"{path} is truncated: it has {format_size(size)} and lacks at least {format_size(needed - size)}; "
        "download it again"
    )


def unreadable(path: Path, problem: OSError) -> ModelError:
    return ModelError(f"cannot read {path}: {problem.strerror or problem}")


def quoted(name: object) -> str:
    """A name from a file, safe to show on a terminal."""
    text = name if isinstance(name, str) else type(name).__name__
    return repr(text if len(text) <= 160 else text[:157] + "...")
