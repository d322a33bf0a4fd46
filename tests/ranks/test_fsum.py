"""fsum, against math.fsum bit for bit; and against fractions where that rounds or raises."""

import math
import struct
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from faults import raises
from layouts import LAYOUTS, Placed
from memories import USES_GPU, fetch, kind_for, kind_of, place
from reference import BFLOAT16, REDUCIBLE
from test_reductions import chosen_kernels  # noqa: F401

from mpicoll import MismatchError, PeerError

pytestmark = pytest.mark.mpi

REAL = [dtype for dtype in REDUCIBLE if dtype.kind != "c"]
LARGEST, TINY = np.finfo(float).max, 5e-324


def on_host(values):
    return values if np.isscalar(values) or type(values) is list else fetch(values)


def bits(values):
    return np.asarray(on_host(values), float).tobytes()


def wanted(values):
    if values.dtype.kind in "biu":  # math.fsum would round each integer first
        return float(sum(values.ravel().tolist()))
    return math.fsum(values.astype(float).ravel().tolist())


def share(world, whole, random):
    """Cut anywhere, so that blocks may be empty."""
    return np.split(whole, np.sort(random.integers(0, len(whole) + 1, world.size - 1)))[world.rank]


def drawn(random, dtype, shape):
    count = math.prod(shape)
    if dtype.kind in "biu":
        raw = np.frombuffer(random.bytes(count * dtype.itemsize), dtype)
        return (raw.view("u1") > 99 if dtype.kind == "b" else raw).reshape(shape)
    least, most = {"float16": (-25, 13), "float64": (-1075, 1000)}.get(dtype.name, (-150, 124))
    low = random.choice([least, random.integers(least, most)])
    high = min(low + random.choice([1, 45, 100, 200, 270, 3000]), most)
    values = np.ldexp(random.uniform(-2, 2, count), random.integers(low, high, count))
    if random.random() < 0.5:  # all but a few cancel
        half = max(count - 3, 0) // 2
        values[:half] = -values[half : 2 * half]
    values[random.random(count) < random.choice([0, 0, 0.5])] = 0
    return random.permutation(values).astype(dtype).reshape(shape)


