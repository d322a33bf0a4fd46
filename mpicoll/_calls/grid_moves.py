"""Making a grid, and moving a whole array to and from its blocks.

Ranks compare the grid, settle the dtype, and confirm that all have their memory. The blocks then
move as the pieces of a `v` call do.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from mpicoll._arrays.buffers import Buffer, as_bytes
from mpicoll._arrays.device_buffer import DeviceBuffer
from mpicoll._arrays.dtypes import Spec, spec_of
from mpicoll._calls import joining
from mpicoll._calls.agreement import Agreement
from mpicoll._calls.arguments import Input, Output
from mpicoll._calls.boxes import Packed
from mpicoll._calls.grid_layout import Layout, key_of
from mpicoll._calls.plan import Plan
from mpicoll._engine._native import DEVICE, FAULTY, UNSIZED, Operation
from mpicoll._engine.call import ALLGATHER, BARRIER, GATHER, SCATTER, Call, Kind, checked_rank
from mpicoll._engine.inner import Program
from mpicoll._faults.diagnosis import Report, diagnose, report_on
from mpicoll._gpu import grouped, order
from mpicoll._gpu.step import Step
from mpicoll._gpu.transport import Transport
from mpicoll.errors import MismatchError, Refusal

T = TypeVar("T")


def with_grid(report: Report, layout: Layout, **settings: object) -> Report:
    shown = {"grid": layout.shape, "dims": layout.dims, "periodic": layout.periodic, **settings}
    words: dict[str, Any] = {name: str(v) for name, v in shown.items() if v is not None}
    return report._replace(variant=report.variant._replace(**words))


def _agree_on_grid(
    agreement: Agreement, root: int, layout: Layout, **settings: object
) -> Program[None]:
    if (yield from agreement.meet(Step(BARRIER, root), key_of(layout, settings))) & FAULTY:
        report = report_on(agreement.kind, None, None, root, agreement._label, None)
        reports = yield from agreement.inner.allgather_objects(
            with_grid(report, layout, **settings)
        )
        unexplained = MismatchError(f"{agreement.context}: ranks differ. Nothing was written.")
        raise Refusal(diagnose(agreement.context, reports) or unexplained)


def plan_grid(agreement: Agreement, call: Call) -> Plan:
    """For `Group.grid`; and with an axis, for `Grid.along`."""
    shape, dims, periodic, *axes = call.x
    layout = Layout.checked(shape, dims, periodic, agreement.size)
    along = layout.checked_axis(*axes) if axes else None
    return Plan(lambda _: _agree_on_grid(agreement, 0, layout, along=along))


def _confirmed(
    agreement: Agreement, prepare: Callable[[], T]
) -> Program[tuple[T, Transport | None]]:
    """The transport is None if all arrays are on the host, where the engine moves them."""
    try:
        prepared = prepare()
    except Exception as fault:  # torch reports a full GPU as a RuntimeError
        yield from agreement.refuse(fault)
        raise
    if (flags := agreement.arrays.flags) & DEVICE:
        yield from agreement.take_turn()
    met = yield from agreement.agree(Step(BARRIER, flags=flags))
    if met & DEVICE:
        return prepared, (yield from agreement.route(met))
    order.leave(agreement.arrays.work)
    return prepared, None


def _cell_of(x: Input, layout: Layout) -> Spec:
    return spec_of(x.element, x.shape[len(layout.shape) :])


def _clear(buffer: Buffer) -> None:
    if not isinstance(buffer, DeviceBuffer):
        as_bytes(buffer).fill(0)
    elif buffer.nbytes:
        with buffer.work.gpu.on(buffer.work.stream):
            buffer.as_cupy(np.dtype(np.uint8)).fill(0)


def plan_scatter(agreement: Agreement, call: Call) -> Plan:
    rank, size, arrays = agreement.rank, agreement.size, agreement.arrays
    layout: Layout = call.counts.layout
    layout.check_size(size)
    widths, root = layout.checked_widths(call.counts.widths), checked_rank(call.root, "root", size)
    step, out = Step(SCATTER, root, flags=UNSIZED), arrays.out(call.out)
    pieces: Sequence[Buffer] = ()
    if rank == root:
        x = arrays.read(call.x)
        if x.shape[: len(layout.shape)] != layout.shape:
            raise ValueError(
                f"x must have the grid's shape {layout.shape}, before any further axes; got "
                f"{x.shape}"
            )
        step = Step(SCATTER, root, _cell_of(x, layout), origin=x.origin)
        blocks = [layout.block_of(peer) for peer in range(size)]
        pieces = Packed(x.buffer, blocks, may_be_itself=out is None).pack().pieces
    elif out is None:
        arrays.expect_any_kind()

    def prepare() -> tuple[Output, Packed]:
        assert step.spec is not None
        shape = layout.padded_shape(rank, widths) + step.spec.shape
        output = arrays.output(out, step.origin, step.spec.element, shape)
        interior = layout.interior_of(rank, widths)
        return output, Packed(output.buffer, [interior], may_be_itself=not any(widths))

    def program(_: Operation | None) -> Program[Any]:
        yield from _agree_on_grid(agreement, root, layout, halo=widths)
        yield from agreement.agree(step)
        (output, block), transport = yield from _confirmed(agreement, prepare)
        if transport is None:
            yield from agreement.inner.run(Call(Kind.SCATTERV, pieces, block.flat, root=root))
        else:
            yield from grouped.scatter(transport, pieces, block.flat, root)
        if any(widths):
            _clear(output.buffer)
        block.unpack()
        return output.deliver()

    return Plan(program)


def plan_gather(agreement: Agreement, call: Call) -> Plan:
    """gather and allgather."""
    rank, size, arrays = agreement.rank, agreement.size, agreement.arrays
    layout: Layout = call.counts.layout
    layout.check_size(size)
    widths, root = layout.checked_widths(call.counts.widths), checked_rank(call.root, "root", size)
    x, to_root = arrays.read(call.x), call.kind is Kind.GRID_GATHER
    layout.check_block(rank, widths, x.shape)
    receives, interior = rank == root or not to_root, layout.interior_of(rank, widths)
    is_empty = any(part.start == part.stop for part in interior)
    step = Step(GATHER if to_root else ALLGATHER, root, _cell_of(x, layout), origin=x.origin)
    out = arrays.out(call.out) if receives else None

    def prepare() -> tuple[Buffer, Output | None, Packed | None]:
        assert step.spec is not None
        element, shape = step.spec.element, layout.shape + step.spec.shape
        source = x.buffer if is_empty else x.widened(element).buffer
        mine = Packed(source, [interior], may_be_itself=out is None).pack().flat
        if not receives:
            return mine, None, None
        output = arrays.output(out, step.origin, element, shape)
        blocks = [layout.block_of(peer) for peer in range(size)]
        return mine, output, Packed(output.buffer, blocks, may_be_itself=True)

    def program(_: Operation | None) -> Program[Any]:
        yield from _agree_on_grid(agreement, root, layout, halo=widths)
        yield from joining.agree(agreement, step, None, is_empty=is_empty)
        (mine, output, blocks), transport = yield from _confirmed(agreement, prepare)
        pieces = blocks.pieces if blocks else ()
        if transport is None:
            kind = Kind.GATHERV if to_root else Kind.ALLGATHERV
            yield from agreement.inner.run(Call(kind, mine, blocks and blocks.flat, root=root))
        elif to_root:
            yield from grouped.gather(transport, mine, pieces, root)
        else:
            yield from grouped.allgather(transport, mine, pieces)
        if blocks is None or output is None:
            return None
        blocks.unpack()
        return output.deliver()

    return Plan(program)
