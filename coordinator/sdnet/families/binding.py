"""Matches a file's tensors to the weights that a network needs, before anything is hashed."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sdnet.context import warn
from sdnet.families.registry import what_runs
from sdnet.files.digests import to_weights
from sdnet.files.errors import ModelError, quoted
from sdnet.files.tensors import Tensors
from sdnet.files.unsupported import USE_A_READABLE_FILE
from sdnet.networks.layers import MadeUp, Weights
from sdnet_proto.errors import GraphError
from sdnet_proto.quants import can_hold
from sdnet_proto.weights import Dims, random

_QUANTISER_LEFTOVERS = re.compile(r"(^|\.)(scaled_fp8|scale_input|input_scale|comfy_quant|comfy_attention\.config)$")
# These cannot be ignored, because the weight beside one would be wrong without it.
_QUANTISER_SCALES = re.compile(r"(.+)\.(_?weight_(scale|zero)\w*|scales?|zeros)")
MAX_LEVELS = 8
MAX_BLOCKS = 256  # in one network; SDXL's UNet has 87


def numbers_after(names: Iterable[str], prefix: str) -> list[int]:
    """Return, in order, the block numbers that follow `prefix` in any of the names."""
    pattern = re.compile(rf"{re.escape(prefix)}([0-9]{{1,4}})\.")
    return sorted({int(match[1]) for name in names if name.startswith(prefix) and (match := pattern.match(name))})


def rename(name: str, prefixes: Mapping[str, str]) -> str:
    """Replace the longest of `prefixes` that `name` starts with. A prefix must end at a dot."""
    end = len(name)
    while end > 0:
        if name[:end] in prefixes:
            return prefixes[name[:end]] + name[end:]
        end = name.rfind(".", 0, end)
    return name


@dataclass(frozen=True)
class ModelPart:
    """One network's tensors under sdnet's names, with its diffusers configuration. Each getter checks its value."""

    shown: str  # what messages call it, such as "the VAE of model.safetensors"
    tensors: Tensors
    settings: dict[str, Any] = field(default_factory=dict)

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def dim(self, name: str, axis: int = 0) -> int:
        """Return the length of one axis of a tensor."""
        if name not in self.tensors:
            raise ModelError(f"{self.shown} is incomplete: it lacks {name}")
        shape = self.tensors[name].shape
        if len(shape) <= axis or not 0 < shape[axis] < 1 << 20:
            raise ModelError(f"{self.shown} is not one that sdnet knows: {name} has the shape {shape}")
        return shape[axis]

    def count(self, prefix: str, most: int = MAX_BLOCKS) -> int:
        """Count the numbered blocks after `prefix` by the highest number, so that a missing block is noticed."""
        found = max(numbers_after(self.tensors, prefix), default=-1) + 1
        if found > most:
            raise ModelError(f"{self.shown} has more than {most} of {prefix}N", remedy=what_runs())
        return found

    def int_setting(self, key: str, default: int, index: int = 0) -> int:
        """Return a positive whole number. If the setting is a list with one for each level, `index` picks one."""
        value = self.settings.get(key)
        if isinstance(value, list) and value:
            value = value[min(index, len(value) - 1)]
        if value is not None and (type(value) is not int or not 0 < value < 1 << 20):
            raise self.bad_setting(key)
        return value or default

    def float_setting(self, key: str, default: float, below: float = 1) -> float:
        """Return a number above 0 and less than `below`."""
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
        """Return a list of numbers, which must be as long as its default."""
        values = self.settings.get(key) or default
        if not isinstance(values, list | tuple) or len(values) != len(default):
            raise self.bad_setting(key)
        if not all(type(value) in (int, float) and abs(value) < 1 << 20 for value in values):
            raise self.bad_setting(key)
        return tuple(values)

    def bad_setting(self, key: str) -> ModelError:
        return ModelError(f"{self.shown} sets {key} to {quoted(str(self.settings[key]))}, which sdnet does not support")

    def unsupported(self, architecture: str) -> ModelError:
        return ModelError(
            f"{self.shown} belongs to {architecture}, an architecture that sdnet lacks", remedy=what_runs()
        )


@dataclass(frozen=True)
class Binding:
    """The tensors that a network reads, once their shapes have been checked against `layout`."""

    layout: Mapping[str, Dims]
    tensors: Tensors
    unexplained: tuple[str, ...]  # the file's other tensors, except those that are known to be unused

    def quantised(self, dtype: str) -> Binding:
        """Mark the large matrices for conversion to q8_0 or q4_0. Those that are quantised already are kept."""
        plain = (name for name, tensor in self.tensors.items() if tensor.encoding.name in ("f32", "f16", "bf16"))
        chosen = [name for name in plain if _worth_quantising(name, self.layout[name], dtype)]
        return replace(
            self, tensors=self.tensors | {name: replace(self.tensors[name], target=dtype) for name in chosen}
        )


def _worth_quantising(name: str, shape: Dims, dtype: str) -> bool:
    """Small layers outside the numbered blocks keep their precision, because they matter most to the picture."""
    if not can_hold(dtype, shape):
        return False
    is_in_block = re.search(r"(blocks?|layers|refiner|attentions)\.[0-9]", name) is not None
    return is_in_block or math.prod(shape) >= 1 << 22


def synthetic_weights(build: Callable[[Weights], object], seed: str = "", quantise: str = "") -> Weights:
    """Return a random weight, which workers generate, for each one that `build` asks for."""
    asked = MadeUp(seed)
    build(asked)
    weights = dict(asked)
    for name, weight in asked.items():
        if _worth_quantising(name, weight.shape, quantise):
            weights[name] = random(weight.shape, weight.index, weight.factor, quantise)
    return weights


def bind_network(
    part: ModelPart,
    build: Callable[[Weights], object],
    ignored: Callable[[str], object],
    left_out: tuple[str, ...] = (),
) -> Binding:
    """Bind the weights that `build` asks for, except those whose names start with one of `left_out`."""
    try:
        layout = {
            name: weight.shape for name, weight in synthetic_weights(build).items() if not name.startswith(left_out)
        }
    except (GraphError, ValueError, IndexError, ZeroDivisionError):
        raise ModelError(f"{part.shown} is not one that sdnet knows: its layers do not fit together") from None
    return bind(part, layout, lambda name: _QUANTISER_LEFTOVERS.search(name) or ignored(name))


def bind(part: ModelPart, layout: Mapping[str, Dims], ignored: Callable[[str], object] = lambda name: False) -> Binding:
    """Check the tensors against `layout`, the shape of each weight. `ignored` says which others are harmless."""
    if missing := [name for name in layout if name not in part]:
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise ModelError(f"{part.shown} is incomplete: it lacks {missing[0]}{more}")
    tensors = {}
    for name, shape in layout.items():
        wanted = squeezed(shape)
        tensor = tensors[name] = part.tensors[name].unpadded(wanted)
        if tensor.shape not in (wanted, shape) and squeezed(tensor.shape) != wanted:
            raise ModelError(
                f"{part.shown} is not one that sdnet knows: {name} has the shape {tensor.shape}, not {wanted}"
            )
        scaled = tensor.encoding.name == "i8" and tensor.scale != 1
        if tensor.encoding.is_integer and not scaled:
            raise ModelError(
                f"{part.shown} stores {name} as integers, a quantisation that sdnet cannot read", remedy="use F16"
            )
    left = (name for name in part.tensors if name not in layout)
    unexplained = tuple(name for name in left if not ignored(name))
    for name in unexplained:
        if (match := _QUANTISER_SCALES.fullmatch(name)) and f"{match[1]}.weight" in layout:
            raise ModelError(
                f"{part.shown} has {quoted(name)}, from a quantisation that sdnet cannot read",
                remedy=USE_A_READABLE_FILE,
            )
    for name, tensor in tensors.items():
        if len(tensor.shape) > 4 and not tensor.strides:  # such as a video VAE's kernel for a single frame
            tensors[name] = replace(tensor, shape=layout[name])
    return Binding(layout, tensors, unexplained)


def squeezed(shape: Dims) -> Dims:
    """Drop the axes of length 1, because a linear layer and a 1x1 convolution are the same to sdnet."""
    return tuple(n for n in shape if n != 1)


def hashed_weights(bindings: Sequence[Binding]) -> list[Weights]:
    """Hash the tensors of all the bindings together, so that a file with several networks is read in one pass."""
    tensors = {(index, name): t for index, binding in enumerate(bindings) for name, t in binding.tensors.items()}
    weights = to_weights(tensors)
    return [
        {name: weights[index, name].reshape(*shape) for name, shape in binding.layout.items()}
        for index, binding in enumerate(bindings)
    ]


def warn_unexplained(shown: str, names: Sequence[str]) -> None:
    if names:
        warn(f"{shown} has {len(names)} tensors that sdnet does not use, such as {quoted(names[0])}")
