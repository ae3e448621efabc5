"""Applies LoRA, LoHa, LoKr and DoRA layers to weights, as expressions that the workers evaluate.

The base weights stay unchanged inside the expressions, so a worker that has them is sent only the LoRA.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sdnet.context import warn
from sdnet.families.interface import LoraUse
from sdnet.families.lora_files import _NUMBERS, LoraLayer
from sdnet.files.digests import to_weights
from sdnet.files.errors import ModelError, quoted
from sdnet.files.sources import Source, open_part
from sdnet_proto.errors import GraphError
from sdnet_proto.factoring import summands
from sdnet_proto.weights import Dims, Weight, concat, from_array, random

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
    applied: int  # the number of layers
    skipped: tuple[str, ...]  # layers of the LoRA that found no target, each with the reason


def open_loras(loras: Iterable[LoraUse]) -> Iterator[tuple[Source, LoraUse]]:
    for use in (LoraUse(*each) for each in loras):
        if not math.isfinite(use.strength):
            raise ModelError(f"a LoRA's strength must be a number, not {use.strength}")
        yield open_part(use.name, "LoRA", ""), use


def weight_name(weights: Mapping[str, Weight], module: str) -> str:
    """A learnt token or table is a weight without a module around it."""
    return module if module in weights else f"{module}.weight"


class LoraPatcher:
    """Applies one LoRA file. It first tries each layer on placeholders, so that a refused file is not hashed.

    `targets` returns the modules whose rows a layer covers, from top to bottom. `weights` holds each network's weights.
    """

    def __init__(
        self,
        source: Source,
        layers: Sequence[LoraLayer],
        targets: Callable[[LoraLayer], Sequence[str]],
        weights: Mapping[str, dict[str, Weight]],
        use: LoraUse,
    ) -> None:
        self._source = source
        self._targets = targets
        self._weights = weights
        self._use = use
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
            except GraphError as error:
                raise ModelError(
                    f"{source.shown} cannot be added: ", *error.problem.cause, remedy=error.problem.remedy
                ) from None

    @property
    def is_for_another_model(self) -> bool:
        return self.mismatches > 0 and self.mismatches >= len(self._usable) / 8

    def _strength(self, layer: LoraLayer) -> float:
        if self._use.text_strength is not None and layer.network.startswith("text_encoder"):
            return self._use.text_strength
        return self._use.strength

    def _precedence(self, layer: LoraLayer) -> tuple[int, bool]:
        """Some files hold one change under two names. Like diffusers, sdnet keeps the split one, with `to_` names."""
        return len(self._targets(layer)), "_to_" not in layer.module

    def _patched(self, layer: LoraLayer, parts: Parts) -> dict[str, Weight]:
        weights = self._weights[layer.network]
        changed = dict[str, Weight]()
        own = {module: weights[weight_name(weights, module)] for module in self._targets(layer)}
        strength = self._strength(layer)
        for module, (rows, weight) in zip(own, rows_of_each(tuple(own.values())), strict=True):
            names = {"weight": weight_name(weights, module), "bias": f"{module}.bias"}
            new = patched(layer, parts, weight, weights.get(names["bias"]), strength, rows)
            changed |= {names[role]: each for role, each in new.items()}
        return changed

    def apply(self, model: str) -> LoraReport:
        """Change `weights` in place. `model` is what messages call the model."""
        shown = self._source.shown
        usable = self._usable
        skipped = self._skipped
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
                f"{self._unusable[0]}",
                remedy="use a plain LoRA that was made for this model, or merge it in with its trainer",
            )
        if skipped:
            total = len(skipped) + len(usable)
            warn(f"{len(skipped)} of {total} layers of {shown} did not apply, such as {skipped[0]}", field="lora")
        if self._use.rank and not all("down" in layer.tensors and "mid" not in layer.tensors for layer in usable):
            warn(f"only the plain LoRA layers of {shown} are cut to the rank {self._use.rank}", field="lora")
        acting = sorted((layer for layer in usable if self._strength(layer)), key=self._precedence)
        tensors = {(i, role): t for i, layer in enumerate(acting) for role, t in layer.matrices.items()}
        stored = to_weights(tensors) if acting else {}
        expanded = 0
        done: set[tuple[str, str]] = set()
        for index, layer in enumerate(acting):
            weights = self._weights[layer.network]
            changed = self._patched(layer, {role: stored[index, role] for role in layer.matrices})
            changed = {name: new for name, new in changed.items() if (layer.network, name) not in done}
            done |= {(layer.network, name) for name in changed}
            expanded += sum(bool(summands(weights[name]) and not summands(new)) for name, new in changed.items())
            weights.update(changed)
        if expanded:
            warn(f"{shown} is not of low rank, so {expanded} quantised weights are expanded to take it", field="lora")
        return LoraReport(self._source.file.path, self._use.strength, len(usable), tuple(skipped))


def _placeholders(layer: LoraLayer) -> dict[str, Weight]:
    try:
        return {role: random(tensor.shape, 0, 1) for role, tensor in layer.matrices.items()}
    except GraphError:
        raise UnusableLayer("one of its tensors is empty or too large") from None


class OutputRows(NamedTuple):
    """The outputs of a LoRA layer that belong to one weight. A trainer may fuse query, key and value."""

    start: int
    stop: int
    fused: tuple[Weight, ...]  # all the weights that the layer covers

    @property
    def total(self) -> int:
        return sum(weight.shape[0] for weight in self.fused)

    def of(self, whole: Weight) -> Weight:
        """Select these rows, from the factors where possible, so that the other rows are never computed."""
        start, stop, total = self.start, self.stop, self.total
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
                first = start // b.shape[0]
                last = -(-stop // b.shape[0])
                return a.rows(first, last).kron(b).rows(start % b.shape[0], start % b.shape[0] + stop - start)
        return whole.rows(start, stop)


def rows_of_each(fused: tuple[Weight, ...]) -> Iterator[tuple[OutputRows, Weight]]:
    start = 0
    for weight in fused:
        yield OutputRows(start, start + weight.shape[0], fused), weight
        start += weight.shape[0]


class UnusableLayer(Exception):
    """A layer cannot be applied. The message says why."""


class LayerShapeMismatch(UnusableLayer):
    """The layer was made for a weight of another shape."""


def check_roles(layer: LoraLayer) -> None:
    roles = layer.tensors.keys() - _COMMON
    if not any(roles <= kind for kind in _KINDS):
        raise UnusableLayer(f"sdnet does not know this kind of layer ({', '.join(sorted(roles))[:100]})")


def patched(
    layer: LoraLayer, parts: Parts, weight: Weight, bias: Weight | None, strength: float, rows: OutputRows
) -> dict[str, Weight]:
    """Return the module's new "weight" and "bias", where they change. `parts` has the layer's tensors by role."""
    try:
        return _patched_module(layer, parts, weight, bias, strength, rows)
    except KeyError as missing:
        raise UnusableLayer(f"it lacks its {missing.args[0]} tensor") from None
    except (GraphError, IndexError):
        # If the layer fits plain weights of the same shapes, then earlier LoRAs have made the formula too long.
        plain_weight = random(weight.shape, 0, 1)
        plain_bias = None if bias is None else random(bias.shape, 0, 1)
        plain_rows = rows._replace(fused=tuple(random(each.shape, 0, 1) for each in rows.fused))
        try:
            _patched_module(layer, parts, plain_weight, plain_bias, strength, plain_rows)
        except (GraphError, IndexError):
            raise LayerShapeMismatch(f"its shapes do not fit the model's {weight.shape}") from None
        raise


def _patched_module(
    layer: LoraLayer, parts: Parts, weight: Weight, bias: Weight | None, strength: float, rows: OutputRows
) -> dict[str, Weight]:
    changed = {}
    if parts.keys() - {"bias"} or not parts:
        changed["weight"] = _patched_weight(layer, parts, weight, strength, rows)
    for role in parts.keys() & {"bias", "up_bias"}:
        if bias is None:
            raise UnusableLayer("it changes a bias that the model does not have")
        scale = layer.scale(parts["down"].shape[0]) if role == "up_bias" else 1
        changed["bias"] = bias + rows.of(parts[role].reshape(rows.total)).scale(strength * scale)
    return changed


def _patched_weight(layer: LoraLayer, parts: Parts, weight: Weight, strength: float, rows: OutputRows) -> Weight:
    if "magnitude" not in parts:
        return _plus(weight, _change(layer, parts, weight.shape, strength, rows))
    # DoRA (Liu et al. 2024) keeps the sum's direction and learns its length, for each output or for each input.
    direction = _plus(weight, _change(layer, parts, weight.shape, 1, rows))
    magnitude = parts["magnitude"]
    by_input = len(magnitude.shape) > 1 and magnitude.shape[0] == 1
    inverse = direction.inverse_norm(int(by_input))
    if by_input and len(rows.fused) > 1:
        # A column runs through all the fused weights, so its length is the length of its lengths in each.
        directions = (each + _change(layer, parts, each.shape, 1, own) for own, each in rows_of_each(rows.fused))
        lengths = [each.inverse_norm(1).inverse_norm(1) for each in directions]  # the second takes reciprocals
        inverse = concat(lengths).inverse_norm(1)
    magnitude = magnitude if by_input else rows.of(magnitude)
    whole = direction * (inverse * magnitude.reshape(*inverse.shape))
    return whole if strength == 1 else weight.scale(1 - strength) + whole.scale(strength)


def _plus(weight: Weight, change: Weight) -> Weight:
    """A LoHa is written as a plain LoRA where that keeps the weight quantised, and takes at most half its size."""
    whole = change.operands[0] if change.kind == "reshape" else change
    if whole.kind == "multiply" and summands(weight):
        (a, b), (c, d) = (product.operands for product in whole.operands)
        if b.shape[0] * d.shape[0] * sum(whole.shape) <= whole.size / 2:
            change = _as_one_product(a, b, c, d).reshape(*change.shape)
    return weight + change


def _as_one_product(a: Weight, b: Weight, c: Weight, d: Weight) -> Weight:
    """(a b) * (c d) has a rank for each pair of a row of b and a row of d (Khatri and Rao 1968)."""
    # Products of small numbers would be lost in f16, and those of large ones overflow, so the rows of the second
    # factor are given a length near 1.
    a, b = _with_row_length(a, b, 1)
    c, d = _with_row_length(c, d, math.sqrt(d.shape[1]))
    first, second = (from_array(np.ones((1, each.shape[0]), np.float16)) for each in (b, d))
    up = a.kron(second) * first.kron(c)
    down = b.kron(second.transpose()) * first.transpose().kron(d)
    return up @ down


def _with_row_length(up: Weight, down: Weight, length: float) -> tuple[Weight, Weight]:
    """Factors with the same product, in which each row of `down` has this length."""
    factors = down.inverse_norm(0).scale(length)
    return up * factors.inverse_norm(0).transpose(), down * factors


def _change(layer: LoraLayer, parts: Parts, shape: Dims, strength: float, rows: OutputRows) -> Weight:
    """Return what the layer adds to the weight. The scale is applied to a small factor, where it costs nothing."""
    if "difference" in parts:
        change = parts["difference"].scale(strength)
        if change.size == rows.total:  # a vector, which may be stored as a row or as a table
            change = change.reshape(rows.total)
    elif any(role.startswith("hada") for role in parts):  # LoHa: two low-rank products, multiplied element by element
        scale = strength * layer.scale(parts["hada_w1_b"].shape[0])
        change = _factored(parts, "hada_w1", "hada_t1", scale) * _factored(parts, "hada_w2", "hada_t2", 1)
    elif any(role.startswith("lokr") for role in parts):
        change = _kronecker(layer, parts, shape, strength)
    else:
        up, down = _matrix(parts["up"]), _matrix(parts["down"])
        right = _core_times(parts["mid"], down) if "mid" in parts else down
        if layer.kept_rank and layer.kept_rank < min(down.shape[0], up.shape[1]) and "mid" not in parts:
            up = up.transpose().rows(0, layer.kept_rank).transpose()
            right = down.rows(0, layer.kept_rank)
        change = up.scale(strength * layer.scale(down.shape[0])) @ right
    return rows.of(change).reshape(*shape)


def _kronecker(layer: LoraLayer, parts: Parts, shape: Dims, strength: float) -> Weight:
    """Return LoKr's change, a Kronecker product in which either side may be factored."""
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
    """Multiply a Tucker core (a, b, k, k) by a matrix (b, inputs), giving a matrix (a, inputs * k * k)."""
    taps = math.prod(core.shape[2:])
    if taps > 49:
        raise GraphError("no network has such a kernel")
    return _matrix(core) @ right.kron(from_array(np.eye(taps, dtype=np.float16)))


def _matrix(weight: Weight) -> Weight:
    return weight.reshape(weight.shape[0], weight.size // weight.shape[0])
