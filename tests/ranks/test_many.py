"""allreduce_many and broadcast_many."""

import collections
import enum
import time
import tracemalloc

import numpy as np
import pytest
import reference
from layouts import LAYOUTS, Placed
from memories import USES_GPU, fetch, kind_of, place
from reference import ONLY_MOVED, REDUCIBLE, assert_same

from mpicoll import MismatchError, PeerError
from mpicoll._engine._native import ALONE_BYTES, BUCKET_BYTES

pytestmark = pytest.mark.mpi

SHAPES = [(), (3,), (2, 0), (4, 5), (700,)]


def drawn(dtypes, rank, op=None, turn=0, shapes=SHAPES):
    entries = [(dtype, shape) for shape in shapes for dtype in dtypes]
    return [
        reference.values(np.dtype(d), s, [rank, i, turn], op) for i, (d, s) in enumerate(entries)
    ]


def folded(group, dtypes, op, **options):
    everyones = [drawn(dtypes, rank, op, **options) for rank in range(group.size)]
    return [reference.fold(list(arrays), op) for arrays in zip(*everyones, strict=True)]


def assert_all_same(results, wanted):
    for result, values in zip(results, wanted, strict=True):
        assert_same(fetch(result), values)


@pytest.mark.parametrize("op", ["sum", "prod", "max", "mean", "xor"])
def test_every_dtype_reduces_in_one_call(world, op):
    dtypes = [dtype for dtype in REDUCIBLE if op in reference.ops_for(dtype)]
    if USES_GPU and op in ("sum", "mean"):  # which NCCL rounds in another way
        dtypes = [dtype for dtype in dtypes if dtype.itemsize > 2 and op == "sum"]
    for turn in range(3):  # the first of a signature takes another road than the rest
        mine = drawn(dtypes, world.rank, op, turn)
        xs, wanted = list(map(place, mine)), folded(world, dtypes, op, turn=turn)
        results = world.allreduce_many(xs, op=op)
        assert_all_same(results, wanted)
        assert_all_same(xs, mine)
        assert list(map(kind_of, results)) == list(map(kind_of, xs))
        outs = [place(np.zeros_like(x)) for x in mine]
        assert world.iallreduce_many(xs, op=op, out=outs).wait() is outs
        assert world.allreduce_many(xs, op=op, out=xs) is xs
        assert_all_same(outs + xs, wanted * 2)


@pytest.mark.parametrize("dtypes", [REDUCIBLE, ["f4", *ONLY_MOVED]], ids=["numbers", "others"])
@pytest.mark.parametrize("others_pass", ["nothing", "arrays", "out", "both", "by rank"])
def test_broadcast(world, dtypes, others_pass):
    root = world.size - 1
    if others_pass == "by rank":
        others_pass = ("nothing", "out", "arrays")[world.rank % 3]
    for turn in range(2):
        mine = drawn(dtypes, world.rank, turn=turn)
        xs = list(map(place, mine))
        given = xs if world.rank == root or others_pass in ("arrays", "both") else None
        out = xs if others_pass in ("out", "both") else None
        results = world.ibroadcast_many(given, root=root, out=out).wait()
        assert_all_same(results, drawn(dtypes, root, turn=turn))
        if out is None:
            assert_all_same(xs, mine)
        else:
            assert results is out


def test_layouts_may_differ_by_rank_and_entry(world):
    dtypes, shapes = ["i2", "f8", "c8"], [(4, 5), (3,), (200, 100)]
    mine = drawn(dtypes, world.rank, "sum", shapes=shapes)
    xs = [Placed(x, LAYOUTS[(i + world.rank) % 6]) for i, x in enumerate(mine)]
    outs = [Placed(np.zeros_like(x), LAYOUTS[(i * 5 + 1) % 6]) for i, x in enumerate(mine)]
    world.allreduce_many([x.array for x in xs], out=[out.array for out in outs])
    assert_all_same([out.array for out in outs], folded(world, dtypes, "sum", shapes=shapes))
    assert all(placed.neighbours_are_untouched() for placed in xs + outs)


