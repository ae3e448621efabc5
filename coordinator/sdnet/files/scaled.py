"""ComfyUI's FP8 and int8 files, which keep a scale and a description beside each weight."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any

from sdnet.files.errors import ModelError, damaged, quoted
from sdnet.files.tensors import Tensor, TensorFile

_FORMATS = ("float8_e4m3fn", "float8_e5m2", "int8_tensorwise", "int8_rowwise")
_GROUPS = (4, 16, 64, 256, 1024)  # of columns that are rotated together
_USE = "which sdnet cannot read; use a GGUF, FP8, int8 or 16-bit file"


def with_scales(file: TensorFile) -> TensorFile:
    """Each scale and description becomes part of its weight."""
    tensors = dict(file.tensors)
    listed = _described(file, file.metadata.get("_quantization_metadata", "{}")).get("layers")
    for name in file.tensors:
        module, _, role = name.rpartition(".")
        if role == "weight_scale_inv":
            raise ModelError(f"{file.path} is FP8 with a scale for each tile, {_USE}")
        if role not in ("scale_weight", "weight_scale") or f"{module}.weight" not in tensors:
            continue
        description = _listed(listed, module)
        if blob := tensors.pop(f"{module}.comfy_quant", None):
            description = _described(file, blob.floats().astype("u1").tobytes())
        tensors[f"{module}.weight"] = _scaled(tensors[f"{module}.weight"], tensors.pop(name), description or {}, module)
    return replace(file, tensors=tensors)


def _listed(layers: Any, module: str) -> dict[str, Any]:
    """The list may leave out the prefix of the tensors' names."""
    endings = (module.split(".", skipped)[-1] for skipped in range(4))
    found: Any = (
        next((layers[ending] for ending in endings if ending in layers), {}) if isinstance(layers, dict) else {}
    )
    return found if isinstance(found, dict) else {"format": found}


def _described(file: TensorFile, text: str | bytes) -> dict[str, Any]:
    try:
        described = json.loads(text)
    except (ValueError, RecursionError):
        described = None
    if not isinstance(described, dict):
        raise damaged(file.path, "the description of its quantisation is not a JSON object")
    return described


def _scaled(weight: Tensor, scale: Tensor, description: dict[str, Any], module: str) -> Tensor:
    if isinstance(description.get("params"), dict):
        description = description["params"] | description
    if (stated := description.get("format", _FORMATS[0])) not in _FORMATS:
        raise ModelError(f"{weight.path} is quantised as {quoted(stated)}, {_USE}")
    if description.get("convrot"):
        group = description.get("convrot_groupsize", 256)
        if group not in _GROUPS or len(weight.shape) != 2 or weight.shape[1] % group:
            raise damaged(weight.path, f"the rotation of {quoted(module)} does not suit its shape")
        weight = replace(weight, rotation=int(group))
    if scale.size == 1:
        return replace(weight, scale=scale.number())
    if weight.shape[:1] != (scale.size,) or len(weight.shape) != 2:
        raise ModelError(f"{weight.path} has several scales for each row of {quoted(module)}, {_USE}")
    return replace(weight, scale=scale.with_strides((scale.size, 1), (1, 1)))
