"""The `v` collectives, on arrays of any kind.

Python runs one if some rank has a GPU array, an `out` that does not fit, or pieces unlike the
others'. Ranks settle dtype and row shape, and send the row counts. They then check or allocate
their outputs, and confirm that all could. Only then do the rows move, by grouped send/recv.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from mpicoll._arrays.buffers import Buffer, as_bytes
from mpicoll._arrays.dtypes import Spec, spec_of
from mpicoll._arrays.overlap import any_in_place, apart_from, each_apart_from
from mpicoll._calls import joining
from mpicoll._calls.agreement import Agreement
from mpicoll._calls.arguments import Arrays, Input, Out, Output, is_array, is_pieces
from mpicoll._calls.plan import Plan
from mpicoll._engine._native import IN_PLACE, UNSIZED, Operation
from mpicoll._engine.call import (
    ALLGATHER,
    ALLTOALL,
    GATHER,
    SCATTER,
    TO_ROOT,
    Call,
    Kind,
    checked_rank,
)
from mpicoll._engine.inner import Program
from mpicoll._gpu import grouped
from mpicoll._gpu.step import Step
from mpicoll._gpu.transport import Transport

T = TypeVar("T")


def _rows(x: object, arrays: Arrays) -> Input:
    rows = arrays.read(x)
    if not rows.shape:
        raise ValueError("x is 0-d, but needs a first axis to count along. Use np.atleast_1d")
    return rows


def _step_like(movement: Kind, root: int, like: Input | None) -> Step:
    """Its spec is that of one row."""
    if like is None:
        return Step(movement, root, flags=UNSIZED)
    return Step(movement, root, spec_of(like.element, like.shape[1:]), origin=like.origin)


def _count(
    agreement: Agreement, step: Step, held: Operation | None, counts: int | Sequence[int]
) -> Program[tuple[Spec, Any]]:
    """The shape of one row, and the count or counts that this rank is sent."""
    if step.movement is SCATTER:
        yield from agreement.agree(step, held)
    else:
        yield from joining.agree(agreement, step, held, is_empty=not np.any(counts))
    assert step.spec is not None
    counting = Call(step.movement, np.array(counts, np.int64), root=step.root)
    received = yield from agreement.inner.run(counting)
    return step.spec, None if received is None else received.tolist()


def _confirmed(
    agreement: Agreement, prepare: Callable[[], tuple[T, int]]
) -> Program[tuple[T, Transport]]:
    """`prepare` makes this rank's outputs, and gives any flags of its own."""
    try:
        prepared, flags = prepare()
    except Exception as fault:  # torch reports a full GPU as a RuntimeError
        yield from agreement.refuse(fault)
        raise
    return prepared, (yield from agreement.confirm(flags | agreement.arrays.flags))


def _as_joined(x: Input, row: Spec) -> Buffer:
    return x.widened(row.element).buffer if x.shape[0] else x.buffer


def _output(arrays: Arrays, out: Out | None, step: Step, count: int) -> Output:
    assert step.spec is not None
    return arrays.output(out, step.origin, step.spec.element, (count, *step.spec.shape))


def plan_gather(agreement: Agreement, call: Call) -> Plan:
    """gatherv and allgatherv."""
    rank, arrays, to_root = agreement.rank, agreement.arrays, call.kind in TO_ROOT
    root, with_counts = checked_rank(call.root, "root", agreement.size), bool(call.with_details)
    x = _rows(call.x, arrays)
    step = _step_like(GATHER if to_root else ALLGATHER, root, x)
    out = arrays.out(call.out) if not to_root or rank == root else None
    stand_in = arrays.stand_in(out)

    def deliver(result: Any) -> Any:
        if stand_in is None:
            return result
        return (stand_in.deliver(), result[1]) if with_counts else stand_in.deliver()

    def program(held: Operation | None) -> Program[Any]:
        row, counts = yield from _count(agreement, step, held, x.shape[0])
        if counts is None:
            mine, transport = yield from _confirmed(agreement, lambda: (_as_joined(x, row), 0))
            return (yield from grouped.gather(transport, as_bytes(mine), (), root))

        def prepare() -> tuple[tuple[Output, Buffer], int]:
            output = _output(arrays, out, step, sum(counts))
            own_place = sum(counts[:rank]) * row.nbytes
            return (output, apart_from(_as_joined(x, row), output.buffer, own_place)), 0

        (output, mine), transport = yield from _confirmed(agreement, prepare)
        pieces = grouped.split(as_bytes(output.buffer), [count * row.nbytes for count in counts])
        if to_root:
            yield from grouped.gather(transport, as_bytes(mine), pieces, root)
        else:
            yield from grouped.allgather(transport, as_bytes(mine), pieces)
        return (output.deliver(), counts) if with_counts else output.deliver()

    target = stand_in and stand_in.buffer
    plain = Call(call.kind, x.buffer, target, root=root, with_details=with_counts)
    return Plan(program, plain, deliver, x.origin)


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


