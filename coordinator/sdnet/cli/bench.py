"""`sdnet bench`: how fast a worker is, and where its time goes."""

from __future__ import annotations

import argparse
import json
import logging
from collections.abc import Iterator
from typing import Any

from sdnet.bench import measure
from sdnet.cli import flags
from sdnet.cli.progress import shown_progress
from sdnet.cluster.resolver import PlaceResolver
from sdnet.context import Context
from sdnet.families import Model, families, load_model
from sdnet.options import MIN_SIDE, OptionError, Options, values
from sdnet.pipeline.sizes import is_taken
from sdnet.remote import Roster, WorkerClient
from sdnet_proto.errors import Flag, SdnetError
from sdnet_proto.reports import LoadOptions
from sdnet_proto.sizes import format_size

log = logging.getLogger(__name__)

OPERATIONS_SHOWN = 8
_FAMILIES = {name: family for family in families() for name in family.synthetic_names}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("bare_place", nargs="?", metavar="PLACE", help="a worker or a device (default: this machine's best device)")
    add("--place", "--device", metavar="PLACE", help="the same as PLACE")
    add(
        "-m",
        "--model",
        choices=[*_FAMILIES, "demo"],
        default="sd15",
        help="the architecture to measure (default: sd15)",
    )
    add("--size", metavar="N", help="the picture's side (default: the model's own, 512 for sd15)")
    add("--runs", type=int, metavar="N", help="timed runs of each part (default: 2 to 50, for about 3 s)")
    add("--type", default="auto", metavar="TYPE", help="as for generate")
    add("--conv-direct", default="auto", metavar="MODES", help="as for generate")
    add("--flash-attn", default="auto", metavar="MODES", help="as for generate")
    add("--json", action="store_true", help="print every figure as JSON, with no name or address in it")
    flags.add_cluster_flags(parser)


def _choose(roster: Roster, place: str | None, addresses: tuple[str, ...]) -> WorkerClient:
    if place is None and len(addresses) > 1:
        raise SdnetError("bench measures one worker at a time", usage="name it, as in `sdnet bench HOST:PORT`")
    if place is None and addresses:
        return roster.connect(addresses[0])
    if place is None:
        return roster.local("auto")
    # A kind of device may also match other machines' workers, but means this machine's first.
    return min(PlaceResolver(roster).resolve(place), key=lambda worker: not worker.same_host)


def _model(name: str, asked: Options) -> Model:
    if name == "demo":
        return load_model("demo", quantise=asked.quantise)
    return _FAMILIES[name].synthetic(name, asked.quantise)


def run(args: argparse.Namespace) -> int:
    if args.runs is not None and args.runs < 1:
        raise OptionError(f"--runs must be 1 or more, not {args.runs}")
    try:
        asked = Options(
            width=args.size, height=args.size, type=args.type, conv_direct=args.conv_direct, flash_attn=args.flash_attn
        )
    except OptionError as error:
        cause = (Flag("size") if part == Flag("width") else part for part in error.problem.cause)
        raise OptionError(*cause, remedy=error.problem.remedy, usage=error.problem.usage) from None
    options = LoadOptions(asked.compute_type, values.per_module(asked.conv_direct), values.per_module(asked.flash_attn))
    model = _model(args.model, asked)
    size = asked.width or model.defaults.size
    if not is_taken([size], model.defaults.multiple):
        raise OptionError(
            f"--size must be a multiple of {model.defaults.multiple} from {MIN_SIDE} up for {args.model}, not {size}"
        )
    settings = flags.cluster_settings(args)
    place = args.place or args.bare_place
    with Roster(**settings, discover=place is not None) as roster, shown_progress() as progress:
        worker = _choose(roster, place, settings["addresses"])
        log.info("measuring %s; the first time, it also probes its kernels", worker.name)
        report = measure(worker, model, size, options, runs=args.runs, context=Context(progress))
    print(json.dumps(report) if args.json else "\n".join(_lines(report)))
    if "error" in report["step"] and "error" in report["decode"]:
        raise SdnetError(f"nothing fits on {worker.name}", usage="try a smaller --size")
    return 0


def _time(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    decimals = 1 if seconds >= 0.01 else 2
    return f"{seconds * 1000:.{decimals}f} ms"


def _rate(flops: float) -> str:
    return f"{flops / 1e12:.2f} TFLOP/s" if flops >= 1e12 else f"{flops / 1e9:.1f} GFLOP/s"


def _lines(report: dict[str, Any]) -> Iterator[str]:
    device = report["device"]
    peak = report["peak_flops_per_second"]
    size = report["size"]
    yield f"{device['name']} ({device['kind']}, {device['driver']}), {report['model']} at {size}x{size}"
    duty = f", at duty {report['duty']:g}" if report["duty"] < 1 else ""
    yield f"measured peak {_rate(peak)}: its best kernel in {report['rates']['dtype']}{duty}"
    for name in ("step", "decode"):
        part = report[name]
        yield ""
        if "error" in part:
            yield f"{name}: {part['error']}"
            continue
        rate = part["flops_per_second"]
        yield f"{name}: {_time(part['seconds'])} in {part['dtype']}, {_rate(rate)}, {rate / peak:.0%} of the peak"
        yield (
            f"  {_time(part['round_trip_seconds'])} with the round trip, {_time(part['first_seconds'])} the first "
            f"time, {format_size(part['peak_bytes'])} of memory"
        )
        yield from (f"  to fit: {measure}" for measure in part["measures"])
        total = sum(each["seconds"] for each in part["operations"]) or 1
        yield f"  {'share':>5} {'time':>10} {'count':>5} {'rate':>14}  operation (kernel)"
        for each in part["operations"][:OPERATIONS_SHOWN]:
            speed = _rate(each["flops"] / each["seconds"]) if each["flops"] and each["seconds"] else ""
            figures = f"{each['seconds'] / total:>5.0%} {_time(each['seconds']):>10} {each['count']:>5} {speed:>14}"
            yield f"  {figures}  {each['description']} ({each['variant']})"
