"""exchange, on arrays of any kind. Python runs one when it would run a `v` call.

Rows on a GPU stay there. Their order is worked out on the host, which needs the counts anyway.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpicoll._arrays import tensors
from mpicoll._arrays.buffers import Buffer, as_bytes
from mpicoll._arrays.device_buffer import DeviceBuffer
from mpicoll._arrays.dtypes import Origin, Spec
from mpicoll._arrays.overlap import any_overlap
from mpicoll._arrays.slabs import Slabs, bytes_beside
from mpicoll._calls import joining
from mpicoll._calls.agreement import Agreement
from mpicoll._calls.arguments import Arrays, Out, Output, is_pieces
from mpicoll._calls.axes import Block, read_block
from mpicoll._calls.nesting import Nesting, rebuilt
from mpicoll._calls.plan import Plan
from mpicoll._engine._native import Operation, entries_key
from mpicoll._engine.call import ALLTOALL, Call
from mpicoll._engine.inner import Program
from mpicoll._gpu import grouped
from mpicoll._gpu.step import Step
from mpicoll.errors import shorten

_INDEX = np.dtype(np.int64)


def plan(agreement: Agreement, call: Call) -> Plan:
    exchange = _Exchange(agreement, call)
    return Plan(exchange.run, exchange.plain_call(), exchange.deliver_plain)


def _nesting_of(rows: Any) -> Nesting | None:
    """None for one array."""
    if not isinstance(rows, (tuple, Mapping)):
        return None
    if not rows:
        raise ValueError("rows holds no array. For no rows, pass arrays of length 0")
    return Nesting(
        type(rows), tuple(rows) if isinstance(rows, Mapping) else None, (None,) * len(rows)
    )


def _entries(container: Any, nesting: Nesting | None, name: str) -> list[Any]:
    if nesting is None:
        return [container]
    keys, count = nesting.keys, len(nesting.parts)
    if keys is None and not (isinstance(container, (list, tuple)) and len(container) == count):
        raise TypeError(f"{name} must be a tuple of {count} arrays, as rows is")
    if keys is not None and not (isinstance(container, Mapping) and set(container) == set(keys)):
        raise TypeError(f"{name} must be a dict with the keys of rows, {shorten(str(list(keys)))}")
    return [container[key] for key in keys or range(count)]


def _read_rows(arrays: Arrays, value: Any, name: str, length: int) -> Block:
    if is_pieces(value):
        raise TypeError(
            f"{name} is a {type(value).__name__} of arrays. If they are rows, stack them. If each "
            "has a row for each entry of dst, pass one flat tuple or dict of them as rows"
        )
    block = read_block(arrays, value, name)
    if block.length != length:
        raise ValueError(
            f"dst must have a rank for each of the {block.length} rows of {name}; got {length}"
        )
    return block


def _read_dst(arrays: Arrays, value: Any) -> Buffer:
    dst = arrays.read(value, "dst")
    arrays.on_host = False  # else a list of ranks would keep rows on a GPU from NCCL
    if len(dst.shape) != 1:
        raise ValueError(f"dst must be 1-d, with a rank for each row; got shape {dst.shape}")
    if not dst.shape[0]:  # `[]` makes floats
        return np.empty(0, _INDEX)
    if dst.element.dtype.kind not in "iu":
        raise TypeError(f"dst must hold integers; got {dst.element.name}. Use dst.astype(int)")
    return dst.buffer


def _check_ranks(dst: NDArray[Any], size: int) -> None:
    if len(dst) and (dst.min() < 0 or dst.max() >= size):
        row = int(np.argmax((dst < 0) | (dst > min(size - 1, np.iinfo(dst.dtype).max))))
        raise ValueError(
            f"dst[{row}] must be a rank of this group, from 0 to {size - 1}; got {dst[row]}. "
            "To drop a row, leave it out of rows and dst"
        )


def _take_on_gpu(target: DeviceBuffer, source: DeviceBuffer, order: DeviceBuffer) -> None:
    work, count = source.work, len(source)
    word = np.dtype(f"u{np.gcd.reduce([8, source.nbytes // count, source.pointer])}")
    with work.gpu.on(work.stream):
        rows, out = (buffer.as_cupy(word).reshape(count, -1) for buffer in (source, target))
        work.gpu.cupy.take(rows, order.as_cupy(_INDEX), axis=0, out=out)


class _Exchange:
    def __init__(self, agreement: Agreement, call: Call) -> None:
        self._agreement, self._call, arrays = agreement, call, agreement.arrays
        self._nesting = nesting = _nesting_of(call.x)
        subscripts = nesting.subscripts() if nesting else [""]
        self._dst = _read_dst(arrays, call.dst)
        self._blocks = {
            f"rows{at}": _read_rows(arrays, value, f"rows{at}", len(self._dst))
            for at, value in zip(subscripts, _entries(call.x, nesting, "rows"), strict=True)
        }
        if type(self._dst) is not DeviceBuffer:
            _check_ranks(self._dst, agreement.size)
        self._outs: list[Out | None] = [None] * len(subscripts)
        if call.out is not None:
            outs = zip(_entries(call.out, nesting, "out"), subscripts, strict=True)
            self._outs = [arrays.out(out, f"out{at}") for out, at in outs]
            views = [out.view for out in self._outs if out is not None]
            if len(views) < len(subscripts):
                raise TypeError("each entry of out must be an array; got None")
            if any_overlap(views):
                raise ValueError("the entries of out overlap each other. Pass separate arrays")
        self._stand_ins = list(filter(None, map(arrays.stand_in, self._outs)))
        # For the sorted rows, and their order. Made now, while this is the caller's thread.
        self._on_gpu = {
            name: bytes_beside(buffer, buffer.nbytes)
            for name, block in self._blocks.items()
            if type(buffer := block.x.buffer) is DeviceBuffer and buffer.nbytes
        }
        if self._on_gpu:
            like = next(iter(self._on_gpu.values()))
            self._order_on_gpu = bytes_beside(like, len(self._dst) * _INDEX.itemsize)

    def _plain(self, buffers: list[Buffer]) -> Any:
        nesting = self._nesting
        return buffers[0] if nesting is None else rebuilt(tuple, nesting.plain_keys, buffers)

    def plain_call(self) -> Call | None:
        if self._agreement.arrays.on_device:
            return None
        rows = self._plain([block.x.buffer for block in self._blocks.values()])
        outs = self._plain([out.buffer for out in self._stand_ins]) if self._stand_ins else None
        return Call(self._call.kind, rows, outs, dst=self._dst, with_details=True)

    def _result(self, arrays: list[Any], counts: list[int]) -> Any:
        rows = self._call.out
        if rows is None:
            rows = self._nesting.filled(iter(arrays)) if self._nesting else arrays[0]
        return (rows, counts) if self._call.with_details else rows

    def deliver_plain(self, result: Any) -> Any:
        rows, counts = result
        if self._stand_ins:
            return self._result([stand_in.deliver() for stand_in in self._stand_ins], counts)
        found = [rows] if self._nesting is None else rows.values() if type(rows) is dict else rows
        arrays = [
            tensors.as_tensor(array) if block.x.origin is Origin.CPU_TENSOR else array
            for array, block in zip(found, self._blocks.values(), strict=True)
        ]
        return self._result(arrays, counts)

    def _fetch_dst(self) -> Program[NDArray[Any]]:
        """Before the meeting, so that a rank out of range on a GPU is refused as on the host."""
        agreement, dst = self._agreement, self._dst
        if type(dst) is DeviceBuffer:
            stager = agreement.router.staged(agreement.arrays.work)
            try:
                fetched = stager.host_memory(dst.nbytes)
                yield from stager.copy_own(fetched, as_bytes(dst))
                _check_ranks(dst := fetched.view(dst.dtype), agreement.size)
            except (ValueError, MemoryError) as fault:
                yield from agreement.refuse(fault)
        return np.asarray(dst, np.min_scalar_type(agreement.size))  # which NumPy sorts by radix

    def _sort_on_gpu(self, order: NDArray[Any]) -> None:
        work = self._agreement.arrays.work
        stager = self._agreement.router.staged(work)
        assert work is not None and work.stream is not None
        pinned = stager.host_memory(len(order) * _INDEX.itemsize)
        pinned.view(_INDEX)[:] = order
        stager.copy(self._order_on_gpu, pinned)
        for name, target in self._on_gpu.items():
            _take_on_gpu(target, self._blocks[name].x.buffer, self._order_on_gpu)
        work.depend_on(work.stream)

    def _settle(self, held: Operation | None) -> Program[Mapping[str, Spec]]:
        nesting, rows = self._nesting, {name: block.row for name, block in self._blocks.items()}
        keys = tuple(row.key for row in rows.values())
        container = "array" if nesting is None else "tuple" if nesting.keys is None else "dict"
        others = {"container": container, **dict.fromkeys(rows, "present")}
        terms = joining.Terms(rows, not len(self._dst), {"axis": 0}, others)
        key = keys[0] if nesting is None else entries_key(nesting.plain_keys, keys)
        return (yield from joining.settle(self._agreement, Step(ALLTOALL), held, terms, key))[1]

    def run(self, held: Operation | None) -> Program[Any]:
        agreement, arrays = self._agreement, self._agreement.arrays
        dst = yield from self._fetch_dst()
        rows = yield from self._settle(held)
        sent = np.bincount(dst, minlength=agreement.size).astype(_INDEX)
        counts = (yield from agreement.inner.run(Call(ALLTOALL, sent))).tolist()

        def prepare() -> tuple[dict[str, tuple[Output, Buffer]], int]:
            moves, order = {}, np.argsort(dst, kind="stable")
            if agreement.lineage is not None:
                agreement.lineage.note_cut(counts, order)
            if self._on_gpu:
                self._sort_on_gpu(order)
            for (name, block), out in zip(self._blocks.items(), self._outs, strict=True):
                row, source = rows[name], block.as_joined(rows[name])
                output = arrays.output(out, block.x.origin, row.element, (sum(counts), *row.shape))
                is_on_host = type(source) is not DeviceBuffer
                moves[name] = (
                    output,
                    source[order] if is_on_host else self._on_gpu.get(name, source),
                )
            return moves, 0

        moves, transport = yield from joining.confirmed(agreement, prepare)
        for name in sorted(moves):
            output, source = moves[name]
            outgoing = grouped.split(as_bytes(source), (sent * rows[name].nbytes).tolist())
            incoming = Slabs(output.buffer, 0, counts).pieces
            yield from grouped.alltoall(transport, outgoing, incoming, in_place=False)
        return self._result([output.deliver() for output, _ in moves.values()], counts)
