"""The interface that a model family implements. A family knows nothing of workers. Arrays are f32, channels last."""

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
from sdnet_proto.errors import Flag
from sdnet_proto.graph import Graph

# These are the names of the modules in `--place`. Every family has the first three.
TEXT_ENCODER, DENOISER, AUTOENCODER = "clip", "unet", "vae"
IMAGE_ENCODER, UPSCALER = "clip_vision", "upscaler"


class FileKind(StrEnum):
    """What a file of tensors holds. Each value is the phrase that messages use for it."""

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

    @property
    def noun(self) -> str:
        """The phrase without its article."""
        return self.value.partition(" ")[2]


def controlnet_module(index: int) -> str:
    return f"controlnet{index + 1}"


class ModelFiles(NamedTuple):
    """A model's opened file or folder, with the options that affect how it is loaded."""

    source: Source | Folder  # it is the same as `diffusion_model` if no model was given beside that
    vae: Name | None = None
    taesd: Name | None = None
    prediction: str | None = None
    diffusion_model: Source | None = None
    llm: Name | None = None
    llm_vision: Name | None = None
    clip_l: Name | None = None
    clip_g: Name | None = None
    quantise: str = ""  # the type that the large matrices of unquantised files are converted to

    @property
    def label(self) -> str:
        return (self.diffusion_model or self.source).label

    @property
    def pipeline(self) -> Source | Folder:
        """The source of the scheduler settings and the index: the denoiser's own folder, or else the model."""
        own = self.diffusion_model
        return own if own and (own.scheduler or own.index) else self.source

    def denoiser(self, folder: str) -> Source | None:
        """Return the file that holds the denoiser. A diffusers pipeline has it in `folder`."""
        return self.diffusion_model or (
            self.source.parts.get(folder) if isinstance(self.source, Folder) else self.source
        )

    def refuse(self, model: str, *names: str) -> None:
        """Raise if an option in `names` was given. `model` begins the message, as in "demo is SD 1.x"."""
        for name in names:
            if getattr(self, name) is not None:
                raise ModelError(f"{model}, which takes no ", Flag(name), remedy="leave it out")


class Family(ABC):
    """Recognises and loads the files of one architecture."""

    names: tuple[str, ...]  # what messages call its models
    modules: tuple[str, ...] = ()  # the modules that its steps use besides the denoiser and ControlNets
    signs: tuple[str, ...] = ()  # parts of tensor names that only its denoisers have
    synthetic_names: tuple[str, ...] = ()  # the names that `synthetic` takes

    def folder_parts(self, folders: Collection[str], index: Settings | None) -> Mapping[str, bool]:
        """Return the folders to read from a diffusers pipeline, each with whether it must hold weights.

        The result is empty for another family's pipeline. It is called before any weights are downloaded. `index` is
        None if there is no model_index.json.
        """
        return {}

    @abstractmethod
    def recognises(self, files: ModelFiles) -> bool:
        """Decide by the names and shapes of the tensors, and never by a file's name."""

    @abstractmethod
    def load(self, files: ModelFiles) -> Model:
        """Load the model. It must raise ModelError for unusable files before it hashes any tensor."""

    def made_for(self, source: Source, kind: FileKind) -> str | None:
        """For `sdnet models`, name the models of this family that a denoiser or an add-on was made for."""
        return None

    def companions(self, files: ModelFiles, offered: Sequence[Source]) -> dict[str, Source]:
        """For each part that the model lacks, return the first suitable file of `offered`, by option name."""
        return {}

    def image_encoder_for(self, adapter: Source, offered: Sequence[Source]) -> Source | None:
        """Return the first of `offered` that suits an IP-Adapter of this family."""
        return None

    def synthetic(self, name: str, quantise: str = "") -> Model:
        """Return a published architecture with random weights that the workers generate, for `sdnet bench`."""
        raise NotImplementedError


def _pixels_graph(decoder: Blueprint, rows: int, columns: int) -> Graph:
    return decoder.build(*decoder.arguments, rows, columns).with_pixels("y")


