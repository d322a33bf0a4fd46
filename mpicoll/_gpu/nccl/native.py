"""Which steps are exactly one of NCCL's own collectives."""

from __future__ import annotations

from typing import Any, NamedTuple

from mpicoll._engine.call import ALLGATHER, ALLREDUCE, BROADCAST, REDUCE, REDUCE_SCATTER, Kind
from mpicoll._gpu.step import Step

_METHODS = {
    ALLREDUCE: "allReduce",
    REDUCE: "reduce",
    REDUCE_SCATTER: "reduceScatter",
    BROADCAST: "broadcast",
    ALLGATHER: "allGather",
}
_INTEGERS = frozenset({"int8", "uint8", "int32", "uint32", "int64", "uint64"})
FLOATS = frozenset({"float16", "bfloat16", "float32", "float64"})
_PARTS = {"complex64": "float32", "complex128": "float64"}
_BOOL_OPS = {"and": "min", "prod": "min", "min": "min", "or": "max", "max": "max"}


class NativeCall(NamedTuple):
    method: str
    arguments: tuple[int, ...]  # between the two buffers and the stream


def reduction(nccl: Any, movement: Kind, root: int, count: int, name: str, op: str) -> NativeCall:
    datatype = getattr(nccl, f"NCCL_{name.upper()}")
    operator = getattr(nccl, "NCCL_AVG" if op == "mean" else f"NCCL_{op.upper()}")
    return NativeCall(
        _METHODS[movement], (count, datatype, operator, *[root] * (movement is REDUCE))
    )


def native_call(nccl: Any, step: Step, size: int) -> NativeCall | None:
    """None where NCCL lacks the dtype or op, or would give another value than the host."""
    movement, op = step.movement, step.op
    if movement not in _METHODS or step.spec is None:
        return None
    if op is None:
        root = [step.root] * (movement is BROADCAST)
        return NativeCall(_METHODS[movement], (step.block, nccl.NCCL_UINT8, *root))
    name = step.spec.element.name
    # On one rank, the mean of NCCL 2.19 to 2.29.3 can leave the last elements unwritten.
    if op == "mean" and size == 1:
        op = "sum"
    count = step.block // step.spec.element.dtype.itemsize
    if name == "bool" and op in _BOOL_OPS:
        return reduction(nccl, movement, step.root, count, "uint8", _BOOL_OPS[op])
    if name in _PARTS and op in ("sum", "mean"):
        return reduction(nccl, movement, step.root, 2 * count, _PARTS[name], op)
    # Its min and max of floats drop NaN.
    if (name in _INTEGERS and op in ("sum", "prod", "min", "max")) or (
        name in FLOATS and op in ("sum", "prod", "mean")
    ):
        return reduction(nccl, movement, step.root, count, name, op)
    return None
