"""`vary` from a client, who may name what the library offers but never a path."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from sdnet.options import Options
from sdnet.pipeline.models_folder import ModelsFolder
from sdnet.series.axes import FILES, Axis, is_unset, named_files, read_axis, with_paths
from sdnet.server.limits import MAX_PICTURES, check_count
from sdnet_proto.errors import SdnetError

_KINDS = {
    "model": "model",
    "vae": "VAE",
    "lora": "LoRA",
    "control_net": "ControlNet",
    "ip_adapter": "IP-Adapter",
    "clip_vision": "image encoder",
    "upscale_model": "upscaler",
    "hires_upscaler": "upscaler",
}


def check_axes(vary: object) -> None:
    """Refuse a grid that is too large or not allowed. No folder is listed and no file is read, so do this first."""
    options = Options().updated({"vary": vary})
    for text in options.vary:
        _check_axis(read_axis(text))  # which refuses folders and places
    check_count(options)


def _check_axis(axis: Axis) -> None:
    if axis.name == "type":  # a quantised type writes a copy of the model to the server's disk
        raise SdnetError("the server cannot vary type, which is for whoever starts it to choose")
    if axis.name not in FILES:
        return
    if axis.name not in _KINDS:
        raise SdnetError(f"the server cannot vary {axis.flag}, whose values are files; send a request for each")
    if axis.name == "model" and any(is_unset(axis, entry) for entry in axis.entries):
        raise SdnetError("to vary the model, give the name of each")  # the default one is on the hub
    if (count := len(named_files(axis))) > MAX_PICTURES:  # one value may join many with |
        raise SdnetError(f"--vary {axis.flag} has {count:,} different files, and a request may have {MAX_PICTURES}")


def with_library_axes(options: Options, library: ModelsFolder) -> Options:
    check_axes(options.vary)
    return replace(options, vary=tuple(_looked_up(text, library) for text in options.vary))


def _looked_up(text: str, library: ModelsFolder) -> str:
    kind = _KINDS.get(read_axis(text).name)
    return with_paths(text, partial(library.find, kind)) if kind else text
