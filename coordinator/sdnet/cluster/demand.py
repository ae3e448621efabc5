"""From a workload to the graphs that it will run, and to their costs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from sdnet.cluster.cost import Cost, cost_of
from sdnet.cluster.forecast import Demand, Halves, Steps
from sdnet.cluster.graphs import Autoencoder, Recipe, Step, Text, graph_of, step_recipes
from sdnet.cluster.layout import Placement, lay_out
from sdnet.cluster.place import controlnet_name
from sdnet.cluster.tiling import smaller_tile
from sdnet.cluster.workload import Workload
from sdnet_proto.weights import Weight


class Stretch(NamedTuple):
    """Calls of the UNet with the same ControlNets acting."""

    calls: int
    bare: Step
    active: tuple[int, ...]


def _stretches(workload: Workload) -> Iterator[Stretch]:
    """Only the number of each ControlNet's calls is known, so all are taken to start at the first step."""
    model = workload.model
    tokens = workload.chunks * model.text_encoders[0].config.positions
    for one in workload.passes:
        bare = Step(model.unet, one.height // model.downscale, one.width // model.downscale, 1 + one.guided, tokens)
        ends = one.control_calls or (one.calls,) * len(workload.controlnets)
        done = 0
        for end in sorted({one.calls, *(min(end, one.calls) for end in ends)} - {0}):
            yield Stretch(end - done, bare, tuple(index for index, last in enumerate(ends) if last >= end))
            done = end


def _texts(workload: Workload) -> list[Text]:
    prompts = 1 + any(one.guided for one in workload.passes)
    return [Text(net, prompts * workload.chunks, workload.clip_skip) for net in workload.model.text_encoders]


def _autoencoders(workload: Workload, decoding: bool, tiling: bool) -> list[Autoencoder]:
    model, recipes = workload.model, []
    for width, height in workload.decoded_sizes if decoding else workload.encodes:
        rows, columns = height // model.downscale, width // model.downscale
        if tiling and (tile := smaller_tile(rows, columns)):
            rows, columns = min(rows, tile), min(columns, tile)
        recipes.append(Autoencoder.of(model, decoding, rows, columns))
    return recipes


def itinerary(workload: Workload, placement: Placement) -> list[tuple[str, Recipe]]:
    """The graphs of one picture with their workers, in the order they are needed."""
    clip, vae = placement["clip"][0], placement["vae"][0]
    stops: list[tuple[str, Recipe]] = [(clip, recipe) for recipe in _texts(workload)]
    stops += [(vae, recipe) for recipe in _autoencoders(workload, False, workload.vae_tiling)]
    for _, bare, active in _stretches(workload):
        layout = lay_out(placement, active, bare.batch == 2)
        workers = [part.worker for part in (*layout.controls, *layout.unets)]
        stops += zip(workers, step_recipes(bare, layout, workload.controlnets), strict=True)
    stops += [(vae, recipe) for recipe in _autoencoders(workload, True, workload.vae_tiling)]
    return list(dict.fromkeys(stops))


@lru_cache(512)
def recipe_cost(recipe: Recipe) -> Cost:
    return cost_of(graph_of(recipe), int(recipe.stage), tiles=isinstance(recipe, Autoencoder))


def _control(workload: Workload, bare: Step, index: int) -> Step:
    return replace(bare, controlnets=((index, workload.controlnets[index]),), predicts=False)


def demand_of(workload: Workload) -> Demand:
    def halves(recipe: Step) -> Halves:
        return Halves(recipe_cost(recipe), recipe_cost(replace(recipe, batch=1)))

    steps = tuple(
        Steps(calls, bare.batch == 2, halves(bare), {i: halves(_control(workload, bare, i)) for i in active})
        for calls, bare, active in _stretches(workload)
    )
    encodes, decodes = (tuple(map(recipe_cost, _autoencoders(workload, decoding, False))) for decoding in (False, True))
    texts = tuple(map(recipe_cost, _texts(workload)))
    return Demand(texts, encodes, steps, decodes, len(workload.controlnets), workload.pictures)


def module_recipes(workload: Workload) -> dict[str, list[Recipe]]:
    """For each module, graphs that use all the weights it needs."""
    recipes: dict[str, list[Recipe]] = {module: [] for module in workload.modules}
    recipes["clip"] += _texts(workload)
    recipes["vae"] += _autoencoders(workload, False, False)[:1] + _autoencoders(workload, True, False)[:1]
    for _, bare, active in _stretches(workload):
        recipes["unet"] = [bare]
        for index in active:
            recipes[controlnet_name(index)] = [_control(workload, bare, index)]
    return recipes


def stored_weights(recipes: list[Recipe]) -> dict[str, Weight]:
    return {digest: weight for recipe in recipes for digest, weight in graph_of(recipe).stored.items()}
