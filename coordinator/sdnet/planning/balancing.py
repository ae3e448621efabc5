"""Load balancing: how many blocks or tokens each worker of a split gets.

The first shares come from the cost model. `TokenBalancer` then corrects shares of tokens from real steps.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from sdnet.planning.cost import block_costs, cost_of_share
from sdnet.planning.device import DeviceProfile
from sdnet.planning.forecast import Forecaster
from sdnet.planning.parts import in_halves, main_run
from sdnet.planning.patch_parallel import patches_of
from sdnet.planning.pipeline_parallel import blocks_of
from sdnet.planning.sequence_parallel import tokens_of
from sdnet.planning.splits import (
    LAYERS,
    MOST_CALLS_IN_FLIGHT,
    PATCHES,
    TOKENS,
    ModuleSplit,
    Transfer,
    WorkerNames,
    bounds,
)
from sdnet.runs import Workload, graph_of

TOKEN_UNITS = 64  # Shares are in 64ths, so that row counts stay round and few different graphs are built.
ALIKE = 1.15  # Workers with the same kernels get equal shares if their measured speeds are within this factor.
WORKING_MARGIN = 2  # Rough working memory is multiplied by this, since it leaves out the kernels' scratch memory.
WORTH_A_CHANGE = 0.06  # New shares must save this much of a step, in two steps running,
PLAIN_GAIN = 0.2  # or this much in a single step.
CHUNKS = (1, 2, 4)
WORTH_A_TRANSFER = 0.02  # More chunks, or rounded patches, must save this much of a step.
CHANGE_SECONDS = 2.0  # New shares cost this, since their graphs must be planned and bound.


def is_crowded(workload: Workload, devices: Sequence[DeviceProfile]) -> bool:
    """Whether whole steps keep these workers' processors busy in a split by layers.

    If so, steps are not cut into guidance halves. Two halves cost more than the whole, since each reads all weights.
    """
    has_enough_pictures = len(devices) < min(workload.pictures, MOST_CALLS_IN_FLIGHT // 2)
    return workload.guided and (has_enough_pictures or all(device.crowding(devices) >= 2 for device in devices))


def token_shares(rates: Sequence[float]) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in pairwise(bounds(TOKEN_UNITS, rates)))


def split_by_tokens(forecaster: Forecaster, module: str, devices: Sequence[DeviceProfile]) -> ModuleSplit:
    """Choose what travels, and the shares to go with that. More chunks are taken only where they clearly help."""
    workload = forecaster.workload
    graph = graph_of(main_run(workload, module)[1].blueprint)
    best: tuple[float, ModuleSplit] | None = None
    for sends_inputs in (False, True):
        may_pack = workload.may_round and bool(tokens_of(graph, sends_inputs).packable)
        for eight_bit in (False, True) if may_pack else (False,):
            fewer_chunks = math.inf
            for chunks in CHUNKS:
                split = _shared_tokens(forecaster, module, devices, Transfer(eight_bit, sends_inputs, chunks))
                seconds = forecaster.run_seconds(module, split)
                if seconds > (1 - WORTH_A_TRANSFER) * fewer_chunks:
                    break
                fewer_chunks = seconds
                # Fewer bytes also spare the processors that relay them, which the forecast does not count.
                score = seconds * (1 - WORTH_A_TRANSFER * eight_bit)
                if best is None or score < best[0]:
                    best = score, split
    assert best
    return best[1]


def _shared_tokens(
    forecaster: Forecaster, module: str, devices: Sequence[DeviceProfile], transfer: Transfer
) -> ModuleSplit:
    """Share the tokens so that all workers take the same time, allowing for each one's fixed cost."""
    names = [device.name for device in devices]
    phase, run = main_run(forecaster.workload, module)
    whole = forecaster.cost(phase, run)
    seconds = np.array([device.compute_seconds(whole) * device.crowding(devices) for device in devices])
    if len({device.kernels for device in devices}) == 1 and seconds.max() < ALIKE * seconds.min():
        return ModuleSplit(names, TOKENS, token_shares([1] * len(devices)), transfer=transfer)

    one_pass, passes = (cost_of_share(whole, 0, each).work for each in (1, transfer.chunks))
    scales = seconds / [device.by_rates(whole.work) for device in devices]
    divided = seconds - scales * [device.by_rates(one_pass) for device in devices]
    rounds = tokens_of(graph_of(run.blueprint), transfer.sends_inputs).rounds
    repeated = sum(each.repeated_flops for each in rounds) / sum(each.flops + each.repeated_flops for each in rounds)
    fixed = scales * [device.by_rates(passes) for device in devices] + repeated * divided
    rates = 1 / ((1 - repeated) * divided)
    common_seconds = (1 + fixed @ rates) / rates.sum()
    shares = np.maximum((common_seconds - fixed) * rates, 0)
    return ModuleSplit(names, TOKENS, token_shares(list(shares)), transfer=transfer)


