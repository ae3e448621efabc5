"""Reads a job of the page into `Options`.

The job has sdnet's flags, but it names files as the models folder lists them and pictures by their uploads. Its mask
comes as the brush's strokes, which are drawn here at the picture's full size.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import Annotated, Any, Literal

from PIL import Image, ImageDraw, ImageOps
from pydantic import BaseModel, ConfigDict, Field

from sdnet import pictures
from sdnet.options import (
    FIELDS,
    FILE_KIND_OF,
    MAX_CONTROLS,
    MAX_IP_ADAPTERS,
    MAX_LORAS,
    MAX_PROMPT_FILES,
    MAX_REFERENCES,
    PROMPT_FILE_KINDS,
    UPSCALERS,
    Control,
    FieldKind,
    Lora,
    NamedPicture,
    OptionError,
    Options,
    PromptFile,
    option_name,
)
from sdnet.options import Field as OptionField
from sdnet.options.expansion import random_seed, varied_options
from sdnet.options.values import shown
from sdnet.server.limits import check_axes
from sdnet.server.messages import blaming
from sdnet.server.settings import Settings, image_encoders_for
from sdnet.server.uploads import Uploads

MAX_PAINTED_PIXELS = 20_000_000_000  # counting each as often as it is painted over: some seconds of work
_Coordinate = Annotated[float, Field(ge=-1e7, le=1e7)]  # a stroke may leave the picture
_Number = str | float  # as typed; `Options` reads it, and says what is wrong


class Stroke(BaseModel):
    """A stroke of the brush, in the pixels of the upright picture, with (0, 0) at its corner."""

    erase: bool = False
    width: float = Field(gt=0, le=1e5)
    points: list[tuple[_Coordinate, _Coordinate]] = Field(min_length=1)

    @property
    def area(self) -> float:
        length = sum(math.dist(*ends) for ends in pairwise(self.points))
        return (length + len(self.points) * self.width) * max(self.width, 16)


def check_area(strokes: Sequence[Stroke]) -> None:
    if sum(stroke.area for stroke in strokes) > MAX_PAINTED_PIXELS:
        raise OptionError("the mask has too many strokes", field="mask", remedy="clear it, and paint it with fewer")


def paint(mask: Image.Image, strokes: Sequence[Stroke]) -> None:
    draw = ImageDraw.Draw(mask)
    for stroke in strokes:
        ink = 0 if stroke.erase else 255
        radius = max(stroke.width - 1, 0) / 2
        points = [(round(x - 0.5), round(y - 0.5)) for x, y in stroke.points]  # Pillow counts from a pixel's centre
        draw.line(points, ink, max(round(stroke.width), 1))
        for x, y in points:
            draw.ellipse((round(x - radius), round(y - radius), round(x + radius), round(y + radius)), ink)
            draw.point((x, y), ink)


class Uploaded(BaseModel):
    id: str
    name: str = Field("a picture", max_length=1000)


class PaintedMask(BaseModel):
    file: Uploaded | None = None
    strokes: list[Stroke] = []


class LoraRow(BaseModel):
    name: str
    weight: _Number = 1.0
    text_weight: _Number | None = None  # None is the same as `weight`
    rank: str | int | None = None


class ControlRow(BaseModel):
    model: str
    image: Uploaded | None = None  # None follows the picture that is redrawn
    kind: Literal["", "none", "pose", "depth", "lineart", "canny", "invert"] = ""  # empty is automatic
    type: str = ""  # a Union ControlNet's
    thresholds: str | None = None  # Canny's, as LOW:HIGH
    strength: _Number = 1.0
    start: _Number = 0.0
    end: _Number = 1.0


class PageJob(BaseModel):
    """Its other keys are `VALUE_FLAGS` and `FILE_FLAGS`. A missing key is the server's default; null is sdnet's."""

    model_config = ConfigDict(extra="allow", alias_generator=lambda name: name.replace("_", "-"))

    init_img: Uploaded | None = None
    mask: PaintedMask | None = None
    ref_image: list[Uploaded] = []
    ip_adapter_image: list[Uploaded] = []
    lora: list[LoraRow] = Field([], max_length=MAX_LORAS)  # beside the server's own
    controls: list[ControlRow] = Field([], max_length=MAX_CONTROLS)
    prompt_files: list[str] = Field([], max_length=MAX_PROMPT_FILES)  # each as `describe_prompt_file` writes it


def _extra_fields(*kinds: FieldKind) -> list[OptionField]:
    """Return the options of these kinds that a page may set, and that have no structure of their own in `PageJob`."""
    return [
        field
        for field in FIELDS.values()
        if field.kind in kinds
        and not (field.server_only or field.is_control_column or field.name in PageJob.model_fields)
    ]


VALUE_FLAGS = [field.flag for field in _extra_fields(FieldKind.VALUE, FieldKind.PROMPT)]
FILE_FLAGS = {field.flag: field.file_kind for field in _extra_fields(FieldKind.MODEL_FILE)}


def describe_prompt_file(kind: str, name: str, file: str | None) -> str:
    """The page shows this as it is, among the settings that have no field. `file` is a name in the library."""
    return f"{kind} {name} is {file}" if file else f"{kind} {name} is ignored"


class JobReader:
    """Reads the jobs of one request. They share listings, uploads and masks, so many cost little more than one."""

    def __init__(self, settings: Settings, uploads: Uploads) -> None:
        self._settings = settings.for_request()
        self.library = self._settings.library
        self._read = cache(lambda id, name: NamedPicture(uploads.path(id, name).read_bytes(), name))
        self._masks: dict[tuple[str, str], bytes] = {}
        self._strokes: list[Stroke] = []  # of all its masks
        self._seed = random_seed()  # for the jobs that give none
        self._subseed = random_seed()

    def options(self, job: PageJob) -> Options:
        given = dict(job.model_extra or {})
        if unknown := [flag for flag in given if flag not in VALUE_FLAGS and flag not in FILE_FLAGS]:
            raise OptionError(f"the page cannot set {shown(unknown[0])}")
        check_axes(given.get("vary"))
        base = self.base(given.pop("model", None))
        given |= {flag: self._files(flag, given[flag]) for flag in FILE_FLAGS if given.get(flag) is not None}
        given.setdefault("hires", base.hires or "hires-scale" in given)  # tiles use its upscaler without it
        given |= {
            "init-img": job.init_img and self._bytes(job.init_img, "init-img"),
            "mask": job.mask and self._mask(job.mask, job.init_img),
            "ref-image": self._several(job.ref_image, "ref-image"),
            "ip-adapter-image": self._several(job.ip_adapter_image, "ip-adapter-image"),
            "lora": [*base.lora, *map(self._lora, job.lora)],
            "controls": list(map(self._control, job.controls)),
            "prompt-files": [*base.prompt_files, *map(self._prompt_file, job.prompt_files)],
        }
        options = base.updated({"seed": self._seed} | given | self._adapters(job, given, base))
        is_varied = options.subseed_strength or "subseed-strength" in varied_options(options)
        return replace(options, subseed=self._subseed) if is_varied and "subseed" not in given else options

    def base(self, model: object) -> Options:
        """Return the server's defaults for a model, with the files that go with it."""
        if model:
            self._file("model", model)
        return self._settings.overridden({"sd_model_checkpoint": model})

    def _file(self, flag: str, name: object, kind: str = "") -> str:
        kind = kind or FILE_FLAGS[flag]
        if kind == "upscaler" and name in UPSCALERS:
            return str(name)
        with blaming(option_name(flag)):
            return self.library.find(kind, str(name))

    def _files(self, flag: str, names: object) -> str | list[str]:
        if isinstance(names, list) and FIELDS[option_name(flag)].repeats:
            return [self._file(flag, name) for name in names[: MAX_IP_ADAPTERS + 1]]  # `Options` refuses too many
        return self._file(flag, names)

    def _adapters(self, job: PageJob, given: dict[str, Any], base: Options) -> dict[str, Any]:
        if not job.ip_adapter_image:
            return {"ip-adapter": None, "clip-vision": None}
        if not (adapters := base.updated({"ip-adapter": given.get("ip-adapter") or base.ip_adapter}).ip_adapter):
            missing = "" if self.library.listing("IP-Adapter") else ", and the server's ipadapter folder has none"
            raise OptionError(f"these pictures need an IP-Adapter{missing}", field="ip_adapter")
        if "clip-vision" in given or (base.clip_vision and adapters == base.ip_adapter):
            return {}
        return {"clip-vision": image_encoders_for(adapters, self.library)}

    def _bytes(self, picture: Uploaded, flag: str) -> bytes:
        with blaming(option_name(flag)):
            return self._read(picture.id, picture.name)

    def _several(self, given: list[Uploaded], flag: str) -> list[bytes]:
        if len(given) > MAX_REFERENCES:
            raise OptionError(
                f"there may be {MAX_REFERENCES} of these pictures, not {len(given)}", field=option_name(flag)
            )
        return [self._bytes(each, flag) for each in given]

    def _mask(self, mask: PaintedMask, start: Uploaded | None) -> bytes:
        if start is None:
            raise OptionError("a mask needs a start picture", field="mask")
        key = start.id, mask.model_dump_json()
        if key not in self._masks:
            self._strokes += mask.strokes
            check_area(self._strokes)
            self._masks[key] = self._painted(mask, start)
        return self._masks[key]

    def _painted(self, mask: PaintedMask, start: Uploaded) -> bytes:
        file = mask.file and self._bytes(mask.file, "mask")
        if file and not mask.strokes:
            return file
        picture = pictures.read_picture(self._bytes(start, "init-img"), alpha=True)
        painted = pictures.read_mask(file, picture=picture) if file else Image.new("L", picture.size)
        painted = painted.resize(picture.size, Image.Resampling.BILINEAR)
        paint(painted, mask.strokes)
        return pictures.encode_picture(painted)

    def _lora(self, row: LoraRow) -> Lora:
        return Lora(self._file("lora", row.name, "LoRA"), row.weight, row.text_weight, row.rank)  # type: ignore[arg-type]

    def _prompt_file(self, described: str) -> PromptFile:
        kind, _, rest = described.partition(" ")
        name, _, file = rest.rpartition(" is ")
        if kind not in PROMPT_FILE_KINDS or not name:
            raise OptionError(f"the page cannot set {shown(described)}")
        return PromptFile(kind, name, None if file == "ignored" else self._file("prompt", file, FILE_KIND_OF[kind]))

    def _control(self, row: ControlRow) -> Control:
        image = row.image and self._bytes(row.image, "control-image")
        if row.kind == "invert":
            if not image:
                raise OptionError(
                    "a ControlNet needs a picture of its own for black lines on white", field="control_image"
                )
            image = pictures.encode_picture(ImageOps.invert(pictures.read_picture(image)))
        model = self._file("control-net", row.model, "ControlNet")
        canny: bool | str = row.kind == "canny"
        if canny and row.thresholds:
            canny = row.thresholds.replace(" ", "")
            if ":" not in canny:
                raise OptionError(f"the thresholds must be like 100:200, not {shown(row.thresholds)}", field="canny")
        preprocess = {"": "auto", "invert": "none"}.get(row.kind, row.kind)
        settings = row.strength, row.start, row.end, canny, preprocess, row.type or "auto"
        return Control(model, image, *settings)  # type: ignore[arg-type]
