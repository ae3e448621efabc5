"""Reads a LoRA file as a list of layers, whichever trainer wrote it, with the alpha and rank that it recorded."""

from __future__ import annotations

import json
import math
import re
import statistics
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from sdnet.families.interface import LoraUse
from sdnet.files.errors import ModelError, quoted
from sdnet.files.sources import Settings, Source
from sdnet.files.tensors import StoredTensor, Tensors, by_name, under

BUNDLED = "bundle_emb."  # the prefix of the textual inversions that are bundled with a LoRA
_ROLES = {
    **{f"lora{joint}{role}": role for role in ("up", "down", "mid") for joint in ("_", ".", "_linear_layer.")},
    **{"lora_A": "down", "lora_B": "up", "lora_magnitude_vector": "magnitude", "dora_scale": "magnitude"},
    **{"diff": "difference", "w_norm": "difference", "diff_b": "bias", "b_norm": "bias"},
    **{"alpha": "alpha", "lora_alpha": "alpha", "set_weight": "weight"},
    **{f"hada_{name}": f"hada_{name}" for name in ("w1_a", "w1_b", "w2_a", "w2_b", "t1", "t2")},
    **{f"lokr_{name}": f"lokr_{name}" for name in ("w1", "w1_a", "w1_b", "w2", "w2_a", "w2_b", "t2")},
}
# A key is the module, the role, and what may follow: PEFT's adapter name, "weight", and the older diffusers' ".alpha".
_KEY = re.compile(rf"(.+?)[._]({'|'.join(map(re.escape, sorted(_ROLES, key=len, reverse=True)))})((?:\.[\w-]+){{0,2}})")

_NUMBERS = {"alpha", "scale"}
# These come into the names from PEFT, torch.compile, gradient checkpointing and FSDP.
_WRAPPERS = re.compile(r"base_model_model_|_(orig_mod|checkpoint_wrapped_module|fsdp_wrapped_module)_")
# Adapters that are published as LoRAs, but change a weight in another way.
OTHER_ADAPTERS = {
    "OFT": re.compile(r"\.(oft_blocks|oft_diag|oft_R|boft_R)\b"),
    "GLoRA": re.compile(r"^l\w+\.a1\.weight$", re.MULTILINE),
    "IA3": re.compile(r"\.(on_input|ia3_l)\b"),
}

# These settings of PEFT change the result, and the tensors' names do not show them.
_UNSUPPORTED = (
    *("layer_replication", "alora_invocation_tokens", "use_qalora", "target_parameters"),
    "trainable_token_indices",
)
_REBASING = re.compile("pissa|olora|corda|loftq")  # these start by changing the model's own weights
_MODULE_PREFIX = re.compile(r"(base_model\.model\.)?((unet|transformer|text_encoder(_2)?)\.)?")
_LONGEST_NAME = 200


@dataclass
class LoraLayer:
    """The tensors that change one module, by role, such as "up", "down" and "alpha"."""

    name: str  # as the file has it
    network: str
    module: str  # within the network, with underscores for dots
    tensors: Tensors = field(default_factory=dict)
    alpha: float | None = None  # from PEFT's configuration; other trainers store a tensor
    rank: int | None = None  # from PEFT's configuration too
    stabilised: bool = False  # rsLoRA divides by the root of the rank
    kept_rank: int | None = None  # a DyLoRA is trained to work with only its first rows

    @property
    def matrices(self) -> Tensors:
        return {role: tensor for role, tensor in self.tensors.items() if role not in _NUMBERS}

    @property
    def inputs(self) -> int:
        """The columns of its change, or 0 if its tensors do not say."""
        return self._length(slice(1, None), "down hada_w1_b difference", "lokr_w1 lokr_w1_b", "lokr_w2 lokr_w2_b")

    @property
    def outputs(self) -> int:
        return self._length(slice(1), "up hada_w1_a difference", "lokr_w1 lokr_w1_a", "lokr_w2 lokr_w2_a")

    def _length(self, axes: slice, plain: str, outer: str, inner: str) -> int:
        def first_of(roles: str) -> int:
            return next(
                (math.prod(self.tensors[role].shape[axes]) for role in roles.split() if role in self.tensors), 0
            )

        return first_of(plain) or first_of(outer) * first_of(inner)

    def scale(self, rank: int | None) -> float:
        """Return the factor on the layer's product, usually alpha / rank. `rank` is None if nothing is factored."""
        if "scale" in self.tensors:
            return self.tensors["scale"].number()
        rank = rank or self.rank
        if not rank:  # a LoKr of whole factors has its nominal rank as alpha, which may be infinite in 16 bits
            return 1.0
        alpha = self.tensors["alpha"].number() if "alpha" in self.tensors else self.alpha
        if alpha is None:
            return 1.0
        return alpha / (math.sqrt(rank) if self.stabilised else rank)