def split_by_blocks(
    forecaster: Forecaster, module: str, method: str, names: Sequence[str], shares: Sequence[int]
) -> ModuleSplit:
    """Return the split by layers or by patches with these counts of blocks."""
    workload = forecaster.workload
    if method == LAYERS:
        return ModuleSplit(names, LAYERS, shares, is_crowded(workload, [forecaster.devices[name] for name in names]))
    split = ModuleSplit(names, PATCHES, shares)
    phase, run = main_run(workload, module)
    # A picture whose steps are all exact must stay one worker's.
    if workload.may_round and phase.stale_calls and patches_of(graph_of(run.blueprint)).is_packable:
        packed = split.with_transfer(Transfer(eight_bit=True))
        if forecaster.run_seconds(module, packed) < (1 - WORTH_A_TRANSFER) * forecaster.run_seconds(module, split):
            return packed
    return split


def block_shares(forecaster: Forecaster, module: str, devices: Sequence[DeviceProfile]) -> Iterator[list[int]]:
    """Yield up to three ways to share the blocks, in order of preference.

    The first uses only blocks that the workers hold already. The second makes the slowest worker as quick as it can be,
    which suits a batch and patches. The third makes the sum over the workers least, which suits a single picture.
    """
    tables = _BlockRangeCosts(forecaster, module, is_crowded(forecaster.workload, devices))
    seconds, uploads, excess = (np.array(each) for each in zip(*map(tables.of, devices), strict=True))
    streaming = np.array([device.stream_seconds(each) for device, each in zip(devices, excess, strict=True)])
    resident = np.where(excess > 0, np.inf, seconds)

    held = np.array([tables.sums(tables.lacking(device)) == 0 for device in devices])
    if shares := _cheapest(np.where(held, resident, np.inf), np.maximum):
        yield shares
    for combine in (np.maximum, np.add):
        if shares := _cheapest(resident + uploads, combine) or _cheapest(seconds + uploads + streaming, combine):
            yield shares


def _cheapest(costs: np.ndarray, combine: np.ufunc) -> list[int] | None:
    """Return each worker's count of blocks, one or more, by dynamic programming. It is None if no counts are possible.

    `costs` is indexed by the worker, its first block and its end. `combine` makes the total from the workers' costs.
    """
    best = costs[0, 0]
    starts = []
    for own in costs[1:]:
        # The sum breaks ties, so that the workers that do not set the pace are balanced too.
        totals = combine(best[:, None], own) + 1e-3 * (best[:, None] + own)
        starts.append(totals.argmin(0))
        best = totals.min(0)
    if not np.isfinite(best[-1]):
        return None
    cuts = [len(best) - 1]
    for each in reversed(starts):
        cuts.append(int(each[cuts[-1]]))
    return [stop - start for start, stop in pairwise([0, *reversed(cuts)])]


