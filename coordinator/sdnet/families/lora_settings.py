"""What a LoRA's trainer recorded beside its tensors: alpha and rank, for all layers or for some."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sdnet.families.lora_math import Layer
from sdnet.files.errors import ModelError, quoted
from sdnet.files.sources import Settings, Source

# PEFT's settings that change the result, and that the tensors' names do not show.
_UNFOLLOWED = (
    *("layer_replication", "alora_invocation_tokens", "use_qalora", "target_parameters"),
    "trainable_token_indices",
)
_REBASING = re.compile("pissa|olora|corda|loftq")  # these start by changing the model's own weights
_PREFIX = re.compile(r"(base_model\.model\.)?((unet|transformer|text_encoder(_2)?)\.)?")
_LONGEST_NAME = 200


class TrainerSettings:
    """PEFT keeps them in a file beside the weights. diffusers keeps them in their metadata, network by network."""

    def __init__(self, source: Source, networks: Iterable[str], first_release: bool) -> None:
        """The `first_release` took no pattern for a regular expression, and read no other setting."""
        self._source, self._first_release, self._unsafe = source, first_release, set[str]()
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
            alpha=float(alpha) if type(alpha) in (int, float) and abs(alpha) < 1e9 else self._kohya_alpha(layer),
            rank=rank if type(rank) is int and 0 < rank < 1 << 20 else None,
            stabilised=settings.get("use_rslora") is True,
        )

    def _kohya_alpha(self, layer: Layer) -> float | None:
        """Converters fold alpha into the matrices but keep the metadata, so it counts only under kohya's names."""
        tensors, metadata = self._source.file.tensors, self._source.file.metadata
        down = tensors.get(f"{layer.name}.lora_down.weight")
        if self._first_release or down is None or not layer.name.startswith(("lora_unet_", "lora_te")):
            return None
        with suppress(KeyError, IndexError, TypeError, ValueError, RecursionError):
            alpha, rank = metadata["ss_network_alpha"], metadata["ss_network_dim"]
            if math.prod(down.shape[2:]) > 1:
                arguments = json.loads(metadata["ss_network_args"])
                alpha, rank = arguments["conv_alpha"], arguments["conv_dim"]
            if float(rank) == down.shape[0] and 0 < float(alpha) < 1e9:
                return float(alpha)
        return None

    def _for_layer(self, layer: Layer, patterns: Any, default: Any) -> Any:
        """As in PEFT, the first pattern that matches the end of the module's name."""
        if not isinstance(patterns, dict):
            return default
        parts = layer.name.split(".")
        endings = dict.fromkeys(".".join(parts[start:]) for start in range(len(parts)))
        if self._first_release:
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

    def refuse_unfollowed(self) -> None:
        """Without them, the LoRA would change the model in another way than it was trained to."""
        names = [f"the pattern {quoted(pattern)}" for pattern in sorted(self._unsafe)]
        for settings in self._by_network.values():
            names += [key for key in _UNFOLLOWED if settings.get(key)]
            if _REBASING.match(start := str(settings.get("init_lora_weights"))):
                names.append(f"init_lora_weights {quoted(start)}")
        if names and not self._first_release:
            raise ModelError(
                f"{self._source.shown} was trained with settings that sdnet cannot follow: "
                f"{', '.join(list(dict.fromkeys(names))[:6])}; convert it to a plain LoRA, or merge it into the model"
            )
