"""ComfyUI's nodes as a graph to walk, and the table of those that sdnet follows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from sdnet.foreign.fields import HARMLESS, READ, Rule, Translation, unless
from sdnet_proto.errors import SdnetError

MAX_NODES = 2000
SAVERS = ("SaveImage", "PreviewImage", "SaveImageWebsocket")
SAMPLERS = ("KSampler", "KSamplerAdvanced", "SamplerCustom", "SamplerCustomAdvanced")
# The flag that each gives, and the input that names the file.
LOADERS = {
    **dict.fromkeys(("CheckpointLoaderSimple", "CheckpointLoader"), ("model", "ckpt_name")),
    **dict.fromkeys(("UNETLoader", "UnetLoaderGGUF"), ("diffusion-model", "unet_name")),
}
_CONSTANTS = ("PrimitiveInt", "PrimitiveFloat", "PrimitiveString", "PrimitiveStringMultiline")


def _reads(names: str, **others: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), READ) | others


_SAMPLING = "model positive negative latent_image steps cfg sampler_name scheduler"
_TILES = dict.fromkeys(("tile_size", "overlap", "temporal_size", "temporal_overlap"), HARMLESS)
_ENCODERS = _reads("clip_name clip_name1 clip_name2", type=HARMLESS, device=HARMLESS)
# By node, its inputs. Any other node on the way to the picture is named, and so is any other input that is on.
NODES: dict[str, dict[str, Rule]] = {
    **dict.fromkeys(SAVERS, _reads("images", filename_prefix=HARMLESS)),
    **dict.fromkeys(_CONSTANTS, _reads("value")),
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
    output: Any = 0  # the one through which it was reached

    @property
    def name(self) -> str:
        return f"the node {self.kind[:60]}"

    @property
    def feeds_text(self) -> bool:
        """Whether anything reads its second output, which for a LoRA is the text encoder."""
        return any([self.id, 1] in node.inputs.values() for node in self.workflow.nodes.values())

    def source(self, key: str) -> Node | None:
        link = self.inputs.get(key)
        if not (isinstance(link, list) and len(link) == 2 and (node := self.workflow.nodes.get(str(link[0])))):
            return None
        return Node(node.id, node.kind, node.inputs, self.workflow, link[1])

    def value(self, key: str) -> Any:
        """None if it is absent, or is computed by a node that is then named."""
        *_, last = (self, *self.workflow.chain(self.source(key), "value"))
        found = last.inputs.get(key if last is self else "value")
        return found if isinstance(found, str | int | float) else None


class Workflow:
    def __init__(self, nodes: Mapping[str, Any], found: Translation) -> None:
        if len(nodes) > MAX_NODES:
            raise WorkflowError(f"it has {len(nodes):,} nodes, and the limit is {MAX_NODES:,}")
        self._found = found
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

    def chain(self, node: Node | None, *keys: str) -> Iterator[Node]:
        """It and those before it, by the first of `keys` that each has. What sdnet cannot follow in them is named."""
        seen = set()
        while node and node.id not in seen:
            seen.add(node.id)
            if node.kind in NODES:
                self._found.take(NODES[node.kind], node.inputs)
            else:
                self._found.unfollowed.append(node.name)
            yield node
            # A node that passes both prompts on gives the negative as its second output.
            first = ("negative",) if node.output == 1 and "negative" in keys else ()
            node = next(filter(None, map(node.source, (*first, *keys))), None)
