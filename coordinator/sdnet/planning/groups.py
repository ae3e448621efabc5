"""Which workers could share a module, and by which methods."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import accumulate

from sdnet.planning.batches import is_crowded
from sdnet.planning.cuts import has_tokens, main_run
from sdnet.planning.device import Device
from sdnet.planning.forecast import Forecaster
from sdnet.planning.layers import blocks_of
from sdnet.planning.sizing import by_layers, by_tokens
from sdnet.planning.splits import GUIDANCE, LAYERS, MOST_WORKERS, PICTURES, TOKENS, Seats, Split
from sdnet.runs import Workload, graph_of
from sdnet_proto.errors import SdnetError

MOST_TRIED = 8  # workers in a group, unless the model needs more
LINK_CLASSES = 4
# Other shares must save this share of the time beyond their uploads, and these seconds, since short timings are noisy.
WORTH_MOVING, WORTH_MOVING_SECONDS = 0.1, 2.0


def methods_for(workload: Workload, module: str) -> list[str]:
    """Those that one picture's module can be divided by."""
    runs = workload.runs_of(module)
    able = {
        GUIDANCE: any(phase.guided for phase, _ in runs),
        LAYERS: bool(runs) and blocks_of(graph_of(main_run(workload, module)[1].blueprint)).count > 1,
        TOKENS: bool(runs) and module == workload.denoiser and all(has_tokens(phase) for phase, _ in runs),
    }
    return [method for method in able if able[method]]


def check_method(workload: Workload, method: str) -> None:
    if method and workload.calls and method not in (able := methods_for(workload, workload.denoiser)):
        why = {
            GUIDANCE: "there is only one half at --cfg-scale 1",
            LAYERS: f"the denoiser of {workload.label} has no blocks to cut between",
            TOKENS: f"the denoiser of {workload.label} is not a transformer",
        }[method]
        raise SdnetError(f"--split {method} cannot be used, since {why}; use --split {' or '.join([*able, 'auto'])}")


class Groups:
    """Of one module. `kept` are the splits of earlier pictures, and `seconds` times one with the rest beside it."""

    def __init__(
        self, forecaster: Forecaster, module: str, kept: Collection[Split], seconds: Callable[[Seats], float]
    ) -> None:
        self._forecaster, self._module, self._kept, self._seconds = forecaster, module, kept, seconds

    def able(self, method: str, names: Sequence[str], forced: bool) -> list[str]:
        """A share of the tokens needs the whole model, which a worker streams only if the user insists."""
        if method != TOKENS:
            return list(names)
        devices = (self._forecaster.devices[name] for name in names)
        return [d.name for d in devices if d.exchanges and (forced or self._forecaster.holds(d, self._module))]

    def split(self, method: str, names: Sequence[str], ordered: bool = False) -> Seats | None:
        """With `ordered`, layers go to the workers in the order given."""
        if method == GUIDANCE:
            return tuple(names) if len(names) == 2 else None
        if method == PICTURES:
            return Split(names) if len(names) <= self._forecaster.workload.pictures else None

        devices = [self._forecaster.devices[name] for name in names]
        same = (each for each in self._kept if each.method == method and set(each) == set(names))
        kept = [each for each in same if not ordered or tuple(each) == tuple(names)]
        if method == TOKENS:  # kept shares were measured
            return kept[0] if kept else by_tokens(self._forecaster, self._module, devices)

        if not ordered:
            devices.sort(key=lambda device: (min(device.held_blocks.get(self._module) or [math.inf]), device.name))
        kept = [Split(each, LAYERS, each.shares, is_crowded(self._forecaster.workload, devices)) for each in kept]
        sized = [*kept, *by_layers(self._forecaster, self._module, devices[: self._blocks])]
        best = sized[0] if sized else None
        for each in sized[1:]:
            assert best
            mends = self._forecaster.streams(self._module, best) and not self._forecaster.streams(self._module, each)
            worth = 0 if mends else max(WORTH_MOVING * self._seconds(best), WORTH_MOVING_SECONDS)
            if self._seconds(best) - self._seconds(each) > worth:
                best = each
        return best

    @property
    def _blocks(self) -> int:
        return blocks_of(graph_of(main_run(self._forecaster.workload, self._module)[1].blueprint)).count

    def best(self, method: str, ranked: Sequence[str]) -> list[Seats]:
        """The two likeliest splits among these workers, of which the best alone come first."""
        devices = [self._forecaster.devices[name] for name in ranked]
        groups = {frozenset(each): each for each in self._groups(method, devices) if len(each) > 1}
        return sorted(filter(None, (self.split(method, each) for each in groups.values())), key=self._seconds)[:2]

    def _groups(self, method: str, devices: Sequence[Device]) -> Iterator[list[str]]:
        names = {device.name for device in devices}
        yield from (list(each) for each in self._kept if each.method == method and names.issuperset(each))
        orders = [devices]
        if method == LAYERS:  # how a worker does alone says little, if it would stream
            cost = self._forecaster.cost(*main_run(self._forecaster.workload, self._module))
            orders = [sorted(devices, key=lambda device: (device.compute_seconds(cost), device.name))]
            orders.append(sorted(orders[0], key=lambda device: -min(device.budget_bytes, device.cache_bytes)))
            yield [device.name for device in orders[0] if device.held_blocks.get(self._module)][:MOST_WORKERS]

        # One slow link holds up a whole group, so groups are also formed without the slowest.
        floors = sorted({math.floor(math.log(device.link_bytes_per_second, 3)) for device in devices})
        for floor in (
            floors[:1] if method == PICTURES else dict.fromkeys([floors[0], *floors[-LINK_CLASSES:]] if floors else ())
        ):
            for order in orders:
                linked = [device for device in order if device.link_bytes_per_second >= 3**floor]
                yield from ([device.name for device in linked[:size]] for size in self._sizes(method, linked))

    def _sizes(self, method: str, devices: Sequence[Device]) -> list[int]:
        if method == GUIDANCE:
            return [2]
        if method == TOKENS:
            return list(range(2, MOST_TRIED + 1))
        pictures = self._forecaster.workload.pictures
        if method == PICTURES:
            return [*range(2, MOST_TRIED + 1), *range(MOST_TRIED, pictures, MOST_TRIED)[:8], pictures]
        weights = self._forecaster.cost(*main_run(self._forecaster.workload, self._module)).weight_bytes(2)
        pooled = accumulate(min(device.budget_bytes, device.cache_bytes) for device in devices)
        least = max(2, 1 + sum(size < weights for size in pooled))
        return [min(size, MOST_WORKERS) for size in (least, least + 1, least + 2, *[MOST_TRIED] * (pictures > 1))]
