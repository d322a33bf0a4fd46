"""Makes all ranks agree on how each phase of a test went. Importing this starts MPI."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple, NoReturn

import pytest
from mpi4py import MPI

from mpicoll._faults.group_state import GroupState
from mpicoll._groups.departures import open_groups
from mpicoll._groups.world import from_mpi
from mpicoll._launch import exits
from mpicoll.errors import CollectiveError, name_ranks, quote
from mpicoll.group import Group

# Groups that outlive a test are spared, unless some rank seems to be waiting in one.
_GRACE_SECONDS = 2.0
_MOST_QUOTED = 10_000


class _Vote(NamedTuple):
    test: str
    phase: str
    outcome: str
    has_raised: bool
    is_bystander: bool  # it only saw another rank's failure
    broke_older_groups: bool
    text: str
    xfail_reason: str | None


def _abort(groups: Iterable[GroupState], error: BaseException | None) -> None:
    for group in groups:
        group.abort(error)


class Jury:
    group: Group
    """The current test's."""

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        others = open_groups()
        # Its deadline comes after that of a call in which some rank may be waiting.
        patience = timeout and timeout + 3 * _GRACE_SECONDS
        self._referee = from_mpi(MPI.COMM_WORLD, name="pytest", timeout=patience, transport="mpi")
        self._own = open_groups() - others
        self._older: set[GroupState] = set()

    def begin(self) -> None:
        self._older = open_groups() - self._own
        self.group = from_mpi(MPI.COMM_WORLD, name="test", timeout=self._timeout)
        self._fixture = self._newer()

    def _newer(self) -> set[GroupState]:
        return open_groups() - self._own - self._older

    def settle(self, item: pytest.Item, report: pytest.TestReport, error: object) -> None:
        """Frees the ranks that wait for this one, and gives the report the worst outcome."""
        raised = error if isinstance(error, BaseException) else None
        try:
            votes = self._collect(report, raised)
        except CollectiveError as failure:
            culprits = name_ranks(failure.ranks) if failure.ranks else "some rank"
            reason = f"{culprits} did not finish {report.nodeid} ({quote(failure)})"
            self._end_job(item, f"{report.longreprtext}\n{reason}")
        if strays := [rank for rank, vote in enumerate(votes) if vote[:2] != votes[0][:2]]:
            self._end_job(
                item,
                f"rank 0 runs {votes[0].test}, but rank {strays[0]} runs {votes[strays[0]].test}. "
                "All ranks have to run the same tests in the same order",
            )
        if any(vote.has_raised for vote in votes):
            _abort(self._newer(), None)
            if any(vote.broke_older_groups for vote in votes):
                _abort(self._older, None)
        self._amend(item, report, votes)
        if report.when == "setup":  # what fixtures made may serve later tests too
            self._older |= self._newer() - self._fixture
        elif report.when == "teardown":
            # Work that the test left pending may never end.
            _abort([group for group in self._fixture if group.engine.pending()], None)
            self.group.close()

    def _collect(self, report: pytest.TestReport, error: BaseException | None) -> list[_Vote]:
        arrival, is_late = self._referee.ibarrier(), False
        if error is not None:
            _abort(self._newer(), error)
            with suppress(TimeoutError):
                arrival.exception(_GRACE_SECONDS)
            if is_late := not arrival.done():
                _abort(self._older, error)
        arrival.wait()
        is_bystander = isinstance(error, CollectiveError) and error.ranks != (self._referee.rank,)
        text = quote(error) if report.skipped and error else report.longreprtext[-_MOST_QUOTED:]
        vote = _Vote(
            test=report.nodeid,
            phase=str(report.when),
            outcome=report.outcome,
            has_raised=error is not None,
            is_bystander=is_bystander,
            broke_older_groups=is_late,
            text=text,
            xfail_reason=getattr(report, "wasxfail", None),
        )
        return self._referee.allgather_object(vote)

    def _amend(self, item: pytest.Item, report: pytest.TestReport, votes: list[_Vote]) -> None:
        def severity(vote: _Vote) -> int:
            if vote.outcome == "failed":
                # A rank that skips strands the others, which is no failure of theirs.
                return 1 if vote.is_bystander else 3
            return 2 * (vote.outcome == "skipped")

        worst = max(votes, key=severity)
        if severity(votes[self._referee.rank]) == severity(worst):
            return
        ranks = [rank for rank, vote in enumerate(votes) if severity(vote) == severity(worst)]
        vars(report).pop("wasxfail", None)
        if worst.outcome == "failed":
            report.outcome = "failed"
            report.longrepr = f"Failed on {name_ranks(ranks)}. Rank {ranks[0]}:\n{worst.text}"
        else:
            path, line, _ = item.location
            report.outcome = "skipped"
            report.longrepr = (path, (line or 0) + 1, f"on {name_ranks(ranks)}: {worst.text}")
            if worst.xfail_reason is not None:
                report.wasxfail = worst.xfail_reason

    def _end_job(self, item: pytest.Item, reason: str) -> NoReturn:
        if capture := item.config.pluginmanager.getplugin("capturemanager"):
            capture.suspend_global_capture(in_=True)
        text = f"\n{reason.strip()}\nmpicoll: rank {self._referee.rank} is ending the job.\n"
        os.write(2, text.encode(errors="backslashreplace"))
        exits.end_job()
