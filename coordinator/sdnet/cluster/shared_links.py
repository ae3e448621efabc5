"""Measures what the workers on other machines share: the coordinator's own link, or one half-duplex medium (Wi-Fi)."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

from sdnet.planning.device import DeviceProfile
from sdnet.remote import WorkerClient
from sdnet.threads import side_by_side
from sdnet_proto.sizes import MIB
from sdnet_proto.wire import FRAME_BYTES

TRIAL_SECONDS = 0.15  # for each link, in a trial of all at once
SOLO_SECONDS = 0.04  # These trials follow one another, so they are shorter.
TRIAL_BYTES = 8 * MIB
TRIED_WORKERS = 8  # Only the fastest links are tried.
ECHO_LAG_BYTES = FRAME_BYTES // 4  # A worker echoes a message of padding only when it is whole.
# With four messages, there and back takes 1.25 times one way on a cable, and twice one way on a shared medium.
LEAST_SOLO_BYTES = 4 * ECHO_LAG_BYTES
HALF_DUPLEX_SLOWDOWN = 1.65
CLEAR_MARGIN = 0.25  # A result that is nearer to that is tried again.
MOST_ROUNDS = 4
SLOWEST_TRIED = 0.5e6  # bytes a second. A slower link would take too long, and is taken for a weak Wi-Fi.


class _SoloTrial(NamedTuple):
    """What a worker's link does while the others are silent."""

    bytes_per_second: float
    is_half_duplex: bool


_solo_trials: WeakKeyDictionary[WorkerClient, _SoloTrial] = WeakKeyDictionary()
_joint_rates: WeakKeyDictionary[WorkerClient, tuple[list[str], float]] = WeakKeyDictionary()
_turn = threading.Lock()


def with_shared_links(workers: Sequence[WorkerClient], devices: Mapping[str, DeviceProfile]) -> list[DeviceProfile]:
    """Return these workers' profiles with the rate that each shares. Those on Wi-Fi and on cables are two groups."""
    fastest = sorted(workers, key=lambda worker: (-devices[worker.name].link_bytes_per_second, worker.instance))
    profiles = []
    with _turn:
        trials = {worker: _solo_trial(worker) for worker in fastest[:TRIED_WORKERS]}
        for shares_medium in (False, True):
            tried = [worker for worker, trial in trials.items() if trial.is_half_duplex == shares_medium]
            if not tried:
                continue
            rate = _joint_rate(tried, shares_medium)
            # The links that were not tried are taken to be like the slowest that was.
            untried = fastest[TRIED_WORKERS:] if fastest[len(trials) - 1] in tried else []
            for worker in (*tried, *untried):
                device = replace(devices[worker.name], hub_bytes_per_second=rate, shares_medium=shares_medium)
                if shares_medium and worker in trials:  # Its earlier rate was measured beside the others' traffic.
                    device = replace(device, link_bytes_per_second=trials[worker].bytes_per_second)
                profiles.append(device)
    return profiles


def _solo_trial(worker: WorkerClient) -> _SoloTrial:
    if worker not in _solo_trials:
        _solo_trials[worker] = _try_alone(worker)
    return _solo_trials[worker]


def _try_alone(worker: WorkerClient) -> _SoloTrial:
    link = worker.link()
    if link.bytes_per_second < SLOWEST_TRIED:
        return _SoloTrial(link.bytes_per_second, True)
    size = min(max(int(SOLO_SECONDS * link.bytes_per_second), LEAST_SOLO_BYTES), TRIAL_BYTES)

    def seconds(echo: bool) -> float:
        whole = worker.time_padding(size, echo)
        return max(whole - link.round_trip_seconds, whole / 2)

    # Another program can only make a time longer, so the shortest counts. The first round also opens TCP's windows.
    one_way = both_ways = math.inf
    for finished in range(1, MOST_ROUNDS + 1):
        one_way = min(one_way, seconds(echo=False))
        both_ways = min(both_ways, seconds(echo=True))
        if finished > 1 and abs(both_ways / one_way - HALF_DUPLEX_SLOWDOWN) > CLEAR_MARGIN:
            break
    return _SoloTrial(size / one_way, both_ways > HALF_DUPLEX_SLOWDOWN * one_way)


def _joint_rate(workers: Sequence[WorkerClient], shares_medium: bool) -> float:
    """Return what these workers' links carry together: both ways on a shared medium, and each way on cables."""
    if len(workers) == 1:
        return _solo_trials[workers[0]].bytes_per_second if shares_medium else math.inf
    owner = min(workers, key=lambda worker: worker.instance)
    names = sorted(worker.instance for worker in workers)
    if _joint_rates.get(owner, ([], 0.0))[0] != names:
        if shares_medium:  # They take turns, so each gets a part of the time.
            rates = {worker: _solo_trials[worker].bytes_per_second / len(workers) for worker in workers}
        else:
            rates = {worker: worker.link().bytes_per_second for worker in workers}
        sizes = {worker: min(int(TRIAL_SECONDS * rate), TRIAL_BYTES) for worker, rate in rates.items()}
        seconds = math.inf
        for _ in range(2):
            began = time.perf_counter()
            side_by_side(lambda worker: worker.time_padding(sizes[worker], echo=True), workers)
            seconds = min(seconds, time.perf_counter() - began)
        # A medium carries every byte twice. On cables, only the echo's lag adds to the time of one way.
        carried = sum(size + (size if shares_medium else min(size, ECHO_LAG_BYTES)) for size in sizes.values())
        _joint_rates[owner] = names, carried / seconds
    return _joint_rates[owner][1]
