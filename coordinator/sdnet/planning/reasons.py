"""A plan in words: why each module is where it is, and why a worker was left out."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from sdnet.planning.device import UNFIT_SECONDS
from sdnet.planning.forecast import UNSUPPORTED_SECONDS, Forecast, Forecaster
from sdnet.planning.place import Placement
from sdnet_proto.features import upgrade_advice
from sdnet_proto.sizes import format_size

WORKERS_EXPLAINED = 6


def format_seconds(seconds: float) -> str:
    if seconds >= 100:
        return f"{seconds:,.0f} s"
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"


def explain(forecaster: Forecaster, placement: Placement, pinned: Collection[str]) -> Iterator[str]:
    chosen, (denoiser, *helpers) = forecaster(placement), forecaster.workload.stepping
    used = list(dict.fromkeys(name for seats in placement.values() for name in seats))
    idle = [device for device in forecaster.devices.values() if device.name not in used]
    unused = [device.name for device in sorted(idle, key=lambda device: -device.speed.conv_flops * device.share)]

    def moved(module: str, seats: tuple[str, ...]) -> Forecast:
        """The step's other modules go with the denoiser, if they are free and beside it."""
        beside = [name for name in helpers if placement[name] == placement[denoiser]]
        followers = [name for name in beside if module == denoiser and name not in pinned]
        return forecaster({**placement, **dict.fromkeys([module, *followers], seats)})

    for module, seats in placement.items():
        where = f"{module} on {'+'.join(seats)}"
        others: list[tuple[str, ...]] = [(name,) for name in used + unused[:2] if (name,) != seats]
        if module in pinned or not others:
            yield f"{where}: {'as placed' if module in pinned else 'the only worker'}"
            continue
        other, forecast = min(((each, moved(module, each)) for each in others), key=lambda pair: pair[1].seconds)
        how = "one guidance half on each; " if len(seats) == 2 else ""
        if module in helpers:
            beside = seats == placement[denoiser]
            how = f"beside {denoiser}, so its outputs do not travel; " if beside else f"overlaps {denoiser}; "
        yield f"{where}: {how}on {other[0]} {_compared(forecast, chosen)}"

    for device in forecaster.devices.values():
        for module, lacking in device.lacks.items():
            yield f"{device.name} cannot run {module}: it {upgrade_advice(lacking)}"
    for (worker, module), fit in chosen.fits.items():
        budget = format_size(forecaster.devices[worker].budget_bytes)
        if not fit.fits:
            yield f"{module} may not fit on {worker}: it needs about {format_size(fit.peak_bytes)} of {budget}"
        elif fit.tiled:
            yield f"{module} will probably run in tiles, to fit in the {budget} of {worker}"
        elif fit.streamed_bytes:
            yield f"{module} streams about {format_size(fit.streamed_bytes)} at each run, to fit in {worker}'s {budget}"
    for name in used:
        device = forecaster.devices[name]
        size = sum(device.missing_bytes.get(module, 0) for module, seats in placement.items() if name in seats)
        if size:
            yield f"{name} needs {format_size(size)} of weights first: {format_seconds(device.transfer_seconds(size))}"

    free = [module for module in placement if module not in pinned]
    for name in [*used, *unused[:WORKERS_EXPLAINED]] if free else ():
        roles: list[tuple[str, tuple[str, ...]]] = [(module, (name,)) for module in free]
        if denoiser in free and forecaster.workload.guided and name not in placement[denoiser]:
            roles.append((denoiser, (placement[denoiser][0], name)))
        forecasts = {f"{module}={'+'.join(seats)}": moved(module, seats) for module, seats in roles}
        role, forecast = min(forecasts.items(), key=lambda pair: pair[1].warm_seconds)
        if forecast.warm_seconds < 0.9 * chosen.warm_seconds:
            yield (
                f"{name} {'does less' if name in used else 'is left out'} until it has the weights: --place {role} "
                f"takes {format_seconds(forecast.seconds)} once, and then {format_seconds(forecast.warm_seconds)}"
            )
        elif name not in used:
            role, forecast = min(forecasts.items(), key=lambda pair: pair[1].seconds)
            yield f"{name} is left out: at best, as {role}, {_compared(forecast, chosen)}"
    if free and len(unused) > WORKERS_EXPLAINED:
        yield f"{len(unused) - WORKERS_EXPLAINED} slower workers are left out too"


def _compared(other: Forecast, chosen: Forecast) -> str:
    extra = other.seconds - chosen.seconds
    if extra >= UNSUPPORTED_SECONDS / 2:
        return "it needs an upgrade"
    if extra >= UNFIT_SECONDS / 2:
        return "it would not fit"
    if extra < 0.001:
        return "it would save too little to matter"
    return f"it would take {format_seconds(extra)} longer"
