"""The collectives in which every rank's piece has the same shape: one step each."""

from __future__ import annotations

from typing import Any

from mpicoll import arrays
from mpicoll.agreement import Agreement
from mpicoll.call import (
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
    Label,
    checked_rank,
)
from mpicoll.dtypes import checked_op, spec_of
from mpicoll.overlap import apart_from
from mpicoll.step import UNSIZED, Program, Step

_STACKED_INPUT = frozenset({SCATTER, REDUCE_SCATTER, ALLTOALL})
_STACKED_OUTPUT = frozenset({GATHER, ALLGATHER, ALLTOALL})


def start(agreement: Agreement, call: Call, label: Label) -> Program[Any]:
    return run(agreement, prepare(call, agreement.rank, agreement.size, label))


def run(agreement: Agreement, step: Step) -> Program[Any]:
    yield from agreement.perform(step)
    return None if step.output is None else step.output.deliver()


def prepare(call: Call, rank: int, size: int, label: Label) -> Step:
    kind = call.kind
    root = checked_rank(call.root, "root", size)
    step = Step(kind, kind, root, label)
    if kind is BARRIER:
        return step
    if rank != root and kind in FROM_ROOT:
        _prepare_receiver(step, call.x if kind is BROADCAST else None, call.out)
        return step

    stacked_input = kind in _STACKED_INPUT
    x = arrays.read_stack(call.x, size) if stacked_input else arrays.read(call.x)
    spec = step.spec = spec_of(x.element, x.shape[1:] if stacked_input else x.shape)
    step.origin, step.source, step.block = x.origin, x.buffer, spec.nbytes
    if kind in REDUCTIONS:
        step.op = checked_op(call.op, x.element)
    if (rank != root and kind in TO_ROOT) or (rank == 0 and kind is EXSCAN):
        return step

    stacked_output = kind in _STACKED_OUTPUT
    if stacked_output:
        output = arrays.output_stack(call.out, x.origin, spec, size)
    else:
        output = arrays.output(call.out, x.origin, spec.element, spec.shape)
    step.write_to(output)
    if call.out is not None:
        in_place = (stacked_output - stacked_input) * rank * spec.nbytes
        step.source = apart_from(x.buffer, output.buffer, in_place)
    return step


def _prepare_receiver(step: Step, x: Any, out: Any) -> None:
    """For a rank that only receives from the root: `x`, else `out`, says what it expects."""
    if x is not None:
        spec, origin = arrays.describe(x)
    elif out is not None:
        spec, origin = arrays.describe(arrays.writable(out), "out")
    else:
        step.flags = UNSIZED
        return
    step.spec, step.block = spec, spec.nbytes
    step.write_to(arrays.output(out, origin, spec.element, spec.shape))
