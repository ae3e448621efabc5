"""A whole model family in one file, outside the package. docs/extending.md walks through it.

It is a flow model over six-channel latents, which paints a picture in the colour that the prompt names. A step has two
runs: the module `palette` works out the colour, and feeds the denoiser.
"""

import numpy as np
from safetensors.numpy import save_file

from sdnet import SdnetError
from sdnet.families import Defaults, Family, LatentSpace, Model
from sdnet.files.digests import to_weights
from sdnet.files.sources import Source
from sdnet.pictures import Previewer
from sdnet.runs import Blueprint, Phase, PhaseKind, Run
from sdnet.sampling import Flow, Preset
from sdnet_proto.graph import Builder

COLOURS = {"": (0, 0, 0), "red": (1, -1, -1), "teal": (-1, 0, 0)}
CHANNELS = 6


def write_toy(path):
    widen = np.eye(CHANNELS, 3, dtype=np.float32)
    save_file({"toy.words": np.float32(list(COLOURS.values())).T.copy(), "toy.widen": widen}, path)
    return path


def text_graph(words, batch):
    b = Builder("clip")
    return b.finish(colour=b.linear(b.input("word", (batch, 1, 1, len(COLOURS))), words))


def palette_graph(widen, batch):
    b = Builder("palette")
    colour = b.linear(b.input("colour", (batch, 1, 1, 3), "job"), widen)
    return b.finish(pull=b.scale(b.affine(colour, -1), b.input("rate", (1, 1, 1, 1))))


def denoiser_graph(batch, rows, columns):
    """The velocity is (x - clean) / sigma. A tenth of x stays in the guess, so that the seed leaves a grain."""
    b = Builder("unet")
    x = b.scale(b.affine(b.input("x", (1, rows, columns, CHANNELS)), 0.9), b.input("rate", (1, 1, 1, 1)))
    return b.finish(y=b.shift(x, b.input("pull", (batch, 1, 1, CHANNELS), "late")))


def decoder_graph(widen, rows, columns):
    b = Builder("vae")
    return b.finish(y=b.upsample(b.linear(b.input("x", (1, rows, columns, CHANNELS)), widen.transpose())))


class ToyModel(Model):
    noise = Flow(shift=2)
    defaults = Defaults(64, Preset("euler", "simple", 6, 1.0))
    latent = None

    def __init__(self, label, weights):
        self.label, self._words, self._widen = label, weights["toy.words"], weights["toy.widen"]
        self.latent = LatentSpace(CHANNELS, 2, Blueprint(decoder_graph, (self._widen,)), None, Previewer(CHANNELS))

    def parse(self, prompts):
        words = [prompts.prompt] if prompts.negative is None else [prompts.negative, prompts.prompt]
        if prompts.clip_skip or prompts.embedding_folder or not set(words) <= set(COLOURS):
            raise SdnetError(f"{self.label} takes only a colour's name")
        return words

    def encoders(self, text):
        return [Run("clip", Blueprint(text_graph, (self._words, len(text))))]

    def encode(self, text, run):
        words = np.float32([[[[word == known for known in COLOURS]]] for word in text])
        return run(Phase(PhaseKind.TEXT, tuple(self.encoders(text))), {"word": words})

    def step(self, text, rows, columns, controlnets):
        return [
            Run("unet", Blueprint(denoiser_graph, (len(text), rows, columns))),
            Run("palette", Blueprint(palette_graph, (self._widen, len(text))), feeds="unet"),
        ]

    def step_inputs(self, x, moment):
        return {"x": x, "rate": np.full((1, 1, 1, 1), 1 / moment.sigma, np.float32)}


class Toy(Family):
    names, modules = ("the toy",), ("palette",)

    def recognises(self, files):
        return isinstance(files.source, Source) and "toy.words" in files.source.file.tensors

    def load(self, files):
        return ToyModel(files.source.label, to_weights(files.source.file.tensors))
