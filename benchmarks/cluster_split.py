"""One SD 1.5 picture on two equal CPU workers, each on its own core: how much quicker a step gets, and its bytes.

Needs root and a quiet machine. The workers and the coordinator are in network namespaces, on rate-limited links.
The model is full size, with weights that the workers make up.
"""

import argparse
import os
import statistics
import sys
import time
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))


from sdnet.cluster import Cluster, PlanRequest, parse_place
from sdnet.context import Context
from support import invented
from support.trials import fresh_home, in_namespaces
from support.workers import Worker, start_workers

# The placement, how many ControlNets there are, and the case that it is compared with.
CASES = {
    "one worker": ("a", 0, None),
    "guidance halves": ("a,unet=a+b", 0, "one worker"),
    "ControlNet beside": ("a", 1, None),
    "ControlNet apart": ("a,controlnet=b", 1, "ControlNet beside"),
}


def measure(hosts, key, args):
    workers = []
    for name, host, core in zip("ab", hosts, sorted(os.sched_getaffinity(0)), strict=False):
        host.limit(args.link)
        workers.append(Worker(args.device, name, key, ["-t", 1], host, [core]))

    cases, moved = {}, {}
    seconds = {case: [] for case in CASES}
    with start_workers(*workers), Cluster([worker.address for worker in workers]) as cluster, ExitStack() as stack:
        for case, (place, controls, _) in CASES.items():
            workload = invented.workload(controls, side=args.side, calls=args.steps)
            [(phase, _)] = workload.runs_of("unet")
            step = (phase, invented.inputs_for(phase), case)
            request = PlanRequest(workload, parse_place(place))
            session = stack.enter_context(cluster.open_session(request))
            session.run(*step)  # loads, and sends the text
            forecast = cluster.planner.forecast(request, Context())
            cases[case] = session, step, forecast.stages["sampling"] / args.steps
        for _ in range(args.steps):  # in turns, since a machine's speed drifts
            for case, (session, step, _) in cases.items():
                before = [sum(host.bytes_moved()) for host in hosts]
                start = time.perf_counter()
                session.run(*step)
                seconds[case].append(time.perf_counter() - start)
                moved[case] = max(sum(host.bytes_moved()) - old for host, old in zip(hosts, before, strict=True))
    return {case: (statistics.median(seconds[case]), moved[case], cases[case][2]) for case in CASES}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--side", type=int, default=512)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--link", default="1gbit")
    args = parser.parse_args()
    os.environ.setdefault("SDNET_PROBE_SECONDS", "0")  # every case then has the same kernels
    figures = in_namespaces("cluster_split", "measure", 2, args)
    print(f"{'':<20}{'step':>9}{'speed-up':>10}{'forecast':>10}   on the busiest link, with headers")
    for case, (seconds, moved, forecast) in figures.items():
        base = CASES[case][-1]
        gain = f"{figures[base][0] / seconds:.2f}x" if base else ""
        print(f"{case:<20}{seconds:>7.2f} s{gain:>10}{forecast:>8.2f} s   {moved / 1024:,.0f} KiB a step")


if __name__ == "__main__":
    with fresh_home():  # the workers measure their speed now, not on a busier day
        main()
