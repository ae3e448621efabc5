"""The table of the ComfyUI nodes that sdnet follows, and a workflow as a graph of them."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from sdnet.foreign.fields import HARMLESS, READ, Rule, Translation, unless
from sdnet_proto.errors import SdnetError

MAX_NODES = 2000
MAX_TEXT = 1 << 16
_MAX_DEPTH = 64  # the longest chain of values that are computed from each other
SWITCH = "ComfySwitchNode"
QWEN_ENCODER = "TextEncodeQwenImage21"
SAVERS = ("SaveImage", "SaveImageAdvanced", "PreviewImage", "SaveImageWebsocket")
SAMPLERS = ("KSampler", "KSamplerAdvanced", "SamplerCustom", "SamplerCustomAdvanced")
# For each loader, the flag that it sets and the input that names the file.
LOADERS = {
    **dict.fromkeys(("CheckpointLoaderSimple", "CheckpointLoader"), ("model", "ckpt_name")),
    **dict.fromkeys(("UNETLoader", "UnetLoaderGGUF"), ("diffusion-model", "unet_name")),
}
_CASES = {"UPPERCASE": str.upper, "lowercase": str.lower, "Capitalize": str.capitalize, "Title Case": str.title}
_TRIMS = {"Both": str.strip, "Left": str.lstrip, "Right": str.rstrip}


class ValueNode(NamedTuple):
    """A kind of node that computes a text, a number or a switch from its inputs."""

    inputs: str  # their names, in the order of the function's arguments
    outputs: Callable[..., list[Any]]  # it may raise ValueError and the like for inputs that make no sense


def _replaced(text: str, old: str, new: str) -> list[str]:
    if text.count(old) * len(new) > MAX_TEXT:
        raise ValueError("too long")
    return [text.replace(old, new)]


def _resolution(aspect_ratio: str, megapixels: float, multiple: int) -> list[int]:
    """The aspect ratio is a label such as '16:9 (Widescreen)', and a megapixel is 1024 x 1024."""
    across, down = map(int, re.findall(r"[0-9]+", aspect_ratio)[:2])
    unit = math.sqrt(float(megapixels) * 1024 * 1024 / (across * down))
    return [round(side * unit / multiple) * multiple for side in (across, down)]


VALUE_NODES: dict[str, ValueNode] = {
    **dict.fromkeys(
        ("PrimitiveInt", "PrimitiveFloat", "PrimitiveBoolean", "PrimitiveString", "PrimitiveStringMultiline"),
        ValueNode("value", lambda value: [value]),
    ),
    "PreviewAny": ValueNode("source", lambda source: [str(source)]),
    "ComfyNotNode": ValueNode("value", lambda value: [not value]),
    "StringConcatenate": ValueNode("string_a string_b delimiter", lambda a, b, delimiter: [delimiter.join((a, b))]),
    "StringReplace": ValueNode("string find replace", _replaced),
    "StringSubstring": ValueNode("string start end", lambda text, start, end: [text[start:end]]),
    "StringTrim": ValueNode("string mode", lambda text, mode: [_TRIMS[mode](text)]),
    "CaseConverter": ValueNode("string mode", lambda text, mode: [_CASES[mode](text)]),
    "ResolutionSelector": ValueNode("aspect_ratio megapixels multiple", _resolution),
}


def _reads(names: str, **others: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), READ) | others


_SAMPLING = "model positive negative latent_image steps cfg sampler_name scheduler"
_TILES = dict.fromkeys(("tile_size", "overlap", "temporal_size", "temporal_overlap"), HARMLESS)
_ENCODERS = _reads("clip_name clip_name1 clip_name2", type=HARMLESS, device=HARMLESS)
# The inputs of each node. A warning reports any other node on the way to the picture, and any other input that is on.
NODES: dict[str, dict[str, Rule]] = {
    **dict.fromkeys(SAVERS, _reads("images", filename_prefix=HARMLESS)),
    "SaveImageAdvanced": _reads("images", filename_prefix=HARMLESS, format=HARMLESS),
    **{kind: _reads(computed.inputs, preview=HARMLESS) for kind, computed in VALUE_NODES.items()},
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
    "SDTurboScheduler": _reads("model steps denoise"),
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
    "ModelSamplingFlux": _reads("model max_shift base_shift width height"),
    "FluxKVCache": _reads("model"),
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
    """A workflow cannot be turned into options."""


@dataclass(frozen=True)
class WorkflowNode:
    id: str
    kind: str
    inputs: Mapping[str, Any]
    workflow: Workflow
    output: int = 0  # the output through which the node was reached

    @property
    def name(self) -> str:
        return f"the node {self.kind[:60]}"

    @property
    def feeds_text(self) -> bool:
        """Whether anything reads its second output, which for a LoRA is the text encoder."""
        return any([self.id, 1] in node.inputs.values() for node in self.workflow.nodes.values())

    def source(self, key: str) -> WorkflowNode | None:
        """The node that feeds this input, past any switches."""
        fed = self.workflow.resolved(self.inputs.get(key))
        return fed if isinstance(fed, WorkflowNode) else None

    def value(self, key: str) -> Any:
        """An input's value. It is None if the input is absent, or comes from a node that sdnet does not follow."""
        fed = self.workflow.resolved(self.inputs.get(key))
        found = self.workflow.output_of(fed) if isinstance(fed, WorkflowNode) else fed
        return found if isinstance(found, str | int | float) else None


