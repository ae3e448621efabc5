"""Names the quantisations that sdnet cannot read, so that such a file is never called damaged or incomplete."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from sdnet.files.errors import ModelError
from sdnet.files.tensors import Tensors

USE_A_READABLE_FILE = "use a GGUF, FP8, int8, NVFP4, MXFP8, NF4 or 16-bit file"

# Each format by the last part of a name that only it writes. The first match names the file.
_SIGNS = {
    "Nunchaku's SVDQuant": ("wscales", "smooth_factor", "weight_smooth_factor"),
    "GPTQ": ("g_idx",),
    "AWQ or GPTQ": ("qweight", "qzeros"),
    "AWQ": ("weight_zeros",),
    "AWQ, with scaled inputs (pre_quant_scale)": ("pre_quant_scale",),
    "quanto's types": ("_data",),
    "compressed-tensors' packed types": ("weight_packed", "weight_global_scale", "weight_zero_point"),
    "bitsandbytes' int8": ("SCB",),
    "DFloat11": ("encoded_exponent", "sign_mantissa"),
    "HQQ": ("W_q",),
    "ExLlama's EXL2 or EXL3": ("q_weight", "trellis"),
    "ComfyUI's W4A8 or W6A8": ("weight_s_rel",),
    "FP8 with a scale for each tile": ("weight_scale_inv",),
    "SDNQ with zero points": ("zero_point",),
    "SDNQ with an SVD correction": ("svd_up", "svd_down"),
}
_SDNQ_SETTINGS = {"use_hadamard": "a Hadamard rotation", "use_codebook": "a codebook"}  # no tensor's name shows these


def unsupported(path: Path, quantisation: str) -> ModelError:
    return ModelError(f"{path} is quantised as {quantisation}, which sdnet cannot read", remedy=USE_A_READABLE_FILE)


def check_names(tensors: Tensors) -> None:
    """Refuse the quantisations that the tensors' names show."""
    roles = {name.rpartition(".")[2]: tensor for name, tensor in tensors.items()}
    for quantisation, signs in _SIGNS.items():
        if shown := [roles[sign] for sign in signs if sign in roles]:
            raise unsupported(shown[0].path, quantisation)
    for name, tensor in tensors.items():
        if tensor.encoding.name == "u32" and name.removesuffix("weight") + "scales" in tensors:
            raise unsupported(tensor.path, "MLX's or mflux's packed types")


def check_quantisation(path: Path, settings: dict[str, Any]) -> None:
    """Refuse the quantisations that only the configuration beside a file shows."""
    stated = settings.get("quantization_config")
    if not isinstance(stated, dict):
        return
    if stated.get("transform_config"):
        raise unsupported(path, "compressed-tensors with rotated weights")
    if str(stated.get("quant_method")).startswith("sdnq"):
        for key, what in _SDNQ_SETTINGS.items():
            if stated.get(key):
                raise unsupported(path, f"SDNQ with {what}")
