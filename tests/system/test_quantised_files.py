"""A denoiser whose layers are a mix of NVFP4, MXFP8, NF4 and FP4."""

from functools import partial
from itertools import cycle

import numpy as np
import torch
from safetensors.torch import save_file

from sdnet import Options
from sdnet.families import load_model
from sdnet_proto.factoring import summands
from support.pixels import psnr
from support.quantised_files import bitsandbytes, mxfp8, named, nvfp4
from support.small_models import draw, save
from support.small_transformers import state, write_files

FUSED = "single_transformer_blocks.0.attn.to_qkv_mlp_proj"


def test_they_stay_quantised_beside_a_lora_and_draw_their_values_picture(pipeline, tmp_path):
    rng = np.random.default_rng(0)
    writers = cycle([nvfp4, mxfp8, partial(bitsandbytes, nested=True), partial(bitsandbytes, kind="fp4"), nvfp4])
    packed, plain = {}, {}
    for name, value in state("klein", "transformer").items():
        if "blocks" in name and value.ndim == 2:
            tensors, plain[name] = next(writers)(rng, *value.shape)
            packed |= named(name.removesuffix(".weight"), tensors)
        else:
            packed[name] = plain[name] = torch.tensor(value)
    save_file(packed, tmp_path / "packed.safetensors")
    save_file(plain, tmp_path / "plain.safetensors")
    rows, columns = plain[f"{FUSED}.weight"].shape
    factors = {"lora_A": draw("down", (2, columns)), "lora_B": draw("up", (rows, 2))}
    lora = save(tmp_path / "lora.safetensors", {f"transformer.{FUSED}.{n}.weight": f for n, f in factors.items()})

    files = write_files(tmp_path, "klein") | {"diffusion_model": tmp_path / "packed.safetensors"}
    weights = load_model(**files).with_loras([(lora, 1)]).denoiser.weights
    matrices = [weight for name, weight in weights.items() if "blocks" in name and len(weight.shape) > 1]
    quants = {summands(weight)[0].quant for weight in matrices}
    assert quants == {"nvfp4", "mxfp8", "nf4", "fp4"}

    def picture(**changes):
        options = {"prompt": "a boat", "width": 64, "height": 64, "steps": 2, "seed": 1, "type": "f32", "place": "desk"}
        return pipeline.generate(Options(**files | options | {"lora": [(lora, 1)]} | changes)).image

    expected = picture(diffusion_model=tmp_path / "plain.safetensors")
    assert psnr(picture(), expected) >= 70
    assert psnr(picture(lora=[]), expected) < 60