class Workflow:
    """Walking it adds each node and input that sdnet does not follow to `found.unfollowed`."""

    def __init__(self, nodes: Mapping[str, Any], found: Translation) -> None:
        if len(nodes) > MAX_NODES:
            raise WorkflowError(f"it has {len(nodes):,} nodes, and the limit is {MAX_NODES:,}")
        self._found = found
        self._outputs: dict[tuple[str, int], Any] = {}
        self._depth = 0
        self.nodes = {
            id: WorkflowNode(id, str(node["class_type"]), node["inputs"], self)
            for id, node in nodes.items()
            if isinstance(node, dict) and "class_type" in node and isinstance(node.get("inputs"), dict)
        }
        if not self.nodes:
            raise WorkflowError("its workflow has no nodes that would run")

    def kinds(self) -> list[str]:
        return list(dict.fromkeys(node.kind[:60] for node in self.nodes.values()))

    def of_kind(self, *kinds: str) -> list[WorkflowNode]:
        """The nodes of these kinds. Those of the first kind come last, so the last node is the preferred one."""
        return [node for kind in kinds[::-1] for node in self.nodes.values() if node.kind == kind]

    def check(self, node: WorkflowNode) -> None:
        """Note the node as unfollowed if sdnet does not know it. Otherwise, note the inputs that are unfollowed."""
        if node.kind not in NODES:
            self._found.unfollowed.append(node.name)
            return
        # The parts of a growing input, such as images.image_1, go by the rule for the whole.
        for key, value in node.inputs.items():
            self._found.take(NODES[node.kind], {key.partition(".")[0]: value})

    def chain(self, node: WorkflowNode | None, *keys: str) -> Iterator[WorkflowNode]:
        """Yield and check the nodes that `upstream` yields."""
        for each in self.upstream(node, *keys):
            self.check(each)
            yield each

    def upstream(self, node: WorkflowNode | None, *keys: str) -> Iterator[WorkflowNode]:
        """Yield the node and those that feed it, going back by the first input in `keys` that each has."""
        seen = set()
        while node and node.id not in seen:
            seen.add(node.id)
            yield node
            node = next(filter(None, map(node.source, keys)), None)

    def resolved(self, given: Any) -> Any:
        """An input's constant, or the node that feeds it. A switch in an unknown position counts as an unknown node."""
        for _ in range(_MAX_DEPTH):
            node = self.linked(given)
            if node is None or node.kind != SWITCH:
                return node or given
            position = self._once(node.id, -1, partial(node.value, "switch"))
            if position is None:
                return node
            given = node.inputs.get("on_true" if position else "on_false")
        return None

    def output_of(self, node: WorkflowNode) -> Any:
        return self._once(node.id, node.output, partial(self._compute, node))

    def linked(self, link: Any) -> WorkflowNode | None:
        if not (isinstance(link, list) and len(link) == 2 and isinstance(link[1], int) and link[1] >= 0):
            return None
        node = self.nodes.get(str(link[0]))
        return node and replace(node, output=link[1])

    def _once(self, id: str, output: int, compute: Callable[[], Any]) -> Any:
        """Compute a value once. It is None if it depends on itself, or on too long a chain of other values."""
        if (id, output) not in self._outputs and self._depth < _MAX_DEPTH:
            self._outputs[id, output] = None
            self._depth += 1
            self._outputs[id, output] = compute()
            self._depth -= 1
        return self._outputs.get((id, output))

    def _compute(self, node: WorkflowNode) -> Any:
        self.check(node)
        if computed := VALUE_NODES.get(node.kind):
            arguments = [node.value(key) for key in computed.inputs.split()]
            if None in arguments:
                return None
            try:
                result = computed.outputs(*arguments)[node.output]
            except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError):
                return None
            return None if isinstance(result, str) and len(result) > MAX_TEXT else result
        # These two rewrite the user's text, so that text is the nearest prompt that sdnet has.
        if node.kind == "Flux3LayoutPrompt" or (node.kind == "TextGenerate" and "system_prompt" in node.inputs):
            return node.value("prompt") or None
        if node.kind == "TextGenerate":
            return self._text_to_rewrite(node)
        number = node.value("value")  # custom nodes for a seed or a size have this input
        return None if isinstance(number, str) else number

    def _text_to_rewrite(self, rewriter: WorkflowNode) -> str | None:
        """A language model without a system prompt is given instructions, which do not describe the picture.

        The user's own text is the part of them that a switch offers in the language model's place.
        """
        instructions = str(rewriter.value("prompt") or "")
        for switch in self.of_kind(SWITCH):
            for own, other in (("on_true", "on_false"), ("on_false", "on_true")):
                typed = switch.value(other) if switch.inputs.get(own) == [rewriter.id, 0] else None
                if typed and isinstance(typed, str) and typed in instructions:
                    return typed
        return None
