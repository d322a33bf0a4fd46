"""Helpers for the calls that a loader makes on its own groups."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mpicoll import CollectiveError, Work


@contextmanager
def said_of(subject: str) -> Iterator[None]:
    """The user never made these calls, so their errors have to say what did."""
    try:
        yield
    except CollectiveError as error:
        error.args = (f"{subject}: {error}",)
        raise


def has_ended(work: Work, seconds: float) -> bool:
    """Waits at most that long."""
    try:
        work.exception(seconds)
    except TimeoutError:
        return False
    return True


class PendingCalls:
    """Calls that nobody may wait for. Their failures are left for the next call to report."""

    def __init__(self) -> None:
        self._pending: set[Work] = set()

    def add(self, work: Work) -> Work:
        self._pending.add(work)
        work.add_done_callback(self._settle)
        return work

    def _settle(self, work: Work) -> None:
        work.exception()
        self._pending.discard(work)

    def are_done(self) -> bool:
        """Also moves them on, where MPI allows no background thread."""
        return all(work.done() for work in list(self._pending))

    def wait(self, seconds: float) -> None:
        with suppress(TimeoutError):
            for work in list(self._pending):
                work.exception(seconds)
