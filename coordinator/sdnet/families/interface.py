"""All that a family supplies. It knows its model, and nothing of workers. Arrays are f32 with channels last."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
from PIL.Image import Image

from sdnet.families.naming import Guess, ParsedName
from sdnet.files.errors import ModelError
from sdnet.files.sources import Folder, Name, Settings, Source
from sdnet.pictures.preview import Previewer
from sdnet.runs import Arrays, Blueprint, Run, Runner, Tiling
from sdnet.sampling import NoiseProcess, Preset
from sdnet.text.dialects import A1111, DIALECTS, PLAIN, Dialect

# The modules of every family, as `--place` names them.
TEXT_ENCODER, DENOISER, AUTOENCODER = "clip", "unet", "vae"
IMAGE_ENCODER, UPSCALER = "clip_vision", "upscaler"  # of the pictures that use one


class FileKind(StrEnum):
    MODEL = "a model"
    LORA = "a LoRA"
    CONTROLNET = "a ControlNet"
    VAE = "a VAE"
    TAESD = "a TAESD"
    TEXT_ENCODER = "a text encoder"
    DENOISER = "a denoiser"
    LLM = "a Qwen3 text encoder"
    VISION = "a vision tower"
    EMBEDDING = "a textual inversion"
    IP_ADAPTER = "an IP-Adapter"
    IMAGE_ENCODER = "an image encoder"
    UPSCALER = "an upscaler"


def controlnet_module(index: int) -> str:
    return f"controlnet{index + 1}"


class ModelFiles(NamedTuple):
    """The model's file or folder, opened, with the options that bear on loading it."""

    source: Source | Folder  # the same as `diffusion_model` if there is no other
    vae: Name | None = None
    taesd: Name | None = None
    prediction: str | None = None
    diffusion_model: Source | None = None
    llm: Name | None = None
    llm_vision: Name | None = None
    clip_l: Name | None = None
    clip_g: Name | None = None
    quantise: str = ""  # the type for the large matrices of plain files

    @property
    def label(self) -> str:
        return (self.diffusion_model or self.source).label

    @property
    def pipeline(self) -> Source | Folder:
        """Whose `scheduler` and `index` count: those around the denoiser, or else those that the model lends."""
        own = self.diffusion_model
        return own if own and (own.scheduler or own.index) else self.source

    def denoiser(self, folder: str) -> Source | None:
        """A diffusers pipeline has it in `folder`."""
        return self.diffusion_model or (
            self.source.parts.get(folder) if isinstance(self.source, Folder) else self.source
        )

    def refuse(self, model: str, *names: str) -> None:
        """For the fields that a model has no use for. `model` says what it is, as in "demo is SD 1.x"."""
        for name in names:
            if getattr(self, name) is not None:
                raise ModelError(f"{model}, which takes no --{name}; leave it out")


class Family(ABC):
    names: tuple[str, ...]  # of its models, for messages
    modules: tuple[str, ...] = ()  # that take part in its steps beside the denoiser and ControlNets
    signs: tuple[str, ...] = ()  # parts of tensor names that only its denoisers have, to tell a user what a file is
    synthetic_names: tuple[str, ...] = ()

    def folder_parts(self, folders: Collection[str], index: Settings | None) -> Mapping[str, bool]:
        """For a diffusers pipeline of this family: the folders to read, each with whether it must hold weights.

        It is asked before anything is downloaded. `index` is None if there is no model_index.json.
        """
        return {}

    @abstractmethod
    def recognises(self, files: ModelFiles) -> bool:
        """By the names and shapes of tensors, never by a file's name."""

    @abstractmethod
    def load(self, files: ModelFiles) -> Model:
        """Raises ModelError for anything that it cannot use, before it hashes any tensor."""

    def made_for(self, source: Source, kind: FileKind) -> str | None:
        """For `sdnet models`: those of its models that a denoiser, or a file to add to one, is of."""
        return None

    def companions(self, files: ModelFiles, offered: Sequence[Source]) -> dict[str, Source]:
        """For a model that lacks some of its parts: the first of `offered` that suits each, by its field in `files`."""
        return {}

    def image_encoder_for(self, adapter: Source, offered: Sequence[Source]) -> Source | None:
        """The first of `offered` that suits an IP-Adapter of this family."""
        return None

    def synthetic(self, name: str, quantise: str = "") -> Model:
        """A published architecture with weights that the workers make up, for `sdnet bench`."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class LatentSpace:
    """Each blueprint takes the latent's rows and columns, and gives a graph from `x` to `y`. Pixels are in -1..1."""

    channels: int
    downscale: int  # pixels to a side of a cell
    decoder: Blueprint
    encoder: Blueprint | None
    previewer: Previewer
    packing: int = 1  # a cell holds a square of so many of the VAE's own to a side, channel by channel
    alpha: bool = False  # its pictures are RGBA

    def cells(self, size: tuple[int, int]) -> tuple[int, int]:
        """The rows and columns for a width and height in pixels."""
        return size[1] // self.downscale, size[0] // self.downscale

    def decoding(self, rows: int, columns: int, tiled: bool = False) -> Run:
        return Tiling(self.decoder, rows, columns, (1, self.downscale), "the VAE decodes", tiled).run(AUTOENCODER)

    def encoding(self, rows: int, columns: int, tiled: bool = False) -> Run:
        assert self.encoder is not None
        return Tiling(self.encoder, rows, columns, (self.downscale, 1), "the VAE encodes", tiled).run(AUTOENCODER)


