"""The planner's way to run a transformer beside every other, on clusters that its costs were not fitted on.

Needs root and a quiet machine. The planner knows only what it measures before a first picture. It also plans for each
cluster without one of its workers, to show what adding that one does.
"""

import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np
from cabled import CabledWorker, fill, on_cables, options_of, parser_for, steps_alone, workers_on

from sdnet import Options, Pipeline
from sdnet.cluster import PlanRequest, parse_place
from sdnet.context import Context
from sdnet.planning.splits import method_of
from support import invented, netns
from support.trials import fresh_home
from support.workers import Worker, start_workers

# The workers and the guidance scale. The names give the links' rates in Mbit/s.
CLUSTERS = {
    "1000": ([CabledWorker(1000), CabledWorker(1000)], 1),
    "400-unequal": ([CabledWorker(400, 0.6), CabledWorker(400)], 1),
    "150": ([CabledWorker(150), CabledWorker(150)], 1),
    "60": ([CabledWorker(60), CabledWorker(60)], 1),
    "20": ([CabledWorker(20, 0.7), CabledWorker(20)], 1),
    "20-guided": ([CabledWorker(20), CabledWorker(20)], 4),
    "700-guided-unequal": ([CabledWorker(700), CabledWorker(700, 0.3)], 4),
    "900-and-a-far-one": ([CabledWorker(900, 0.8), CabledWorker(900), CabledWorker(30, 0.5)], 1),
}
CALLS = 20  # that the planner is told of

Way = tuple[str, str]  # the workers, as in --place, and the method


def planned(workers: list[Worker], options: Options) -> tuple[Way, float]:
    with fresh_home(), Pipeline([worker.address for worker in workers], discover=False) as pipeline:
        workload, _ = steps_alone(pipeline, options, CALLS)
        plan = pipeline.cluster.planner.forecast(PlanRequest(workload), Context())
    names = plan.placement["unet"]
    return ("+".join(sorted(names)), method_of(names) or "auto"), plan.stages["sampling"] / CALLS


def measure(
    hosts: list[netns.Host], key: str, cabled: list[CabledWorker], options: Options, args: Any
) -> dict[str, Any]:
    workers = workers_on(hosts, key, cabled, args.cache)
    names = [worker.name for worker in workers]
    guided = options.cfg_scale > 1
    with start_workers(*workers), ExitStack() as stack:
        choice, forecast = planned(workers, options)
        fewer = [planned(list(some), options)[0] for some in combinations(workers, len(workers) - 1)]
        pairs = ["+".join(pair) for pair in combinations(names, 2)]
        ways = [(name, "auto") for name in names] + [(pair, "guidance") for pair in pairs if guided]
        ways += [(group, "tokens") for group in (*pairs, "+".join(names))] + [(pairs[0], "layers")]
        seconds: dict[Way, list[float]] = {way: [] for way in (*ways, choice, *fewer)}

        pipeline = stack.enter_context(Pipeline([worker.address for worker in workers]))
        workload, phase = steps_alone(pipeline, options, CALLS)
        sessions = {}
        for group, method in seconds:
            request = PlanRequest(workload, parse_place(f"a,unet={group}", split=method))
            sessions[group, method] = stack.enter_context(pipeline.cluster.open_session(request))
        inputs = invented.inputs_for(phase)
        for turn in range(args.steps):  # in turns, since a machine's speed drifts
            for way, session in sessions.items():
                if not turn or min(seconds[way]) < 1.6 * min(map(min, seconds.values())):
                    for _ in range(2):  # the first loads, or rearranges the weights that another way has used
                        began = time.perf_counter()
                        session.run(phase, inputs, "job")
                    seconds[way].append(time.perf_counter() - began)
    medians = {" by ".join(way).removesuffix(" by auto"): np.median(each) for way, each in seconds.items()}
    real = np.median(seconds[choice])
    best = min(medians.values())
    added = max(real / np.median(seconds[way]) for way in fewer)
    return {"choice": choice, "forecast": forecast, "real": real, "best": best, "added": added, "all": medians}


def main() -> None:
    parser = parser_for(__doc__, CLUSTERS, side=256)
    parser.add_argument("--steps", type=int, default=5, help="of each way that comes near the best")
    args = parser.parse_args()
    options = options_of(args)

    with tempfile.TemporaryDirectory() as cache:
        args.cache = args.cache or cache
        fill(args.cache, options)
        for name in args.clusters:
            cabled, scale = CLUSTERS[name]
            found = on_cables("cluster_choice", "measure", cabled, replace(options, cfg_scale=scale), args)
            print(
                f"{name}: chose {' by '.join(found['choice']).removesuffix(' by auto')}, {found['real']:.2f} s a step "
                f"(forecast {found['forecast']:.2f}); {found['real'] / found['best'] - 1:+.0%} over the best, and "
                f"{found['added'] - 1:+.0%} over the best with a worker less\n    "
                + ", ".join(f"{way} {seconds:.2f}" for way, seconds in found["all"].items()),
                flush=True,
            )


if __name__ == "__main__":
    main()
