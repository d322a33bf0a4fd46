"""The conformance check. It uses only a group's public interface, so a proxy serves as well."""

from __future__ import annotations

import importlib.util
import operator
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from mpicoll import _settings as settings
from mpicoll._arrays.dtypes import REDUCIBLE, element_of
from mpicoll._engine.call import checked_rank
from mpicoll._groups.world import from_mpi
from mpicoll.errors import CollectiveError, name_ranks, quote
from mpicoll.group import Group
from mpicoll.testing.cases import REDUCTIONS
from mpicoll.testing.report import ConformanceError, Outcome, Report
from mpicoll.testing.trials import OPERATIONS, Trials
from mpicoll.testing.values import ARRAY_KINDS, Memory, Wrong

_ONLY_MOVED = ("M8[ms]", "U3", [("id", "i4"), ("position", "f8", (3,))])
# Empty, 0-d, small enough to ride with the signature, and long enough to move in several rounds.
_SIZES = (0, 1, 15, 1027, 40_001)
_MOST_ELEMENTS = 1 << 20  # of all ranks' pieces together, by default
_MOST_ROOTS = 8
_GRACE_SECONDS = 2.0
_MOST_SHOWN = 5
_BAD_OPTIONS = (ValueError, TypeError, ImportError)

# A rank that only saw another's failure is the last to be blamed.
_RAISED, _WRONG, _BYSTANDER = range(3)


class _Finding(NamedTuple):
    number: int  # of the trial
    blame: int
    trial: str
    text: str
    may_have_broken: bool = False


class _Account(NamedTuple):
    """One rank's, of one operation."""

    rank: int
    trials: int
    finding: _Finding | None  # the first
    stop: _Finding | None  # the exception that ended the trials
    digests: dict[tuple[int, str], object]


def check_group(
    group: Group,
    *,
    arrays: str = "numpy",
    operations: Iterable[str] | None = None,
    dtypes: Iterable[Any] | None = None,
    sizes: Iterable[int] | None = None,
    roots: Iterable[int] | None = None,
    timeout: float | None = 60.0,
) -> Report:
    """Runs every operation, and compares values, shapes and dtypes with NumPy's.

    All ranks of the group call it, with the same options. If any of them finds a fault, all raise
    the same `ConformanceError`, an `AssertionError` that names the operation and the rank.

    Args:
        arrays: "numpy", "cupy", "torch" or "torch-cuda".
        operations: Names such as "allreduce" and "iallreduce". Default: all.
        dtypes: Default: every one that can be reduced, and datetimes, strings and records.
        sizes: Elements in one rank's piece. Default: five, from 0 to 40,001.
        roots: Default: every rank, or eight of them.
        timeout: The group's timeout while the check runs.
    """
    timeout = settings.checked_timeout(timeout)
    with ExitStack() as stack:
        referee = stack.enter_context(_referee_for(group, timeout))
        names, trials = _agreed_plan(referee, group, arrays, operations, dtypes, sizes, roots)
        stack.enter_context(trials.memory.selected())
        stack.callback(setattr, group, "timeout", group.timeout)
        stack.callback(setattr, group, "label", group.label)
        group.timeout = timeout
        outcomes = dict.fromkeys(names, Outcome(0))
        for name in names:
            outcomes[name], is_in_step = _judge(name, _try(name, trials), group, referee)
            if not is_in_step:
                break
    report = Report(group.name, group.size, outcomes)
    if failures := report.failures:
        more = [f"and {len(failures) - _MOST_SHOWN} more"] * (len(failures) > _MOST_SHOWN)
        heading = f"group {group.name!r} fails the conformance check:"
        error = ConformanceError("\n  ".join([heading, *failures[:_MOST_SHOWN], *more]))
        error.report = report
        raise error
    return report


@contextmanager
def _referee_for(group: Group, timeout: float | None) -> Iterator[Group | None]:
    """Carries the findings, which the group under test cannot be trusted with."""
    if group.size == 1:
        yield None
        return
    try:
        comm = group.mpi_comm
    except (AttributeError, NotImplementedError):
        comm = None
    if comm is None:
        yield group
        return
    # Longer than the group's, since it waits for ranks that wait for that to pass.
    patience = timeout and 2 * timeout + 5 * _GRACE_SECONDS
    referee = from_mpi(comm, transport="mpi", timeout=patience)
    try:
        yield referee
    except BaseException as error:
        if not isinstance(error, _BAD_OPTIONS):  # which all ranks raise together
            referee.abort()
        raise
    finally:
        referee.close()


def _agreed_plan(referee: Group | None, group: Group, *options: Any) -> tuple[list[str], Trials]:
    """Bad or differing options raise on every rank."""
    fault, summary = None, ""
    has_bfloat16 = importlib.util.find_spec("ml_dtypes") is not None
    if referee is not None:
        has_bfloat16 = all(referee.allgather_object(has_bfloat16))
    try:
        names, trials = _plan(group, has_bfloat16, *options)
        summary = repr((trials.memory.kind, names, trials.dtypes, trials.sizes, trials.roots))
    except _BAD_OPTIONS as error:
        fault = error
    mine = (fault and quote(fault), summary)
    plans = [mine] if referee is None else referee.allgather_object(mine)
    if fault is not None:
        raise fault
    for rank, (problem, _) in enumerate(plans):
        if problem:
            raise ValueError(f"check_group cannot start: rank {rank} raised {problem}")
    if others := [rank for rank, plan in enumerate(plans) if plan != plans[0]]:
        raise ValueError(
            f"check_group got other options on {name_ranks(others)} than on rank 0. Pass the same"
        )
    return names, trials


