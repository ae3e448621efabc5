"""Writes random layers in the layouts of ComfyUI, ModelOpt and bitsandbytes, with the values that they stand for."""

import json
import math
from statistics import NormalDist

import numpy as np
import torch

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _normal_levels():
    """QLoRA's definition of NF4: eight quantiles above zero and seven below."""
    above, below = ([NormalDist().inv_cdf(p) for p in np.linspace(0.9677083, 0.5, count)[:-1]] for count in (9, 8))
    return torch.tensor(sorted([*above, 0, *(-level for level in below)])) / above[0]


LEVELS = {
    "nf4": _normal_levels(),
    "fp4": torch.tensor([0, 0.0625, 8, 12, 4, 6, 2, 3, -0, -0.0625, -8, -12, -4, -6, -2, -3]) / 12,
}


def blob(description):
    return torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8)


def _bytes(rng, low, high, shape):
    return torch.tensor(rng.integers(low, high, shape, np.uint8))


def _tiled(scales):
    """cuBLAS's order: tiles of 128 by 4, each with its four bands of 32 rows side by side."""
    padded = torch.nn.functional.pad(scales, (0, -scales.shape[1] % 4, 0, -len(scales) % 128))
    return padded.view(-1, 4, 32, padded.shape[1] // 4, 4).permute(0, 3, 2, 1, 4).reshape(padded.shape)


def nvfp4(rng, rows, columns, comfyui=True):
    codes, scales = _bytes(rng, 0, 16, (rows, columns)), _bytes(rng, 0, 127, (rows, columns // 16))
    whole = torch.tensor(0.003 / math.sqrt(columns))
    values = E2M1[codes.long()] * scales.view(FP8).float().repeat_interleave(16, 1) * whole
    first, second = codes[:, 0::2], codes[:, 1::2]
    tensors = {"weight": second << 4 | first, "weight_scale": scales.view(FP8), "weight_scale_2": whole}
    if comfyui:
        tensors |= {"weight": first << 4 | second, "weight_scale": _tiled(scales).view(FP8)}
        tensors["comfy_quant"] = blob({"format": "nvfp4"})
    return tensors | {"input_scale": torch.tensor(0.5)}, values


def mxfp8(rng, rows, columns, comfyui=True):
    codes = (_bytes(rng, 0, 127, (rows, columns)) | _bytes(rng, 0, 2, (rows, columns)) << 7).view(FP8)
    exponents = _bytes(rng, 115, 119, (rows, columns // 32))
    values = codes.float() * (2 ** (exponents.float() - 127)).repeat_interleave(32, 1)
    if comfyui:
        return {"weight": codes, "weight_scale": _tiled(exponents), "comfy_quant": blob({"format": "mxfp8"})}, values
    return {"weight": codes, "weight_scale": exponents.view(torch.float8_e8m0fnu)}, values


def bitsandbytes(rng, *shape, kind="nf4", group=64, nested=False, storage=torch.uint8):
    count = math.prod(shape)
    groups = -(-count // group)
    codes = _bytes(rng, 0, 16, count + count % 2)
    state = {"quant_type": kind, "blocksize": group, "dtype": "bfloat16", "shape": shape}
    tensors = {"weight": (codes[0::2] << 4 | codes[1::2]).view(storage)[:, None], "weight.quant_map": LEVELS[kind]}
    scales = tensors["weight.absmax"] = torch.tensor(rng.uniform(0.05, 0.3, groups)).float()
    if nested:
        levels = tensors["weight.nested_quant_map"] = torch.linspace(-1, 1, 256) ** 3
        outer = tensors["weight.nested_absmax"] = torch.tensor(rng.uniform(0.05, 0.1, -(-groups // 256))).float()
        inner = tensors["weight.absmax"] = _bytes(rng, 0, 256, groups)
        scales = levels[inner.long()] * outer.repeat_interleave(256)[:groups] + 0.15
        state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": 0.15}
    tensors[f"weight.quant_state.bitsandbytes__{kind}"] = blob(state)
    values = LEVELS[kind][codes[:count].long()] * scales.repeat_interleave(group)[:count]
    return tensors, values.reshape(shape)


def named(module, tensors):
    return {f"{module}.{role}": tensor.contiguous().clone() for role, tensor in tensors.items()}