class Defaults(NamedTuple):
    size: int  # the side of the pictures that it was trained on
    sampling: Preset
    multiple: int = 8  # that a picture's sides must be
    presets: Mapping[str, Preset] = {}  # beside those of every model, or in their place
    prompt_syntax: str = PLAIN
    takes_references: bool = False  # it has `fit_references`
    embeds_guidance: bool = False  # its denoiser reads `Moment.cfg_scale`, in place of a negative prompt


class References(NamedTuple):
    """Pictures to edit or to draw from, as the model takes them. Fitting them again changes nothing."""

    pictures: tuple[Image, ...]
    size: tuple[int, int]  # to draw at, unless the user gives one


class Moment(NamedTuple):
    """Of one call of the denoiser."""

    sigma: float
    target: float  # the level that the step leads to
    strengths: Mapping[int, float] = {}  # of the ControlNets that act
    cfg_scale: float = 1.0


class Prompts(NamedTuple):
    """At one step, without their comments and LoRA tags. A family follows each of these, or refuses it by name."""

    prompt: str
    negative: str | None  # None without guidance
    clip_skip: int | None = None
    embedding_folder: Name | None = None  # as the user gave it
    load_embedding: Callable[[Path], Any] | None = None  # `Model.load_embedding`, cached
    references: tuple[Image, ...] = ()
    image_prompt: tuple[Image, ...] = ()  # for the IP-Adapter, from `Model.fit_image_prompt`
    image_strength: float = 1.0
    further_folders: Sequence[Name] = ()  # of textual inversions, under --models-dir
    chosen_embeddings: Mapping[str, Path | None] = {}  # by bare name, over the folders' own; None keeps it a word
    dialect: Dialect = DIALECTS[A1111]
    emphasis: str = "original"  # as --emphasis
    padded: bool = True  # as --pad-prompts


class LoraUse(NamedTuple):
    name: Name
    strength: float
    text_strength: float | None = None  # the text encoders', where it is another
    rank: int | None = None  # that it is cut down to
    layers_only: bool = False  # without its inversions and its settings by pattern, as the first release read it


class Canvas(NamedTuple):
    """What one pass of the sampler is told besides the text."""

    width: int
    height: int
    hints: Sequence[np.ndarray] = ()  # for each ControlNet: (1, height, width, 3), from 0 to 1
    inpaint: np.ndarray | None = None  # for an inpainting model: the mask and then the masked latent, in cells
    references: Sequence[np.ndarray] = ()  # their latents


class Model(ABC):
    """Configurations and weight expressions; no tensor is held in memory. `text` is whatever `parse` gave.

    With guidance, job inputs and the prediction have two batch items, the negative prompt's first.
    """

    label: str  # the file's stem, the hub id or "demo"

    @property
    @abstractmethod
    def latent(self) -> LatentSpace: ...

    @property
    @abstractmethod
    def noise(self) -> NoiseProcess: ...

    @property
    @abstractmethod
    def defaults(self) -> Defaults: ...

    @abstractmethod
    def parse(self, prompts: Prompts) -> Any:
        """Tokenise and check the prompts, with no worker."""

    @abstractmethod
    def encoders(self, text: Any) -> Sequence[Run]:
        """The runs that `encode` will make, so that they can be planned."""

    @abstractmethod
    def encode(self, text: Any, run: Runner) -> Arrays:
        """Run the text encoders, once for a batch."""

    def condition(self, encoded: Arrays, canvas: Canvas) -> Arrays:
        """The job inputs of `step`, once for each pass."""
        return encoded

    @abstractmethod
    def step(self, text: Any, rows: int, columns: int, controlnets: Mapping[int, Any]) -> Sequence[Run]:
        """The denoiser, whose output is `y`, and then the runs that feed it. `controlnets` are those that act."""

    @abstractmethod
    def step_inputs(self, x: Any, moment: Moment) -> Mapping[str, Any]:
        """The other inputs of `step`. `x` may not be computed yet, and takes only + - * and /."""

    # A family overrides those of the rest that it has.

    @property
    def inpainting(self) -> bool:
        """Whether the denoiser reads a mask and the masked picture."""
        return False

    def noise_for(self, rows: int, columns: int, steps: int, shift: float | None) -> NoiseProcess:
        """`noise`, for a family whose schedule depends on the picture. `shift` is `--flow-shift`."""
        return self.noise

    def fit_references(self, pictures: Sequence[Image]) -> References:
        raise ModelError(f"{self.label} does not draw from reference pictures; to start from one, use --init-img")

    def calibrate(self, run: Runner) -> str | None:
        """Find out what the files left open about `noise` and `defaults`. Says what it found, the first time."""
        return None

    def guess_preset(self, own: Sequence[ParsedName], loras: Sequence[ParsedName]) -> Guess | None:
        """What its `own` names and those of its LoRAs suggest. No other method may go by a name."""
        return None

    def for_preset(self, preset: str) -> Model:
        """The model to sample with, where a preset stands for a variant with other noise levels or another graph."""
        return self

    def with_loras(self, loras: Sequence[LoraUse]) -> Model:
        self._lacks("LoRAs")

    def with_ip_adapter(self, adapter: Name, encoder: Name | None) -> Model:
        """Its `encoders` then include runs of IMAGE_ENCODER."""
        self._lacks("IP-Adapter")

    def fit_image_prompt(self, picture: Image) -> Image:
        """As the image encoder takes it. Fitting it again changes nothing."""
        self._lacks("IP-Adapter")

    def load_controlnet(self, name: Name) -> Hashable:
        self._lacks("ControlNets")

    def load_embedding(self, path: Name) -> Any:
        self._lacks("textual inversions")

    def _lacks(self, what: str) -> NoReturn:
        raise ModelError(f"sdnet has no {what} for models like {self.label}")
