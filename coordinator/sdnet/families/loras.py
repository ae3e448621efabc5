"""Applies a LoRA's layers. The base weights stay as they are, inside expressions, so workers keep what they hold."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sdnet.families.interface import LoraUse
from sdnet.families.lora_files import _NUMBERS, LoraLayer
from sdnet.files.digests import to_weights
from sdnet.files.errors import ModelError, quoted
from sdnet.files.sources import Source, open_part
from sdnet_proto.errors import GraphError
from sdnet_proto.factoring import summands
from sdnet_proto.weights import Dims, Weight, from_array, random

log = logging.getLogger(__name__)

Parts = Mapping[str, Weight]

_COMMON = {*_NUMBERS, "magnitude", "bias"}
_KINDS = (
    {"up", "down", "mid", "up_bias"},
    {"hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b", "hada_t1", "hada_t2"},
    {"lokr_w1", "lokr_w1_a", "lokr_w1_b", "lokr_w2", "lokr_w2_a", "lokr_w2_b", "lokr_t2"},
    {"difference"},
)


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


class LoraPatcher:
    """Tries the layers on made-up tensors, so that nothing is hashed for a LoRA that is then refused.

    `targets` gives the modules whose rows a layer covers, one below the other. `weights` has them by network.
    """

    def __init__(
        self,
        source: Source,
        layers: Sequence[LoraLayer],
        targets: Callable[[LoraLayer], Sequence[str]],
        weights: Mapping[str, dict[str, Weight]],
        use: LoraUse,
    ) -> None:
        self._source, self._targets, self._weights, self._use = source, targets, weights, use
        self._usable: list[LoraLayer] = []
        self._skipped: list[str] = []  # the model has no such layer, as a pruned one may not
        self._unusable: list[str] = []
        self.mismatches = 0
        for layer in layers:
            if not targets(layer):
                self._skipped.append(f"{quoted(layer.name)}: the model has no such layer")
                continue
            try:
                check_roles(layer)
                self._patched(layer, _placeholders(layer))
                self._usable.append(layer)
            except UnusableLayer as reason:
                self.mismatches += isinstance(reason, LayerShapeMismatch)
                self._unusable.append(f"{quoted(layer.name)}: {reason}")
            except GraphError as problem:
                raise ModelError(f"{source.shown} cannot be added: {problem}") from None

    @property
    def is_for_another_model(self) -> bool:
        return self.mismatches > 0 and self.mismatches >= len(self._usable) / 8

    def _strength(self, layer: LoraLayer) -> float:
        _, strength, text_strength, *_ = self._use
        return text_strength if text_strength is not None and layer.network.startswith("text_encoder") else strength

    def _precedence(self, layer: LoraLayer) -> tuple[int, bool]:
        """Some files hold one change under two names. Like diffusers, sdnet keeps the split one, with `to_` names."""
        return len(self._targets(layer)), "_to_" not in layer.module

    def _patched(self, layer: LoraLayer, parts: Parts) -> dict[str, Weight]:
        weights, changed, start = self._weights[layer.network], dict[str, Weight](), 0
        own = {module: weights[f"{module}.weight"] for module in self._targets(layer)}
        total, strength = sum(weight.shape[0] for weight in own.values()), self._strength(layer)
        for module, weight in own.items():
            rows = OutputRows(start, start := start + weight.shape[0], total)
            new = patched(layer, parts, weight, weights.get(f"{module}.bias"), strength, rows)
            changed |= {f"{module}.{name}": each for name, each in new.items()}
        return changed

    def apply(self, model: str) -> LoraReport:
        """Changes `weights`. `model` names it in messages."""
        shown, usable, skipped = self._source.shown, self._usable, self._skipped
        if self.is_for_another_model:
            raise ModelError(
                f"{shown} is a LoRA for another model than {model}: {self.mismatches} of its layers have other shapes"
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


def _placeholders(layer: LoraLayer) -> dict[str, Weight]:
    try:
        return {role: random(tensor.shape, 0, 1) for role, tensor in layer.matrices.items()}
    except GraphError:
        raise UnusableLayer("one of its tensors is empty or too large") from None


class OutputRows(NamedTuple):
    """Of a layer's outputs, those that go to one weight. A trainer may see query, key and value as one layer."""

    start: int
    stop: int
    total: int

    def of(self, whole: Weight) -> Weight:
        """Taken from the factors where that can be done, so that the rest is never computed."""
        start, stop, total = self
        if whole.shape[0] != total:
            raise GraphError("the outputs differ")
        match whole.kind, whole.operands:
            case _ if stop - start == total:
                return whole
            case "matmul", [a, b]:
                return self.of(a) @ b
            case "multiply", [a, b] if a.shape == b.shape:
                return self.of(a) * self.of(b)
            case "kron", [a, b]:
                first, last = start // b.shape[0], -(-stop // b.shape[0])
                return a.rows(first, last).kron(b).rows(start % b.shape[0], start % b.shape[0] + stop - start)
        return whole.rows(start, stop)


class UnusableLayer(Exception):
    """Says why a layer cannot be applied."""


class LayerShapeMismatch(UnusableLayer):
    """The layer was made for a weight of another shape."""


