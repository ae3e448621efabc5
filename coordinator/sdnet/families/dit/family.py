"""Loads a diffusion transformer with its encoder and its VAE. All three are checked before any is hashed."""

from __future__ import annotations

import re
import shlex
from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any, ClassVar, NamedTuple

from sdnet.families.binding import ModelPart, bind_network, hashed_weights, synthetic_weights, warn_unexplained
from sdnet.families.dit import encoder
from sdnet.families.dit.loras import lora_made_for
from sdnet.families.dit.model import Dit, DitModel
from sdnet.families.interface import Family, FileKind, ModelFiles
from sdnet.families.kinds import expect, kind_of, pipeline_class
from sdnet.families.vae import VAE_PREFIXES, Autoencoder, bind_autoencoder, vae_name
from sdnet.files.errors import ModelError, about_option
from sdnet.files.sources import Folder, Name, Settings, Source, open_part
from sdnet.files.tensors import Tensors, by_name, under
from sdnet.networks.layers import Weights
from sdnet.networks.qwen3 import Qwen3, Qwen3Config
from sdnet.text.qwen import VOCABULARY
from sdnet_proto.errors import Flag

_DENOISER_PREFIX = re.compile(r"^((model\.)?diffusion_model\.)?(net\.)?")
_ENCODER_PREFIX = "text_encoders."
_SIZES = {1024: "-0.6B", 2048: "-1.7B", 2560: "-4B", 4096: "-8B", 5120: "-14B"}  # by width


class DenoiserSpec(NamedTuple):
    """What a denoiser's weights say about it, and about the encoder and the VAE that it needs."""

    name: str
    config: Any
    text_width: int  # the width of all the encoder's states that it reads, together
    channels: int


def encoder_name(width: int, vision: bool) -> str:
    series = "Qwen3-VL" if vision else "Qwen3"
    return series + _SIZES.get(width, f" of width {width}")


