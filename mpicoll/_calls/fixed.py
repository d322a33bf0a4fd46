"""The collectives in which every rank's piece has the same shape: one step each."""

from __future__ import annotations

from typing import Any

from mpicoll._arrays.buffers import Buffer, as_bytes
from mpicoll._arrays.dtypes import checked_op, spec_of
from mpicoll._arrays.overlap import any_in_place, apart_from, each_apart_from
from mpicoll._calls.agreement import Agreement
from mpicoll._calls.arguments import NUMPY, Arrays, Output
from mpicoll._calls.plan import Plan
from mpicoll._engine._native import DEVICE, IN_PLACE, UNSIZED, Operation
from mpicoll._engine.call import (
    ALLGATHER,
    ALLTOALL,
    BARRIER,
    BROADCAST,
    EXSCAN,
    FROM_ROOT,
    GATHER,
    REDUCE_SCATTER,
    REDUCTIONS,
    SCATTER,
    TO_ROOT,
    Call,
    checked_rank,
)
from mpicoll._engine.inner import Program
from mpicoll._gpu.step import Step

_STACKED_INPUT = frozenset({SCATTER, REDUCE_SCATTER, ALLTOALL})
_STACKED_OUTPUT = frozenset({GATHER, ALLGATHER, ALLTOALL})
_GROUPED = frozenset({GATHER, SCATTER, ALLTOALL})


def plan(agreement: Agreement, call: Call) -> Plan:
    kind, rank, arrays = call.kind, agreement.rank, agreement.arrays
    step, output = Step(kind, checked_rank(call.root, "root", agreement.size)), None
    if rank != step.root and kind in FROM_ROOT:
        output = _prepare_receiver(step, call.x if kind is BROADCAST else None, call.out, arrays)
    elif kind is not BARRIER:
        output = _prepare_sender(step, call, rank, agreement.size, arrays)
    step.flags |= arrays.flags

    def deliver(result: Any) -> Any:
        return result if output is None else output.deliver()

    def program(held: Operation | None) -> Program[Any]:
        nonlocal output
        if step.flags & DEVICE:
            yield from agreement.take_turn()
        met = yield from agreement.agree(step, held)
        if step.flags & UNSIZED:
            assert step.spec is not None
            try:
                output = arrays.allocate(step.origin, step.spec.element, step.spec.shape)
            except Exception as fault:  # torch reports a full GPU as a RuntimeError
                yield from agreement.refuse(fault)
                raise
            step.target, step.block = output.buffer, step.spec.nbytes
        # Ranks that passed no array have now made one, and have yet to say where it is.
        transport = yield from (
            agreement.confirm(arrays.flags) if met & UNSIZED else agreement.route(met)
        )
        if step.block:
            yield from transport.move(step)
        return deliver(None)

    plain = Call(kind, step.source, step.target, step.op, step.root)
    return Plan(program, plain, deliver, step.origin)


def plan_connect(agreement: Agreement, call: Call) -> Plan:
    agreement.arrays.device_work()  # for its place in the launch order

    def connect(_: Operation | None) -> Program[None]:
        yield from agreement.take_turn()
        yield from agreement.agree(Step(BARRIER))
        yield from agreement.router.connect()

    return Plan(connect)


def _prepare_sender(step: Step, call: Call, rank: int, size: int, arrays: Arrays) -> Output | None:
    kind = call.kind
    stacked_input, stacked_output = kind in _STACKED_INPUT, kind in _STACKED_OUTPUT
    if stacked_input:
        x = arrays.read_stack(call.x, size, may_be_list=kind in _GROUPED)
    else:
        x = arrays.read(call.x)
    spec = step.spec = spec_of(x.element, x.shape[1:] if stacked_input else x.shape)
    step.origin, step.source, step.block = x.origin, x.buffer, spec.nbytes
    if kind in REDUCTIONS:
        step.op = checked_op(call.op, x.element)
    if (rank != step.root and kind in TO_ROOT) or (rank == 0 and kind is EXSCAN):
        return None

    if stacked_output:
        output = arrays.output_stack(call.out, x.origin, spec, size, may_be_list=kind in _GROUPED)
    else:
        output = arrays.output(arrays.out(call.out), x.origin, spec.element, spec.shape)
    step.target = output.buffer
    if call.out is None:
        return output
    if kind in _GROUPED and arrays.on_device:
        _keep_pieces_apart(step, rank, size)
    else:
        in_place = (stacked_output - stacked_input) * rank * spec.nbytes
        step.source = apart_from(x.buffer, output.buffer, in_place)
    return output


def _keep_pieces_apart(step: Step, rank: int, size: int) -> None:
    """Copies only those pieces of the input that writing the result could change too early."""

    def listed(buffer: Buffer, is_stacked: bool) -> list[Buffer]:
        if not is_stacked or type(buffer) is list:
            return list(buffer) if is_stacked else [buffer]
        rows = as_bytes(buffer, (size, step.block))
        return [rows[index] for index in range(size)]

    kind = step.movement
    sources, targets = (
        listed(step.source, kind is not GATHER),
        listed(step.target, kind is not SCATTER),
    )
    if kind is GATHER:
        (step.source,) = each_apart_from(sources, targets, [targets[rank]])
    elif kind is SCATTER:
        own = [targets[0] if index == rank else None for index in range(size)]
        step.source = each_apart_from(sources, targets, own)
    else:
        step.source = each_apart_from(sources, targets, targets)
        step.flags |= IN_PLACE * any_in_place(step.source, targets)


def _prepare_receiver(step: Step, x: Any, argument: Any, arrays: Arrays) -> Output | None:
    """For a rank that only receives from the root: `x`, else `out`, says what it expects."""
    out = arrays.out(argument)
    if x is not None:
        spec, origin = arrays.describe(x)
    elif out is not None:
        spec, origin = out.spec, NUMPY
    else:
        step.flags = UNSIZED
        arrays.expect_any_kind()
        return None
    step.spec, step.block = spec, spec.nbytes
    output = arrays.output(out, origin, spec.element, spec.shape)
    step.target = output.buffer
    return output
