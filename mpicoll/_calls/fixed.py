"""The collectives in which every rank's piece has the same shape: one step each."""

from __future__ import annotations

from typing import Any

from mpicoll._arrays.buffers import Buffer, as_bytes
from mpicoll._arrays.dtypes import Origin, checked_op, spec_of
from mpicoll._arrays.overlap import any_in_place, apart_from, each_apart_from
from mpicoll._calls import exact, joining
from mpicoll._calls.agreement import Agreement
from mpicoll._calls.arguments import NUMPY, Arrays, Input, Output
from mpicoll._calls.folds import reductions
from mpicoll._calls.plan import Plan
from mpicoll._engine._native import DEVICE, EXACT, FAULTY, IN_PLACE, UNSIZED, Operation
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
    kind, rank, size, arrays = call.kind, agreement.rank, agreement.size, agreement.arrays
    step, x, output = Step(kind, checked_rank(call.root, "root", size)), None, None
    if rank != step.root and kind in FROM_ROOT:
        output = _prepare_receiver(step, call.x if kind is BROADCAST else None, call.out, arrays)
    elif kind is not BARRIER:
        x = _read(call, size, arrays)
        if kind in REDUCTIONS and reductions.takes(call):
            return reductions.plan(agreement, call, step.root, x)
        try:
            output = _prepare_sender(step, call, x, rank, size, arrays)
        except TypeError:
            if not (kind in _STACKED_OUTPUT and x.element.has_strings):
                raise
            step.flags |= FAULTY  # `out` may yet fit the widest rank's strings
    step.flags |= arrays.flags

    def deliver(result: Any) -> Any:
        return result if output is None else output.deliver()

    def program(held: Operation | None) -> Program[Any]:
        nonlocal output
        if step.flags & DEVICE:
            yield from agreement.take_turn()
        if kind in _STACKED_OUTPUT:
            met = yield from joining.agree(agreement, step, held)
        else:
            met = yield from agreement.agree(step, held)
        if met & EXACT:
            yield from exact.check(agreement, step)
        try:
            if step.flags & UNSIZED:
                assert step.spec is not None
                output = arrays.allocate(step.origin, step.spec.element, step.spec.shape)
                step.target, step.block = output.buffer, step.spec.nbytes
            elif met & FAULTY:
                assert x is not None and step.spec is not None
                wide = x.widened(step.spec.element)
                output = _prepare_sender(step, call, wide, rank, size, arrays)
        except Exception as fault:  # torch reports a full GPU as a RuntimeError
            yield from agreement.refuse(fault)
            raise
        # Ranks that have only now made their outputs have yet to say where they are.
        is_late = met & (UNSIZED | FAULTY)
        transport = yield from (
            agreement.confirm(arrays.flags) if is_late else agreement.route(met)
        )
        if step.block:
            yield from transport.move(step)
        return deliver(None)

    if step.flags & FAULTY:
        return Plan(program)
    plain = Call(kind, step.source, step.target, step.op, step.root)
    origin = Origin.PYTHON_INTS if step.flags & EXACT else step.origin
    return Plan(program, plain, deliver, origin)


def plan_connect(agreement: Agreement, call: Call) -> Plan:
    agreement.arrays.device_work()  # for its place in the launch order

    def connect(_: Operation | None) -> Program[None]:
        yield from agreement.take_turn()
        yield from agreement.agree(Step(BARRIER))
        yield from agreement.router.connect()

    return Plan(connect)


def _read(call: Call, size: int, arrays: Arrays) -> Input:
    if call.kind in _STACKED_INPUT:
        return arrays.read_stack(call.x, size, may_be_list=call.kind in _GROUPED, op=call.op)
    return arrays.read(call.x, op=call.op)


def _prepare_sender(
    step: Step, call: Call, x: Input, rank: int, size: int, arrays: Arrays
) -> Output | None:
    kind = call.kind
    stacked_input, stacked_output = kind in _STACKED_INPUT, kind in _STACKED_OUTPUT
    spec = step.spec = spec_of(x.element, x.shape[1:] if stacked_input else x.shape)
    step.origin, step.source, step.block = x.origin, x.buffer, spec.nbytes
    if kind in REDUCTIONS:
        step.op = checked_op(call.op, x.element)
        step.flags |= exact.flag_for(step.op, x.has_python_ints)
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
