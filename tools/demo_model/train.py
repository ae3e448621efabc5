"""Train the built-in demo model: python tools/demo_model/train.py FOLDER [--seconds 230]

First the VAE, then the text encoder, UNet and ControlNet together. FOLDER is written after each stage, and
FOLDER.png shows reconstructions and samples. It needs a GPU; --rehearse runs every line at toy size on any machine.
"""

import argparse
import copy
import itertools
import random
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import scenes
import torch
import torch.nn.functional as F
from captions import SmallVocabulary, caption, encode
from networks import SIDE, Networks, build_networks, build_scheduler, save_folder
from optimiser import Trainer
from PIL import Image
from torch import Tensor

VAE_SHARE = 0.33
# Stable Diffusion 1.5's latents map to colours by about this matrix. Learning the same makes previews work.
LATENT_COLOURS = [[0.35, 0.23, 0.32], [0.33, 0.5, 0.24], [-0.28, 0.18, 0.27], [-0.21, -0.26, -0.72]]
SAMPLE_PROMPTS = (
    "a red house in a meadow at sunset",
    "a lighthouse at dusk",
    "a yellow boat at night",
    "a pink tree in the snow by day",
    "a purple balloon over the desert on the left",
    "a red lighthouse by the sea at night",
    "a blue house on a sunny day",
    "a photo of a cat",
)


def signed(pixels: Tensor) -> Tensor:
    return pixels.float() / 127.5 - 1


def latents_of(vae: Any, pixels: Tensor) -> Tensor:
    return vae.quant_conv(vae.encoder(pixels.to(vae.dtype)))[:, :4].float()


def pixels_of(vae: Any, latents: Tensor) -> Tensor:
    return vae.decoder(vae.post_quant_conv(latents.to(vae.dtype))).float()


def vae_trainer(vae: Any, data: scenes.Scenes, batch: int) -> Trainer:
    colours = torch.tensor(LATENT_COLOURS)

    def loss() -> Tensor:
        pixels = signed(data.pixels[torch.randint(len(data.pixels), (batch,))])
        latents = latents_of(vae, pixels)
        # A decoder that has seen noisy latents forgives a small UNet its mistakes.
        error = pixels_of(vae, latents + 0.2 * torch.rand(batch, 1, 1, 1) * torch.randn_like(latents)) - pixels
        edges = error.diff(dim=2).abs().mean() + error.diff(dim=3).abs().mean()
        preview = torch.einsum("nchw,cd->ndhw", F.avg_pool2d(latents, 2), colours) - F.avg_pool2d(pixels, 16)
        spread = 0.02 * (latents.square().mean() - 0.9).square() + 0.01 * latents.mean((0, 2, 3)).square().mean()
        return torch.stack(
            [error.abs().mean(), 2 * error.square().mean(), edges, 0.2 * preview.square().mean(), spread]
        )

    return Trainer("vae", vae.parameters(), loss)


def diffusion_trainer(
    nets: Networks, text: SmallVocabulary, data: scenes.Scenes, latents: Tensor, batch: int
) -> Trainer:
    rng = random.Random(0)
    words, stated = map(torch.tensor, zip(*(caption(facts, rng) for facts in data.facts.tolist()), strict=True))
    with torch.device("cpu"):
        kept = build_scheduler().alphas_cumprod
    kept, controlled = kept.to(latents.device), batch // 4

    def loss() -> Tensor:
        chosen, times = torch.randint(len(latents), (batch,)), torch.randint(len(kept), (batch,))
        clean, alpha = latents[chosen], kept[times].sqrt().view(-1, 1, 1, 1)
        sigma = (1 - alpha.square()).sqrt()
        # Strong guidance pushes a latent away from the other scenes. Learning to undo that keeps colours from burning.
        push = (2.5 * torch.rand_like(alpha) - 1.5).clamp(min=0) * (sigma / alpha / 3).clamp(max=1)
        others = (clean.roll(1, 0) + clean.roll(2, 0) + clean.roll(3, 0)) / 3
        noisy = alpha * (clean + push * (clean - others)) + sigma * torch.randn_like(clean)
        encoding = text(words[chosen])
        inputs = (noisy.bfloat16(), times, encoding)
        hint = data.outlines[chosen[:controlled]].bfloat16().expand(-1, 3, -1, -1).contiguous()
        down, middle = nets.controlnet(*(x[:controlled] for x in inputs), hint, return_dict=False)
        *down, middle = (F.pad(x, (0, 0, 0, 0, 0, 0, 0, batch - controlled)) for x in (*down, middle))
        velocity = nets.unet(*inputs, down_block_additional_residuals=down, mid_block_additional_residual=middle).sample
        error = (velocity.float() - (alpha * noisy - clean) / sigma).square().mean((1, 2, 3)) / batch
        reading = 0.05 * text.reading_loss(encoding, stated[chosen])
        return torch.stack([error[controlled:].sum(), error[:controlled].sum(), reading])

    return Trainer("diffusion", itertools.chain(*(n.parameters() for n in (text, nets.unet, nets.controlnet))), loss)


