"""Small models with random weights, written to disk in a fraction of a second and without importing torch.

`family` is "sd1", "sd2" or "sdxl". Each writer returns the path it was given. diffusers loads the folders too.
Latents are an eighth of the picture, as in the published models, and the native size is 64.
"""

import json
import math
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from sdnet.families.sd import names
from sdnet.families.sd.configs import synthetic_weights_for
from sdnet.families.sd.controlnet import ControlNetConfig, synthetic_controlnet_weights
from sdnet.families.sd.unet import Level, UNetConfig
from sdnet.networks import ClipConfig, TaesdConfig, VaeConfig

FAMILIES = ("sd1", "sd2", "sdxl")
TEXT_WIDTHS = {"sd1": (32,), "sd2": (48,), "sdxl": (32, 48)}
SIZE_WIDTH = 8
VAE = VaeConfig(widths=(32, 32, 32, 64), blocks=1)
TAESD = TaesdConfig(16, (1, 2, 2, 2), (2, 2, 2, 1))
HINT_WIDTHS = (8, 8, 16, 16)


def unet_config(family, inpainting=False):
    """Heads and groups are those that sdnet assumes for a single file."""
    depths = {"sd1": (1, 0), "sd2": (1, 0), "sdxl": (0, 2)}[family]
    levels = [(channels, 8 if family == "sd1" else 1, depth) for channels, depth in zip((32, 64), depths, strict=True)]
    return UNetConfig(
        down=tuple(Level(channels, heads, (depth,)) for channels, heads, depth in levels),
        middle=Level(*levels[-1][:2], (max(depths), 0)),
        up=tuple(Level(channels, heads, (depth,) * 2) for channels, heads, depth in reversed(levels)),
        text_width=sum(TEXT_WIDTHS[family]),
        in_channels=9 if inpainting else 4,
        added_width=48 + 6 * SIZE_WIDTH if family == "sdxl" else 0,
    )


def clip_configs(family):
    """As saved, so with the last layer of SDXL's first encoder."""
    plain = [
        ClipConfig(width, 1, 3, 2 * width, "quick_gelu" if width == 32 else "gelu") for width in TEXT_WIDTHS[family]
    ]
    return [plain[0], replace(plain[1], projection=48)] if family == "sdxl" else plain


def draw(name, shape, seed=0):
    """Scaled so that activations stay near 1 and every layer affects the output."""
    noise = np.random.default_rng([seed, zlib.crc32(name.encode())]).standard_normal(shape, np.float32)
    if len(shape) > 1:
        return (noise / math.sqrt(math.prod(shape[1:]))).astype(np.float16)
    return (1 + 0.1 * noise if name.endswith("weight") else 0.05 * noise).astype(np.float16)


def tensors(config, family="sd1", seed=0):
    """A network's weights under diffusers' names."""
    convolutions = ("conv_shortcut", "quant_conv", "controlnet_", *(("proj_in", "proj_out") if family == "sd1" else ()))
    drawn = {}
    weights_for = synthetic_controlnet_weights if isinstance(config, ControlNetConfig) else synthetic_weights_for
    for name, weight in weights_for(config).items():
        linear = weight.shape[2:] == (1, 1) and not any(word in name for word in convolutions)
        drawn[name] = draw(name, weight.shape[:2] if linear else weight.shape, seed)
    return drawn


