"""What `Pipeline.generate` gives back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL.Image import Image

from sdnet import pictures
from sdnet.options import FileName, Options
from sdnet.pictures import Raster
from sdnet.pipeline import notebook
from sdnet.records.record import Record


class Picture:
    """A finished picture, with what it takes to draw it again."""

    def __init__(self, image: Image | Raster, seed: int, parameters: str, record: Record | None) -> None:
        """With no `record`, its files hold nothing but pixels."""
        self._pixels: Image | Raster | Path = image
        self._record = record
        self.seed = seed
        self.parameters = parameters  # as A1111 writes them
        self.path: Path | None = None  # where it was last saved
        self.index = self.subseed = 0
        self.exact_at: tuple[int, ...] = ()  # in patches, the later steps that were exact, such as after a loss
        self.prompt = self.negative_prompt = ""  # with the wildcards as they were drawn
        self.varied: Mapping[str, str] = {}  # by flag, what sets it apart in a grid or a folder

    @property
    def image(self) -> Image:
        """In 8-bit RGB, or in RGBA where it has transparency."""
        pixels = self._loaded()
        return pixels.in_srgb() if isinstance(pixels, Raster) else pixels

    @property
    def raster(self) -> Raster:
        """With the depth and the colour mode that its files get."""
        pixels = self._loaded()
        return pixels if isinstance(pixels, Raster) else Raster.of(pixels)

    def png(self) -> bytes:
        """The file's bytes, with the parameters and the record that `--from` reads."""
        return self.encoded()

    def encoded(self, format: str = "png", *, quality: int | None = None) -> bytes:
        """As `png`, in the format "png", "jpeg" or "webp". The last two take a `quality` from 1 to 100."""
        data = self._encoded(format, quality)
        self._keep_inputs()
        return data

    def for_another_machine(
        self, format: str = "png", *, quality: int | None = None
    ) -> tuple[bytes, dict[tuple[str, str], bytes]]:
        """The file's bytes, and what that machine is to keep for `--from`. This one keeps nothing."""
        private = self._record.private_files() if self._record else {}
        return self._encoded(format, quality), {name: data() for name, data in private.items()}

    def save(self, path: FileName, *, overwrite: bool = True, quality: int | None = None) -> Path:
        """Write it atomically as PNG, JPEG or WebP, by the name's ending. Without `overwrite` a free name is found."""
        quality = Options(quality=quality).quality
        metadata = self._metadata()
        self.path = pictures.save_picture(self._loaded(), path, overwrite=overwrite, quality=quality, **metadata)
        self._keep_inputs()
        return self.path

    def unload(self) -> None:
        """Free its pixels and its inputs, if it was saved. From then on, it is what its file holds."""
        if self.path is not None:
            self._pixels, self._record = self.path.absolute(), None

    def __repr__(self) -> str:
        return f"<Picture with seed {self.seed}{f', saved as {self.path}' if self.path else ''}>"

    def _repr_png_(self) -> bytes:
        """What a notebook shows."""
        return notebook.png_of(self)

    def _encoded(self, format: str, quality: int | None) -> bytes:
        checked = Options(output_format=format, quality=quality)
        pillow_name = str(checked.output_format).upper()
        return pictures.encode_picture(self._loaded(), pillow_name, quality=checked.quality, **self._metadata())

    def _loaded(self) -> Image | Raster:
        return pictures.read_raster(self._pixels) if isinstance(self._pixels, Path) else self._pixels

    def _keep_inputs(self) -> None:
        if self._record:
            self._record.keep_inputs()

    def _metadata(self) -> dict[str, Any]:
        if isinstance(self._pixels, Path):
            return pictures.read_metadata(self._pixels)._asdict()
        return (
            {"parameters": self.parameters, "record": self._record.of(self.seed, self.subseed, self.exact_at)}
            if self._record
            else {}
        )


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

    def __repr__(self) -> str:
        """A notebook stores this text too, and the options may hold megabytes of pictures."""
        first = self.pictures[0]
        more = f" and {len(self.pictures) - 1} more" if len(self.pictures) > 1 else ""
        return f"<Result of {self.seconds:.1f} s: {first!r}{more}>"

    def _repr_mimebundle_(self, **_: object) -> dict[str, str | bytes]:
        """What a notebook shows: the grid, the only picture, or a captioned thumbnail of each."""
        if self.grid or len(self.pictures) == 1:
            return {"image/png": notebook.png_of(self.grid or self.pictures[0])}
        return {"text/html": notebook.thumbnails_of(self.pictures)}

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
