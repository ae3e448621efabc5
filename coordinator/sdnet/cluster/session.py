"""One picture, or one batch of them, on the cluster."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from sdnet.cluster.crew import Crew
from sdnet.cluster.graphs import Autoencoder, Recipe, Stage, Step, Text, step_recipes
from sdnet.cluster.layout import Part, by_public_name, lay_out
from sdnet.cluster.lookahead import Upcoming, chain_length
from sdnet.cluster.place import controlnet_name
from sdnet.cluster.planner import Plan
from sdnet.cluster.step import Arrays, Relay, RunAhead, acting, part_inputs, step_chain
from sdnet.cluster.tiling import smaller_tile, tiled
from sdnet.cluster.warm import Caller, WarmGraph
from sdnet.cluster.workload import Conditioning, EncodedText
from sdnet.remote import Outputs, RemoteRun, WorkerClient
from sdnet_proto.errors import DoesNotFit
from sdnet_proto.halves import widened


class Session:
    """Arrays are f32 with channels last. A lost worker is replaced inside whichever call meets the loss."""

    def __init__(self, crew: Crew) -> None:
        self._crew, self._workload = crew, crew.request.workload
        self._ran: dict[str, tuple[str, ...]] = {}
        self._ahead = RunAhead()
        self._tilings: dict[tuple[WorkerClient, str], None] = {}

    @property
    def plan(self) -> Plan:
        return self._crew.assignment.plan

    def _run(self, module: str, recipe: Recipe, inputs: Arrays, caller: Caller) -> Outputs:
        graph = self._crew.graph(self._crew.placement[module][0], recipe)
        self._crew.ready([graph], caller)
        sent = time.perf_counter()
        outputs = graph.remote.run(inputs, **caller.keywords)
        self._record(caller, graph, sent, outputs)
        self._ran[module] = (graph.worker.name,)
        return outputs

    def _record(self, caller: Caller, graph: WarmGraph, sent: float, outputs: Outputs) -> None:
        self._crew.timed(graph, outputs.seconds)
        if caller.trace:
            now = time.perf_counter()
            start = min(sent + outputs.queued_seconds, now)
            caller.trace.add(graph.worker.name, "device", graph.name, start, min(start + outputs.seconds, now))

    def encode_text(self, encoder: int, embedded: np.ndarray) -> EncodedText:
        """Run `model.text_encoders[encoder]` on (chunks, 77, channels) of token plus position embeddings."""
        recipe = Text(self._workload.model.text_encoders[encoder], len(embedded), self._workload.clip_skip)
        inputs = {"tokens": embedded.reshape(*embedded.shape[:2], 1, -1)}
        outputs = self._crew.attempt(Stage.TEXT, ["clip"], lambda caller: self._run("clip", recipe, inputs, caller))
        pooled = widened(outputs["pooled"][:, :, 0]) if "pooled" in outputs else None
        return EncodedText(widened(outputs["hidden"][:, :, 0]), pooled)

    def encode_image(self, pixels: np.ndarray) -> np.ndarray:
        """(1, height, width, 3) from -1 to 1, to the mean latent (1, rows, columns, 4) at the UNet's scale."""
        return self._crew.attempt(
            Stage.ENCODE, ["vae"], lambda caller: widened(self._autoencode(pixels, False, caller))
        )

    def decode(self, latent: np.ndarray) -> np.ndarray:
        """(1, rows, columns, 4) at the UNet's scale to (1, height, width, 3) from about -1 to 1. By TAESD if given.

        The pixels may be in f16, which takes longer to widen than to turn into a picture.
        """
        return self._crew.attempt(Stage.DECODE, ["vae"], lambda caller: self._autoencode(latent, True, caller))

    def _autoencode(self, x: np.ndarray, decoding: bool, caller: Caller) -> np.ndarray:
        model, name = self._workload.model, self._crew.placement["vae"][0]
        scales = (1, model.downscale) if decoding else (model.downscale, 1)
        rows, columns = x.shape[1] // scales[0], x.shape[2] // scales[0]

        def run(area: np.ndarray) -> np.ndarray:
            recipe = Autoencoder.of(model, decoding, area.shape[1] // scales[0], area.shape[2] // scales[0])
            y = self._run("vae", recipe, {"x": area}, caller)["y"]
            return y if tile is None else widened(y)

        tile = smaller_tile(rows, columns) if self._workload.vae_tiling else None
        refusal: DoesNotFit | None = None
        while True:
            try:
                if tile is None:
                    return run(x)
                y = tiled(run, x, tile, scales, lambda done, total: caller.events.progress(name, "tiles", done, total))
                break
            except DoesNotFit as error:
                refusal = refusal or error
                if (tile := smaller_tile(min(rows, tile or rows), min(columns, tile or columns))) is None:
                    raise
        measure = f"the VAE {'decodes' if decoding else 'encodes'} in blended tiles of {tile * model.downscale} pixels"
        if (key := (self._crew.assignment.workers[name], measure)) not in self._tilings:
            self._tilings[key] = None
            why = f"since {refusal}" if refusal else "as asked"
            caller.events.decision(name, f"{measure}, {why}", refusal is not None)
        return y

    def predict(
        self,
        x: np.ndarray,
        timestep: float,
        conditioning: Conditioning,
        strengths: Sequence[float] = (),
        upcoming: Upcoming | None = None,
    ) -> np.ndarray:
        """The UNet's raw output (n, rows, columns, 4) for the scaled input (1, rows, columns, 4).

        `strengths` has one entry for each ControlNet, 0 outside its range of steps. With `upcoming`, a fast card works
        ahead, and the next calls that pass the same function must be those that it gave.
        """
        unet, crew = self._workload.model.unet, self._crew
        bare = Step(unet, x.shape[1], x.shape[2], conditioning.text.shape[0], conditioning.text.shape[1])
        active = acting(strengths)
        modules = ["unet", *map(controlnet_name, active)]

        def step(caller: Caller) -> np.ndarray:
            layout = lay_out(crew.placement, active, bare.batch == 2)
            parts = (*layout.controls, *layout.unets)
            recipes = dict(zip(parts, step_recipes(bare, layout, self._workload.controlnets), strict=True))
            graphs = {part: crew.graph(part.worker, recipe) for part, recipe in recipes.items()}
            crew.ready(list(graphs.values()), caller)
            self._ran.update({module: crew.placement[module][: bare.batch] for module in modules})
            sent, first = time.perf_counter(), graphs[parts[0]]
            if outputs := self._ahead.take(first, upcoming, caller.cancel):
                self._record(caller, first, sent, outputs)
                return widened(outputs["y"])

            latent = x if conditioning.inpaint is None else np.concatenate([x, conditioning.inpaint], axis=3)
            shared = {"latent": widened(latent), "time": unet.time_input(timestep)}
            chain = None
            if upcoming and len(parts) == 1 and conditioning.inpaint is None and not first.worker.device.is_cpu:
                chain = step_chain(unet, upcoming(chain_length(first.latest_seconds)))
            runs: dict[Part, RemoteRun] = {}

            def result(part: Part, on_output: Callable[[str, np.ndarray], None] | None = None) -> Outputs:
                crew.addressed, run = graphs[part].worker, runs.pop(part)
                outputs = run.result(on_output)
                self._ahead.keep(run, graphs[part], upcoming)
                self._record(caller, graphs[part], sent, outputs)
                return outputs

            try:
                for part, graph in graphs.items():
                    crew.addressed = graph.worker
                    inputs, job = part_inputs(part, shared, conditioning, strengths), (conditioning, part.half)
                    half = part in layout.controls
                    runs[part] = graph.remote.start(inputs, job, half=half, chain=chain, **caller.keywords)
                relay = Relay(layout.controls, [(part, recipes[part], runs[part]) for part in layout.unets])
                for part in layout.controls:
                    result(part, partial(relay.add, part))
                halves = [result(part)["y"] for part in layout.unets]
            finally:
                for run in runs.values():
                    run.cancel()
            return widened(halves[0] if len(halves) == 1 else np.concatenate(halves))

        prediction = crew.attempt(Stage.SAMPLING, modules, step)
        crew.calls_done += 1
        return prediction

    def cancel(self) -> None:
        """Stop the workers' work, from any thread. The waiting call and all later ones raise `Cancelled`."""
        self._crew.cancel()
        self._ahead.cancel()

    def placement(self) -> dict[str, list[str]]:
        """Where each module last ran."""
        return by_public_name({**self._crew.placement, **self._ran})

    def statistics(self) -> dict[str, Any]:
        """The keys plan, bytes_sent, bytes_received, weight_bytes_sent, failovers and workers of the JSON report."""
        crew = self._crew
        workers = {worker.name: self._describe(worker) for worker in dict.fromkeys(g.worker for g in crew.used)}
        return {
            "plan": self.placement(),
            "bytes_sent": crew.traffic.sent,
            "bytes_received": crew.traffic.received,
            "weight_bytes_sent": crew.traffic.weights_sent,
            "failovers": list(crew.failovers),
            "workers": workers,
        }

    def _describe(self, worker: WorkerClient) -> dict[str, Any]:
        reports = [(graph.name, graph.report) for graph in self._crew.used if graph.worker is worker and graph.report]
        measures = [f"{name}: {measure}" for name, report in reports for measure in report.measures]
        measures += [measure for owner, measure in self._tilings if owner is worker]
        figures = ("peak_bytes", "predicted_peak_bytes", "largest_buffer_bytes", "budget_bytes")
        memory = {figure: getattr(worker.memory, figure, 0) for figure in figures}  # as of its latest reply
        return {
            "kind": worker.device.kind,
            "device": worker.device.name,
            "types": {name: report.dtype for name, report in reports},
            **memory,
            "measures": list(dict.fromkeys(measures)),
            "lost": not worker.alive,
        }

    def close(self) -> None:
        """Cancel what still runs. Graphs stay warm in the cluster."""
        self._ahead.cancel()
        self._crew.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
