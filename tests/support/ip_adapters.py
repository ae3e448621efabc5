"""Small IP-Adapters and image encoders with random weights, written without importing torch.

Names and shapes are spelt out here as the published files have them, and owe nothing to sdnet's loader.
"""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from support.small_models import draw, save


class Encoder(NamedTuple):
    width: int = 48
    embedding: int = 24
    layers: int = 3
    hidden: int = 96
    heads: int = 3
    activation: str = "gelu"
    side: int = 56
    patch: int = 14

    @property
    def settings(self):
        return {
            "model_type": "clip_vision_model",
            "hidden_size": self.width,
            "projection_dim": self.embedding,
            "num_hidden_layers": self.layers,
            "intermediate_size": self.hidden,
            "num_attention_heads": self.heads,
            "hidden_act": self.activation,
            "image_size": self.side,
            "patch_size": self.patch,
        }


SMALL = Encoder()
VIT_H, VIT_BIG_G = Encoder(1280, 1024, 32, 5120, 16, side=224), Encoder(1664, 1280, 48, 8192, 16, side=224)
# The text's width, and those of the cross-attention layers in the files' order.
UNETS = {
    "demo": (32, [48, 80, 80, 80, 48, 48, 96]),
    "sd1": (32, [32, 32, 32, 64]),
    "sdxl": (80, [64] * 8),
}


