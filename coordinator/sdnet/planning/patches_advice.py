"""Tells the user when a split by patches would be much quicker. It changes the picture, so it is never chosen."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from sdnet.planning.device import DeviceProfile
from sdnet.planning.forecast import Forecaster
from sdnet.planning.parts import has_patches, in_patches
from sdnet.planning.place import Pins
from sdnet.planning.reasons import format_seconds
from sdnet.planning.search import SplitPreferences, plan
from sdnet.planning.splits import PATCHES, Placement, default_exact_steps, default_patches, method_of
from sdnet.runs import Phase, PhaseKind, Workload

WORTH_ADVISING = 1.5


def as_by_default(phase: Phase, named_workers: int) -> Phase:
    """Return the steps as `--split patches` alone would draw them."""
    patches = default_patches(phase.calls, named_workers)
    stale_calls = min(phase.stale_calls, phase.calls - default_exact_steps(phase.calls, patches))
    return in_patches(phase._replace(stale_calls=stale_calls), patches)


def patches_advice(workload: Workload, devices: Sequence[DeviceProfile], pins: Pins, chosen: Placement) -> list[str]:
    """Return a sentence for the plan's reasons, or none. Both ways are timed with the weights in place."""
    steps = [phase for phase in workload.phases if phase.stage == PhaseKind.SAMPLING]
    if workload.in_patches or not any(phase.stale_calls for phase in steps) or not all(map(has_patches, steps)):
        return []
    denoiser = workload.denoiser
    warm = [replace(device, missing_bytes={}, held_blocks={}) for device in devices]

    def best_with(named_workers: int, pins: Pins) -> tuple[Workload, Placement]:
        phases = (as_by_default(phase, named_workers) if phase in steps else phase for phase in workload.phases)
        patched = replace(workload, phases=tuple(phases))
        return patched, plan(patched, warm, pins, SplitPreferences({denoiser: PATCHES})).placement

    workers = best_with(0, pins)[1][denoiser]
    if method_of(workers) != PATCHES:
        return []
    patched, placement = best_with(len(workers), {**pins, denoiser: tuple((name,) for name in workers)})
    seconds = Forecaster(patched, warm)(placement).warm_seconds
    gain = Forecaster(workload, devices)(chosen).warm_seconds / seconds
    if gain < WORTH_ADVISING:
        return []
    return [
        f"--place {denoiser}={'+'.join(workers)} --split patches would be {gain:.1f}x as fast, at "
        f"{format_seconds(seconds)} once the weights are there, but it changes the picture a little"
    ]
