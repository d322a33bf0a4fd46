"""Reads how much of which type a buffer argument holds, by mpi4py's rules.

What mpi4py refuses on one rank alone is `Rejected` here, so that the rank meets no other. The
program may catch mpi4py's error and try again, while the others wait.
"""

from __future__ import annotations

from collections.abc import Sequence
from operator import index
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from mpicoll.mpi4py._datatypes import Incomparable, Mix, mix_of


class Rejected(Exception):
    """mpi4py will raise, before it communicates."""


class Block(NamedTuple):
    length: int  # as MPI counts
    datatype: MPI.Datatype

    def amount(self) -> tuple[int, Mix]:
        mix = mix_of(self.datatype)
        return self.length * self.datatype.size, mix


class Blocks(NamedTuple):
    """One for each peer."""

    sizes: Sequence[int]  # in bytes
    mixes: Sequence[Mix]


def is_in_place(spec: object) -> bool:
    return spec is None or spec is MPI.IN_PLACE or wraps_in_place(spec)


def wraps_in_place(spec: object) -> bool:
    """As in `[MPI.IN_PLACE, MPI.DOUBLE]`, which mpi4py reads as a buffer at that address."""
    return isinstance(spec, (list, tuple)) and len(spec) > 1 and spec[0] is MPI.IN_PLACE


def require(condition: object) -> None:
    if not condition:
        raise Rejected


def integer(value: Any) -> int:
    try:
        return index(value)
    except TypeError:
        raise Rejected from None


def integers(values: Any, length: int) -> list[int]:
    try:
        require(len(values) == length)
        if type(values) is np.ndarray:
            values = values.tolist()
        return [index(values[at]) for at in range(length)]
    except (TypeError, LookupError):
        raise Rejected from None


def _one_or_each(values: Any, length: int) -> list[int]:
    try:
        return [index(values)] * length
    except TypeError:
        return integers(values, length)


def _datatype(given: Any) -> MPI.Datatype:
    if isinstance(given, MPI.Datatype):
        return given
    require(isinstance(given, str) and given in MPI._typedict)
    return MPI._typedict[given]


def _memory(data: Any, given: Any, *, writes: bool) -> tuple[int, MPI.Datatype]:
    """Its bytes, and the datatype that was given or that its format stands for."""
    if data is None or data is MPI.BOTTOM:
        return 0, _datatype(given)
    # Where the buffer protocol fails, mpi4py tries these.
    is_exported = hasattr(data, "__dlpack__") or hasattr(data, "__cuda_array_interface__")
    try:
        view = memoryview(data)
    except (TypeError, ValueError, BufferError) as error:  # as for a tensor, or for NumPy's dates
        require(is_exported or not isinstance(error, TypeError))
        try:
            if given is None:
                given = np.dtype(str(data.dtype).removeprefix("torch.")).char
            return MPI.buffer(data).nbytes, _datatype(given)
        except Exception:
            raise Incomparable from None
    with view:
        if not view.contiguous or (writes and view.readonly):
            require(is_exported and not isinstance(data, np.ndarray))
        if given is None:
            given = MPI.BYTE if isinstance(data, MPI.buffer) else view.format.lstrip("@<")
        return view.nbytes, _datatype(given)


def _fields(spec: Any, pairs: Any) -> tuple[Any, Any, Any, Any]:
    """The data, counts, displacements and datatype. A second item of type `pairs` has both."""
    if not isinstance(spec, (list, tuple)):
        require(spec is not None and spec is not MPI.BOTTOM)
        return spec, None, None, None
    require(2 <= len(spec) <= 4)
    if len(spec) == 4:
        return spec[0], spec[1], spec[2], spec[3]
    data, counts, datatype = (*spec, None)[:3]
    if len(spec) == 2 and isinstance(counts, (MPI.Datatype, str)):
        return data, None, None, counts
    if isinstance(counts, pairs):
        require(len(counts) == 2)
        return data, counts[0], counts[1], datatype
    return data, counts, None, datatype


def _entries(nbytes: int, datatype: MPI.Datatype) -> int:
    if not nbytes:
        return 0
    require(datatype and (extent := datatype.extent) > 0 and not nbytes % extent)
    return nbytes // extent


def block(spec: Any, blocks: int = 1, *, writes: bool) -> Block:
    """Of a buffer that holds this many, all alike."""
    data, count, offset, given = _fields(spec, (list, tuple))
    nbytes, datatype = _memory(data, given, writes=writes)
    if offset is not None and (offset := integer(offset)):
        require(offset > 0 and datatype and 0 < offset * datatype.extent <= nbytes)
        nbytes -= offset * datatype.extent
    if count is None:
        count, rest = divmod(_entries(nbytes, datatype), max(blocks, 1))
        require(not rest)
    else:
        count = integer(count)
        require(count == 0 or (count > 0 and data is not None))
    return Block(count, datatype)


def vector(spec: Any, blocks: int, *, writes: bool) -> Blocks:
    """Of a `v` call."""
    data, counts, offsets, given = _fields(spec, tuple)
    nbytes, datatype = _memory(data, given, writes=writes)
    if counts is None:
        each, rest = divmod(_entries(nbytes, datatype), max(blocks, 1))
        counts = [each + 1] * rest + [each] * (blocks - rest)
    else:
        counts = _one_or_each(counts, blocks)
    if offsets is not None:
        _one_or_each(offsets, blocks)
    mix, size = mix_of(datatype), datatype.size
    return Blocks([count * size for count in counts], [mix] * blocks)


def typed_vector(spec: Any, blocks: int, *, writes: bool) -> Blocks:
    """Of a `w` call."""
    try:
        data, *layout, datatypes = spec
        counts, offsets = layout[0] if len(layout) == 1 else layout or (None, None)
        require(len(datatypes) == blocks)
    except (TypeError, ValueError):
        raise Rejected from None
    require(all(isinstance(datatype, MPI.Datatype) for datatype in datatypes))
    _memory(data, MPI.BYTE, writes=writes)
    if counts is None and offsets is None:
        require(data is not None and data is not MPI.BOTTOM)
        counts = [1] * blocks
    else:
        counts = integers(counts, blocks)
        integers(offsets, blocks)
    mixes = list(map(mix_of, datatypes))
    return Blocks([n * each.size for n, each in zip(counts, datatypes, strict=True)], mixes)