def _layer(name, *shape):
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def encoder_shapes(encoder=SMALL):
    width, patch = encoder.width, encoder.patch
    shapes = {
        "embeddings.class_embedding": (width,),
        "embeddings.patch_embedding.weight": (width, 3, patch, patch),
        "embeddings.position_embedding.weight": (1 + (encoder.side // patch) ** 2, width),
        **_layer("pre_layrnorm", width),
        **_layer("post_layernorm", width),
    }
    for at in (f"encoder.layers.{index}" for index in range(encoder.layers)):
        for name in ("q", "k", "v", "out"):
            shapes |= _layer(f"{at}.self_attn.{name}_proj", width, width)
        shapes |= _layer(f"{at}.layer_norm1", width) | _layer(f"{at}.layer_norm2", width)
        shapes |= _layer(f"{at}.mlp.fc1", encoder.hidden, width) | _layer(f"{at}.mlp.fc2", width, encoder.hidden)
    shapes = {f"vision_model.{name}": shape for name, shape in shapes.items()}
    return shapes | {"visual_projection.weight": (encoder.embedding, width)}


def _resampler_shapes(text_width, encoder, width, heads):
    shapes = _layer("proj_in", width, encoder.width) | _layer("proj_out", text_width, width)
    shapes |= _layer("norm_out", text_width)
    for at in (f"layers.{index}" for index in range(4)):
        shapes |= _layer(f"{at}.0.norm1", width) | _layer(f"{at}.0.norm2", width) | _layer(f"{at}.1.0", width)
        shapes |= {
            f"{at}.0.to_q.weight": (64 * heads, width),
            f"{at}.0.to_kv.weight": (128 * heads, width),
            f"{at}.0.to_out.weight": (width, 64 * heads),
            f"{at}.1.1.weight": (4 * width, width),
            f"{at}.1.3.weight": (width, 4 * width),
        }
    return shapes


def _with_attention(projector, text_width, layers):
    shapes = {f"image_proj.{name}": shape for name, shape in projector.items()}
    for index, channels in enumerate(layers):
        shapes |= {f"ip_adapter.{2 * index + 1}.to_{role}_ip.weight": (channels, text_width) for role in "kv"}
    return shapes


def adapter_shapes(text_width, layers, plus=False, encoder=SMALL, *, width=40, heads=2, tokens=6):
    """The last three are the resampler's."""
    shapes = _layer("proj", 4 * text_width, encoder.embedding) | _layer("norm", text_width)
    if plus:
        shapes = {"latents": (1, tokens, width)} | _resampler_shapes(text_width, encoder, width, heads)
    return _with_attention(shapes, text_width, layers)


def faceid_shapes(text_width, layers, plus=False, encoder=SMALL, *, rank=4, tokens=4):
    """Portrait has 16 tokens and a rank of 0."""
    shapes = _layer("proj.0", 1024, 512) | _layer("proj.2", tokens * text_width, 1024) | _layer("norm", text_width)
    if plus:
        resampler = _resampler_shapes(text_width, encoder, text_width, max(1, text_width // 64))
        shapes |= {f"perceiver_resampler.{name}": shape for name, shape in resampler.items()}
    shapes = _with_attention(shapes, text_width, layers)
    for number in range(2 * len(layers) if rank else 0):
        channels = layers[number // 2]
        for role in ("q", "k", "v", "out"):
            inputs = text_width if number % 2 and role in "kv" else channels
            shapes[f"ip_adapter.{number}.to_{role}_lora.down.weight"] = (rank, inputs)
            shapes[f"ip_adapter.{number}.to_{role}_lora.up.weight"] = (channels, rank)
    return shapes


def drawn(shapes, seed=0):
    return {name: draw(name, shape, seed) for name, shape in shapes.items()}


def write_encoder(folder, encoder=SMALL, seed=0):
    """A transformers folder."""
    save(Path(folder) / "model.safetensors", drawn(encoder_shapes(encoder), seed), {"format": "pt"})
    (Path(folder) / "config.json").write_text(json.dumps(encoder.settings))
    return Path(folder)


def write_adapter(path, unet="sd1", plus=False, encoder=SMALL, seed=0):
    """`unet` is demo, or a family of `small_models`."""
    return save(path, drawn(adapter_shapes(*UNETS[unet], plus, encoder), seed))


def faceid_gain(name):
    """The first layer is larger than usual, since it reads a vector of length 1, and the LoRA is smaller."""
    return 20 if name == "image_proj.proj.0.weight" else 0.25 if "lora.up" in name else 1


def write_faceid(path, unet="sd1", plus=False, seed=0, **sizes):
    tensors = drawn(faceid_shapes(*UNETS[unet], plus, **sizes), seed)
    return save(path, {name: values * faceid_gain(name) for name, values in tensors.items()})


def write_arcface(path, side=112, width=512):
    """It has the input and the output of w600k_r50.onnx, and multiplies a coarse copy of the face by a matrix."""
    from onnx import TensorProto, helper, numpy_helper, save_model

    nodes = [
        helper.make_node("AveragePool", ["input.1"], ["coarse"], kernel_shape=[side // 8] * 2, strides=[side // 8] * 2),
        helper.make_node("Flatten", ["coarse"], ["flat"]),
        helper.make_node("Gemm", ["flat", "matrix"], ["683"], transB=1),
    ]
    inputs = [helper.make_tensor_value_info("input.1", TensorProto.FLOAT, ["None", 3, side, side])]
    outputs = [helper.make_tensor_value_info("683", TensorProto.FLOAT, [1, width])]
    matrix = numpy_helper.from_array(draw("matrix", (width, 3 * 8 * 8)).astype("f4"), "matrix")
    graph = helper.make_graph(nodes, "arcface", inputs, outputs, [matrix])
    save_model(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)], ir_version=6), path)
    return path


def write_for_demo(folder, plus=False):
    """An adapter's file, and its encoder's folder `image_encoder` beside it."""
    adapter = write_adapter(Path(folder) / f"ip-adapter{'-plus' * plus}_demo.safetensors", "demo", plus)
    return adapter, write_encoder(Path(folder) / "image_encoder")


def nested(path):
    """An adapter's tensors as its .bin file holds them, and as diffusers takes them."""
    from safetensors.torch import load_file

    halves = {"image_proj": {}, "ip_adapter": {}}
    for name, tensor in load_file(path).items():
        half, _, rest = name.partition(".")
        halves[half][rest] = tensor
    return halves


def their_processor(encoder=SMALL):
    from transformers import CLIPImageProcessorPil

    return CLIPImageProcessorPil(size=encoder.side, crop_size=encoder.side)


def their_crop(photo, landmarks, side):
    """A face in RGB, aligned with the libraries that InsightFace uses, and to its template for that side."""
    import cv2
    from skimage.transform import estimate_transform

    template = [[38.2946, 51.6963], [73.5318, 51.5014], [56.0252, 71.7366], [41.5493, 92.3655], [70.7299, 92.2041]]
    targets = np.add(template, (8, 0)) * side / 128 if side % 112 else np.array(template) * side / 112
    matrix = estimate_transform("similarity", landmarks, targets).params[:2]
    return cv2.warpAffine(np.asarray(photo), matrix, (side, side), borderValue=0.0)


def their_identity(arcface, photo, landmarks):
    """The normalised embedding, from a picture in OpenCV's order of colours."""
    import cv2
    import onnxruntime

    face = cv2.cvtColor(their_crop(photo, landmarks, 112), cv2.COLOR_RGB2BGR)
    blob = cv2.dnn.blobFromImages([face], 1 / 127.5, (112, 112), (127.5,) * 3, swapRB=True)
    [[embedding]] = onnxruntime.InferenceSession(arcface).run(None, {"input.1": blob})
    return embedding / np.linalg.norm(embedding)


def their_embeddings(pipeline, index, identities=(), pictures=(), shortcut=True):
    """One entry of `ip_adapter_image_embeds`, with its negative half. FaceID Plus is given its `pictures` apart."""
    import diffusers
    import torch

    projector = pipeline.unet.encoder_hid_proj.image_projection_layers[index]
    device = pipeline.unet.device
    if pictures:
        reads_states = not isinstance(projector, diffusers.models.embeddings.ImageProjection)
        with torch.no_grad():
            seen = torch.stack(pipeline.encode_image(list(pictures), device, 1, reads_states)[::-1])
        if not len(identities):
            return seen
        projector.clip_embeds, projector.shortcut = seen, shortcut
    known = torch.tensor(np.array(identities), device=device)
    return torch.stack([0 * known, known])
