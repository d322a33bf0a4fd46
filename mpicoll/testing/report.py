"""What the conformance check found. It is the same on every rank."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Outcome:
    """Of one operation."""

    cases: int
    """How many were run; 0 if an earlier failure had left the ranks out of step."""
    failure: str | None = None
    ranks: tuple[int, ...] = ()
    """Those that saw the failure."""

    def __str__(self) -> str:
        return "FAILED" if self.failure else f"{self.cases} passed" if self.cases else "not run"


@dataclass(frozen=True)
class Report:
    """`str` gives it as a table."""

    group: str
    size: int
    outcomes: dict[str, Outcome]
    """By operation."""

    @property
    def cases(self) -> int:
        return sum(outcome.cases for outcome in self.outcomes.values())

    @property
    def failures(self) -> list[str]:
        return [outcome.failure for outcome in self.outcomes.values() if outcome.failure]

    @property
    def passed(self) -> bool:
        return not self.failures

    def __str__(self) -> str:
        rows = [("operation", "blocking", "nonblocking")]
        for name in dict.fromkeys(operation.removeprefix("i") for operation in self.outcomes):
            twins = name, f"i{name}"
            blocking, nonblocking = (str(self.outcomes.get(twin, "-")) for twin in twins)
            rows.append((name, "-", blocking) if name == "order" else (name, blocking, nonblocking))
        table = [f"{name:18}{first:>12}{second:>13}" for name, first, second in rows]
        ranks = f"{self.size} rank{'s' * (self.size > 1)}"
        verdict = f"{self.cases} cases passed" if self.passed else "FAILED"
        return "\n".join([*table, f"Group {self.group!r}, {ranks}: {verdict}", *self.failures])


class ConformanceError(AssertionError):
    """A group failed the conformance check."""

    report: Report
