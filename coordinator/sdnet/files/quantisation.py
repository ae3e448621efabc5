"""Joins each quantised weight to the tensors beside it that hold its scales and describe it.

It reads the conventions of ComfyUI, NVIDIA's ModelOpt, bitsandbytes, torchao and SDNQ.
"""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from sdnet.files.errors import ModelError, damaged, quoted
from sdnet.files.tensors import StoredTensor, TensorFile, Tensors, by_name, checked_shape, is_count
from sdnet.files.unsupported import check_names, unsupported

Description = dict[str, Any]

_FORMATS = ("float8_e4m3fn", "float8_e5m2", "fp8", "int8_tensorwise", "int8_rowwise", "nvfp4", "mxfp8")
_GROUPS = (4, 16, 64, 256, 1024)  # of columns that are rotated together
_EIGHT_BIT = ("f8e4m3", "f8e5m2", "i8")
_BITSANDBYTES = ".quant_state.bitsandbytes__"
_MARKS = (".comfy_quant", ".weight_scale", ".scale_weight", ".weight_scale_2", ".scale")  # of a weight that has scales
SIGNS = (*_MARKS, _BITSANDBYTES, "_weight_")  # every tensor that is joined to a weight has one in its name
_TORCHAO_TYPES = ("Float8Tensor", "Int8Tensor")
_TORCHAO_INPUT_SCALES = ("act_quant_scale", "act_quant_zero_point")  # for rounding the inputs, which is optional
_UNSLOTH_ROTATION = "convrot_hadamard_v1"  # ComfyUI's rotation


def with_quantisation(shards: Sequence[TensorFile]) -> TensorFile:
    """Return the shards as one file, with one tensor for each weight. A scale may lie in the shard after its weight."""
    if len(shards) == 1:
        tensors = dict(shards[0].tensors)
    else:
        tensors = by_name(named for shard in shards for named in shard.tensors.items())
    check_names(tensors)
    headers = {shard.path: _QuantisationHeader(shard) for shard in shards}
    marked = {name.rpartition(".")[0] for name in tensors if name.endswith(_MARKS)}
    lists_layers = any(header.lists_layers for header in headers.values())
    subclasses: dict[str, Tensors] = {}
    for name, tensor in list(tensors.items()):
        module, _, role = name.rpartition(".")
        if _BITSANDBYTES in name:
            _join_bitsandbytes(tensors, name)
        elif role.startswith("_weight_"):
            subclasses.setdefault(module, {})[role.removeprefix("_weight_")] = tensors.pop(name)
        elif role == "weight" and module and (lists_layers or module in marked):
            _join_scales(tensors, module, headers[tensor.path])
    for module, parts in subclasses.items():
        header = headers[next(iter(parts.values())).path]
        tensors[f"{module}.weight"] = _torchao_weight(parts, module, header)
    return replace(shards[0], tensors=tensors)


class _QuantisationHeader:
    """What a file's metadata says about its quantisation."""

    def __init__(self, file: TensorFile) -> None:
        self._file = file
        self.path = file.path
        self._layers = self.entry("_quantization_metadata").get("layers")

    @property
    def lists_layers(self) -> bool:
        return bool(self._layers)

    def entry(self, key: str) -> Description:
        return _described(self._file, self._file.metadata.get(key, "{}"))

    def layer(self, module: str) -> Description:
        """ComfyUI's list of layers may leave out the prefix of the tensors' names."""
        layers = self._layers if isinstance(self._layers, dict) else {}
        endings = (module.split(".", skipped)[-1] for skipped in range(4))
        found: Any = next((layers[ending] for ending in endings if ending in layers), {})
        return found if isinstance(found, dict) else {"format": found}

    @cached_property
    def unsloth(self) -> Description:
        return self.entry("unsloth_metadata")

    @property
    def may_be_swizzled(self) -> bool:
        """Asked for a single file, ModelOpt may put the scales in tiles, and does not record whether it did."""
        return "modelopt" in self._file.metadata.get("quantization_config", "")

    @cached_property
    def is_modelopt(self) -> bool:
        """Black Forest Labs' export says so in its metadata, and ModelOpt's own folders in their configuration."""
        if self._file.metadata.get("quantization") in ("nvfp4", "mxfp8"):
            return True
        configurations = (self.path.with_name(name) for name in ("config.json", "hf_quant_config.json"))
        return any(path.is_file() and b"modelopt" in path.read_bytes() for path in configurations)


def _described(source: TensorFile | StoredTensor, text: str | bytes) -> Description:
    try:
        described = json.loads(text)
    except (ValueError, RecursionError):
        described = None
    if not isinstance(described, dict):
        raise damaged(source.path, "the description of its quantisation is not a JSON object")
    return described


