"""Moves tokens between workers as their real speeds show, such as away from a phone that has grown hot."""

from __future__ import annotations

from collections.abc import Sequence

from sdnet.planning.sizing import token_shares
from sdnet.planning.splits import TOKENS, Seats, Split

WORTH_A_CHANGE = 0.06  # of a step, seen in two steps running
PLAIN_GAIN = 0.2  # one step is proof enough of this much
CHANGE_SECONDS = 2.0  # that other shares cost, since their graphs must be planned and bound


class Balancer:
    def __init__(self) -> None:
        self._gained_before: Split | None = None

    def better(self, split: Split, busy: Sequence[float], seconds: float, calls: int, may_end: bool) -> Seats | None:
        """After a step of `seconds`, in which each worker computed for `busy`. `calls` would gain from a change.

        With `may_end`, the answer is one worker if the links cost more than the others add.
        """
        rates = [share / sum(split.shares) / max(own, 1e-6) for share, own in zip(split.shares, busy, strict=True)]
        shares = token_shares(rates)
        slowest = max(share / sum(shares) / rate for share, rate in zip(shares, rates, strict=True))
        choices: dict[Seats, float] = {Split(split, TOKENS, shares): slowest + max(seconds - max(busy), 0)}
        if may_end:
            choices[(split[rates.index(max(rates))],)] = 1 / max(rates)

        best = min(choices, key=choices.__getitem__)
        gain, again = 1 - choices[best] / seconds, self._gained_before == split
        self._gained_before = split if gain > WORTH_A_CHANGE else None
        proven = gain > (WORTH_A_CHANGE if again else PLAIN_GAIN)
        return best if proven and gain * seconds * calls > CHANGE_SECONDS else None
