"""NCCL's types and reductions, with their departures from NumPy."""

import numpy as np

SUM, PROD, MAX, MIN, AVG = range(5)
BFLOAT16 = 9
# By NCCL's number. The last three are bfloat16 and the two 8-bit floats, held as bits.
STORAGE = [
    np.dtype(code)
    for code in ["i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "u2", "u1", "u1"]
]
_FOLDS = {SUM: np.add, PROD: np.multiply, MAX: np.fmax, MIN: np.fmin, AVG: np.add}


def _widen(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _narrow(values):
    bits = values.view(np.uint32)
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return np.where(np.isnan(values), 0x7FFF, nearest_even).astype(np.uint16)


def _apply(ufunc, datatype, left, right):
    if datatype == BFLOAT16:
        return _narrow(ufunc(_widen(left), _widen(right)))
    return ufunc(left, right)


def _is_float(datatype):
    return datatype == BFLOAT16 or STORAGE[datatype].kind == "f"


def elements_written(count, datatype, op, size, version):
    """One rank's mean has a kernel of its own, which in some versions leaves out a tail."""
    if not (count and size == 1 and op == AVG and _is_float(datatype) and 21901 <= version < 22907):
        return count
    itemsize = STORAGE[datatype].itemsize
    blocks, pack = min(32, -(-count * itemsize // (16 << 10))), 16 // itemsize
    share = -(-(count // blocks) // pack) * pack
    return min(count, blocks * share)


@np.errstate(all="ignore")
def reduce(pieces, datatype, op, first):
    """Fold around the ring from rank `first`, rounding to the type at every step."""
    size = len(pieces)
    pieces = pieces[first:] + pieces[:first]
    is_float = _is_float(datatype)
    if op == AVG and is_float:
        share = np.full(1, 1 / size)
        share = (
            _narrow(share.astype("f4")) if datatype == BFLOAT16 else share.astype(pieces[0].dtype)
        )
        pieces = [_apply(np.multiply, datatype, piece, share) for piece in pieces]
    total = pieces[0]
    for piece in pieces[1:]:
        total = _apply(_FOLDS[op], datatype, total, piece)
    if op == AVG and not is_float:
        total = (total - np.fmod(total, size)) // size  # rounds towards zero
    return total
