"""Puts a plan into words: why each module is where it is, and why a worker was left out."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from sdnet.planning.device import UNFIT_SECONDS
from sdnet.planning.forecast import Forecast, Forecaster
from sdnet.planning.parts import main_run
from sdnet.planning.splits import (
    GUIDANCE,
    LAYERS,
    PATCHES,
    PICTURES,
    TOKENS,
    ModuleSplit,
    Placement,
    WorkerNames,
    method_of,
    parts_in_words,
    transfer_in_words,
    workers_of,
)
from sdnet_proto.sizes import format_size

WORKERS_EXPLAINED = 6
_HOW = {
    "": "whole",
    GUIDANCE: "in guidance halves",
    **{method: f"by {method}" for method in (LAYERS, TOKENS, PATCHES, PICTURES)},
}


def format_seconds(seconds: float) -> str:
    if seconds >= 100:
        return f"{seconds:,.0f} s"
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"


def explain(
    forecaster: Forecaster, placement: Placement, pinned: Collection[str], rivals: Sequence[Placement]
) -> Iterator[str]:
    """`pinned` are the modules that the user placed. `rivals` are the best placements by the other methods."""
    explainer = _PlanExplainer(forecaster, placement, pinned, rivals)
    yield from map(explainer.module, placement)
    yield from explainer.other_methods()
    yield from explainer.memory()
    yield from explainer.uploads()
    yield from explainer.workers_left_out()


class _PlanExplainer:
    def __init__(
        self, forecaster: Forecaster, placement: Placement, pinned: Collection[str], rivals: Sequence[Placement]
    ) -> None:
        self._forecaster = forecaster
        self._placement = placement
        self._pinned = pinned
        self._rivals = rivals
        self._chosen = forecaster(placement)
        self._denoiser, *self._companions = forecaster.workload.stepping  # The companions are such as ControlNets.
        self._used = list(workers_of(placement))
        idle = [device for device in forecaster.devices.values() if device.name not in self._used]
        idle.sort(key=lambda device: -device.speed.conv_flops * device.share)
        self._unused = [device.name for device in idle]

    def module(self, module: str) -> str:
        """Say where the module is, and what the best other worker would cost."""
        workers = self._placement[module]
        where = f"{module} on {'+'.join(workers)}"
        is_split = isinstance(workers, ModuleSplit)
        others = [name for name in self._used + self._unused[:2] if (name,) != workers]
        if module in self._pinned or not others:
            how = self._how_divided(module) if is_split else ""
            why = "as placed" if module in self._pinned else "the only worker"
            return f"{where}: {how}{why}"

        if is_split or module not in self._companions:
            how = self._how_divided(module)
        elif workers == self._placement[self._denoiser]:
            how = f"beside {self._denoiser}, so its outputs do not travel; "
        else:
            how = f"overlaps {self._denoiser}; "
        forecasts = {name: self._moved(module, (name,)) for name in others}
        other = min(forecasts, key=lambda name: forecasts[name].seconds)
        return f"{where}: {how}on {other} {_compared(forecasts[other], self._chosen)}"

    def other_methods(self) -> Iterator[str]:
        for rival in self._rivals:
            workers = rival[self._denoiser]
            if len(workers) > 1 or self._denoiser in self._pinned:
                comparison = _compared(self._forecaster(rival), self._chosen)
                yield f"{self._denoiser} {_HOW[method_of(workers)]} on {'+'.join(workers)}: {comparison}"

    def memory(self) -> Iterator[str]:
        for (worker, module), fit in self._chosen.fits.items():
            budget = format_size(self._forecaster.devices[worker].budget_bytes)
            if not fit.fits:
                yield f"{module} may not fit on {worker}: it needs about {format_size(fit.peak_bytes)} of {budget}"
            elif fit.tiled:
                yield f"{module} will probably run in tiles, to fit in the {budget} of {worker}"
            elif fit.streamed_bytes:
                streamed = format_size(fit.streamed_bytes)
                yield f"{module} streams about {streamed} at each run, to fit in {worker}'s {budget}"

    def uploads(self) -> Iterator[str]:
        for name in self._used:
            if size := int(self._chosen.uploads.get(name, 0)):
                seconds = self._forecaster.devices[name].transfer_seconds(size)
                yield f"{name} needs {format_size(size)} of weights first: {format_seconds(seconds)}"

    def workers_left_out(self) -> Iterator[str]:
        """Say why a worker is unused, or does less than it could once it had the weights."""
        free = [module for module in self._placement if module not in self._pinned]
        if not free:
            return
        for name in [*self._used, *self._unused[:WORKERS_EXPLAINED]]:
            forecasts = self._roles(name, free)
            role, forecast = min(forecasts.items(), key=lambda pair: pair[1].warm_seconds)
            if forecast.warm_seconds < 0.9 * self._chosen.warm_seconds:
                state = "does less" if name in self._used else "is left out"
                yield (
                    f"{name} {state} until it has the weights: --place {role} "
                    f"takes {format_seconds(forecast.seconds)} once, and then {format_seconds(forecast.warm_seconds)}"
                )
            elif name not in self._used:
                role, forecast = min(forecasts.items(), key=lambda pair: pair[1].seconds)
                yield f"{name} is left out: at best, as {role}, {_compared(forecast, self._chosen)}"
        if len(self._unused) > WORKERS_EXPLAINED:
            yield f"{len(self._unused) - WORKERS_EXPLAINED} slower workers are left out too"

    def _roles(self, name: str, free: Sequence[str]) -> dict[str, Forecast]:
        """Forecast each way to use the worker. The keys are what the user would type after `--place`."""
        denoiser = self._denoiser
        roles: list[tuple[str, WorkerNames]] = [(module, (name,)) for module in free]
        if denoiser in free and self._forecaster.workload.guided and name not in self._placement[denoiser]:
            roles.append((denoiser, (self._placement[denoiser][0], name)))
        forecasts = {f"{module}={'+'.join(workers)}": self._moved(module, workers) for module, workers in roles}
        for rival in self._rivals:
            workers = rival[denoiser]
            method = method_of(workers)
            if method in (LAYERS, TOKENS, PATCHES) and name in workers and name not in self._used:
                forecasts[f"{denoiser}={'+'.join(workers)} --split {method}"] = self._forecaster(rival)
        return forecasts

    def _moved(self, module: str, workers: WorkerNames) -> Forecast:
        """Forecast the module on other workers. The denoiser takes along the unpinned modules that are beside it."""
        placement = {**self._placement, module: workers}
        if module == self._denoiser:
            for name in self._companions:
                if name not in self._pinned and self._placement[name] == self._placement[module]:
                    placement[name] = workers
        return self._forecaster(placement)

    def _how_divided(self, module: str) -> str:
        """Return the start of a reason, or an empty string if one worker has the whole module."""
        forecaster = self._forecaster
        workers = self._placement[module]
        method = method_of(workers)
        if method == GUIDANCE:
            return "one guidance half on each; "
        if method == PICTURES:
            return "each takes whole pictures of the batch; "
        if not isinstance(workers, ModuleSplit):
            return ""
        parts = ", ".join(f"{name} has {part}" for name, part in parts_in_words(workers).items())
        if method == LAYERS and not any(forecaster.holds(forecaster.devices[name], module) for name in workers):
            size = format_size(forecaster.cost(*main_run(forecaster.workload, module)).weight_bytes(2))
            return f"by layers, since none of them holds its {size} ({parts}); "
        sending = "" if method == LAYERS else f", sending {transfer_in_words(workers)}"
        return f"{_HOW[method]} ({parts}){sending}; "


def _compared(other: Forecast, chosen: Forecast) -> str:
    extra = other.seconds - chosen.seconds
    if extra >= UNFIT_SECONDS / 2:
        return "it would not fit"
    if extra < 0.001:
        return "it would save too little to matter"
    return f"it would take {format_seconds(extra)} longer"
