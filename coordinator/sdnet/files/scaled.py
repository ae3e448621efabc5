"""Reads the FP8 and int8 files of ComfyUI and SDNQ, which keep a scale beside each weight."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from sdnet.files.errors import ModelError, damaged, quoted
from sdnet.files.tensors import StoredTensor, TensorFile

_FORMATS = ("float8_e4m3fn", "float8_e5m2", "int8_tensorwise", "int8_rowwise")
_GROUPS = (4, 16, 64, 256, 1024)  # of columns that are rotated together
_SDNQ_EXTRAS = {"zero_point": "zero points", "svd_up": "an SVD correction", "svd_down": "an SVD correction"}
_SDNQ_SETTINGS = {"use_hadamard": "a Hadamard rotation", "use_codebook": "a codebook"}  # no tensor's name shows these


def with_scales(file: TensorFile) -> TensorFile:
    """Attach each scale and each description of a quantisation to its weight."""
    tensors = dict(file.tensors)
    listed = _described(file, file.metadata.get("_quantization_metadata", "{}")).get("layers")
    for name in file.tensors:
        module, _, role = name.rpartition(".")
        if role == "weight_scale_inv":
            raise _unsupported(f"{file.path} is FP8 with a scale for each tile")
        if role in _SDNQ_EXTRAS:
            raise _unread_sdnq(file.path, _SDNQ_EXTRAS[role])
        # FLUX calls a norm's weight its scale, but then the module has no matrix.
        if role == "scale" and (weight := tensors.get(f"{module}.weight")) and _is_quantised(weight):
            tensors[f"{module}.weight"] = _sdnq_scaled(weight, tensors.pop(name), module)
        if role not in ("scale_weight", "weight_scale") or f"{module}.weight" not in tensors:
            continue
        description = _listed(listed, module)
        if blob := tensors.pop(f"{module}.comfy_quant", None):
            description = _described(file, blob.floats().astype("u1").tobytes())
        tensors[f"{module}.weight"] = _scaled(tensors[f"{module}.weight"], tensors.pop(name), description or {}, module)
    return replace(file, tensors=tensors)


def check_quantisation(path: Path, settings: dict[str, Any]) -> None:
    """Refuse the unsupported quantisations that only the configuration beside a file shows."""
    stated = settings.get("quantization_config")
    if isinstance(stated, dict) and str(stated.get("quant_method")).startswith("sdnq"):
        for key, what in _SDNQ_SETTINGS.items():
            if stated.get(key):
                raise _unread_sdnq(path, what)


def _unsupported(cause: str) -> ModelError:
    return ModelError(f"{cause}, which sdnet cannot read", remedy="use a GGUF, FP8, int8 or 16-bit file")


def _unread_sdnq(path: Path, what: str) -> ModelError:
    return _unsupported(f"{path} is quantised by SDNQ with {what}")


def _is_quantised(weight: StoredTensor) -> bool:
    return len(weight.shape) > 1 or weight.encoding.block_bytes == 1


def _sdnq_scaled(weight: StoredTensor, scale: StoredTensor, module: str) -> StoredTensor:
    if weight.encoding.name not in ("f8e4m3", "f8e5m2", "i8", "f16"):
        raise _unread_sdnq(weight.path, "packed or unsigned values")
    if len(weight.shape) == 2 and scale.shape == (1, weight.shape[1]):  # it was saved for SDNQ's own 8-bit products
        weight = weight.transposed()
    elif scale.size != 1 and (len(weight.shape) != 2 or scale.shape != (weight.shape[0], 1)):
        raise _unread_sdnq(weight.path, "several scales for each row")
    return _scaled(weight, scale, {}, module)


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


def _scaled(weight: StoredTensor, scale: StoredTensor, description: dict[str, Any], module: str) -> StoredTensor:
    if isinstance(description.get("params"), dict):
        description = description["params"] | description
    if (stated := description.get("format", _FORMATS[0])) not in _FORMATS:
        raise _unsupported(f"{weight.path} is quantised as {quoted(stated)}")
    if description.get("convrot"):
        group = description.get("convrot_groupsize", 256)
        if group not in _GROUPS or len(weight.shape) != 2 or weight.shape[1] % group:
            raise damaged(weight.path, f"the rotation of {quoted(module)} does not suit its shape")
        weight = replace(weight, rotation=int(group))
    if scale.size == 1:
        return replace(weight, scale=scale.number())
    if weight.shape[:1] != (scale.size,) or len(weight.shape) != 2:
        raise _unsupported(f"{weight.path} has several scales for each row of {quoted(module)}")
    return replace(weight, scale=scale.with_strides((scale.size, 1), (1, 1)))
