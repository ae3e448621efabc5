"""diffusers' side of peers.py, at its fastest: channels last, and on CUDA with fused QKV and torch.compile."""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from diffusers import (
    AutoencoderKL,
    CosmosTransformer3DModel,
    Flux2Transformer2DModel,
    Krea2Transformer2DModel,
    UNet2DConditionModel,
    ZImageTransformer2DModel,
)

from sdnet_proto.quants import QUANTS, random_blocks, row_bytes

TYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}
KLEIN_4B = {"num_attention_heads": 24, "joint_attention_dim": 7680, "guidance_embeds": False}
ANIMA = {"num_attention_heads": 16, "rope_scale": (1.0, 4.0, 4.0), "extra_pos_embed_type": None}
VAE = {
    "block_out_channels": (128, 256, 512, 512),
    "layers_per_block": 2,
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
}
UNETS: dict[str, dict[str, Any]] = {
    "sd15": {"cross_attention_dim": 768, "sample_size": 64},
    "sdxl": {
        "cross_attention_dim": 2048,
        "block_out_channels": (320, 640, 1280),
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        "transformer_layers_per_block": (1, 2, 10),
        "attention_head_dim": (5, 10, 20),
        "use_linear_projection": True,
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 256,
        "projection_class_embeddings_input_dim": 2816,
    },
}


