"""Finds the ONNX file for a name that the user gave, and checks it without ONNX Runtime."""

from __future__ import annotations

import os
import shlex
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path, PurePosixPath

from sdnet.files import hub
from sdnet.files.addresses import HubReference, is_link
from sdnet.files.containers import ONNX, SUFFIXES, not_a_model
from sdnet.files.errors import ModelError, unreadable
from sdnet.files.sources import link_refusal, listed, not_found
from sdnet.files.stand_ins import remote_behind

_FIRST_BYTE = b"\x08"  # the key of the field `ir_version`


def is_onnx(name: str) -> bool:
    return name.lower().endswith(ONNX)


def needs_export(name: str) -> ModelError:
    """The error for a detector in torch's format. Reading ADetailer's files would need Ultralytics' own code."""
    if name.lower().endswith(".pt"):
        remedy = (
            "to export a YOLO, run `pip install ultralytics` and then "
            f"`yolo export model={shlex.quote(name)} format=onnx`"
        )
    else:
        remedy = "use the model's ONNX file"
    return ModelError(f"{name} is not in ONNX, which is the format that sdnet runs detectors from", remedy=remedy)


def onnx_path(name: str) -> str:
    """Return the file that a path or a hub id means. A hub id's is downloaded if it is not here."""
    path = Path(os.path.expanduser(name))
    reference = HubReference.parse(name)
    if is_link(name):
        raise link_refusal(name, "detector")
    if name.lower().endswith(SUFFIXES):
        raise needs_export(name)
    if not os.path.exists(path):
        if reference is None or is_onnx(reference.repository):
            raise not_found("detector", name, path, (ONNX,), "an ONNX file, a name that `sdnet models` lists")
        folder, [file] = hub.fetch(reference, lambda files, _: [choose_onnx(reference, files)])
        path = folder / file
        if remote_behind(path):
            raise ModelError(f"{name} has not been downloaded", usage=f"run sdnet pull {shlex.quote(name)}")
    _check_start(path)  # ONNX Runtime reads the rest
    return str(path)


def onnx_files(files: Collection[str]) -> list[str]:
    return [file for file in files if is_onnx(file) and not PurePosixPath(file).name.startswith(".")]


def choose_onnx(reference: HubReference, files: Collection[str]) -> str:
    """Pick the file that a hub id names, or else the only model of its repository or folder."""
    everything = onnx_files(files)
    named = [file for file in everything if not reference.file or f"{file}/".startswith(f"{reference.file}/")]
    # Exporters put model_fp16.onnx and the like beside the plain file, which runs best on a processor.
    chosen = [file for file in named if PurePosixPath(file).name == f"model{ONNX}"] or named
    if not chosen:
        raise ModelError(f"{reference.repository} has no ONNX file {reference.file}".rstrip() + listed(everything))
    if len(chosen) > 1:
        remedy = f"name one, as OWNER/NAME:FILE{listed(chosen)}"
        raise ModelError(f"{reference.repository} holds several ONNX files", remedy=remedy)
    [file] = chosen
    if any(weights in files for weights in (f"{file}_data", f"{file}.data")):
        raise ModelError(f"{file} keeps its weights in a second file, and a detector must be one ONNX file")
    return file


def check_onnx(path: Path) -> None:
    """Raise ModelError unless the file is a whole ONNX file. All of it is read."""
    from google.protobuf.message import DecodeError

    from sdnet.files.onnx_format import parse_model

    _check_start(path)
    with suppress(DecodeError):
        model = parse_model(path.read_bytes())
        if model.HasField("graph") and model.opset_import:
            return
    raise ModelError(f"{path} is truncated or damaged", remedy="download it again")


def _check_start(path: Path) -> None:
    if not os.path.isfile(path):
        raise ModelError(f"{path} is not a file, and a detector must be one ONNX file")
    try:
        with open(path, "rb") as file:
            start = file.read(256)
    except OSError as problem:
        raise unreadable(path, problem) from None
    if not start.startswith(_FIRST_BYTE):
        raise not_a_model(path, start, ModelError(f"{path} is not an ONNX file", remedy="download it again"))
