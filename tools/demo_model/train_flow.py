"""Train a small FLUX.2 klein on the demo model's scenes: python tools/demo_model/train_flow.py FOLDER [--seconds 240]

It does not ship. It is for judging methods that change a transformer's picture, which random weights cannot do.
First the VAE trains, and then the transformer. FOLDER.png shows scenes, their reconstructions and samples.
It needs a GPU; --rehearse runs every line at toy size on any machine.
"""

import itertools
import math
import random
import time
from pathlib import Path
from typing import Any

import scenes
import torch
import torch.nn.functional as F
from captions import END, START, UNKNOWN, WORDS, caption
from flow_networks import (
    CELLS,
    CHANNELS,
    SIZE,
    STATES,
    TEXT_TOKENS,
    TEXT_WIDTH,
    FlowNetworks,
    RotaryTable,
    build_networks,
    save_folder,
)
from optimiser import Trainer
from torch import Tensor
from train import SAMPLE_PROMPTS, latents_of, on_best_device, pixels_of, read_arguments, save_sheet, signed, vae_trainer

from sdnet.families.flux2 import KleinModel
from sdnet.text import qwen

VAE_SHARE = 0.25
SHIFT = 3
# Padding is most of klein's sequence. A training step keeps the prompt and a weighted sample of the padding.
PROMPT_TOKENS, PADDING_SAMPLE = 40, 24
CAPTION_WORDS = 22
FILLER = "a"  # it stands for every word that the captions do not have


def tokens_of(prompt: str, length: int) -> list[int]:
    tokens = qwen.tokenize(KleinModel.template.format(prompt))
    return (tokens + [qwen.PAD] * length)[:length]


def prompt_of(facts: list[int], rng: random.Random) -> str:
    indices, _ = caption(facts, rng)
    words = [WORDS[index] for index in indices if WORDS[index] not in (START, END)]
    return " ".join(words[:CAPTION_WORDS]).replace(UNKNOWN, FILLER)


def fill_embeddings(text_encoder: Any, tokens: Tensor) -> None:
    """Give a random row to each token of the captions, and the filler's row to all others."""
    table, known = text_encoder.get_input_embeddings().weight, tokens.unique()
    table[:] = torch.randn(TEXT_WIDTH)
    known = known[~torch.isin(known, torch.tensor(qwen.tokenize(f"{FILLER} {FILLER}")))]
    table[known] = torch.randn(len(known), TEXT_WIDTH)


def prepare(transformer: Any) -> None:
    """The transformer rounds the time to its input's type. So its input stays float32, and is cast after that."""
    transformer.pos_embed = RotaryTable(transformer.pos_embed)
    time_embedder = transformer.time_guidance_embed.timestep_embedder
    for layer in (transformer.x_embedder, transformer.context_embedder, time_embedder.linear_1):
        layer.register_forward_pre_hook(lambda layer, inputs: inputs[0].to(layer.weight.dtype))


def velocity(
    nets: FlowNetworks, x: Tensor, sigma: Tensor, tokens: Tensor, places: Tensor, bias: Tensor | None = None
) -> Tensor:
    """`places` are the positions of the text's tokens, and `bias` is added to each key's attention scores."""
    return nets.transformer(
        hidden_states=x,
        encoder_hidden_states=nets.text_encoder.get_input_embeddings()(tokens).repeat(1, 1, STATES),
        timestep=sigma,
        img_ids=TEXT_TOKENS + torch.arange(CELLS**2),
        txt_ids=places,
        joint_attention_kwargs={"attention_mask": bias},
    ).sample.float()


def shifted(times: Tensor) -> Tensor:
    return SHIFT * times / (1 + (SHIFT - 1) * times)


def packed(latents: Tensor) -> Tensor:
    return F.pixel_unshuffle(latents, 2).flatten(2).mT


def unpacked(x: Tensor) -> Tensor:
    return F.pixel_shuffle(x.mT.unflatten(2, (CELLS, CELLS)), 2)