def made_up(kind: type, settings: dict[str, Any], device: str, dtype: torch.dtype) -> Any:
    """Random weights that keep activations near 1: zeros would run faster than real weights do."""
    with torch.device("meta"):
        module = kind(**settings)
    module = module.to(dtype).to_empty(device=device).eval().requires_grad_(False)
    block = torch.randn(65521, device=device)
    for weight in module.parameters():
        values = (block / weight[0].numel() ** 0.5).to(dtype).repeat(weight.numel() // len(block) + 1)
        weight.copy_(values[: weight.numel()].view(weight.shape))
    return module.to(memory_format=torch.channels_last)


def _as_gguf(module: Any, quant: str, dtype: torch.dtype) -> None:
    """The layers that sdnet's made-up model has quantised, in diffusers' own GGUF layer."""
    import gguf
    from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

    data, values = random_blocks(quant, 0)
    for name, layer in list(module.named_modules()):
        if isinstance(layer, torch.nn.Linear) and layer.weight.numel() >= 1 << 22:
            blocks, (rows, depth) = data.reshape(-1, QUANTS[quant].nbytes).copy(), layer.weight.shape
            for offset, value in QUANTS[quant].halves.items():
                blocks[:, offset : offset + 2] = np.float16([value / values.std() / depth**0.5]).view(np.uint8)
            stored = torch.tensor(np.resize(blocks, (rows, row_bytes(quant, depth))), device=layer.weight.device)
            packed = GGUFLinear(depth, rows, compute_dtype=dtype, device="meta")
            packed.weight = GGUFParameter(stored, quant_type=gguf.GGMLQuantizationType[quant.upper()])
            packed.bias = layer.bias
            module.set_submodule(name, packed)


def compile_blocks(model: Any) -> None:
    model._repeated_blocks = model._repeated_blocks or ["CosmosTransformerBlock"]  # Cosmos does not list its own
    model.compile_repeated_blocks()


def transformer_step(args: argparse.Namespace, noise: Callable[..., torch.Tensor]) -> Callable[[], object]:
    dtype, side, time = TYPES[args.dtype], args.size // 16, noise(1).fill_(0.5)
    if args.family == "klein":
        depths = {"num_layers": 5, "num_single_layers": 20}
        model = made_up(Flux2Transformer2DModel, KLEIN_4B | depths, args.device, dtype)
        places = [torch.randint(64, (count, 4), device=args.device) for count in (side**2, 512)]
        inputs = (noise(1, side**2, 128), noise(1, 512, 7680), time, *places)
    elif args.family == "krea2":
        model = made_up(Krea2Transformer2DModel, {}, args.device, dtype)
        places = torch.randint(64, (side**2 + 128, 3), device=args.device)
        # With no padding it needs no mask. It fuses the text's states at every step, as its pipeline does.
        inputs = (noise(1, side**2, 64), noise(1, 128, 12, 2560), time, places)
    elif args.family == "anima":
        # The mask of padding is given as a channel, since diffusers would resize it with torchvision.
        settings = ANIMA | {"in_channels": 17, "concat_padding_mask": False}
        model = made_up(CosmosTransformer3DModel, settings, args.device, dtype)
        inputs = (noise(2, 17, 1, 2 * side, 2 * side), time.repeat(2), noise(2, 512, 1024))
    else:
        model = made_up(ZImageTransformer2DModel, {}, args.device, dtype)
        inputs = ([noise(16, 1, 2 * side, 2 * side)], time, [noise(128, 2560)])
    if args.weights != "plain":
        _as_gguf(model, args.weights, dtype)
    if args.device == "cuda" and not args.no_compile:
        compile_blocks(model)
    return lambda: model(*inputs)


def as_cuda_graph(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    graph, held = torch.cuda.CUDAGraph(), []

    def replay(*inputs: torch.Tensor) -> torch.Tensor:
        if not held:
            held.extend(x.clone() for x in inputs)
            function(*held)
            with torch.cuda.graph(graph):
                held.append(function(*held))
        for target, x in zip(held, inputs, strict=False):
            target.copy_(x)
        graph.replay()
        return held[-1]

    return replay


def whole_picture(args: argparse.Namespace, unet: Any, vae: Any, step: Any, decode: Any) -> Callable[[], object]:
    from diffusers import EulerDiscreteScheduler, StableDiffusionPipeline
    from transformers import CLIPTextConfig, CLIPTextModel

    with torch.device(args.device):
        clip = CLIPTextModel(CLIPTextConfig(hidden_size=768, intermediate_size=3072, num_attention_heads=12))
    clip, tokens = clip.to(unet.dtype).eval(), torch.randint(49000, (2, 77))
    scheduler = EulerDiscreteScheduler(1000, 0.00085, 0.012, "scaled_linear", steps_offset=1)
    # Inputs laid out otherwise than in the other rows would be compiled for again.
    unet.forward = lambda x, t, encoder_hidden_states, **_: (step(x.contiguous(), t, encoder_hidden_states),)
    vae.decode = lambda x, **_: (decode(x.contiguous()),)
    pipeline = StableDiffusionPipeline(vae, None, None, unet, scheduler, None, None, requires_safety_checker=False)
    pipeline.set_progress_bar_config(disable=True)

    def draw() -> object:
        negative, positive = clip(tokens.to(args.device)).last_hidden_state.chunk(2)
        settings = {"height": args.size, "width": args.size, "num_inference_steps": args.steps}
        return pipeline(prompt_embeds=positive, negative_prompt_embeds=negative, **settings).images[0]

    return draw


def unet_work(args: argparse.Namespace, noise: Callable[..., torch.Tensor]) -> dict[str, Callable[[], object]]:
    cuda, dtype, cells = args.device == "cuda", TYPES[args.dtype], args.size // 8
    unet = made_up(UNet2DConditionModel, UNETS[args.family], args.device, dtype)
    vae = made_up(AutoencoderKL, VAE, args.device, dtype)

    def fastest(function: Any) -> Any:
        if not cuda:
            return function
        return as_cuda_graph(function) if args.no_compile else torch.compile(function, mode="reduce-overhead")

    if cuda:
        unet.fuse_qkv_projections()
    added = {"text_embeds": noise(2, 1280), "time_ids": noise(2, 6)} if args.family == "sdxl" else None
    predict, expand = unet.forward, vae.decode
    step = fastest(lambda x, t, text: predict(x, t, text, added_cond_kwargs=added, return_dict=False)[0])
    decode = fastest(lambda x: expand(x, return_dict=False)[0])
    latents, text = noise(2, 4, cells, cells), noise(2, 77, unet.config.cross_attention_dim)
    timestep, latent = torch.tensor(500.0, device=args.device), noise(1, 4, cells, cells)
    work = {"step": lambda: step(latents, timestep, text), "decode": lambda: decode(latent)}
    if "picture" in args.rows:
        work["picture"] = whole_picture(args, unet, vae, step, decode)
    return work


@contextmanager
def contender(args: argparse.Namespace) -> Iterator[Callable[[str], dict[str, float]]]:
    cuda, dtype = args.device == "cuda", TYPES[args.dtype]
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    if args.threads:
        torch.set_num_threads(args.threads)

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=args.device)

    work = unet_work(args, noise) if args.family in UNETS else {"step": transformer_step(args, noise)}

    def seconds(row: str) -> float:
        began = time.perf_counter()
        work[row]()
        if cuda:
            torch.cuda.synchronize()
        return time.perf_counter() - began

    def measure(row: str) -> dict[str, float]:
        if row not in work:
            return {}
        if not cuda:
            return {row: seconds(row)}
        if row != "picture":
            seconds(row)  # wakes the card from idling, as the step before would
        return {row: seconds(row), "device_bytes": torch.cuda.max_memory_reserved()}

    for row in work.keys() & args.rows:
        for _ in range(3 if cuda else 1):
            seconds(row)
    if cuda:
        torch.cuda.empty_cache()  # the plain weights that quantised ones replaced
        torch.cuda.reset_peak_memory_stats()
    yield measure