@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_drawn_sums(world, dtype):
    for seed in range((60 if dtype == np.float64 else 8) // (4 if USES_GPU else 1)):
        random = np.random.default_rng([dtype.num % 256, seed])
        row = [(), (), (3,), (2, 2), (0,)][random.integers(5)]
        whole = drawn(random, dtype, (random.choice([0, 1, 5, 70, 1500]), *row))
        axis = random.choice([None, 0])
        expected = np.array(
            wanted(whole)
            if axis is None
            else [wanted(whole[(slice(None), *index)]) for index in np.ndindex(row)]
        ).reshape(() if axis is None else row)
        mine = share(world, whole, random)
        own = np.random.default_rng([seed, world.rank])
        x, out = Placed(mine, own.choice(LAYOUTS)), Placed(expected * 0 + 7, own.choice(LAYOUTS))
        if own.random() < 0.5:
            result = world.ifsum(x.array, axis, out=out.array).wait()
            assert result is out.array and out.neighbours_are_untouched()
        else:
            result = world.fsum(x.array, axis=axis)
            assert kind_of(result) == kind_for(dtype) and "float64" in str(result.dtype)
        assert (np.shape(on_host(result)), bits(result)) == (expected.shape, bits(expected)), seed
        assert fetch(x.array).astype(dtype).tobytes() == mine.tobytes()


CORNERS = [
    ([1e308, 1.0, -1e308], 1.0),
    ([1e100, TINY, -1e100, TINY], 2 * TINY),
    ([2.0**-1022, -TINY], 2.0**-1022 - TINY),
    ([2.0**53, 1.0], 2.0**53),  # ties go to even
    ([2.0**53 + 2, 1.0], 2.0**53 + 4),
    ([2.0**53, 1.0, TINY], 2.0**53 + 2),
    ([-(2.0**53), -1.0, -TINY], -(2.0**53) - 2),
    ([2.0**53, -0.5, -TINY], 2.0**53 - 1),
    ([-0.0, -0.0], 0.0),
    ([3.5, -3.5], 0.0),
    ([np.inf, -1e308, np.inf], np.inf),
    ([-np.inf, 1.0], -np.inf),
    ([np.nan, 1.0, np.inf], np.nan),
    # On these math.fsum raises.
    ([np.inf, -np.inf], np.nan),
    ([LARGEST, LARGEST, -LARGEST], LARGEST),
    ([LARGEST, 2.0**970, -TINY], LARGEST),
    ([LARGEST, 2.0**970], np.inf),
    ([-LARGEST] * 5, -np.inf),
    ([LARGEST, LARGEST, -np.inf], -np.inf),
]


@pytest.mark.parametrize("padding", [0, 700])
def test_corners(world, padding):
    table = np.zeros((5 + padding, len(CORNERS)))
    for column, (values, _) in zip(table.T, CORNERS, strict=True):
        column[:] = np.random.default_rng(1).permutation(
            np.pad(values, (0, len(column) - len(values)))
        )
    mine = np.array_split(table, world.size)[world.rank]
    for column, (values, total) in zip(mine.T, CORNERS, strict=True):
        assert bits(world.fsum(place(column))) == bits(total), values
    assert bits(world.fsum(place(mine), axis=0)) == bits([total for _, total in CORNERS])


@pytest.mark.parametrize("sign", [1, -1])
def test_full_tiles_of_the_largest_mantissa_at_each_exponent(world, sign):
    for exponent in [*range(-1074, -1000, 3), *range(-40, 40), *range(950, 972)]:
        x = np.full(1100, math.ldexp(sign * (2**53 - 1), exponent))
        x[550:] *= -1
        x[-1] = TINY if exponent % 3 == 0 else x[0] / 2**60
        exact = Fraction(x[0]) + Fraction(x[-1])
        assert world.fsum(x if world.rank == 0 else x[:0]) == float(exact), exponent


@pytest.mark.parametrize("special", [0, np.inf, -np.inf, np.nan])
def test_long_runs_of_values_that_lie_far_apart(world, special):
    random, count = np.random.default_rng(4), 40_000
    x = np.ldexp(random.normal(size=count), random.integers(-1080, 1000, count))
    x[1000:9000] = -math.pi * 2.0**900  # more than a word holds
    x = np.concatenate([x, -x[::-1] * (abs(x[::-1]) > 1e-320), [0.0, -0.0]])
    x[10_000:14_096] += special
    mine = x if world.rank == 0 else x[:0]
    assert bits(world.fsum(mine)) == bits(world.fsum(mine, axis=0)) == bits(math.fsum(x))


@pytest.mark.parametrize("dtype", ["f2", "f4", BFLOAT16], ids=str)
def test_narrow_floats_keep_infinities_and_do_not_overflow(world, dtype):
    x = np.array([[np.inf, -np.inf, np.nan, 2.0**15]] * 3).astype(dtype)
    assert bits(world.fsum(place(x), axis=0)) == bits(
        [np.inf, -np.inf, np.nan, 3 * 2**15 * world.size]
    )


def test_integers_are_not_rounded_first(world):
    assert world.fsum([2**62 + 1, -(2**62)]) == world.size
    assert world.fsum(np.full(2000, 2**64 - 1, "u8")) == float(2000 * world.size * (2**64 - 1))


def test_long_doubles_are_not_rounded_first(world):
    info, random = np.finfo(np.longdouble), np.random.default_rng(2)
    huge = [info.max, info.smallest_subnormal, -info.max]
    for values in (
        huge,
        [1 + info.eps, -1],
        [*huge, 2.0**53, 1],
        random.normal(size=99).astype("g") / 3,
    ):
        values = np.array(values, np.longdouble)
        exact = sum(Fraction(*value.as_integer_ratio()) for value in values)
        assert bits(world.fsum(share(world, values, random))) == bits(float(exact))
    specials = np.array([[np.inf, -np.inf, np.nan, 0]], np.longdouble)
    assert bits(world.fsum(specials, axis=0)) == bits(specials[0].astype(float))


def test_numbers_and_lists(world):
    total = world.fsum(0.1)
    assert type(total) is np.float64 and total == math.fsum([0.1] * world.size)
    assert type(world.fsum(np.ones((2, 2)))) is type(world.fsum([1, 2], axis=0)) is np.float64
    assert world.fsum([[1e30, 1], [-1e30, 2]], axis=0).tolist() == [0, 3 * world.size]
    assert struct.pack("d", world.fsum([])) == bytes(8)


def test_a_block_with_no_rows_takes_the_others_dtype_and_shape(world):
    x = place(np.ones((2, 3), "f4")) if world.rank == world.size - 1 else []
    assert bits(world.fsum(x)) == bits(6)
    assert bits(world.fsum(x, axis=0)) == bits([2, 2, 2])
    out = place(np.zeros(3))
    assert world.fsum(x, axis=0, out=out) is out and bits(out) == bits([2, 2, 2])
    if world.size > 1:
        with raises(ValueError if world.rank == 0 else PeerError, "out must have shape (3,)"):
            world.fsum(x, axis=0, out=np.zeros(4) if world.rank == 0 else None)


def test_many_columns_take_bounded_memory_and_out_may_overlap(world):
    random, count = np.random.default_rng(3), 20_000
    rows = np.ldexp(random.normal(size=(2, count)), random.integers(-1000, 1000, (2, count)))
    expected = [math.fsum(column * world.size) for column in rows.T.tolist()]
    out = np.empty(count)
    tracemalloc.start()
    world.fsum(rows, axis=0, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert out.tolist() == expected
    assert peak < 2 << 20  # all of the sums would take 10 MiB
    out = rows.ravel()[count // 2 :][:count]
    assert world.fsum(rows, axis=0, out=out).tolist() == expected


@pytest.mark.parametrize(
    ("x", "options", "shown"),
    [
        (np.ones(2), {"axis": 0}, ["differ in axis", "axis=0", "axis=None"]),
        (np.ones(2, "f4"), {}, ["differ in dtype", "float32", "float64"]),
    ],
)
def test_ranks_that_differ(world, x, options, shown):
    if world.size == 1:
        pytest.skip("needs a peer")
    out = np.array(7.0)
    with raises(MismatchError, *shown):
        world.fsum(x, **options, out=out) if world.rank == 1 else world.fsum(np.ones(3), out=out)
    assert out == 7
    with raises(MismatchError, "differ in shape", "(k, 2)", "(k, 3)"):
        world.fsum(np.ones((1, 2 + (world.rank == 1))), axis=0)
    with raises(MismatchError, "differ in call", "fsum(", "allreduce("):
        world.fsum(1.0) if world.rank == 1 else world.allreduce(np.zeros(69, "i8"))


@pytest.mark.parametrize(
    ("x", "options", "error", "remedy"),
    [
        (np.ones(2, complex), {}, TypeError, "x.real and x.imag"),
        (np.array(["a"]), {}, TypeError, "real numbers"),
        (np.ones((2, 2)), {"axis": 1}, ValueError, "np.moveaxis"),
        (np.ones(2), {"axis": (0,)}, TypeError, "None or 0"),
        (1.0, {"axis": 0}, ValueError, "no rows"),
        (np.ones(2), {"out": np.zeros((), "f4")}, TypeError, "dtype float64"),
        (np.ones(2), {"out": np.zeros(1)}, ValueError, "shape ()"),
        (np.ma.array([1.0], mask=[1]), {}, TypeError, "masked"),
    ],
)
def test_a_bad_argument(world, x, options, error, remedy):
    is_last = world.rank == world.size - 1
    with raises(error if is_last else PeerError, "fsum on group 'world'", remedy):
        world.fsum(x, **options) if is_last else world.fsum(np.ones(2))
