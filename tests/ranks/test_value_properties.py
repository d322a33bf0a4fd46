"""Whatever is passed, a call gives what plain Python would, or raises on every rank.

Every rank draws all ranks' arguments from one seed, and so knows what the result has to be.
"""

import collections
import math
import operator
import os
import random
from functools import reduce

import numpy as np
import pytest

from mpicoll import MismatchError, PeerError

pytestmark = pytest.mark.mpi

SEED = int(os.environ.get("TEST_SEED", "2026"))
EXAMPLES = int(os.environ.get("TEST_EXAMPLES", "400"))
REFUSALS = TypeError, ValueError, OverflowError, MismatchError, PeerError
OPS = {"sum": operator.add, "prod": operator.mul, "min": min, "max": max, "xor": operator.xor}
EDGES = [0, 1, 2, 3, 2**20, 2**31, 2**32, 3037000499, 2**53 + 1, 2**62, 2**63 - 1, 2**63, 2**64]

SCALARS = {
    "int": lambda r: r.choice(EDGES[: r.choice([6, 11, 13])]) * r.choice([1, -1]),
    "bool": lambda r: r.random() < 0.5,
    "float": lambda r: r.randrange(-8, 8) / 4,
    "complex": lambda r: complex(r.randrange(4), 1),
    "text": lambda r: "".join(r.choices("aé1\0", [5, 5, 5, 1], k=r.randrange(4))),
    "bytes": lambda r: bytes(r.choices(b"a\xff\0", [5, 5, 1], k=r.randrange(4))),
    **{
        name: lambda r, name=name: np.dtype(name).type(r.randrange(100))
        for name in ("int8", "int64", "uint64", "float16", "float32")
    },
}


def draw(r, kinds, shape, containers=(list, tuple, collections.deque)):
    if not shape:
        return SCALARS[r.choice(kinds)](r)
    return r.choice(containers)(draw(r, kinds, shape[1:], containers) for _ in range(shape[0]))


def plain(x):
    if isinstance(x, (np.ndarray, np.generic)):
        return x.tolist()
    if isinstance(x, dict):
        return {key: plain(item) for key, item in x.items()}
    return list(map(plain, x)) if isinstance(x, (list, tuple, collections.deque)) else x


def fold(op, xs):
    if isinstance(xs[0], list):
        return [fold(op, column) for column in zip(*xs, strict=True)]
    return reduce(OPS[op], xs)


def leaves(x):
    return [leaf for item in x for leaf in leaves(item)] if isinstance(x, list) else [x]


def outcome(world, call, *arguments, **options):
    """The result, or the error, once all ranks have seen that they fared alike."""
    try:
        result, error = plain(getattr(world, call)(*arguments, **options)), None
    except REFUSALS as refusal:
        result, error = None, refusal
    assert len(set(world.allgather_object(error is None))) == 1, (call, arguments, error)
    return result, error


def test_moves_change_no_value(world):
    r, rank, ranks, passed = random.Random(SEED), world.rank, range(world.size), 0
    for _ in range(EXAMPLES):
        call = r.choice(["broadcast", "allgather", "alltoall", "allgatherv", "alltoallv", "many"])
        kinds = r.sample(sorted(SCALARS), r.choice([1, 1, 2]))
        shape = tuple(r.choices([1, 2], k=r.randrange(3)))
        pieces = [
            draw(r, kinds, (r.randrange(3), *shape) if call.endswith("v") else shape)
            for _ in range(world.size**2)
        ]
        xs = [pieces[src :: world.size] if "toall" in call else pieces[src] for src in ranks]
        mine, values = xs[rank], plain(xs)
        if call == "many":
            call, mine, values = "broadcast_many", {"a": {"b": mine}}, [{"a": {"b": values[0]}}]
        if "broadcast" in call:
            mine, wanted = None if rank else mine, values[0]
        elif "toall" in call:
            wanted = [sent[rank] for sent in values]
        else:
            wanted = [row for rows in values for row in rows] if call == "allgatherv" else values
        result, error = outcome(world, call, mine)
        assert error or result == wanted, (call, xs)
        passed += error is None
    assert EXAMPLES / 3 < passed < EXAMPLES


def test_python_ints_are_exact_unless_a_result_does_not_fit(world):
    r, rank, size, overflows = random.Random(SEED), world.rank, world.size, 0
    for _ in range(EXAMPLES):
        call = r.choice(["allreduce", "reduce", "scan", "exscan", "reduce_scatter", "many"])
        op, shape = r.choice([*OPS, "sum", "prod"]), tuple(r.choices([1, 2], k=r.randrange(3)))
        shape = (size, *shape) if call == "reduce_scatter" else shape
        xs = [draw(r, ["int"], shape, (list, tuple)) for _ in range(size)]
        values = plain(xs)
        counts = {
            "scan": range(1, size + 1),
            "exscan": range(size),
            "reduce": [size] + [0] * (size - 1),
        }.get(call, [size] * size)
        wanted = [fold(op, values[:count]) if count else None for count in counts]
        inputs_fit, all_fit = (
            all(-(2**63) <= n < 2**63 for n in leaves(table) if n is not None)
            for table in (values, [values, wanted])
        )
        as_numpy = r.sample(range(size), r.randrange(size))  # never all of them
        mine = np.array(xs[rank]) if inputs_fit and rank in as_numpy else xs[rank]
        if call == "many":
            result, error = outcome(world, "allreduce_many", [0, mine], op=op)
            result = result and result[1]
        else:
            result, error = outcome(world, call, mine, op=op)
        if all_fit:
            own = wanted[rank][rank] if call == "reduce_scatter" else wanted[rank]
            assert (result, error) == (own, None), (call, op, xs)
        else:
            assert isinstance(error, OverflowError), (call, op, xs, result)
        overflows += not all_fit
    assert 0 < overflows < EXAMPLES


def test_mixed_numbers_reduce_as_in_python(world):
    r, passed = random.Random(SEED), 0
    for _ in range(EXAMPLES // 2):
        kinds, op = ["float", r.choice(sorted(SCALARS))], r.choice(["sum", "min", "max"])
        xs = [[0.5, *draw(r, kinds, (2,))] for _ in range(world.size)]
        result, error = outcome(world, "allreduce", xs[world.rank], op=op)
        if error is None and "complex" not in kinds:
            for column, got in zip(zip(*plain(xs), strict=True), result, strict=True):
                rounding = world.size * math.ulp(max(map(abs, column))) * 4 * (op == "sum")
                assert abs(got - fold(op, column)) <= rounding, (op, xs)
            passed += 1
    assert passed > EXAMPLES / 8
