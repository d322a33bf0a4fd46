"""For each array call: this rank's arguments, and the result that NumPy says it has to get."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle
from math import prod
from typing import Any

import numpy as np

from mpicoll._arrays.dtypes import OPS, RANK_OPS, element_of
from mpicoll.testing.values import FUNCTIONS, Array, draw, exact_sum, fold

REDUCTIONS = ("allreduce", "reduce", "scan", "exscan", "reduce_scatter", "allreduce_many", "fsum")
_ROOTED = ("reduce", "broadcast", "gather", "scatter", "gatherv", "scatterv", "broadcast_many")
# How `out` is passed. The count has no factor in common with the usual numbers of ranks and sizes.
_OUTS = ("none", "given", "in place", "none", "strided", "given", "in place")


@dataclass(frozen=True)
class Case:
    """The same on every rank."""

    number: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    op: str | None
    root: int | None
    out: str

    def __str__(self) -> str:
        parts = {"dtype": self.dtype, "shape": self.shape, "op": self.op, "root": self.root}
        parts["out"] = self.out
        return ", ".join(f"{name}={value}" for name, value in parts.items() if value is not None)

    def piece(self, src: int, dst: int = 0) -> Array:
        return draw(self.dtype, self.shape, [self.number, src, dst], self.op)

    def count(self, src: int, dst: int = 0) -> int:
        return (self.number + src + 3 * dst) % 4

    def rows(self, src: int, dst: int = 0) -> Array:
        """From 0 to 3 pieces."""
        shape = (self.count(src, dst), *self.shape)
        return draw(self.dtype, shape, [self.number, src, dst], None)

    def stack(self, src: int, size: int) -> Array:
        return np.stack([self.piece(src, dst) for dst in range(size)])


@dataclass
class Expectation:
    x: Any  # an array, a list of them, or None
    result: Any  # likewise
    tolerance: Any = None
    options: dict[str, Any] = field(default_factory=dict)
    details: Any = None  # the second of a pair that is returned


def cases_for(
    name: str, dtypes: Sequence[np.dtype[Any]], sizes: Sequence[int], roots: Sequence[int]
) -> Iterator[Case]:
    """Each dtype at each size and with each op, while roots and ways to pass `out` take turns."""
    grid: list[tuple[np.dtype[Any], int, str | None]] = []
    modest = min((size for size in sizes if size > 1), default=max(sizes))
    for dtype in dtypes:
        if name not in REDUCTIONS:
            grid += [(dtype, size, None) for size in sizes]
        elif name == "fsum":
            is_real = element_of(dtype).ops and dtype.kind != "c"
            grid += [(dtype, size, None) for size in sizes if is_real]
        elif ops := [op for op in OPS if op in element_of(dtype).ops]:
            grid += [(dtype, size, ops[(len(grid) + i) % len(ops)]) for i, size in enumerate(sizes)]
            grid += [(dtype, modest, op) for op in ops]
            others = [*FUNCTIONS, *(RANK_OPS if name in ("allreduce", "reduce") else ())]
            grid += [(dtype, modest, op) for op in others]
    turns = zip(range(max(len(grid), len(roots), len(_OUTS))), cycle(grid), cycle(_OUTS))
    for number, (dtype, size, op), out in turns:
        # Shifted on each round, so that no root keeps to one size.
        root = roots[(number + number // len(roots)) % len(roots)] if name in _ROOTED else None
        shape = () if size == 1 else (size // 3, 3) if size % 3 == 0 else (size,)
        out = "given" if out == "in place" and op in RANK_OPS else out
        yield Case(number, dtype, shape, op, root, out)


def _folded(case: Case, rank: int, ranks: int) -> Expectation:
    """The pieces of the first `ranks` ranks, reduced."""
    if not ranks:
        return Expectation(case.piece(rank), None)
    return Expectation(case.piece(rank), *fold(map(case.piece, range(ranks)), str(case.op)))


def _exscan(case: Case, rank: int, size: int) -> Expectation:
    if case.number % 3 != 1 or case.op == "mean":
        return _folded(case, rank, rank)
    initial = case.piece(size)
    result, tolerance = fold([initial, *map(case.piece, range(rank))], str(case.op))
    return Expectation(case.piece(rank), result, tolerance, {"initial": initial})


def _fsum(case: Case, rank: int, size: int) -> Expectation:
    whole = np.concatenate([case.rows(src) for src in range(size)])
    if case.number % 2:
        return Expectation(case.rows(rank), np.array(exact_sum(whole.ravel())))
    columns = whole.reshape(len(whole), prod(case.shape)).T
    result = np.array(list(map(exact_sum, columns))).reshape(case.shape)
    return Expectation(case.rows(rank), result, options={"axis": 0})


def _reduce_scatter(case: Case, rank: int, size: int) -> Expectation:
    pieces = (case.piece(src, rank) for src in range(size))
    return Expectation(case.stack(rank, size), *fold(pieces, str(case.op)))


def _broadcast(case: Case, rank: int, size: int) -> Expectation:
    passes_array = rank == case.root or case.number % 2
    return Expectation(case.piece(rank) if passes_array else None, case.piece(case.root or 0))


def _gather(case: Case, rank: int, size: int) -> Expectation:
    if case.root not in (None, rank):
        return Expectation(case.piece(rank), None)
    return Expectation(case.piece(rank), np.stack([case.piece(src) for src in range(size)]))


def _scatter(case: Case, rank: int, size: int) -> Expectation:
    x = case.stack(rank, size) if rank == case.root else None
    return Expectation(x, case.piece(case.root or 0, rank))


def _alltoall(case: Case, rank: int, size: int) -> Expectation:
    result = np.stack([case.piece(src, rank) for src in range(size)])
    return Expectation(case.stack(rank, size), result)


def _gatherv(case: Case, rank: int, size: int) -> Expectation:
    if case.root not in (None, rank):
        return Expectation(case.rows(rank), None)
    joined = Expectation(case.rows(rank), np.concatenate([case.rows(src) for src in range(size)]))
    if case.number % 3 == 1:
        joined.options["return_counts"] = True
        joined.details = [case.count(src) for src in range(size)]
    return joined


def _scatterv(case: Case, rank: int, size: int) -> Expectation:
    pieces = [case.rows(case.root or 0, dst) for dst in range(size)]
    whole, counts = np.concatenate(pieces), [len(piece) for piece in pieces]
    by_root = (
        Expectation(whole, np.array_split(whole, size)[rank]),
        Expectation(whole, pieces[rank], options={"counts": counts}),
        Expectation(pieces, pieces[rank]),
    )[case.number % 3]
    return by_root if rank == case.root else Expectation(None, by_root.result)


def _alltoallv(case: Case, rank: int, size: int) -> Expectation:
    peers = range(size)
    return Expectation([case.rows(rank, p) for p in peers], [case.rows(p, rank) for p in peers])


def _along_the_last_axis(expected: Expectation, case: Case) -> Expectation:
    """In every other case."""

    def turned(rows: Any) -> Any:
        if isinstance(rows, list):
            return list(map(turned, rows))
        return None if rows is None else np.moveaxis(rows, 0, -1).copy()

    if case.number % 2 == 0:
        return expected
    options = {**expected.options, "axis": -1}
    return replace(expected, x=turned(expected.x), result=turned(expected.result), options=options)


def _redistribute(case: Case, rank: int, size: int) -> Expectation:
    whole = np.concatenate([case.rows(src) for src in range(size)])
    axis = case.number % whole.ndim
    expected = Expectation(case.rows(rank), np.array_split(whole, size, axis)[rank])
    expected.options.update(from_axis=0, to_axis=axis)
    if case.number % 5 == 0:  # all to the last rank
        expected.options["counts"] = [0] * (size - 1) + [whole.shape[axis]]
        expected.result = np.split(whole, [0] * (size - 1), axis)[rank]
    return expected


def _exchange(case: Case, rank: int, size: int) -> Expectation:
    def dst(src: int) -> Array:
        return (case.number + src - np.arange(case.count(src)) * (case.number % 3)) % size

    pieces = [case.rows(src)[dst(src) == rank] for src in range(size)]
    expected = Expectation(case.rows(rank), np.concatenate(pieces), options={"dst": dst(rank)})
    if case.number % 2:
        expected.options["return_counts"] = True
        expected.details = [len(piece) for piece in pieces]
    return expected


def _around_a_ring(case: Case, rank: int, size: int) -> Expectation:
    after, before = (rank + 1) % size, (rank - 1) % size
    options = {"dst": after, "src": before, "tag": case.number % 5}
    return Expectation(case.piece(rank), case.piece(before), options=options)


def _parts(case: Case) -> list[Case]:
    """Arrays of several shapes and, where the op allows, several dtypes, for one fused call."""
    other = np.dtype("i2" if case.op in ("and", "or", "xor") else "f8")
    return [
        case,
        replace(case, number=case.number + 1, dtype=other, shape=(2, 2)),
        replace(case, number=case.number + 2, shape=(3,)),
    ]


def _allreduce_many(case: Case, rank: int, size: int) -> Expectation:
    parts = [_folded(part, rank, size) for part in _parts(case)]
    return Expectation(
        [p.x for p in parts], [p.result for p in parts], [p.tolerance for p in parts]
    )


def _broadcast_many(case: Case, rank: int, size: int) -> Expectation:
    parts = _parts(case)
    return Expectation([p.piece(rank) for p in parts], [p.piece(case.root or 0) for p in parts])


# Each takes the case, the rank and the group's size.
EXPECTATIONS: dict[str, Callable[[Case, int, int], Expectation]] = {
    "allreduce": _folded,
    "reduce": lambda case, rank, size: _folded(case, rank, size if rank == case.root else 0),
    "scan": lambda case, rank, _: _folded(case, rank, rank + 1),
    "exscan": _exscan,
    "fsum": _fsum,
    "reduce_scatter": _reduce_scatter,
    "broadcast": _broadcast,
    "gather": _gather,
    "allgather": _gather,
    "scatter": _scatter,
    "alltoall": _alltoall,
    "gatherv": lambda case, *place: _along_the_last_axis(_gatherv(case, *place), case),
    "allgatherv": lambda case, *place: _along_the_last_axis(_gatherv(case, *place), case),
    "scatterv": lambda case, *place: _along_the_last_axis(_scatterv(case, *place), case),
    "alltoallv": _alltoallv,
    "redistribute": _redistribute,
    "exchange": _exchange,
    "allreduce_many": _allreduce_many,
    "broadcast_many": _broadcast_many,
    "send": _around_a_ring,
    "recv": _around_a_ring,
    "sendrecv": _around_a_ring,
}
