"""The exceptions, and the pieces that their messages share."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from functools import cache
from itertools import groupby

logger = logging.getLogger("mpicoll")

_MOST_RUNS = 8
_MOST_QUOTED = 500


class CollectiveError(RuntimeError):
    """A call failed because of what happened on some ranks, which `ranks` lists in order."""

    def __init__(self, message: str = "", ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks: tuple[int, ...] = tuple(sorted(ranks))


class MismatchError(CollectiveError):
    """Ranks made different calls. Nothing was written, and the group still works."""


class PeerError(CollectiveError):
    """Another rank passed a bad argument, failed, or left."""


class CollectiveTimeout(CollectiveError, TimeoutError):
    """The deadline passed. `ranks` are those not known to have entered the call."""


class GroupClosedError(CollectiveError):
    """The group was closed, or broken by an earlier failure."""


class LaunchError(CollectiveError):
    """MPI is missing, or does not match the launcher that started the job."""


class Refusal(Exception):
    """Carries an error out of a call that ended in step with its peers: the group still works."""

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error


class Withdrawn(Exception):
    """Ends a receive that the program has let go of. Only its history shows it."""


class TransportFailure(Exception):
    """MPI, NCCL or CUDA failed in mid-transfer. It breaks the group."""


class Unavailable(Exception):
    """A transport cannot start. Raised on every rank alike, with the reason and its remedy."""

    def __init__(self, reason: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(reason)
        self.ranks = tuple(ranks)


def raise_first_problem(problems: Iterable[str | None], ranks: Iterable[int]) -> None:
    found = [(rank, problem) for rank, problem in zip(ranks, problems, strict=False) if problem]
    if found:
        alike = [rank for rank, problem in found if problem == found[0][1]]
        raise Unavailable(f"on {name_ranks(alike)}, {found[0][1]}", alike)


@cache
def warn_once(message: str) -> None:
    logger.warning("%s", message)


def name_bytes(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def name_ranks(ranks: Iterable[int]) -> str:
    """For example "rank 3" or "ranks 0-6, 8-9999"; short however many there are."""
    ordered = sorted(ranks)
    runs = [
        [rank for _, rank in run]
        for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])
    ]
    text = ", ".join(f"{r[0]}-{r[-1]}" if len(r) > 1 else str(r[0]) for r in runs[:_MOST_RUNS])
    if unnamed := sum(map(len, runs[_MOST_RUNS:])):
        text += f" and {unnamed} more"
    return f"rank {text}" if len(ordered) == 1 else f"ranks {text}"


def name_call(call: str, group: str) -> str:
    return f"{call} on group {group!r}"


def shorten(text: str) -> str:
    return text if len(text) <= _MOST_QUOTED else text[:_MOST_QUOTED] + "..."


def quote(error: BaseException) -> str:
    """An exception in one short string, for other ranks to show."""
    name = type(error).__name__
    return shorten(f"{name}: {error}") if str(error) else name


def in_context(error: Exception, context: str) -> Exception:
    """Puts the call's name before the message of an argument error."""
    if type(error) in (ValueError, TypeError):
        error.args = (f"{context}: {error}",)
    return error
