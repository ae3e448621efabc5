"""Applies a LoRA's layers. The base weights stay as they are, inside expressions, so workers keep what they hold."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from sdnet.families import lora_math
from sdnet.families.interface import LoraUse
from sdnet.families.lora_math import Layer
from sdnet.files.digests import to_weights
from sdnet.files.errors import ModelError, quoted
from sdnet.files.sources import Source, open_part
from sdnet_proto.errors import GraphError
from sdnet_proto.factoring import summands
from sdnet_proto.weights import Weight, random

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoraReport:
    path: Path
    strength: float
    applied: int  # layers
    skipped: tuple[str, ...]  # layers of the LoRA that found no target, each with the reason


def open_loras(loras: Iterable[LoraUse]) -> Iterator[tuple[Source, LoraUse]]:
    for use in (LoraUse(*each) for each in loras):
        if not math.isfinite(use.strength):
            raise ModelError(f"a LoRA's strength must be a number, not {use.strength}")
        yield open_part(use.name, "LoRA", ""), use


class Patching:
    """Tries the layers on made-up tensors, so that nothing is hashed for a LoRA that is then refused.

    `targets` gives the modules whose rows a layer covers, one below the other. `weights` has them by network.
    """

    def __init__(
        self,
        source: Source,
        layers: Sequence[Layer],
        targets: Callable[[Layer], Sequence[str]],
        weights: Mapping[str, dict[str, Weight]],
        use: LoraUse,
    ) -> None:
        self._source, self._targets, self._weights, self._use = source, targets, weights, use
        self._usable: list[Layer] = []
        self._skipped: list[str] = []  # the model has no such layer, as a pruned one may not
        self._unusable: list[str] = []
        self.misfits = 0
        for layer in layers:
            if not targets(layer):
                self._skipped.append(f"{quoted(layer.name)}: the model has no such layer")
                continue
            try:
                lora_math.check_roles(layer)
                self._patched(layer, _stand_ins(layer))
                self._usable.append(layer)
            except lora_math.Unusable as reason:
                self.misfits += isinstance(reason, lora_math.Misfit)
                self._unusable.append(f"{quoted(layer.name)}: {reason}")
            except GraphError as problem:
                raise ModelError(f"{source.shown} cannot be added: {problem}") from None

    @property
    def is_for_another_model(self) -> bool:
        return self.misfits > 0 and self.misfits >= len(self._usable) / 8

    def _strength(self, layer: Layer) -> float:
        _, strength, text_strength, *_ = self._use
        return text_strength if text_strength is not None and layer.network.startswith("text_encoder") else strength

    def _precedence(self, layer: Layer) -> tuple[int, bool]:
        """Some files hold one change under two names. Like diffusers, sdnet keeps the split one, with `to_` names."""
        return len(self._targets(layer)), "_to_" not in layer.module

    def _patched(self, layer: Layer, parts: lora_math.Parts) -> dict[str, Weight]:
        weights, changed, start = self._weights[layer.network], dict[str, Weight](), 0
        own = {module: weights[f"{module}.weight"] for module in self._targets(layer)}
        total, strength = sum(weight.shape[0] for weight in own.values()), self._strength(layer)
        for module, weight in own.items():
            rows = lora_math.Rows(start, start := start + weight.shape[0], total)
            new = lora_math.patched(layer, parts, weight, weights.get(f"{module}.bias"), strength, rows)
            changed |= {f"{module}.{name}": each for name, each in new.items()}
        return changed

    def apply(self, model: str) -> LoraReport:
        """Changes `weights`. `model` names it in messages."""
        shown, usable, skipped = self._source.shown, self._usable, self._skipped
        if self.is_for_another_model:
            raise ModelError(
                f"{shown} is a LoRA for another model than {model}: {self.misfits} of its layers have other shapes"
            )
        if not usable:
            why = next(iter(self._unusable + skipped), "it changes only layers that are never run")
            raise ModelError(f"nothing in {shown} applies to {model}: {why}")
        if self._unusable:
            raise ModelError(
                f"{len(self._unusable)} of the layers of {shown} cannot be applied to {model}, such as "
                f"{self._unusable[0]}; use a plain LoRA that was made for this model, or merge it in with its trainer"
            )
        if skipped:
            total = len(skipped) + len(usable)
            log.warning("%d of %d layers of %s did not apply, such as %s", len(skipped), total, shown, skipped[0])
        if self._use.rank and not all("down" in layer.tensors and "mid" not in layer.tensors for layer in usable):
            log.warning("only the plain LoRA layers of %s are cut to the rank %d", shown, self._use.rank)
        acting = sorted((layer for layer in usable if self._strength(layer)), key=self._precedence)
        tensors = {(i, role): t for i, layer in enumerate(acting) for role, t in layer.matrices.items()}
        stored, expanded = to_weights(tensors) if acting else {}, 0
        done: set[tuple[str, str]] = set()
        for index, layer in enumerate(acting):
            weights = self._weights[layer.network]
            changed = self._patched(layer, {role: stored[index, role] for role in layer.matrices})
            changed = {name: new for name, new in changed.items() if (layer.network, name) not in done}
            done |= {(layer.network, name) for name in changed}
            expanded += sum(bool(summands(weights[name]) and not summands(new)) for name, new in changed.items())
            weights.update(changed)
        if expanded:
            log.warning("%s is not of low rank, so %d quantised weights are expanded to take it", shown, expanded)
        return LoraReport(self._source.file.path, self._use.strength, len(usable), tuple(skipped))


def _stand_ins(layer: Layer) -> dict[str, Weight]:
    try:
        return {role: random(tensor.shape, 0, 1) for role, tensor in layer.matrices.items()}
    except GraphError:
        raise lora_math.Unusable("one of its tensors is empty or too large") from None
