#!/usr/bin/env python3
"""Whether time and memory grow faster than the work, up to ten times the pixels.

    scaling.py cuda
    scaling.py cpu --sizes 128 256 416

Time is held against the arithmetic, which attention makes grow faster than the pixels. Memory is the measured peak less
the weights, and is held against the pixels. Exits with 1 if either outgrows its measure by more than the tolerance.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
from pathlib import Path

from peers_sdnet import LoadedGraph, graph_of, made_up

from sdnet.remote import Roster, WorkerClient
from sdnet_proto.graph import Graph, per_step

TOLERANCE = 1.15


def measure(worker: WorkerClient, graph: Graph, args: argparse.Namespace) -> dict[str, float]:
    warm = LoadedGraph(worker, graph, args.type)
    worker.reset_peak()  # the probes have had their turn
    seconds = statistics.median(warm.seconds()[0] for _ in range(args.runs))
    memory = worker.status().memory
    weights = memory.held_bytes - warm.remote.load().working_bytes  # with any that an earlier size left behind
    warm.remote.release()
    flops = sum(graph.node_flops(node) for node, each in zip(graph.nodes, per_step(graph.nodes), strict=True) if each)
    return {"flops": flops, "seconds": seconds, "working_bytes": memory.peak_bytes - weights}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", help="cuda, cpu or opencl")
    parser.add_argument("--sizes", type=int, nargs="+", default=[512, 1024, 1664], help="sides, the smallest first")
    parser.add_argument("--family", choices=("sd15", "sd2", "sdxl", "klein", "z-image"), default="sd15")
    parser.add_argument("--weights", default="plain", help="or a quantised type, such as q4_0")
    parser.add_argument("--type", default="auto")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()
    model, report, holds = made_up(args.family, args.weights), {}, True
    with Roster(discover=False, threads=args.threads) as roster:
        for row in ("step", "decode"):
            worker, rows = roster.local(args.device), report.setdefault(row, [])
            for size in args.sizes:
                now = {"size": size, "pixels": size * size} | measure(worker, graph_of(row, model, size), args)
                rows.append(now)
                grown = {figure: now[figure] / rows[0][figure] for figure in now}
                slower, larger = grown["seconds"] / grown["flops"], grown["working_bytes"] / grown["pixels"]
                holds &= (fine := max(slower, larger) <= TOLERANCE)
                print(
                    f"{row:6} {size:4}x{size:<4} pixels {grown['pixels']:5.2f}x, work {grown['flops']:5.2f}x; "
                    f"{now['seconds'] * 1000:9.2f} ms ({grown['seconds']:5.2f}x), "
                    f"{now['working_bytes'] / 2**20:6,.0f} MiB ({grown['working_bytes']:5.2f}x)",
                    "" if fine else "OVER",
                    flush=True,
                )
    if args.json:
        args.json.write_text(json.dumps({"version": 1, "settings": vars(args), "results": report}, default=str))
    return not holds


if __name__ == "__main__":
    sys.exit(main())