def _described_in(blob: StoredTensor) -> Description:
    return _described(blob, blob.floats().astype("u1").tobytes())


def _misfit(weight: StoredTensor, module: str) -> ModelError:
    return damaged(weight.path, f"the scales of {quoted(module)} are missing or do not suit its shape")


def _join_scales(tensors: Tensors, module: str, header: _QuantisationHeader) -> None:
    """ComfyUI, ModelOpt and SDNQ keep `module.weight`, and put its scales beside it."""
    weight = tensors[f"{module}.weight"]
    marker = tensors.pop(f"{module}.comfy_quant", None)
    description = _described_in(marker) if marker else header.layer(module)
    if isinstance(description.get("params"), dict):
        description = description["params"] | description
    stated = description.get("format", _FORMATS[0])
    if stated not in _FORMATS:
        raise unsupported(weight.path, quoted(stated))

    scale = tensors.pop(f"{module}.weight_scale", None) or tensors.pop(f"{module}.scale_weight", None)
    second_scale = tensors.pop(f"{module}.weight_scale_2", None)
    is_comfyui = stated in ("nvfp4", "mxfp8")
    # FLUX calls a norm's weight its scale, but then the module has no matrix.
    if f"{module}.scale" in tensors and (len(weight.shape) > 1 or weight.encoding.block_bytes == 1):
        weight = _sdnq_scaled(weight, tensors.pop(f"{module}.scale"), module)
    elif scale is None:
        if is_comfyui and weight.encoding.block_bytes == 1:
            raise _misfit(weight, module)
        return
    elif is_comfyui or second_scale or scale.encoding.name == "u8":
        if header.may_be_swizzled and not marker:
            raise unsupported(weight.path, "ModelOpt's single-file NVFP4 or MXFP8, with no record of its scales' order")
        if not (is_comfyui or header.is_modelopt):
            raise unsupported(weight.path, "NVFP4, MXFP4 or MXFP8 in a layout that is neither ComfyUI's nor ModelOpt's")
        weight = _block_scaled(weight, scale, second_scale, module, is_comfyui)
        if bias := tensors.get(f"{module}.bias"):  # which shows how many rows there were before the padding
            weight = weight.unpadded((bias.size, weight.shape[1]))
    else:
        weight = _scaled(weight, scale, module)
    if description.get("convrot"):
        weight = _rotated(weight, description.get("convrot_groupsize", 256), module)
    tensors.pop(f"{module}.input_scale", None)  # for rounding the inputs, which is optional
    tensors[f"{module}.weight"] = weight


def _block_scaled(
    weight: StoredTensor, scale: StoredTensor, second_scale: StoredTensor | None, module: str, is_comfyui: bool
) -> StoredTensor:
    """ComfyUI puts a byte's high half first and tiles the scales. ModelOpt does neither, under the same names."""
    from sdnet.files.repacking import ScaleGrid, repacked, tiled_shape  # most files need none of it

    match weight.encoding.name, weight.shape:
        case "u8", (rows, pairs) if second_scale:
            dtype, columns, group = "nvfp4", 2 * pairs, 16
        case "f8e4m3", (rows, columns) if scale.encoding.name == "u8" and not second_scale:
            dtype, group = "mxfp8", 32
        case _:
            raise unsupported(weight.path, f"a variant of NVFP4, MXFP4 or MXFP8 in {quoted(module)}")
    grid = rows, columns // group
    fits = scale.size == math.prod(tiled_shape(*grid)) if is_comfyui else scale.shape == grid
    if columns % group or not fits or scale.encoding.block_bytes != 1:
        raise unsupported(weight.path, f"{dtype.upper()} without a one-byte scale for each {group} values")
    joined = repacked(dtype, (rows, columns), weight, ScaleGrid(scale, grid, group, is_comfyui), is_comfyui)
    return replace(joined, scale=second_scale.number()) if second_scale else joined


def _scaled(weight: StoredTensor, scale: StoredTensor, module: str) -> StoredTensor:
    if weight.encoding.is_integer and weight.encoding.name != "i8":
        raise unsupported(weight.path, f"packed or unsigned integers in {quoted(module)}")
    if scale.size == 1:
        return replace(weight, scale=scale.number())
    if len(weight.shape) != 2 or not scale.size == scale.shape[0] == weight.shape[0]:
        kind = "int8" if weight.encoding.is_integer else "FP8"
        raise unsupported(weight.path, f"{kind} with a scale for each tile or group of {quoted(module)}")
    return replace(weight, scale=scale.with_strides((scale.size, 1), (1, 1)))


