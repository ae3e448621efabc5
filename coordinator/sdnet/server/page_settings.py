"""From a gallery picture to the job of the page that draws it again."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from sdnet import pictures
from sdnet.options import UPSCALE, UPSCALERS, Control, Options, option_name
from sdnet.pipeline.models_folder import ModelsFolder
from sdnet.pipeline.reproducing import options_from_picture
from sdnet.sampling import SAMPLERS, SCHEDULES
from sdnet.server.page_jobs import FILE_FLAGS, VALUE_FLAGS, JobReader
from sdnet.server.uploads import Uploads
from sdnet.text.dialects import A1111, PLAIN
from sdnet_proto.errors import SdnetError

# Blank fields would stand for other values: a random seed, or a preset's steps.
_ALWAYS = ("prompt", "seed", "width", "height", "steps", "cfg-scale", "sampling-method", "scheduler")
_SERVERS_OWN = ("type", "taesd", "clip-l", "clip-g", "conv-direct", "flash-attn")
_LABELS: dict[str, Any] = {"sampling-method": SAMPLERS, "scheduler": SCHEDULES}


def as_shown(flag: str, options: Options) -> Any:
    """A value as the form holds it. Seeds are text, because they can be too large for a JavaScript number."""
    value = getattr(options, option_name(flag))
    if value in _LABELS.get(flag, ()):
        return _LABELS[flag][value].label
    return str(value) if flag in ("seed", "subseed") else value


def job_of_picture(path: Path, reader: JobReader, library: ModelsFolder, uploads: Uploads) -> dict[str, Any]:
    """The job, and notes on whatever would keep it from giving the same pixels."""
    if pictures.read_metadata(path).record is None:
        raise SdnetError("this picture was saved without its settings")
    options, notes = options_from_picture(path), []

    def name(kind: str, file: Any) -> str:
        if kind == "upscaler" and file in UPSCALERS:
            return str(file)
        if (known := library.name_of(kind, os.fspath(file))) not in library.listing(kind):
            notes.append(f"the {kind} “{known}” that drew this picture is not on this server")
        return known

    def upload(picture: Any, title: str) -> dict[str, Any]:
        return uploads.add(picture if isinstance(picture, bytes) else pictures.encode_picture(picture), title)

    def control(unit: Control) -> dict[str, Any]:
        row: dict[str, Any] = {"model": name("ControlNet", unit.model), "kind": "canny" if unit.canny else ""}
        if unit.thresholds:
            notes.append("the page finds edges with other thresholds than this picture's, so it may differ")
        row |= {"image": upload(unit.image, "control picture")} if unit.image else {}
        return row | {"strength": unit.strength, "start": unit.start, "end": unit.end}

    job: dict[str, Any] = {}
    if options.init_img:
        job["init-img"] = upload(options.init_img, "start picture")
    if options.mode == UPSCALE:
        job |= {flag: as_shown(flag, options) for flag in VALUE_FLAGS if flag.startswith(("mode", "upscale"))}
        return {"job": job | {"upscale-model": name("upscaler", options.upscale_model or "Lanczos")}, "notes": notes}

    job["model"] = name("model", options.main_file)
    base = reader.base(None if notes else job["model"])
    job |= {flag: as_shown(flag, options) for flag in _stated(options, base)}
    chosen = base.updated({"clip-vision": options.ip_adapter and library.image_encoder_for(str(options.ip_adapter))})
    for flag, kind in FILE_FLAGS.items():
        file = getattr(options, option_name(flag))
        if flag != "model" and not _same(flag, options, chosen):
            job[flag] = file and name(kind, file)
    others = (flag for flag in _SERVERS_OWN if not _same(flag, options, base))
    notes += [f"--{flag} is not the one that drew this picture, so it may differ" for flag in others]

    own = [(os.path.abspath(lora.path), lora.weight) for lora in base.lora]
    if [(os.path.abspath(lora.path), lora.weight) for lora in options.lora[: len(own)]] != own:
        notes.append("this server adds a LoRA of its own, so the picture will differ")
        own = []
    if any(lora.text_weight is not None or lora.rank for lora in options.lora[len(own) :]):
        notes.append("the page gives a LoRA one weight, so the picture will differ; a tag in the prompt takes more")
    job["lora"] = [{"name": name("LoRA", lora.path), "weight": lora.weight} for lora in options.lora[len(own) :]]
    job["controls"] = list(map(control, options.controls))
    job["ref-image"] = [upload(each, "reference picture") for each in options.ref_image]
    job["ip-adapter-image"] = [upload(each, "IP-Adapter picture") for each in options.ip_adapter_image]
    job |= {"mask": {"file": upload(options.mask, "mask")}} if options.mask else {}
    return {"job": job, "notes": notes}


def _stated(options: Options, base: Options) -> list[str]:
    flags = [flag for flag in _ALWAYS if as_shown(flag, options) is not None]
    flags += [flag for flag in VALUE_FLAGS if as_shown(flag, options) != as_shown(flag, base)]
    if options.prompt_syntax in (A1111, PLAIN) and not base.prompt_syntax:  # a record states the model's own
        flags.remove("prompt-syntax")
    flags += ["subseed"] if options.subseed_strength else []
    if options.hires:  # its scale is the form's switch
        return [*(flag for flag in flags if flag != "hires"), "hires-scale"]
    return [flag for flag in flags if not flag.startswith("hires-")]


def _same(flag: str, options: Options, base: Options) -> bool:
    one, other = (getattr(each, option_name(flag)) for each in (options, base))
    return one == other or bool(one and other and os.path.abspath(one) == os.path.abspath(other))
