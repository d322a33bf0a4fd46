"""What each collective has to return, worked out with NumPy alone."""

import functools

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
FLOATS = [BFLOAT16, *map(np.dtype, ("f2", "f4", "f8", "c8", "c16"))]
REDUCIBLE = [np.dtype(bool), *INTEGERS, *FLOATS]
RECORD = np.dtype([("id", "i4"), ("position", "f8", (3,)), ("name", "S5")])
ONLY_MOVED = [RECORD, *map(np.dtype, ("M8[ms]", "m8[s]", "S3", "U4", "V7"))]

UFUNCS = {
    "sum": np.add,
    "mean": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}

REDUCTIONS = ("allreduce", "reduce", "scan", "exscan", "reduce_scatter")
MOVES = ("broadcast", "gather", "allgather", "scatter", "alltoall")
RAGGED = ("gatherv", "allgatherv", "scatterv", "alltoallv")
CALLS = REDUCTIONS + MOVES + RAGGED
ROOTED = ("reduce", "broadcast", "gather", "scatter", "gatherv", "scatterv")
STACKED_INPUT = ("scatter", "reduce_scatter", "alltoall")
STACKED_OUTPUT = ("gather", "allgather", "alltoall")


def ops_for(dtype):
    if dtype == np.dtype(bool):
        return ("prod", "min", "max", "and", "or", "xor")
    if dtype in INTEGERS:
        return ("sum", "prod", "min", "max", "and", "or", "xor")
    return ("sum", "prod", "min", "max", "mean")


def values(dtype, shape, seed, op=None):
    """Random, but such that every order of summation gives the same result exactly."""
    random, size = np.random.default_rng(seed), int(np.prod(shape))
    if dtype == np.dtype(bool):
        return random.integers(0, 2, size).astype(bool).reshape(shape)
    if dtype.kind == "U":
        return random.integers(0, 9999, size).astype(dtype).reshape(shape)
    if dtype not in FLOATS:
        return np.frombuffer(random.bytes(size * dtype.itemsize), dtype).reshape(shape).copy()

    def reals():
        if op == "prod":
            return random.choice(np.array([-2, -1, 0.5, 1, 2], "f4"), size)
        return random.integers(-100, 100, size, "i1").astype("f4")

    result = reals() + 1j * reals() if dtype.kind == "c" else reals()
    if op in ("min", "max"):
        result[random.random(size) < 0.1] = np.nan
    return result.astype(dtype).reshape(shape)


def fold(arrays, op):
    dtype = arrays[0].dtype
    wide = np.float32 if dtype in FLOATS[:2] else dtype
    with np.errstate(all="ignore"):
        total = np.array(functools.reduce(UFUNCS[op], [x.astype(wide) for x in arrays]))
        if op == "mean":
            reals = total.reshape(-1).view(total.real.dtype)
            reals /= len(arrays)
        return total.astype(dtype)


def expected(call, inputs, rank, op, root, counts=None):
    """`inputs` is every rank's argument."""
    if call in ("reduce", "gather", "gatherv") and rank != root:
        return None
    if call in ("allreduce", "reduce"):
        return fold(inputs, op)
    if call in ("scan", "exscan"):
        folded = inputs[: rank + (call == "scan")]
        return fold(folded, op) if folded else None
    if call == "reduce_scatter":
        return fold([x[rank, ...] for x in inputs], op)
    if call == "broadcast":
        return inputs[root]
    if call in ("gather", "allgather"):
        return np.stack(inputs)
    if call == "scatter":
        return inputs[root][rank, ...]
    if call == "alltoall":
        return np.stack([x[rank, ...] for x in inputs])
    if call in ("gatherv", "allgatherv"):
        return np.concatenate(inputs)
    if call == "scatterv":
        return np.split(inputs[root], np.cumsum(counts)[:-1])[rank]
    assert call == "alltoallv"
    return [pieces[rank] for pieces in inputs]


def _comparable(actual, wanted):
    """In native byte order, which a caller's `out` need not have."""
    actual = actual if actual.dtype.isnative else actual.astype(actual.dtype.newbyteorder("="))
    assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
    return actual


def assert_same(actual, wanted):
    actual = _comparable(actual, wanted)
    if actual.tobytes() == wanted.tobytes():
        return
    assert wanted.dtype in REDUCIBLE, f"the bytes differ: {actual} and {wanted}"
    wide = np.float32 if wanted.dtype == BFLOAT16 else wanted.dtype
    np.testing.assert_array_equal(actual.astype(wide), wanted.astype(wide))


def assert_close(actual, wanted, terms, largest):
    """To the rounding of summing that many terms, none larger than that, in their own dtype."""
    actual = _comparable(actual, wanted)
    tolerance = terms * largest * float(ml_dtypes.finfo(wanted.dtype).eps)
    np.testing.assert_allclose(actual.astype(complex), wanted.astype(complex), 0, tolerance)
