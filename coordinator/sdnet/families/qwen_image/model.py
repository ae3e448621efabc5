"""A loaded Qwen-Image 2.1."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from sdnet.families.dit import encoder
from sdnet.families.dit.model import (
    NATIVE_SIZE,
    USER_TURN,
    DitModel,
    TokenisedPrompts,
    euler,
    joined_references,
    padded,
)
from sdnet.families.interface import DENOISER, TEXT_ENCODER, Canvas, Defaults, Prompts, References
from sdnet.families.naming import Guess, ParsedName
from sdnet.families.qwen_image.network import ALIASES, BASE, QwenImageConfig, qwen_image_graph
from sdnet.families.qwen_image.vision import VisionTower
from sdnet.files.errors import ModelError
from sdnet.networks.qwen3 import Qwen3
from sdnet.networks.transformer import axial_table, grid, time_waves
from sdnet.runs import Arrays, Blueprint, Run, Runner, constant
from sdnet.sampling import Flow
from sdnet.text import qwen
from sdnet_proto.graph import Builder, Graph
from sdnet_proto.ops import visible_keys

SYSTEM_TURN = "<|im_start|>system\nComprehend and analyze the provided prompt.<|im_end|>\n"
REFERENCE_SIDE = NATIVE_SIZE  # references are scaled to the area of this square
MULTIPLE = 32  # the side of one of the encoder's picture tokens, in pixels
# The Turbo model's diffusers folder has these settings, and its single files do not.
TURBO_SETTINGS = {
    "sample_sigmas": [1.0, 0.978453, 0.95418, 0.926626, 0.89508, 0.845148, 0.704534, 0.414568],
    "use_dynamic_shifting": False,
    "shift_terminal": None,
}


def _openings(references: int) -> list[list[int]]:
    """Return the tokens that come before each reference picture."""
    openings = []
    for number in range(1, references + 1):
        start = "<|im_start|>user\n" if number == 1 else "<|vision_end|> "
        openings.append(qwen.tokenize(f"{start}<image{number}><|vision_start|>"))
    return openings


def _fitted(picture: Image.Image) -> Image.Image:
    """Scale a reference to about a megapixel. One that was fitted before keeps its size."""
    area = (REFERENCE_SIDE / MULTIPLE) ** 2
    across, down = (side / MULTIPLE for side in picture.size)
    if not (across % 1 or down % 1) and (across - 0.5) * (down - 0.5) <= area <= (across + 0.5) * (down + 0.5):
        return picture
    width, height = (max(1, round(side * math.sqrt(area / (across * down)))) * MULTIPLE for side in (across, down))
    return picture.resize((width, height), Image.Resampling.LANCZOS)


def _text_graph(language: Qwen3, batch: int, tokens: int, additions: int, spans: Sequence[tuple[int, int]]) -> Graph:
    """The denoiser reads only the `spans` of words, and has a reference's latent where the encoder had the picture."""
    b = Builder(TEXT_ENCODER)
    last = encoder.hidden_states(b, language, batch, tokens, additions)[-1]
    words = b.stack(*(b.rows(last, start, stop - start) for start, stop in spans))
    return b.finish(text=b.affine(words, 1 / encoder.STATE_SCALE))