def write_model(folder, family="sd1", *, inpainting=False, prediction="epsilon", seed=0):
    """A diffusers folder. `prediction` is epsilon or v_prediction."""
    folder, config = Path(folder), unet_config(family, inpainting)
    settings = unet_settings(config, family) | {"up_block_types": _block_types(config.up, "Up"), "sample_size": 8}
    _write_part(folder / "unet", tensors(config, family, seed), settings)
    write_vae(folder / "vae", family, seed=seed)
    for part, clip in zip(("text_encoder", "text_encoder_2"), clip_configs(family), strict=False):
        settings = {
            "model_type": "clip_text_model",
            "hidden_size": clip.width,
            "intermediate_size": clip.hidden,
            "num_hidden_layers": clip.layers,
            "num_attention_heads": clip.heads,
            "hidden_act": clip.activation,
            "projection_dim": clip.width,
        }
        _write_part(folder / part, _clip_tensors(clip, seed), settings, "model")
    scheduler = {
        "beta_start": 0.00085,
        "beta_end": 0.012,
        "beta_schedule": "scaled_linear",
        "prediction_type": prediction,
    }
    _write_json(folder / "scheduler/scheduler_config.json", scheduler)
    _write_json(folder / "model_index.json", {"_class_name": f"StableDiffusion{'XL' * (family == 'sdxl')}Pipeline"})
    return Path(folder)


def checkpoint_tensors(family="sd1", *, inpainting=False, seed=0):
    """The weights of `write_model`, as a single file names them."""
    config = unet_config(family, inpainting)
    prefixes = names.ldm_prefixes(config)
    state = {f"model.diffusion_model.{names.rename(k, prefixes)}": v for k, v in tensors(config, family, seed).items()}
    state |= {f"first_stage_model.{k}": v for k, v in ldm_vae_tensors(seed).items()}
    places = {
        "sd1": ["cond_stage_model.transformer."],
        "sd2": ["cond_stage_model.model."],
        "sdxl": ["conditioner.embedders.0.transformer.", "conditioner.embedders.1.model."],
    }
    for prefix, clip in zip(places[family], clip_configs(family), strict=True):
        own = _clip_tensors(clip, seed)
        state |= {prefix + k: v for k, v in (_open_clip(own) if prefix.endswith("model.") else own).items()}
    return state


def write_checkpoint(path, family="sd1", *, inpainting=False, seed=0):
    """A single safetensors file. An sd2 one does not say what it predicts."""
    return save(path, checkpoint_tensors(family, inpainting=inpainting, seed=seed))


def write_vae(folder, family="sd1", *, seed=1):
    settings = {
        "block_out_channels": VAE.widths,
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "up_block_types": ["UpDecoderBlock2D"] * 4,
        "layers_per_block": VAE.blocks,
        "scaling_factor": 0.13025 if family == "sdxl" else 0.18215,
    }
    return _write_part(folder, tensors(VAE, seed=seed), settings)


def write_taesd(folder, *, seed=0):
    settings = {
        "encoder_block_out_channels": [TAESD.width] * 4,
        "decoder_block_out_channels": [TAESD.width] * 4,
        "num_encoder_blocks": TAESD.encoder_blocks,
        "num_decoder_blocks": TAESD.decoder_blocks,
    }
    return _write_part(folder, tensors(TAESD, seed=seed), settings)


def controlnet_config(family):
    return ControlNetConfig(replace(unet_config(family), up=()), HINT_WIDTHS)


def write_controlnet(folder, family="sd1", *, seed=1, pooled=False):
    config = controlnet_config(family)
    settings = unet_settings(config.unet, family)
    settings |= {"conditioning_embedding_out_channels": HINT_WIDTHS, "global_pool_conditions": pooled}
    return _write_part(folder, tensors(config, family, seed), settings)


def write_lora(path, model, *, seed=0, rank=4):
    """A kohya LoRA on every attention layer of a loaded `model` (the demo too), text encoders included."""
    networks = {"lora_unet_": model.unet}
    for number, encoder in enumerate(model.text_encoders, 1):
        networks[f"lora_te{number if len(model.text_encoders) > 1 else ''}_text_model_"] = encoder
    state = {}
    for prefix, network in networks.items():
        for name, weight in network.weights.items():
            if "attn" in name and name.endswith(".weight"):
                key = prefix + name.removesuffix(".weight").replace(".", "_")
                state[f"{key}.lora_down.weight"] = draw(f"{key} down", (rank, weight.shape[1]), seed)
                state[f"{key}.lora_up.weight"] = draw(f"{key} up", (weight.shape[0], rank), seed)
                state[f"{key}.alpha"] = np.array(rank / 4, np.float16)
    return save(path, state)


