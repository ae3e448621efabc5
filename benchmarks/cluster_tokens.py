"""A transformer's step by tokens, beside the same step on one worker. Needs root and a quiet machine.

Every worker has one thread. The cases take turns, since a machine's speed drifts, and ratios are taken in each turn.
"""

import argparse
import tempfile
import time
from contextlib import ExitStack
from typing import Any

import numpy as np
from cabled import CabledWorker, fill, on_cables, options_of, parser_for, steps_alone, workers_on

from sdnet import Pipeline
from sdnet.cluster import ClusterReport, PlanRequest, parse_place
from sdnet.context import Context, Traffic
from sdnet.planning.sequence_parallel import tokens_of
from sdnet.runs import Phase, graph_of
from support import invented, netns
from support.workers import start_workers

CLUSTERS = {"equal": [1, 1], "unequal": [1, 0.5], "four": [0.4] * 4}  # the workers' duties
WARM_UP = 2  # steps: the first loads, and the next shows whether the shares are far off


def plain_bytes(phase: Phase, item_bytes: int) -> float:
    """What one link would carry in a step, both ways, if keys and values travelled in the workers' own type."""
    return item_bytes * sum(each.elements for each in tokens_of(graph_of(phase.runs[0].blueprint)).rounds)


def measure(hosts: list[netns.Host], key: str, cabled: list[CabledWorker], args: argparse.Namespace) -> dict[str, Any]:
    workers = workers_on(hosts, key, cabled, args.cache)
    with start_workers(*workers), Pipeline([worker.address for worker in workers]) as pipeline, ExitStack() as stack:
        workload, phase = steps_alone(pipeline, options_of(args), WARM_UP + args.steps)
        names = [worker.name for worker in workers]
        inputs = invented.inputs_for(phase)
        alone = [names[cabled.index(setup)] for setup in dict.fromkeys(cabled)]
        sessions = {}
        seconds: dict[str, list[float]] = {}
        requests = {
            group: PlanRequest(workload, parse_place(f"a,unet={group}", split="tokens" if "+" in group else "auto"))
            for group in (*alone, "+".join(names))
        }
        # Nothing has run yet, so the forecasts rest on the workers' measured rates alone.
        plans = [pipeline.cluster.planner.forecast(request, Context()) for request in requests.values()]
        for group, request in requests.items():
            sessions[group] = session = stack.enter_context(pipeline.cluster.open_session(request))
            for _ in range(WARM_UP if "+" in group else 1):
                session.run(phase, inputs, "job")
        for _ in range(args.steps):
            for group, session in sessions.items():
                moved_before = sum(hosts[0].bytes_moved())
                began = time.perf_counter()
                session.run(phase, inputs, "job")
                seconds.setdefault(group, []).append(time.perf_counter() - began)
        # The split by tokens ran last, so these describe it.
        moved = sum(hosts[0].bytes_moved()) - moved_before
        collected = ClusterReport()
        collected.add(session, replica=None)
        report = collected.statistics(Traffic())
    return {
        "seconds": list(seconds.values()),
        "forecasts": [plan.stages["sampling"] / phase.calls for plan in plans],
        "sends": report["splits"]["unet"]["sends"],
        "plain_bytes": plain_bytes(phase, 4 if report["workers"]["a"]["types"]["unet"] == "f32" else 2),
        "parts": report["splits"]["unet"]["parts"],
        "type": report["workers"]["a"]["types"]["unet"],
        "bytes": moved,
    }


def main() -> None:
    parser = parser_for(__doc__, CLUSTERS, side=512)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--megabits", type=int, default=1000)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as cache:
        args.cache = args.cache or cache
        fill(args.cache, options_of(args))
        for name in args.clusters:
            cabled = [CabledWorker(args.megabits, duty) for duty in CLUSTERS[name]]
            found = on_cables("cluster_tokens", "measure", cabled, args)
            *alone, together = np.array(found["seconds"])
            gains = alone[0] / together
            summed = sum(1 / each for each in alone) * len(cabled) / len(alone)
            print(
                f"{name}, in {found['type']}: alone {' and '.join(f'{np.median(each):.2f} s' for each in alone)}; "
                f"together {np.median(together):.2f} s, {np.median(gains):.2f}x the first (from {gains.min():.2f} to "
                f"{gains.max():.2f}) and {np.median(1 / together / summed):.0%} of the summed speeds; "
                f"forecasts {' and '.join(f'{each:.2f} s' for each in found['forecasts'])}; {found['sends']}: "
                f"{found['bytes'] / 1e6:.0f} MB a step on its link against {found['plain_bytes'] / 1e6:.0f} unrounded; "
                f"{', '.join(found['parts'].values())}",
                flush=True,
            )


if __name__ == "__main__":
    main()
