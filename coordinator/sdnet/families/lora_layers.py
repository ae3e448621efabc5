"""Reads a LoRA file as layers: which module each is for, and its tensors by role, whichever trainer named them."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from sdnet.families.lora_math import Layer
from sdnet.files.sources import Settings, Source

_ROLES = {
    **{f"lora{joint}{role}": role for role in ("up", "down", "mid") for joint in ("_", ".", "_linear_layer.")},
    **{"lora_A": "down", "lora_B": "up", "lora_magnitude_vector": "magnitude", "dora_scale": "magnitude"},
    **{"diff": "difference", "w_norm": "difference", "diff_b": "bias", "b_norm": "bias", "alpha": "alpha"},
    **{f"hada_{name}": f"hada_{name}" for name in ("w1_a", "w1_b", "w2_a", "w2_b", "t1", "t2")},
    **{f"lokr_{name}": f"lokr_{name}" for name in ("w1", "w1_a", "w1_b", "w2", "w2_a", "w2_b", "t2")},
}
# The module, the role, and what may follow: PEFT's adapter name, "weight", and the older diffusers' ".alpha".
_KEY = re.compile(rf"(.+?)[._]({'|'.join(map(re.escape, sorted(_ROLES, key=len, reverse=True)))})((?:\.\w+){{0,2}})")


def read_layers(source: Source, networks: Mapping[str, str]) -> list[Layer]:
    """`networks` has a pattern for the start of each one's names, with underscores for dots. The last takes any."""
    layers: dict[tuple[str, str], Layer] = {}
    configurations = _peft_configurations(source, networks)
    for key, tensor in source.file.tensors.items():
        if match := _KEY.fullmatch(key):
            name, role = match[1], _ROLES[match[2]]
            if match[2] == "lora_magnitude_vector":  # always by output, though shaped (1, outputs, 1, 1) for a kernel
                tensor = tensor.with_strides((tensor.size,), (1,)) if tensor.strides is None else tensor
            if match[3].endswith((".alpha", ".bias")):
                role = "alpha" if match[3].endswith(".alpha") else f"{role}_bias"
        else:
            name, _, role = key.partition(".") if key.startswith("lora_") else key.rpartition(".")
        place = _place(name, networks)
        if place not in layers:
            layers[place] = Layer(name, *place)
            _configure(layers[place], configurations.get(place[0], {}))
        layers[place].tensors[role] = tensor
    return list(layers.values())


def _place(name: str, networks: Mapping[str, str]) -> tuple[str, str]:
    flat = name.replace(".", "_").replace("base_model_model_", "", 1).replace("_processor_", "_")
    match, network = next((match, name) for name, pattern in networks.items() if (match := re.match(pattern, flat)))
    return network, flat[match.end() :]


def _peft_configurations(source: Source, networks: Iterable[str]) -> dict[str, Settings]:
    """PEFT keeps alpha in a file beside the weights. diffusers keeps it in their metadata, network by network."""
    try:
        stated = json.loads(source.file.metadata.get("lora_adapter_metadata", "null"))
    except (ValueError, RecursionError):
        stated = None
    if not isinstance(stated, dict):
        return dict.fromkeys(networks, source.settings)
    return {network: {key.removeprefix(f"{network}."): value for key, value in stated.items()} for network in networks}


def _configure(layer: Layer, settings: Settings) -> None:
    alpha = _for_layer(layer, settings.get("alpha_pattern"), settings.get("lora_alpha", settings.get("alpha")))
    rank = _for_layer(layer, settings.get("rank_pattern"), settings.get("r"))
    layer.alpha = float(alpha) if type(alpha) in (int, float) and abs(alpha) < 1e9 else None
    layer.rank = rank if type(rank) is int and 0 < rank < 1 << 20 else None
    layer.stabilised = settings.get("use_rslora") is True


def _for_layer(layer: Layer, patterns: Any, default: Any) -> Any:
    """PEFT's patterns are the ends of module names. They are matched as text, never as regular expressions."""
    if not isinstance(patterns, dict):
        return default
    return next((patterns[ending] for ending in _endings(layer.name) if ending in patterns), default)


def _endings(name: str) -> Iterable[str]:
    parts = name.split(".")
    return (".".join(parts[start:]) for start in range(len(parts)))