def _centred(frame: int, rows: int, columns: int) -> np.ndarray:
    return grid(frame, range(rows // 2 - rows, rows // 2), range(columns // 2 - columns, columns // 2))


@constant
def _angles(axes: tuple[int, ...], frames: tuple[int, ...], rows: int, columns: int) -> np.ndarray:
    """The picture's table for each prompt. Its frame is the place that follows that prompt's end."""
    return np.concatenate([axial_table(_centred(frame, rows, columns), axes, BASE) for frame in frames])


@dataclass(frozen=True, eq=False)
class QwenImageModel(DitModel[QwenImageConfig]):
    """Its `TokenisedPrompts.tokens` hold only the text after the last reference."""

    tower: VisionTower | None = None

    aliases = ALIASES
    token_multiple = 32
    most_tokens = 8192
    presets: ClassVar = {"turbo": euler(8, 1), "lightning": euler(8, 1), "base": euler(40, 1)}

    @staticmethod
    def states(layers: int) -> tuple[int, ...]:
        return (layers,)

    @property
    def _times(self) -> tuple[float, ...]:
        """The noise levels that a Turbo folder lists, or none."""
        listed = self.settings.get("sample_sigmas")
        valid = isinstance(listed, list) and all(type(each) in (int, float) and 0 < each <= 1 for each in listed)
        return tuple(listed) if listed and valid else ()

    @property
    def defaults(self) -> Defaults:
        return Defaults(NATIVE_SIZE, euler(len(self._times) or 40, 1), MULTIPLE, self.presets)

    def guess_preset(self, own: Sequence[ParsedName], loras: Sequence[ParsedName]) -> Guess | None:
        """Only Turbo has noise levels of its own. Other distillations keep the usual ones."""
        if self._times and not self.borrows_settings:
            return None
        methods = [(name, name.lora_method()) for name in loras] + [(name, name.checkpoint_method()) for name in own]
        for name, method in methods:
            if method:
                return name.guess("turbo" if method == "turbo" else "lightning", f"a few-step {self.name}", name.steps)
        return None

    def for_preset(self, preset: str) -> QwenImageModel:
        return replace(self, settings=TURBO_SETTINGS) if preset == "turbo" and not self._times else self

    def flow(self, tokens: int, steps: int) -> Flow:
        sizes = self.setting("base_image_seq_len", 256), self.setting("max_image_seq_len", 8192)
        low, high = self.setting("base_shift", 0.5), self.setting("max_shift", 0.9)
        shift = math.exp(low + (high - low) * (tokens - sizes[0]) / max(sizes[1] - sizes[0], 1))
        if self.settings.get("use_dynamic_shifting") is False:
            shift = self.setting("shift", 1.0)
        terminal = self.setting("shift_terminal", 0 if "shift_terminal" in self.settings else 0.02)
        return Flow(shift, terminal, self._times)

    def fit_references(self, pictures: Sequence[Image.Image]) -> References:
        self._tower.load()
        fitted = tuple(map(_fitted, pictures))
        return References(fitted, fitted[-1].size)

    @property
    def _tower(self) -> VisionTower:
        if self.tower is None:
            raise ModelError(
                f"{self.name} reads references through Qwen3-VL's vision tower",
                field="llm_vision",
                remedy="put its mmproj file beside the text encoders in the models folder",
                usage="give its mmproj file with --llm_vision",
            )
        return self.tower

    def parse(self, prompts: Prompts) -> TokenisedPrompts:
        template = USER_TURN.replace("<|im_start|>user\n", "<|vision_end|>") if prompts.references else USER_TURN
        return TokenisedPrompts(
            tuple(self._tokens(template.format(each or " ")) for each in self._prompts(prompts)), prompts.references
        )

    def _lead(self, text: TokenisedPrompts) -> tuple[list[int], np.ndarray, np.ndarray]:
        """Return the encoder's tokens before the prompt, their positions, and which of them stand for pictures."""
        tokens = qwen.tokenize(SYSTEM_TURN)
        places = [np.arange(len(tokens))[:, None].repeat(3, 1)]
        pictured = [False] * len(tokens)
        for words, picture in zip(_openings(len(text.references)), text.references, strict=True):
            places.append(places[-1].max() + 1 + np.arange(len(words))[:, None].repeat(3, 1))
            places.append(
                places[-1].max() + 1 + grid(0, range(picture.height // MULTIPLE), range(picture.width // MULTIPLE))
            )
            tokens += [*words, *[qwen.PAD] * len(places[-1])]
            pictured += [False] * len(words) + [True] * len(places[-1])
        return tokens, np.concatenate(places), np.array(pictured)

    def encoders(self, text: TokenisedPrompts) -> list[Run]:
        seeing = [self._tower.run(picture) for picture in text.references]
        is_read = np.pad(~self._lead(text)[2], (0, self.text_rows(text)), constant_values=True)
        is_read[: len(qwen.tokenize(SYSTEM_TURN))] = False
        edges = np.flatnonzero(np.diff(is_read, prepend=False, append=False)).tolist()
        spans = tuple(zip(edges[::2], edges[1::2], strict=True))
        additions = len(self._tower.config.taps) if seeing else 0
        arguments = self.encoder, text.batch, len(is_read), additions, spans
        return [*dict.fromkeys(seeing), encoder.text_run(Blueprint(_text_graph, arguments))]

    def encode(self, text: TokenisedPrompts, run: Runner) -> Arrays:
        (lead, places, pictured), rows = self._lead(text), self.text_rows(text)
        places = np.concatenate([places, places.max() + 1 + np.arange(rows)[:, None].repeat(3, 1)])
        pictured = np.pad(pictured, (0, rows))
        embeddings = np.stack(
            [self.encoder.embed([*lead, *each, *[qwen.PAD] * (rows - len(each))]) for each in text.tokens]
        )
        additions = {}
        if text.references:
            seen = (self._tower.features(picture, run) for picture in text.references)
            embeddings[:, pictured], *deep = (np.concatenate(each, 1) for each in zip(*seen, strict=True))
            for index, features in enumerate(deep):
                additions[f"addition{index}"] = np.zeros_like(embeddings[:1])
                additions[f"addition{index}"][:, pictured] = features
        lengths = [len(lead) + length for length in text.lengths]
        inputs = encoder.text_inputs(self.encoder, lengths, embeddings, np.stack([places] * text.batch))
        return self.encoded(text, run, {**inputs, **additions})

    def condition(self, encoded: Arrays, canvas: Canvas) -> Arrays:
        rows, columns = self.space.cells((canvas.width, canvas.height))
        places = list[np.ndarray]()
        visible = list[int]()
        place = 0

        def add_words(count: int) -> None:
            places.append(np.arange(place, place + count)[:, None].repeat(3, 1))
            visible.extend(range(len(visible) + 1, len(visible) + count + 1))

        for words, latent in zip(_openings(len(canvas.references)), canvas.references, strict=True):
            add_words(len(words))
            places.append(_centred(place + len(words), *latent.shape[1:3]))
            visible += [len(visible) + len(places[-1])] * len(places[-1])  # a reference sees all of itself
            place += len(words) + max(latent.shape[1:3])
        lengths = encoded["lengths"]
        before = len(visible)
        add_words(padded(lengths.max(), self.token_multiple))
        axes = self.denoiser.config.axes
        return {
            "text": encoded["text"],
            "zero": time_waves(0),
            "prefix_angles": axial_table(np.concatenate(places), axes, BASE).repeat(len(lengths), 0),
            "angles": _angles(axes, tuple((place + lengths).tolist()), rows, columns),
            "visible_prefix": visible_keys([visible] * len(lengths)),
            "visible": visible_keys(rows * columns + before + lengths[:, None]),
            **joined_references(canvas.references),
        }

    def step(self, text: TokenisedPrompts, rows: int, columns: int, controlnets: Mapping[int, Any]) -> list[Run]:
        pairs = zip(map(len, _openings(len(text.references))), map(math.prod, self.reference_cells(text)), strict=True)
        segments = (*(length for pair in pairs for length in pair), self.text_rows(text))
        return [Run(DENOISER, Blueprint(qwen_image_graph, (self.denoiser, rows, columns, text.batch, segments)))]