def usual_width(layers: Iterable[LoraLayer]) -> int:
    """The commonest number of inputs, which is the width of the model that the layers were made for."""
    return statistics.mode([layer.inputs for layer in layers if layer.inputs > 1] or [0])


def read_layers(source: Source, networks: Mapping[str, str], use: LoraUse) -> list[LoraLayer]:
    """Group a file's tensors into layers.

    `networks` has a pattern for the start of each network's names, with underscores for dots. The last pattern must
    match any name.
    """
    names = "\n".join(source.file.tensors)
    for kind, sign in OTHER_ADAPTERS.items():
        if sign.search(names) and not use.layers_only:
            raise ModelError(
                f"{source.shown} is an adapter of the kind {kind}, which sdnet lacks",
                remedy="use a plain LoRA, or merge it into the model with its trainer",
            )
    named: dict[str, list[tuple[str, StoredTensor]]] = {}
    for key, tensor in source.file.tensors.items():
        if match := _KEY.fullmatch(key):
            name = match[1]
            role = _ROLES[match[2]]
            if match[2] == "lora_magnitude_vector":  # always by output, though shaped (1, outputs, 1, 1) for a kernel
                tensor = tensor.with_strides((tensor.size,), (1,)) if tensor.strides is None else tensor
            if match[3].endswith((".alpha", ".bias")):
                role = "alpha" if match[3].endswith(".alpha") else f"{role}_bias"
        else:
            name, _, role = key.partition(".") if key.startswith("lora_") else key.rpartition(".")
        named.setdefault(name, []).append((f"{name}.{role}", tensor))

    settings = TrainerSettings(source, networks, use.layers_only)
    places: dict[tuple[str, str], list[LoraLayer]] = {}
    for name, own in named.items():
        place = _network_and_module(name, networks)
        tensors = under(by_name(own), f"{name}.")
        # A second spelling of a module's name holds either the rest of its layer or a second copy of it.
        copies = places.setdefault(place, [])
        if copies and not copies[-1].tensors.keys() & tensors.keys():
            copies[-1].tensors.update(tensors)
        else:
            copies.append(LoraLayer(name, *place, tensors, kept_rank=use.rank))
    layers = [settings.applied(layer) for copies in places.values() for layer in copies]
    settings.refuse_unsupported()
    return layers


def _network_and_module(name: str, networks: Mapping[str, str]) -> tuple[str, str]:
    flat = _WRAPPERS.sub("", name.replace(".", "_")).replace("_processor_", "_")
    flat = flat.replace("__", "_")  # some trainers join the prefix to the empty name of the whole network
    match, network = next((match, name) for name, pattern in networks.items() if (match := re.match(pattern, flat)))
    return network, flat[match.end() :]


