"""Turns a workflow as ComfyUI's editor saves it into the API format, which is what the editor sends when it is run.

The editor's format has links in place of inputs, unnamed settings, subgraphs, and nodes that are bypassed or muted.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from sdnet.foreign.comfyui_nodes import MAX_NODES, MAX_TEXT, QWEN_ENCODER, WorkflowError

_MUTED, _BYPASSED = 2, 4
_INPUT_NODE, _OUTPUT_NODE = "-10", "-20"  # a subgraph's links start and end at these
_MAX_NESTING = 16
_MAX_HOPS = 64  # through reroutes, bypassed nodes and the borders of subgraphs
_EDITOR_ONLY = ("Note", "MarkdownNote", "PrimitiveNode", "Reroute", "GetNode", "SetNode")
_SEED_CONTROLS = ("fixed", "increment", "decrement", "randomize")
_PROMPT_INPUTS = {"CLIPTextEncode": ("text",), QWEN_ENCODER: ("prompt", "negative_prompt")}
_CHOICE = re.compile(r"(?<!\\)\{([^{}|]*)(\|[^{}]*)?(?<!\\)\}")
# The hosts that ComfyUI itself offers to download from, and only characters that mean nothing to a shell.
_ADDRESS = re.compile(r"(https://(?:huggingface\.co|civitai\.com)/[A-Za-z0-9_./%+-]{1,300})(\?download=true)?")

# The names of each node's settings, in the order in which the editor stores them. A dash is the editor's own control
# that changes a seed after each run.
_SETTINGS = {
    "KSampler": "seed - steps cfg sampler_name scheduler denoise",
    "KSamplerAdvanced": "add_noise noise_seed - steps cfg sampler_name scheduler start_at_step end_at_step",
    "SamplerCustom": "add_noise noise_seed - cfg",
    "RandomNoise": "noise_seed",
    "KSamplerSelect": "sampler_name",
    "CFGGuider": "cfg",
    "BasicScheduler": "scheduler steps denoise",
    "SDTurboScheduler": "steps denoise",
    "Flux2Scheduler": "steps width height",
    "ManualSigmas": "sigmas",
    "CheckpointLoaderSimple": "ckpt_name",
    "CheckpointLoader": "config_name ckpt_name",
    "UNETLoader UnetLoaderGGUF": "unet_name weight_dtype",
    "CLIPLoader CLIPLoaderGGUF": "clip_name type",
    "DualCLIPLoader DualCLIPLoaderGGUF": "clip_name1 clip_name2 type",
    "VAELoader": "vae_name",
    "UpscaleModelLoader": "model_name",
    "LoraLoader LoraLoaderModelOnly": "lora_name strength_model strength_clip",
    "ModelSamplingAuraFlow ModelSamplingSD3": "shift",
    "ModelSamplingFlux": "max_shift base_shift width height",
    "CLIPSetLastLayer": "stop_at_clip_layer",
    "CLIPTextEncode": "text",
    "CLIPTextEncodeSDXL": "width height crop_w crop_h target_width target_height text_g text_l",
    QWEN_ENCODER: "prompt negative_prompt resolution",
    "TextEncodeQwenImageEdit TextEncodeQwenImageEditPlus TextGenerate Flux3LayoutPrompt": "prompt",
    "QwenImage21Cache": "device dtype",
    "ReferenceMultiLatent": "resolution resolution.megapixels",
    "EmptyLatentImage EmptySD3LatentImage EmptyFlux2LatentImage": "width height batch_size",
    "LoadImage": "image",
    "LatentUpscale ImageScale": "upscale_method width height crop",
    "LatentUpscaleBy ImageScaleBy": "upscale_method scale_by",
    "ImageScaleToTotalPixels": "upscale_method megapixels",
    "PrimitiveInt PrimitiveFloat PrimitiveBoolean PrimitiveString PrimitiveStringMultiline": "value",
    "ComfySwitchNode": "switch",
    "StringConcatenate": "string_a string_b delimiter",
    "StringReplace": "string find replace",
    "StringSubstring": "string start end",
    "StringTrim CaseConverter": "string mode",
    "ResolutionSelector": "aspect_ratio megapixels multiple",
}
SETTINGS = {kind: names.split() for kinds, names in _SETTINGS.items() for kind in kinds.split()}

SavedNode = Mapping[str, Any]
_MALFORMED = (AttributeError, LookupError, TypeError, ValueError, RecursionError)


def is_editor_format(saved: Mapping[str, Any]) -> bool:
    return isinstance(saved.get("nodes"), list)


def api_nodes(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The nodes that would run, by id. A node in a subgraph has the id "OUTER:INNER", as in ComfyUI."""
    try:
        return dict(_EditorGraph(saved, _subgraphs(saved)).api_nodes())
    except _MALFORMED:
        raise WorkflowError("its workflow is damaged", remedy="save it again in ComfyUI") from None


