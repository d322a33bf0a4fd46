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

from mpicoll._arrays.buffers import Buffer, as_bytes
from mpicoll._arrays.dtypes import Spec, spec_of
from mpicoll._arrays.overlap import any_in_place, apart_from, each_apart_from
from mpicoll._calls.arguments import Arrays, Input, Out, Output, is_array, is_pieces
from mpicoll._engine.call import (
    ALLGATHER,
    ALLTOALL,
    BARRIER,
    GATHER,
    SCATTER,
    TO_ROOT,
    Call,
    Kind,
    Label,
    checked_rank,
)
from mpicoll._engine.progress import is_from_signal_handler
from mpicoll._gpu import grouped
from mpicoll.agreement import Agreement
from mpicoll.step import IN_PLACE, UNSIZED, Program, Step
from mpicoll.transports.interface import Transport

T = TypeVar("T")


def _rows(x: object, arrays: Arrays) -> Input:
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


def _confirmed(
    agreement: Agreement, counting: Step, arrays: Arrays, prepare: Callable[[Step], T]
) -> Program[tuple[T, Transport]]:
    """The second step. `prepare` makes this rank's outputs, and may add to the step's flags."""
    step = Step(counting.kind, BARRIER, 0, counting.label)
    try:
        prepared = prepare(step)
    except Exception as fault:  # torch reports a full GPU as a RuntimeError
        if is_from_signal_handler(fault):
            raise
        yield from agreement.refuse(step.kind, step.label, fault)
        raise
    step.locate(arrays)
    return prepared, (yield from agreement.perform(step))


def _output(arrays: Arrays, out: Out | None, counting: Step, count: int) -> Output:
    assert counting.spec is not None
    return arrays.output(out, counting.origin, counting.spec.element, (count, *counting.spec.shape))


def start_gather(agreement: Agreement, call: Call, label: Label, arrays: Arrays) -> Program[Any]:
    """gatherv and allgatherv."""
    rank, size, to_root = agreement.rank, agreement.size, call.kind in TO_ROOT
    root = checked_rank(call.root, "root", size)
    x = _rows(call.x, arrays)
    step = _counting_step(call, GATHER if to_root else ALLGATHER, root, label, x, x.shape[:1])
    has_result = not to_root or rank == root
    out = arrays.out(call.out) if has_result else None

    def only_send() -> Program[None]:
        yield from _count(agreement, step, 0)
        _, transport = yield from _confirmed(agreement, step, arrays, lambda _: None)
        yield from grouped.gather(transport, as_bytes(x.buffer), (), root)

    def run() -> Program[Any]:
        row, counts = yield from _count(agreement, step, size)

        def prepare(_: Step) -> tuple[Output, Buffer]:
            output = _output(arrays, out, step, sum(counts))
            return output, apart_from(x.buffer, output.buffer, sum(counts[:rank]) * row.nbytes)

        (output, mine), transport = yield from _confirmed(agreement, step, arrays, prepare)
        pieces = grouped.split(as_bytes(output.buffer), [count * row.nbytes for count in counts])
        if to_root:
            yield from grouped.gather(transport, as_bytes(mine), pieces, root)
        else:
            yield from grouped.allgather(transport, as_bytes(mine), pieces)
        return (output.deliver(), counts) if call.with_details else output.deliver()

    return run() if has_result else only_send()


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
    """The root's side of scatterv: an array that is like all pieces, their counts and bytes."""
    if is_pieces(call.x):
        inputs = arrays.read_pieces(call.x, size, "x", ragged=True)
        counts = [piece.shape[0] for piece in inputs]
        if call.counts is not None and _checked_counts(call.counts, size, sum(counts)) != counts:
            raise ValueError("counts differs from the lengths of the pieces of x. Leave it away")
        return inputs[0], counts, [as_bytes(piece.buffer) for piece in inputs]
    x = _rows(call.x, arrays)
    counts = _checked_counts(call.counts, size, x.shape[0])
    row_bytes = spec_of(x.element, x.shape[1:]).nbytes
    return x, counts, grouped.split(as_bytes(x.buffer), [count * row_bytes for count in counts])


def start_scatter(agreement: Agreement, call: Call, label: Label, arrays: Arrays) -> Program[Any]:
    size = agreement.size
    root = checked_rank(call.root, "root", size)
    like, counts, pieces = (
        _split_rows(call, size, arrays) if agreement.rank == root else (None, [], [])
    )
    step = _counting_step(call, SCATTER, root, label, like, counts)
    out = arrays.out(call.out)
    if like is None and out is None:
        arrays.expect_any_kind()

    def run() -> Program[Any]:
        _, (count,) = yield from _count(agreement, step, 1)

        def prepare(_: Step) -> tuple[Output, list[Buffer]]:
            output = _output(arrays, out, step, count)
            if out is None or not pieces:
                return output, pieces
            own = [output.buffer if rank == root else None for rank in range(size)]
            return output, each_apart_from(pieces, [output.buffer], own)

        (output, outgoing), transport = yield from _confirmed(agreement, step, arrays, prepare)
        yield from grouped.scatter(transport, outgoing, as_bytes(output.buffer), root)
        return output.deliver()

    return run()


def start_alltoall(agreement: Agreement, call: Call, label: Label, arrays: Arrays) -> Program[Any]:
    size = agreement.size
    if not (
        isinstance(call.x, (list, tuple)) or (is_array(call.x) and getattr(call.x, "shape", None))
    ):
        raise TypeError(f"pieces must be a list of {size} arrays; got {type(call.x).__name__}")
    inputs = arrays.read_pieces(call.x, size, "pieces", ragged=True)
    outs = [None] * size if call.out is None else arrays.out_pieces(call.out, size)
    step = _counting_step(call, ALLTOALL, 0, label, inputs[0], [x.shape[0] for x in inputs])

    def run() -> Program[Any]:
        _, counts = yield from _count(agreement, step, size)

        def prepare(confirming: Step) -> tuple[list[Output], list[Buffer], list[Buffer], bool]:
            outputs = [_output(arrays, out, step, k) for out, k in zip(outs, counts, strict=True)]
            outgoing = [as_bytes(x.buffer) for x in inputs]
            incoming = [as_bytes(output.buffer) for output in outputs]
            if call.out is None:
                return outputs, outgoing, incoming, False
            outgoing = each_apart_from(outgoing, incoming, incoming)
            in_place = any_in_place(outgoing, incoming)
            confirming.flags |= IN_PLACE * in_place
            return outputs, outgoing, incoming, in_place

        prepared, transport = yield from _confirmed(agreement, step, arrays, prepare)
        outputs, outgoing, incoming, in_place = prepared
        yield from grouped.alltoall(transport, outgoing, incoming, in_place=in_place)
        results = [output.deliver() for output in outputs]
        return results if call.out is None else call.out

    return run()
