"""op=f, "argmin" and "argmax", exscan's initial, and allreduce_object."""

import collections
import functools
import math
import operator

import ml_dtypes
import numpy as np
import pytest
import reference
from faults import raises
from layouts import LAYOUTS, Placed
from memories import USES_GPU, fetch, kind_for, kind_of, place
from mpi4py import MPI
from reference import RECORD, REDUCIBLE, REDUCTIONS, assert_same

import mpicoll
from mpicoll import MismatchError, PeerError

pytestmark = pytest.mark.mpi

SHAPES = [(), (0,), (5,), (2, 3), (4, 0), (511,), (513,), (9001,)]


@pytest.fixture
def peers(world):
    if world.size == 1:
        pytest.skip("needs a peer")
    return world


def compose(first, second):
    """Of maps t -> slope * t + offset modulo 2**15, each in one integer. The order matters."""
    slope = (first >> 15) * (second >> 15) & 0x7FFF
    return slope << 15 | ((first & 0x7FFF) * (second >> 15) + second) & 0x7FFF


def maps(shape, *seed):
    return np.asarray(np.random.default_rng(seed).integers(0, 1 << 30, shape) | 1 << 15)


def run_placed(world, call, x, expected, seed, **options):
    """With a layout, an `out` and a way to wait of this rank's own."""
    own = np.random.default_rng([seed, world.rank])
    placed = Placed(x, own.choice(LAYOUTS))
    like = x if expected is None else expected
    given = Placed(np.zeros_like(like), own.choice(LAYOUTS))
    is_alike = (like.shape, like.dtype) == (x.shape, x.dtype)
    out = [None, given.array, placed.array if is_alike else None][own.integers(3)]
    if own.random() < 0.5:
        result = getattr(world, call)(placed.array, out=out, **options)
    else:
        result = getattr(world, f"i{call}")(placed.array, out=out, **options).wait()
    assert given.neighbours_are_untouched() and placed.neighbours_are_untouched()
    if expected is None or out is not placed.array:
        assert_same(fetch(placed.array), x)
    if expected is None:
        assert result is None and not fetch(given.array).any()
    else:
        assert result is out or (out is None and kind_of(result) == kind_for(x.dtype))
        assert_same(fetch(result), expected)


@pytest.mark.parametrize("call", [*REDUCTIONS, "exscan from initial"])
def test_a_function_folds_in_rank_order(world, call):
    call, *has_initial = call.split(" ")
    rank, size = world.rank, world.size
    for seed, shape in enumerate(SHAPES):
        lead, root = (size,) * (call == "reduce_scatter"), seed % size
        inputs = [maps((*lead, *shape), seed, r) for r in range(size)]
        terms = {
            "allreduce": inputs,
            "reduce": inputs * (rank == root),
            "scan": inputs[: rank + 1],
            "exscan": inputs[:rank],
            "reduce_scatter": [x[rank] for x in inputs] if lead else None,
        }[call]
        options = {"root": root} if call == "reduce" else {}
        if has_initial:
            terms = [maps(shape, 99), *terms]
            options["initial"] = place(terms[0]) if seed % 2 else terms[0]
        expected = np.asarray(functools.reduce(compose, terms)) if terms else None
        op = compose if not (USES_GPU and kind_for(np.dtype("i8")) == "torch") else on_the_host
        run_placed(world, call, inputs[rank], expected, seed, op=op, **options)


@functools.wraps(compose)
def on_the_host(first, second):
    """The double's CUDA tensors have no arithmetic."""
    return compose(fetch(first), fetch(second))


def test_a_function_gets_its_ranks_kind_and_may_change_it(world):
    kinds = set()

    def add_to(a, b):
        kinds.update([kind_of(a), kind_of(b)])
        if kind_of(a) == "torch":
            return place(fetch(a) + fetch(b))
        b += a
        a *= 0
        return b

    x = place(np.ones(3))
    assert fetch(world.allreduce(x, op=add_to)).tolist() == [world.size] * 3
    assert kinds == ({kind_of(x)} if world.size > 1 else set())
    assert fetch(world.scan(x, op=add_to)).tolist() == [world.rank + 1] * 3
    assert fetch(world.exscan(x, 2, op=add_to)).tolist() == [world.rank + 2] * 3
    assert fetch(x).tolist() == [1, 1, 1]


def test_ufuncs_take_any_kind_and_dtype(world):
    x = place(np.array([12, 18 * (world.rank + 1)], "i2"))
    assert fetch(world.allreduce(x, op=np.gcd)).tolist() == [12, 18]
    day = np.datetime64("2020-01-01")
    assert world.allreduce(day + world.rank, op=np.maximum) == day + world.size - 1
    turns = [np.array([[1.0, r], [r % 2, 1]]) for r in range(world.size)]
    assert_same(
        world.allreduce(turns[world.rank], op=np.matmul), functools.reduce(np.matmul, turns)
    )
    record = np.zeros(2, RECORD)
    record["id"] = world.rank, -world.rank
    best = world.allreduce(record, op=lambda a, b: np.where(a["id"] < b["id"], b, a))
    assert best["id"].tolist() == [world.size - 1, 0]


