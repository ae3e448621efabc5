#!/usr/bin/env python3
"""What rounding a product's input to 8 bits adds, beside the weights' own rounding, on two models with real weights.

They are SmolLM2, which is downloaded, and the demo model. Their layers are narrower than those that sdnet rounds for,
so this lifts that limit. All else is computed in f32.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import transformers
from peers_sdnet import graph_of as step_of

from sdnet.families import load_model
from sdnet.families.binding import weigh
from sdnet.families.dit import encoder
from sdnet.files.sources import open_part
from sdnet.networks.qwen3 import Qwen3
from sdnet.runs import graph_of
from sdnet_kernels.devices import open_backend
from sdnet_kernels.engine import Engine, fitting
from sdnet_kernels.pytorch.native import products
from sdnet_proto.evaluate import local_bytes
from sdnet_proto.graph import Graph
from sdnet_proto.reports import LoadOptions

NAME, STATES = "HuggingFaceTB/SmolLM2-135M-Instruct", (3, 12, 20, 29)
PROMPT = (
    "A lighthouse at dusk on a rocky coast, with a hand-painted sign that says OPEN, gulls overhead and a red boat."
)

Run = Callable[[Graph, dict[str, np.ndarray]], dict[str, np.ndarray]]


def language_model(run: Run, quantise: str) -> np.ndarray:
    """Without the first token, whose outliers would hide the others' errors."""
    part = encoder.encoder_part(open_part(NAME, "text encoder", "text_encoder"))
    config = replace(encoder.encoder_config(part, 1e6), layers=STATES[-1])
    [weights] = weigh([encoder.bind_encoder(part, config).quantised(quantise)])
    net = Qwen3(config, weights, part.tensors[encoder.TABLE])
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)(PROMPT).input_ids
    text, places = encoder.text_run(net, STATES, 1, len(tokens)), np.arange(len(tokens))[None, :, None].repeat(3, 2)
    states = encoder.states_of(
        lambda _, inputs: run(graph_of(text.blueprint), inputs), text, [len(tokens)], net.embed(tokens)[None], places
    )
    return states[:, 1:]


def demo_step(run: Run, quantise: str) -> np.ndarray:
    model, rng = load_model("demo", quantise=quantise), np.random.default_rng(0)
    graph = step_of("step", model, model.defaults.size)
    [result] = run(
        graph, {name: rng.standard_normal(op.dims, np.float32) for name, op in graph.inputs.items()}
    ).values()
    return result


def decibels(got: np.ndarray, exact: np.ndarray) -> float:
    return float(20 * np.log10(np.linalg.norm(exact) / np.linalg.norm(got - exact)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--types", nargs="+", default=["q4_0", "q5_0", "q8_0"])
    args = parser.parse_args()
    fitting.ROUNDED_WIDTH = products.LEAST_VALUES = 0
    backend = open_backend("cpu")
    backend.preferred_dtypes, backend.probe_seconds = ("f32",), 0
    engine = Engine(backend)

    def in_type(dtype: str) -> Run:
        return lambda graph, inputs: engine.run(graph, local_bytes, LoadOptions(dtype), inputs)

    for name, compute in (("SmolLM2's states", language_model), ("the demo model's step", demo_step)):
        exact = compute(in_type("f32"), "")
        for quantise in args.types:
            own, rounded = (compute(in_type(dtype), quantise) for dtype in ("f32", "auto"))
            added = "not rounded" if np.array_equal(own, rounded) else f"{decibels(rounded, own):.1f} dB"
            print(f"{name} at {quantise}: the weights {decibels(own, exact):.1f} dB, the inputs {added}", flush=True)


if __name__ == "__main__":
    main()
