"""`sdnet plan`: where `generate` would run each module with the same flags, and why."""

from __future__ import annotations

import argparse
import json

from sdnet.cli import flags
from sdnet.cli.progress import shown_progress
from sdnet.cli.table import table
from sdnet.pipeline import Pipeline
from sdnet.planning import Plan
from sdnet.planning.place import by_public_name
from sdnet.planning.reasons import format_seconds
from sdnet.planning.splits import held_in_words, splits_report
from sdnet_proto.sizes import format_size
from sdnet_proto.wire import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_picture_flags(parser)
    flags.add_cluster_flags(parser, keeps_warm=True)
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    # These are accepted and ignored, so that any generate command can be planned as it stands.
    for ignored in ("-o --output", "--trace", "--preview", "--preview-path", "--preview-interval"):
        parser.add_argument(*ignored.split(), help=argparse.SUPPRESS)


def _describe(plan: Plan, devices: dict[str, str]) -> str:
    if not plan.placement:
        return "\n".join(map(printable, plan.reasons))
    rows = [("WORKER", "DEVICE", "MODULES", "PEAK MEMORY")]
    for worker in dict.fromkeys(name for holders in plan.placement.values() for name in holders):
        own = [held_in_words(module, names, worker) for module, names in plan.placement.items() if worker in names]
        rows.append((worker, devices.get(worker, ""), ", ".join(own), format_size(plan.memory.get(worker, 0))))
    if plan.seconds is None:
        time = "No time can be predicted, since a module may not fit."
    else:
        names = {"waiting": "uploading and loading"}
        stages = ", ".join(f"{names.get(name, name)} {format_seconds(t)}" for name, t in plan.stages.items() if t)
        time = f"Predicted time: {format_seconds(plan.seconds)} ({stages})"
    return "\n".join([table(rows), "", time, "", *(f"- {printable(reason)}" for reason in plan.reasons)])


def run(args: argparse.Namespace) -> int:
    options = flags.read_options(args).sized_by(dict(args.given))
    with shown_progress() as progress, Pipeline(**flags.cluster_settings(args)) as pipeline:
        plan = pipeline.plan(options, progress)
        devices = {each.name: f"{each.device.name} ({each.device.kind})" for each in pipeline.cluster.roster.workers()}
    if args.json:
        workers = {name: {"predicted_peak_bytes": size} for name, size in plan.memory.items()}
        report = {"seconds": plan.seconds, "stages": plan.stages, "workers": workers, "reasons": plan.reasons}
        print(json.dumps({"plan": by_public_name(plan.placement), "splits": splits_report(plan.placement), **report}))
    else:
        print(_describe(plan, devices))
    return 0