def test_scalars_stay_scalars(world):
    for x, op, total in [
        (world.rank + 0.5, max, np.float64(world.size - 0.5)),
        (np.int32(6 * (world.rank + 2)), math.gcd, np.int32(6 if world.size > 1 else 12)),
        (np.float32(0), math.hypot, np.float32(0)),
        (3, operator.mul, np.int64(3**world.size)),
    ]:
        result = world.allreduce(x, op=op)
        assert (type(result), result) == (type(total), total)


@pytest.mark.parametrize("op", [np.add, operator.add])
def test_python_ints_do_not_wrap_in_a_function(peers, op):
    assert peers.allreduce([2**50, 1], op=op).tolist() == [2**50 * peers.size, peers.size]
    for x in (2**62, [1, 2**62]):
        with raises(OverflowError, "does not fit in int64"):
            peers.allreduce(x, op=op)


def test_a_function_on_many_arrays(world):
    def entries(rank):
        found = {"a": maps((3,), rank), "b": [maps((), 1, rank), maps((700, 2), 2, rank)]}
        return dict(sorted(found.items(), reverse=rank % 2 == 1))

    everyones = list(map(entries, range(world.size)))
    mine = entries(world.rank)
    mine["a"] = place(mine["a"])
    result = world.allreduce_many(mine, op=on_the_host if USES_GPU else compose)
    assert_same(fetch(result["a"]), functools.reduce(compose, [e["a"] for e in everyones]))
    assert world.iallreduce_many(mine["b"], op=compose, out=mine["b"]).wait() is mine["b"]
    for index in range(2):
        total = np.asarray(functools.reduce(compose, [e["b"][index] for e in everyones]))
        assert_same(result["b"][index], total)
        assert_same(mine["b"][index], total)
    assert world.allreduce_many([], op=compose) == []


def test_a_function_is_called_log_n_times_and_gives_all_one_ranks_bits(world):
    calls = []

    def add_own_rank(a, b):
        calls.append(a)
        return a + b + world.rank

    assert world.allreduce(np.zeros(1), op=add_own_rank) == world.allreduce(
        np.zeros(1), op=add_own_rank
    )
    assert len(calls) <= 2 * math.ceil(math.log2(world.size))
    assert len(set(world.allgather_object(world.allreduce(0.0, op=add_own_rank)))) == 1


@pytest.mark.parametrize("call", [*REDUCTIONS, "allreduce_many", "allreduce_object"])
def test_a_function_that_raises_on_one_rank(peers, call):
    for culprit in range(call in ("scan", "exscan"), peers.size):
        planted = KeyError("planted")

        def add(a, b, is_culprit=peers.rank == culprit, planted=planted):
            if is_culprit:
                raise planted
            return a

        x, out = place(np.ones((peers.size, 2000))), place(np.zeros((peers.size, 2000)))
        arguments = {
            "reduce_scatter": (x, {"out": place(np.zeros(2000))}),
            "exscan": (x, {"out": out, "initial": 0}),
            "allreduce_many": ([x], {"out": [out]}),
            "allreduce_object": ("x", {}),
        }
        given, options = arguments.get(call, (x, {"out": out}))
        with pytest.raises(KeyError if peers.rank == culprit else PeerError) as caught:
            getattr(peers, call)(given, op=add, **options)
        if peers.rank == culprit:
            assert caught.value is planted
        else:
            assert caught.value.ranks == (culprit,)
            assert f"op failed on rank {culprit}" in str(caught.value)
            assert "KeyError: 'planted'" in str(caught.value)
        assert not fetch(options["out"] if call == "reduce_scatter" else out).any()


@pytest.mark.parametrize(
    ("op", "error", "text"),
    [
        (np.divide, TypeError, "returned float64 for two of int64"),
        (np.append, ValueError, "returned shape (4,) for two of (2,)"),
        (lambda a, b: None, TypeError, "returned None"),
        (lambda a, b: mpicoll.init().barrier(), RuntimeError, "op may make no calls"),
    ],
)
def test_a_function_that_breaks_the_rules(peers, op, error, text):
    with pytest.raises((error, PeerError)) as caught:
        peers.allreduce(np.ones(2, "i8"), op=op)
    assert text in str(caught.value)
    assert type(caught.value) is error or peers.rank > 1


