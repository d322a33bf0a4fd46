"""No call changes a value or drops its meaning in silence."""

import array
import collections
import enum
import mmap

import numpy as np
import pytest
from memories import USES_GPU, fetch, kind_of, place
from mpi4py import MPI
from reference import CALLS, REDUCTIONS, assert_same

import mpicoll
from mpicoll import MismatchError, PeerError

pytestmark = pytest.mark.mpi

TOP = 2**63 - 1


class Metres(np.ndarray):
    def __array_ufunc__(self, *arguments, **options):
        return NotImplemented


class Series:
    """Not an ndarray, but NumPy would read it as one."""

    __array_ufunc__ = Metres.__array_ufunc__

    def __array__(self, dtype=None, copy=None):
        return np.ones(2)


class Seconds(np.float64):
    __array_ufunc__ = None


def metres(*shape):
    return np.ones(shape).view(Metres)


def ring(group):
    return (group.rank + 1) % group.size, (group.rank - 1) % group.size


def assert_refused_everywhere(group, x, words):
    for call in CALLS:
        stack = [x] * group.size
        with pytest.raises((TypeError, PeerError), match=words):
            getattr(group, call)(stack)
        with pytest.raises((TypeError, PeerError), match=words):
            getattr(group, f"i{call}")(stack).wait()
    for attempt in (
        lambda: group.allgather(x),
        lambda: group.broadcast_shared(x),
        lambda: group.send(x, 0),
        lambda: group.isendrecv(x, *ring(group)).wait(),
        lambda: group.broadcast_many({"deep": [{"x": x}]}),
    ):
        with pytest.raises(TypeError, match=words):
            attempt()