class DitFamily(Family):
    model: ClassVar[type[DitModel[Any]]]
    pipeline: ClassVar[str]  # what its diffusers classes start with
    vae: ClassVar[str]  # as `vae_name` gives it
    vision: ClassVar[bool] = False  # its encoder is Qwen3-VL
    final_norm: ClassVar[bool] = False  # it reads the encoder's output, after the last norm
    ignored_prefixes: ClassVar[tuple[str, ...]] = ()  # of the denoiser's tensors that are never read
    unused_options: ClassVar[tuple[str, ...]] = ("llm_vision",)
    published: ClassVar[Mapping[str, Any]]  # configurations, by the names that `sdnet bench` takes

    def __init__(self) -> None:
        self.synthetic_names = tuple(self.published)

    @abstractmethod
    def read_denoiser(self, part: ModelPart) -> DenoiserSpec: ...

    @abstractmethod
    def build(self, net: Dit[Any]) -> object:
        """Build the smallest graph that reads all the denoiser's weights."""

    @abstractmethod
    def read_autoencoder(self, part: ModelPart) -> tuple[ModelPart, Autoencoder]: ...

    @abstractmethod
    def published_autoencoder(self) -> Autoencoder: ...

    def folder_parts(self, folders: Collection[str], index: Settings | None) -> Mapping[str, bool]:
        unnamed = index is None and {"transformer", "vae"} <= {*folders} and "text_encoder_2" not in folders
        claimed = unnamed or pipeline_class(index or {}).startswith(self.pipeline)
        return dict.fromkeys(("transformer", "text_encoder", "vae"), True) if claimed else {}

    def recognises(self, files: ModelFiles) -> bool:
        source = files.denoiser("transformer")
        names = "\n".join(source.file.tensors) if source and kind_of(source.file.tensors) is FileKind.DENOISER else ""
        return any(sign in names for sign in self.signs)

    def _denoiser(self, files: ModelFiles) -> tuple[Source, ModelPart]:
        source = files.denoiser("transformer")
        assert source is not None
        tensors = by_name(
            (_DENOISER_PREFIX.sub("", name, 1), tensor)
            for name, tensor in source.file.tensors.items()
            if not name.startswith((_ENCODER_PREFIX, *VAE_PREFIXES))
        )
        tensors = self.model.aliases.renamed(self.denoiser_tensors(files, tensors))
        return source, ModelPart(f"the denoiser {source.shown}", tensors, source.settings)

    def denoiser_tensors(self, files: ModelFiles, tensors: Tensors) -> Tensors:
        """Return the denoiser's tensors in the form that its aliases expect."""
        return tensors

    def made_for(self, source: Source, kind: FileKind) -> str | None:
        if kind is FileKind.LORA:
            published = ((self.name_of(config), _layout(self, config)) for config in self.lora_configs())
            return lora_made_for(source, self.model.aliases, self.names[0], published)
        files = ModelFiles(source)
        return self.read_denoiser(self._denoiser(files)[1]).name if self.recognises(files) else None

    def lora_configs(self) -> Iterable[Any]:
        """The denoisers that a LoRA is compared with, to tell whether it is for this family."""
        return self.published.values()

    def name_of(self, config: Any) -> str:
        """What a denoiser of this configuration is called."""
        return self.names[0]

    def companions(self, files: ModelFiles, offered: Sequence[Source]) -> dict[str, Source]:
        own, part = self._denoiser(files)
        width = self.read_denoiser(part).text_width // len(self.model.states(0))
        found = dict[str, Source]()
        for source in offered:
            kind = kind_of(source.file.tensors)
            with suppress(ModelError):
                if kind is FileKind.LLM and not under(own.file.tensors, _ENCODER_PREFIX):
                    self._read_encoder(source, width, "")
                    found.setdefault("llm", source)
                elif kind is FileKind.VAE and vae_name(ModelPart("", source.file.tensors)) == self.vae:
                    found.setdefault("vae", source)
                elif kind is FileKind.VISION and "llm_vision" not in self.unused_options:
                    self.extras(files, part, source, width)
                    found.setdefault("llm_vision", source)
        return found

    def load(self, files: ModelFiles) -> DitModel[Any]:
        source, part = self._denoiser(files)
        needs = self.read_denoiser(part)
        whose = f"{source.shown} is {needs.name}"
        files.refuse(whose, "taesd", "prediction", "clip_l", "clip_g", *self.unused_options)
        width = needs.text_width // len(self.model.states(0))
        llm_name = encoder_name(width, self.vision)
        with about_option("llm"):
            llm = _companion(files, files.llm, "text_encoder", FileKind.LLM, (_ENCODER_PREFIX,))
        with about_option("vae"):
            vae = _companion(files, files.vae, "vae", FileKind.VAE, VAE_PREFIXES)
        if not (llm and vae):
            missing = {} if llm else {"llm": llm_name}
            if not vae:
                missing["vae"] = self.vae
            flags = " and ".join(f"{Flag(option)} FILE" for option in missing)
            raise ModelError(
                f"{whose}, which also needs {' and '.join(missing.values())}",
                field=next(iter(missing)),
                remedy="put what it needs in the models folder",
                usage=f"give {flags}, or run `sdnet pull {shlex.quote(source.shown)}` to download what it lacks",
            )

        with about_option("llm"):
            text_part, text_config = self._read_encoder(llm, width, f"{whose}, which needs {llm_name}")
        with about_option("vae"):
            vae_part, autoencoder = self._read_vae(vae, needs.channels, f"{whose}, which needs {self.vae}")

        def build(weights: Weights) -> object:
            return self.build(Dit(needs.config, weights))

        denoiser_binding = bind_network(part, build, lambda name: name.startswith(self.ignored_prefixes))
        with about_option("llm"):
            text_binding = encoder.bind_encoder(text_part, text_config)
        with about_option("vae"):
            vae_binding = bind_autoencoder(vae_part, autoencoder)
        bindings = [denoiser_binding.quantised(files.quantise), text_binding.quantised(files.quantise), vae_binding]
        for each, binding in zip((source, llm, vae), bindings, strict=True):
            warn_unexplained(each.shown, binding.unexplained)
        extras = self.extras(files, part, llm, width)
        denoiser_weights, text_weights, vae_weights = hashed_weights(bindings)
        return self.model(
            label=files.label,
            name=needs.name,
            denoiser=Dit(needs.config, denoiser_weights),
            encoder=Qwen3(text_config, text_weights, text_part.tensors[encoder.TABLE]),
            space=autoencoder.space(vae_weights),
            settings=files.pipeline.scheduler | files.pipeline.index,
            borrows_settings=files.diffusion_model not in (None, files.pipeline),
            quantise=files.quantise,
            unexplained=tuple(name for binding in bindings for name in binding.unexplained),
            **extras,
        )

    def extras(self, files: ModelFiles, denoiser: ModelPart, llm: Source, width: int) -> dict[str, Any]:
        """Return the fields that the family's model class adds to DitModel."""
        return {}

    def _read_encoder(self, source: Source, width: int, needed: str) -> tuple[ModelPart, Qwen3Config]:
        part, vision = encoder.encoder_part(source), encoder.sees_pictures(source)
        if not VOCABULARY <= part.dim(encoder.TABLE) < 1.01 * VOCABULARY:
            raise ModelError(f"{source.shown} is a language model other than Qwen3, but {needed}")
        config = encoder.encoder_config(part, 5e6 if vision else 1e6)
        if (config.width, vision) != (width, self.vision):
            raise ModelError(f"{source.shown} is {encoder_name(config.width, vision)}, but {needed}")
        last = self.model.states(config.layers)[-1]
        if not 0 < last <= config.layers:
            raise ModelError(
                f"{source.shown} has only {config.layers} layers, but {needed} with {max(last, 2)} or more"
            )
        return part, replace(config, layers=last, final_norm=self.final_norm)

    def _read_vae(self, source: Source, channels: int, needed: str) -> tuple[ModelPart, Autoencoder]:
        part = ModelPart(f"the VAE {source.shown}", source.file.tensors, source.settings)
        if (found := vae_name(part)) != self.vae:
            raise ModelError(f"{source.shown} is {found}, but {needed}")
        part, autoencoder = self.read_autoencoder(part)
        if autoencoder.channels != channels:
            raise ModelError(
                f"{source.shown} has latents of {autoencoder.channels} channels, but {needed} with {channels}"
            )
        return part, autoencoder

    def synthetic(self, name: str, quantise: str = "") -> DitModel[Any]:
        config = self.published[name]
        autoencoder = self.published_autoencoder()
        width = config.text_width // len(self.model.states(0))
        text = encoder.PUBLISHED[width]
        text = replace(text, layers=self.model.states(text.layers)[-1], final_norm=self.final_norm)
        denoiser_weights = synthetic_weights(lambda weights: self.build(Dit(config, weights)), "denoiser", quantise)
        text_weights = synthetic_weights(
            lambda weights: encoder.text_graph(Qwen3(text, weights), (1,), 1, 1, 0), "llm", quantise
        )
        return self.model(
            label=f"synthetic {name}",
            name=self.names[0],
            denoiser=Dit(config, denoiser_weights),
            encoder=Qwen3(text, text_weights),
            space=autoencoder.space(synthetic_weights(autoencoder.build, "vae")),
            quantise=quantise,
        )


