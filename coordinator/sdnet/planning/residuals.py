"""The limit on what ControlNets may send to a denoiser on another worker, which a transformer's can reach."""

from __future__ import annotations

from sdnet.planning.parts import PhasePart, blueprint_of, parts_of
from sdnet.planning.splits import Placement, in_flight
from sdnet.runs import Workload, graph_of
from sdnet_proto.encoding import MAX_TENSOR_BYTES
from sdnet_proto.errors import SdnetError
from sdnet_proto.ops import Shape
from sdnet_proto.sizes import format_size


def oversized_residuals(part: PhasePart) -> int:
    """Return the bytes that the part would take from or give to other modules, if no run may carry so many, or 0."""
    givers = [*part.sources, part] if part.feeds else part.sources
    given = (shape for each in givers for run in each.runs for shape in graph_of(run.blueprint).output_shapes.values())
    if 4 * sum(shape.size for shape in given) <= MAX_TENSOR_BYTES // 2:  # which spares most parts building their graph
        return 0
    graph = graph_of(blueprint_of(part))
    taken = sum(Shape(*op.dims).size for op in graph.inputs.values())
    size = 4 * max(taken, sum(shape.size for shape in graph.output_shapes.values()))
    return size if size > MAX_TENSOR_BYTES else 0


def check_residuals(workload: Workload, placement: Placement) -> None:
    """Refuse it before anything is uploaded. The planner avoids such a placement where it has the choice."""
    for _, part in parts_of(workload, in_flight(workload, placement)):
        if size := oversized_residuals(part):
            raise SdnetError(
                f"at this size the ControlNets would send the denoiser {format_size(size)} at each step, and the limit "
                f"between two workers is {format_size(MAX_TENSOR_BYTES)}",
                field="place",
                remedy="put them on the denoiser's worker, or draw a smaller picture",
            )