def check_roles(layer: LoraLayer) -> None:
    roles = layer.tensors.keys() - _COMMON
    if not any(roles <= kind for kind in _KINDS):
        raise UnusableLayer(f"sdnet does not know this kind of layer ({', '.join(sorted(roles))[:100]})")


def patched(
    layer: LoraLayer, parts: Parts, weight: Weight, bias: Weight | None, strength: float, rows: OutputRows
) -> dict[str, Weight]:
    """The module's new "weight" and "bias", where they change. `parts` has the layer's tensors by role."""
    try:
        changed = {}
        if parts.keys() - {"bias"} or not parts:
            changed["weight"] = _patched_weight(layer, parts, weight, strength, rows)
        for role in parts.keys() & {"bias", "up_bias"}:
            if bias is None:
                raise UnusableLayer("it changes a bias that the model does not have")
            scale = layer.scale(parts["down"].shape[0]) if role == "up_bias" else 1
            changed["bias"] = bias + rows.of(parts[role].reshape(rows.total)).scale(strength * scale)
        return changed
    except KeyError as missing:
        raise UnusableLayer(f"it lacks its {missing.args[0]} tensor") from None
    except (GraphError, IndexError) as problem:
        if "too long" in str(problem):
            raise
        raise LayerShapeMismatch(f"its shapes do not fit the model's {weight.shape}") from None


def _patched_weight(layer: LoraLayer, parts: Parts, weight: Weight, strength: float, rows: OutputRows) -> Weight:
    if "magnitude" not in parts:
        return weight + _change(layer, parts, weight.shape, strength, rows)
    # DoRA (Liu et al. 2024) keeps the sum's direction and learns its length, for each output or for each input.
    direction, magnitude = weight + _change(layer, parts, weight.shape, 1, rows), parts["magnitude"]
    by_input = len(magnitude.shape) > 1 and magnitude.shape[0] == 1
    if by_input and weight.shape[0] != rows.total:
        raise UnusableLayer("its DoRA lengths are by input, across layers that sdnet keeps apart")
    inverse = direction.inverse_norm(int(by_input))
    magnitude = magnitude if by_input else rows.of(magnitude)
    whole = direction * (inverse * magnitude.reshape(*inverse.shape))
    return whole if strength == 1 else weight.scale(1 - strength) + whole.scale(strength)


def _change(layer: LoraLayer, parts: Parts, shape: Dims, strength: float, rows: OutputRows) -> Weight:
    """The scale goes on a small factor, where it costs nothing."""
    if "difference" in parts:
        change = parts["difference"].scale(strength)
    elif any(role.startswith("hada") for role in parts):  # LoHa: two low-rank products, multiplied element by element
        scale = strength * layer.scale(parts["hada_w1_b"].shape[0])
        change = _factored(parts, "hada_w1", "hada_t1", scale) * _factored(parts, "hada_w2", "hada_t2", 1)
    elif any(role.startswith("lokr") for role in parts):
        change = _kronecker(layer, parts, shape, strength)
    else:
        up, down = _matrix(parts["up"]), _matrix(parts["down"])
        right = _core_times(parts["mid"], down) if "mid" in parts else down
        if layer.kept_rank and layer.kept_rank < min(down.shape[0], up.shape[1]) and "mid" not in parts:
            up, right = up.transpose().rows(0, layer.kept_rank).transpose(), down.rows(0, layer.kept_rank)
        change = up.scale(strength * layer.scale(down.shape[0])) @ right
    return rows.of(change).reshape(*shape)


def _kronecker(layer: LoraLayer, parts: Parts, shape: Dims, strength: float) -> Weight:
    """LoKr: a Kronecker product, either side of which may be factored."""
    rank = next((parts[role].shape[0] for role in ("lokr_w2_b", "lokr_w1_b") if role in parts), None)
    small = parts["lokr_w1"] if "lokr_w1" in parts else _factored(parts, "lokr_w1", "", 1)
    large = parts["lokr_w2"] if "lokr_w2" in parts else _factored(parts, "lokr_w2", "lokr_t2", 1)
    # With each kernel's taps kept next to its input channel, the product of matrices is that of convolutions.
    if large.size // large.shape[0] % math.prod(shape[2:]):
        raise GraphError("the kernels differ")
    return _matrix(small).scale(strength * layer.scale(rank)).kron(_matrix(large))


def _factored(parts: Parts, name: str, core: str, scale: float) -> Weight:
    left, right = _matrix(parts[f"{name}_a"]), _matrix(parts[f"{name}_b"])
    left = left if scale == 1 else left.scale(scale)
    return left.transpose() @ _core_times(parts[core], right) if core in parts else left @ right


def _core_times(core: Weight, right: Weight) -> Weight:
    """A Tucker core (a, b, k, k) times a matrix (b, inputs), as the matrix (a, inputs * k * k)."""
    taps = math.prod(core.shape[2:])
    if taps > 49:
        raise GraphError("no network has such a kernel")
    return _matrix(core) @ right.kron(from_array(np.eye(taps, dtype=np.float16)))


def _matrix(weight: Weight) -> Weight:
    return weight.reshape(weight.shape[0], weight.size // weight.shape[0])
