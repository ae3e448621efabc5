"""A small model of FLUX.2 klein's architecture, and the diffusers folder that holds it."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLFlux2, FlowMatchEulerDiscreteScheduler, Flux2Transformer2DModel
from torch import Tensor, nn
from transformers import Qwen3Config, Qwen3ForCausalLM

SIZE, CELLS, CHANNELS = 256, 16, 16  # pixels on a side, tokens on a side, and the values in a token
TEXT_TOKENS, TEXT_WIDTH, STATES = 512, 32, 3  # klein pads a prompt to 512 tokens, and reads three hidden states


@dataclass
class FlowNetworks:
    # diffusers builds its classes dynamically, which hides their attributes from type checkers.
    text_encoder: Any
    vae: Any
    transformer: Any


def build_networks() -> FlowNetworks:
    vae = AutoencoderKLFlux2(
        block_out_channels=(16, 32, 48, 64),
        layers_per_block=1,
        latent_channels=CHANNELS // 4,
        norm_num_groups=8,
        mid_block_add_attention=False,
        sample_size=SIZE,
    )
    return FlowNetworks(_text_encoder(), vae, _transformer())


def _text_encoder() -> Any:
    """Its layers add nothing, so each state is the token's embedding. The transformer does all of the reading."""
    config = Qwen3Config(
        hidden_size=TEXT_WIDTH,
        intermediate_size=TEXT_WIDTH,
        num_hidden_layers=28,
        num_attention_heads=1,
        num_key_value_heads=1,
        head_dim=TEXT_WIDTH,
        tie_word_embeddings=True,
    )
    encoder = Qwen3ForCausalLM(config).requires_grad_(False)
    for name, weight in encoder.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weight.zero_()
    return encoder


def _transformer() -> Any:
    transformer: Any = Flux2Transformer2DModel(
        in_channels=CHANNELS,
        num_layers=2,
        num_single_layers=8,
        attention_head_dim=64,
        num_attention_heads=6,
        joint_attention_dim=STATES * TEXT_WIDTH,
        axes_dims_rope=(16, 16, 16, 16),
        guidance_embeds=False,
    )
    # Each block starts as the identity, as in DiT (Peebles and Xie 2023).
    for name, weight in transformer.named_parameters():
        if "modulation" in name or name.startswith(("norm_out", "proj_out")):
            nn.init.zeros_(weight)
    return transformer


class RotaryTable(nn.Module):
    """Takes the place of the transformer's `pos_embed`, and looks up a token's angles by its place in the sequence."""

    def __init__(self, pos_embed: nn.Module) -> None:
        super().__init__()
        zero, cells = torch.arange(1), torch.arange(CELLS)
        text = torch.cartesian_prod(zero, zero, zero, torch.arange(TEXT_TOKENS))
        picture = torch.cartesian_prod(zero, cells, cells, zero)
        self.cosines, self.sines = pos_embed(torch.cat([text, picture]))

    def forward(self, places: Tensor) -> tuple[Tensor, Tensor]:
        return self.cosines[places], self.sines[places]


@torch.no_grad()
def save_folder(networks: FlowNetworks, folder: Path) -> None:
    """Write a half-precision diffusers folder. It has no tokenizer, since sdnet ships Qwen's vocabulary."""
    copies = {name: copy.deepcopy(network).cpu().half() for name, network in vars(networks).items()}
    # Training used no variance. Its latents have unit scale, which is what the untouched batch norm states.
    quant_conv = copies["vae"].quant_conv
    quant_conv.weight[CHANNELS // 4 :] = 0
    quant_conv.bias[CHANNELS // 4 :] = -8
    for name, network in copies.items():
        network.save_pretrained(folder / name)
    scheduler: Any = FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    scheduler.save_pretrained(folder / "scheduler")
    index = {"_class_name": "Flux2KleinPipeline", "is_distilled": True}  # so that it draws without guidance
    (folder / "model_index.json").write_text(json.dumps(index, indent=2) + "\n")
