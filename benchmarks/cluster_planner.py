"""The planner against real clusters: its choice beside every other placement, and its forecast beside the clock.

Needs root and a quiet machine. Each cluster is two workers in network namespaces, drawing the demo model.
The first plan knows only the workers' measured rates. The second also knows what the graphs took on them.
"""

import argparse
import os
import random
import statistics
import sys
import timeit
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from sdnet import Control, Options, Pipeline
from sdnet.cluster import PlanRequest, parse_place
from sdnet.context import Context
from sdnet.planning.search import plan
from support.invented import device, workload
from support.trials import edges, fresh_home, in_namespaces
from support.workers import Worker, start_workers

# Each worker's device, core and duty; the links' rate; whether there is a ControlNet.
CLUSTERS = {
    "two equals": ([("opencl", 0, 1), ("opencl", 1, 1)], "1gbit", False),
    "a slow second": ([("opencl", 0, 1), ("opencl", 1, 0.25)], "1gbit", False),
    "one core for both": ([("opencl", 0, 1), ("opencl", 0, 1)], "1gbit", False),
    "torch and OpenCL": ([("cpu", 0, 1), ("opencl", 1, 1)], "1gbit", True),
    "100 Mbit/s": ([("opencl", 0, 1), ("opencl", 1, 0.3)], "100mbit", True),
}
SIDE, STEPS, ROUNDS = 256, 5, 5


def text_of(placement):
    return ",".join(f"{module}={'+'.join(names)}" for module, names in placement.items())


def rivals(controlled):
    """The text encoder takes under 1% of the time, so it stays on the first worker."""
    for unet in ("a", "b", "a+b"):
        yield f"clip=a,unet={unet},vae={unet[0]}" + f",controlnet1={unet}" * controlled
    yield "clip=a,unet=a,vae=b" + ",controlnet1=a" * controlled
    if controlled:
        yield from ("clip=a,unet=a,vae=a,controlnet1=b", "clip=a,unet=b,vae=b,controlnet1=a")


def measure(hosts, key, name):
    kinds, rate, controlled = CLUSTERS[name]
    cores, workers = sorted(os.sched_getaffinity(0)), []
    for letter, host, (kind, core, duty) in zip("ab", hosts, kinds, strict=True):
        host.limit(rate)
        workers.append(Worker(kind, letter, key, ["-t", 1, "--duty", duty], host, [cores[core]]))
    controls = (Control("demo", edges(SIDE)),) * controlled
    options = Options(prompt="a red house", model="demo", width=SIDE, height=SIDE, steps=STEPS, controls=controls)
    with start_workers(*workers), fresh_home():
        addresses = [worker.address for worker in workers]
        with Pipeline(addresses) as pipeline:
            # Warm pictures are what is timed, one after another.
            many = replace(pipeline.prepare(options).tasks[0].workload, pictures=100, steady_state=True)

            def planned(place=""):
                return pipeline.cluster.planner.forecast(PlanRequest(many, parse_place(place)), Context())

            def timed(places, rounds):
                """In turns, since a machine's speed drifts."""
                for place in places:
                    pipeline.generate(options.updated({"steps": 1}), place=place)
                turns = [[pipeline.generate(options, place=place).seconds for place in places] for _ in range(rounds)]
                return dict(zip(places, map(statistics.median, zip(*turns, strict=True)), strict=True))

            def forecast(plan):
                return (plan.seconds - plan.stages["waiting"]) / 100

            plans = [planned()]
            forecasts = {place: [forecast(planned(place))] for place in rivals(controlled)}
            timed(list(rivals(controlled)), 2)
            plans.append(planned())
            for place, each in forecasts.items():
                each.append(forecast(planned(place)))
            rows = [(text_of(each.placement), forecast(each)) for each in plans]
            seconds = timed(list(dict.fromkeys([*rivals(controlled), *(place for place, _ in rows)])), ROUNDS)
            return [(place, forecast, seconds[place]) for place, forecast in rows], seconds, forecasts


def planning_milliseconds(controlnets):
    chance, asked = random.Random(0), workload(controlnets)
    devices = [
        device(
            f"w{i}", chance.uniform(0.2, 4), gib=chance.choice([1, 4, 8]), mbit=chance.choice([100, 1000]), cold=i % 2
        )
        for i in range(64)
    ]
    # The first plan of a workload also builds and counts its graphs.
    return [round(timeit.timeit(lambda: plan(asked, devices), number=1) * 1000) for _ in range(2)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clusters", nargs="*", default=list(CLUSTERS), metavar="CLUSTER", help=", ".join(CLUSTERS))
    names = parser.parse_args().clusters
    os.environ.setdefault("SDNET_PROBE_SECONDS", "0")
    for count in range(3):
        first, again = planning_milliseconds(count)
        print(f"64 invented workers, SD 1.5 with {count} ControlNets: planned in {first} ms, and again in {again} ms")
    print(f"\n{'cluster':<19}{'plan':<8}{'forecast':>9}{'real':>8}{'error':>7}{'over best':>11}  choice")
    for name in names:
        rows, seconds, forecasts = in_namespaces("cluster_planner", "measure", 2, name)
        best = min(seconds.values())
        for which, (place, forecast, real) in zip(("first", "second"), rows, strict=True):
            errors = f"{forecast / real - 1:>+7.0%}{real / best - 1:>+11.0%}"
            print(f"{name:<19}{which:<8}{forecast:>7.2f} s{real:>6.2f} s{errors}  {place}", flush=True)
        for place, (first, second) in forecasts.items():
            print(f"    {place}: {seconds[place]:.2f} s, forecast {first:.2f} and then {second:.2f}", flush=True)


if __name__ == "__main__":
    with fresh_home():  # the workers measure their speed now, not on a busier day
        main()
