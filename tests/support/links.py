"""Runs inside a network namespace, and says what the survey makes of the links to real workers."""

from contextlib import ExitStack

from sdnet import Options, Pipeline
from sdnet.context import Context
from support.invented import MBIT
from support.workers import Worker, start_workers


def surveyed(hosts, key):
    """The links of all the workers, and then of all but the first, with their rates in Mbit/s."""
    workers = [Worker(name=f"w{number}", key=key, namespace=host) for number, host in enumerate(hosts)]
    with start_workers(*workers), Pipeline(discover=False) as pipeline, ExitStack() as stack:
        clients = [stack.enter_context(worker.connect()) for worker in workers]
        workload = pipeline.prepare(Options(model="demo")).tasks[0].workload
        surveys = [
            pipeline.cluster.survey.describe(some, workload, "auto", Context()) for some in (clients, clients[1:])
        ]
    return [
        [
            {
                "shares_medium": device.shares_medium,
                "link": device.link_bytes_per_second / MBIT,
                "hub": device.hub_bytes_per_second / MBIT,
            }
            for device in devices
        ]
        for devices in surveys
    ]
