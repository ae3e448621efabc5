"""What `Pipeline.generate` gives back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL.Image import Image

from sdnet import pictures
from sdnet.options import FileName, Options


class Picture:
    """A finished picture, with what it takes to draw it again."""

    def __init__(self, image: Image, seed: int, parameters: str, record: Callable[[], dict[str, Any]] | None) -> None:
        """With no `record`, its files hold nothing but pixels."""
        self._pixels: Image | Path = image
        self._record = record
        self.seed = seed
        self.parameters = parameters  # as A1111 writes them
        self.path: Path | None = None  # where it was last saved
        self.index = self.subseed = 0
        self.prompt = self.negative_prompt = ""  # with the wildcards as they were drawn
        self.varied: Mapping[str, str] = {}  # by flag, what sets it apart in a grid or a folder

    @property
    def image(self) -> Image:
        """In RGB, or in RGBA where the model drew transparency."""
        return pictures.read_picture(self._pixels, alpha=True) if isinstance(self._pixels, Path) else self._pixels

    def png(self) -> bytes:
        """The file's bytes, with the parameters and all that `--from` needs."""
        return pictures.encode_picture(self.image, **self._metadata())

    def save(self, path: FileName, *, overwrite: bool = True) -> Path:
        """Write it atomically as PNG, JPEG or WebP, by the name's ending. Without `overwrite` a free name is found."""
        self.path = pictures.save_picture(self.image, path, overwrite=overwrite, **self._metadata())
        return self.path

    def unload(self) -> None:
        """Free the pixels if they were saved without loss. `image` then reads the file."""
        if self.path is not None and self.path.suffix.lower() == ".png":
            self._pixels = self.path.absolute()

    def _metadata(self) -> dict[str, Any]:
        return {"parameters": self.parameters, "record": self._record()} if self._record else {}


@dataclass(frozen=True)
class Result:
    pictures: tuple[Picture, ...]
    options: Options  # with every default filled in, and a random seed drawn
    step_seconds: tuple[float, ...]  # of every step of every picture, without uploading and loading
    decode_seconds: float  # summed over the batch
    seconds: float
    statistics: dict[str, Any]  # plan, bytes_sent, bytes_received, weight_bytes_sent, failovers and workers
    grid: Picture | None = None  # of all the pictures, with `vary`
    stage_seconds: Mapping[str, float] = field(default_factory=dict)  # stages on different workers may overlap

    @property
    def image(self) -> Image:
        """The first picture."""
        return self.pictures[0].image

    def report(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {
            "images": [str(picture.path) for picture in self.pictures if picture.path],
            **({"grid": str(self.grid.path)} if self.grid and self.grid.path else {}),
            "seed": self.options.seed,
            "step_seconds": [round(seconds, 6) for seconds in self.step_seconds],
            "decode_seconds": round(self.decode_seconds, 6),
            "stage_seconds": {stage: round(seconds, 6) for stage, seconds in self.stage_seconds.items()},
            "seconds": round(self.seconds, 6),
            **self.statistics,
        }
