"""A record of the items that reach a split, to compare with other processes and earlier runs."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from zlib import crc32

from mpicoll.data.fingerprint import fingerprint
from mpicoll.errors import MismatchError

MILESTONE = 1 << 16
_RECENT = 2 * MILESTONE
_MOST_HELD = 4096

REMEDY = (
    "so items would be lost or repeated. Give all the same items in the same order: sort listings, "
    "and draw random numbers after shard() or from a stage's context. If the data differs by rank "
    "on purpose, use shard(across='workers')"
)


class Witness:
    """Takes the running checksum of a stream after each item, and after its end."""

    def __init__(self, report: Callable[[int, Sequence[int]], None]) -> None:
        self._report, self._start = report, 0
        self._checksums = array("I")

    def watch(self, items: Iterator[Any]) -> Iterator[Any]:
        crc, checksums = 0, self._checksums
        for item in items:
            checksums.append(crc := fingerprint(item, crc))
            if len(checksums) >= _MOST_HELD:
                self.flush()
            yield item
        checksums.append(crc32(b"the end", crc))

    def flush(self) -> None:
        if checksums := self._checksums[:]:
            del self._checksums[:]
            start, self._start = self._start, self._start + len(checksums)
            self._report(start, checksums)


class Trail:
    """The checksums of one rank's witnesses: all recent ones, and one for each milestone.

    `saved` is a count and its checksum, from the run whose state was loaded.
    """

    def __init__(self, rank: int, saved: Sequence[int] | None) -> None:
        self.count = 0
        self._rank, self._saved = rank, saved
        self._recent, self._milestones = array("I"), array("I")

    def at(self, count: int) -> int | None:
        """The checksum of that many items, if it is known."""
        if not 0 < count <= self.count:
            return None
        if (age := self.count - count) < len(self._recent):
            return self._recent[-1 - age]
        return None if count % MILESTONE else self._milestones[count // MILESTONE - 1]

    def add(self, start: int, checksums: Sequence[int]) -> None:
        """Each witness reports in order, so `start` is never past `count`."""
        end = start + len(checksums)
        shared = min(end, self.count)
        if shared > start and self.at(shared) not in (None, checksums[shared - start - 1]):
            raise MismatchError(
                f"Loader: the workers of rank {self._rank} differ in what comes before shard(), "
                f"within its first {shared} items, {REMEDY}.",
                [self._rank],
            )
        if self._saved and start < self._saved[0] <= end:
            count, checksum = self._saved
            if checksums[count - start - 1] != checksum:
                raise ValueError(
                    f"the first {count} items before the split are not those with which the state "
                    "was saved, so items would be lost or repeated. Give the same items in the "
                    "same order, or start a new epoch with set_epoch"
                )
        if end > self.count:
            for count in range((len(self._milestones) + 1) * MILESTONE, end + 1, MILESTONE):
                self._milestones.append(checksums[count - start - 1])
            self._recent.extend(checksums[self.count - start :])
            self.count = end
            if len(self._recent) > 2 * _RECENT:
                del self._recent[:-_RECENT]