@dataclass(frozen=True, eq=False)
class LatentSpace:
    """A model's autoencoder. A cell is one position of the latent, and pixels range from -1 to 1.

    Each blueprint takes the latent's rows and columns, and gives a graph from `x` to `y`.
    """

    channels: int
    downscale: int  # the side of a cell, in pixels
    decoder: Blueprint
    encoder: Blueprint | None
    previewer: Previewer
    packing: int = 1  # a cell holds packing x packing of the VAE's own cells, channel by channel
    alpha: bool = False  # its pictures are RGBA

    def cells(self, size: tuple[int, int]) -> tuple[int, int]:
        """Return the latent's rows and columns for a width and height in pixels."""
        return size[1] // self.downscale, size[0] // self.downscale

    def decoding(self, rows: int, columns: int, tiled: bool = False) -> Run:
        """Its output is the picture's bytes."""
        to_bytes = Blueprint(_pixels_graph, (self.decoder,))
        return Tiling(to_bytes, rows, columns, (1, self.downscale), "the VAE decodes", tiled).run(AUTOENCODER)

    def encoding(self, rows: int, columns: int, tiled: bool = False) -> Run:
        assert self.encoder is not None
        return Tiling(self.encoder, rows, columns, (self.downscale, 1), "the VAE encodes", tiled).run(AUTOENCODER)


class Defaults(NamedTuple):
    size: int  # the side of the pictures that it was trained on
    sampling: Preset
    multiple: int = 8  # a picture's sides must be multiples of this
    presets: Mapping[str, Preset] = {}  # these add to the common presets, or replace those of the same name
    prompt_syntax: str = PLAIN
    takes_references: bool = False  # the model implements `fit_references`
    embeds_guidance: bool = False  # its denoiser reads `Moment.cfg_scale`, in place of a negative prompt
    encodes_hints: bool = False  # its ControlNets read the latents of their maps


class References(NamedTuple):
    """Reference pictures at the size that the model takes. Fitting them again changes nothing."""

    pictures: tuple[Image, ...]
    size: tuple[int, int]  # the size to draw at, unless the user gives one


class Moment(NamedTuple):
    """The values that change from one call of the denoiser to the next."""

    sigma: float
    target: float  # the noise level that the step leads to
    strengths: Mapping[int, float] = {}  # the strength of each active ControlNet, by its index
    cfg_scale: float = 1.0


class ImagePrompt(NamedTuple):
    """What one IP-Adapter is shown."""

    pictures: tuple[Image, ...]  # from `Model.fit_image_prompt`
    identities: tuple[np.ndarray, ...] = ()  # for FaceID, ArcFace's embedding of each picture's face

    @property
    def key(self) -> Hashable:
        """Equal for prompts that hold the same."""
        return tuple(each.tobytes() for each in self.pictures), tuple(each.tobytes() for each in self.identities)


class Prompts(NamedTuple):
    """The prompts of one step, without comments and LoRA tags. A family follows each field, or says that it cannot."""

    prompt: str
    negative: str | None  # None without guidance
    clip_skip: int | None = None
    embedding_folder: Name | None = None  # as the user gave it
    load_embedding: Callable[[Path], Any] | None = None  # `Model.load_embedding`, cached
    references: tuple[Image, ...] = ()
    image_prompts: tuple[ImagePrompt, ...] = ()  # one for each IP-Adapter
    image_strengths: tuple[float, ...] = ()  # the same
    further_folders: Sequence[Name] = ()  # the folders of textual inversions under --models-dir
    chosen_embeddings: Mapping[str, Path | None] = {}  # these override the folders; None keeps a name as plain text
    dialect: Dialect = DIALECTS[A1111]
    emphasis: str = "original"  # as --emphasis
    padded: bool = True  # as --pad-prompts


class LoraUse(NamedTuple):
    name: Name
    strength: float
    text_strength: float | None = None  # the strength for the text encoders, if it differs
    rank: int | None = None  # the rank to cut the LoRA down to
    layers_only: bool = False  # ignore its bundled inversions and most of its trainer's settings


class Canvas(NamedTuple):
    """The size and the pictures that one sampling pass is conditioned on."""

    width: int
    height: int
    hints: Sequence[np.ndarray] = ()  # for each ControlNet: (1, height, width, 3) from 0 to 1, or its latent
    inpaint: np.ndarray | None = None  # for an inpainting model: the mask and then the masked latent, in cells
    references: Sequence[np.ndarray] = ()  # the latents of the reference pictures


