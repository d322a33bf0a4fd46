"""What can be compared of MPI's datatypes and ops, and which of them the engine may take."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from functools import cache, partial
from math import gcd
from typing import NamedTuple
from weakref import ref
from zlib import crc32

import numpy as np
from mpi4py import MPI

from mpicoll._arrays.dtypes import OP_CODES, REDUCIBLE

# MPI's predefined ops, and the engine's of the same meaning.
_OPS = {
    **{"SUM": "sum", "PROD": "prod", "MIN": "min", "MAX": "max"},
    **{"BAND": "and", "BOR": "or", "BXOR": "xor", "LAND": "and", "LOR": "or", "LXOR": "xor"},
    **dict.fromkeys(("MINLOC", "MAXLOC", "REPLACE", "NO_OP")),
}
USER_OP = "user-defined"
OP_NUMBERS = {name: number for number, name in enumerate([*_OPS, USER_OP])}
_OP_NAMES = {getattr(MPI, name).handle: name for name in _OPS}

# With the buffer formats for which mpi4py picks each.
_PLAIN = {
    **{"DOUBLE": "d", "FLOAT": "f", "INT": "i", "LONG": "l", "BYTE": "", "UNSIGNED_CHAR": "B"},
    **{"LONG_LONG": "q", "C_BOOL": "?", "C_DOUBLE_COMPLEX": "D", "C_FLOAT_COMPLEX": "F"},
    **{"SIGNED_CHAR": "b", "SHORT": "h", "UNSIGNED_SHORT": "H", "UNSIGNED": "I", "CHAR": "c"},
    **{"UNSIGNED_LONG": "L", "UNSIGNED_LONG_LONG": "Q"},
    **{f"{sign}INT{bits}_T": "" for sign in ("", "U") for bits in (8, 16, 32, 64)},
}
_AS_NUMBERS = {"S1": "u1", "U1": "u4"}  # mpi4py itself picks either for text


class Mix(NamedTuple):
    """The basic types of a datatype, and the proportions of their bytes, whatever their order.

    So datatypes whose signatures match have one mix. Untyped bytes have no shares, and match any.
    """

    key: int
    shares: tuple[tuple[str, int], ...]

    def __str__(self) -> str:
        return " and ".join(name for name, _ in self.shares) or "byte"

    def count_in(self, nbytes: int) -> str:
        if len(self.shares) == 1:
            return str(nbytes // np.dtype(self.shares[0][0]).itemsize)
        return f"{nbytes} bytes" if self.shares else str(nbytes)


class Incomparable(Exception):
    """MPI may well take the data, but how much of it there is cannot be told."""


def _mix(sizes: Mapping[str, int]) -> Mix:
    unit = gcd(*sizes.values())
    shares = tuple(sorted((name, size // unit) for name, size in sizes.items()))
    return Mix(crc32(repr(shares).encode()), shares)


UNTYPED = _mix({})
# By the object's id, since a datatype has no hash, and MPI gives a freed one's handle to the next.
_mixes: dict[int, tuple[Mix, object]] = {}


def mix_of(datatype: MPI.Datatype) -> Mix:
    if not datatype:
        raise Incomparable
    if (key := id(datatype)) not in _mixes:
        _mixes[key] = _work_out(datatype), ref(datatype, partial(_mixes.pop, key))
    return _mixes[key][0]


@cache
def _basic(typestr: str) -> Mix:
    try:
        dtype = np.dtype(_AS_NUMBERS.get(typestr, typestr))
    except TypeError:
        return UNTYPED
    return _mix({dtype.name: 1}) if dtype.kind in "biufc" else UNTYPED


def _work_out(datatype: MPI.Datatype) -> Mix:
    if datatype == MPI.PACKED:
        raise Incomparable
    if datatype.is_predefined:
        is_typed = datatype.is_named and datatype != MPI.BYTE
        return _basic(datatype.typestr) if is_typed else UNTYPED
    base, _, parameters = datatype.decode()
    parts = parameters.get("datatypes", [base])
    try:
        lengths = parameters["blocklengths"] if "datatypes" in parameters else [1]
        sizes: Counter[str] = Counter()
        for part, length in zip(parts, lengths, strict=True):
            if nbytes := length * part.size:
                if not (shares := _work_out(part).shares):
                    return UNTYPED
                whole = sum(share for _, share in shares)
                sizes.update({name: nbytes * share // whole for name, share in shares})
        return _mix(sizes)
    finally:
        for part in parts:
            part.free()


def op_name(op: MPI.Op) -> str:
    return _OP_NAMES.get(op.handle, USER_OP)


def _engine_ops(name: str, dtype: np.dtype[np.generic]) -> tuple[str, ...]:
    """Those that MPI defines for the type, and in which the engine gives what every MPI does."""
    if name in ("BYTE", "CHAR"):
        return ()
    if dtype.kind in "iu":
        # Open MPI's sums of short integers saturate, where others wrap.
        return ("MIN", "MAX", "BAND", "BOR", "BXOR", *(("SUM", "PROD") * (dtype.itemsize > 2)))
    # C's complex product has rules of its own for infinities.
    by_kind = {"b": ("LAND", "LOR", "LXOR"), "f": ("SUM", "PROD", "MIN", "MAX"), "c": ("SUM",)}
    return by_kind[dtype.kind]


def plain_datatypes() -> tuple[tuple[object, int, int, int, int, str], ...]:
    """For the engine. It calls no MPI, which may not have started."""
    rows = []
    for name, formats in _PLAIN.items():
        datatype = getattr(MPI, name)
        if datatype:
            dtype = np.dtype("u1" if name in ("BYTE", "CHAR") else datatype.typechar)
            key = (UNTYPED if name == "BYTE" else _mix({dtype.name: 1})).key
            ops = sum(1 << OP_NUMBERS[op] for op in _engine_ops(name, dtype))
            rows.append((datatype, key, dtype.itemsize, REDUCIBLE.index(dtype.name), ops, formats))
    return tuple(rows)


def plain_ops() -> tuple[tuple[object, int], ...]:
    return tuple((getattr(MPI, name), OP_CODES[own]) for name, own in _OPS.items() if own)