class _BlockRangeCosts:
    """Makes tables of what each range of a module's blocks would take, indexed by its first block and its end."""

    def __init__(self, forecaster: Forecaster, module: str, crowded: bool) -> None:
        self._forecaster = forecaster
        self._module = module
        workload = forecaster.workload
        phase, run = main_run(workload, module)
        halved = in_halves(phase, run) and not crowded and not phase.patches
        graph = forecaster.graph(run, halved)
        blocks = blocks_of(graph)
        self._whole = forecaster.cost(phase, run, halved)
        self._calls = sum(each.calls for each, _ in workload.runs_of(module)) * workload.pictures * (1 + halved)
        self._costs = block_costs(graph, phase.stage)
        self._crossing = np.array(blocks.crossing())
        self._in_patches = bool(phase.patches)
        kept = (
            patches_of(graph).state_elements(block, block + 1) if phase.patches > 1 else 0
            for block in range(blocks.count)
        )
        self._kept = self.sums(list(kept))
        self._valid = np.triu(np.ones((blocks.count + 1,) * 2, bool), 1)
        working = np.array([0, *(cost.working_elements if cost else 0 for cost in self._costs)])
        self._working = np.maximum.accumulate(np.where(self._valid, working, 0), 1)

    def sums(self, values: Sequence[float]) -> np.ndarray:
        totals = np.concatenate([[0], np.cumsum(values)])
        return totals - totals[:, None]

    def lacking(self, device: DeviceProfile) -> list[float]:
        held = device.held_blocks.get(self._module, ())
        complete = not device.missing_bytes.get(self._module)
        return [float(not complete and index not in held) for index in range(len(self._costs))]

    def of(self, device: DeviceProfile) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return three tables: a call's seconds, the upload's seconds spread over the calls, and the bytes too many."""
        costs = self._costs
        forecaster = self._forecaster
        correction = device.compute_seconds(self._whole) / device.by_rates(self._whole.work)
        seconds = self.sums([correction * device.by_rates(cost.work) if cost else 0 for cost in costs])
        travelling = device.item_bytes * (self._crossing + self._crossing[:, None])
        if not self._in_patches:  # One patch travels while another is computed, so that adds no time.
            seconds += travelling / device.link_bytes_per_second
        stored = self.sums([cost.stored_bytes if cost else 0 for cost in costs])
        uploads = self.sums(forecaster.missing_blocks(device, self._module)) / device.link_bytes_per_second

        needed = self.sums([cost.weight_bytes(2) if cost else 0 for cost in costs])
        needed += device.item_bytes * (
            WORKING_MARGIN * self._working + np.maximum.outer(self._crossing, self._crossing) + self._kept
        )
        excess = np.maximum(needed - forecaster.room(device, self._module), 0)
        is_possible = self._valid & (stored <= device.cache_bytes)
        return np.where(is_possible, seconds, np.inf), uploads / self._calls, excess


class TokenBalancer:
    """Moves tokens between workers as their real speeds show, such as away from a phone that has grown hot."""

    def __init__(self) -> None:
        self._gained_before: ModuleSplit | None = None

    def better(
        self, split: ModuleSplit, busy: Sequence[float], seconds: float, calls: int, may_end: bool
    ) -> WorkerNames | None:
        """Return a better split after a step of `seconds`, or None if no change would pay for itself in `calls` steps.

        `busy` is how long each worker computed. With `may_end`, the result is a single worker if the links cost more
        than the other workers add.
        """
        rates = [share / sum(split.shares) / max(own, 1e-6) for share, own in zip(split.shares, busy, strict=True)]
        shares = token_shares(rates)
        slowest = max(share / sum(shares) / rate for share, rate in zip(shares, rates, strict=True))
        reshared = ModuleSplit(split, TOKENS, shares, transfer=split.transfer)
        choices: dict[WorkerNames, float] = {reshared: slowest + max(seconds - max(busy), 0)}
        if may_end:
            choices[(split[rates.index(max(rates))],)] = 1 / max(rates)

        best = min(choices, key=choices.__getitem__)
        gain = 1 - choices[best] / seconds
        again = self._gained_before == split
        self._gained_before = split if gain > WORTH_A_CHANGE else None
        proven = gain > (WORTH_A_CHANGE if again else PLAIN_GAIN)
        return best if proven and gain * seconds * calls > CHANGE_SECONDS else None
