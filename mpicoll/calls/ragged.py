"""The `v` collectives.

Each has three parts. A first step compares dtype and row shape, and carries the row counts. Ranks
then check or allocate their outputs, and a second step confirms that all could. Only then do the
rows move, by grouped send/recv.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from mpicoll import arrays
from mpicoll.agreement import Agreement
from mpicoll.arrays import Buffer, Input, Output, as_bytes
from mpicoll.call import (
    ALLGATHER,
    ALLTOALL,
    GATHER,
    SCATTER,
    TO_ROOT,
    Call,
    Kind,
    Label,
    checked_rank,
)
from mpicoll.dtypes import Spec, spec_of
from mpicoll.overlap import apart_from, each_apart_from
from mpicoll.step import UNSIZED, Program, Step
from mpicoll.transports import grouped

T = TypeVar("T")


def _rows(x: object) -> Input:
    rows = arrays.read(x)
    if not rows.shape:
        raise ValueError("x is 0-d, but needs a first axis to count along. Use np.atleast_1d")
    return rows


def _counting_step(
    call: Call, movement: Kind, root: int, label: Label, like: Input | None, counts: Sequence[int]
) -> Step:
    step = Step(call.kind, movement, root, label)
    step.block = np.dtype(np.int64).itemsize
    if like is None:
        step.flags = UNSIZED
    else:
        step.spec, step.origin = spec_of(like.element, like.shape[1:]), like.origin
        step.source = np.array(counts, np.int64)
    return step


def _count(agreement: Agreement, step: Step, expected: int) -> Program[tuple[Spec, list[int]]]:
    """The shape of one row, and the counts that this rank is sent."""
    counts = np.empty(expected, np.int64)
    step.target = counts if expected else None
    yield from agreement.perform(step)
    assert step.spec is not None
    return step.spec, counts.tolist()


def _confirmed(agreement: Agreement, step: Step, prepare: Callable[[], T]) -> Program[T]:
    try:
        prepared = prepare()
    except (ValueError, TypeError, MemoryError) as fault:
        yield from agreement.confirm(step.kind, step.label, fault)
        raise
    yield from agreement.confirm(step.kind, step.label, None)
    return prepared


def _output(out: Any, step: Step, row: Spec, count: int, name: str = "out") -> Output:
    return arrays.output(out, step.origin, row.element, (count, *row.shape), name)


def start_gather(agreement: Agreement, call: Call, label: Label) -> Program[Any]:
    """gatherv and allgatherv."""
    rank, size, to_root = agreement.rank, agreement.size, call.kind in TO_ROOT
    root = checked_rank(call.root, "root", size)
    x = _rows(call.x)
    step = _counting_step(call, GATHER if to_root else ALLGATHER, root, label, x, x.shape[:1])

    def run() -> Program[Any]:
        if to_root and rank != root:
            yield from _count(agreement, step, 0)
            yield from agreement.confirm(call.kind, label, None)
            yield from grouped.gather(agreement.transport, as_bytes(x.buffer), (), root)
            return None
        row, counts = yield from _count(agreement, step, size)
        output = yield from _confirmed(
            agreement, step, lambda: _output(call.out, step, row, sum(counts))
        )
        mine = as_bytes(apart_from(x.buffer, output.buffer, sum(counts[:rank]) * row.nbytes))
        pieces = grouped.split(as_bytes(output.buffer), [count * row.nbytes for count in counts])
        if to_root:
            yield from grouped.gather(agreement.transport, mine, pieces, root)
        else:
            yield from grouped.allgather(agreement.transport, mine, pieces)
        return (output.deliver(), counts) if call.with_details else output.deliver()

    return run()


def _checked_counts(counts: Any, size: int, total: int) -> list[int]:
    if counts is None:
        return [total // size + (rank < total % size) for rank in range(size)]
    try:
        checked = [operator.index(count) for count in counts]
    except TypeError:
        raise TypeError(f"counts must be a list of {size} integers; got {counts!r}") from None
    if len(checked) != size:
        raise ValueError(f"counts must have {size} entries, one for each rank; got {len(checked)}")
    if min(checked) < 0:
        raise ValueError(f"counts cannot be negative; got {min(checked)}")
    if sum(checked) != total:
        raise ValueError(f"counts must add up to the {total} rows of x; got {sum(checked)}")
    return checked


def _split_rows(call: Call, size: int) -> tuple[Input, list[int], list[Buffer]]:
    """The root's side of scatterv: an array that is like all pieces, their counts and bytes."""
    if arrays.is_pieces(call.x):
        inputs = arrays.read_pieces(call.x, size, "x", ragged=True)
        counts = [piece.shape[0] for piece in inputs]
        if call.counts is not None and _checked_counts(call.counts, size, sum(counts)) != counts:
            raise ValueError("counts differs from the lengths of the pieces of x. Leave it away")
        return inputs[0], counts, [as_bytes(piece.buffer) for piece in inputs]
    x = _rows(call.x)
    counts = _checked_counts(call.counts, size, x.shape[0])
    row_bytes = spec_of(x.element, x.shape[1:]).nbytes
    return x, counts, grouped.split(as_bytes(x.buffer), [count * row_bytes for count in counts])


def start_scatter(agreement: Agreement, call: Call, label: Label) -> Program[Any]:
    root = checked_rank(call.root, "root", agreement.size)
    like, counts, pieces = (
        _split_rows(call, agreement.size) if agreement.rank == root else (None, [], [])
    )
    step = _counting_step(call, SCATTER, root, label, like, counts)

    def run() -> Program[Any]:
        row, (count,) = yield from _count(agreement, step, 1)
        output = yield from _confirmed(agreement, step, lambda: _output(call.out, step, row, count))
        mine = as_bytes(output.buffer)
        outgoing = [
            apart_from(piece, mine, 0 if rank == root else None) if call.out is not None else piece
            for rank, piece in enumerate(pieces)
        ]
        yield from grouped.scatter(agreement.transport, outgoing, mine, root)
        return output.deliver()

    return run()


def start_alltoall(agreement: Agreement, call: Call, label: Label) -> Program[Any]:
    size, out = agreement.size, call.out
    if not (isinstance(call.x, (list, tuple)) or (arrays.is_array(call.x) and call.x.ndim)):
        raise TypeError(f"pieces must be a list of {size} arrays; got {type(call.x).__name__}")
    inputs = arrays.read_pieces(call.x, size, "pieces", ragged=True)
    if out is not None:
        arrays.check_out_pieces(out, size)
    step = _counting_step(call, ALLTOALL, 0, label, inputs[0], [x.shape[0] for x in inputs])

    def outputs_for(row: Spec, counts: list[int]) -> list[Output]:
        return [
            _output(None if out is None else out[rank], step, row, count, f"out[{rank}]")
            for rank, count in enumerate(counts)
        ]

    def run() -> Program[Any]:
        row, counts = yield from _count(agreement, step, size)
        outputs = yield from _confirmed(agreement, step, lambda: outputs_for(row, counts))
        outgoing = [as_bytes(x.buffer) for x in inputs]
        incoming = [as_bytes(output.buffer) for output in outputs]
        if out is not None:
            outgoing = each_apart_from(outgoing, incoming)
        yield from grouped.alltoall(agreement.transport, outgoing, incoming, in_place=True)
        results = [output.deliver() for output in outputs]
        return results if out is None else out

    return run()
