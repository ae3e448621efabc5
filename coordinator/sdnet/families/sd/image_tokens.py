"""Runs the image encoders and the projectors of IP-Adapters, which turn their pictures into tokens."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL.Image import Image

from sdnet.families.interface import IMAGE_ENCODER, ImagePrompt
from sdnet.families.sd.image_encoder import image_graph
from sdnet.families.sd.ip_adapter import IpAdapter
from sdnet.families.sd.ip_projector import projector_graph
from sdnet.networks.clip import ClipVision
from sdnet.runs import Arrays, Blueprint, Phase, PhaseKind, Run, Runner
from sdnet_proto.halves import widened


class _Subject(NamedTuple):
    """What an adapter makes one picture's tokens from. The negative half has neither a picture nor an identity."""

    adapter: IpAdapter
    picture: Image | None
    identity: np.ndarray | None

    @property
    def encoder(self) -> ClipVision | None:
        """The encoder to run. For no picture, plus was trained on a blank one's states, and base on zeros."""
        is_zeros = self.picture is None and self.adapter.projector.config.resampler is None
        return None if is_zeros else self.adapter.encoder

    @property
    def view(self) -> Hashable:
        """Equal for subjects that one run of an encoder serves."""
        return self.encoder, self.picture and self.picture.tobytes()


def image_runs(adapters: Sequence[IpAdapter], prompts: Sequence[ImagePrompt], guided: bool) -> list[Run]:
    """List the runs of `image_tokens`. Each takes one picture, so the same graphs serve any number."""
    subjects = [each for own in _subjects(adapters, prompts, guided) for each in own]
    encoders = {each.view: each.encoder for each in subjects if each.encoder}
    return [*map(_encoding, encoders.values()), *(_projecting(each.adapter) for each in subjects)]


def image_tokens(
    adapters: Sequence[IpAdapter], prompts: Sequence[ImagePrompt], guided: bool, run: Runner
) -> list[np.ndarray]:
    """Return each adapter's image prompt, as (batch, the tokens of all its pictures, 1, text_width)."""

    def outputs(graph: Run, inputs: Arrays) -> Arrays:
        return {name: widened(values) for name, values in run(Phase(PhaseKind.TEXT, (graph,)), inputs).items()}

    subjects = list(_subjects(adapters, prompts, guided))
    views: dict[Hashable, Arrays] = {}
    for each in (each for own in subjects for each in own):
        if (encoder := each.encoder) and each.view not in views:
            inputs = {"patches": encoder.patches(each.picture), "positions": encoder.positions()}
            views[each.view] = outputs(_encoding(encoder), inputs)

    results = []
    for own in subjects:
        tokens = [outputs(_projecting(each.adapter), _projector_inputs(each, views))["y"] for each in own]
        halves = [[tokens[-1]] * (len(tokens) - 1), tokens[:-1]] if guided else [tokens]
        results.append(np.concatenate([np.concatenate(half, axis=1) for half in halves]))
    return results


def _subjects(adapters: Sequence[IpAdapter], prompts: Sequence[ImagePrompt], guided: bool) -> Iterator[list[_Subject]]:
    for adapter, prompt in zip(adapters, prompts, strict=False):  # without prompts, the adapters are idle
        identities = prompt.identities if adapter.projector.config.identity else [None] * len(prompt.pictures)
        own = [_Subject(adapter, *pair) for pair in zip(prompt.pictures, identities, strict=True)]
        yield [*own, _Subject(adapter, None, None)] if guided else own


def _projector_inputs(subject: _Subject, views: dict[Hashable, Arrays]) -> Arrays:
    projector = subject.adapter.projector
    config = projector.config
    inputs = projector.learnt_inputs()
    if config.identity:
        identity = np.zeros(config.identity.width, np.float32) if subject.identity is None else subject.identity
        inputs["identity"] = identity.reshape(1, 1, 1, -1)
    if subject.encoder:
        inputs["features"] = views[subject.view]["states" if config.resampler else "embedding"]
    elif config.features:
        inputs["features"] = np.zeros((1, 1, 1, config.features), np.float32)
    return inputs


def _encoding(encoder: ClipVision) -> Run:
    return Run(IMAGE_ENCODER, Blueprint(image_graph, (encoder,)))


def _projecting(adapter: IpAdapter) -> Run:
    states = adapter.encoder.config.tokens if adapter.encoder else 0
    return Run(IMAGE_ENCODER, Blueprint(projector_graph, (adapter.projector, states)))
