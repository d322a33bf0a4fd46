"""What is left of an epoch that was begun on other numbers of ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mpicoll.data.permutation import Positions


class Cut(NamedTuple):
    """Where a number of ranks stopped."""

    ranks: int
    positions: Sequence[int]  # the items that each had delivered; or one number, for all


class Remainder:
    """The positions, of `length` that were dealt in turn, that the ranks had not reached.

    `unit` of them went into each delivered item.
    """

    def __init__(self, length: int, cut: Cut, unit: int) -> None:
        rows = [position * unit for position in cut.positions]
        self._rest = min(max(rows) * cut.ranks, length)  # from here on, all are left
        behind = [
            np.arange(min(row * cut.ranks + rank, self._rest), self._rest, cut.ranks)
            for rank, row in enumerate(rows)
        ]
        self._behind = np.sort(np.concatenate(behind))
        self.length = len(self._behind) + length - self._rest

    def __call__(self, positions: Positions) -> Positions:
        found = positions + (self._rest - len(self._behind))
        early = positions < len(self._behind)
        found[early] = self._behind[positions[early]]
        return found