class Model(ABC):
    """A loaded model: configurations and weight expressions, with no tensor in memory.

    `text` is whatever `parse` returned. With guidance, the job inputs and the prediction have two batch items, and the
    negative prompt's comes first.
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
        """List the runs that `encode` will make, so that they can be planned."""

    @abstractmethod
    def encode(self, text: Any, run: Runner) -> Arrays:
        """Run the text encoders, once for a batch. An opaque run's output may only be passed on to `step`."""

    def condition(self, encoded: Arrays, canvas: Canvas) -> Arrays:
        """Return the job inputs of `step`. It is called once for each pass."""
        return encoded

    @abstractmethod
    def step(self, text: Any, rows: int, columns: int, controlnets: Mapping[int, Any]) -> Sequence[Run]:
        """List the denoiser's run, whose output is `y`, and then the runs that feed it, such as `controlnets`."""

    @abstractmethod
    def step_inputs(self, x: Any, moment: Moment) -> Mapping[str, Any]:
        """Return the inputs of `step` that change. `x` may be deferred, and supports only + - * and /."""

    # The methods below are optional.

    @property
    def inpainting(self) -> bool:
        """Whether the denoiser reads a mask and the masked picture."""
        return False

    def noise_for(self, rows: int, columns: int, steps: int, shift: float | None) -> NoiseProcess:
        """Return the noise process for one picture, since a flow's depends on its size. `shift` is --flow-shift."""
        return self.noise

    def fit_references(self, pictures: Sequence[Image]) -> References:
        raise ModelError(
            f"{self.label} does not draw from reference pictures",
            field="ref_image",
            remedy="use one as the start picture instead",
            usage="to start from one, use --init-img",
        )

    def calibrate(self, run: Runner) -> str | None:
        """Run a trial for what the files do not say about `noise` and `defaults`. A new result is returned as text."""
        return None

    def guess_preset(self, own: Sequence[ParsedName], loras: Sequence[ParsedName]) -> Guess | None:
        """Guess a preset from the model's `own` file names and its LoRAs'. Nothing else may go by their names."""
        return None

    def for_preset(self, preset: str) -> Model:
        """Return the model to sample with, for a preset that stands for other noise levels or another graph."""
        return self

    def batched(self, texts: Sequence[Any]) -> Any | None:
        """Return a text for `step` whose batch has the items of all the `texts`, or None if they cannot share one."""
        return None

    def batched_inputs(self, conditionings: Sequence[Arrays]) -> Arrays:
        """Return the job inputs for such a text, from what `condition` gave for each of its texts."""
        raise NotImplementedError

    def with_loras(self, loras: Sequence[LoraUse]) -> Model:
        self._lacks("LoRAs", "lora")

    def with_ip_adapters(self, adapters: Sequence[Name], encoders: Sequence[Name]) -> Model:
        """Return the model with IP-Adapters, each with the first encoder that suits it. They run as IMAGE_ENCODER."""
        self._lacks("IP-Adapter", "ip_adapter")

    def face_side(self, adapter: int) -> int:
        """If this IP-Adapter is a FaceID, return the side of the aligned face that it is shown, and otherwise 0."""
        return 0

    def fit_image_prompt(self, adapter: int, picture: Image) -> Image:
        """Crop and scale a picture for this IP-Adapter's image encoder. Fitting it again changes nothing."""
        self._lacks("IP-Adapter", "ip_adapter")

    def encode_image_prompts(self, text: Any, run: Runner) -> Arrays:
        """Return further results for `condition`. They may depend only on the pictures, and on whether it is guided."""
        return {}

    def load_controlnet(self, name: Name) -> Hashable:
        self._lacks("ControlNets", "control_net")

    def control_types(self, net: Any) -> tuple[str, ...]:
        """Return the kinds of map that a Union ControlNet takes, from `CONTROL_TYPES`, or nothing for any other."""
        return ()

    def with_control_type(self, net: Any, kind: str) -> Hashable:
        """Return the Union ControlNet for one of its `control_types`. Equal arguments must give equal results."""
        return net

    def load_embedding(self, path: Name) -> Any:
        self._lacks("textual inversions", "embd_dir")

    def _lacks(self, what: str, field: str) -> NoReturn:
        raise ModelError(f"sdnet has no {what} for models like {self.label}", field=field)
