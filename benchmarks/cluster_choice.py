"""The planner's way to run a transformer beside every other, on clusters that its costs were not fitted on.

Needs root and a quiet machine. The planner knows only what it measures before a first picture. It also plans for each
cluster without one of its workers, to show what adding that one does.
"""

import argparse
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np
from cabled import Seat, fill, on_cables, steps_alone, workers_on

from sdnet import Options, Pipeline
from sdnet.cluster import parse_place
from sdnet.planning.splits import method_of
from support import invented, netns
from support.trials import fresh_home
from support.workers import Worker, start_workers

# The workers, and the guidance scale.
CLUSTERS = {
    "1000": ([Seat(1000), Seat(1000)], 1),
    "400-unequal": ([Seat(400, 0.6), Seat(400)], 1),
    "150": ([Seat(150), Seat(150)], 1),
    "60": ([Seat(60), Seat(60)], 1),
    "20": ([Seat(20, 0.7), Seat(20)], 1),
    "20-guided": ([Seat(20), Seat(20)], 4),
    "700-guided-unequal": ([Seat(700), Seat(700, 0.3)], 4),
    "900-and-a-far-one": ([Seat(900, 0.8), Seat(900), Seat(30, 0.5)], 1),
}
CALLS = 20  # that the planner is told of

Way = tuple[str, str]  # the workers, as in --place, and the method


def planned(workers: list[Worker], options: Options) -> tuple[Way, float]:
    with fresh_home(), Pipeline([worker.address for worker in workers], discover=False) as pipeline:
        plan = pipeline.cluster.plan(steps_alone(pipeline, options, CALLS)[0], parse_place(""))
    seats = plan.placement["unet"]
    return ("+".join(sorted(seats)), method_of(seats) or "auto"), plan.stages["sampling"] / CALLS


def measure(hosts: list[netns.Host], key: str, seats: list[Seat], options: Options, args: Any) -> dict[str, Any]:
    workers = workers_on(hosts, key, seats, args.cache)
    names, guided = [worker.name for worker in workers], options.cfg_scale > 1
    with start_workers(*workers), ExitStack() as stack:
        choice, forecast = planned(workers, options)
        fewer = [planned(list(some), options)[0] for some in combinations(workers, len(workers) - 1)]
        pairs = ["+".join(pair) for pair in combinations(names, 2)]
        ways = [(name, "auto") for name in names] + [(pair, "guidance") for pair in pairs if guided]
        ways += [(group, "tokens") for group in (*pairs, "+".join(names))] + [(pairs[0], "layers")]
        seconds: dict[Way, list[float]] = {way: [] for way in (*ways, choice, *fewer)}

        pipeline = stack.enter_context(Pipeline([worker.address for worker in workers]))
        workload, phase = steps_alone(pipeline, options, CALLS)
        places = {way: parse_place(f"a,unet={way[0]}", split=way[1]) for way in seconds}
        batches = {way: stack.enter_context(pipeline.cluster.begin(workload, places[way])) for way in seconds}
        inputs = invented.inputs_for(phase)
        for turn in range(args.steps):  # in turns, since a machine's speed drifts
            for way, batch in batches.items():
                if not turn or min(seconds[way]) < 1.6 * min(map(min, seconds.values())):
                    for _ in range(2):  # the first loads, or rearranges the weights that another way has used
                        began = time.perf_counter()
                        batch.sessions[0].run(phase, inputs, "job")
                    seconds[way].append(time.perf_counter() - began)
    medians = {" by ".join(way).removesuffix(" by auto"): np.median(each) for way, each in seconds.items()}
    real, best = np.median(seconds[choice]), min(medians.values())
    added = max(real / np.median(seconds[way]) for way in fewer)
    return {"choice": choice, "forecast": forecast, "real": real, "best": best, "added": added, "all": medians}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("denoiser", "llm", "vae"):
        parser.add_argument(name)
    parser.add_argument("--clusters", nargs="+", default=list(CLUSTERS), choices=CLUSTERS, help="named by Mbit/s")
    parser.add_argument("--side", type=int, default=256)
    parser.add_argument("--steps", type=int, default=5, help="of each way that comes near the best")
    parser.add_argument("--cache", help="a folder to keep the workers' weights in")
    args = parser.parse_args()
    options = Options(diffusion_model=args.denoiser, llm=args.llm, vae=args.vae, width=args.side, height=args.side)

    with tempfile.TemporaryDirectory() as cache:
        args.cache = args.cache or cache
        fill(args.cache, options)
        for name in args.clusters:
            seats, scale = CLUSTERS[name]
            found = on_cables("cluster_choice", "measure", seats, replace(options, cfg_scale=scale), args)
            print(
                f"{name}: chose {' by '.join(found['choice']).removesuffix(' by auto')}, {found['real']:.2f} s a step "
                f"(forecast {found['forecast']:.2f}); {found['real'] / found['best'] - 1:+.0%} over the best, and "
                f"{found['added'] - 1:+.0%} over the best with a worker less\n    "
                + ", ".join(f"{way} {seconds:.2f}" for way, seconds in found["all"].items()),
                flush=True,
            )


if __name__ == "__main__":
    main()
