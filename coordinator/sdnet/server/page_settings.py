"""From a gallery picture to the job of the page that draws it again."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from sdnet import pictures
from sdnet.option_parts import LORA_TAG, PromptFile
from sdnet.options import PROMPT_OPTIONS, UPSCALE, UPSCALERS, Control, Lora, Options, option_name
from sdnet.pictures.writing import file_bytes
from sdnet.pipeline.models_folder import ModelsFolder
from sdnet.pipeline.naming import KIND_OF_FLAG, with_absolute_paths
from sdnet.pipeline.prompt_files import embeddings_on_offer, lora_for_tag
from sdnet.pipeline.record import PICTURES
from sdnet.pipeline.reproducing import Lack, nearest_options
from sdnet.sampling import NO_PRESET, SAMPLERS, SCHEDULES
from sdnet.server.page_jobs import FILE_FLAGS, VALUE_FLAGS, JobReader, describe_prompt_file
from sdnet.server.uploads import Uploads
from sdnet.text.dialects import A1111, PLAIN, SDNET, has_a1111_comment
from sdnet_proto.errors import SdnetError

# Blank fields would stand for other values: a random seed, or a preset's steps.
_ALWAYS = ("prompt", "seed", "width", "height", "steps", "cfg-scale", "sampling-method", "scheduler")
_SERVERS_OWN = ("type", "taesd", "clip-l", "clip-g", "conv-direct", "flash-attn")
_FOLDERS = ("models-dir", "lora-model-dir", "embd-dir", "upscalers-dir")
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
    server = reader.base(None)
    folders = {flag: folder for flag in _FOLDERS if (folder := getattr(server, option_name(flag)))}
    options, lacks = nearest_options(path, {}, folders)
    notes = [note for lack in lacks if (note := _note(lack))]

    def name(kind: str, file: Any) -> str:
        if kind == "upscaler" and file in UPSCALERS:
            return str(file)
        if (known := library.name_of(kind, os.fspath(file))) not in library.listing(kind):
            notes.append(f"the {kind} “{known}” that drew this picture is not on this server")
        return known

    def upload(picture: Any, title: str) -> dict[str, Any] | None:
        """None for one that is lacking."""
        if picture is None or isinstance(picture, str):
            return None
        return uploads.add(file_bytes(picture), getattr(picture, "name", "") or title)

    def control(unit: Control) -> dict[str, Any]:
        row: dict[str, Any] = {"model": name("ControlNet", unit.model), "kind": "canny" if unit.canny else ""}
        row |= {"thresholds": unit.canny} if unit.thresholds else {}
        row |= {"image": image} if (image := upload(unit.image, "control picture")) else {}
        return row | {"strength": unit.strength, "start": unit.start, "end": unit.end}

    def lora(each: Lora) -> dict[str, Any]:
        row = {
            "name": name("LoRA", each.path),
            "weight": each.weight,
            "text_weight": each.text_weight,
            "rank": each.rank,
        }
        return {key: value for key, value in row.items() if value is not None}

    job: dict[str, Any] = {}
    if start := upload(options.init_img, "start picture"):
        job["init-img"] = start
    if options.mode == UPSCALE:
        job |= {flag: as_shown(flag, options) for flag in VALUE_FLAGS if flag.startswith(("mode", "upscale"))}
        return {"job": job | {"upscale-model": name("upscaler", options.upscale_model or "Lanczos")}, "notes": notes}

    job["model"] = name("model", options.main_file)
    base = reader.base(job["model"] if job["model"] in library.listing("model") else None)
    job |= {flag: as_shown(flag, options) for flag in _stated(options, base)}
    chosen = base.updated({"clip-vision": options.ip_adapter and library.image_encoder_for(str(options.ip_adapter))})
    for flag, kind in FILE_FLAGS.items():
        file = getattr(options, option_name(flag))
        if flag != "model" and not _same(flag, options, chosen):
            job[flag] = file and name(kind, file)
    others = (flag for flag in _SERVERS_OWN if not _same(flag, options, base))
    notes += [f"--{flag} is not the one that drew this picture, so it may differ" for flag in others]

    own = with_absolute_paths(base).lora
    if with_absolute_paths(options).lora[: len(own)] != own:
        notes.append("this server adds a LoRA of its own, so the picture will differ")
        own = ()
    job["lora"] = list(map(lora, options.lora[len(own) :]))
    job["controls"] = list(map(control, options.controls))
    job["ref-image"] = list(filter(None, (upload(each, "reference picture") for each in options.ref_image)))
    job["ip-adapter-image"] = list(
        filter(None, (upload(each, "IP-Adapter picture") for each in options.ip_adapter_image))
    )
    if start and (mask := upload(options.mask, "mask")):
        job["mask"] = {"file": mask}
    if differing := [each for each in options.prompt_files if not _means_the_same(each, base)]:
        job["prompt-files"] = [
            describe_prompt_file(kind, called, file and name(KIND_OF_FLAG[kind], file))
            for kind, called, file in differing
        ]
    return {"job": job, "notes": notes}


def _note(lack: Lack) -> str | None:
    """A file that is absent gets its note when the form names it."""
    if lack.flag in PICTURES:
        which = f"“{lack.name}”" if lack.name else "a picture"
        return f"this picture was drawn from {which}, which the server has not kept; add it again"
    if lack.namesake:
        return f"the {KIND_OF_FLAG[lack.flag]} “{lack.name}” has changed since it drew this picture, so it will differ"
    return None


def _means_the_same(file: PromptFile, server: Options) -> bool:
    """Whether the server would find this file for the name by itself."""
    found = None
    with suppress(SdnetError):
        found = lora_for_tag(server, file.name) if file.kind == LORA_TAG else embeddings_on_offer(server).get(file.name)
    return (found and os.path.abspath(found)) == (file.path and os.path.abspath(file.path))


def _stated(options: Options, base: Options) -> list[str]:
    flags = [flag for flag in _ALWAYS if as_shown(flag, options) is not None]
    flags += [flag for flag in VALUE_FLAGS if as_shown(flag, options) != as_shown(flag, base)]
    prompts = (getattr(options, name) for name in PROMPT_OPTIONS)
    is_usual = options.prompt_syntax in (SDNET, PLAIN) or (
        options.prompt_syntax == A1111 and not has_a1111_comment(*prompts)
    )
    if is_usual and not base.prompt_syntax:  # a record states the model's own
        flags.remove("prompt-syntax")
    if options.preset == NO_PRESET and not (base.preset or options.llm or options.ref_image):
        flags.remove("preset")  # the form states all that one could set
    flags += ["subseed"] if options.subseed_strength else []
    if options.hires:  # its scale is the form's switch
        return [*(flag for flag in flags if flag != "hires"), "hires-scale"]
    return [flag for flag in flags if not flag.startswith("hires-")]


def _same(flag: str, options: Options, base: Options) -> bool:
    one, other = (getattr(each, option_name(flag)) for each in (options, base))
    return one == other or bool(one and other and os.path.abspath(one) == os.path.abspath(other))
