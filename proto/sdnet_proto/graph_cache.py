"""The cache for everything that is kept about graphs, on a coordinator and on a worker."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Generic, TypeVar

from cachetools import Cache, LRUCache

from sdnet_proto.graph import Graph

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

NODES_KEPT = 32_768  # about thirty of SD 1.5's UNet
LEAST_NODES = 512  # A graph counts for at least this many, because even the smallest has a fixed cost.


@dataclass
class _CachedValue(Generic[V]):
    value: V
    nodes: int
    last_use: int


class GraphCache(Mapping[K, V]):
    """An LRU cache that is bounded by the nodes of its graphs, so a network counts the same whether it is cut or whole.

    Only `use` and `put` count as uses, and iteration begins with the least recently used key. The owner makes a
    dropped value again when it needs it. The cache has no lock of its own.
    """

    def __init__(self) -> None:
        self._cache: LRUCache[K, _CachedValue[V]] = LRUCache(NODES_KEPT, getsizeof=lambda cached: cached.nodes)
        self._clock = count()

    def _peek(self, key: K) -> _CachedValue[V]:
        return Cache.__getitem__(self._cache, key)

    def __getitem__(self, key: K) -> V:
        return self._peek(key).value

    def __iter__(self) -> Iterator[K]:
        return iter(sorted(self._cache, key=lambda key: self._peek(key).last_use))

    def __len__(self) -> int:
        return len(self._cache)

    def use(self, key: K) -> V | None:
        """Returns the value as `get` does, and counts that as a use."""
        if (cached := self._cache.get(key)) is None:
            return None
        cached.last_use = next(self._clock)
        return cached.value

    def put(self, key: K, value: V, graph: Graph) -> dict[K, V]:
        """Returns the entries that were dropped to make room. The new one is kept, however large its graph is."""
        limit = int(self._cache.maxsize)
        nodes = min(max(len(graph.nodes), LEAST_NODES), limit)
        # Reading an entry makes it the most recent, so the one that is being replaced is never dropped here.
        replaced = self._cache.get(key)
        growth = nodes - (replaced.nodes if replaced else 0)
        dropped = {}
        while self._cache.currsize + growth > limit:
            old_key, old = self._cache.popitem()
            dropped[old_key] = old.value
        if replaced and not growth:
            replaced.value = value
            replaced.last_use = next(self._clock)
        else:
            self.discard(key)
            self._cache[key] = _CachedValue(value, nodes, next(self._clock))
        return dropped

    def discard(self, key: K) -> None:
        self._cache.pop(key, None)
