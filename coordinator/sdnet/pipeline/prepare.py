"""Reads and checks everything that a picture needs. No worker is involved."""

from __future__ import annotations

from dataclasses import dataclass

from sdnet.cluster import Place, Workload
from sdnet.options import Options
from sdnet_proto.reports import LoadOptions


@dataclass(frozen=True, eq=False)
class Prepared:
    """A batch that is ready to draw, any number of times and on any placement."""

    options: Options  # with every default filled in, and a random seed drawn
    workload: Workload  # equal model options give the same Model and ControlNet objects while they stay cached
    place: Place
    load_options: LoadOptions
