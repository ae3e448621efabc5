"""diffusers' side of peers.py, at its fastest: channels last, and on CUDA with torch.compile.

| Family | Compiled |
| SD 1.5 | The whole UNet, with fused QKV, and the VAE decoder, both as CUDA graphs |
| SDXL | The UNet's blocks, with fused QKV, inside one CUDA graph. The whole UNet would take many minutes |
| Transformers | Their repeated blocks |

All but SD 1.5 also give a second figure, with the VAE decoder compiled.
"""

from __future__ import annotations

import argparse
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
from accelerate import init_empty_weights
from diffusers_pipelines import networks, pipeline_of
from peers_cases import UNETS, Case, Entrant, new_prompts

from sdnet_proto.quants import QUANTS, random_blocks, row_bytes

TYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "auto": torch.bfloat16, "f32": torch.float32}


def _laid_out(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    layout = torch.channels_last if like.ndim == 4 else torch.contiguous_format
    return values.as_strided(like.shape, torch.empty(like.shape, device="meta", memory_format=layout).stride())


def _share_weights(modules: Iterable[torch.nn.Module], device: str, dtype: torch.dtype) -> torch.Tensor:
    """Lay all the weights over one tensor. That is enough to compile with, and leaves the card to the others."""
    modules = list(modules)
    largest = max(weight.numel() for module in modules for weight in module.parameters())
    shared = torch.full((largest,), 1e-4, dtype=dtype, device=device)
    for module in modules:
        for layer in module.modules():
            for name, weight in list(layer.named_parameters(recurse=False)):
                setattr(layer, name, torch.nn.Parameter(_laid_out(shared, weight), requires_grad=False))
        torch.nn.Module.to(module.eval(), device)  # its buffers
    return shared


def _randomise(module: torch.nn.Module) -> None:
    """Give each weight its own memory, and values that keep activations near 1: zeros would run faster."""
    noise = torch.randn(65521, device=next(module.parameters()).device)
    for name, weight in module.named_parameters():
        if weight.is_floating_point():
            is_vector = weight.numel() == max(weight.shape, default=1)
            centre = 0 if name.endswith("bias") else 1
            values = centre + 0.05 * noise if is_vector else noise * (weight.numel() // len(weight)) ** -0.5
            values = values[: weight.numel()].to(weight.dtype)
            weight.data = _laid_out(values.repeat(-(-weight.numel() // len(values))), weight)


def _as_gguf(module: Any, quant: str, dtype: torch.dtype) -> None:
    """Put the large layers in diffusers' own GGUF layer."""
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


def _wrap_unet(unet: Any, wrap: Callable[..., Any]) -> None:
    """The wrapper gets a function of tensors alone. Inputs in another layout would be compiled for again."""
    forward = unet.forward

    def predict(x: torch.Tensor, t: torch.Tensor, text: torch.Tensor, *added: torch.Tensor) -> torch.Tensor:
        conditions = dict(zip(("text_embeds", "time_ids"), added, strict=True)) if added else None
        return forward(x, t, text, added_cond_kwargs=conditions, return_dict=False)[0]

    wrapped = wrap(predict)

    def call(x: Any, t: Any, encoder_hidden_states: Any, added_cond_kwargs: Any = None, **_: Any) -> tuple[Any]:
        return (wrapped(x.contiguous(), t, encoder_hidden_states, *(added_cond_kwargs or {}).values()),)

    unet.forward = call


@contextmanager
def _recorded(owner: Any, method: str) -> Iterator[list[Callable[[], object]]]:
    """Collect the calls of a method, as functions that repeat them."""
    original, calls = getattr(owner, method), []

    def record(*arguments: Any, **keywords: Any) -> Any:
        calls.append(partial(original, *arguments, **keywords))
        return calls[-1]()

    record.__wrapped__ = original  # modular pipelines read the signature
    with mock.patch.object(owner, method, record):
        yield calls


class DiffusersSide:
    def __init__(self, entrant: Entrant, case: Case, args: argparse.Namespace, stack: ExitStack) -> None:
        torch.set_grad_enabled(False)
        torch.backends.cudnn.allow_tf32 = False
        if args.threads:
            torch.set_num_threads(args.threads)
        self._entrant = entrant
        self._case = case
        self._rows = args.rows
        self._is_cuda = entrant.device == "cuda"
        self._prompts = new_prompts()
        with init_empty_weights():
            self._parts = networks(entrant.family, args.blocks)
        self._denoiser = self._parts["unet" if entrant.family in UNETS else "transformer"]
        if self._is_cuda and entrant.family in UNETS:
            self._denoiser.fuse_qkv_projections()
        shared = _share_weights(self._parts.values(), entrant.device, TYPES[entrant.dtype])
        if entrant.weights != "plain":
            _as_gguf(self._denoiser, entrant.weights, TYPES[entrant.dtype])
        self._pipeline, self._call = pipeline_of(entrant.family, self._parts, case.guidance)
        self._pipeline.set_progress_bar_config(disable=True)
        self._decoders = {"": self._parts["vae"].decoder.forward}
        self._is_whole_graph = self._is_cuda and entrant.family == "sd15" and not args.no_compile
        if self._is_whole_graph:
            self._compile_whole()
        elif self._is_cuda and not args.no_compile:
            self._compile_blocks()
            self._compile_decoder()
        shared.untyped_storage().resize_(0)  # nothing runs until `load`
        if self._is_cuda:
            torch.cuda.empty_cache()

    def _compile_whole(self) -> None:
        """Its CUDA graphs hold the weights' addresses, so it takes its real weights first."""
        for module in self._parts.values():
            _randomise(module)
        compiled = partial(torch.compile, mode="reduce-overhead")
        _wrap_unet(self._denoiser, compiled)
        vae = self._parts["vae"]
        decode = compiled(partial(vae.decode, return_dict=False))
        vae.decode = lambda x, **_: decode(x.contiguous())
        self._seconds(partial(self._draw, 2))

    def _compile_blocks(self) -> None:
        if self._entrant.family in UNETS:
            torch._dynamo.config.recompile_limit = 32  # its blocks have many sizes
            self._denoiser._repeated_blocks = ["BasicTransformerBlock", "ResnetBlock2D"]
            self._denoiser.compile_repeated_blocks(dynamic=False)
        else:
            # Cosmos does not list its own.
            self._denoiser._repeated_blocks = self._denoiser._repeated_blocks or ["CosmosTransformerBlock"]
            self._denoiser.compile_repeated_blocks()
        self._draw(2)

    def _compile_decoder(self) -> None:
        """The first figure is still worth having if this fails."""
        variant = " with its decoder compiled"
        self._decoders[variant] = torch.compile(self._decoders[""], dynamic=False)
        try:
            self._seconds(partial(self._draw, 2), variant)
        except Exception:
            traceback.print_exc()
            del self._decoders[variant]

    def _draw(self, steps: int) -> None:
        size = {"width": self._case.size, "height": self._case.size}
        drawn = self._pipeline(prompt=next(self._prompts), num_inference_steps=steps, **size, **self._call)
        assert drawn.images[0].size == (self._case.size, self._case.size)

    def _seconds(self, work: Callable[[], object], variant: str = "") -> float:
        self._parts["vae"].decoder.forward = self._decoders[variant]
        began = time.perf_counter()
        work()
        if self._is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter() - began

    def load(self) -> None:
        if not self._is_whole_graph:
            for module in self._parts.values():
                _randomise(module)
            if self._is_cuda and self._entrant.family in UNETS:
                _wrap_unet(self._denoiser, as_cuda_graph)
        steps = 2 if self._is_cuda or self._entrant.family == "qwen-image" else 1  # Qwen's first step fills a cache
        with _recorded(self._denoiser, "forward") as calls, _recorded(self._parts["vae"], "decode") as decodes:
            self._seconds(partial(self._draw, steps))
        last_step = calls[-len(calls) // steps :]
        self._work = {
            "picture": partial(self._draw, self._case.steps),
            "step": lambda: [call() for call in last_step],
            "decode": decodes[-1],
        }
        if self._is_cuda:
            for variant in self._decoders:
                self._seconds(partial(self._draw, 3), variant)
            torch.cuda.reset_peak_memory_stats()

    def measure(self, row: str) -> dict[str, float]:
        figures: dict[str, float] = {}
        if row not in self._work:
            return figures
        for variant in [""] if row == "step" else self._decoders:
            if self._is_cuda and row != "picture":
                self._seconds(self._work[row], variant)  # wakes the card from idling, as the step before would
            figures[row + variant] = self._seconds(self._work[row], variant)
        return figures | ({"device_bytes": torch.cuda.max_memory_reserved()} if self._is_cuda else {})


prepare = DiffusersSide
