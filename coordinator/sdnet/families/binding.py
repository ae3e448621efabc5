"""Matches a file's tensors to the weights that a configuration needs, before anything is hashed."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sdnet.families.registry import what_runs
from sdnet.files.digests import to_weights
from sdnet.files.errors import ModelError, quoted
from sdnet.files.tensors import Tensors
from sdnet.networks.layers import MadeUp, Weights
from sdnet_proto.errors import GraphError
from sdnet_proto.quants import can_hold
from sdnet_proto.weights import Dims, random

log = logging.getLogger(__name__)

_LEFT_BY_QUANTISING = re.compile(r"(^|\.)(scaled_fp8|scale_input|input_scale|comfy_quant)$")
# A weight would be wrong without one of these beside it.
_OF_A_QUANTISER = re.compile(r"(.+)\.(_?weight_(scale|zero)\w*|scales?|zeros|pre_quant_scale)")
MAX_LEVELS = 8
MAX_BLOCKS = 256  # in one network; SDXL's UNet has 87


def numbers_after(names: Iterable[str], prefix: str) -> list[int]:
    pattern = re.compile(rf"{re.escape(prefix)}([0-9]{{1,4}})\.")
    return sorted({int(match[1]) for name in names if (match := pattern.match(name))})


def rename(name: str, prefixes: Mapping[str, str]) -> str:
    """Replaces the longest of `prefixes` that `name` starts with, up to a dot."""
    end = len(name)
    while end > 0:
        if name[:end] in prefixes:
            return prefixes[name[:end]] + name[end:]
        end = name.rfind(".", 0, end)
    return name


@dataclass(frozen=True)
class ModelPart:
    """One network's tensors under sdnet's names."""

    shown: str  # in messages, such as "the UNet of model.safetensors"
    tensors: Tensors
    settings: dict[str, Any] = field(default_factory=dict)

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def dim(self, name: str, axis: int = 0) -> int:
        if name not in self.tensors:
            raise ModelError(f"{self.shown} is incomplete: it lacks {name}")
        shape = self.tensors[name].shape
        if len(shape) <= axis or not 0 < shape[axis] < 1 << 20:
            raise ModelError(f"{self.shown} is not one that sdnet knows: {name} has the shape {shape}")
        return shape[axis]

    def count(self, prefix: str, most: int = MAX_BLOCKS) -> int:
        """How many numbered blocks follow `prefix`. Any tensor vouches for its block, so that a lost one is noticed."""
        found = max(numbers_after(self.tensors, prefix), default=-1) + 1
        if found > most:
            raise ModelError(f"{self.shown} has more than {most} of {prefix}N; {what_runs()}")
        return found

    def int_setting(self, key: str, default: int, index: int = 0) -> int:
        """A positive setting, which may be listed level by level."""
        value = self.settings.get(key)
        if isinstance(value, list) and value:
            value = value[min(index, len(value) - 1)]
        if value is not None and (type(value) is not int or not 0 < value < 1 << 20):
            raise self.bad_setting(key)
        return value or default

    def float_setting(self, key: str, default: float, below: float = 1) -> float:
        value = self.settings.get(key)
        if value is not None and (type(value) not in (int, float) or not 0 < value < below):
            raise self.bad_setting(key)
        return float(value or default)

    def int_list(self, key: str, default: tuple[int, ...]) -> tuple[int, ...]:
        values = self.float_list(key, default)
        if not all(value % 1 == 0 and value >= 0 for value in values):
            raise self.bad_setting(key)
        return tuple(map(int, values))

    def float_list(self, key: str, default: Sequence[float]) -> tuple[float, ...]:
        """A list as long as its default."""
        values = self.settings.get(key) or default
        if not isinstance(values, list | tuple) or len(values) != len(default):
            raise self.bad_setting(key)
        if not all(type(value) in (int, float) and abs(value) < 1 << 20 for value in values):
            raise self.bad_setting(key)
        return tuple(values)

    def bad_setting(self, key: str) -> ModelError:
        return ModelError(f"{self.shown} sets {key} to {quoted(str(self.settings[key]))}, which sdnet does not support")

    def unsupported(self, architecture: str) -> ModelError:
        return ModelError(f"{self.shown} belongs to {architecture}, an architecture that sdnet lacks; {what_runs()}")


@dataclass(frozen=True)
class Binding:
    layout: Mapping[str, Dims]
    tensors: Tensors
    unexplained: tuple[str, ...]

    def quantised(self, dtype: str) -> Binding:
        """For `--type q8_0` and `q4_0`. What is quantised already stays as it is."""
        plain = (name for name, tensor in self.tensors.items() if tensor.encoding.name in ("f32", "f16", "bf16"))
        chosen = [name for name in plain if _worth_quantising(name, self.layout[name], dtype)]
        return replace(
            self, tensors=self.tensors | {name: replace(self.tensors[name], target=dtype) for name in chosen}
        )


def _worth_quantising(name: str, shape: Dims, dtype: str) -> bool:
    """The small layers before and after a network's numbered blocks matter most to the picture."""
    return can_hold(dtype, shape) and (
        bool(re.search(r"(blocks?|layers|refiner|attentions)\.[0-9]", name)) or math.prod(shape) >= 1 << 22
    )