def _plan(
    group: Group, has_bfloat16: bool, arrays: str, *selections: Any
) -> tuple[list[str], Trials]:
    settings.checked_choice(arrays, "arrays", ARRAY_KINDS)
    device = group.device if arrays in ("cupy", "torch-cuda") else None
    if device is None and arrays in ("cupy", "torch-cuda"):
        raise ValueError(f"arrays={arrays!r} needs CuPy and a GPU, which this rank cannot find")
    memory = Memory(arrays, device)
    if has_bfloat16:
        importlib.import_module("ml_dtypes")  # which teaches NumPy the name
    every_dtype = [np.dtype(name) for name in REDUCIBLE if has_bfloat16 or name != "bfloat16"]
    every_dtype += [np.dtype(description) for description in _ONLY_MOVED]
    defaults: dict[str, Iterable[Any]] = {
        "operations": OPERATIONS,
        "dtypes": filter(memory.holds, every_dtype),
        "sizes": dict.fromkeys(min(size, max(_MOST_ELEMENTS // group.size, 2)) for size in _SIZES),
        "roots": np.linspace(0, group.size - 1, min(group.size, _MOST_ROOTS)).round().astype(int),
    }
    chosen: list[list[Any]] = []
    for (option, default), given in zip(defaults.items(), selections, strict=True):
        if given is not None and (isinstance(given, str) or not isinstance(given, Iterable)):
            raise TypeError(f"{option} must be a list; got {given!r}")
        chosen.append(list(default if given is None else given))
        if not chosen[-1]:
            raise ValueError(f"{option} is empty, so nothing would be checked. Leave it away")
    names, dtypes, sizes, roots = chosen
    names = [settings.checked_choice(name, "each operation", OPERATIONS) for name in names]
    dtypes = [element_of(np.dtype(dtype)).dtype for dtype in dtypes]
    if not any(element_of(dtype).ops for dtype in dtypes):
        moves = [name for name in names if name.removeprefix("i") not in REDUCTIONS]
        if moves != names and selections[0] is not None:
            raise ValueError("none of dtypes can be reduced, but operations has a reduction")
        names = moves
    sizes = [operator.index(size) for size in sizes]
    if min(sizes) < 0:
        raise ValueError(f"sizes cannot be negative; got {min(sizes)}")
    roots = [checked_rank(root, "each root", group.size) for root in roots]
    return list(dict.fromkeys(names)), Trials(group, memory, dtypes, sizes, roots)


def _try(operation: str, trials: Trials) -> _Account:
    """After a wrong result it goes on, to stay in step with ranks that saw nothing wrong."""
    group, count, finding, stop, digests = trials.group, 0, None, None, {}
    for count, (description, trial) in enumerate(trials.of(operation), 1):
        try:
            group.label = f"{operation} {count}"  # exposes a call that never reached the others
            if (digest := trial()) is not None:
                digests[count, description] = digest
        except Wrong as wrong:
            finding = finding or _Finding(count, _WRONG, description, str(wrong))
        except Exception as error:
            culprits = error.ranks if isinstance(error, CollectiveError) else None
            blame = _RAISED if culprits in (None, (group.rank,)) else _BYSTANDER
            text = f"raised {quote(error)}"
            stop = _Finding(count, blame, description, text, culprits is not None)
            break
    return _Account(group.rank, count, finding or stop, stop, digests)


def _share(mine: _Account, group: Group, referee: Group | None) -> list[_Account]:
    if referee is None:
        return [mine]
    if referee is group:
        group.label = ""
        return referee.allgather_object(mine)
    arrival = referee.ibarrier()
    if mine.finding is not None:
        with suppress(TimeoutError):
            arrival.exception(_GRACE_SECONDS * (1 if mine.stop else 3))
        if not arrival.done():  # the others wait in a call that this rank will never make
            group.abort()
    arrival.wait()
    return referee.allgather_object(mine)


def _judge(
    operation: str, mine: _Account, group: Group, referee: Group | None
) -> tuple[Outcome, bool]:
    """The outcome, and whether the ranks can go on together."""
    try:
        accounts = _share(mine, group, referee)
    except CollectiveError as error:
        text = f"{operation}: {name_ranks(error.ranks)} never reported back"
        if not error.ranks:
            text = f"{operation}: the ranks could not compare their findings: {quote(error)}"
        return Outcome(mine.trials, text, error.ranks), False

    findings = [(a.finding, a.rank) for a in accounts if a.finding is not None]
    if not findings:
        text = "got other bits than rank 0"
        findings = [
            (_Finding(index, _WRONG, trial, text), account.rank)
            for account in accounts
            for (index, trial), digest in account.digests.items()
            if digest != accounts[0].digests.get((index, trial))
        ]
    stops = {a.stop and (a.stop.number, a.stop.may_have_broken) for a in accounts}
    is_in_step = len(stops) == 1 and not any(stop and stop[1] for stop in stops)
    cases = max(account.trials for account in accounts)
    if not findings:
        return Outcome(cases), is_in_step

    def precedence(entry: tuple[_Finding, int]) -> tuple[bool, int, int]:
        return entry[0].blame == _BYSTANDER, entry[0].number, entry[0].blame

    first, rank = min(findings, key=precedence)
    ranks = [entry[1] for entry in findings if precedence(entry) == precedence((first, rank))]
    also = f" It also failed on {name_ranks(ranks[1:])}." if ranks[1:] else ""
    text = f"{operation}({first.trial}): rank {rank} {first.text.rstrip('.')}.{also}"
    return Outcome(cases, text, tuple(ranks)), is_in_step