def test_several_buckets_and_arrays_that_go_alone(world):
    nearly = ALONE_BYTES // 4 - 1
    shapes = [(nearly,)] * (BUCKET_BYTES // ALONE_BYTES + 2) + [(nearly + 1,), (1,), (9, nearly)]
    for _ in range(2):
        xs = list(map(place, drawn(["i4"], world.rank, shapes=shapes)))
        assert_all_same(world.broadcast_many(xs), drawn(["i4"], 0, shapes=shapes))
        world.allreduce_many(xs, out=xs)
        assert_all_same(xs, folded(world, ["i4"], "sum", shapes=shapes))


@pytest.mark.parametrize("call", ["allreduce_many", "broadcast_many"])
@pytest.mark.parametrize("late_for", range(4))
def test_a_rank_may_be_late_for_any_step(world, call, late_for):
    """Each `done()` takes the call about one step further, and the others then have to wait."""
    options = {"shapes": [(3,), (ALONE_BYTES,), (5,)]}
    dtypes = ["i4", "i8"]
    for turn in range(2):
        xs = list(map(place, drawn(dtypes, world.rank, turn=turn, **options)))
        if turn and world.rank == 0:
            time.sleep(0.03 * (late_for == 0))
            work = getattr(world, f"i{call}")(xs, out=xs)
            for poll in range(1, 4):
                time.sleep(0.03 * (poll == late_for))
                work.done()
            work.wait()
        else:
            getattr(world, call)(xs, out=xs)
        if call == "allreduce_many":
            assert_all_same(xs, folded(world, dtypes, "sum", turn=turn, **options))
        else:
            assert_all_same(xs, drawn(dtypes, 0, turn=turn, **options))


@pytest.mark.skipif(USES_GPU, reason="about host arrays")
def test_plain_entries_need_no_python(world, monkeypatch):
    xs = {"a": place(np.ones(2)), "b": place(np.ones(3)), "c": place(np.ones(1, "i2"))}
    monkeypatch.setattr(world._engine, "adapter", None)
    results = world.allreduce_many(xs)
    monkeypatch.undo()
    assert [fetch(x)[-1] for x in results.values()] == [world.size] * 3


def test_dicts_match_by_key(world):
    names = enum.Enum("Names", {"BIAS": "bias"}, type=str)
    keys = ["weight", 3, ("layer", 1), "bias"]
    if world.rank % 2:
        keys = [names.BIAS, ("layer", np.int64(1)), 3, np.str_("weight")]
    numbers = {"weight": 1, 3: 2, ("layer", 1): 3, "bias": 4}
    for _ in range(2):
        xs = {key: place(np.full(2, numbers[key])) for key in keys}
        out = {key: place(np.zeros(2, int)) for key in reversed(keys)}
        results = world.allreduce_many(xs)
        assert list(results) == keys
        for result in (results, world.allreduce_many(xs, out=out)):
            assert {key: fetch(x)[0] / world.size for key, x in result.items()} == numbers
        for given in (xs, None if world.rank else xs):
            assert {key: fetch(x)[0] for key, x in world.broadcast_many(given).items()} == numbers


def test_the_result_is_the_same_kind_of_container(world):
    x, pair = np.ones(2), collections.namedtuple("Pair", "a b")
    for xs in ([x], (x,), {"a": x}, collections.OrderedDict(a=x), [], (), {}):
        for result in (world.allreduce_many(xs), world.broadcast_many(None if world.rank else xs)):
            assert (type(result), len(result)) == (type(xs), len(xs))
            assert result is not xs or xs == ()
    assert world.allreduce_many(pair(x, 2 * x)).b.tolist() == [2 * world.size] * 2


def test_numbers_give_numpy_scalars(world):
    metrics = {"loss": 0.5, "count": 2}
    totals = world.allreduce_many(metrics)
    assert totals == {"loss": world.size / 2, "count": 2 * world.size}
    for result in (totals, world.broadcast_many(None if world.rank else metrics)):
        assert list(map(type, result.values())) == [np.float64, np.int64]


@pytest.mark.parametrize("length", [3, ALONE_BYTES])
def test_outs_may_be_other_entries_inputs_or_tied(world, length):
    for _ in range(2):
        a, b = (place(np.full(length, value, "i4")) for value in (1, 10))
        world.allreduce_many([a, b], out=[b, a])
        assert (fetch(a)[-1], fetch(b)[-1]) == (10 * world.size, world.size)
        tied = {"embedding": b, "other": a, "head": b[:]}
        world.allreduce_many(tied, out=tied)
        assert (fetch(b) == world.size**2).all()
        tied = [place(np.full(length, world.rank + 5, "i4"))] * 2
        world.broadcast_many(tied, out=tied)
        assert (fetch(tied[0]) == 5).all()


def test_pending_calls_keep_apart_and_hold_their_entries(world):
    works = []
    for turn in range(4):
        xs = [place(np.full(5, turn)), place(np.full(3, -turn))]
        works.append(world.iallreduce_many(xs))
        xs.clear()
    for turn, work in enumerate(works):
        assert [fetch(x)[0] / world.size for x in work.wait()] == [turn, -turn]


@pytest.mark.skipif(USES_GPU, reason="about host memory")
def test_scratch_memory_is_bounded(world):
    xs = [np.ones(20_000, "f4") for _ in range(200)] + [np.ones(4 << 20, "f4")]
    tracemalloc.start()
    for _ in range(2):
        world.allreduce_many(xs, op="max", out=xs)
        world.broadcast_many(xs, out=xs)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 << 20


def ones(**changes):
    entries = {"a": np.ones(2), "b": np.ones((2, 3), "f4"), **changes}
    return {key: place(x) for key, x in entries.items() if x is not None}


def assert_refused(group, error, words, call, xs, **options):
    """On every rank, with no out written. Returns the error."""
    values = list(xs.values() if isinstance(xs, dict) else xs)
    zeros = [place(np.zeros_like(fetch(x))) for x in values]
    out = dict(zip(xs, zeros, strict=True)) if isinstance(xs, dict) else zeros
    with pytest.raises(error) as caught:
        getattr(group, call)(xs, out=out, **options)
    assert all(word in str(caught.value) for word in words), caught.value
    assert not any(fetch(x).any() for x in zeros)
    return caught.value


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("call", ["allreduce_many", "broadcast_many"])
@pytest.mark.parametrize(
    ("odd", "words"),
    [
        (lambda: ones(b=np.ones((3, 2), "f4")), ["in arrays['b'].", "(2, 3)", "float32 (3, 2)"]),
        (lambda: ones(a=np.ones(2, "i8")), ["in arrays['a'].", "float64 (2,)", "int64 (2,)"]),
        (lambda: ones(c=np.ones(0)), ["len(arrays)=2, arrays['c']=absent", "len(arrays)=3"]),
        (lambda: ones(a=None, A=np.ones(2)), ["arrays['a']=absent", "arrays['A']=absent"]),
        (lambda: list(ones().values()), ["container=dict", "container=list"]),
        (dict, ["len(arrays)=0"]),
    ],
    ids=["shape", "dtype", "count", "key", "container", "empty"],
)
def test_a_mismatch_names_the_entry(world, call, odd, words):
    getattr(world, call)(ones(), out=ones())
    last = world.size - 1
    error = assert_refused(
        world, MismatchError, words, call, odd() if world.rank == last else ones()
    )
    assert error.ranks == (last,)


@pytest.mark.mpi(min_size=2)
def test_order_op_root_label_and_call_are_compared(world):
    is_odd, xs = world.rank == 1, list(ones().values())

    def differ(words, call="allreduce_many", xs=xs, **options):
        return str(assert_refused(world, MismatchError, words, call, xs, **options))

    differ(["arrays[0], arrays[1]"], xs=xs[:: -1 if is_odd else 1])
    differ(["op=max", "op=sum", "Pass the same op"], op="max" if is_odd else "sum")
    differ(["differ in root"], "broadcast_many", root=int(is_odd))
    assert "op=or" not in differ(["in call"], "broadcast_many" if is_odd else "allreduce_many")
    assert len(differ(["and 297 more"], xs=[np.ones(1 + is_odd)] * 300)) < 600
    world.allreduce_many(xs, op="avg" if is_odd else "mean")
    world.allreduce_many(xs)
    world.label = str(is_odd)
    differ(["differ in label"])


@pytest.mark.mpi(min_size=3)
def test_a_rank_that_passed_nothing_sides_with_the_root(world):
    xs = {0: [np.ones(1)], 1: [np.ones(2)]}.get(world.rank)
    with pytest.raises(MismatchError, match=r"arrays\[0\]") as caught:
        world.broadcast_many(xs)
    assert caught.value.ranks == (1,)


def read_only(x):
    x.flags.writeable = False
    return x


X, WHOLE = np.ones(2), np.zeros(3)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"arrays": X}, "list, tuple or dict"),
        ({"arrays": None}, "list, tuple or dict"),
        ({"arrays": iter([X, X])}, r"list\(\)"),
        ({"arrays": [X, None]}, r"arrays\[1\] is None"),
        ({"arrays": [X, np.array([None])], "out": None}, r"arrays\[1\].*Python objects"),
        ({"arrays": [X, X > 0], "out": None}, r"arrays\[1\].*bool"),
        ({"arrays": {object(): X}, "out": None}, "keys of a dict"),
        ({"arrays": {"a": X}, "out": {"b": X}}, "keys of arrays.*'a'"),
        ({"arrays": [], "out": None, "op": "total"}, "op must be one of"),
        ({"out": {0: X, 1: X}}, "out must be a list"),
        ({"out": [WHOLE[:2]]}, "2 entries"),
        ({"out": [WHOLE[:2], None]}, r"out\[1\] must be an array"),
        ({"out": [WHOLE[:2], np.zeros(3)]}, r"out\[1\] must have shape"),
        ({"out": [WHOLE[:2], np.zeros(2, "i8")]}, r"out\[1\] must have dtype"),
        ({"out": [WHOLE[:2], read_only(np.zeros(2))]}, r"out\[1\] is read-only"),
        ({"out": [WHOLE[:2], WHOLE[1:]]}, "overlap each other"),
        ({"out": [WHOLE[:2], WHOLE[:2]]}, "are one array"),
    ],
)
def test_a_bad_argument_is_refused_on_every_rank(world, arguments, words):
    good = {"arrays": [np.ones(2), np.ones(2)], "out": [np.zeros(2), np.zeros(2)]}
    world.allreduce_many([X, X], out=[X + 1, X + 1])
    mine = good if world.rank else good | arguments
    for finish in (world.iallreduce_many(**mine).wait, lambda: world.allreduce_many(**mine)):
        with pytest.raises(PeerError if world.rank else (TypeError, ValueError), match=words):
            finish()
    assert not any(out.any() for out in (*good["out"], WHOLE))


@pytest.mark.mpi(min_size=2)
def test_a_receiver_that_cannot_allocate_is_named(world, monkeypatch):
    def fail(*arguments):
        raise MemoryError("no room")

    xs, out = [np.ones(2)], [np.zeros(2)]
    if world.rank == 1:
        xs = out = None
        monkeypatch.setattr("mpicoll._calls.batches.Batch.add", fail)
    with pytest.raises(MemoryError if world.rank == 1 else PeerError, match="no room"):
        world.broadcast_many(xs, out=out)
    monkeypatch.undo()
    assert out is None or not out[0].any()
