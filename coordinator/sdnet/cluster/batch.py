"""The sessions that draw a workload's pictures side by side, and the report of them all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

from sdnet.cluster.failover import Tally
from sdnet.cluster.session import Session
from sdnet.planning import Plan
from sdnet.planning.place import by_public_name
from sdnet.planning.splits import PICTURES, TILES, Seats, Split, method_of, splits_report
from sdnet.remote import WorkerClient


class Batch:
    """Each session draws one picture at a time, on one thread. There are several where that keeps more workers busy."""

    def __init__(self, plan: Plan, sessions: Sequence[Session], tally: Tally) -> None:
        self.plan, self.sessions, self._tally = plan, sessions, tally

    def placement(self) -> dict[str, Seats]:
        """Where each module last ran, in any session."""
        placement = dict(self.sessions[0].placement)
        for module in placement:
            ran = list(dict.fromkeys(each.ran[module] for each in self.sessions if module in each.ran))
            if ran:
                method = TILES if method_of(self.plan.placement[module]) == TILES else PICTURES
                placement[module] = ran[0] if len(ran) == 1 else Split(dict.fromkeys(sum(ran, ())), method)
        return placement

    def statistics(self) -> dict[str, Any]:
        """The keys plan, splits, bytes_sent, bytes_received, weight_bytes_sent, failovers and workers of the report."""
        placement, traffic = self.placement(), self._tally.traffic
        workers = dict.fromkeys(graph.worker for session in self.sessions for graph in session.used)
        return {
            "plan": by_public_name(placement),
            "splits": splits_report(placement),
            "bytes_sent": traffic.sent,
            "bytes_received": traffic.received,
            "weight_bytes_sent": traffic.weights_sent,
            "failovers": list(self._tally.failovers),
            "workers": {worker.name: self._describe(worker) for worker in workers},
        }

    def _describe(self, worker: WorkerClient) -> dict[str, Any]:
        graphs = (graph for session in self.sessions for graph in session.used if graph.worker is worker)
        reports = [(graph.name, graph.report) for graph in graphs if graph.report]
        measures = [f"{name}: {measure}" for name, report in reports for measure in report.measures]
        measures += [measure for session in self.sessions for owner, measure in session.tilings if owner is worker]
        figures = ("peak_bytes", "predicted_peak_bytes", "largest_buffer_bytes", "budget_bytes")
        memory = {figure: getattr(worker.memory, figure, 0) for figure in figures}  # as of its latest reply
        return {
            "kind": worker.device.kind,
            "device": worker.device.name,
            "types": {name: report.dtype for name, report in reports},
            **memory,
            "measures": list(dict.fromkeys(measures)),
            "lost": not worker.alive,
        }

    def cancel(self) -> None:
        """From any thread."""
        for session in self.sessions:
            session.cancel()

    def close(self) -> None:
        for session in self.sessions:
            session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def merged(reports: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The statistics of several batches, as those of one."""
    counts = ("bytes_sent", "bytes_received", "weight_bytes_sent")
    total: dict[str, Any] = {"plan": {}, "splits": {}, **{key: sum(each[key] for each in reports) for key in counts}}
    total |= {"failovers": [move for each in reports for move in each["failovers"]], "workers": {}}
    for report in reports:
        total["splits"] |= report["splits"]
        for module, names in report["plan"].items():
            total["plan"][module] = list(dict.fromkeys([*total["plan"].get(module, ()), *names]))
        for name, worker in report["workers"].items():
            earlier = total["workers"].get(name, worker)
            measures = list(dict.fromkeys(earlier["measures"] + worker["measures"]))
            total["workers"][name] = worker | {"types": earlier["types"] | worker["types"], "measures": measures}
    return total
