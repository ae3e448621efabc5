"""Maps other tools' names for a network's layers to sdnet's. One table serves the network's files and its LoRAs."""

from __future__ import annotations

import re
from collections.abc import Mapping
from itertools import accumulate, pairwise

from sdnet.files.tensors import StoredTensor, Tensors, by_name

_NUMBER = re.compile(r"(?<=_)[0-9]{1,4}(?=_)")


def within(theirs: str, ours: str, table: Mapping[str, str]) -> dict[str, str]:
    """Put a block's prefixes before the names in the table of its layers. Spaces separate several names."""
    prefixed = {}
    for names, pieces in table.items():
        their_names = " ".join(f"{block}.{name}" for block in theirs.split() for name in names.split())
        prefixed[their_names] = " ".join(f"{ours}.{piece}" for piece in pieces.split())
    return prefixed


class Aliases:
    """Maps a layer's names to the layers of sdnet whose rows it holds, in order. # stands for a block's number."""

    def __init__(self, table: Mapping[str, str]) -> None:
        self._table = {name.replace(".", "_"): ours.split() for names, ours in table.items() for name in names.split()}

    def pieces(self, layer: str) -> list[str]:
        """Return sdnet's layers for `layer`, or none. It may have underscores for dots, as in kohya's LoRAs."""
        flat = layer.replace(".", "_")
        if flat in self._table or not (number := _NUMBER.search(flat)):
            return self._table.get(flat, [])
        return [piece.replace("#", number[0]) for piece in self._table.get(_NUMBER.sub("#", flat, 1), [])]

    def renamed(self, tensors: Tensors) -> Tensors:
        """Rename and split the tensors. A name that is not in the table stays as it is."""
        found: list[tuple[str, StoredTensor]] = []
        for name, tensor in tensors.items():
            layer, _, role = name.rpartition(".")
            role = "weight" if role == "scale" else role
            pieces = self.pieces(layer)
            parts = _cut(tensor, pieces) if len(pieces) > 1 else [tensor]
            if pieces and parts:
                found += [(f"{piece}.{role}", part) for piece, part in zip(pieces, parts, strict=True)]
            else:
                found.append((name, tensor))
        return by_name(found)


def _cut(tensor: StoredTensor, pieces: list[str]) -> list[StoredTensor]:
    """Split a fused tensor evenly by rows, except that queries, keys and values beside other layers are square."""
    square = [piece.endswith((".q", ".k", ".v")) for piece in pieces]
    rows, side = (*tensor.shape, 0, 0)[:2]
    if all(square):
        side = 0
    rest, extra = divmod(rows - side * sum(square), square.count(False) if side else len(pieces))
    if extra or rest < 1:
        return []
    ends = accumulate((side if side and each else rest for each in square), initial=0)
    return [tensor.rows(start, stop) for start, stop in pairwise(ends)]
