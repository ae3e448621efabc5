"""What a LoRA's trainer recorded beside its tensors: alpha and rank, for all layers or for some."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sdnet.families.lora_math import Layer
from sdnet.files.errors import quoted
from sdnet.files.sources import Settings, Source

log = logging.getLogger(__name__)

# PEFT's settings that change the result, and that the tensors' names do not show.
_UNFOLLOWED = (
    *("fan_in_fan_out", "layer_replication", "alora_invocation_tokens", "use_qalora", "target_parameters"),
    "trainable_token_indices",
)
_REBASING = re.compile("pissa|olora|corda|loftq")  # these start by changing the model's own weights
_PREFIX = re.compile(r"(base_model\.model\.)?((unet|transformer|text_encoder(_2)?)\.)?")
_LONGEST_NAME = 200


class TrainerSettings:
    """PEFT keeps them in a file beside the weights. diffusers keeps them in their metadata, network by network."""

    def __init__(self, source: Source, networks: Iterable[str], plain_patterns: bool) -> None:
        """With `plain_patterns`, no pattern is a regular expression."""
        self._source, self._plain, self._unsafe = source, plain_patterns, set[str]()
        self._by_network: dict[str, Settings] = dict.fromkeys(networks, source.settings)
        with suppress(ValueError, RecursionError, AttributeError):
            stated = json.loads(source.file.metadata.get("lora_adapter_metadata", "null")).items()
            self._by_network = {
                network: {key.removeprefix(f"{network}."): value for key, value in stated} for network in networks
            }

    def applied(self, layer: Layer) -> Layer:
        settings = self._by_network.get(layer.network, {})
        alpha = self._for_layer(layer, settings.get("alpha_pattern"), settings.get("lora_alpha", settings.get("alpha")))
        rank = self._for_layer(layer, settings.get("rank_pattern"), settings.get("r"))
        return replace(
            layer,
            alpha=float(alpha) if type(alpha) in (int, float) and abs(alpha) < 1e9 else None,
            rank=rank if type(rank) is int and 0 < rank < 1 << 20 else None,
            stabilised=settings.get("use_rslora") is True,
        )

    def _for_layer(self, layer: Layer, patterns: Any, default: Any) -> Any:
        """As in PEFT, the first pattern that matches the end of the module's name."""
        if not isinstance(patterns, dict):
            return default
        parts = layer.name.split(".")
        endings = dict.fromkeys(".".join(parts[start:]) for start in range(len(parts)))
        if self._plain:
            return next((patterns[ending] for ending in endings if ending in patterns), default)
        name = _PREFIX.sub("", layer.name, 1)[-_LONGEST_NAME:]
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

    def name_unfollowed(self, layers: Collection[Layer]) -> None:
        names = [f"the pattern {quoted(pattern)}" for pattern in sorted(self._unsafe)]
        for settings in self._by_network.values():
            names += [key for key in _UNFOLLOWED if settings.get(key)]
            if _REBASING.match(start := str(settings.get("init_lora_weights"))):
                names.append(f"init_lora_weights {quoted(start)}")
        # Converters fold alpha into the matrices and keep the metadata, so it cannot be applied on its word alone.
        alpha, rank = (self._source.file.metadata.get(f"ss_network_{key}", "") for key in ("alpha", "dim"))
        is_scaled = any(layer.alpha or layer.tensors.keys() & {"alpha", "scale"} for layer in layers)
        with suppress(ValueError):
            names += ["ss_network_alpha, which no layer repeats"] * (float(alpha) != float(rank) and not is_scaled)
        if names:
            unique = list(dict.fromkeys(names))[:6]
            log.warning("%s is applied without these of its settings: %s", self._source.shown, ", ".join(unique))