@cache
def _layout(family: DitFamily, config: Any) -> Weights:
    """Weights with the names and shapes of a published denoiser's."""
    return synthetic_weights(lambda weights: family.build(Dit(config, weights)))


def _companion(
    files: ModelFiles, given: Name | None, folder: str, kind: FileKind, prefixes: tuple[str, ...]
) -> Source | None:
    """Open the file that was given, or else the model's own part. From a whole checkpoint, only that part is taken."""
    source: Source | Folder | None
    if given is None and isinstance(files.source, Folder):
        source = files.source.parts.get(folder)
    else:
        source = files.source if given is None else open_part(given, kind.noun, folder)
    if not isinstance(source, Source):
        return None
    for prefix in prefixes:
        if inside := under(source.file.tensors, prefix):
            tensors = {prefix + name: each for name, each in inside.items()} if kind is FileKind.LLM else inside
            return replace(source, file=replace(source.file, tensors=tensors))
    if source is files.source:
        return None
    expect(source.shown, source.file, kind)
    return source


def rotary_axes(part: ModelPart, key: str, head: int, shares: tuple[int, ...]) -> tuple[int, ...]:
    """Return how many of a head's channels each rotary axis has. The default is the published `shares`."""
    return part.int_list(key, tuple(head * share // sum(shares) for share in shares))
