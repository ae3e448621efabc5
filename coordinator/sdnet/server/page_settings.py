"""Turns a gallery picture's record into the job of the page that draws it again, for "Use settings"."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from sdnet.context import Context, warn
from sdnet.lookup.detectors import find_detector
from sdnet.lookup.files import with_absolute_paths
from sdnet.lookup.prompt_files import embeddings_on_offer, lora_for_tag
from sdnet.options import (
    FIELDS,
    FILE_KIND_OF,
    LORA_TAG,
    PROMPT_OPTIONS,
    UPSCALE,
    UPSCALERS,
    Control,
    FieldKind,
    Lora,
    Options,
    PromptFile,
    Scope,
    field_names,
    files_of,
    flag_of,
    option_name,
)
from sdnet.options.fields import DETECTORS, REPAIR
from sdnet.pictures import PictureError
from sdnet.pictures.writing import file_bytes
from sdnet.records.from_image import Lack, nearest_options
from sdnet.sampling import NO_PRESET, SAMPLERS, SCHEDULES
from sdnet.server.page_jobs import FILE_FLAGS, VALUE_FLAGS, JobReader, describe_prompt_file
from sdnet.server.settings import image_encoders_for
from sdnet.server.uploads import Uploads
from sdnet.text.dialects import A1111, PLAIN, SDNET, has_a1111_comment
from sdnet_proto.errors import Flag, Problem, SdnetError

# Blank fields would stand for other values: a random seed, or a preset's steps.
_ALWAYS = ("prompt", "seed", "width", "height", "steps", "cfg-scale", "sampling-method", "scheduler")
# These options change the pixels, but only whoever starts the server can set them. The model is compared by its name.
_SERVERS_OWN = [
    name
    for name, field in FIELDS.items()
    if field.server_only and field.scope is Scope.PICTURE and field.file_kind != "model"
]
_DETECTORS = [name for name, field in FIELDS.items() if field.group == DETECTORS.title]
_LABELS: dict[str, Any] = {"sampling-method": SAMPLERS, "scheduler": SCHEDULES}


def as_shown(flag: str, options: Options) -> Any:
    """Return a value as the form holds it. Seeds are text, because they can be too large for a JavaScript number."""
    value = getattr(options, option_name(flag))
    if FIELDS[option_name(flag)].bare_if_single and len(value) == 1:
        return value[0]
    if value in _LABELS.get(flag, ()):
        return _LABELS[flag][value].label
    return str(value) if flag in ("seed", "subseed") else value


def named_files(options: Options, name: str) -> list[str]:
    """Return the files of an option, which may hold one, several or none."""
    value = getattr(options, name) or ()
    return [os.fspath(file) for file in (value if isinstance(value, tuple) else [value])]


def job_of_picture(path: Path, reader: JobReader, uploads: Uploads) -> tuple[dict[str, Any], list[Problem]]:
    """Return the job, and warnings about whatever would keep it from giving the same pixels."""
    base = reader.base(None)
    folders = {flag_of(name): folder for name, folder in files_of(base, FieldKind.FOLDER)}
    with Context().active() as context:  # Its warnings say what sdnet cannot follow of another tool's settings.
        try:
            options, lacks = nearest_options(path, {}, folders)
        except PictureError as error:
            if error.problem.field != "model":
                raise
            warn(*error.problem.cause, ", which is not on this server")
            options, lacks = nearest_options(path, {"model": base.main_file}, folders)
    writer = _JobWriter(reader, uploads)
    for lack in lacks:
        writer.note_lack(lack)
    return writer.job(options), [*context.warnings, *writer.notes]


class _JobWriter:
    """Does the reverse of `JobReader`. Files get their names in the models folder, and pictures become uploads."""

    def __init__(self, reader: JobReader, uploads: Uploads) -> None:
        self.notes: list[Problem] = []
        self._reader = reader
        self._library = reader.library
        self._uploads = uploads

    def note_lack(self, lack: Lack) -> None:
        """A model file that is absent gets its note later, when the form names it."""
        name = lack.flag.replace("-", "_")
        if name in field_names(FieldKind.PICTURE):
            which = f"“{lack.name}”" if lack.name else "a picture"
            self._note(f"this picture was drawn from {which}, which the server has not kept; add it again")
        elif lack.namesake:
            kind = FILE_KIND_OF.get(name) or FILE_KIND_OF[lack.flag]
            self._note(f"the {kind} “{lack.name}” has changed since it drew this picture, so it will differ")

    def job(self, options: Options) -> dict[str, Any]:
        job: dict[str, Any] = {}
        if start := self._upload(options.init_img, "start picture"):
            job["init-img"] = start
        if options.mode == UPSCALE:
            job |= {flag: as_shown(flag, options) for flag in VALUE_FLAGS if flag.startswith(("mode", "upscale"))}
            if options.remove_background:
                job["remove-background"] = True
            if options.upscale_model or not options.remove_background:
                job["upscale-model"] = self._name("upscaler", options.upscale_model or "Lanczos")
            return job

        job["model"] = self._name("model", options.main_file)
        base = self._reader.base(job["model"] if job["model"] in self._library.listing("model") else None)
        job |= {flag: as_shown(flag, options) for flag in _stated(options, base)}
        if base.split == "patches" and not options.patches:
            job["patches"] = 1  # which keeps an exact picture exact
        job |= self._other_files(options, base)
        for name in _SERVERS_OWN:
            if not _same(name, options, base):
                self._note(Flag(name), " is not the one that drew this picture, so it may differ")
        job["lora"] = self._loras(options, base)
        job["controls"] = list(map(self._control, options.controls))
        job["ref-image"] = self._uploads_of(options.ref_image, "reference picture")
        job["ip-adapter-image"] = self._uploads_of(options.ip_adapter_image, "IP-Adapter picture")
        if len(options.ip_adapter) > 1:
            job |= self._adapters(options)
        if start and (mask := self._upload(options.mask, "mask")):
            job["mask"] = {"file": mask}
        if differing := [each for each in options.prompt_files if not _means_the_same(each, base)]:
            job["prompt-files"] = [
                describe_prompt_file(kind, called, file and self._name(FILE_KIND_OF[kind], file))
                for kind, called, file in differing
            ]
        return job

    def _note(self, *cause: str | Flag) -> None:
        self.notes.append(Problem.of(*cause))

    def _name(self, kind: str, file: Any) -> str:
        if kind == "upscaler" and file in UPSCALERS:
            return str(file)
        known = self._library.name_of(kind, os.fspath(file))
        if known not in self._library.listing(kind):
            self._note(f"the {kind} “{known}” that drew this picture is not on this server")
        return known

    def _other_files(self, options: Options, base: Options) -> dict[str, str | list[str] | None]:
        """Return the files beside the model that differ from those which the server would choose, and the repairs'."""
        chosen = base.updated({"clip-vision": image_encoders_for(options.ip_adapter, self._library)})
        chosen = chosen.updated({name: _usual_detector(base, name) for name in _DETECTORS if getattr(options, name)})
        files = {}
        for flag, kind in FILE_FLAGS.items():
            name = option_name(flag)
            has_row = FIELDS[name].group == REPAIR.title and getattr(options, name)
            if has_row or (name != "model" and not _same(name, options, chosen)):
                names = [self._name(kind, file) for file in named_files(options, name)]
                files[flag] = names if len(names) > 1 else next(iter(names), None)
        return files

    def _upload(self, picture: Any, title: str) -> dict[str, Any] | None:
        """Return None for a picture that the server has not kept."""
        if picture is None or isinstance(picture, str):
            return None
        return self._uploads.add(file_bytes(picture), getattr(picture, "name", "") or title)

    def _uploads_of(self, given: Sequence[Any], title: str) -> list[dict[str, Any]]:
        return [upload for picture in given if (upload := self._upload(picture, title))]

    def _adapters(self, options: Options) -> dict[str, Any]:
        """Spell out each adapter's strength and pictures, since the form has a row for each."""
        uses = options.ip_adapters
        own = [self._uploads_of(use.images, "IP-Adapter picture") for use in uses]
        return {
            "ip-adapter": [self._library.name_of("IP-Adapter", os.fspath(use.model)) for use in uses],
            "ip-adapter-strength": [use.strength for use in uses],
            "ip-adapter-image": [upload for uploads in own for upload in uploads],
            "ip-adapter-counts": list(map(len, own)),
        }

    def _loras(self, options: Options, base: Options) -> list[dict[str, Any]]:
        """Return the rows for the LoRAs, without those that the server adds to every picture."""
        own = with_absolute_paths(base).lora
        if with_absolute_paths(options).lora[: len(own)] != own:
            self._note("this server adds a LoRA of its own, so the picture will differ")
            own = ()
        return list(map(self._lora, options.lora[len(own) :]))

    def _lora(self, lora: Lora) -> dict[str, Any]:
        row = {
            "name": self._name("LoRA", lora.path),
            "weight": lora.weight,
            "text_weight": lora.text_weight,
            "rank": lora.rank,
        }
        return {key: value for key, value in row.items() if value is not None}

    def _control(self, unit: Control) -> dict[str, Any]:
        row: dict[str, Any] = {"model": self._name("ControlNet", unit.model), "kind": unit.detector}
        if unit.detector == "auto":
            row["kind"] = ""
        if unit.type not in ("auto", unit.detector):  # otherwise it goes on following the preprocessor
            row["type"] = unit.type
        if unit.thresholds:
            row["thresholds"] = unit.canny
        if image := self._upload(unit.image, "control picture"):
            row["image"] = image
        return row | {"strength": unit.strength, "start": unit.start, "end": unit.end}


def _usual_detector(server: Options, name: str) -> str | None:
    """The file that the server would find by itself. A record names each detector that was used."""
    with suppress(SdnetError):
        return find_detector(server, name)
    return None


def _means_the_same(file: PromptFile, server: Options) -> bool:
    """Whether the server would find this file for the name by itself."""
    found = None
    with suppress(SdnetError):
        found = lora_for_tag(server, file.name) if file.kind == LORA_TAG else embeddings_on_offer(server).get(file.name)
    return (found and os.path.abspath(found)) == (file.path and os.path.abspath(file.path))


def _stated(options: Options, base: Options) -> list[str]:
    """Return the flags whose values the form must hold, on a server whose defaults are `base`."""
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
    if options.subseed_strength:
        flags.append("subseed")
    if options.hires:  # its scale is the form's switch
        return [*(flag for flag in flags if flag != "hires"), "hires-scale"]
    return [flag for flag in flags if not flag.startswith("hires-")]


def _same(name: str, options: Options, base: Options) -> bool:
    one, other = ([os.path.abspath(file) for file in named_files(each, name)] for each in (options, base))
    return one == other
