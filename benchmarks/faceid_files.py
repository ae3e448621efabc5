"""The full-size files of `faceid.py`, with random weights. diffusers' own classes give their names and shapes."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import onnx
import torch
import transformers
from diffusers_pipelines import UNETS, networks
from onnx import helper, numpy_helper
from safetensors.torch import save_file

from support import ip_adapters
from support.pixels import blotches

# The published ArcFace is a ResNet of 44 million weights. These plain convolutions have as many, and as much work.
ARCFACE_STAGES = ((64, 6), (128, 8), (256, 28), (512, 6))


def random_tensors(shapes: Mapping[str, Sequence[int]], device: str, seed: str) -> dict[str, torch.Tensor]:
    """They are scaled so that activations stay near 1, and every layer affects the picture."""
    generator = torch.Generator(device).manual_seed(zlib.crc32(seed.encode()))
    tensors = {}
    for name, shape in shapes.items():
        noise = torch.randn(tuple(shape), generator=generator, device=device)
        if len(shape) > 1:
            noise /= math.sqrt(math.prod(shape[1:]))
        else:
            noise = 1 + 0.1 * noise if name.endswith("weight") else 0.05 * noise
        tensors[name] = noise.half().cpu()
    return tensors


def write_network(network: Any, folder: Path, device: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    is_diffusers = isinstance(network, diffusers.ModelMixin)
    shapes = {name: each.shape for name, each in network.state_dict().items()}
    name = "diffusion_pytorch_model.safetensors" if is_diffusers else "model.safetensors"
    save_file(random_tensors(shapes, device, folder.name), folder / name, {"format": "pt"})
    if is_diffusers:
        network.save_config(folder)
    else:
        network.config.save_pretrained(folder)


def write_adapter(path: Path, unet: Any, device: str) -> None:
    """FaceID Plus, in nested dictionaries as it is published."""
    layers = [name.removesuffix(".processor") for name in unet.attn_processors if ".attn2." in name]
    widths = [unet.get_submodule(name).inner_dim for name in layers]
    shapes = ip_adapters.faceid_shapes(unet.config.cross_attention_dim, widths, True, ip_adapters.VIT_H, rank=128)
    halves: dict[str, dict[str, torch.Tensor]] = {"image_proj": {}, "ip_adapter": {}}
    for name, tensor in random_tensors(shapes, device, "adapter").items():
        half, _, rest = name.partition(".")
        halves[half][rest] = tensor * ip_adapters.faceid_gain(name)
    torch.save(halves, path)


def write_arcface(path: Path) -> None:
    rng = np.random.default_rng(0)
    nodes = []
    weights = []

    def add_layer(operation: str, x: str, shape: tuple[int, ...], **attributes: Any) -> str:
        name = f"layer{len(weights)}"
        values = rng.standard_normal(shape, np.float32) * np.float32(math.sqrt(2 / math.prod(shape[1:])))
        weights.append(numpy_helper.from_array(values, f"{name}.weight"))
        nodes.append(helper.make_node(operation, [x, f"{name}.weight"], [name], **attributes))
        return name

    x = "input.1"
    channels = 3
    for width, depth in ARCFACE_STAGES:
        for index in range(depth):
            x = add_layer("Conv", x, (width, channels, 3, 3), pads=[1] * 4, strides=[1 if index else 2] * 2)
            nodes.append(helper.make_node("Relu", [x], [f"{x}.relu"]))
            x = f"{x}.relu"
            channels = width
    nodes.append(helper.make_node("Flatten", [x], ["flat"]))
    x = add_layer("Gemm", "flat", (512, channels * 7 * 7), transB=1)
    inputs = [helper.make_tensor_value_info("input.1", onnx.TensorProto.FLOAT, ["None", 3, 112, 112])]
    outputs = [helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, [1, 512])]
    graph = helper.make_graph(nodes, "arcface", inputs, outputs, weights)
    onnx.save_model(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)], ir_version=6), path)


def write_all(folder: Path, adapter: str, shallow: bool, device: str, size: tuple[int, int]) -> None:
    """The networks are written only once."""
    folder.mkdir(parents=True, exist_ok=True)
    blotches(1, size).save(folder / "hint.png")
    if (folder / adapter).exists():
        return
    settings = UNETS["sdxl"] | ({"transformer_layers_per_block": 1} if shallow else {})
    del settings["up_block_types"]
    encoder = ip_adapters.VIT_H._replace(layers=2) if shallow else ip_adapters.VIT_H
    with torch.device("meta"):
        parts = {f"sdxl/{name}": each for name, each in networks("sdxl", 1 if shallow else None).items()}
        parts["plain"] = diffusers.ControlNetModel(**settings)
        parts["union"] = diffusers.ControlNetUnionModel(**settings, num_control_type=8)
        config = transformers.CLIPVisionConfig(**encoder.settings)
        parts["image_encoder"] = transformers.CLIPVisionModelWithProjection(config)
    parts["sdxl/vae"].register_to_config(scaling_factor=0.13025)
    for name, network in parts.items():
        write_network(network, folder / name, device)
    write_arcface(folder / "arcface.onnx")
    write_adapter(folder / adapter, parts["sdxl/unet"], device)