def _rotated(weight: StoredTensor, group: Any, module: str) -> StoredTensor:
    if group not in _GROUPS:
        raise unsupported(weight.path, f"ConvRot in groups of {quoted(str(group))}")
    if len(weight.shape) != 2 or weight.shape[1] % group:
        raise damaged(weight.path, f"the rotation of {quoted(module)} does not suit its shape")
    return replace(weight, rotation=int(group))


def _sdnq_scaled(weight: StoredTensor, scale: StoredTensor, module: str) -> StoredTensor:
    if weight.encoding.name not in (*_EIGHT_BIT, "f16", "NVFP4"):  # GGUF gives NVFP4's second scale the same name
        raise unsupported(weight.path, "SDNQ with packed or unsigned values")
    if len(weight.shape) == 2 and scale.shape == (1, weight.shape[1]):  # it was saved for SDNQ's own 8-bit products
        weight = weight.transposed()
        scale = scale.transposed()
    elif scale.size != 1 and (len(weight.shape) != 2 or scale.shape != (weight.shape[0], 1)):
        raise unsupported(weight.path, "SDNQ with several scales for each row")
    return _scaled(weight, scale, module)


@dataclass(frozen=True, kw_only=True)
class _SymmetricScale(StoredTensor):
    """torchao writes zero points even if they are all zero. They are checked when the scale is read, not on opening."""

    zero_points: StoredTensor

    @property
    def mappable(self) -> bool:
        return False

    def flat_values(self) -> np.ndarray:
        if self.zero_points.floats().any():
            raise unsupported(self.path, "torchao's int8 with zero points")
        return super().flat_values()


def _torchao_weight(parts: Tensors, module: str, header: _QuantisationHeader) -> StoredTensor:
    """torchao has no `module.weight`. Each attribute of its tensor subclass is `module._weight_ATTRIBUTE`."""
    path = header.path
    kind = header.entry(f"{module}.weight").get("_type", _TORCHAO_TYPES[0])
    if kind not in _TORCHAO_TYPES:
        raise unsupported(path, f"torchao's {quoted(kind)}")
    weight, scale, zero = (parts.pop(name, None) for name in ("qdata", "scale", "zero_point"))
    if others := sorted(parts.keys() - _TORCHAO_INPUT_SCALES):
        raise unsupported(path, f"torchao's types with {quoted(others[0])}")
    if not weight or not scale or weight.encoding.name not in _EIGHT_BIT or scale.encoding.block_bytes == 1:
        raise unsupported(path, "torchao's packed or block-scaled types")
    if zero:
        scale = _SymmetricScale(**vars(scale), zero_points=zero)
    weight = _scaled(weight, scale, module)

    if rotation := header.unsloth.get("activation_rotation"):
        layers = header.unsloth.get("activation_rotation_fqns")
        if rotation != _UNSLOTH_ROTATION or not isinstance(layers, list):
            raise unsupported(path, f"torchao's types with unsloth's rotation {quoted(rotation)}")
        if module in layers:
            weight = _rotated(weight, header.unsloth.get("activation_rotation_group"), module)
    return weight


def _join_bitsandbytes(tensors: Tensors, state_name: str) -> None:
    """The codes are one long column in any type of storage, and only the JSON beside them has the weight's shape."""
    from sdnet.files.repacking import BLOCK, AbsmaxScales, NestedScales, repacked  # most files need none of it

    name, _, dtype = state_name.rpartition(_BITSANDBYTES)
    blob = tensors.pop(state_name)
    state = _described_in(blob)
    group = state.get("blocksize")
    if dtype not in ("nf4", "fp4"):
        raise unsupported(blob.path, f"bitsandbytes' {quoted(dtype)}")
    if not isinstance(group, int) or not is_count(group) or group < BLOCK or group % BLOCK:
        raise unsupported(blob.path, f"bitsandbytes' {dtype.upper()} in blocks of {quoted(str(group))}")
    shape = checked_shape(blob.path, name, state.get("shape"))

    def beside(role: str, count: int) -> StoredTensor:
        tensor = tensors.pop(f"{name}.{role}", None)
        if tensor is None or tensor.shape != (count,):
            raise _misfit(blob, name)
        return tensor

    groups = -(-math.prod(shape) // group)
    absmax = beside("absmax", groups)
    nested = None
    match state:
        case {"nested_blocksize": int(size), "nested_offset": float(offset)} if is_count(size) and size:
            outer = beside("nested_absmax", -(-groups // size))
            nested = NestedScales(beside("nested_quant_map", 256), outer, size, offset)
    codes = tensors.get(name)
    if codes is None or codes.length != -(-math.prod(shape) // 2) or (absmax.encoding.name == "u8") != bool(nested):
        raise _misfit(blob, name)
    scales = AbsmaxScales(absmax, group, dtype, beside("quant_map", 16), nested)
    tensors[name] = repacked(dtype, shape, codes, scales, high_first=True)
