"""Distinct names for workers that call themselves the same, which stay with each device from one run to the next."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from sdnet.remote.client import WorkerClient
from sdnet.remote.saved import SavedWorkers


def name_for(client: WorkerClient, others: Sequence[WorkerClient], saved: SavedWorkers) -> str:
    """The name that it had before, or else the first of phone, phone-2... that no other device has or had."""
    numbered = saved.numbered_names(client.given_name) if client.identity else {}
    earlier = numbered.pop(client.identity, client.given_name)
    taken = {name.lower() for name in (*(other.name for other in others), *numbered.values())}
    names = itertools.chain([earlier], (f"{client.given_name}-{number}" for number in itertools.count(2)))
    return next(name for name in names if name.lower() not in taken)


def remember_names(client: WorkerClient, workers: Sequence[WorkerClient], saved: SavedWorkers) -> None:
    """Only a clash is remembered, so a device that replaces another of its name takes that name."""
    namesakes = [worker for worker in workers if worker.given_name.lower() == client.given_name.lower()]
    identities = [worker.identity for worker in namesakes]
    if len(namesakes) < 2:
        return
    for worker in namesakes:
        if worker.name != worker.given_name and worker.identity and identities.count(worker.identity) == 1:
            saved.remember_name(worker.identity, worker.given_name, worker.name)