def flow_trainer(nets: FlowNetworks, tokens: Tensor, latents: Tensor, batch: int) -> Trainer:
    bias = torch.zeros(1, 1, 1, PROMPT_TOKENS + PADDING_SAMPLE + CELLS**2, dtype=torch.bfloat16)
    bias[..., PROMPT_TOKENS : -(CELLS**2)] = math.log((TEXT_TOKENS - PROMPT_TOKENS) / PADDING_SAMPLE)

    def loss() -> Tensor:
        chosen, sigma = torch.randint(len(latents), (batch,)), shifted(torch.rand(batch))
        clean = latents[chosen]
        noise = torch.randn_like(clean)
        noisy = torch.lerp(clean, noise, sigma.view(-1, 1, 1))
        padding = torch.randint(PROMPT_TOKENS, TEXT_TOKENS, (PADDING_SAMPLE,))
        places = torch.cat([torch.arange(PROMPT_TOKENS), padding])
        error = velocity(nets, noisy, sigma, tokens[chosen], places, bias) - (noise - clean)
        return error.square().mean()[None]

    return Trainer("flow", nets.transformer.parameters(), loss)


def samples(nets: FlowNetworks, steps: int) -> Tensor:
    tokens = torch.tensor([tokens_of(prompt, TEXT_TOKENS) for prompt in SAMPLE_PROMPTS])
    x = torch.randn(len(tokens), CELLS**2, CHANNELS)
    for sigma, following in itertools.pairwise(shifted(torch.linspace(1, 0, steps + 1))):
        x = x + (following - sigma) * velocity(nets, x, sigma.expand(len(x)), tokens, torch.arange(TEXT_TOKENS))
    return pixels_of(nets.vae, unpacked(x))


@torch.no_grad()
def show(nets: FlowNetworks, data: scenes.Scenes, step_counts: tuple[int, ...], path: Path) -> None:
    """Rows: scenes, their reconstructions, and samples at each count of steps."""
    pixels = signed(data.pixels[torch.linspace(0, len(data.pixels) - 1, len(SAMPLE_PROMPTS)).long()])
    rows = [pixels, pixels_of(nets.vae, latents_of(nets.vae, pixels))]
    rows += [samples(nets, steps) for steps in step_counts]
    save_sheet(rows, path)


def main() -> None:
    args = read_arguments(__doc__, seconds=240)
    start = time.monotonic()
    rounds, chunk, vae_batch, batch = (1, 1, 1, 1) if args.rehearse else (16, 512, 8, 64)
    nets = on_best_device(build_networks)
    prepare(nets.transformer)

    data, rng = scenes.draw_all(rounds, chunk, SIZE), random.Random(0)
    prompts = [prompt_of(facts, rng) for facts in data.facts.tolist()]
    tokens = torch.tensor([tokens_of(prompt, PROMPT_TOKENS) + [qwen.PAD] * PADDING_SAMPLE for prompt in prompts])
    fill_embeddings(nets.text_encoder, tokens)
    latents = torch.randn(len(tokens), CELLS**2, CHANNELS)
    # Both stages are set up before either trains, so that a fault in the second shows at once.
    first, second = vae_trainer(nets.vae, data, vae_batch), flow_trainer(nets, tokens, latents, batch)
    ready, end = time.monotonic(), start + args.seconds
    print(f"{len(latents)} scenes, ready after {ready - start:.0f} s", flush=True)

    first.train_until(ready + VAE_SHARE * (end - ready))
    with torch.no_grad(), torch.autocast(latents.device.type, torch.bfloat16):
        latents.copy_(torch.cat([packed(latents_of(nets.vae, signed(part))) for part in data.pixels.split(128)]))
    print(f"latents: mean {latents.mean():.2f}, deviation {latents.std():.2f}", flush=True)
    second.train_until(end)
    with torch.device("cpu"):
        save_folder(nets, args.folder)
    show(nets, data, (1,) if args.rehearse else (4, 16), args.folder.with_suffix(".png"))


if __name__ == "__main__":
    main()