def file_addresses(saved: Mapping[str, Any]) -> dict[str, str]:
    """The addresses that a workflow gives for its model files, by the files' names."""
    try:
        nodes = [node for graph in (saved, *_subgraphs(saved).values()) for node in graph["nodes"]]
        lists = [saved.get("models"), *(node.get("properties", {}).get("models") for node in nodes)]
        listed = [file for files in lists for file in files or ()]
        return {file["name"]: address[1] for file in listed if (address := _ADDRESS.fullmatch(file["url"]))}
    except _MALFORMED:
        return {}


def _subgraphs(saved: Mapping[str, Any]) -> dict[str, Any]:
    return {each["id"]: each for each in saved.get("definitions", {}).get("subgraphs", ())}


class _EditorLink(NamedTuple):
    origin: str
    output: int
    target: str
    input: int


def _link(saved: Any) -> tuple[Any, _EditorLink]:
    """The workflow's own links are lists, and a subgraph's are objects."""
    if isinstance(saved, dict):
        saved = [saved[key] for key in ("id", "origin_id", "origin_slot", "target_id", "target_slot")]
    id, origin, output, target, slot = saved[:5]
    return id, _EditorLink(str(origin), output, str(target), slot)


class _EditorGraph:
    """The workflow, or one use of a subgraph. `host` is the node that stands for the subgraph in the graph `outer`."""

    def __init__(
        self,
        saved: Mapping[str, Any],
        subgraphs: Mapping[str, Any],
        outer: _EditorGraph | None = None,
        host: Mapping[str, Any] = {},
    ) -> None:
        self._saved = saved
        self._outer = outer
        self._host = host
        self._prefix: str = f"{outer._prefix}{host['id']}:" if outer else ""
        self._nodes = {str(node["id"]): node for node in saved["nodes"]}
        self._links = dict(map(_link, filter(None, saved.get("links") or ())))
        self._sizes: list[int] = outer._sizes if outer else []  # of all the graphs so far, since subgraphs multiply
        self._sizes.append(len(self._nodes) + len(self._links) // 4)
        if sum(self._sizes) > MAX_NODES or self._prefix.count(":") > _MAX_NESTING:
            raise WorkflowError(f"it has more than {MAX_NODES:,} nodes, or {_MAX_NESTING} subgraphs inside each other")
        self._inner = {
            id: _EditorGraph(subgraphs[node["type"]], subgraphs, self, node)
            for id, node in self._nodes.items()
            if node["type"] in subgraphs
        }
        self._results = {link.input: id for id, link in self._links.items() if link.target == _OUTPUT_NODE}
        setters = (node for node in self._nodes.values() if node["type"] == "SetNode")
        self._setters = {node["widgets_values"][0]: node for node in setters}
        self._promoted = self._promoted_settings()

    def _promoted_settings(self) -> dict[str, Any]:
        """A subgraph's input that feeds a setting is a setting of the host, whose value replaces the one inside."""
        fed = set()
        for id, node in self._nodes.items():
            for slot in node.get("inputs") or ():
                link = self._links.get(slot.get("link"))
                is_setting = "widget" in slot or (id in self._inner and slot["name"] in self._inner[id]._promoted)
                if link and link.origin == _INPUT_NODE and is_setting:
                    fed.add(link.output)
        names = [each["name"] for index, each in enumerate(self._saved.get("inputs") or ()) if index in fed]
        values = self._host.get("widgets_values") or ()
        # An older editor lists the host's settings, and keeps the value on the host only where the node is -1.
        proxies = self._host.get("properties", {}).get("proxyWidgets")
        order = [name if str(node) == "-1" else None for node, name in proxies] if proxies else names
        stored = dict(zip(order, values, strict=False))
        return {name: stored.get(name) for name in names}

    def api_nodes(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for id, node in self._nodes.items():
            if node.get("mode") in (_MUTED, _BYPASSED) or node["type"] in _EDITOR_ONLY:
                continue
            if id in self._inner:
                yield from self._inner[id].api_nodes()
                continue
            inputs = _settings(node)
            for slot in node.get("inputs") or ():
                if (fed := self._fed_by(slot.get("link"), _MAX_HOPS)) is not None:
                    inputs[slot["name"]] = fed
            for key in _PROMPT_INPUTS.get(node["type"], ()):
                _choose_first(inputs, key)
            yield self._prefix + id, {"class_type": node["type"], "inputs": {str(key): inputs[key] for key in inputs}}

    def _fed_by(self, link_id: Any, hops: int) -> Any:
        """What a link carries: a constant, an output as [id, number], or None for nothing."""
        link = self._links.get(link_id)
        if link is None or not hops:
            return None
        if link.origin == _INPUT_NODE and self._outer:
            name = self._saved["inputs"][link.output]["name"]
            links = (slot.get("link") for slot in self._host.get("inputs") or () if slot["name"] == name)
            outside = self._outer._fed_by(next(links, None), hops - 1)
            return self._promoted.get(name) if outside is None else outside
        node = self._nodes.get(link.origin)
        if node is None or node.get("mode") == _MUTED:
            return None
        if node["type"] == "PrimitiveNode":
            return node["widgets_values"][0]
        if node["type"] == "GetNode":
            node = self._setters.get(node["widgets_values"][0], {"type": "SetNode"})
        if node["type"] in ("Reroute", "SetNode"):
            return self._fed_by((node.get("inputs") or [{}])[0].get("link"), hops - 1)
        if node.get("mode") == _BYPASSED:
            return self._fed_by(_passed_on(node, link.output), hops - 1)
        if inner := self._inner.get(link.origin):
            return inner._fed_by(inner._results.get(link.output), hops - 1)
        return [self._prefix + link.origin, link.output]


def _passed_on(node: SavedNode, output: int) -> Any:
    """The link that a bypassed node passes on: its input in the same place if the types agree, or else the first."""
    inputs = node.get("inputs") or []
    wanted = str(node["outputs"][output]["type"]).split(",")
    for slot in (*inputs[output : output + 1], *inputs):
        offered = str(slot["type"]).split(",")
        if "*" in (*wanted, *offered) or set(wanted) & set(offered):
            return slot.get("link")
    return None


def _settings(node: SavedNode) -> dict[str, Any]:
    """A node that sdnet does not know has settings only if the file says what they are called."""
    values = node.get("widgets_values") or []
    if isinstance(values, dict):
        return dict(values)
    names = SETTINGS.get(node["type"])
    if names is None:
        values = [value for value in values if value not in _SEED_CONTROLS]
        names = [slot["name"] for slot in node.get("inputs") or () if "widget" in slot]
        if len(names) != len(values):
            return dict(node.get("widgets_values_named") or {})
    return {name: value for name, value in zip(names, values, strict=False) if name != "-" and type(value) is not list}


def _choose_first(inputs: dict[str, Any], key: str) -> None:
    """The editor drops a prompt's comments, and replaces {a|b} by one of them at random. sdnet takes the first."""
    text = inputs.get(key)
    if not isinstance(text, str) or len(text) > MAX_TEXT:
        return
    text = re.sub(r"/\*[^*]*\*/|//.*", "", text)
    for _ in range(_MAX_NESTING):
        if choice := next((match[0] for match in _CHOICE.finditer(text) if match[2]), None):
            inputs["a random choice in its prompt"] = choice  # it is reported, as any unknown input is
        text = _CHOICE.sub(r"\1", text)
    inputs[key] = re.sub(r"\\([{}|])", r"\1", text)
