"""Arrays that each node holds once: `broadcast_shared` and `zeros_shared`."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from mpicoll._arrays.buffers import Buffer, HostBuffer, as_bytes
from mpicoll._arrays.device_buffer import DeviceBuffer
from mpicoll._arrays.dtypes import Spec, element_of, numpy_dtype, spec_of
from mpicoll._calls.agreement import Agreement
from mpicoll._calls.node_file import NodeFile
from mpicoll._calls.plan import Plan
from mpicoll._engine import _native
from mpicoll._engine._native import UNSIZED, Operation
from mpicoll._engine.call import BARRIER, BROADCAST, Call, checked_rank
from mpicoll._engine.inner import Program
from mpicoll._gpu import order
from mpicoll._gpu.step import Step
from mpicoll._launch.memory import available_memory
from mpicoll.errors import Refusal, Unavailable, name_bytes, raise_first_problem

_CHUNK_BYTES = 8 << 20


def plan_zeros(agreement: Agreement, call: Call) -> Plan:
    shape, dtype = call.x
    unit = np.zeros((), dtype)  # which has axes if the dtype does
    spec = spec_of(element_of(unit.dtype), np.broadcast_to(0, shape).shape + unit.shape)

    def program(_: Operation | None) -> Program[HostBuffer]:
        yield from agreement.agree(Step(BARRIER, spec=spec))
        return np.ndarray(spec.shape, numpy_dtype(spec.element), (yield from _map(agreement, spec)))

    return Plan(program)


def plan_broadcast(agreement: Agreement, call: Call) -> Plan:
    rank, arrays = agreement.rank, agreement.arrays
    step = Step(BROADCAST, checked_rank(call.root, "root", agreement.size))
    if rank == step.root:
        step.source = arrays.read_in_any_layout(call.x)
        step.spec = spec_of(element_of(step.source.dtype), step.source.shape)
    elif call.x is not None:
        step.spec, _ = arrays.describe(call.x)
    else:
        step.flags = UNSIZED

    def program(_: Operation | None) -> Program[HostBuffer]:
        order.leave(arrays.work)  # nothing is launched on NCCL
        yield from agreement.agree(step)
        assert step.spec is not None
        memory = yield from _map(agreement, step.spec)
        if rank == step.root:
            yield from _fill(agreement, memory, step.source)
        if rank in (writers := _writers(agreement.roster.nodes, step.root)):
            yield from _pass_down(agreement, memory, writers)
        yield from agreement.agree(Step(BARRIER))
        _native.seal_bytes(memory)
        return np.ndarray(step.spec.shape, numpy_dtype(step.spec.element), memory)

    return Plan(program)


def _map(agreement: Agreement, spec: Spec) -> Program[HostBuffer]:
    """The node's zeroed bytes. Raises on all ranks or on none."""
    inner, roster, nbytes = agreement.inner, agreement.roster, spec.nbytes
    if not nbytes:
        return _native.map_bytes(-1, 0)
    mapped: list[HostBuffer] = []
    with NodeFile(inner, roster, nbytes) as file:
        if roster.local_rank == 0 and nbytes > (room := available_memory()):
            file.problem = (
                f"{name_bytes(nbytes)} do not fit in the {name_bytes(int(room))} of memory that "
                "are left. Ask for more (Slurm: --mem), or split the array among the ranks"
            )
        yield from file.open()
        # Each rank reserves a share, which spreads the pages over the NUMA nodes.
        share = -(-nbytes // len(roster.on_node))
        start = roster.local_rank * share
        yield from file.reserve(start, min(start + share, nbytes))
        with file.noting("the array cannot be mapped"):
            if not file.problem:
                mapped.append(_native.map_bytes(file.descriptor, nbytes))
    problems = yield from inner.allgather_objects(file.problem)
    try:
        raise_first_problem(problems, range(inner.size))
    except Unavailable as reason:
        mapped.clear()  # which the error's traceback would keep
        text = f"{agreement.context}: {reason}. The group still works."
        raise Refusal(MemoryError(text)) from None
    return mapped.pop()


def _writers(nodes: tuple[int, ...], root: int) -> list[int]:
    """One rank of each node, the root first."""
    writers = {nodes[root]: root}
    for rank, node in enumerate(nodes):
        writers.setdefault(node, rank)
    return list(writers.values())


def _parts(target: HostBuffer, source: HostBuffer) -> Iterator[tuple[HostBuffer, HostBuffer]]:
    """Of about a chunk each, so that signals are heard during a long copy."""
    if target.nbytes <= _CHUNK_BYTES or target.size == 1:
        yield target, source
    elif len(target) == 1:
        yield from _parts(target[0], source[0])
    else:
        middle = len(target) // 2
        yield from _parts(target[:middle], source[:middle])
        yield from _parts(target[middle:], source[middle:])


def _fill(agreement: Agreement, flat: HostBuffer, source: Buffer) -> Program[None]:
    if isinstance(source, DeviceBuffer):
        transport, data = agreement.router.staged(agreement.arrays.work), as_bytes(source)
        for at in range(0, len(flat), _CHUNK_BYTES):
            part = slice(at, at + _CHUNK_BYTES)
            yield from transport.copy_own(flat[part], data[part])
            yield True
        return
    whole = np.ndarray(source.shape, element_of(source.dtype).dtype, flat)
    for target, values in _parts(whole, source):
        target[...] = values
        yield True


def _pass_down(agreement: Agreement, data: HostBuffer, writers: list[int]) -> Program[None]:
    """A binary tree, in which a writer passes one chunk on while the next one comes."""
    place = writers.index(agreement.rank)
    children = writers[2 * place + 1 : 2 * place + 3]
    last = data[:0]
    for at in range(0, len(data) + _CHUNK_BYTES if len(writers) > 1 else 0, _CHUNK_BYTES):
        chunk = data[at : at + _CHUNK_BYTES]
        sends = [(child, last) for child in children if len(last)]
        receives = [(writers[(place - 1) // 2], chunk)] if place and len(chunk) else []
        yield from agreement.inner.trade(sends, receives)
        last = chunk
