"""The time and memory that a placement would take."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from sdnet.cluster.cost import Cost, Device, Fit
from sdnet.cluster.layout import Layout, Part, Placement, lay_out
from sdnet.cluster.lookahead import chain_length
from sdnet.cluster.place import controlnet_name

AFTER_LAST_RESIDUAL = 0.15  # the share of the up path that comes after its last skip connection


class Halves(NamedTuple):
    whole: Cost
    half: Cost  # the same as `whole` without guidance


@dataclass(frozen=True, eq=False)
class Steps:
    """Calls of the UNet that are alike."""

    calls: int
    guided: bool
    unet: Halves
    controlnets: Mapping[int, Halves]  # those that act

    def costs(self, part: Part, with_unet: bool) -> list[Cost]:
        nets = [self.unet] * with_unet + [self.controlnets[index] for index in part.controlnets]
        return [net.whole if part.half is None else net.half for net in nets]


@dataclass(frozen=True, eq=False)
class Demand:
    """A workload as numbers."""

    texts: tuple[Cost, ...]
    encodes: tuple[Cost, ...]
    steps: tuple[Steps, ...]
    decodes: tuple[Cost, ...]
    controlnets: int = 0
    pictures: int = 1

    @cached_property
    def modules(self) -> tuple[str, ...]:
        return ("clip", "unet", "vae", *map(controlnet_name, range(self.controlnets)))

    @cached_property
    def guided(self) -> bool:
        return any(steps.guided for steps in self.steps)

    def after(self, calls: int) -> Demand:
        """Roughly what is left once the UNet has been called so many times."""
        each = sum(steps.calls for steps in self.steps)
        if not calls or self.pictures - calls // max(each, 1) > 1:
            return replace(self, pictures=self.pictures - calls // max(each, 1))
        calls, left = calls - each * (self.pictures - 1), []
        for steps in self.steps:
            if calls < steps.calls:
                left.append(replace(steps, calls=steps.calls - max(calls, 0)))
            calls -= steps.calls
        return replace(self, texts=(), encodes=(), steps=tuple(left), pictures=1)

    def runs(self, module: str) -> list[tuple[int, Cost]]:
        """How often each graph of a module runs for one picture."""
        if module in ("clip", "vae"):
            return [(1, cost) for cost in (self.texts if module == "clip" else self.encodes + self.decodes)]
        if module == "unet":
            return [(steps.calls, steps.unet.whole) for steps in self.steps]
        index = self.modules.index(module) - self.modules.index(controlnet_name(0))
        return [(steps.calls, steps.controlnets[index].whole) for steps in self.steps if index in steps.controlnets]


class Forecast(NamedTuple):
    stages: dict[str, float]  # seconds: waiting for uploads and loads, then text, encode, sampling and decode
    fits: dict[tuple[str, str], Fit]  # by worker and module, the tightest. ControlNets beside a UNet count under it

    @property
    def seconds(self) -> float:
        return sum(self.stages.values())

    @property
    def warm_seconds(self) -> float:
        return self.seconds - self.stages["waiting"]


class Forecaster:
    """Remembers the time of each run, since a search meets the same ones again and again."""

    def __init__(self, demand: Demand, devices: Sequence[Device]) -> None:
        self.demand = demand
        self.devices = {device.name: device for device in devices}
        self._runs: dict[tuple[object, ...], tuple[float, Fit]] = {}

    def __call__(self, placement: Placement) -> Forecast:
        demand, clock = self.demand, _Clock()
        stages = dict.fromkeys(("waiting", "text", "encode", "sampling", "decode"), 0.0)
        fits: dict[tuple[str, str], Fit] = {}

        def note(worker: str, module: str, fit: Fit) -> None:
            fits[worker, module] = max(fit, fits.get((worker, module), fit))

        def alone(stage: str, module: str, costs: Sequence[Cost]) -> None:
            device = self.devices[placement[module][0]]
            for cost in costs:
                seconds, fit = self._run(device, [cost])
                seconds += device.call_seconds(cost.input_bytes + cost.output_bytes)
                note(device.name, module, fit)
                clock.prepare(device, module, cost)
                stages[stage] += clock.compute([device], seconds)

        alone("text", "clip", demand.texts)
        alone("encode", "vae", demand.encodes)
        for steps in demand.steps:
            layout = lay_out(placement, steps.controlnets, steps.guided)
            busy, job_seconds = [], 0.0
            for position, part in enumerate((*layout.unets, *layout.controls)):
                device, with_unet = self.devices[part.worker], position < len(layout.unets)
                costs = steps.costs(part, with_unet)
                modules = ["unet"] * with_unet + [controlnet_name(index) for index in part.controlnets]
                for module, cost in zip(modules, costs, strict=True):
                    clock.prepare(device, module, cost)
                note(part.worker, modules[0], self._run(device, costs)[1])
                busy.append(device)
                job_seconds = max(job_seconds, device.transfer_seconds(max(cost.job_bytes for cost in costs)))
            stages["sampling"] += clock.compute(busy, job_seconds + steps.calls * self._step(steps, layout, busy))
        alone("decode", "vae", demand.decodes)

        stages = {stage: seconds * demand.pictures for stage, seconds in stages.items()}
        stages["waiting"] = clock.waited + (demand.pictures - 1) * self._reloads(fits)
        return Forecast(stages, fits)

    def _run(self, device: Device, costs: Sequence[Cost]) -> tuple[float, Fit]:
        key = (device, *costs)
        if key not in self._runs:
            self._runs[key] = device.run_seconds(costs), device.fit(costs)
        return self._runs[key]

    def _step(self, steps: Steps, layout: Layout, busy: Sequence[Device]) -> float:
        """ControlNets start first. Each UNet runs its down path meanwhile, and takes their residuals as it goes up."""
        if len(busy) == 1 and busy[0].runs_ahead:
            return self._chained_step(busy[0], steps.costs(layout.unets[0], True), steps.calls)
        busy = list(dict.fromkeys(busy))
        free: dict[str, float] = defaultdict(float)
        sources = []  # each ControlNet part, when its residuals start to leave, how long that takes, and their bytes
        for part in layout.controls:
            device, costs = self.devices[part.worker], steps.costs(part, False)
            size = max(cost.output_bytes for cost in costs) * device.item_bytes / 4
            free[part.worker] += self._run(device, costs)[0] * device.crowding(busy) + device.load_seconds(size)
            start = free[part.worker] + device.call_seconds(costs[0].input_bytes)
            sources.append((part, start, device.transfer_seconds(size), size / costs[0].batch))

        finish = 0.0
        for part in layout.unets:
            device, costs = self.devices[part.worker], steps.costs(part, True)
            seconds = self._run(device, costs)[0]
            late = (1 - costs[0].early_share) * min(self._run(device, costs[:1])[0], seconds)
            middle = free[part.worker] + device.transfer_seconds(costs[0].input_bytes)
            middle += (seconds - late) * device.crowding(busy)
            late *= device.crowding([self.devices[other.worker] for other in layout.unets])
            end = middle + late
            for source, start, leaving, half_size in sources:
                if source.feeds(part):
                    size = half_size * costs[0].batch
                    arrived = start + max(leaving, device.transfer_seconds(size))
                    up_path_end = max(max(middle, start) + late, arrived + AFTER_LAST_RESIDUAL * late)
                    end = max(end, up_path_end + device.load_seconds(size))
            finish = max(finish, end + device.call_seconds(costs[0].output_bytes))
        return finish

    def _chained_step(self, device: Device, costs: Sequence[Cost], calls: int) -> float:
        """A chain makes one round trip, and each other result travels during the next step."""
        seconds, cost = self._run(device, costs)[0] * device.crowding([device]), costs[0]
        length = min(chain_length(seconds), max(calls, 1))
        first = seconds + device.call_seconds(cost.input_bytes + cost.output_bytes)
        return (first + (length - 1) * max(seconds, device.transfer_seconds(cost.output_bytes))) / length

    def _reloads(self, fits: Mapping[tuple[str, str], Fit]) -> float:
        """Modules that do not fit together evict each other, at every further picture."""
        if self.demand.pictures == 1:
            return 0.0
        seconds = 0.0
        for worker in {worker for worker, _ in fits}:
            own, device = [fit for (name, _), fit in fits.items() if name == worker], self.devices[worker]
            if resident_bytes(own) > device.budget_bytes:
                seconds += device.load_seconds(sum(fit.weight_bytes - fit.streamed_bytes for fit in own))
        return seconds


def resident_bytes(fits: Sequence[Fit]) -> int:
    """With all these modules loaded, while the hungriest of them runs."""
    return sum(fit.weight_bytes for fit in fits) + max(fit.peak_bytes - fit.weight_bytes for fit in fits)


class _Clock:
    """Each worker uploads and loads its modules in the order they are needed, while other workers compute."""

    def __init__(self) -> None:
        self.now = self.waited = 0.0
        self._link: dict[Device, float] = defaultdict(float)
        self._device: dict[Device, float] = defaultdict(float)
        self._prepared: set[tuple[Device, str]] = set()

    def prepare(self, device: Device, module: str, cost: Cost) -> None:
        if module in device.loaded or (device, module) in self._prepared:
            return
        self._prepared.add((device, module))
        self._link[device] += device.transfer_seconds(device.missing_bytes.get(module, 0))
        start = max(self._device[device], self._link[device])
        self._device[device] = start + device.first_load_seconds(cost)

    def compute(self, devices: Sequence[Device], seconds: float) -> float:
        start = max(self.now, *(self._device[device] for device in devices))
        self.waited += start - self.now
        self.now = start + seconds
        self._device.update(dict.fromkeys(devices, self.now))
        return seconds
