"""From a job of the page to `Options`. It has sdnet's flags, but names files by the library and pictures by upload."""

from __future__ import annotations

from functools import cache
from typing import Any, Literal

from PIL import Image, ImageOps
from pydantic import BaseModel, ConfigDict, Field

from sdnet import pictures
from sdnet.option_parts import MAX_PROMPT_FILES, PROMPT_FILE_KINDS, NamedPicture, PromptFile
from sdnet.options import MAX_CONTROLS, MAX_LORAS, MAX_REFERENCES, UPSCALERS, Control, Lora, OptionError, Options
from sdnet.pipeline.naming import KIND_OF_FLAG
from sdnet.server.gallery import NotFound
from sdnet.server.page_masks import Stroke, check_area, paint
from sdnet.server.settings import Settings
from sdnet.server.uploads import Uploads
from sdnet.server.varying import check_axes
from sdnet.values import shown
from sdnet_proto.errors import SdnetError

# The rest are for whoever starts the server: paths, placement, precision and kernels.
VALUE_FLAGS = (
    *("mode", "prompt", "negative-prompt", "clip-skip", "vary", "prediction", "vae-tiling", "width", "height"),
    *("seed", "subseed", "subseed-strength", "batch-count", "rng"),
    *("preset", "steps", "cfg-scale", "sampling-method", "scheduler", "eta", "flow-shift"),
    *("strength", "mask-blur", "mask-fill", "only-masked", "only-masked-padding", "ip-adapter-strength"),
    *("tiled", "tile-size", "tile-overlap", "upscale-repeats", "upscale-scale", "upscale-tile-size"),
    *("hires", "hires-scale", "hires-width", "hires-height", "hires-steps", "hires-denoising-strength"),
    *("hires-cfg-scale", "hires-sampling-method", "hires-scheduler", "hires-sigmas"),
    *("hires-prompt", "hires-negative-prompt", "prompt-syntax", "emphasis", "pad-prompts"),
    *("sampler-rng", "eta-noise-seed-delta", "sigmas", "discard-penultimate-sigma", "sgm-noise-multiplier"),
)
# With their kinds in the library.
FILE_FLAGS = {
    "model": "model",
    "vae": "VAE",
    "llm": "text encoder",
    "llm-vision": "text encoder",
    "ip-adapter": "IP-Adapter",
    "clip-vision": "image encoder",
    "upscale-model": "upscaler",
    "hires-upscaler": "upscaler",
}
_Number = str | float  # as typed; `Options` reads it, and says what is wrong


class Uploaded(BaseModel):
    id: str
    name: str = Field("a picture", max_length=1000)


class Mask(BaseModel):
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
    kind: Literal["", "canny", "invert"] = ""
    thresholds: str | None = None  # Canny's, as LOW:HIGH
    strength: _Number = 1.0
    start: _Number = 0.0
    end: _Number = 1.0


class PageJob(BaseModel):
    """Its other keys are `VALUE_FLAGS` and `FILE_FLAGS`. One left out is the server's default, and null is sdnet's."""

    model_config = ConfigDict(extra="allow", alias_generator=lambda name: name.replace("_", "-"))

    init_img: Uploaded | None = None
    mask: Mask | None = None
    ref_image: list[Uploaded] = []
    ip_adapter_image: list[Uploaded] = []
    lora: list[LoraRow] = Field([], max_length=MAX_LORAS)  # beside the server's own
    controls: list[ControlRow] = Field([], max_length=MAX_CONTROLS)
    prompt_files: list[str] = Field([], max_length=MAX_PROMPT_FILES)  # each as `describe_prompt_file` writes it


def describe_prompt_file(kind: str, name: str, file: str | None) -> str:
    """The page shows this as it is, among the settings that have no field. `file` is a name in the library."""
    return f"{kind} {name} is {file}" if file else f"{kind} {name} is ignored"