@pytest.mark.parametrize(
    ("x", "words"),
    [
        (metres(2), "Metres, which has arithmetic of its own"),
        (Series(), "Series.*np.asarray"),
        (Seconds(1), "Seconds"),
        ([[np.ones(2)], (metres(2),)], "Metres"),
        (collections.deque([[np.ma.ones(2)]]), "masked"),
        ([[1.0, np.ma.masked]], "masked"),
        (b"key\0", "not arrive whole.*_object"),
        ([["a", "b\0"]], "not arrive whole"),
        (np.bytes_(b"\0"), "not arrive whole"),
        (["sgd", 0.1], "mixes numbers with text"),
        ([["a"], [b"b"]], "mixes bytes with text"),
        ([np.timedelta64(1, "s"), 2], "mixes durations with numbers"),
        ([0.5, 2**53 + 1], "cannot hold its integers"),
        ([[1j], [np.uint64(2**64 - 1)]], "cannot hold its integers"),
        ([np.uint64(2**60), -1], "cannot hold its integers"),
        ([np.datetime64("3000-01-01"), np.datetime64(1, "ns")], "cannot hold its dates"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_an_array_cannot_hold_is_refused(world, x, words):
    assert_refused_everywhere(world, x, words)


def test_arrays_in_a_list_keep_their_integers_and_enums_their_text(world):
    with pytest.raises(TypeError, match="cannot hold its integers"):
        world.allgather([np.array([2**53 + 1]), np.array([0.5])])
    colour = enum.Enum("Colour", {"RED": "red"}, type=str).RED
    try:
        assert world.broadcast(colour) == "red"
    except TypeError as error:
        assert "_object" in str(error)


def test_out_with_arithmetic_of_its_own_is_refused(world):
    x = np.zeros(2)
    for attempt in (
        lambda: world.allreduce(x, out=metres(2)),
        lambda: world.allgather(x, out=[metres(2) for _ in range(world.size)]),
        lambda: world.allgatherv(x, out=metres(2 * world.size)),
        lambda: world.recv(0, out=metres(2)),
        lambda: world.allreduce_many({"a": [x]}, out={"a": [metres(2)]}),
    ):
        with pytest.raises(TypeError, match=r"out.* is a Metres"):
            attempt()


@pytest.mark.parametrize(
    "x",
    [
        [0.25, 32, True],
        [0.5, 2**60],
        [2**64 - 1],
        ["a\0b", ""],
        b"\0a",
        range(3),
        bytearray(b"a\0"),
        array.array("d", [1, 2]),
        mmap.mmap(-1, 4),
        [np.datetime64("2026-01-01"), np.datetime64("NaT", "s")],
        [[], []],
        np.rec.fromrecords([(1, 0.5)]),
    ],
    ids=lambda x: type(x).__name__,
)
def test_what_an_array_can_hold_arrives(world, x):
    assert_same(world.allgather(x)[-1, ...], np.asarray(x))


def test_a_list_that_holds_itself_is_refused(world):
    x = []
    x.append(x)
    with pytest.raises((ValueError, RecursionError)):
        world.allreduce(x)
    with pytest.raises(ValueError, match="hold itself"):
        world.allreduce_many(x)


@pytest.mark.parametrize("op", ["min", "max"])
def test_a_value_and_its_rank_are_not_taken_apart(world, op):
    for pair in ((0.5, world.rank), (np.int32(1), np.float32(2)), (np.array(0.5), 1, 2)):
        for call in REDUCTIONS:
            with pytest.raises(TypeError, match=rf"allreduce_object\(pair, op={op}.*arg{op}"):
                getattr(world, call)([pair] * world.size if "scatter" in call else pair, op=op)
        with pytest.raises(TypeError, match=r"arrays\['best'\].*allreduce_object"):
            world.allreduce_many({"best": pair}, op=op)
    for columns in ([0.5, 2], (0.5, 2.0), (1, 2)):
        assert world.allreduce(columns, op=op).tolist() == list(columns)
    assert world.allreduce((0.5, 2)).tolist() == [world.size / 2, 2 * world.size]


# Python's ints


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("call", REDUCTIONS)
@pytest.mark.parametrize(("op", "value"), [("sum", 2**62), ("sum", -TOP), ("prod", 2**32)])
@pytest.mark.parametrize("others", [int, np.int64, place])
def test_python_ints_on_one_rank_keep_all_from_wrapping(world, call, op, value, others):
    if call == "exscan" and world.size == 2:  # whose only result is rank 0's value
        assert world.exscan(value, op=op) == (value if world.rank else None)
        return
    x = [value] * world.size if call == "reduce_scatter" else value
    if world.rank and others is not int:
        x = others(x)
    out = place(np.array(7))
    for finish in (
        getattr(world, f"i{call}")(x, op=op, out=out).wait,
        lambda: getattr(world, call)(x, op=op),
    ):
        with pytest.raises(OverflowError, match=f"the {op} of the Python ints"):
            finish()
    assert fetch(out) == 7


def test_large_python_ints_that_fit_are_exact(world):
    rank, size = world.rank, world.size
    for first, rest, op, total in (
        (TOP - (size - 1), 1, "sum", TOP),
        (-TOP - 1, 0, "sum", -TOP - 1),
        (TOP, 1, "prod", TOP),
        (0, TOP, "prod", 0),
        (TOP, -1, "max", TOP),
    ):
        mine = rest if rank else first
        result = world.allreduce(mine, op=op)
        assert (type(result), result) == (np.int64, total)
        assert world.allreduce([[mine] * 700], op=op).tolist() == [[total] * 700]
        assert world.reduce(mine, op=op) == (None if rank else total)
        assert world.allreduce_many({"n": mine, "x": place(np.ones(2))}, op=op)["n"] == total
    assert world.scan(1 if rank else TOP - size) == TOP - size + rank


@pytest.mark.mpi(min_size=2)
def test_numpys_integers_wrap_even_beside_python_ints(world):
    large = np.full(3, TOP)
    wrapped = np.sum([large] * world.size, axis=0)
    assert world.allreduce(large[0]) == wrapped[0]
    results = world.allreduce_many({"count": 1, "hashes": place(large), "one": large[0]})
    assert (results["count"], results["one"]) == (world.size, wrapped[0])
    assert_same(fetch(results["hashes"]), wrapped)


@pytest.mark.mpi(min_size=2)
def test_an_entry_that_overflows_is_named(world):
    for total in (TOP, [1, TOP]):
        mine = place(np.array(total)) if world.rank else total
        out = {"a": place(np.zeros(2)), "b": {"total": place(np.zeros_like(total))}}
        with pytest.raises(OverflowError, match=r"arrays\['b'\]\['total'\]"):
            world.allreduce_many({"a": place(np.ones(2)), "b": {"total": mine}}, out=out)
        assert not fetch(out["a"]).any()
    with pytest.raises(OverflowError, match=r"arrays\[1\]"):
        world.iallreduce_many([0.5, TOP]).wait()


@pytest.mark.parametrize("op", ["sum", "max"])
@pytest.mark.parametrize("value", [2**63, -(2**63) - 1, 10**400])
def test_an_int_beyond_int64_overflows_on_every_rank(world, op, value):
    mine = 1 if world.rank else value
    for attempt in (
        lambda: world.allreduce(mine, op=op),
        lambda: world.scan([-1, mine], op=op),
        lambda: world.allreduce_many([mine], op=op),
    ):
        with pytest.raises(OverflowError, match="does not fit in int64"):
            attempt()


def test_small_python_numbers_need_no_python(world, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(world._engine, "adapter", None)
        results = [
            world.allreduce(np.int64(-(2**50)) if world.rank else -(2**50)),
            world.allreduce(-2, op="prod"),
            world.allreduce(0.5),
            world.allreduce_many([3, np.arange(4)])[0],
        ]
    size = world.size
    assert results == [-(2**50) * size, (-2) ** size, size / 2, 3 * size]


# Fields


def records(count, value):
    inner = np.dtype({"names": ["p"], "formats": ["i2"], "offsets": [2], "itemsize": 6})
    dtype = np.dtype([("a", "f8"), ("hidden", "i8"), ("c", inner, (2,)), ("last", "u1")])
    return np.full(count * dtype.itemsize, value, "u1").view(dtype)


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize(
    "call", ["broadcast", "scatter", "gather", "alltoall", "allgatherv", "scatterv", "alltoallv"]
)
def test_only_the_fields_of_out_are_written(world, call, step):
    size = world.size
    count = 1 if call == "scatterv" else size
    x = records(size, 1)[["a", "c"]]
    x = {"scatter": [x] * size, "gather": x[0, ...], "allgatherv": x[:1]}.get(call, x)
    whole, wanted = records(count * step, 9), records(count * step, 9)
    out = whole[["a", "c"]][::step]
    if call == "alltoallv":
        x, out = np.split(x, size), np.split(out, size)
    if getattr(world, call)(x, out=out) is not None:
        wanted["a"][::step], wanted["c"]["p"][::step] = records(1, 1)["a"], 0x101
    assert whole.tobytes() == wanted.tobytes()


def test_messages_and_fused_calls_write_only_the_fields_of_out(world):
    x, wanted = records(3, 1)[["a"]], records(3, 9)
    wanted["a"] = x["a"]
    for fill in (
        lambda out: world.sendrecv(x, *ring(world), out=out),
        lambda out: world.broadcast_many([x], out=[out]),
        lambda out: world.ibroadcast(None if world.rank else x, out=out).wait(),
    ):
        whole = records(3, 9)
        fill(whole[["a"]])
        assert whole.tobytes() == wanted.tobytes()


@pytest.mark.skipif(not USES_GPU, reason="about GPU arrays")
def test_only_the_fields_of_out_are_written_on_a_gpu(world):
    import cupy

    x, wanted = records(3, 1)[["a", "c"]], records(3, 9)
    memory = cupy.asarray(wanted.view("u1"))
    interface = {"shape": (3,), "typestr": x.dtype, "version": 3, "data": (memory.data.ptr, False)}
    world.broadcast(x, out=type("Records", (), {"__cuda_array_interface__": interface})())
    wanted["a"], wanted["c"]["p"] = x["a"], x["c"]["p"]
    assert memory.get().tobytes() == wanted.tobytes()


# Pieces

NOTHINGS = [list, lambda: place(np.array([])), lambda: place(np.zeros((0, 5, 1), "i1"))]


@pytest.mark.parametrize("nothing", NOTHINGS)
@pytest.mark.parametrize("length", [2, 30_000])
def test_a_piece_with_no_rows_is_like_the_others(world, nothing, length):
    last = world.size - 1
    rows = np.arange(3 * length, dtype="i4").reshape(-1, 3)
    mine = place(rows) if world.rank == last else nothing()
    joined, counts = world.allgatherv(mine, return_counts=True)
    assert_same(fetch(joined), rows)
    assert counts == [0] * last + [length]
    assert isinstance(mine, list) or kind_of(joined) == kind_of(mine)
    out = place(np.zeros_like(rows))
    if world.igatherv(mine, out=out).wait() is not None:
        assert_same(fetch(out), rows)

    to_first = [mine, *(nothing() for _ in range(last))]
    for peer, piece in enumerate(world.alltoallv(to_first)):
        assert_same(fetch(piece), rows if (peer, world.rank) == (last, 0) else rows[:0])
    piece = world.scatterv([*(nothing() for _ in range(last)), place(rows)])
    assert_same(fetch(piece), rows if world.rank == last else rows[:0])


def test_when_no_piece_has_rows_the_most_telling_one_counts(world):
    rows = np.zeros((0, 3), "i2")
    assert_same(fetch(world.allgatherv(place(rows) if world.rank == world.size - 1 else [])), rows)


@pytest.mark.mpi(min_size=3)
def test_a_piece_with_no_rows_is_not_blamed(world):
    mine = [] if world.rank == 0 else np.ones(2, "i4" if world.rank == world.size - 1 else "f4")
    with pytest.raises(MismatchError, match="differ in dtype") as caught:
        world.allgatherv(mine)
    assert caught.value.ranks == (world.size - 1,)


@pytest.mark.parametrize("kind", ["U", "S", "record"])
@pytest.mark.parametrize("with_out", [False, True])
def test_strings_join_at_the_widest(world, kind, with_out):
    rank, size = world.rank, world.size

    def names(src, dst=0):
        words = np.array(["x" * (1 + src + 2 * dst), "é" if kind == "U" else "e"])
        return np.rec.fromarrays([[src, dst], words]) if kind == "record" else words.astype(kind)

    def check(call, x, wanted, is_result=True):
        out = np.zeros_like(wanted) if with_out else None
        result = getattr(world, f"i{call}")(x, out=out).wait()
        if is_result:
            assert (result.dtype.itemsize, result.tolist()) == (wanted.itemsize, wanted.tolist())

    everyones = [names(src) for src in range(size)]
    check("allgather", names(rank), np.stack(everyones))
    check("gather", names(rank), np.stack(everyones), rank == 0)
    check("allgatherv", names(rank), np.concatenate(everyones))
    check("gatherv", names(rank), np.concatenate(everyones), rank == 0)
    widest = names(size - 1, size - 1).dtype
    mine = [names(rank, dst) for dst in range(size)]
    arriving = np.stack([names(src, rank).astype(widest) for src in range(size)])
    check("alltoall", mine, arriving)
    pieces = world.alltoallv(mine, out=list(np.zeros_like(arriving)) if with_out else None)
    assert [piece.tolist() for piece in pieces] == arriving.tolist()
    for call in ("scatter", "scatterv"):
        check(call, everyones, np.stack(everyones)[rank])


@pytest.mark.mpi(min_size=2)
def test_strings_are_never_cut_or_recoded(world):
    word = "x" * (world.rank + 1)
    assert world.allgather(word).tolist() == ["x" * (rank + 1) for rank in range(world.size)]
    narrow = np.zeros(world.size, "U1")
    for call in (world.allgather, world.allgatherv):
        with pytest.raises(TypeError, match="out must have dtype"):
            call(word if call == world.allgather else [word], out=narrow)
        with pytest.raises(MismatchError, match="differ in dtype"):
            call([word.encode() if world.rank else word])
    assert not any(narrow)


# Peers and colours


def test_none_for_a_peer_skips_the_call(world):
    out = place(np.ones(2))
    for tag in (0, np.int64(1)):  # which the engine reads, and which Python has to
        assert [
            world.send(object(), None, tag=tag),
            world.send_object(lambda: 1, None, tag=tag),
            world.recv(None, tag=tag, out=out),
            world.recv(None, tag=tag, return_source=True),
            world.recv_object(None, tag=tag),
            world.isend(out, None, tag=tag).wait(),
            world.irecv(None, tag=tag).wait(),
        ] == [None] * 7
    assert fetch(out).tolist() == [1, 1]
    assert (world.history()[-1].src, world.history()[-1].state) == (None, "done")


def test_undefined_stays_out_of_a_split(world):
    assert world.split(np.int32(MPI.UNDEFINED)) is None
    group = world.split(MPI.UNDEFINED if world.rank else 0)
    if world.rank:
        assert group is None
    else:
        with group:
            assert group.size == 1


def test_a_group_of_one_says_how_to_start_more(world):
    with mpicoll.Dummy() as alone:
        for attempt in (lambda: alone.send(1, 1), lambda: alone.broadcast(1, root=1)):
            with pytest.raises(ValueError, match="mpicoll run -n"):
                attempt()
    with pytest.raises(ValueError, match="src must be a rank") as caught:
        world.recv(world.size)
    assert ("mpicoll run" in str(caught.value)) == (world.size == 1)


@pytest.mark.parametrize("wrap", [mpicoll.ErrorSwallowing, lambda g: mpicoll.RoundRobin([g])])
def test_wrappers_keep_these_rules(world, wrap):
    with wrap(world.dup()) as group:
        with pytest.raises(OverflowError):
            group.allreduce(1 if world.rank else 2**63)
        assert group.allgatherv([] if world.rank else ["a"]).tolist() == ["a"]
        assert group.allreduce_many({"a": {"b": 1}}) == {"a": {"b": world.size}}
        assert (group.irecv(None).wait(), group.split(MPI.UNDEFINED)) == (None, None)
