"""How the survivors of a failure agree on who is left. No messages and no clocks here.

Each rank holds a view, merges into it the views of the ranks that it still counts in, and sends it
to them whenever it changes. Views only grow. A rank decides once all of those ranks have sent the
very view that it holds, and passes the decision on, as does everyone who takes it over.

A silent rank may be alive and doing the same, so a view needs a quorum: those who stay must
outnumber those who are out but not known to be gone. The lowest rank breaks a tie.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple


class View(NamedTuple):
    out: frozenset[int] = frozenset()
    gone: frozenset[int] = frozenset()  # those of `out` that have died or left
    dead: frozenset[int] = frozenset()  # those of `gone` that have died
    milestone: int = 0
    needs_group: bool = False  # whether any rank lacks a working group of all the voters
    is_decided: bool = False
    fewest_calls: float = math.inf  # collectives that succeeded on a voter

    def merged(self, other: View) -> View:
        return View(
            self.out | other.out,
            self.gone | other.gone,
            self.dead | other.dead,
            max(self.milestone, other.milestone),
            self.needs_group or other.needs_group,
            fewest_calls=min(self.fewest_calls, other.fewest_calls),
        )

    @classmethod
    def without(cls, gone: Iterable[int], milestone: int = 0) -> View:
        ranks = frozenset(gone)
        return cls(ranks, ranks, milestone=milestone)

    @classmethod
    def mourning(cls, dead: Iterable[int]) -> View:
        ranks = frozenset(dead)
        return cls(ranks, ranks, ranks)


class Election:
    def __init__(self, rank: int, size: int, view: View) -> None:
        self.rank, self.size, self.view = rank, size, view
        self.heard: dict[int, View] = {}
        self._announced: View | None = None

    @property
    def members(self) -> list[int]:
        return [rank for rank in range(self.size) if rank not in self.view.out]

    @property
    def awaited(self) -> list[int]:
        return [p for p in self.members if p != self.rank and self.heard.get(p) != self.view]

    def learn(self, news: View) -> None:
        if not self.view.is_decided:
            self.view = self.view.merged(news)

    def hear(self, peer: int, view: View) -> None:
        if self.view.is_decided:
            return
        counts = peer not in self.view.out
        if view.is_decided:
            if counts or self.rank in view.out:
                self.view = view
        elif counts:
            self.heard[peer] = view
            self.learn(view)
        elif peer in view.gone:
            self.learn(View.without([peer]))

    def suspect(self, ranks: Iterable[int]) -> bool:
        """Puts silent ranks out, unless the rest would then lack a quorum."""
        view = self.view.merged(View(frozenset(ranks)))
        if has_quorum := self._has_quorum(view):
            self.learn(view)
        return has_quorum

    def _has_quorum(self, view: View) -> bool:
        staying, silent = set(range(self.size)) - view.out, view.out - view.gone
        return not silent or (len(staying), min(silent)) > (len(silent), min(staying, default=0))

    def announcements(self) -> list[tuple[View, list[int]]]:
        """Decides if it can. Returns the views that are due to be sent, with their addressees."""
        due = self._announce()
        if not self.view.is_decided and not self.awaited and self._has_quorum(self.view):
            self.view = self.view._replace(is_decided=True)
        return due + self._announce()

    def _announce(self) -> list[tuple[View, list[int]]]:
        view = self.view
        if view == self._announced or self.rank in view.out:
            return []
        self._announced = view
        # Those who are out hear of it only once it is final.
        skipped = (view.gone if view.is_decided else view.out) | {self.rank}
        return [(view, [peer for peer in range(self.size) if peer not in skipped])]
