"""Reads a LoRA file as layers: which module each is for, and its tensors by role, whichever trainer named them."""

from __future__ import annotations

import re
from collections.abc import Mapping

from sdnet.families.interface import LoraUse
from sdnet.families.lora_math import Layer
from sdnet.families.lora_settings import TrainerSettings
from sdnet.files.sources import Source
from sdnet.files.tensors import Tensor, by_name, under

BUNDLED = "bundle_emb."  # starts the names of the textual inversions that a LoRA brings along
_ROLES = {
    **{f"lora{joint}{role}": role for role in ("up", "down", "mid") for joint in ("_", ".", "_linear_layer.")},
    **{"lora_A": "down", "lora_B": "up", "lora_magnitude_vector": "magnitude", "dora_scale": "magnitude"},
    **{"diff": "difference", "w_norm": "difference", "diff_b": "bias", "b_norm": "bias", "alpha": "alpha"},
    **{f"hada_{name}": f"hada_{name}" for name in ("w1_a", "w1_b", "w2_a", "w2_b", "t1", "t2")},
    **{f"lokr_{name}": f"lokr_{name}" for name in ("w1", "w1_a", "w1_b", "w2", "w2_a", "w2_b", "t2")},
}
# The module, the role, and what may follow: PEFT's adapter name, "weight", and the older diffusers' ".alpha".
_KEY = re.compile(rf"(.+?)[._]({'|'.join(map(re.escape, sorted(_ROLES, key=len, reverse=True)))})((?:\.\w+){{0,2}})")


def read_layers(source: Source, networks: Mapping[str, str], use: LoraUse) -> list[Layer]:
    """`networks` has a pattern for the start of each one's names, with underscores for dots. The last takes any."""
    named: dict[str, list[tuple[str, Tensor]]] = {}
    for key, tensor in source.file.tensors.items():
        if match := _KEY.fullmatch(key):
            name, role = match[1], _ROLES[match[2]]
            if match[2] == "lora_magnitude_vector":  # always by output, though shaped (1, outputs, 1, 1) for a kernel
                tensor = tensor.with_strides((tensor.size,), (1,)) if tensor.strides is None else tensor
            if match[3].endswith((".alpha", ".bias")):
                role = "alpha" if match[3].endswith(".alpha") else f"{role}_bias"
        else:
            name, _, role = key.partition(".") if key.startswith("lora_") else key.rpartition(".")
        named.setdefault(name, []).append((f"{name}.{role}", tensor))

    settings = TrainerSettings(source, networks, use.layers_only)
    places: dict[tuple[str, str], list[Layer]] = {}
    for name, own in named.items():
        place, tensors = _place(name, networks), under(by_name(own), f"{name}.")
        # Under another spelling of a module's name there is either the rest of its layer, or a second copy.
        copies = places.setdefault(place, [])
        if copies and not copies[-1].tensors.keys() & tensors.keys():
            copies[-1].tensors.update(tensors)
        else:
            copies.append(Layer(name, *place, tensors, kept_rank=use.rank))
    layers = [settings.applied(layer) for copies in places.values() for layer in copies]
    settings.refuse_unfollowed()
    return layers


def _place(name: str, networks: Mapping[str, str]) -> tuple[str, str]:
    flat = name.replace(".", "_").replace("base_model_model_", "", 1).replace("_processor_", "_")
    match, network = next((match, name) for name, pattern in networks.items() if (match := re.match(pattern, flat)))
    return network, flat[match.end() :]
