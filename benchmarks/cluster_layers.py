"""Workers that pool their memory, and a batch that keeps all their layers busy. Needs root.

    cluster_layers.py pool --workers 3 --max-memory 2600M -- --diffusion-model z.gguf --llm ... --vae ... --type f32
    cluster_layers.py batch -- --diffusion-model klein.safetensors --llm ... --vae ... -b 8

What follows `--` is read as by `sdnet generate`. `pool` names no place and no method, starts with empty caches, and
compares with the picture of one worker that has no limit. `batch` needs a quiet machine.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from typing import Any

from cabled import CabledWorker, fill, on_cables, workers_on

from sdnet import Events, Options, Pipeline
from sdnet.cli import flags
from sdnet.runs import graph_of
from support import netns
from support.pixels import psnr
from support.workers import start_workers


def pool(hosts: list[netns.Host], key: str, cabled: list[CabledWorker], options: Options) -> list[str]:
    with start_workers(*workers_on(hosts, key, cabled)) as workers, Pipeline([w.address for w in workers]) as pipeline:
        result = pipeline.generate(options)
        runs = pipeline.prepare(options).tasks[0].workload.runs_of("unet")
        sizes = {digest: w.stored_bytes for _, run in runs for digest, w in graph_of(run.blueprint).stored.items()}
        held = {worker.name: sum(map(sizes.get, worker.held(sizes))) for worker in pipeline.cluster.roster.workers()}
    with Pipeline(discover=False) as pipeline:
        alone = pipeline.generate(options, place="cpu")

    report: dict[str, Any] = result.statistics
    lines = [f"{psnr(result.image, alone.image):.1f} dB against one worker; {report['plan']}; {report['splits']}"]
    for name, used in sorted(report["workers"].items()):
        memory = f"peak {used['peak_bytes'] >> 20} of {used['budget_bytes'] >> 20} MiB"
        share = held[name] / sum(sizes.values())
        measures = "; ".join(used["measures"]) or "none"
        lines.append(f"{name}: was sent {share:.1%} of the denoiser; {memory}; {used['types']}; measures: {measures}")
    return lines


class _SamplingStart(Events):
    began = 0.0

    def sampling(self, *_: int) -> None:
        self.began = self.began or time.perf_counter()


def batch(hosts: list[netns.Host], key: str, cabled: list[CabledWorker], options: Options, cache: str) -> list[str]:
    """One worker draws the batch before and after the two, since a machine's speed drifts."""
    workers = workers_on(hosts, key, cabled, cache)
    one, two = replace(options, place="a"), replace(options, place="a+b", split="layers")
    with start_workers(*workers), Pipeline([worker.address for worker in workers]) as pipeline:
        for each in (one, two):
            pipeline.generate(replace(each, steps=1, batch_count=3 if each is two else 1))
        seconds, results = [], []
        for each in (one, two, one):
            results.append(pipeline.generate(each, clock := _SamplingStart()))
            seconds.append((results[-1].seconds, time.perf_counter() - clock.began))
    report = results[1].statistics
    lines = [f"{report['splits']}; {report['workers']['a']['types']}; {report['bytes_sent'] / 1e6:.0f} MB sent"]
    for what, (before, together, after) in zip(("whole", "after the text"), zip(*seconds, strict=True), strict=True):
        gain = (before + after) / 2 / together
        lines.append(f"{what}: one worker {before:.1f} s and {after:.1f} s, two {together:.1f} s, {gain:.2f}x")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("row", choices=("pool", "batch"))
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--max-memory", default="")
    parser.add_argument("--cache", help="for batch, a folder to keep the workers' weights in")
    parser.add_argument("words", nargs="+")
    args = parser.parse_args()
    picture = argparse.ArgumentParser()
    flags.add_picture_flags(picture)
    options = flags.read_options(picture.parse_args(args.words))
    with tempfile.TemporaryDirectory() as cache:
        if args.row == "pool":
            cabled = [CabledWorker(memory=args.max_memory, one_core=False)] * args.workers
            lines = on_cables("cluster_layers", "pool", cabled, options)
        else:
            fill(args.cache or cache, options)
            lines = on_cables("cluster_layers", "batch", [CabledWorker(100)] * 2, options, args.cache or cache)
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
