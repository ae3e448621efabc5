"""The public way to draw."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

from sdnet.cluster import Cluster, Place, Plan, Trace
from sdnet.options import Options
from sdnet.pipeline.events import Cancellation, Events
from sdnet.pipeline.prepare import Prepared
from sdnet.pipeline.result import Result


class Pipeline:
    """Keeps models and workers warm between pictures. Any number of threads may use one at once.

    The arguments are those of `Cluster` (and of `flags.cluster_settings`). A `cluster` that is passed in is used in
    their place, and is left open by `close`.
    """

    cluster: Cluster

    def __init__(
        self,
        addresses: Sequence[str] = (),
        *,
        discover: bool = True,
        threads: int | None = None,
        max_memory: int | None = None,
        max_alloc: int | None = None,
        cluster: Cluster | None = None,
    ) -> None:
        raise NotImplementedError

    def prepare(self, options: Options) -> Prepared:
        """Read the files and refuse all that can be refused, with no worker. Quick once the model is cached."""
        raise NotImplementedError

    def plan(self, options: Options | Prepared) -> Plan:
        """Where each module would run, and why."""
        raise NotImplementedError

    def generate(
        self,
        options: Options | Prepared,
        events: Events | None = None,
        *,
        place: Place | str | None = None,
        cancellation: Cancellation | None = None,
        trace: Trace | None = None,
    ) -> Result:
        """Draw the batch, saving each picture if there is an `output`. `place` overrides the options' own."""
        raise NotImplementedError

    def close(self) -> None:
        """Cancel what is being drawn and stop the local workers."""
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def generate(prompt: str = "", **options: Any) -> Result:
    """Draw once, with any field of `Options`. For several pictures, keep a `Pipeline`."""
    raise NotImplementedError