@torch.no_grad()
def save(nets: Networks, text: SmallVocabulary, folder: Path) -> None:
    """Training used unit latents and no variance; the saved VAE has Stable Diffusion's scale."""
    text.fill_full_table()
    vae = copy.deepcopy(nets.vae)
    vae.quant_conv.weight[:4] /= vae.config.scaling_factor
    vae.quant_conv.bias[:4] /= vae.config.scaling_factor
    vae.quant_conv.weight[4:], vae.quant_conv.bias[4:] = 0, -8
    vae.post_quant_conv.weight *= vae.config.scaling_factor
    with torch.device("cpu"):
        save_folder(replace(nets, vae=vae), folder)


@torch.no_grad()
def samples(nets: Networks, text: SmallVocabulary, hint: Tensor | None, guidance: float, steps: int) -> Tensor:
    with torch.device("cpu"):
        scheduler = build_scheduler()
        scheduler.set_timesteps(steps)
    count = len(SAMPLE_PROMPTS)
    encoding = text(torch.tensor([encode(prompt.split()) for prompt in (*[""] * count, *SAMPLE_PROMPTS)]))
    sigmas = scheduler.sigmas.tolist()
    x = sigmas[0] * torch.randn(count, 4, SIDE // 8, SIDE // 8)
    for timestep, (sigma, following) in zip(scheduler.timesteps.tolist(), itertools.pairwise(sigmas), strict=True):
        alpha = (1 + sigma**2) ** -0.5
        inputs = (alpha * x.repeat(2, 1, 1, 1), timestep, encoding)
        down, middle = (
            (None, None) if hint is None else nets.controlnet(*inputs, hint.repeat(2, 1, 1, 1), return_dict=False)
        )
        both = nets.unet(*inputs, down_block_additional_residuals=down, mid_block_additional_residual=middle).sample
        clean = alpha**2 * x - sigma * alpha * torch.lerp(*both.chunk(2), guidance)
        x = clean + following / sigma * (x - clean)
    return pixels_of(nets.vae, x)


@torch.no_grad()
def show(nets: Networks, text: SmallVocabulary, data: scenes.Scenes, steps: int, path: Path) -> None:
    """Rows: scenes, their reconstructions, their outlines, samples that follow those, samples at guidance 7 and 2."""
    chosen = torch.linspace(0, len(data.pixels) - 1, len(SAMPLE_PROMPTS)).long()
    pixels, hint = signed(data.pixels[chosen]), data.outlines[chosen].float().expand(-1, 3, -1, -1)
    rows = [pixels, pixels_of(nets.vae, latents_of(nets.vae, pixels)), 2 * hint - 1]
    rows += [samples(nets, text, *settings, steps) for settings in ((hint, 2), (None, 7), (None, 2))]
    save_sheet(rows, path)


def save_sheet(rows: list[Tensor], path: Path) -> None:
    sheet = torch.cat([torch.cat(list(row), 2) for row in rows], 1)
    Image.fromarray(((sheet.clamp(-1, 1) + 1) * 127.5).byte().permute(1, 2, 0).cpu().numpy()).save(path)


def read_arguments(description: str, seconds: float) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=seconds, help="when training ends, counted from the start")
    parser.add_argument("--rehearse", action="store_true")
    return parser.parse_args()


def on_best_device(build: Callable[[], Any]) -> Any:
    """Build the networks from a fixed seed, and move them and all later tensors to the card if there is one."""
    torch.manual_seed(0)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it compiles each shape for seconds
    nets, device = build(), "cuda" if torch.cuda.is_available() else "cpu"
    for network in vars(nets).values():
        network.to(device)
    torch.set_default_device(device)
    return nets


def main() -> None:
    args = read_arguments(__doc__, seconds=230)
    start = time.monotonic()
    rounds, chunk, vae_batch, batch = (1, 4, 1, 8) if args.rehearse else (16, 1024, 32, 256)
    nets = on_best_device(build_networks)

    data = scenes.draw_all(rounds, chunk)
    latents = torch.randn(len(data.pixels), 4, SIDE // 8, SIDE // 8)
    text = SmallVocabulary(nets.text_encoder)
    # Both stages are set up before either trains, so that a fault in the second shows at once.
    first, second = vae_trainer(nets.vae, data, vae_batch), diffusion_trainer(nets, text, data, latents, batch)
    ready, end = time.monotonic(), start + args.seconds
    print(f"{len(latents)} scenes, ready after {ready - start:.0f} s", flush=True)

    first.train_until(ready + VAE_SHARE * (end - ready))
    save(nets, text, args.folder)
    with torch.no_grad(), torch.autocast(latents.device.type, torch.bfloat16):
        latents.copy_(torch.cat([latents_of(nets.vae, signed(part)) for part in data.pixels.split(256)]))
    print(f"latents: mean {latents.mean((0, 2, 3)).tolist()}, deviation {latents.std((0, 2, 3)).tolist()}", flush=True)
    second.train_until(end)
    save(nets, text, args.folder)
    show(nets, text, data, 1 if args.rehearse else 20, args.folder.with_suffix(".png"))


if __name__ == "__main__":
    main()
