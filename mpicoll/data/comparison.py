"""Compares the ranks' trails of one epoch.

A round is two allgathers. In the first, each rank tells how far it has read, and its checksum
there, which those that have read as far can check. In the second they tell what they found. The
epoch's rounds are over once any rank has called one its last.

Ranks that are not in lockstep may be far apart, or wait for this one in the program's own calls.
So a rank may leave both calls pending, and look at them later.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from mpicoll import CollectiveError, Group, MismatchError, Work
from mpicoll.data.group_calls import PendingCalls, has_ended, said_of
from mpicoll.data.trail import MILESTONE, REMEDY, Trail
from mpicoll.errors import name_ranks

PATIENCE_SECONDS = 3.0
_SUBJECT = "Loader, whose ranks compare what they read before shard()"


class Comparison:
    def __init__(
        self, group: Group, pending_calls: PendingCalls, trails: Mapping[int, Trail]
    ) -> None:
        self._group, self._pending_calls, self._trails = group, pending_calls, trails
        self._is_over = False
        self._unread: Work | None = None

    @property
    def is_put_off(self) -> bool:
        return self._unread is not None

    def run(self, counts: Mapping[int, int], *, is_last: bool) -> dict[int, list[int]]:
        """A round that all ranks come to, up to those counts. Raises if they differ. Returns, for
        each trail, the least count and its checksum."""
        if self._is_over:
            return {}
        self._is_over = True
        with said_of(_SUBJECT):
            told = self._group.allgather(self._marks(counts, is_last))
            findings = self._group.allgather(_finding(self._conflicts(told)))
        _raise_if_any(findings)
        self._is_over = bool(told[:, 0, 0].any())
        marks = (
            [row for row in rows if row[0]] for rows in told[:, 1:, :2].swapaxes(0, 1).tolist()
        )
        return {n: min(rows) for n, rows in zip(self._trails, marks, strict=True) if rows}

    def end(self, *, waits: bool = True) -> None:
        """This rank's last round, in which it waits only so long for the others."""
        if self._is_over:
            return
        self._is_over = True
        group, add = self._group, self._pending_calls.add
        group.timeout = None  # the others may go on for the rest of the epoch
        self._unread = told = add(group.iallgather(self._marks({}, True)))
        is_told = waits and _succeeds_soon(told)
        conflicts = self._conflicts(told.wait()) if is_told else []
        findings = add(group.iallgather(_finding(conflicts)))
        if is_told and _succeeds_soon(findings):
            self._unread = None
            _raise_if_any(findings.wait())
        if conflicts:
            self._unread = None
            raise _mismatch(conflicts)

    def leave(self) -> None:
        with suppress(CollectiveError):  # the others see a broken group too
            self.end(waits=False)

    def make_up(self) -> None:
        """One more round, for all ranks, after one that some had put off."""
        self._is_over, self._unread = False, None
        self.run({}, is_last=True)

    def look_again(self) -> None:
        """At a round that was put off, if there will be no other."""
        told, self._unread = self._unread, None
        if (
            told is not None
            and _succeeds_soon(told)
            and (conflicts := self._conflicts(told.wait()))
        ):
            raise _mismatch(conflicts)

    def _marks(self, counts: Mapping[int, int], is_last: bool) -> np.ndarray:
        rows = [[is_last, 0, 0]]
        for number, trail in self._trails.items():
            count = counts.get(number, trail.count)
            rows.append([count, trail.at(count) or 0, trail.at(count - count % MILESTONE) or 0])
        return np.array(rows, np.int64)

    def _conflicts(self, told: np.ndarray) -> list[int]:
        """The ranks that are seen to differ from this one."""
        return [
            rank
            for rank, rows in enumerate(told[:, 1:].tolist())
            if any(
                trail.at(count) not in (None, crc)
                or trail.at(count - count % MILESTONE) not in (None, earlier)
                for trail, (count, crc, earlier) in zip(self._trails.values(), rows, strict=True)
            )
        ]


def _succeeds_soon(work: Work) -> bool:
    """A failure is left for the next call to report."""
    return has_ended(work, PATIENCE_SECONDS) and work.exception() is None


def _finding(conflicts: list[int]) -> np.ndarray:
    return np.array([len(conflicts), *conflicts[:1]] if conflicts else [0, 0], np.int64)


def _raise_if_any(findings: np.ndarray) -> None:
    """Blames those that have most conflicts; of two, the higher."""
    counts, named = findings.T
    if counts.any():
        scores = counts + np.bincount(named[counts > 0], minlength=len(counts))
        worst = np.flatnonzero(scores == scores.max()).tolist()
        raise _mismatch(worst[1:] if len(worst) == np.count_nonzero(scores) else worst)


def _mismatch(ranks: list[int]) -> MismatchError:
    return MismatchError(
        f"Loader: what comes before shard() differs on {name_ranks(ranks)}, {REMEDY}.", ranks
    )