@pytest.mark.parametrize(
    ("call", "x", "options", "error", "remedy"),
    [
        ("allreduce", np.ones(2), {"op": sum}, TypeError, "reduces one array"),
        ("allreduce", 1, {"op": np.max}, TypeError, "np.maximum"),
        ("allreduce", 1, {"op": MPI.SUM}, TypeError, "one of sum"),
        ("allreduce", (0.5, 1), {"op": min}, TypeError, "allreduce_object(pair, op=min)"),
        ("allreduce", (0.5, 1), {"op": "max"}, TypeError, 'op="argmax"'),
        ("allreduce", np.ones(2), {"op": "argmin", "out": np.ones(2)}, TypeError, "dtype int64"),
        ("allreduce", np.array(["a"]), {"op": "argmin"}, TypeError, "cannot be reduced"),
        ("scan", 1, {"op": "argmin"}, ValueError, "only for allreduce and reduce"),
        ("allreduce_many", [1], {"op": "argmax"}, ValueError, "only for allreduce and reduce"),
        ("allreduce_object", 1, {"op": "sum"}, TypeError, "operator.add"),
        ("allreduce_object", lambda: 0, {}, TypeError, "does not pickle"),
        ("exscan", 1, {"initial": 0.5}, TypeError, "cannot hold 0.5"),
        ("exscan", np.uint8(1), {"initial": -1}, TypeError, "cannot hold -1"),
        ("exscan", np.float16(1), {"initial": 1e9}, TypeError, "float16"),
        ("exscan", np.float32(1), {"initial": np.float64(0.1)}, TypeError, "float32"),
        ("exscan", 1.0, {"initial": 0, "op": "avg"}, ValueError, "takes no initial"),
        ("exscan", 1.0, {"initial": 1j}, TypeError, "float64"),
        ("exscan", np.ones(2), {"initial": np.ones(3)}, ValueError, "broadcast to the shape"),
        ("exscan", np.ones(2), {"initial": np.ones((1, 2))}, ValueError, "broadcast to the shape"),
    ],
)
def test_a_bad_argument(world, call, x, options, error, remedy):
    is_last = world.rank == world.size - 1
    with raises(error if is_last else PeerError, f"{call} on group 'world'", remedy):
        getattr(world, call)(x, **options) if is_last else getattr(world, call)([1])


@pytest.mark.parametrize(
    ("call", "usual", "odd", "shown"),
    [
        ("allreduce", {"op": np.add}, {"op": compose}, ["in op", "op=add()", "op=compose()"]),
        ("reduce", {"op": "max"}, {"op": max}, ["in op", "op=max,", "op=max()"]),
        ("reduce", {"op": np.add}, {"op": np.add, "root": 1}, ["in root", "root=0", "root=1"]),
        ("allreduce", {"op": "min"}, {"op": "argmin"}, ["in op", "op=min", "op=argmin"]),
        ("allreduce", {"op": "argmax"}, {"op": "argmin"}, ["op=argmax", "op=argmin"]),
        ("allreduce_many", {}, {"op": np.add}, ["in op", "op=sum", "op=add()"]),
        ("allreduce_many", {"op": np.fmax}, {"op": np.add}, ["op=fmax()", "op=add()"]),
        ("allreduce_object", {}, {"op": min}, ["in op", "op=add()", "op=min()"]),
        ("exscan", {}, {"initial": 0}, ["in initial", "op=sum)", "initial=[0.0]"]),
        ("exscan", {"initial": 1}, {"initial": 2}, ["initial=[1.0]", "initial=[2.0]"]),
    ],
)
def test_ranks_that_differ(peers, call, usual, odd, shown):
    with raises(MismatchError, *shown):
        getattr(peers, call)([1.0], **(odd if peers.rank == 1 else usual))


def test_shapes_and_late_elements_of_initial_are_compared(peers):
    with raises(MismatchError, "in shape", "(1,)", "(2,)"):
        peers.allreduce(np.ones(1 + (peers.rank == 1)), op=np.add)
    with raises(MismatchError, "in initial", "checksum"):
        peers.exscan(np.ones(99), np.arange(99) == 90 + peers.rank)


@pytest.mark.parametrize("dtype", REDUCIBLE, ids=str)
def test_argmin_and_argmax_are_numpys(world, dtype):
    for seed, shape in enumerate(SHAPES[: 4 if USES_GPU else None]):
        op, call = ["argmin", "argmax"][seed % 2], ["allreduce", "reduce"][seed % 3 == 1]
        inputs = np.stack(
            [reference.values(dtype, shape, [seed, r], "min") for r in range(world.size)]
        )
        ties = np.random.default_rng(seed).random(inputs.shape) < 0.3
        inputs = np.where(ties, inputs[-1], inputs)
        expected = np.asarray(getattr(np, op)(inputs, axis=0), np.int64)
        root = seed % world.size
        options = {"root": root} if call == "reduce" else {}
        expected = None if options and world.rank != root else expected
        run_placed(world, call, inputs[world.rank, ...], expected, seed, op=op, **options)