def synthetic_weights(build: Callable[[Weights], object], seed: str = "", quantise: str = "") -> Weights:
    """The weights that `build` asks for, as ones that workers invent."""
    build(weights := MadeUp(seed))
    return {
        name: random(each.shape, each.index, each.factor, quantise)
        if _worth_quantising(name, each.shape, quantise)
        else each
        for name, each in weights.items()
    }


def bind_network(
    part: ModelPart,
    build: Callable[[Weights], object],
    ignored: Callable[[str], object],
    left_out: tuple[str, ...] = (),
) -> Binding:
    """The layout is what `build` asks for, less the names that start with `left_out`."""
    try:
        layout = {
            name: weight.shape for name, weight in synthetic_weights(build).items() if not name.startswith(left_out)
        }
    except (GraphError, ValueError, IndexError, ZeroDivisionError):
        raise ModelError(f"{part.shown} is not one that sdnet knows: its layers do not fit together") from None
    return bind(part, layout, lambda name: _LEFT_BY_QUANTISING.search(name) or ignored(name))


def bind(part: ModelPart, layout: Mapping[str, Dims], ignored: Callable[[str], object] = lambda name: False) -> Binding:
    """`layout` has the shape of each weight that the network reads."""
    if missing := [name for name in layout if name not in part]:
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise ModelError(f"{part.shown} is incomplete: it lacks {missing[0]}{more}")
    for name, shape in layout.items():
        tensor = part.tensors[name]
        if squeezed(tensor.shape) != squeezed(shape):
            raise ModelError(
                f"{part.shown} is not one that sdnet knows: {name} has the shape {tensor.shape}, not {squeezed(shape)}"
            )
        scaled = tensor.encoding.name == "i8" and tensor.scale != 1
        if (tensor.encoding.name[0] in "iu" and not scaled) or tensor.encoding.name == "bool":
            raise ModelError(f"{part.shown} stores {name} as integers, a quantisation that sdnet cannot read; use F16")
    left = (name for name in part.tensors if name not in layout)
    unexplained = tuple(name for name in left if not ignored(name))
    for name in unexplained:
        if (match := _OF_A_QUANTISER.fullmatch(name)) and f"{match[1]}.weight" in layout:
            raise ModelError(
                f"{part.shown} has {quoted(name)}, from a quantisation that sdnet cannot read; "
                "use a GGUF, FP8, int8 or 16-bit file"
            )
    tensors = {name: part.tensors[name] for name in layout}
    tensors |= {
        name: replace(t, shape=layout[name]) for name, t in tensors.items() if len(t.shape) > 4 and not t.strides
    }
    return Binding(layout, tensors, unexplained)


def squeezed(shape: Dims) -> Dims:
    """A linear layer and a 1x1 convolution are the same to sdnet."""
    return tuple(n for n in shape if n != 1)


def hashed_weights(bindings: Sequence[Binding]) -> list[Weights]:
    """All at once, so that a file that holds several networks is read in one pass."""
    tensors = {(index, name): t for index, binding in enumerate(bindings) for name, t in binding.tensors.items()}
    weights = to_weights(tensors)
    return [
        {name: weights[index, name].reshape(*shape) for name, shape in binding.layout.items()}
        for index, binding in enumerate(bindings)
    ]


def warn_unexplained(shown: str, names: Sequence[str]) -> None:
    if names:
        log.warning("%s has %d tensors that sdnet does not use, such as %s", shown, len(names), quoted(names[0]))


weigh = hashed_weights  # MOVED
