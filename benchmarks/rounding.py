#!/usr/bin/env python3
"""Measures what 8-bit products cost in accuracy and gain in speed, for each kind of quantised layer.

    rounding.py pictures               whole pictures of the trained demo model
    rounding.py states                 the hidden states of SmolLM2, which is downloaded
    rounding.py step sd15.safetensors  one step of a Stable Diffusion file
    rounding.py speed cpu sd15         one step of a full-size UNet with random Q4_0 weights, on a device

The first three compute in f32 with torch, and round the inputs of the chosen layers as the kernels do: to int8, with a
scale for each 32 values. So they can also judge the layers and types that no kernel rounds for. `speed` runs the real
kernels. All four ignore the marks that the networks have, and set their own.
"""

from __future__ import annotations

import argparse
import re
import sys
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import gguf
import numpy as np
import torch
from PIL import Image

from sdnet.families import Canvas, Moment, Prompts, load_model
from sdnet.families.binding import hashed_weights
from sdnet.families.dit import encoder
from sdnet.families.sd.synthetic import synthetic_model
from sdnet.files.sources import open_part
from sdnet.networks.qwen3 import Qwen3
from sdnet.runs import graph_of
from sdnet_kernels.devices import open_backend
from sdnet_kernels.engine import Engine
from sdnet_proto.evaluate import evaluate, local_bytes
from sdnet_proto.graph import Graph
from sdnet_proto.ops import Conv2d
from sdnet_proto.quants import can_hold
from sdnet_proto.weights import Weight, from_array, stored
from support.torch_oracle import apply

LANGUAGE_MODEL, STATES = "HuggingFaceTB/SmolLM2-135M-Instruct", (3, 12, 20, 29)
SENTENCE = (
    "A lighthouse at dusk on a rocky coast, with a hand-painted sign that says OPEN, gulls overhead and a red boat."
)
PROMPTS = (
    "a red house in a meadow at sunset",
    "a white lighthouse by the sea at night",
    "a blue balloon over the desert by day",
    "a green tree in the snow in the morning",
)
OUTLINE = Path(__file__).resolve().parents[1] / "docs" / "demo-outline.png"
STEPS, GUIDANCE = 20, 7

# The kinds of layer in a UNet or a ControlNet, as patterns for the names of their weights.
ATTENTION, FEED_FORWARD = r"attn1\.|attn2\.to_(q|out)|proj_(in|out)", r"\.ff\."
KINDS = {
    "attention": ATTENTION,
    "feed-forward": FEED_FORWARD,
    "attention and feed-forward": f"{ATTENTION}|{FEED_FORWARD}",
    "the text's keys and values": r"attn2\.to_[kv]",
    "shortcuts": "conv_shortcut",
    "time projections": "time_emb_proj",
}

Arrays = Mapping[str, np.ndarray]
Runner = Callable[[Graph, Arrays], Arrays]


def layers_of(weights: Mapping[str, Weight], pattern: str = "") -> set[Weight]:
    """The quantised matrices whose names match."""
    return {weight for name, weight in weights.items() if weight.quant and re.search(pattern, name)}


@cache
def _expanded(weight: Weight) -> torch.Tensor:
    return torch.tensor(evaluate(weight).floats())


def _in_8_bits(x: torch.Tensor) -> torch.Tensor:
    runs = x.unflatten(-1, (-1, 32))
    scales = runs.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
    return ((runs / scales).round() * scales).flatten(-2)


def in_torch(rounded: Collection[Weight] = ()) -> Runner:
    """Runs graphs in f32, and rounds the input of each layer whose matrix is in `rounded`."""

    def run(graph: Graph, inputs: Arrays) -> Arrays:
        values: list[torch.Tensor] = []
        for node in graph.nodes:
            operands = [values[source] for source in node.inputs]
            if node.weights and node.weights[0] in rounded:
                operands[0] = _in_8_bits(operands[0])
            if operands:
                values.append(apply(node.op, operands, [_expanded(weight) for weight in node.weights]))
            else:
                values.append(torch.tensor(np.asarray(inputs[node.op.name], np.float32)))
        return {name: values[position].numpy() for name, position in graph.outputs.items()}

    return run


def decibels(got: np.ndarray, exact: np.ndarray) -> float:
    """The ratio of signal to error."""
    return float(20 * np.log10(np.linalg.norm(exact) / np.linalg.norm(got - exact)))


