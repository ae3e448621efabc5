"""Small Union ControlNets, written by diffusers' own classes so that their tensors have the published names."""

import json
from pathlib import Path

import diffusers
import torch
from safetensors.torch import save_file

from support import small_models


def _drawn(network, seed):
    """A fresh ControlNet holds zeros, which would hide mistakes."""
    state = {name: small_models.draw(name, tuple(each.shape), seed) for name, each in network.state_dict().items()}
    network.load_state_dict({name: torch.from_numpy(values) for name, values in state.items()})
    return network.eval()


def sdxl_union(slots, seed=1):
    """For `small_models`' SDXL."""
    unet = small_models.unet_config("sdxl")
    width = unet.down[0].channels
    settings = small_models.unet_settings(unet, "sdxl")
    settings |= {"conditioning_embedding_out_channels": small_models.HINT_WIDTHS, "num_control_type": slots}
    network = _drawn(diffusers.ControlNetUnionModel(**settings, num_trans_channel=width, num_proj_channel=width), seed)
    network.task_embedding.data *= 8  # as large as the mean that it is added to
    return network


def write_sdxl_unions(folder):
    """Both files with their configurations, as xinsir's repository has them. Each is returned by its slots."""
    Path(folder).mkdir(parents=True)
    written = {}
    for slots, suffix in ((6, ""), (8, "_promax")):
        network, path = sdxl_union(slots, slots), Path(folder, f"diffusion_pytorch_model{suffix}.safetensors")
        save_file({name: each.half() for name, each in network.state_dict().items()}, path)
        settings = json.loads(network.to_json_string()) | {"_class_name": "ControlNetModel"}
        Path(folder, f"config{suffix}.json").write_text(json.dumps(settings))
        written[slots] = path, network
    return written
