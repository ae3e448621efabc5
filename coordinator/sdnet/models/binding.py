"""Matches a file's tensors to the weights that a configuration needs, before anything is hashed."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass

from sdnet.files.digests import to_weights
from sdnet.files.errors import ModelError, quoted
from sdnet.files.progress import Progress
from sdnet.files.tensors import Tensors
from sdnet.models.configs import Part
from sdnet.models.layout import Config, made_up_weights
from sdnet.networks import ClipConfig, VaeConfig
from sdnet.networks.layers import Weights
from sdnet_proto.errors import GraphError
from sdnet_proto.weights import Dims

log = logging.getLogger(__name__)

# Left in files by training, or read elsewhere as markers.
NEEDLESS = re.compile(
    r"(model_ema|loss|denoiser|embedding_manager|scaled_fp8|v_pred|ztsnr|difference|logvar|lvlb_weights|betas"
    r"|vae_scale|vae_shift|logit_scale|scale_factor)(\.|$)"
    r"|(\w*alphas_cumprod\w*|posterior_\w+|ddim_\w+)$|.*\.(position_ids|scale_input|input_scale|comfy_quant)$"
)


@dataclass(frozen=True)
class Binding:
    layout: dict[str, Dims]
    tensors: Tensors
    unexplained: tuple[str, ...]


def bind(part: Part, config: Config) -> Binding:
    try:
        layout = {name: weight.shape for name, weight in made_up_weights(config).items()}
    except (GraphError, ValueError, IndexError):
        raise ModelError(f"{part.shown} is not one that sdnet knows: its layers do not fit together") from None
    if isinstance(config, VaeConfig) and "encoder.conv_in.weight" not in part:  # some are saved for decoding alone
        layout = {name: shape for name, shape in layout.items() if not name.startswith(("encoder.", "quant_conv."))}

    if missing := [name for name in layout if name not in part]:
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise ModelError(f"{part.shown} is incomplete: it lacks {missing[0]}{more}")
    for name, shape in layout.items():
        tensor = part.tensors[name]
        if squeezed(tensor.shape) != squeezed(shape):
            raise ModelError(
                f"{part.shown} is not one that sdnet knows: {name} has the shape {tensor.shape}, not {squeezed(shape)}"
            )
        if tensor.encoding.name[0] in "iu" or tensor.encoding.name == "bool":
            raise ModelError(f"{part.shown} stores {name} as integers, a quantisation that sdnet cannot read; use F16")
    left = (name for name in part.tensors if name not in layout)
    unexplained = tuple(name for name in left if not NEEDLESS.match(name) and not never_run(name, config))
    return Binding(layout, {name: part.tensors[name] for name in layout}, unexplained)


def never_run(name: str, config: Config) -> bool:
    """The end of a text encoder whose output is taken earlier."""
    if not isinstance(config, ClipConfig):
        return False
    return name.startswith((f"encoder.layers.{config.layers}.", "final_layer_norm.", "text_projection."))


def squeezed(shape: Dims) -> Dims:
    """A linear layer and a 1x1 convolution are the same to sdnet."""
    return tuple(n for n in shape if n != 1)


def weigh(bindings: Sequence[Binding], progress: Progress) -> list[Weights]:
    """All at once, so that a file that holds several networks is read in one pass."""
    tensors = {(index, name): t for index, binding in enumerate(bindings) for name, t in binding.tensors.items()}
    weights = to_weights(tensors, progress)
    return [
        {name: weights[index, name].reshape(*shape) for name, shape in binding.layout.items()}
        for index, binding in enumerate(bindings)
    ]


def warn_unexplained(shown: str, names: Sequence[str]) -> None:
    if names:
        log.warning("%s has %d tensors that sdnet does not use, such as %s", shown, len(names), quoted(names[0]))