class TrainerSettings:
    """The settings that PEFT keeps in a file beside the weights, and diffusers in their metadata."""

    def __init__(self, source: Source, networks: Iterable[str], layers_only: bool) -> None:
        """With `layers_only`, a pattern is a plain name, kohya's alpha is ignored, and no setting is refused."""
        self._source = source
        self._layers_only = layers_only
        self._unsafe = set[str]()
        self._by_network: dict[str, Settings] = dict.fromkeys(networks, source.settings)
        with suppress(ValueError, RecursionError, AttributeError):
            stated = json.loads(source.file.metadata.get("lora_adapter_metadata", "null")).items()
            self._by_network = {
                network: {key.removeprefix(f"{network}."): value for key, value in stated} for network in networks
            }

    def applied(self, layer: LoraLayer) -> LoraLayer:
        """Return the layer with the alpha and the rank that the settings give it."""
        settings = self._by_network.get(layer.network, {})
        alpha = self._for_layer(layer, settings.get("alpha_pattern"), settings.get("lora_alpha", settings.get("alpha")))
        rank = self._for_layer(layer, settings.get("rank_pattern"), settings.get("r"))
        return replace(
            layer,
            alpha=float(alpha) if type(alpha) in (int, float) and abs(alpha) < 1e9 else self._kohya_alpha(layer),
            rank=rank if type(rank) is int and 0 < rank < 1 << 20 else None,
            stabilised=settings.get("use_rslora") is True,
        )

    def _kohya_alpha(self, layer: LoraLayer) -> float | None:
        """Converters fold alpha into the matrices but keep the metadata, so it counts only under kohya's names."""
        tensors, metadata = self._source.file.tensors, self._source.file.metadata
        down = tensors.get(f"{layer.name}.lora_down.weight")
        if self._layers_only or down is None or not layer.name.startswith(("lora_unet_", "lora_te")):
            return None
        with suppress(KeyError, IndexError, TypeError, ValueError, RecursionError):
            alpha, rank = metadata["ss_network_alpha"], metadata["ss_network_dim"]
            if math.prod(down.shape[2:]) > 1:
                arguments = json.loads(metadata["ss_network_args"])
                alpha, rank = arguments["conv_alpha"], arguments["conv_dim"]
            if float(rank) == down.shape[0] and 0 < float(alpha) < 1e9:
                return float(alpha)
        return None

    def _for_layer(self, layer: LoraLayer, patterns: Any, default: Any) -> Any:
        """Return the value of the first pattern that matches the end of the module's name, as PEFT does."""
        if not isinstance(patterns, dict):
            return default
        parts = layer.name.split(".")
        endings = dict.fromkeys(".".join(parts[start:]) for start in range(len(parts)))
        if self._layers_only:
            return next((patterns[ending] for ending in endings if ending in patterns), default)
        name = _MODULE_PREFIX.sub("", layer.name, 1)[-_LONGEST_NAME:]
        return next((value for key, value in patterns.items() if key in endings or self._matches(key, name)), default)

    def _matches(self, pattern: str, name: str) -> bool:
        if re.fullmatch(r"[\w.]*", pattern):
            return False
        # A file could otherwise hold a pattern that takes years to fail.
        repeats, branches = (len(re.findall(marks, pattern)) for marks in ("[*+{]", "[(?]"))
        if repeats <= 3 and branches <= 6 and len(pattern) <= _LONGEST_NAME and not re.search(r"\)[*+{]", pattern):
            with suppress(re.error, OverflowError):
                return bool(re.fullmatch(rf"(.*\.)?({pattern})", name))
        self._unsafe.add(pattern)
        return False

    def refuse_unsupported(self) -> None:
        """Refuse settings without which the LoRA would not change the model as it was trained to."""
        names = [f"the pattern {quoted(pattern)}" for pattern in sorted(self._unsafe)]
        for settings in self._by_network.values():
            names += [key for key in _UNSUPPORTED if settings.get(key)]
            if _REBASING.match(start := str(settings.get("init_lora_weights"))):
                names.append(f"init_lora_weights {quoted(start)}")
        if names and not self._layers_only:
            raise ModelError(
                f"{self._source.shown} was trained with settings that sdnet cannot follow: "
                f"{', '.join(list(dict.fromkeys(names))[:6])}",
                remedy="convert it to a plain LoRA, or merge it into the model",
            )
