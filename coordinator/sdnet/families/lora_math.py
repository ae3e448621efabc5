"""What each kind of LoRA layer does to a weight, as an expression for the worker to evaluate."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from sdnet.files.tensors import Tensors
from sdnet_proto.errors import GraphError
from sdnet_proto.weights import Dims, Weight, from_array

Parts = Mapping[str, Weight]

_NUMBERS = {"alpha", "scale"}
_COMMON = {*_NUMBERS, "magnitude", "bias"}
_KINDS = (
    {"up", "down", "mid", "up_bias"},
    {"hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b", "hada_t1", "hada_t2"},
    {"lokr_w1", "lokr_w1_a", "lokr_w1_b", "lokr_w2", "lokr_w2_a", "lokr_w2_b", "lokr_t2"},
    {"difference"},
)


@dataclass
class Layer:
    name: str  # as the file has it
    network: str
    module: str  # within the network, with underscores for dots
    tensors: Tensors = field(default_factory=dict)
    alpha: float | None = None  # from PEFT's configuration; other trainers store a tensor
    rank: int | None = None  # likewise
    stabilised: bool = False  # rsLoRA divides by the root of the rank
    kept_rank: int | None = None  # a DyLoRA is trained to work with only its first rows

    @property
    def matrices(self) -> Tensors:
        return {role: tensor for role, tensor in self.tensors.items() if role not in _NUMBERS}

    def scale(self, rank: int | None) -> float:
        """`rank` is None where nothing is factored."""
        if "scale" in self.tensors:
            return self.tensors["scale"].number()
        alpha = self.tensors["alpha"].number() if "alpha" in self.tensors else self.alpha
        rank = rank or self.rank
        return 1.0 if alpha is None or not rank else alpha / (math.sqrt(rank) if self.stabilised else rank)


class Rows(NamedTuple):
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


class Unusable(Exception):
    """Says why a layer cannot be applied."""


class Misfit(Unusable):
    """The layer was made for a weight of another shape."""


def check_roles(layer: Layer) -> None:
    roles = layer.tensors.keys() - _COMMON
    if not any(roles <= kind for kind in _KINDS):
        raise Unusable(f"sdnet does not know this kind of layer ({', '.join(sorted(roles))[:100]})")


def patched(
    layer: Layer, parts: Parts, weight: Weight, bias: Weight | None, strength: float, rows: Rows
) -> dict[str, Weight]:
    """The module's new "weight" and "bias", where they change. `parts` has the layer's tensors by role."""
    try:
        changed = {}
        if parts.keys() - {"bias"} or not parts:
            changed["weight"] = _patched_weight(layer, parts, weight, strength, rows)
        for role in parts.keys() & {"bias", "up_bias"}:
            if bias is None:
                raise Unusable("it changes a bias that the model does not have")
            scale = layer.scale(parts["down"].shape[0]) if role == "up_bias" else 1
            changed["bias"] = bias + rows.of(parts[role].reshape(rows.total)).scale(strength * scale)
        return changed
    except KeyError as missing:
        raise Unusable(f"it lacks its {missing.args[0]} tensor") from None
    except (GraphError, IndexError) as problem:
        if "too long" in str(problem):
            raise
        raise Misfit(f"its shapes do not fit the model's {weight.shape}") from None


def _patched_weight(layer: Layer, parts: Parts, weight: Weight, strength: float, rows: Rows) -> Weight:
    if "magnitude" not in parts:
        return weight + _change(layer, parts, weight.shape, strength, rows)
    # DoRA (Liu et al. 2024) keeps the sum's direction and learns its length, for each output or for each input.
    direction, magnitude = weight + _change(layer, parts, weight.shape, 1, rows), parts["magnitude"]
    by_input = len(magnitude.shape) > 1 and magnitude.shape[0] == 1
    if by_input and weight.shape[0] != rows.total:
        raise Unusable("its DoRA lengths are by input, across layers that sdnet keeps apart")
    inverse = direction.inverse_norm(int(by_input))
    magnitude = magnitude if by_input else rows.of(magnitude)
    whole = direction * (inverse * magnitude.reshape(*inverse.shape))
    return whole if strength == 1 else weight.scale(1 - strength) + whole.scale(strength)


def _change(layer: Layer, parts: Parts, shape: Dims, strength: float, rows: Rows) -> Weight:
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


def _kronecker(layer: Layer, parts: Parts, shape: Dims, strength: float) -> Weight:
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
