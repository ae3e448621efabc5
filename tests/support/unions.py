"""Small Union ControlNets, written by diffusers' own classes so that their tensors have the published names."""

import json
from functools import cache
from pathlib import Path

import diffusers
import torch
from safetensors.torch import save_file

from support import small_models, small_transformers

BLOCKS = 6  # of the denoiser, where Z-Image has 30
# The published layouts: the places, and what refines the map.
FUN_VARIANTS = {
    "1": ([0, 3], None),
    "2.0": ([0, 1, 2, 3, 4, 5], "control_layers"),
    "2.1": ([0, 1, 2, 3, 4, 5], "control_noise_refiner"),
    "lite": ([0, 2, 4], "control_noise_refiner"),
}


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


@cache
def z_image():
    """`small_transformers`' Z-Image, with the published two blocks in each refiner."""
    parts = small_transformers.parts("z-image")
    settings = dict(parts["transformer"].config) | {"n_refiner_layers": 2, "n_layers": BLOCKS}
    with torch.no_grad():
        return parts | {
            "transformer": small_transformers.filled(diffusers.ZImageTransformer2DModel.from_config(settings))
        }


def write_z_image(folder):
    small_transformers.write_folder(folder, "z-image")
    z_image()["transformer"].save_pretrained(Path(folder, "transformer"))
    return Path(folder)


def fun_union(variant, seed=1):
    places, refiner = FUN_VARIANTS[variant]
    base = z_image()["transformer"].config
    network = diffusers.ZImageControlNetModel(
        places, [0, 1], 2 * base.in_channels + 1 if refiner else base.in_channels, refiner,
        dim=base.dim, n_heads=base.n_heads, n_kv_heads=base.n_kv_heads,
    )  # fmt: skip
    return _drawn(network, seed)


def fun_state(variant, seed=1):
    """As alibaba-pai's single file has it. 2.0's holds a refiner that was never run, and so is still zeros."""
    state = fun_union(variant, seed).state_dict()
    if variant == "2.0":
        untrained = fun_union("2.1", seed).control_noise_refiner.state_dict(prefix="control_noise_refiner.")
        state |= {name: each * ("_proj" not in name) for name, each in untrained.items()}
    return {name: each.half().numpy() for name, each in state.items()}


def write_fun_union(path, variant, seed=1):
    return small_models.save(path, fun_state(variant, seed))