def write_embedding(path, model, *, tokens=2, seed=0):
    """A textual inversion for a loaded `model`."""
    keys = ("clip_l", "clip_g") if len(model.text_encoders) > 1 else ("emb_params",)
    pairs = zip(keys, model.text_encoders, strict=True)
    return save(path, {key: draw(key, (tokens, encoder.config.width), seed) for key, encoder in pairs})


def save(path, state, metadata=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    save_file({name: np.asarray(value, order="C") for name, value in state.items()}, str(path), metadata)
    return Path(path)


def ldm_vae_tensors(seed=0):
    swaps = {
        "conv_norm_out": "norm_out",
        "conv_shortcut": "nin_shortcut",
        "mid_block.resnets.0": "mid.block_1",
        "mid_block.resnets.1": "mid.block_2",
        "mid_block.attentions.0": "mid.attn_1",
        **{"group_norm": "norm", "to_q": "q", "to_k": "k", "to_v": "v", "to_out.0": "proj_out"},
        **{f"down_blocks.{level}.": f"down.{level}." for level in range(4)},
        **{f"up_blocks.{level}.": f"up.{3 - level}." for level in range(4)},
        **{"resnets": "block", "samplers.0": "sample"},
    }
    state = tensors(VAE, seed=seed)
    return {_swapped(k, swaps): v[..., None, None] if v.ndim == 2 else v for k, v in state.items()}


def _swapped(name, swaps):
    for old, new in swaps.items():
        name = name.replace(old, new)
    return name


def _clip_tensors(config, seed):
    return {k if "text_projection" in k else f"text_model.{k}": v for k, v in tensors(config, seed=seed).items()}


def _open_clip(state):
    swaps = {
        "text_model.": "",
        "embeddings.position_embedding.weight": "positional_embedding",
        "embeddings.": "",
        "encoder.layers": "transformer.resblocks",
        **{"final_layer_norm": "ln_final", "layer_norm": "ln_", "self_attn": "attn", "fc1": "c_fc", "fc2": "c_proj"},
    }
    renamed = {}
    for name, value in state.items():
        if ".q_proj." in name:
            fused = np.concatenate([state[name.replace(".q_proj.", f".{letter}_proj.")] for letter in "qkv"])
            renamed[_swapped(name, swaps).replace("q_proj.", "in_proj_")] = fused
        elif name == "text_projection.weight":
            renamed["text_projection"] = value.T
        elif ".k_proj." not in name and ".v_proj." not in name:
            renamed[_swapped(name, swaps)] = value
    return renamed


def _block_types(levels, way):
    return [f"{'CrossAttn' * bool(level.depths[0])}{way}Block2D" for level in levels]


def unet_settings(config, family):
    settings = {
        "in_channels": config.in_channels,
        "block_out_channels": [level.channels for level in config.down],
        "down_block_types": _block_types(config.down, "Down"),
        "layers_per_block": 1,
        "transformer_layers_per_block": [max(1, level.depths[0]) for level in config.down],
        "attention_head_dim": [level.heads for level in config.down],
        "cross_attention_dim": config.text_width,
        "use_linear_projection": family != "sd1",
    }
    if family == "sdxl":
        settings |= {
            "addition_embed_type": "text_time",
            "addition_time_embed_dim": SIZE_WIDTH,
            "projection_class_embeddings_input_dim": config.added_width,
        }
    return settings


def _write_part(folder, state, settings, stem="diffusion_pytorch_model"):
    save(Path(folder) / f"{stem}.safetensors", state, {"format": "pt"})
    _write_json(Path(folder) / "config.json", settings)
    return Path(folder)


def _write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def write_bundling_lora(path, model, name="gloom", metadata=None):
    """A LoRA that brings a textual inversion along, as A1111 takes them."""
    state = load_file(write_lora(path, model))
    state[f"bundle_emb.{name}.string_to_param.*"] = draw(name, (2, model.text_encoders[0].config.width))
    return save(path, state, metadata)
