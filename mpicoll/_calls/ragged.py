"""The `v` collectives, on arrays of any kind.

Python runs one if some rank has a GPU array, an `out` that does not fit, or pieces unlike the
others'. Ranks settle dtype and row shape, and send the row counts. They then check or allocate
their outputs, and confirm that all could. Only then do the rows move, by grouped send/recv.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mpicoll._arrays.buffers import Buffer, as_bytes
from mpicoll._arrays.dtypes import Spec, spec_of
from mpicoll._arrays.overlap import any_in_place, apart_from, each_apart_from
from mpicoll._arrays.pieces import axis_among, joined_shape, row_shape
from mpicoll._arrays.slabs import Slabs
from mpicoll._calls import joining
from mpicoll._calls.agreement import Agreement
from mpicoll._calls.arguments import Arrays, Input, Out, Output, is_array, is_pieces
from mpicoll._calls.axes import Block, checked_axis, checked_counts, read_block, shares
from mpicoll._calls.plan import Plan
from mpicoll._engine._native import IN_PLACE, UNSIZED, Operation
from mpicoll._engine.call import (
    ALLGATHER,
    ALLTOALL,
    GATHER,
    SCATTER,
    TO_ROOT,
    Call,
    checked_rank,
)
from mpicoll._engine.inner import Program
from mpicoll._gpu import grouped
from mpicoll._gpu.step import Step


def _block_of(piece: Input, axis: int = 0) -> Block:
    return Block(piece, spec_of(piece.element, row_shape(piece.shape, axis)), piece.shape[axis])


def _count(
    agreement: Agreement, step: Step, held: Operation | None, counts: int | Sequence[int]
) -> Program[tuple[Spec, Any]]:
    """The shape of one row, and the count or counts that this rank is sent."""
    yield from joining.agree(agreement, step, held, is_empty=not np.any(counts))
    assert step.spec is not None
    counting = Call(step.movement, np.array(counts, np.int64), root=step.root)
    received = yield from agreement.inner.run(counting)
    return step.spec, None if received is None else received.tolist()


def _output(arrays: Arrays, out: Out | None, step: Step, count: int) -> Output:
    assert step.spec is not None
    shape = joined_shape(step.spec.shape, step.axis, count)
    return arrays.output(out, step.origin, step.spec.element, shape)


def plan_gather(agreement: Agreement, call: Call) -> Plan:
    """gatherv and allgatherv."""
    rank, arrays, to_root = agreement.rank, agreement.arrays, call.kind in TO_ROOT
    root, with_counts = checked_rank(call.root, "root", agreement.size), bool(call.with_details)
    axis = checked_axis(call.axis)
    block = read_block(arrays, call.x, axis=axis)
    step = Step(GATHER if to_root else ALLGATHER, root, block.row, origin=block.x.origin, axis=axis)
    out = arrays.out(call.out) if not to_root or rank == root else None
    stand_in = arrays.stand_in(out)

    def deliver(result: Any) -> Any:
        if stand_in is None:
            return result
        return (stand_in.deliver(), result[1]) if with_counts else stand_in.deliver()

    def program(held: Operation | None) -> Program[Any]:
        row, counts = yield from _count(agreement, step, held, block.length)
        if counts is None:
            mine, transport = yield from joining.confirmed(
                agreement, lambda: (block.as_joined(row), 0)
            )
            return (yield from grouped.gather(transport, as_bytes(mine), (), root))
        if agreement.lineage is not None:
            agreement.lineage.note_cut(counts)

        def prepare() -> tuple[tuple[Output, Slabs, Buffer], int]:
            along = axis_among(len(row.shape) + 1, axis)
            output = _output(arrays, out, step, sum(counts))
            own_place = None if along else sum(counts[:rank]) * row.nbytes
            mine = apart_from(block.as_joined(row), output.buffer, own_place)
            return (output, Slabs(output.buffer, along, counts), mine), 0

        (output, slabs, mine), transport = yield from joining.confirmed(agreement, prepare)
        if to_root:
            yield from grouped.gather(transport, as_bytes(mine), slabs.pieces, root)
        else:
            yield from grouped.allgather(transport, as_bytes(mine), slabs.pieces)
        slabs.unpack()
        return (output.deliver(), counts) if with_counts else output.deliver()

    target = stand_in and stand_in.buffer
    plain = Call(call.kind, block.x.buffer, target, root=root, with_details=with_counts, axis=axis)
    return Plan(program, plain if block.has_axes(axis) else None, deliver, step.origin)


def _to_scatter(
    call: Call, axis: int, size: int, arrays: Arrays
) -> tuple[Block, list[int], list[Buffer] | None]:
    """The root's array, or one that is like all its pieces; their counts; and those pieces."""
    given = None if call.counts is None else checked_counts(call.counts, size)
    whole = f"indices of axis {axis} of x" if axis else "rows of x"
    if not is_pieces(call.x):
        block = read_block(arrays, call.x, axis=axis)
        axis_among(len(block.x.shape), axis)
        return block, shares(given, size, block.length, whole), None
    inputs = arrays.read_pieces(call.x, size, "x", ragged=True, axis=axis)
    axis_among(len(inputs[0].shape), axis)
    counts = [piece.shape[axis] for piece in inputs]
    if given is not None and shares(given, size, sum(counts), whole) != counts:
        raise ValueError("counts differs from the lengths of the pieces of x. Leave it away")
    return _block_of(inputs[0], axis), counts, [piece.buffer for piece in inputs]


