"""The errors that a cell raises in the notebook, and their wording."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence

from mpicoll.errors import CollectiveError, name_ranks, shorten
from mpicoll.notebook.balance import Unmatched
from mpicoll.notebook.reports import Blame, Failure

_MOST_TRACEBACKS = 3
_MOST_LINES = 8


class _ShownBare(CollectiveError):
    def _render_traceback_(self) -> list[str]:
        """IPython shows this instead of the notebook's own frames, which say nothing."""
        return f"{type(self).__name__}: {self}".splitlines()


class CellError(_ShownBare):
    """A cell or `Cluster.run` failed by the fault of `ranks`. The cluster still works.

    `tracebacks` has the text of each rank that raised, the first cause first.
    """

    def __init__(
        self,
        message: str = "",
        ranks: Iterable[int] = (),
        tracebacks: Mapping[int, str] | None = None,
    ) -> None:
        super().__init__(message, ranks)
        self.tracebacks = dict(tracebacks or {})


class ClusterClosedError(_ShownBare):
    """The cluster was stopped, or it ended because an engine died."""


def skipped_call(call: Unmatched, targets: Collection[int]) -> str:
    deed = "ended the cell" if set(call.absent) & set(targets) else "did not run the cell"
    return f"{name_ranks(call.absent)} {deed}, and never {call.omission}"


def cell_error(
    failures: Mapping[int, Failure],
    skipped: Sequence[Unmatched],
    targets: Collection[int],
    busy: Collection[int],
) -> CellError:
    """`failures` are in order of arrival. `skipped` calls are not those of ranks that raised."""
    ordered = dict(sorted(failures.items(), key=lambda item: item[1].blame))
    nearest = min((failure.blame for failure in ordered.values()), default=Blame.INTERRUPTED)
    parts = [f"on group {call.group.name!r}, {skipped_call(call, targets)}." for call in skipped]
    if skipped and nearest > Blame.SHARED:
        ranks, shown = {rank for call in skipped for rank in call.absent}, set()
        parts.append("Every call needs its partners within the same cell.")
    else:
        culprits = {rank: f for rank, f in ordered.items() if f.blame == nearest}
        kinds = _alike(culprits, lambda failure: failure.traceback)[:_MOST_TRACEBACKS]
        parts = [f"{name_ranks(r)} raised {_headline(f)}\n\n{f.traceback}" for r, f in kinds]
        shown = {rank for alike, _ in kinds for rank in alike}
        ranks = set(culprits)
    parts += consequences({r: f for r, f in ordered.items() if r not in shown}, busy)
    return CellError("\n".join(parts), ranks, {r: f.traceback for r, f in ordered.items()})


def consequences(failures: Mapping[int, Failure], busy: Collection[int]) -> list[str]:
    """A line for each way in which ranks ended, or did not."""
    kinds = _alike(failures, lambda failure: (_fate(failure), failure.line))
    lines = [f"{name_ranks(r)}: {_fate(f)}{f.line and f' at {f.line}'}" for r, f in kinds]
    if unnamed := [rank for ranks, _ in kinds[_MOST_LINES:] for rank in ranks]:
        lines[_MOST_LINES:] = [f"{name_ranks(unnamed)}: failed in other ways"]
    if busy:
        lines.append(f"{name_ranks(busy)}: no answer to the interrupt yet. The next cell will wait")
    return lines


def _fate(failure: Failure) -> str:
    if failure.blame == Blame.INTERRUPTED:
        return "interrupted"
    return "stopped waiting" if failure.blame == Blame.BYSTANDER else f"raised {_headline(failure)}"


def _headline(failure: Failure) -> str:
    return shorten(failure.summary.partition("\n")[0])


def _alike(
    failures: Mapping[int, Failure], key: Callable[[Failure], Hashable]
) -> list[tuple[list[int], Failure]]:
    kinds: defaultdict[Hashable, list[int]] = defaultdict(list)
    for rank, failure in failures.items():
        kinds[key(failure)].append(rank)
    return [(ranks, failures[ranks[0]]) for ranks in kinds.values()]