def _split_rows(call: Call, size: int, arrays: Arrays) -> tuple[Input, list[int], list[Buffer]]:
    """The root's side of scatterv: an array that is like all pieces, their counts, and them."""
    if is_pieces(call.x):
        inputs = arrays.read_pieces(call.x, size, "x", ragged=True)
        counts = [piece.shape[0] for piece in inputs]
        if call.counts is not None and _checked_counts(call.counts, size, sum(counts)) != counts:
            raise ValueError("counts differs from the lengths of the pieces of x. Leave it away")
        return inputs[0], counts, [piece.buffer for piece in inputs]
    x = _rows(call.x, arrays)
    counts = _checked_counts(call.counts, size, x.shape[0])
    return x, counts, grouped.split(x.buffer, counts)


def plan_scatter(agreement: Agreement, call: Call) -> Plan:
    size, arrays = agreement.size, agreement.arrays
    root = checked_rank(call.root, "root", size)
    like, counts, pieces = (
        _split_rows(call, size, arrays) if agreement.rank == root else (None, [], [])
    )
    step, out = _step_like(SCATTER, root, like), arrays.out(call.out)
    stand_in = arrays.stand_in(out)
    if like is None and out is None:
        arrays.expect_any_kind()

    def program(held: Operation | None) -> Program[Any]:
        _, count = yield from _count(agreement, step, held, counts)

        def prepare() -> tuple[tuple[Output, list[Buffer]], int]:
            output, outgoing = _output(arrays, out, step, count), list(map(as_bytes, pieces))
            if out is not None and pieces:
                own = [output.buffer if rank == root else None for rank in range(size)]
                outgoing = each_apart_from(outgoing, [output.buffer], own)
            return (output, outgoing), 0

        (output, outgoing), transport = yield from _confirmed(agreement, prepare)
        yield from grouped.scatter(transport, outgoing, as_bytes(output.buffer), root)
        return output.deliver()

    plain = Call(call.kind, pieces, stand_in and stand_in.buffer, root=root)
    return Plan(program, plain, lambda r: stand_in.deliver() if stand_in else r, step.origin)


def plan_alltoall(agreement: Agreement, call: Call) -> Plan:
    size, arrays = agreement.size, agreement.arrays
    if not (
        isinstance(call.x, (list, tuple)) or (is_array(call.x) and getattr(call.x, "shape", None))
    ):
        raise TypeError(f"pieces must be a list of {size} arrays; got {type(call.x).__name__}")
    inputs = arrays.read_pieces(call.x, size, "pieces", ragged=True)
    outs = [None] * size if call.out is None else arrays.out_pieces(call.out, size)
    step, sources = _step_like(ALLTOALL, 0, inputs[0]), [x.buffer for x in inputs]
    stand_ins = list(filter(None, map(arrays.stand_in, outs)))
    targets = [stand_in.buffer for stand_in in stand_ins]
    if targets and not arrays.on_device:
        sources = each_apart_from(sources, targets, targets)

    def deliver(result: Any) -> Any:
        for stand_in in stand_ins:
            stand_in.deliver()
        return result if call.out is None else call.out

    def program(held: Operation | None) -> Program[Any]:
        row, counts = yield from _count(agreement, step, held, [x.shape[0] for x in inputs])

        def prepare() -> tuple[tuple[list[Output], list[Buffer], list[Buffer], bool], int]:
            outputs = [_output(arrays, out, step, k) for out, k in zip(outs, counts, strict=True)]
            outgoing = [as_bytes(_as_joined(x, row)) for x in inputs]
            incoming = [as_bytes(output.buffer) for output in outputs]
            if call.out is not None:
                outgoing = each_apart_from(outgoing, incoming, incoming)
            in_place = call.out is not None and any_in_place(outgoing, incoming)
            return (outputs, outgoing, incoming, in_place), IN_PLACE * in_place

        (outputs, outgoing, incoming, in_place), transport = yield from _confirmed(
            agreement, prepare
        )
        yield from grouped.alltoall(transport, outgoing, incoming, in_place=in_place)
        results = [output.deliver() for output in outputs]
        return results if call.out is None else call.out

    return Plan(program, Call(call.kind, sources, targets or None), deliver, step.origin)
