"""Other tools' names for a network's layers. One table serves its files and its LoRAs."""

from __future__ import annotations

import re
from collections.abc import Mapping
from itertools import accumulate, pairwise

from sdnet.files.tensors import StoredTensor, Tensors, by_name

_NUMBER = re.compile(r"(?<=_)[0-9]{1,4}(?=_)")


def within(theirs: str, ours: str, table: Mapping[str, str]) -> dict[str, str]:
    """The table for the layers of a block."""
    return {
        " ".join(f"{block}.{name}" for block in theirs.split() for name in names.split()): " ".join(
            f"{ours}.{piece}" for piece in pieces.split()
        )
        for names, pieces in table.items()
    }


class Aliases:
    """From a layer's names to sdnet's layers that it holds, one below the other. # is the number of a block."""

    def __init__(self, table: Mapping[str, str]) -> None:
        self._table = {name.replace(".", "_"): ours.split() for names, ours in table.items() for name in names.split()}

    def pieces(self, layer: str) -> list[str]:
        """`layer` may have underscores for its dots, as kohya's LoRAs do. Empty if the table does not have it."""
        flat = layer.replace(".", "_")
        if flat in self._table or not (number := _NUMBER.search(flat)):
            return self._table.get(flat, [])
        return [piece.replace("#", number[0]) for piece in self._table.get(_NUMBER.sub("#", flat, 1), [])]

    def renamed(self, tensors: Tensors) -> Tensors:
        """A name that the table does not have stays as it is."""
        found: list[tuple[str, StoredTensor]] = []
        for name, tensor in tensors.items():
            layer, _, role = name.rpartition(".")
            role, pieces = "weight" if role == "scale" else role, self.pieces(layer)
            parts = _cut(tensor, pieces) if len(pieces) > 1 else [tensor]
            found += [(f"{piece}.{role}", part) for piece, part in zip(pieces, parts, strict=False)] or [(name, tensor)]
        return by_name(found)


def _cut(tensor: StoredTensor, pieces: list[str]) -> list[StoredTensor]:
    """Evenly, except that queries, keys and values beside other layers are square."""
    square = [piece.endswith((".q", ".k", ".v")) for piece in pieces]
    rows, side = (*tensor.shape, 0, 0)[:2]
    side *= not all(square)
    rest, extra = divmod(rows - side * sum(square), square.count(False) if side else len(pieces))
    if extra or rest < 1:
        return []
    ends = accumulate((side if side and each else rest for each in square), initial=0)
    return [tensor.rows(start, stop) for start, stop in pairwise(ends)]
