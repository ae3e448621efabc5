"""Finds and reads the CLIP image encoders that IP-Adapters need."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from sdnet.families.binding import Binding, ModelPart, bind_network, hashed_weights, warn_unexplained
from sdnet.families.interface import IMAGE_ENCODER, FileKind
from sdnet.families.kinds import expect
from sdnet.families.sd import names
from sdnet.families.sd.configs import HEAD_SIZE
from sdnet.files.addresses import HubReference
from sdnet.files.errors import ModelError, about_option
from sdnet.files.sources import Name, Settings, Source, open_part, read_settings
from sdnet.networks.clip import (
    CLASS_TOKEN,
    PATCH_FILTERS,
    POSITION_TABLE,
    PROJECTION,
    ClipVision,
    ClipVisionConfig,
    clip_vision,
)
from sdnet.networks.layers import Layers, Weights
from sdnet_proto.errors import Flag
from sdnet_proto.graph import Builder, Graph

log = logging.getLogger(__name__)

FOLDER = "image_encoder"


class PublishedEncoder(NamedTuple):
    name: str
    width: int
    embedding: int
    activation: str
    folder: str = ""  # the folder of h94/IP-Adapter that has it in FOLDER
    heads: int = 16


_PUBLISHED = (
    PublishedEncoder("ViT-L", 1024, 768, "quick_gelu"),
    PublishedEncoder("ViT-H", 1280, 1024, "gelu", "models"),
    PublishedEncoder("ViT-bigG", 1664, 1280, "gelu", "sdxl_models"),
)
_H94, _H94_FACEID = "h94/IP-Adapter", "h94/IP-Adapter-FaceID"
_H94_FOLDERS = [each.folder for each in _PUBLISHED if each.folder]


class EncoderOutput(NamedTuple):
    """What an adapter reads from the encoder: a picture's embedding, or the states of the last layer but one."""

    states: bool
    width: int

    @property
    def published(self) -> PublishedEncoder | None:
        return next(
            (each for each in _PUBLISHED if self.width == (each.width if self.states else each.embedding)), None
        )

    def __str__(self) -> str:
        what = f"{'states' if self.states else 'embeddings'} {self.width} wide"
        return f"{what} ({self.published.name})" if self.published else what

    def offered_by(self, encoder: ModelPart) -> EncoderOutput | None:
        name = PATCH_FILTERS if self.states else PROJECTION
        return EncoderOutput(self.states, encoder.dim(name)) if self.states or name in encoder else None

    def is_met_by(self, source: Source) -> bool:
        with suppress(ModelError):
            return self.offered_by(_part(source)) == self
        return False


class EncoderRequest(NamedTuple):
    adapter: Source
    need: EncoderOutput


def load_encoders(requests: Sequence[EncoderRequest], offered: Sequence[Name]) -> list[ClipVision]:
    """Return an encoder for each request. A file is loaded once, and gives all that its adapters read."""
    sources = _choose(requests, offered)
    paths = [source.file.path.resolve() for source in sources]
    encoders = {}
    for path, source in dict(zip(paths, sources, strict=True)).items():
        part = _part(source)
        config = _config(part, {request.need for request, own in zip(requests, paths, strict=True) if own == path})
        binding = _bind(part, config)
        warn_unexplained(part.shown, binding.unexplained)
        encoders[path] = ClipVision(config, hashed_weights([binding])[0])
    return [encoders[path] for path in paths]


@about_option("clip_vision")
def _choose(requests: Sequence[EncoderRequest], offered: Sequence[Name]) -> list[Source]:
    """An adapter takes the first offered encoder that suits it, or else another adapter's, or else one beside it."""
    chosen: dict[int, Source] = {}
    unused = dict.fromkeys(offered)
    for index, (_, need) in enumerate(requests):
        for name in offered:
            if need.is_met_by(source := _open(name, need)):
                chosen[index] = source
                unused.pop(name, None)
                break
    for index, (adapter, need) in enumerate(requests):
        if index in chosen:
            continue
        if unused:  # it was meant for this adapter
            source = _open(next(iter(unused)), need)
        else:
            source = next(filter(need.is_met_by, chosen.values()), None) or _beside(adapter, need)
        part = _part(source)
        if (output := need.offered_by(part)) != need:
            has = f"gives {output}" if output else "was saved without the projection that gives them"
            raise _wrong_encoder(need, f"{adapter.shown} reads {need}, but {part.shown} {has}")
        chosen[index] = source
    return [chosen[index] for index in range(len(requests))]


