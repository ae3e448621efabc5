"""A loaded diffusion transformer. A family adds its prompt template, its positions and its graph."""

from __future__ import annotations

import math
import os
import re
from abc import abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
from PIL import Image

from sdnet.context import warn
from sdnet.families.controlnets import refuse_controlnet
from sdnet.families.dit import encoder
from sdnet.families.dit.aliases import Aliases
from sdnet.families.dit.loras import apply_loras
from sdnet.families.interface import Defaults, FileKind, LatentSpace, LoraUse, Model, Moment, Prompts
from sdnet.families.kinds import expect
from sdnet.families.loras import LoraReport
from sdnet.families.naming import Guess, ParsedName
from sdnet.files.errors import ModelError, about_option
from sdnet.files.sources import Name, Settings, open_part
from sdnet.networks.layers import Weights
from sdnet.networks.qwen3 import Qwen3
from sdnet.networks.transformer import time_waves
from sdnet.runs import Arrays, Blueprint, Phase, PhaseKind, Run, Runner
from sdnet.sampling import NO_PRESET, Flow, Preset
from sdnet.text import qwen
from sdnet_proto.errors import Flag

Config = TypeVar("Config")
Token = TypeVar("Token")
NATIVE_SIZE = 1024
USER_TURN = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


def euler(steps: int, guidance: float) -> Preset:
    return Preset("euler", "flow", steps, guidance)


