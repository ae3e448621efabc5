"""Applies the LoRA that a FaceID IP-Adapter holds, unless the model has it already.

The same LoRA is also published as a file of its own, which users of A1111 and ComfyUI add by hand.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from sdnet.context import warn
from sdnet.families.lora_files import LoraLayer
from sdnet.families.loras import LoraReport
from sdnet.families.sd.loras import unet_layers
from sdnet.files.errors import ModelError, quoted
from sdnet.files.sources import Source, open_part

log = logging.getLogger(__name__)

# The number counts the UNet's attention layers, in which self-attention and cross-attention take turns.
LORA_TENSOR = re.compile(r"ip_adapter\.([0-9]{1,4})\.(to_(?:q|k|v|out))_lora\.(up|down)\.weight")
SAME_DIRECTION = 0.999  # A copy in another type or at another scale has a cosine above this.
_FACEID_NAME = re.compile(r"face[-_ ]?id", re.IGNORECASE)


def inner_lora(adapter: Source, blocks: Sequence[str]) -> Source | None:
    """Return the adapter's LoRA as if it were a file. `blocks` are the UNet's transformer blocks, in its order."""
    tensors = {}
    for name, tensor in adapter.file.tensors.items():
        if match := LORA_TENSOR.fullmatch(name):
            block, attention = divmod(int(match[1]), 2)
            if block >= len(blocks):
                raise ModelError(f"{adapter.shown} has a LoRA for a layer that the model lacks: {quoted(name)}")
            tensors[f"unet.{blocks[block]}.attn{attention + 1}.{match[2]}.lora.{match[3]}.weight"] = tensor
    return replace(adapter, file=replace(adapter.file, tensors=tensors), settings={}) if tensors else None


def missing_loras(inner: Sequence[Source], applied: Sequence[LoraReport]) -> list[Source]:
    """Return each of the adapters' LoRAs once, without those that the user gave, whose strengths then count."""
    given = {report.path: unet_layers(open_part(report.path, "LoRA", "")) for report in applied} if inner else {}
    copies: set[Path] = set()
    missing: dict[Source, dict[str, LoraLayer]] = {}
    for lora in inner:
        layers = unet_layers(lora)
        if same := [path for path, theirs in given.items() if _is_copy(theirs, layers)]:
            log.info("%s is the LoRA inside %s, so it is applied once, at its own strength", same[0].name, lora.shown)
            copies.update(same)
        elif not any(_is_copy(earlier, layers) for earlier in missing.values()):
            missing[lora] = layers
    for path in given:
        if missing and path not in copies and _FACEID_NAME.search(path.name):
            warn(
                f"{path.name} is not the LoRA inside {next(iter(missing)).shown}, so both are applied",
                field="lora",
                remedy="leave it out, since a FaceID adapter brings its own LoRA",
            )
    return list(missing)


def _is_copy(theirs: dict[str, LoraLayer], ours: dict[str, LoraLayer]) -> bool:
    """One layer is enough to tell, since two trainings never give the same matrices."""
    module, layer = next(iter(ours.items()))
    if module not in theirs:
        return False
    return all(_are_parallel(theirs[module], layer, role) for role in ("up", "down"))


def _are_parallel(first: LoraLayer, second: LoraLayer, role: str) -> bool:
    if role not in first.tensors.keys() & second.tensors.keys():
        return False
    a, b = (layer.tensors[role].floats().ravel() for layer in (first, second))
    return a.size == b.size and bool(a @ b > SAME_DIRECTION * np.linalg.norm(a) * np.linalg.norm(b))