def _config(part: ModelPart, needs: Collection[EncoderOutput]) -> ClipVisionConfig:
    """Weights tell neither the heads nor the activation, so without a configuration they are the published ones."""
    width = part.dim(PATCH_FILTERS)
    unknown = PublishedEncoder("", width, 0, "quick_gelu", heads=max(1, width // HEAD_SIZE))
    usual = next((each for each in _PUBLISHED if each.width == width), unknown)
    activation = part.settings.get("hidden_act") or usual.activation
    if activation not in ("gelu", "quick_gelu"):
        raise part.bad_setting("hidden_act")
    if not math.isclose(part.float_setting("layer_norm_eps", 1e-5), 1e-5, rel_tol=1e-3):
        raise part.bad_setting("layer_norm_eps")
    projection = next((need.width for need in needs if not need.states), 0)
    return ClipVisionConfig(
        width=width,
        heads=part.int_setting("num_attention_heads", usual.heads),
        layers=part.count("encoder.layers.") - (not projection),
        hidden=part.dim("encoder.layers.0.mlp.fc1.weight"),
        activation=activation,
        patch=part.dim(PATCH_FILTERS, 2),
        grid=max(1, math.isqrt(part.dim(POSITION_TABLE) - 1)),
        projection=projection,
        states=any(need.states for need in needs),
    )


def _bind(part: ModelPart, config: ClipVisionConfig) -> Binding:
    def build(weights: Weights) -> None:
        Layers(Builder(""), weights).weight(CLASS_TOKEN, config.width)
        Layers(Builder(""), weights).weight(POSITION_TABLE, config.tokens, config.width)
        image_graph(ClipVision(config, weights))

    never_run = (f"encoder.layers.{config.layers}.", "post_layernorm.", PROJECTION, "embeddings.position_ids")
    return bind_network(part, build, lambda name: name.startswith(never_run))


def _open(name: Name, need: EncoderOutput) -> Source:
    """h94/IP-Adapter, or a copy of it, holds two encoders, so this picks the folder of the one that is needed."""
    inside = f"{need.published.folder}/{FOLDER}" if need.published and need.published.folder else FOLDER
    if os.path.isdir(folder := os.path.join(os.path.expanduser(name), inside)) and os.fspath(name):
        name = folder
    return open_part(name, "image encoder", f"{inside} {FOLDER}")


def _beside(adapter: Source, need: EncoderOutput) -> Source:
    lacking = f"{adapter.shown} needs an image encoder that gives {need}"
    reference = None if os.path.exists(os.path.expanduser(adapter.shown)) else HubReference.parse(adapter.shown)
    if reference:
        repository = adapter.shown.partition(":")[0]
        folder = PurePosixPath(reference.file).parent
        if reference.repository.lower() == _H94_FACEID.lower():  # it holds no encoder
            repository = _H94
            folder = PurePosixPath(_H94_FOLDERS[0])
        if folder.name in _H94_FOLDERS and need.published and need.published.folder:
            folder = folder.with_name(need.published.folder)
        try:
            return open_part(f"{repository}:{folder / FOLDER}/model.safetensors", "image encoder", "")
        except ModelError as error:
            raise _wrong_encoder(need, f"{lacking}, but ", *error.problem.cause) from None
    for path in _neighbours(adapter.file.path.absolute().parent):
        with suppress(ModelError):
            if need.is_met_by(source := open_part(path, "image encoder", FOLDER)):
                log.info("using the image encoder %s; --clip_vision gives another", path)
                return source
    raise _wrong_encoder(need, f"{lacking}, and none lies beside it")


def _neighbours(folder: Path) -> Iterator[Path]:
    """List the places to look. In h94's layout, most SDXL adapters need the encoder in the SD 1.5 folder."""
    yield folder / FOLDER
    yield from (folder.parent / each / FOLDER for each in _H94_FOLDERS)
    yield from sorted(folder.parent.glob("clip_vision/*"))


def _wrong_encoder(need: EncoderOutput, *cause: str | Flag) -> ModelError:
    name = "the one that it was trained with"
    usage = f"give {name} as --clip_vision FILE"
    if need.published and need.published.folder:
        name = need.published.name
        usage = f"give {name} with --clip_vision FILE, or fetch it with --clip_vision {_H94}"
    return ModelError(*cause, remedy=f"put {name} in the models folder's clip_vision", usage=usage)


def _part(source: Source) -> ModelPart:
    """The file may hold a whole CLIP, with its text encoder."""
    tensors = names.clip_vision_tensors(source.file.tensors)
    if not tensors:
        expect(source.shown, source.file, FileKind.IMAGE_ENCODER)
    return ModelPart(f"the image encoder {source.shown}", tensors, _settings(source))


def _settings(source: Source) -> Settings:
    path = source.file.path
    settings = source.settings
    if not settings and path.name.startswith("model."):  # a checkpoint's name too, so `open_part` read nothing
        settings = read_settings(path.with_name("config.json"))
    inner = settings.get("vision_config")
    return inner if isinstance(inner, dict) else settings


def image_graph(net: ClipVision) -> Graph:
    b = Builder(IMAGE_ENCODER)
    config = net.config
    patches = b.input("patches", (1, config.tokens, 1, 3 * config.patch**2))
    positions = b.input("positions", (1, config.tokens, 1, config.width))
    return b.finish(**clip_vision(b, net, patches, positions))
