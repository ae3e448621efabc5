"""Runs an image prompt's pictures through the image encoder, and then through the IP-Adapter's projector."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from PIL.Image import Image

from sdnet.families.interface import IMAGE_ENCODER
from sdnet.families.sd import graphs
from sdnet.families.sd.ip_adapter import QUERIES, IpAdapter
from sdnet.runs import Arrays, Blueprint, Phase, Run, Runner, Stage
from sdnet_proto.evaluate import evaluate
from sdnet_proto.halves import widened


def image_runs(adapter: IpAdapter, pictures: int, guided: bool) -> list[Run]:
    """Those that `encode_pictures` makes. Each takes one picture, so any number of them needs the same two graphs."""
    encoding, projecting = _runs(adapter)
    blank_encoded = guided and adapter.projector.config.resampler is not None
    return [encoding] * (pictures + blank_encoded) + [projecting] * (pictures + guided)


def encode_pictures(adapter: IpAdapter, pictures: Sequence[Image], guided: bool, run: Runner) -> np.ndarray:
    """(batch, the tokens of all pictures, 1, text_width).

    The negative half is what the adapter was trained to see as no picture: an embedding of zeros for base, and the
    states of a blank picture for plus.
    """
    (encoding, projecting), encoder, config = _runs(adapter), adapter.encoder, adapter.projector.config
    positions = encoder.positions()

    def result(graph: Run, inputs: Arrays) -> np.ndarray:
        return widened(run(Phase(Stage.TEXT, (graph,)), inputs)["y"])

    def encoded(picture: Image | None) -> np.ndarray:
        return result(encoding, {"patches": encoder.patches(picture), "positions": positions})

    if config.resampler:
        features = [encoded(picture) for picture in [*pictures, *[None] * guided]]
        learnt = {"queries": evaluate(adapter.projector.weights[QUERIES]).floats()[None, :, None].copy()}
    else:
        features, learnt = [encoded(picture)[:, :1] for picture in pictures], {}
        features += [np.zeros_like(features[0])] * guided
    shape = (1, config.tokens, 1, config.text_width)
    tokens = [result(projecting, {"features": each, **learnt}).reshape(shape) for each in features]
    halves = [[tokens[-1]] * len(pictures), tokens[:-1]] if guided else [tokens]
    return np.concatenate([np.concatenate(half, axis=1) for half in halves])


def _runs(adapter: IpAdapter) -> tuple[Run, Run]:
    return (
        Run(IMAGE_ENCODER, Blueprint(graphs.image_graph, (adapter.encoder,))),
        Run(IMAGE_ENCODER, Blueprint(graphs.projector_graph, (adapter.projector, adapter.encoder.config.tokens))),
    )
