"""ComfyUI's nodes as a graph to walk, and the table of those that sdnet follows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from sdnet.foreign.comfyui_values import COMPUTED, MAX_TEXT
from sdnet.foreign.fields import HARMLESS, READ, Rule, Translation, unless
from sdnet_proto.errors import SdnetError

MAX_NODES = 2000
_MAX_DEPTH = 64  # of values that are computed from other values
SWITCH, QWEN_ENCODER = "ComfySwitchNode", "TextEncodeQwenImage21"
SAVERS = ("SaveImage", "SaveImageAdvanced", "PreviewImage", "SaveImageWebsocket")
SAMPLERS = ("KSampler", "KSamplerAdvanced", "SamplerCustom", "SamplerCustomAdvanced")
# The flag that each gives, and the input that names the file.
LOADERS = {
    **dict.fromkeys(("CheckpointLoaderSimple", "CheckpointLoader"), ("model", "ckpt_name")),
    **dict.fromkeys(("UNETLoader", "UnetLoaderGGUF"), ("diffusion-model", "unet_name")),
}


def _reads(names: str, **others: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), READ) | others


_SAMPLING = "model positive negative latent_image steps cfg sampler_name scheduler"
_TILES = dict.fromkeys(("tile_size", "overlap", "temporal_size", "temporal_overlap"), HARMLESS)
_ENCODERS = _reads("clip_name clip_name1 clip_name2", type=HARMLESS, device=HARMLESS)
# By node, its inputs. Any other node on the way to the picture is named, and so is any other input that is on.
NODES: dict[str, dict[str, Rule]] = {
    **dict.fromkeys(SAVERS, _reads("images", filename_prefix=HARMLESS)),
    "SaveImageAdvanced": _reads("images", filename_prefix=HARMLESS, format=HARMLESS),
    **{kind: _reads(computed.inputs, preview=HARMLESS) for kind, computed in COMPUTED.items()},
    "GetImageSize": _reads("image"),
    "KSampler": _reads(f"{_SAMPLING} seed denoise"),
    "KSamplerAdvanced": _reads(
        f"{_SAMPLING} noise_seed end_at_step", add_noise=unless("enable"), return_with_leftover_noise=HARMLESS
    ),
    "SamplerCustom": _reads(f"{_SAMPLING} noise_seed sampler sigmas", add_noise=unless(True)),
    "SamplerCustomAdvanced": _reads("noise guider sampler sigmas latent_image"),
    "RandomNoise": _reads("noise_seed"),
    "KSamplerSelect": _reads("sampler_name"),
    "CFGGuider": _reads("model positive negative cfg"),
    "BasicGuider": _reads("model conditioning"),
    "BasicScheduler": _reads("model scheduler steps denoise"),
    "Flux2Scheduler": _reads("steps width height"),
    "ManualSigmas": _reads("sigmas"),
    "CheckpointLoaderSimple": _reads("ckpt_name"),
    "CheckpointLoader": _reads("ckpt_name"),
    "UNETLoader": _reads("unet_name", weight_dtype=unless("default")),
    "UnetLoaderGGUF": _reads("unet_name"),
    **dict.fromkeys(("CLIPLoader", "CLIPLoaderGGUF", "DualCLIPLoader", "DualCLIPLoaderGGUF"), _ENCODERS),
    "VAELoader": _reads("vae_name"),
    "LoraLoader": _reads("model clip lora_name strength_model strength_clip"),
    "LoraLoaderModelOnly": _reads("model lora_name strength_model"),
    **dict.fromkeys(("ModelSamplingAuraFlow", "ModelSamplingSD3"), _reads("model shift")),
    "CLIPSetLastLayer": _reads("clip stop_at_clip_layer"),
    "CLIPTextEncode": _reads("clip text"),
    "ConditioningZeroOut": _reads("conditioning"),
    QWEN_ENCODER: _reads("clip prompt negative_prompt vae resolution images"),
    "QwenImage21Cache": _reads("model", device=HARMLESS, dtype=unless("default")),
    "ReferenceLatent": _reads("conditioning latent"),
    "ReferenceMultiLatent": _reads("positive negative vae resolution images"),
    **dict.fromkeys(
        ("EmptyLatentImage", "EmptySD3LatentImage", "EmptyFlux2LatentImage"),
        _reads("width height", batch_size=unless(1)),
    ),
    "LoadImage": _reads("image", upload=HARMLESS),
    **dict.fromkeys(("VAEEncode", "VAEEncodeTiled"), _reads("pixels vae", **_TILES)),
    **dict.fromkeys(("VAEDecode", "VAEDecodeTiled"), _reads("samples vae", **_TILES)),
    "LatentUpscale": _reads("samples upscale_method width height", crop=unless("disabled")),
    "LatentUpscaleBy": _reads("samples upscale_method scale_by"),
    "ImageScale": _reads("image upscale_method width height", crop=unless("disabled")),
    "ImageScaleBy": _reads("image upscale_method scale_by"),
    "UpscaleModelLoader": _reads("model_name"),
    "ImageUpscaleWithModel": _reads("image upscale_model"),
}


class WorkflowError(SdnetError):
    """A workflow in which there is nothing to follow."""


@dataclass(frozen=True)
class Node:
    id: str
    kind: str
    inputs: Mapping[str, Any]
    workflow: Workflow
    output: int = 0  # the one through which it was reached

    @property
    def name(self) -> str:
        return f"the node {self.kind[:60]}"

    @property
    def feeds_text(self) -> bool:
        """Whether anything reads its second output, which for a LoRA is the text encoder."""
        return any([self.id, 1] in node.inputs.values() for node in self.workflow.nodes.values())

    def source(self, key: str) -> Node | None:
        """The node that feeds this input, past any switches."""
        fed = self.workflow.resolved(self.inputs.get(key))
        return fed if isinstance(fed, Node) else None

    def value(self, key: str) -> Any:
        """None if it is absent, or is computed by a node that is then named."""
        fed = self.workflow.resolved(self.inputs.get(key))
        found = self.workflow.output_of(fed) if isinstance(fed, Node) else fed
        return found if isinstance(found, str | int | float) else None


class Workflow:
    def __init__(self, nodes: Mapping[str, Any], found: Translation) -> None:
        if len(nodes) > MAX_NODES:
            raise WorkflowError(f"it has {len(nodes):,} nodes, and the limit is {MAX_NODES:,}")
        self._found = found
        self._outputs: dict[tuple[str, int], Any] = {}
        self._depth = 0
        self.nodes = {
            id: Node(id, str(node["class_type"]), node["inputs"], self)
            for id, node in nodes.items()
            if isinstance(node, dict) and "class_type" in node and isinstance(node.get("inputs"), dict)
        }
        if not self.nodes:
            raise WorkflowError("it is not in the API format; in ComfyUI, choose Export (API)")

    def kinds(self) -> list[str]:
        return list(dict.fromkeys(node.kind[:60] for node in self.nodes.values()))

    def of_kind(self, *kinds: str) -> list[Node]:
        """The later in `kinds` first, so that the last is the best."""
        return [node for kind in kinds[::-1] for node in self.nodes.values() if node.kind == kind]

    def check(self, node: Node) -> None:
        """Name the node if sdnet does not follow it, or else those of its inputs that it does not."""
        if node.kind not in NODES:
            self._found.unfollowed.append(node.name)
            return
        # The parts of a growing input, such as images.image_1, go by the rule for the whole.
        for key, value in node.inputs.items():
            self._found.take(NODES[node.kind], {key.partition(".")[0]: value})

    def chain(self, node: Node | None, *keys: str) -> Iterator[Node]:
        """It and those before it, by the first of `keys` that each has. What sdnet cannot follow in them is named."""
        seen = set()
        while node and node.id not in seen:
            seen.add(node.id)
            self.check(node)
            yield node
            node = next(filter(None, map(node.source, keys)), None)

    def resolved(self, given: Any) -> Any:
        """An input's constant or its node. A switch whose position cannot be told counts as an unknown node."""
        for _ in range(_MAX_DEPTH):
            node = self.linked(given)
            if node is None or node.kind != SWITCH:
                return node or given
            position = self._once(node.id, -1, partial(node.value, "switch"))
            if position is None:
                return node
            given = node.inputs.get("on_true" if position else "on_false")
        return None

    def output_of(self, node: Node) -> Any:
        return self._once(node.id, node.output, partial(self._compute, node))

    def linked(self, link: Any) -> Node | None:
        if not (isinstance(link, list) and len(link) == 2 and isinstance(link[1], int) and link[1] >= 0):
            return None
        node = self.nodes.get(str(link[0]))
        return node and replace(node, output=link[1])

    def _once(self, id: str, output: int, compute: Callable[[], Any]) -> Any:
        """A value that depends on itself, or on too long a chain of others, is None."""
        if (id, output) not in self._outputs and self._depth < _MAX_DEPTH:
            self._outputs[id, output] = None
            self._depth += 1
            self._outputs[id, output] = compute()
            self._depth -= 1
        return self._outputs.get((id, output))

    def _compute(self, node: Node) -> Any:
        self.check(node)
        if computed := COMPUTED.get(node.kind):
            arguments = [node.value(key) for key in computed.inputs.split()]
            with suppress(ValueError, TypeError, LookupError, ArithmeticError, AttributeError):
                result = None if None in arguments else computed.outputs(*arguments)[node.output]
                return None if isinstance(result, str) and len(result) > MAX_TEXT else result
            return None
        # These two elaborate on the user's text, which is the nearest that sdnet has. Without a system prompt of its
        # own, a language model's input is a set of instructions, and no description of the picture.
        if node.kind == "Flux3LayoutPrompt" or (node.kind == "TextGenerate" and "system_prompt" in node.inputs):
            return node.value("prompt") or None
        number = node.value("value")  # as in other authors' nodes for a seed or a size
        return None if isinstance(number, str) else number
