"""Makes one call of a phase that is cut by layers or by tokens. Each part is followed by a thread of its own."""

from __future__ import annotations

import time
from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from functools import partial

from sdnet.cluster.parallel import all_or_none
from sdnet.cluster.relay import Finished, inputs_of, job_of, summed
from sdnet.cluster.warm import WarmGraph
from sdnet.context import Context
from sdnet.planning.cuts import Part
from sdnet.planning.layers import is_carried
from sdnet.remote import Outputs, ShareRun
from sdnet.runs import Arrays
from sdnet_proto.wire import Message


def run_layers(
    parts: Sequence[tuple[Part, WarmGraph]], inputs: Arrays, job: Hashable, context: Context
) -> list[Finished]:
    """A part starts only when all its inputs are here, so till then its worker serves other halves and pictures."""
    results: list[Future[Outputs]] = [Future() for _ in parts]

    def run(index: int) -> Finished:
        (part, warm), result = parts[index], results[index]
        try:
            given = inputs_of(part, warm, inputs)
            for name, op in warm.graph.inputs.items():
                terms = [
                    (source, outputs.result()[name])
                    for (source, theirs), outputs in zip(parts, results, strict=True)
                    if name in theirs.graph.outputs and supplies(source, part, name)
                ]
                given |= {name: summed(part, op.dims, terms)} if terms else {}
            half = bool(part.feeds) or any(other.follows(part) for other, _ in parts)
            sent = time.perf_counter()
            result.set_result(warm.remote.run(given, job_of(part, job), half=half, context=context))
        except BaseException as error:
            result.set_exception(error)
            raise
        return Finished(part, warm, sent, result.result())

    return all_or_none(run, range(len(parts)), context.cancellation.cancel)


def supplies(source: Part, part: Part, name: str) -> bool:
    return part.follows(source) if is_carried(name, source.runs[0].module) else source in part.sources


def run_shares(
    parts: Sequence[tuple[Part, WarmGraph]], inputs: Arrays, job: Hashable, context: Context
) -> list[Finished]:
    sent = time.perf_counter()
    with ExitStack() as stack:
        runs = [
            stack.enter_context(closing(ShareRun(warm.remote, inputs_of(part, warm, inputs), job, context)))
            for part, warm in parts
        ]

        def pass_on(frame: Message) -> None:
            for run in runs:
                run.offer(frame)

        results = all_or_none(partial(ShareRun.result, on_sent=pass_on), runs, context.cancellation.cancel)
    return [Finished(part, warm, sent, outputs) for (part, warm), outputs in zip(parts, results, strict=True)]
