"""redistribute, on arrays of any kind. Python runs one when it would run a `v` call."""

from __future__ import annotations

from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from mpicoll._arrays.overlap import apart_from
from mpicoll._arrays.pieces import axis_among, joined_shape
from mpicoll._arrays.slabs import Slabs
from mpicoll._calls import joining
from mpicoll._calls.agreement import Agreement
from mpicoll._calls.arguments import Output
from mpicoll._calls.axes import checked_axis, checked_counts, read_block, shares
from mpicoll._calls.plan import Plan
from mpicoll._engine._native import Operation, entries_key
from mpicoll._engine.call import ALLGATHER, ALLTOALL, Call
from mpicoll._engine.inner import Program
from mpicoll._gpu.step import Step
from mpicoll._gpu.transport import Transport

Waves = list[list[int]]


def _overlaps(own: list[int], others: list[int], rank: int) -> list[int]:
    """How much of this rank's part of one split lies in each part of another."""
    start = sum(own[:rank])
    return [
        max(min(end, start + own[rank]) - max(begin, start), 0)
        for begin, end in pairwise(accumulate(others, initial=0))
    ]


def _waves(rank: int, size: int, direction: int, *, in_halves: bool) -> Waves:
    """The peers round the ring, and last this rank."""
    ring = [(rank + direction * distance) % size for distance in range(1, size + 1)]
    return [ring[: size // 2], ring[size // 2 :]] if in_halves and size > 1 else [ring]


class _End(NamedTuple):
    slabs: Slabs
    waves: Waves


def _move(transport: Transport, source: _End, target: _End) -> Program[None]:
    rank, outgoing, incoming = transport.rank, source.slabs, target.slabs
    for receivers, senders in zip(source.waves, target.waves, strict=True):
        outgoing.pack(receivers)
        yield from transport.exchange(
            [(peer, outgoing.pieces[peer]) for peer in receivers if peer != rank],
            [(peer, incoming.pieces[peer]) for peer in senders if peer != rank],
            (incoming.pieces[rank], outgoing.pieces[rank]) if rank in senders else None,
        )
        incoming.unpack(senders)


def plan(agreement: Agreement, call: Call) -> Plan:
    rank, size, arrays = agreement.rank, agreement.size, agreement.arrays
    axes = {
        "from_axis": checked_axis(call.axis, "from_axis"),
        "to_axis": checked_axis(call.dst, "to_axis"),
    }
    from_axis, to_axis = axes.values()
    counts = None if call.counts is None else checked_counts(call.counts, size)
    block, out = read_block(arrays, call.x, "x", **axes), arrays.out(call.out)
    stand_in = arrays.stand_in(out)

    def program(held: Operation | None) -> Program[Any]:
        terms = joining.Terms({"x": block.row}, not block.length, axes, {"counts": counts})
        key = entries_key(None, (block.row.key, to_axis, *(counts or ())))
        step = Step(ALLTOALL, axis=from_axis)
        row = (yield from joining.settle(agreement, step, held, terms, key))[1]["x"]
        lengths = (yield from agreement.inner.run(Call(ALLGATHER, np.int64(block.length)))).tolist()
        if agreement.lineage is not None:
            agreement.lineage.note_cut(lengths)

        def prepare() -> tuple[tuple[Output, _End, _End], int]:
            old, new = (axis_among(len(row.shape) + 1, axis, name) for name, axis in axes.items())
            shape = list(joined_shape(row.shape, old, sum(lengths)))
            wanted = shares(counts, size, shape[new], "indices of the whole array's to_axis")
            shape[new] = wanted[rank]
            output = arrays.output(out, block.x.origin, row.element, tuple(shape))
            cuts, joins = wanted if block.length else [0] * size, lengths
            if old == new:
                cuts, joins = _overlaps(lengths, wanted, rank), _overlaps(wanted, lengths, rank)
            # If both ends need stand-ins, these together then take no more than a block.
            ahead, behind = (_waves(rank, size, d, in_halves=min(old, new) > 0) for d in (1, -1))
            x = apart_from(block.as_joined(row), output.buffer, None)
            source = _End(Slabs(x, new, cuts, ahead), ahead)
            return (output, source, _End(Slabs(output.buffer, old, joins, behind), behind)), 0

        (output, source, target), transport = yield from joining.confirmed(agreement, prepare)
        yield from _move(transport, source, target)
        return output.deliver()

    # What the engine would decline is left to the program, where all ranks raise alike.
    shape, is_sound = block.x.shape, block.has_axes(from_axis, to_axis)
    if is_sound and counts is not None:
        rebalances = (from_axis - to_axis) % len(shape) == 0
        is_sound = max(counts) * size < 1 << 63 and (rebalances or sum(counts) == shape[to_axis])
    target = stand_in and stand_in.buffer
    plain = Call(call.kind, block.x.buffer, target, counts=counts, dst=to_axis, axis=from_axis)
    return Plan(
        program,
        plain if is_sound else None,
        lambda result: stand_in.deliver() if stand_in else result,
        block.x.origin,
    )