def psnr(got: np.ndarray, exact: np.ndarray) -> float:
    """The mean over some pictures whose values go from -1 to 1."""
    return float(np.mean(10 * np.log10(4 / np.square(got - exact).mean((1, 2, 3)))))


def draw(model: Any, run: Runner, controlnet: Any = None) -> np.ndarray:
    """A picture for each prompt, with Euler's method. With a ControlNet they all follow the outline of a house."""
    size, noise = model.defaults.size, model.noise
    cells = model.latent.cells((size, size))
    sigmas = [*map(float, noise.evenly(STEPS)), 0.0]
    hint = np.asarray(Image.open(OUTLINE).convert("RGB").resize((size, size)), np.float32)[None] / 255
    pictures = []
    for seed, prompt in enumerate(PROMPTS):
        text = model.parse(Prompts(prompt, ""))
        encoded = model.encode(text, lambda phase, inputs: run(graph_of(phase.runs[0].blueprint), inputs))
        job = model.condition(encoded, Canvas(size, size, [hint]))
        denoiser, *feeding = model.step(text, *cells, {0: controlnet} if controlnet else {})
        x = sigmas[0] * np.random.default_rng(seed).standard_normal((1, *cells, model.latent.channels), np.float32)
        for sigma, target in pairwise(sigmas):
            inputs = {**job, **model.step_inputs(x, Moment(sigma, target, {0: 1.0}))}
            for each in feeding:
                inputs |= run(graph_of(each.blueprint), inputs)
            negative, positive = run(graph_of(denoiser.blueprint), inputs)["y"]
            guided = negative + GUIDANCE * (positive - negative)
            x = x + (x - noise.denoised(x, guided[None], sigma)) * (target - sigma) / sigma
        pictures.append(run(graph_of(model.latent.decoder.given(*cells)), {"x": x})["y"].clip(-1, 1))
    return np.concatenate(pictures)


def quantised_controlnet(net: Any, dtype: str) -> Any:
    """`--type` leaves a ControlNet as it is, so this quantises the layers that it would choose in a UNet."""
    weights = dict(net.weights)
    for name, weight in net.weights.items():
        if can_hold(dtype, weight.shape) and re.search(r"(resnets|attentions)\.", name):
            values = evaluate(weight).floats().reshape(weight.shape[:2])
            data = gguf.quantize(values, gguf.GGMLQuantizationType[dtype.upper()]).tobytes()
            weights[name] = stored(from_array(np.frombuffer(data, np.uint8)).digest, dtype, weight.shape, data)
    return replace(net, weights=weights)


def report(
    title: str,
    compute: Callable[[Runner], np.ndarray],
    exact: np.ndarray,
    kinds: Mapping[str, set[Weight]],
    measure: Callable[[np.ndarray, np.ndarray], float],
) -> None:
    unrounded = compute(in_torch())
    print(f"{title}: the weights alone leave {measure(unrounded, exact):.1f} dB", flush=True)
    for kind, layers in kinds.items():
        rounded = compute(in_torch(layers))
        added, total = measure(rounded, unrounded), measure(rounded, exact)
        print(f"  {kind}: {added:.1f} dB against the same weights, {total:.1f} against unquantised ones", flush=True)
    _expanded.cache_clear()


def pictures(args: argparse.Namespace) -> None:
    plain = load_model("demo")
    plain_net = plain.load_controlnet("demo")
    exact, controlled = draw(plain, in_torch()), draw(plain, in_torch(), plain_net)
    for dtype in args.types:
        model = load_model("demo", quantise=dtype)
        kinds = {kind: layers_of(model.unet.weights, pattern) for kind, pattern in KINDS.items()}
        kinds["text encoder"] = layers_of(model.text_encoders[0].weights)
        report(f"pictures at {dtype}", lambda run, model=model: draw(model, run), exact, kinds, psnr)
        net = quantised_controlnet(plain_net, dtype)
        kinds = {"attention and feed-forward": layers_of(net.weights, KINDS["attention and feed-forward"])}
        report(f"only the ControlNet at {dtype}", lambda run, net=net: draw(plain, run, net), controlled, kinds, psnr)


