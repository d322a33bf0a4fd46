"""The reductions that NCCL lacks, or would get wrong, a chunk at a time."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from mpicoll._arrays.buffers import as_bytes
from mpicoll._arrays.device_buffer import DeviceBuffer
from mpicoll._arrays.dtypes import element_of, spec_of
from mpicoll._engine.call import ALLREDUCE, EXSCAN, REDUCE, REDUCE_SCATTER
from mpicoll._engine.inner import Program
from mpicoll._gpu import grouped
from mpicoll._gpu.folds import Fold, fold_for
from mpicoll._gpu.nccl.launcher import Launcher
from mpicoll._gpu.step import Step

CHUNK_BYTES = 32 << 20

# Infinity, above which a magnitude is NaN; and the bit that makes infinity a NaN.
_NAN_BITS = {
    "float16": (0x7C00, 0x200),
    "bfloat16": (0x7F80, 0x40),
    "float32": (0x7F80_0000, 0x40_0000),
    "float64": (0x7FF0 << 48, 0x8 << 48),
}


def reduce(transport: Launcher, step: Step) -> Program[None]:
    assert step.spec is not None
    name, size = step.spec.element.name, transport.size
    pieces = size if step.movement is REDUCE_SCATTER else 1
    chunk = max(CHUNK_BYTES // pieces // 16 * 16, 16)
    rows = as_bytes(step.source, (pieces, step.block))
    for start in range(0, step.block, chunk):
        part = slice(start, start + chunk)
        sources = [rows[row][part] for row in range(pieces)]
        target = None if step.target is None else as_bytes(step.target)[part]
        if name in _NAN_BITS and step.movement in (ALLREDUCE, REDUCE):
            yield from _extreme_with_nan(transport, step, name, sources[0], target)
        else:
            fold = fold_for(step.spec.element, step.op, transport.work.gpu.cupy)
            yield from _by_exchange(transport, step, fold, sources, target)


def _extreme_with_nan(
    transport: Launcher, step: Step, name: str, source: Any, target: Any
) -> Program[None]:
    """NCCL's own min or max, and a second reduction that says where any rank had NaN."""
    assert step.spec is not None
    gpu, word = transport.work.gpu, np.dtype(f"u{step.spec.element.dtype.itemsize}")
    infinity, quiet = map(word.type, _NAN_BITS[name])
    kernels = _extreme_with_nan, word, target is None
    yield from transport.before_kernels(kernels)
    with gpu.on(transport.stream):
        is_nan = (source.as_cupy(word) & word.type(np.iinfo(word).max >> 1)) > infinity
    marks = DeviceBuffer(transport.work, transport.stream, is_nan.data.ptr, is_nan.shape)
    spec = spec_of(element_of(marks.dtype), marks.shape)
    transport.launch(replace(step, source=source, target=target, block=source.nbytes))
    transport.launch(Step(step.movement, step.root, spec, "max", target=marks, block=marks.nbytes))
    if target is not None:
        yield from transport.before_kernels(kernels)
        with gpu.on(transport.stream):
            bits = target.as_cupy(word)
            bits[:] = gpu.cupy.where(is_nan, infinity | quiet, bits)
    gpu.note_loaded(kernels)


def _by_exchange(
    transport: Launcher, step: Step, fold: Fold, sources: list[Any], target: Any
) -> Program[None]:
    """Each rank gets one slice of every input, folds it with CuPy, and sends the results out."""
    rank, size, movement = transport.rank, transport.size, step.movement
    itemsize = fold.stored.itemsize
    lengths = [len(source) for source in sources]
    if movement is not REDUCE_SCATTER:
        count = lengths[0] // itemsize
        lengths = [(count // size + (peer < count % size)) * itemsize for peer in range(size)]
        sources = grouped.split(sources[0], lengths)
    rows, inbox = transport.scratch((size, lengths[rank] // itemsize), fold.stored)
    inbox = inbox.as_bytes((size, lengths[rank]))
    yield from grouped.alltoall(transport, sources, inbox, in_place=False)

    # Row r becomes the fold of rows 0 to r: each for a scan, else only the last.
    is_scan = movement not in (ALLREDUCE, REDUCE, REDUCE_SCATTER)
    kernels = fold, is_scan, size
    yield from transport.before_kernels(kernels)
    with transport.work.gpu.on(transport.stream):
        totals = fold.widen(rows[0]).copy()
        for peer in range(1, size):
            fold.combine(totals, fold.widen(rows[peer]), totals)
            if is_scan or peer == size - 1:
                result = totals.copy() if fold.is_mean else totals
                fold.average(result, peer + 1)
                fold.store(result, rows[peer])
    if lengths[rank]:
        transport.work.gpu.note_loaded(kernels)

    folded = inbox[size - 1]
    if movement is REDUCE_SCATTER:
        transport.work.copy_bytes(target.pointer, folded.pointer, folded.nbytes)
        return
    pieces = [folded[:0]] * size if target is None else grouped.split(target, lengths)
    if movement is ALLREDUCE:
        yield from grouped.allgather(transport, folded, pieces)
    elif movement is REDUCE:
        yield from grouped.gather(transport, folded, pieces, step.root)
    else:
        prefixes = [inbox[peer] for peer in range(size)]
        if movement is EXSCAN:
            prefixes = [folded[:0], *prefixes[:-1]]
        yield from grouped.alltoall(transport, prefixes, pieces, in_place=False)
