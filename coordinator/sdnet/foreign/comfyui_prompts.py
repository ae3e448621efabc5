"""Traces a ComfyUI sampler's conditioning back to its text. Where a guess could be wrong, it finds no text."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from sdnet.foreign.comfyui_nodes import NODES, QWEN_ENCODER, SAMPLERS, Workflow, WorkflowNode

POSITIVE = "positive"
NEGATIVE = "negative"
_TEXT_INPUTS = ("text", "text_g", "prompt")
_OWN_TEXT_INPUTS = {POSITIVE: ("positive", "positive_prompt"), NEGATIVE: ("negative", "negative_prompt")}
# These nodes mix two prompts. Each is listed with the input that holds the main one.
_MIXERS = {
    "ConditioningCombine": "conditioning_1",
    "ConditioningConcat": "conditioning_to",
    "ConditioningAverage": "conditioning_to",
}
# These nodes pass on both prompts, the positive as their first output and the negative as their second.
_PAIRED = ("ReferenceMultiLatent", "ControlNetApplyAdvanced", "InpaintModelConditioning")
_ZERO_OUT = "ConditioningZeroOut"


@dataclass
class TracedPrompt:
    nodes: list[WorkflowNode] = field(default_factory=list)  # from the sampler back to the encoder
    text: str | None = None  # None if it was not found
    origin: tuple[str, str] | None = None  # the encoder's id, and its input

    @property
    def is_certain(self) -> bool:
        """Whether sdnet knows every node on the way."""
        return all(node.kind in NODES or node.kind in _PAIRED for node in self.nodes)

    @property
    def is_zeroed(self) -> bool:
        return bool(self.nodes) and self.nodes[-1].kind == _ZERO_OUT

    @property
    def references(self) -> list[WorkflowNode]:
        """The nodes that supply its reference pictures, in the order in which the model gets them."""
        found = []
        for node in reversed(self.nodes):
            if node.kind in ("ReferenceLatent", "ReferenceMultiLatent", QWEN_ENCODER):
                found += [node.source(key) for key in node.inputs if key == "latent" or key.startswith("images.")]
        return list(filter(None, found))


def trace_prompts(
    workflow: Workflow, positive_source: WorkflowNode | None, negative_source: WorkflowNode | None
) -> tuple[TracedPrompt, TracedPrompt]:
    """Trace the positive and the negative prompt of one sampler."""
    carriers = _carriers(workflow)
    positive = _trace(positive_source, POSITIVE, carriers)
    negative = _trace(negative_source, NEGATIVE, carriers)
    if not positive.is_certain and not (positive.text or "").strip():
        positive.text = None  # an unknown node may hold the text
    if positive.origin and positive.origin == negative.origin:
        # One text as both prompts is believed only if every node on the way is known.
        if not negative.is_certain:
            negative.text = None
        elif not positive.is_certain:
            positive.text = None
    return positive, negative


def _trace(node: WorkflowNode | None, role: str, carriers: set[str]) -> TracedPrompt:
    prompt = TracedPrompt()
    seen = set()
    while node and node.id not in seen:
        seen.add(node.id)
        node.workflow.check(node)
        prompt.nodes.append(node)
        if node.kind == _ZERO_OUT:
            prompt.text = ""
            break
        if _is_encoder(node):
            if key := _text_input(node, role):
                text = node.value(key)
                prompt.text = text if isinstance(text, str) else None
                prompt.origin = node.id, key
            break
        key = _conditioning_input(node, role, carriers)
        node = node.source(key) if key else None
    return prompt


def _is_encoder(node: WorkflowNode) -> bool:
    return "TextEncode" in node.kind or ("clip" in node.inputs and any(key in node.inputs for key in _TEXT_INPUTS))


def _text_input(encoder: WorkflowNode, role: str) -> str | None:
    if encoder.kind == QWEN_ENCODER:
        return {0: "prompt", 1: "negative_prompt"}.get(encoder.output)
    return next((key for key in (*_OWN_TEXT_INPUTS[role], *_TEXT_INPUTS) if key in encoder.inputs), None)


def _conditioning_input(node: WorkflowNode, role: str, carriers: set[str]) -> str | None:
    """The input through which the prompt of this role reaches the node, or None if that is not certain."""
    if node.kind in _MIXERS:
        return _MIXERS[node.kind]
    if node.kind in _PAIRED:
        return {0: POSITIVE, 1: NEGATIVE}.get(node.output)
    # The order of an unknown node's outputs is not known, so the names of its inputs decide.
    keys = [key for key in node.inputs if (source := node.source(key)) and source.id in carriers]
    if role in keys:
        return role
    opposite = "neg" if role == POSITIVE else "pos"
    return keys[0] if len(keys) == 1 and opposite not in keys[0].lower() else None


def _carriers(workflow: Workflow) -> set[str]:
    """The ids of the encoders and of the nodes that they feed, up to the samplers."""
    readers = defaultdict(list)
    for node in workflow.nodes.values():
        for link in filter(None, map(workflow.linked, node.inputs.values())):
            readers[link.id].append(node)
    carriers: set[str] = set()
    waiting = list(filter(_is_encoder, workflow.nodes.values()))
    while waiting:
        node = waiting.pop()
        if node.id not in carriers and node.kind not in SAMPLERS:
            carriers.add(node.id)
            waiting += readers[node.id]
    return carriers
