"""A picture's steps by patches on slow links, beside the same steps on one worker. Needs root and a quiet machine.

Every worker has one thread, and those by patches start with empty caches. The single worker also encodes the text, and
the picture is not decoded, since the encoder and the VAE would dwarf a denoiser of few blocks. The single worker's
steps are timed before and after those by patches, since a machine's speed drifts.
"""

import tempfile
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from cabled import CabledWorker, fill, on_cables, options_of, parser_for, workers_on

from sdnet import Cancellation, Cancelled, Events, Options, Pipeline
from sdnet.planning.splits import parts_in_words, transfer_in_words
from support import netns
from support.workers import start_workers

CLUSTERS = {"two": [1, 1], "four": [0.4] * 4}  # the workers' duties


class StepTimes(Events):
    """Stops the picture after some steps."""

    def __init__(self, steps: int) -> None:
        self.seconds: list[float] = []
        self.stop = Cancellation()
        self._steps = steps

    def planned(self, plan: Any) -> None:
        self.plan = plan

    def step(self, step: Any) -> None:
        self.seconds.append(step.seconds)
        if step.done == self._steps:
            self.stop.cancel()


def timed(pipeline: Pipeline, options: Options, steps: int) -> StepTimes:
    times = StepTimes(steps)
    with suppress(Cancelled):
        pipeline.generate(options, times, cancellation=times.stop)
    return times


def measure(hosts: list[netns.Host], key: str, cabled: list[CabledWorker], options: Options, cache: str) -> Any:
    *group, _ = workers_on(hosts, key, cabled)
    single = workers_on(hosts, key, cabled, cache)[-1]
    alone = replace(options, place=single.name, patches=None)
    together = replace(options, place=f"{single.name},unet={'+'.join(each.name for each in group)}", split="patches")
    with start_workers(*group, single) as workers, Pipeline([worker.address for worker in workers]) as pipeline:
        # Nothing has run yet, so the forecasts rest on the workers' measured rates alone.
        forecasts = [pipeline.plan(each).stages["sampling"] for each in (alone, together)]
        filled = pipeline.prepare(together).options
        timed(pipeline, replace(together, steps=2, patches=filled.patches, exact_steps=1), 2)
        before = timed(pipeline, alone, 2).seconds[1:]
        moved_before = sum(hosts[1].bytes_moved())
        times = timed(pipeline, together, options.steps)
        moved = sum(hosts[1].bytes_moved()) - moved_before
        first, *after = timed(pipeline, alone, 2).seconds
        held = {worker.name: worker.status().cache_bytes for worker in pipeline.cluster.roster.workers()}
    split = times.plan.placement["unet"]
    return {
        "alone": [first, *before, *after],
        "seconds": times.seconds,
        "forecasts": forecasts,
        "how": f"{filled.patches} patches, {filled.exact_steps} exact, sending {transfer_in_words(split)}",
        "parts": [f"{part} ({held[name] / 1e6:.0f} MB)" for name, part in parts_in_words(split).items()],
        "bytes": moved,
    }


def main() -> None:
    parser = parser_for(__doc__, CLUSTERS, side=512)
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--patches", type=int)
    parser.add_argument("--exact-steps", type=int)
    parser.add_argument("--megabits", type=int, default=100)
    parser.add_argument("--shared", action="store_true", help="all links are one medium of that rate, as on Wi-Fi")
    args = parser.parse_args()
    options = replace(options_of(args), steps=args.steps, patches=args.patches, exact_steps=args.exact_steps)

    with tempfile.TemporaryDirectory() as cache:
        fill(args.cache or cache, replace(options, patches=None))
        for name in args.clusters:
            duties = CLUSTERS[name]
            link = CabledWorker(args.megabits, round_trip=0.006, shared=args.shared)
            cabled = [link._replace(duty=duty) for duty in (*duties, duties[0])]
            found = on_cables("cluster_patches", "measure", cabled, options, args.cache or cache)
            first, *later = found["alone"]  # A first step also embeds the text.
            alone = first + np.mean(later) * (args.steps - 1)
            together = sum(found["seconds"])
            print(
                f"{name}: {alone / together:.2f}x, {together:.1f} s against {alone:.1f} s alone; forecasts "
                f"{found['forecasts'][1]:.1f} s and {found['forecasts'][0]:.1f} s\n    {found['how']}; "
                f"{found['bytes'] / args.steps / 1e6:.1f} MB a step on the second link; {', '.join(found['parts'])}\n"
                f"    steps: {np.round(found['seconds'], 2).tolist()}; alone: {np.round(found['alone'], 2).tolist()}",
                flush=True,
            )


if __name__ == "__main__":
    main()
