"""The one policy for everything that is kept about graphs, on a coordinator and on a worker."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping
from typing import TypeVar

from sdnet_proto.graph import Graph

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

NODES_KEPT = 32_768  # about thirty of SD 1.5's UNet
LEAST_NODES = 512  # that a graph counts for, since even the smallest has a fixed cost


class GraphCache(Mapping[K, V]):
    """Least recently used, and bounded by nodes rather than entries, so a network counts the same cut as whole.

    Whatever is dropped is made again when it is needed. It has no lock of its own.
    """

    def __init__(self) -> None:
        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()

    def __getitem__(self, key: K) -> V:
        return self._entries[key][0]

    def __iter__(self) -> Iterator[K]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def use(self, key: K) -> V | None:
        """As `get`, but it counts as a use."""
        if (entry := self._entries.get(key)) is None:
            return None
        self._entries.move_to_end(key)
        return entry[0]

    def put(self, key: K, value: V, graph: Graph) -> dict[K, V]:
        """Gives the entries that made room. The new one stays, however large it is."""
        self._entries[key] = value, max(len(graph.nodes), LEAST_NODES)
        self._entries.move_to_end(key)
        dropped = {}
        while len(self._entries) > 1 and sum(nodes for _, nodes in self._entries.values()) > NODES_KEPT:
            old, (dropped[old], _) = self._entries.popitem(last=False)
        return dropped

    def discard(self, key: K) -> None:
        self._entries.pop(key, None)