def plan_scatter(agreement: Agreement, call: Call) -> Plan:
    size, arrays = agreement.size, agreement.arrays
    root, axis = checked_rank(call.root, "root", size), checked_axis(call.axis)
    step, counts, pieces = Step(SCATTER, root, flags=UNSIZED, axis=axis), list[int](), None
    block = None
    if agreement.rank == root:
        block, counts, pieces = _to_scatter(call, axis, size, arrays)
        step = Step(SCATTER, root, block.row, origin=block.x.origin, axis=axis)
    out = arrays.out(call.out)
    stand_in = arrays.stand_in(out)
    if block is None and out is None:
        arrays.expect_any_kind()

    def program(held: Operation | None) -> Program[Any]:
        _, count = yield from _count(agreement, step, held, counts)

        def prepare() -> tuple[tuple[Output, Slabs | None, list[Buffer]], int]:
            output, slabs = _output(arrays, out, step, count), None
            outgoing = list(map(as_bytes, pieces or ()))
            if block is not None and pieces is None:
                slabs = Slabs(block.x.buffer, axis % len(block.x.shape), counts)
                outgoing = slabs.pieces
            if out is not None and outgoing:
                own = [output.buffer if rank == root else None for rank in range(size)]
                outgoing = each_apart_from(outgoing, [output.buffer], own)
            return (output, slabs, outgoing), 0

        (output, slabs, outgoing), transport = yield from joining.confirmed(agreement, prepare)
        if slabs is not None:
            slabs.pack()
        yield from grouped.scatter(transport, outgoing, as_bytes(output.buffer), root)
        return output.deliver()

    x = block and block.x.buffer
    if pieces is not None:  # Along a later axis the engine takes only a whole array.
        x = np.concatenate(pieces, axis) if axis and not arrays.on_device else pieces
    given = None if x is None or x is pieces else counts
    plain = Call(call.kind, x, stand_in and stand_in.buffer, root=root, counts=given, axis=axis)
    return Plan(program, plain, lambda r: stand_in.deliver() if stand_in else r, step.origin)


def plan_alltoall(agreement: Agreement, call: Call) -> Plan:
    size, arrays = agreement.size, agreement.arrays
    if not (
        isinstance(call.x, (list, tuple)) or (is_array(call.x) and getattr(call.x, "shape", None))
    ):
        raise TypeError(f"pieces must be a list of {size} arrays; got {type(call.x).__name__}")
    inputs = arrays.read_pieces(call.x, size, "pieces", ragged=True)
    outs = [None] * size if call.out is None else arrays.out_pieces(call.out, size)
    step = Step(ALLTOALL, 0, _block_of(inputs[0]).row, origin=inputs[0].origin)
    sources = [x.buffer for x in inputs]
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
            outgoing = [as_bytes(Block(x, row, x.shape[0]).as_joined(row)) for x in inputs]
            incoming = [as_bytes(output.buffer) for output in outputs]
            if call.out is not None:
                outgoing = each_apart_from(outgoing, incoming, incoming)
            in_place = call.out is not None and any_in_place(outgoing, incoming)
            return (outputs, outgoing, incoming, in_place), IN_PLACE * in_place

        (outputs, outgoing, incoming, in_place), transport = yield from joining.confirmed(
            agreement, prepare
        )
        yield from grouped.alltoall(transport, outgoing, incoming, in_place=in_place)
        results = [output.deliver() for output in outputs]
        return results if call.out is None else call.out

    return Plan(program, Call(call.kind, sources, targets or None), deliver, step.origin)