def padded(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple


@dataclass(frozen=True, eq=False)
class Dit(Generic[Config]):
    """A network's configuration with its weights. It is compared by identity, so it can be the key of a graph."""

    config: Config
    weights: Weights


@dataclass(frozen=True)
class TokenisedPrompts:
    tokens: tuple[Sequence[int], ...]  # one sequence for each prompt, and the negative prompt's is first
    references: tuple[Image.Image, ...]

    @property
    def batch(self) -> int:
        return len(self.tokens)

    @property
    def lengths(self) -> list[int]:
        return [len(each) for each in self.tokens]


@dataclass(frozen=True, eq=False)
class DitModel(Model, Generic[Config]):
    label: str
    name: str  # the architecture's name
    denoiser: Dit[Config]
    encoder: Qwen3
    space: LatentSpace
    settings: Settings = field(default_factory=dict)  # from a diffusers folder's index and scheduler
    borrows_settings: bool = False  # the denoiser is not that folder's own
    quantise: str = ""  # the type that its large matrices were converted to, as a ControlNet's will be
    loras: tuple[LoraReport, ...] = ()
    unexplained: tuple[str, ...] = ()  # the tensors in its files that are unused for no known reason

    aliases: ClassVar[Aliases]
    template: ClassVar[str] = USER_TURN
    edits: ClassVar[bool] = True  # whether it takes reference pictures
    weighs_words: ClassVar[bool] = False  # whether it follows weights in brackets
    most_tokens: ClassVar[int] = 512
    token_multiple: ClassVar[int]  # prompts are padded to a multiple of this
    embedding_cuts: ClassVar[tuple[int, ...]] = ()  # see `encoder.word_inputs`
    presets: ClassVar[Mapping[str, Preset]]  # "turbo" for the distilled model, and "base"

    @staticmethod
    @abstractmethod
    def states(layers: int) -> tuple[int, ...]:
        """Return the numbers of the hidden states that the denoiser reads from an encoder of so many layers."""

    @abstractmethod
    def flow(self, tokens: int, steps: int) -> Flow:
        """Return the published noise schedule for a picture of so many tokens."""

    @property
    def is_base(self) -> bool:
        """Whether its files say that it is not distilled."""
        return False

    @property
    def latent(self) -> LatentSpace:
        return self.space

    @property
    def noise(self) -> Flow:
        return Flow()

    def noise_for(self, rows: int, columns: int, steps: int, shift: float | None) -> Flow:
        flow = self.flow(rows * columns, steps)
        return Flow(shift, flow.terminal, flow.times) if shift else flow

    def setting(self, key: str, default: float) -> float:
        value: Any = self.settings.get(key)
        return float(value) if type(value) in (int, float) and 0 < value < 1e6 else default

    @property
    def defaults(self) -> Defaults:
        sampling = self.presets["base" if self.is_base else "turbo"]
        return Defaults(NATIVE_SIZE, sampling, 16, self.presets, takes_references=self.edits)

    def guess_preset(self, own: Sequence[ParsedName], loras: Sequence[ParsedName]) -> Guess | None:
        has_own_folder = self.settings and not self.borrows_settings
        return self.guess_by_loras(loras) or (None if has_own_folder else self.guess_variant(own))

    def guess_by_loras(self, loras: Sequence[ParsedName]) -> Guess | None:
        few_step = next((name for name in loras if name.lora_method()), None)
        return few_step.guess("turbo", "a few-step LoRA", few_step.steps, otherwise="base") if few_step else None

    def guess_variant(self, own: Sequence[ParsedName]) -> Guess | None:
        """Guess by name for a denoiser without its own folder, since distilled and base have the same tensors."""
        for name in own:
            if self.is_named_base(name):
                return name.guess("base", f"the undistilled {self.name}", otherwise="turbo")
            if self.is_named_distilled(name):
                return name.guess("turbo", f"the distilled {self.name}", name.steps, otherwise="base")
        if self.settings:
            return None
        reason = f"the name {own[0].text} does not say whether this {self.name} is distilled, as most are"
        return Guess(NO_PRESET, reason, otherwise="base")

    def is_named_base(self, name: ParsedName) -> bool:
        undone = any(map(name.denies, ("turbo", "distill", "distilled")))
        return undone or (name.says("base") and not name.checkpoint_method() and not name.says("distilled"))

    def is_named_distilled(self, name: ParsedName) -> bool:
        return bool(name.checkpoint_method()) or name.says("distilled")

    def _prompts(self, prompts: Prompts) -> list[str]:
        no_effect = f" has no effect on {self.name}"
        if (prompts.clip_skip or 1) > 1:
            warn(Flag("clip_skip"), no_effect)
        if prompts.embedding_folder:
            warn(Flag("embd_dir"), no_effect)
        has_weight = prompts.dialect.weights != "none" and re.search(r":[\s\d.]{1,9}\)", prompts.prompt)
        if has_weight and not self.weighs_words:
            warn("a weight in brackets", no_effect, field="prompt")
        return [prompts.prompt] if prompts.negative is None else [prompts.negative, prompts.prompt]

    def _tokens(self, text: str) -> list[int]:
        return self._cut_to_length(qwen.tokenize(text))

    def _cut_to_length(self, tokens: list[Token], reserved: int = 0) -> list[Token]:
        """`reserved` tokens of the most that the model reads are kept for what follows the prompt."""
        most = self.most_tokens - reserved
        if len(tokens) > most:
            excess = len(tokens) - most
            warn(f"{self.name} reads {self.most_tokens} tokens, so the last {excess} of a prompt are left out")
        return tokens[:most]

    def parse(self, prompts: Prompts) -> TokenisedPrompts:
        return TokenisedPrompts(
            tuple(self._tokens(self.template.format(each)) for each in self._prompts(prompts)), prompts.references
        )

    def text_rows(self, text: TokenisedPrompts) -> int:
        return padded(max(text.lengths), self.token_multiple)

    def is_uneven(self, text: TokenisedPrompts) -> bool:
        """Whether the two prompts are padded to different lengths."""
        return len({padded(length, self.token_multiple) for length in text.lengths}) > 1

    def pad_places(self, places: np.ndarray) -> np.ndarray | int:
        """Return the positions that the encoder gives to the padding tokens."""
        return places

    def encoders(self, text: TokenisedPrompts) -> list[Run]:
        arguments = self.encoder, self.states_read, text.batch, self.text_rows(text), 0, self.embedding_cuts
        return [encoder.text_run(Blueprint(encoder.text_graph, arguments))]

    @property
    def states_read(self) -> tuple[int, ...]:
        """The hidden states that the denoiser reads. The encoder is loaded only as far as the last of them."""
        return (*self.states(self.encoder.config.layers)[:-1], self.encoder.config.layers)

    def encoder_inputs(self, tokens: Sequence[Sequence[int]], rows: int) -> Arrays:
        lengths = [len(each) for each in tokens]
        places = np.arange(rows)
        places = np.where(places < np.array(lengths)[:, None], places, self.pad_places(places))
        return encoder.word_inputs(self.encoder, tokens, places, self.embedding_cuts)

    def encode(self, text: TokenisedPrompts, run: Runner) -> Arrays:
        return self.encoded(text, run, self.encoder_inputs(text.tokens, self.text_rows(text)))

    def encoded(self, text: TokenisedPrompts, run: Runner, inputs: Arrays) -> Arrays:
        """Make the last of the `encoders`' runs. Of the `text` that it gives, only the shape may be read."""
        outputs = run(Phase(PhaseKind.TEXT, (self.encoders(text)[-1],)), inputs)
        return {"text": outputs["text"], "lengths": np.array(text.lengths)}

    def step_inputs(self, x: Any, moment: Moment) -> dict[str, Any]:
        return {"latent": x, "time": time_waves(moment.sigma)}

    def reference_cells(self, text: TokenisedPrompts) -> tuple[tuple[int, int], ...]:
        return tuple(self.space.cells(picture.size) for picture in text.references)

    @about_option("control_net")
    def load_controlnet(self, name: Name) -> Hashable:
        """Refuse it. A file that is here is named for what it is, but none is downloaded for that."""
        remedy = "give the map as a reference picture instead" if self.edits else "leave it out"
        if os.path.exists(name):
            source = open_part(name, "ControlNet", "controlnet")
            expect(source.shown, source.file, FileKind.CONTROLNET, model=f"{self.label} is {self.name}")
            refuse_controlnet(source, self.label, self.name, remedy)
        raise ModelError(f"sdnet has no ControlNets for models like {self.label}", remedy=remedy)

    @about_option("lora")
    def with_loras(self, loras: Sequence[LoraUse]) -> Self:
        weights = {"transformer": dict(self.denoiser.weights), "text_encoder": dict(self.encoder.weights)}
        reports = apply_loras(loras, self.aliases, weights, f"{self.label} ({self.name})")

        def patched(net: Any, key: str) -> Any:
            """A network that no LoRA changed stays the same object, so that its cached graphs are found again."""
            return net if weights[key] == net.weights else replace(net, weights=weights[key])

        denoiser, text_encoder = patched(self.denoiser, "transformer"), patched(self.encoder, "text_encoder")
        return replace(self, denoiser=denoiser, encoder=text_encoder, loras=(*self.loras, *reports))


def cropped_to_cells(picture: Image.Image, side: int, most_pixels: int) -> Image.Image:
    """Fit a reference as FLUX does: scale it down if it is large, and crop it to whole cells."""
    if (scale := math.sqrt(most_pixels / (picture.width * picture.height))) < 1:
        picture = picture.resize((int(picture.width * scale), int(picture.height * scale)), Image.Resampling.LANCZOS)
    width, height = (length // side * side for length in picture.size)
    left, top = (picture.width - width) // 2, (picture.height - height) // 2
    return picture.crop((left, top, left + width, top + height))


def joined_references(latents: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    tokens = [latent.reshape(1, -1, 1, latent.shape[3]) for latent in latents]
    if not tokens:
        return {}
    return {"references": np.concatenate(tokens, 1) if len(tokens) > 1 else tokens[0]}
