"""Holds a stored job to the model files that it was accepted with, whatever has happened to them over a restart."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from sdnet.farm.job import parts_of
from sdnet.option_parts import EMBEDDING, PromptFile
from sdnet.options import Options
from sdnet.pipeline.fingerprints import Fingerprints
from sdnet.pipeline.library import absolute_if_local
from sdnet.pipeline.naming import files_in
from sdnet.pipeline.pipeline import Pipeline
from sdnet.pipeline.request import Request
from sdnet_proto.errors import SdnetError


class UsedFile(NamedTuple):
    flag: str
    path: str  # or a hub id
    fingerprint: str | None


def called_by(request: Request) -> tuple[PromptFile, ...]:
    """The LoRAs and textual inversions that its prompts name."""
    return tuple(dict.fromkeys(each for part in parts_of(request) for each in part.options.prompt_files))


def used_by(request: Request) -> list[UsedFile]:
    users = {file: part.options for part in parts_of(request) for file in files_in(part.options)}
    return [
        UsedFile(flag, absolute_if_local(name), Fingerprints(options).of(flag, name))
        for (flag, name), options in users.items()
    ]


def prepared_as_before(pipeline: Pipeline, options: Options, used: Sequence[UsedFile] | None) -> Request:
    """`options` have what `called_by` gave. `used` is None for a job that was stored without its files."""
    request = pipeline.prepare(options)
    if used is None:
        return request
    if new := [each for each in called_by(request) if each.kind == EMBEDDING and each not in options.prompt_files]:
        words = (each._replace(path=None) for each in new)
        return prepared_as_before(pipeline, replace(options, prompt_files=(*options.prompt_files, *words)), used)
    before = {(each.flag, each.path): each.fingerprint for each in used}
    for flag, path, fingerprint in used_by(request):
        if before.get((flag, path)) not in (None, fingerprint):
            raise SdnetError(f"{path} holds other weights or settings than when the job was queued; restore that file")
    return request
