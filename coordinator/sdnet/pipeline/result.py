"""What `Pipeline.generate` gives back."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL.Image import Image

if TYPE_CHECKING:
    from sdnet.options import Options


class Picture:
    image: Image  # RGB
    seed: int
    parameters: str  # as A1111 writes them
    path: Path | None  # where it was saved, if `Options.output` was given

    def png(self) -> bytes:
        """The file's bytes, with the parameters and all that `--from` needs."""
        raise NotImplementedError

    def save(self, path: str | Path) -> Path:
        """Write it atomically, in the format that the name's ending asks for."""
        raise NotImplementedError


@dataclass(frozen=True)
class Result:
    pictures: tuple[Picture, ...]
    options: Options  # with every default filled in, and a random seed drawn
    step_seconds: tuple[float, ...]  # of every step of every picture
    decode_seconds: float  # summed over the batch
    seconds: float
    statistics: dict[str, Any]  # plan, bytes_sent, bytes_received, weight_bytes_sent, failovers and workers

    @property
    def image(self) -> Image:
        """The first picture."""
        return self.pictures[0].image

    def report(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {
            "images": [str(picture.path) for picture in self.pictures if picture.path],
            "seed": self.options.seed,
            "step_seconds": [round(seconds, 6) for seconds in self.step_seconds],
            "decode_seconds": round(self.decode_seconds, 6),
            "seconds": round(self.seconds, 6),
            **self.statistics,
        }