@pytest.mark.parametrize("dtype", REDUCIBLE[1:], ids=str)
def test_argmin_and_argmax_of_extremes_and_of_neighbours(world, dtype):
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        picks = np.array([info.min, info.min + 1, 0, 1, info.max - 1, info.max], dtype)
    else:
        info = ml_dtypes.finfo(dtype)
        sizes = [0.0, info.smallest_subnormal, 1, 1 + info.eps, info.max, np.inf, np.nan]
        picks = np.array([sign * float(size) for size in sizes for sign in (1, -1)])
        if dtype.kind == "c":
            picks = np.array([complex(real, imaginary) for real in picks for imaginary in picks])
    inputs = np.random.default_rng(0).choice(picks, (world.size, 3000)).astype(dtype)
    wide = inputs.astype("f4") if dtype == reference.BFLOAT16 else inputs
    for op in ("argmin", "argmax"):
        assert_same(world.allreduce(inputs[world.rank], op=op), getattr(np, op)(wide, axis=0))


def test_argmin_of_numbers(world):
    last = world.size - 1
    winner = world.allreduce(1 / (world.rank + 1), op="argmin")
    assert (type(winner), winner) == (np.int64, last)
    assert world.allreduce(2**62 + world.rank, op="argmax") == last
    assert world.allreduce(-0.0 if world.rank else 0.0, op="argmin") == 0
    assert world.allreduce(np.nan if world.rank == last else -np.inf, op="argmin") == last


@pytest.mark.parametrize("dtype", REDUCIBLE, ids=str)
def test_exscan_folds_initial_in(world, dtype):
    for seed, op in enumerate(op for op in reference.ops_for(dtype) if op != "mean"):
        shape = SHAPES[(seed + dtype.num) % len(SHAPES)]
        terms = [reference.values(dtype, shape, [seed, r], op) for r in range(world.size + 1)]
        expected = reference.fold(terms[: world.rank + 1], op)
        run_placed(world, "exscan", terms[world.rank + 1], expected, seed, op=op, initial=terms[0])


def test_initial_takes_the_dtype_and_shape_of_x(world):
    rank = world.rank
    offset = world.exscan(rank + 1, initial=0)
    assert (type(offset), offset) == (np.int64, rank * (rank + 1) // 2)
    assert_same(
        world.exscan(np.ones((2, 2), "u1"), [5, 7]), np.array([[5, 7]] * 2, "u1") + np.uint8(rank)
    )
    lowest = world.exscan(np.float32(3), -np.inf, op="max")
    assert (type(lowest), lowest) == (np.float32, 3 if rank else -np.inf)
    assert world.exscan(np.float32(0), 0.1) == np.float32(0.1)
    if world.size > 1:
        with raises(OverflowError, "does not fit in int64"):
            world.exscan(2**62, initial=2**62)
        with raises(OverflowError, "does not fit in int64"):
            world.exscan(1, initial=2**63 - 1)
    assert world.exscan(-(2**60), initial=2**63 - 1) == 2**63 - 1 - rank * 2**60
    # Each rank says the same in its own way.
    for ways in [0, 0.0, np.zeros(2, "f4"), [False, 0]], [2, np.float32(2), [2.0], place([2, 2])]:
        for turn in range(len(ways)):
            result = world.exscan(np.ones(2, "f4"), ways[(rank + turn) % len(ways)])
            assert result.tolist() == [ways[0] + rank] * 2


def test_allreduce_object(world):
    rank, size = world.rank, world.size
    assert world.allreduce_object([rank]) == list(range(size))
    assert world.allreduce_object(2**70) == size * 2**70
    assert world.allreduce_object((abs(rank - 1.25), rank), op=min) == (
        (0.25, 1) if size > 1 else (1.25, 0)
    )
    assert world.allreduce_object(collections.Counter("aab")) == {"a": 2 * size, "b": size}
    assert world.allreduce_object(None, lambda a, b: None) is None
    mine = [bytes([rank]) * 3000 * rank]
    assert world.allreduce_object(mine, operator.iadd) == [
        bytes([r]) * 3000 * r for r in range(size)
    ]
    assert len(mine) == 1


def test_history_names_the_new_calls(world):
    with world.dup() as group:
        group.allreduce(np.ones(2), op=functools.partial(np.add))
        group.allreduce(np.ones(2), op="argmin")
        group.allreduce_object(1, op=max)
        group.fsum(np.ones((2, 3), "f4"))
        assert list(map(str, group.history())) == [
            "#1 allreduce(dtype=float64, shape=(2,), op=add()): done",
            "#2 allreduce(dtype=float64, shape=(2,), op=argmin): done",
            "#3 allreduce_object(op=max()): done",
            "#4 fsum(dtype=float32, shape=(2, 3)): done",
        ]
