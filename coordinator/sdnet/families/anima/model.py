"""A loaded Anima: its two tokenisations of a prompt, its positions and its graphs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from sdnet.families.anima.network import ALIASES, TEXT_TOKENS, AnimaConfig, adapted_text, anima_graph
from sdnet.families.dit import encoder
from sdnet.families.dit.model import Dit, DitModel, TokenisedPrompts, euler, padded
from sdnet.families.interface import DENOISER, TEXT_ENCODER, Canvas, Defaults, Moment, Prompts
from sdnet.families.naming import Guess, ParsedName
from sdnet.files.tensors import StoredTensor
from sdnet.networks.qwen3 import Qwen3
from sdnet.networks.transformer import angle_table, embedded, frequencies, grid, token_weights, weighted
from sdnet.runs import Arrays, Blueprint, Run, Runner, constant
from sdnet.sampling import Flow
from sdnet.text import qwen, t5
from sdnet.text.dialects import SDNET
from sdnet.text.syntax import spans_by
from sdnet_proto.graph import Builder, Graph
from sdnet_proto.ops import visible_keys

SHIFT = 3.0
BASE = 10000.0  # of the rotary embeddings and the time's waves


@dataclass(frozen=True)
class AnimaPrompts(TokenisedPrompts):
    weighted: tuple[Sequence[tuple[int, float]], ...]  # T5's tokens of each prompt, with their weights


def _text_graph(language: Qwen3, denoiser: Dit[AnimaConfig], batch: int, tokens: int) -> Graph:
    """The adapter's weights are in the denoiser's file. It runs with the encoder, so `unet` holds less."""
    b = Builder(TEXT_ENCODER)
    text = adapted_text(b, denoiser, encoder.hidden_states(b, language, batch, tokens)[-1])
    # Copies fill it to the denoiser's length, and a weight of zero clears all that follows the prompt.
    filled = b.rows(b.stack(*[text] * -(-TEXT_TOKENS // tokens)), 0, TEXT_TOKENS)
    return b.finish(text=weighted(filled, "weights"))


@constant
def _adapter_angles(head: int, tokens: int) -> np.ndarray:
    return angle_table(np.outer(range(tokens), frequencies(head, BASE)))


@constant
def _angles(config: AnimaConfig, rows: int, columns: int) -> np.ndarray:
    places = grid(0, range(rows // 2), range(columns // 2))
    side = config.head // 6 * 2  # the channels that turn with the row, and those that turn with the column
    angles = []
    for axis, channels in enumerate((config.head - 2 * side, side, side)):
        base = BASE * config.extrapolation[axis] ** (channels / (channels - 2))
        angles.append(np.outer(places[:, axis], frequencies(channels, base)))
    return angle_table(np.hstack(angles))


@dataclass(frozen=True, eq=False)
class AnimaModel(DitModel[AnimaConfig]):
    table: StoredTensor | None = None  # the embeddings of T5's tokens, which stay in their file

    edits = False
    weighs_words = True
    aliases = ALIASES
    most_tokens = TEXT_TOKENS
    token_multiple = 128
    presets: ClassVar = {"turbo": euler(8, 1), "base": euler(30, 4)}

    @staticmethod
    def states(layers: int) -> tuple[int, ...]:
        return (layers,)

    @property
    def is_base(self) -> bool:
        return True

    @property
    def defaults(self) -> Defaults:
        """Anima is prompted with tags and weights, as Stable Diffusion is."""
        return super().defaults._replace(prompt_syntax=SDNET)

    def guess_preset(self, own: Sequence[ParsedName], loras: Sequence[ParsedName]) -> Guess | None:
        """Most files are not distilled, and a diffusers folder does not say."""
        for name in own:
            if self.is_named_distilled(name) and not self.is_named_base(name):
                return name.guess("turbo", f"the distilled {self.name}", name.steps, otherwise="base")
        return self.guess_by_loras(loras)

    def flow(self, tokens: int, steps: int) -> Flow:
        return Flow(self.setting("shift", SHIFT))

    def parse(self, prompts: Prompts) -> AnimaPrompts:
        """As in ComfyUI, each run of equal weight is tokenised alone, and only T5's tokens carry the weights."""
        rules = "none" if prompts.emphasis == "none" else prompts.dialect.weights
        tokens, with_weights = [], []
        for prompt in self._prompts(prompts):
            spans = [span for part in spans_by(rules, prompt) for span in part]
            tokens.append([token for span in spans for token in qwen.tokenize(span.text)][: self.most_tokens])
            own = [
                (token, 1.0 if prompts.emphasis == "ignore" else span.weight)
                for span in spans
                for token in t5.tokenize(span.text)
            ]
            with_weights.append([*self._cut_to_length(own, reserved=1), (t5.END, 1.0)])
        return AnimaPrompts(tuple(tokens), (), tuple(with_weights))

    def text_rows(self, text: TokenisedPrompts) -> int:
        assert isinstance(text, AnimaPrompts)
        return padded(max(*text.lengths, *map(len, text.weighted)), self.token_multiple)

    def encoders(self, text: TokenisedPrompts) -> list[Run]:
        arguments = self.encoder, self.denoiser, text.batch, self.text_rows(text)
        return [encoder.text_run(Blueprint(_text_graph, arguments))]

    def encode(self, text: TokenisedPrompts, run: Runner) -> Arrays:
        assert isinstance(text, AnimaPrompts) and self.table is not None
        config = self.denoiser.config.adapter
        rows = self.text_rows(text)
        inputs = dict(self.encoder_inputs([each or [qwen.PAD] for each in text.tokens], rows))
        # An empty prompt has no token, so the adapter must read zeros. Qwen3 has no biases, and turns zeros into zeros.
        inputs["embeddings"][np.array(text.lengths) == 0] = 0
        tokens = np.full((text.batch, rows), t5.END)
        weights = np.zeros((text.batch, TEXT_TOKENS), np.float32)
        for item, own in enumerate(text.weighted):
            tokens[item, : len(own)], weights[item, : len(own)] = zip(*own, strict=True)
        inputs |= {
            "t5_embeddings": embedded(self.table, tokens.ravel()).reshape(text.batch, rows, 1, -1),
            "adapter_angles": _adapter_angles(config.head, rows),
            "weights": token_weights(weights, config.width),
            "t5_words": visible_keys([[len(own)] for own in text.weighted]),
            "words": visible_keys([[max(length, 1)] for length in text.lengths]),
        }
        return self.encoded(text, run, inputs)

    def condition(self, encoded: Arrays, canvas: Canvas) -> Arrays:
        cells = self.space.cells((canvas.width, canvas.height))
        return {"text": encoded["text"], "angles": _angles(self.denoiser.config, *cells)}

    def step(self, text: TokenisedPrompts, rows: int, columns: int, controlnets: Mapping[int, Any]) -> list[Run]:
        return [Run(DENOISER, Blueprint(anima_graph, (self.denoiser, rows, columns, text.batch)))]

    def step_inputs(self, x: Any, moment: Moment) -> dict[str, Any]:
        return {"latent": x, "time": angle_table(moment.sigma * frequencies(self.denoiser.config.width, BASE)[None])}