def states(args: argparse.Namespace) -> None:
    import transformers

    part = encoder.encoder_part(open_part(LANGUAGE_MODEL, "text encoder", "text_encoder"))
    config = replace(encoder.encoder_config(part, 1e6), layers=STATES[-1])
    tokens = transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL)(SENTENCE).input_ids
    places = np.arange(len(tokens))[None, :, None].repeat(3, 2)

    def network(dtype: str) -> Qwen3:
        [weights] = hashed_weights([encoder.bind_encoder(part, config).quantised(dtype)])
        return Qwen3(config, weights, part.tensors[encoder.TABLE])

    def compute(net: Qwen3, run: Runner) -> np.ndarray:
        """The first token is left out, because its outliers would hide the errors of the others."""
        graph = encoder.text_graph(net, STATES, 1, len(tokens))
        given = encoder.text_inputs(net, [len(tokens)], net.embed(tokens)[None], places)
        return run(graph, given)["text"][:, 1:].astype(np.float32)

    exact = compute(network(""), in_torch())
    for dtype in args.types:
        net = network(dtype)
        kinds = {"all layers": layers_of(net.weights)}
        report(f"SmolLM2 at {dtype}", lambda run, net=net: compute(net, run), exact, kinds, decibels)


def step_of(model: Any, size: int) -> tuple[Graph, Arrays]:
    """A guided step, and random inputs for it."""
    [run] = model.step(model.parse(Prompts("", "")), *model.latent.cells((size, size)), {})
    graph, rng = graph_of(run.blueprint), np.random.default_rng(0)
    return graph, {name: rng.standard_normal(op.dims, np.float32) for name, op in graph.inputs.items()}


def step(args: argparse.Namespace) -> None:
    exact = in_torch()(*step_of(load_model(args.model), args.size))["y"]
    _expanded.cache_clear()
    for dtype in args.types:
        model = load_model(args.model, quantise=dtype)
        kinds = {kind: layers_of(model.unet.weights, pattern) for kind, pattern in KINDS.items()}
        report(
            f"a step at {dtype}", lambda run, model=model: run(*step_of(model, args.size))["y"], exact, kinds, decibels
        )


def marked(graph: Graph, layers: Collection[Weight]) -> Graph:
    """The same graph, in which just these layers may round their inputs to 8 bits."""
    nodes = []
    for node in graph.nodes:
        if isinstance(node.op, Conv2d):
            eight_bit = "coarse" if node.weights[0] in layers else "never"
            node = replace(node, op=replace(node.op, eight_bit=eight_bit))
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def speed(args: argparse.Namespace) -> None:
    model = synthetic_model(args.model, "q4_0")
    graph, inputs = step_of(model, args.size or model.defaults.size)
    graphs = {"no layers": marked(graph, ())}
    for kind in ("attention", "feed-forward", "attention and feed-forward"):
        graphs[kind] = marked(graph, layers_of(model.unet.weights, KINDS[kind]))
    backend = open_backend(args.device, args.threads)
    engine = Engine(backend)
    clock = time.process_time if args.cpu_time else time.perf_counter
    seconds: dict[str, list[float]] = {kind: [] for kind in graphs}
    for _ in range(args.rounds):  # The graphs take turns, so that a busy moment slows them all.
        for kind, each in graphs.items():
            began = clock()
            engine.run(each, local_bytes, None, inputs, "job")
            seconds[kind].append(clock() - began)
    print(f"{args.model} on {backend.device.name} in {engine.load(graphs['no layers'], local_bytes).dtype}")
    for kind, times in seconds.items():
        print(f"  {kind}: {1000 * min(times):.1f} ms, {min(times) / min(seconds['no layers']):.3f} of the time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    subparsers = parser.add_subparsers(required=True)
    commands = {}
    for function in (pictures, states, step, speed):
        commands[function] = subparsers.add_parser(function.__name__)
        commands[function].set_defaults(function=function)
    for function in (pictures, states, step):
        commands[function].add_argument("--types", nargs="+", default=["q4_0", "q8_0"])
    commands[step].add_argument("model")
    commands[step].add_argument("--size", type=int, default=256)
    commands[speed].add_argument("device")
    commands[speed].add_argument("model", choices=["sd15", "sd2", "sdxl"])
    commands[speed].add_argument("--size", type=int)
    commands[speed].add_argument("--threads", type=int)
    commands[speed].add_argument("--rounds", type=int, default=8, help="the first three load and record each graph")
    commands[speed].add_argument("--cpu-time", action="store_true", help="for a processor that has other work")
    args = parser.parse_args()
    args.function(args)


if __name__ == "__main__":
    main()
