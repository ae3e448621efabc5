"""A plan in words: why each module is where it is, and why a worker was left out."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from sdnet.planning.cuts import main_run
from sdnet.planning.device import UNFIT_SECONDS
from sdnet.planning.forecast import Forecast, Forecaster
from sdnet.planning.place import Placement
from sdnet.planning.splits import GUIDANCE, LAYERS, PICTURES, TOKENS, Seats, Split, method_of, parts_in_words
from sdnet_proto.sizes import format_size

WORKERS_EXPLAINED = 6
_HOW = {"": "whole", GUIDANCE: "in guidance halves", LAYERS: "by layers", TOKENS: "by tokens", PICTURES: "by pictures"}


def format_seconds(seconds: float) -> str:
    if seconds >= 100:
        return f"{seconds:,.0f} s"
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"


def _divided(forecaster: Forecaster, module: str, seats: Seats) -> str:
    """How, as the start of a reason."""
    method, parts = method_of(seats), ", ".join(f"{name} has {part}" for name, part in parts_in_words(seats).items())
    if method == LAYERS and not any(forecaster.holds(forecaster.devices[name], module) for name in seats):
        size = format_size(forecaster.cost(*main_run(forecaster.workload, module)).weight_bytes(2))
        return f"by layers, since none of them holds its {size} ({parts}); "
    if method in (LAYERS, TOKENS):
        return f"{_HOW[method]} ({parts}); "
    return {GUIDANCE: "one guidance half on each; ", PICTURES: "each takes whole pictures of the batch; "}.get(
        method, ""
    )


def explain(
    forecaster: Forecaster, placement: Placement, pinned: Collection[str], rivals: Sequence[Placement]
) -> Iterator[str]:
    """`rivals` are the best placements with the denoiser divided in each other way."""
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
            how = _divided(forecaster, module, seats) if isinstance(seats, Split) else ""
            yield f"{where}: {how}{'as placed' if module in pinned else 'the only worker'}"
            continue
        other, forecast = min(((each, moved(module, each)) for each in others), key=lambda pair: pair[1].seconds)
        how = _divided(forecaster, module, seats)
        if module in helpers and not isinstance(seats, Split):
            beside = seats == placement[denoiser]
            how = f"beside {denoiser}, so its outputs do not travel; " if beside else f"overlaps {denoiser}; "
        yield f"{where}: {how}on {other[0]} {_compared(forecast, chosen)}"

    for rival in rivals:
        seats = rival[denoiser]
        if len(seats) > 1 or denoiser in pinned:
            yield f"{denoiser} {_HOW[method_of(seats)]} on {'+'.join(seats)}: {_compared(forecaster(rival), chosen)}"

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
        if size := int(chosen.uploads.get(name, 0)):
            yield f"{name} needs {format_size(size)} of weights first: {format_seconds(device.transfer_seconds(size))}"

    free = [module for module in placement if module not in pinned]
    for name in [*used, *unused[:WORKERS_EXPLAINED]] if free else ():
        roles: list[tuple[str, tuple[str, ...]]] = [(module, (name,)) for module in free]
        if denoiser in free and forecaster.workload.guided and name not in placement[denoiser]:
            roles.append((denoiser, (placement[denoiser][0], name)))
        forecasts = {f"{module}={'+'.join(seats)}": moved(module, seats) for module, seats in roles}
        for rival in rivals:
            if method_of(seats := rival[denoiser]) in (LAYERS, TOKENS) and name in seats and name not in used:
                forecasts[f"{denoiser}={'+'.join(seats)} --split {method_of(seats)}"] = forecaster(rival)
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
    if extra >= UNFIT_SECONDS / 2:
        return "it would not fit"
    if extra < 0.001:
        return "it would save too little to matter"
    return f"it would take {format_seconds(extra)} longer"