class JobReader:
    """For one request. Its jobs share the listings, uploads and masks, so that many jobs cost little more than one."""

    def __init__(self, settings: Settings, uploads: Uploads) -> None:
        self._settings = settings.for_request()
        self.library = self._settings.library
        self._read = cache(lambda id, name: NamedPicture(uploads.path(id, name).read_bytes(), name))
        self._masks: dict[tuple[str, str], bytes] = {}
        self._strokes: list[Stroke] = []  # of all its masks

    def options(self, job: PageJob) -> Options:
        given = dict(job.model_extra or {})
        if unknown := [flag for flag in given if flag not in VALUE_FLAGS and flag not in FILE_FLAGS]:
            raise OptionError(f"the page cannot set {shown(unknown[0])}")
        check_axes(given.get("vary"))
        base = self.base(given.pop("model", None))
        given |= {flag: self._file(flag, given[flag]) for flag in FILE_FLAGS if given.get(flag) is not None}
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
        return base.updated(given | self._adapter(job, given, base))

    def base(self, model: object) -> Options:
        """The server's defaults for a model, with the files that go with it."""
        if model:
            self._file("model", model)
        return self._settings.overridden({"sd_model_checkpoint": model})

    def _file(self, flag: str, name: object, kind: str = "") -> str:
        kind = kind or FILE_FLAGS[flag]
        try:
            return str(name) if kind == "upscaler" and name in UPSCALERS else self.library.find(kind, str(name))
        except SdnetError as problem:
            raise OptionError(f"--{flag}: {problem}") from None

    def _adapter(self, job: PageJob, given: dict[str, Any], base: Options) -> dict[str, Any]:
        if not job.ip_adapter_image:
            return {"ip-adapter": None, "clip-vision": None}
        if not (adapter := given.get("ip-adapter") or base.ip_adapter):
            missing = "" if self.library.listing("IP-Adapter") else "; the server's ipadapter folder has none"
            raise OptionError(f"--ip-adapter: these pictures need an IP-Adapter{missing}")
        if "clip-vision" in given or (base.clip_vision and adapter == base.ip_adapter):
            return {}
        if not (encoder := self.library.image_encoder_for(str(adapter))):
            raise OptionError("--ip-adapter: the server's clip_vision folder has no image encoder that suits it")
        return {"clip-vision": encoder}

    def _bytes(self, picture: Uploaded, flag: str) -> bytes:
        try:
            return self._read(picture.id, picture.name)
        except NotFound as problem:
            raise OptionError(f"--{flag}: {problem}") from None

    def _several(self, given: list[Uploaded], flag: str) -> list[bytes]:
        if len(given) > MAX_REFERENCES:
            raise OptionError(f"--{flag}: there may be {MAX_REFERENCES} of these pictures, not {len(given)}")
        return [self._bytes(each, flag) for each in given]

    def _mask(self, mask: Mask, start: Uploaded | None) -> bytes:
        if start is None:
            raise OptionError("--mask needs --init-img")
        key = start.id, mask.model_dump_json()
        if key not in self._masks:
            self._strokes += mask.strokes
            check_area(self._strokes)
            self._masks[key] = self._painted(mask, start)
        return self._masks[key]

    def _painted(self, mask: Mask, start: Uploaded) -> bytes:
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
        return PromptFile(kind, name, None if file == "ignored" else self._file("prompt", file, KIND_OF_FLAG[kind]))

    def _control(self, row: ControlRow) -> Control:
        image = row.image and self._bytes(row.image, "control-image")
        if row.kind == "invert":
            if not image:
                raise OptionError("--control-image: black lines on white need a picture of their own")
            image = pictures.encode_picture(ImageOps.invert(pictures.read_picture(image)))
        model = self._file("control-net", row.model, "ControlNet")
        canny: bool | str = row.kind == "canny"
        if canny and row.thresholds:
            canny = row.thresholds.replace(" ", "")
            if ":" not in canny:
                raise OptionError(f"--canny: the thresholds must be like 100:200, not {shown(row.thresholds)}")
        return Control(model, image, row.strength, row.start, row.end, canny)  # type: ignore[arg-type]
