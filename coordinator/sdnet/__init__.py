"""Stable Diffusion across the devices you already own."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sdnet.context import Cancellation, Events, Step
    from sdnet.options import Control, Lora, Options
    from sdnet.pipeline import (
        Picture,
        Pipeline,
        Result,
        generate,
        upscale,
    )
    from sdnet.records.from_image import options_from_picture
    from sdnet_proto.errors import Cancelled, SdnetError

__all__ = [
    "Cancellation",
    "Cancelled",
    "Control",
    "Events",
    "Lora",
    "Options",
    "Picture",
    "Pipeline",
    "Result",
    "SdnetError",
    "Step",
    "generate",
    "options_from_picture",
    "upscale",
]

# Each name is imported on first use, because `sdnet serve-worker` on a phone must not load the coordinator's libraries.
_HOMES = {
    **dict.fromkeys(__all__, "sdnet.pipeline"),
    **dict.fromkeys(("Cancellation", "Events", "Step"), "sdnet.context"),
    **dict.fromkeys(("Control", "Lora", "Options"), "sdnet.options"),
    "options_from_picture": "sdnet.records.from_image",
    **dict.fromkeys(("Cancelled", "SdnetError"), "sdnet_proto.errors"),
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("sdnet_proto.wire").release()
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'sdnet' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
