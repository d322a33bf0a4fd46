"""Mismatches and bad arguments: every rank raises, nothing is written, and the group works on."""

import threading

import numpy as np
import pytest
from reference import CALLS, ROOTED

from mpicoll import MismatchError, PeerError

pytestmark = pytest.mark.mpi

ONES = np.ones(4)


@pytest.fixture(params=["", "i"], ids=["blocking", "nonblocking"])
def make(request, world):
    def call(name, *arguments, **options):
        if not request.param or "object" in name:
            return lambda: getattr(world, name)(*arguments, **options)
        return getattr(world, f"i{name}")(*arguments, **options).wait  # must not raise yet

    return call


def culprit_of(world):
    return world.size - 1


DIFFERENCES = {
    "dtype": lambda n: ("reduce", np.ones(n, "i8"), {}),
    "shape": lambda n: ("reduce", np.ones((1, n)), {}),
    "op": lambda n: ("reduce", np.ones(n), {"op": "max"}),
    "root": lambda n: ("reduce", np.ones(n), {"root": 1}),
    "call": lambda n: ("allreduce", np.ones(n), {}),
    "label": lambda n: ("reduce", np.ones(n), {}),
}


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("length", [0, 2, 100_000])
@pytest.mark.parametrize("field", DIFFERENCES)
def test_each_difference_is_named(world, make, field, length):
    name, x, options = "reduce", np.ones(length), {}
    if world.rank == culprit_of(world):
        name, x, options = DIFFERENCES[field](length)
        world.label = "step 7" if field == "label" else ""
    out = np.full_like(x, 9)
    finish = make(name, x, out=out, **options)
    with pytest.raises(MismatchError, match=f"ranks differ in {field}\\.") as caught:
        finish()
    assert caught.value.ranks == (culprit_of(world),)
    assert f"rank {culprit_of(world)}: " in str(caught.value)
    assert "'world'" in str(caught.value)
    assert (out == 9).all()


def valid_input(call, size):
    if call == "alltoallv":
        return [ONES] * size
    return np.ones((size, 4))


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("call", CALLS)
def test_any_call_against_a_barrier(world, make, call):
    is_odd = world.rank == culprit_of(world)
    finish = make("barrier") if is_odd else make(call, valid_input(call, world.size))
    with pytest.raises(MismatchError, match="differ in call") as caught:
        finish()
    assert caught.value.ranks == (culprit_of(world),)


@pytest.mark.mpi(min_size=3)
def test_the_minority_is_blamed_even_if_it_is_rank_0(world):
    with pytest.raises(MismatchError) as caught:
        world.allreduce(np.ones(2 + (world.rank == 0)))
    assert caught.value.ranks == (0,)


@pytest.mark.mpi(min_size=2)
def test_on_a_tie_the_lowest_rank_is_right(world):
    with pytest.raises(MismatchError) as caught:
        world.allgather(np.ones(world.rank))
    assert caught.value.ranks == tuple(range(1, world.size))


@pytest.mark.mpi(min_size=2)
def test_ranks_that_pass_nothing_side_with_the_root(world, make):
    x = {0: np.ones(3), culprit_of(world): np.ones(4)}.get(world.rank)
    finish = make("broadcast", x)
    with pytest.raises(MismatchError, match="differ in shape") as caught:
        finish()
    assert caught.value.ranks == (culprit_of(world),)


@pytest.mark.mpi(min_size=2)
def test_everyone_waiting_for_another_root(world):
    with pytest.raises(MismatchError, match="root"):
        world.broadcast(None, root=(world.rank + 1) % world.size)


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("call", ["gatherv", "allgatherv"])
def test_rows_of_different_width(world, make, call):
    finish = make(call, np.ones((world.rank + 1, 2 + (world.rank == culprit_of(world)))))
    with pytest.raises(MismatchError, match=r"shape=\(k, 3\)"):
        finish()


def read_only(array):
    array.flags.writeable = False
    return array


def bad_arguments(size):
    """Call, good x, then the culprit's x and options, and what it should be told."""
    stack, rows = np.ones((size, 4)), np.ones(2 * size)
    repeating = np.lib.stride_tricks.as_strided(np.zeros(4), (4,), (0,))
    return [
        ("reduce", ONES, ONES, {"root": size}, ValueError, "root must be a rank"),
        ("reduce", ONES, ONES, {"root": -1}, ValueError, "root must be a rank"),
        ("reduce", ONES, ONES, {"root": 2**70}, ValueError, "root must be a rank"),
        ("reduce", ONES, ONES, {"root": 0.0}, TypeError, "root must be an integer"),
        ("reduce", ONES, ONES, {"root": False}, TypeError, "root must be an integer"),
        ("allreduce", ONES, ONES, {"op": "total"}, ValueError, "op must be one of"),
        ("allreduce", ONES, ONES, {"op": ["sum"]}, TypeError, "op must be a string"),
        ("allreduce", ONES, ONES, {"op": "xor"}, TypeError, "integers and bool"),
        ("allreduce", ONES, np.ones(4, int), {"op": "mean"}, TypeError, "Cast to a float"),
        ("allreduce", ONES, np.ones(4, bool), {}, TypeError, 'op="or"'),
        ("allreduce", ONES, np.array(["a"]), {}, TypeError, "cannot be reduced"),
        ("allreduce", ONES, np.ones(4, np.longdouble), {}, TypeError, "cannot be reduced"),
        ("allreduce", ONES, None, {}, TypeError, "x is None"),
        ("allgather", ONES, np.array([{}]), {}, TypeError, "_object"),
        ("allgather", ONES, {"a": 1}, {}, TypeError, "_object"),
        ("allgather", ONES, np.ma.ones(4), {}, TypeError, "masked.*_object"),
        ("allgather", ONES, [np.ma.ones(4)], {}, TypeError, "masked"),
        ("allgather", ONES, [[1], [1, 2]], {}, ValueError, "inhomogeneous"),
        ("allreduce", ONES, ONES, {"out": np.ones(5)}, ValueError, r"out must have shape \(4,\)"),
        ("allreduce", ONES, ONES, {"out": np.ones(4, "f4")}, TypeError, "out must have dtype"),
        ("allreduce", ONES, ONES, {"out": [0.0] * 4}, TypeError, "out must be an array"),
        ("allreduce", ONES, ONES, {"out": read_only(np.ones(4))}, ValueError, "read-only"),
        ("allreduce", ONES, ONES, {"out": repeating}, ValueError, "overlaps itself"),
        ("allgather", ONES, ONES, {"out": [np.ones(4)] * (size + 1)}, ValueError, "pieces"),
        ("broadcast", None, None, {}, TypeError, "x is None"),
        ("scatter", None, np.ones((size + 1, 4)), {}, ValueError, "scatterv"),
        ("alltoall", stack, [ONES] * (size + 1), {}, ValueError, "one for each rank"),
        ("reduce_scatter", stack, 1.0, {}, ValueError, "one piece for each rank"),
        ("gatherv", ONES, 1.0, {}, ValueError, "0-d"),
        ("gatherv", ONES, ONES, {"out": np.ones(1)}, ValueError, "out must have shape"),
        ("allgatherv", ONES, ONES, {"out": np.ones(1)}, ValueError, "out must have shape"),
        ("scatterv", None, rows, {"counts": [1] * size}, ValueError, "add up"),
        ("scatterv", None, rows, {"counts": [2] * (size + 1)}, ValueError, "one for each rank"),
        ("scatterv", None, rows, {"counts": [2.0] * size}, TypeError, "integers"),
        ("scatterv", None, rows, {"counts": [-1] * size}, ValueError, "negative"),
        ("scatterv", None, rows, {"out": np.ones(3)}, ValueError, "out must have shape"),
        ("alltoallv", stack, 7, {}, TypeError, "list"),
        ("alltoallv", stack, stack, {"out": [np.ones(1) for _ in stack]}, ValueError, "shape"),
        ("broadcast_object", None, threading.Lock(), {}, TypeError, "does not pickle"),
        ("allgather_object", 1, lambda: 1, {}, TypeError, "does not pickle"),
        ("scatter_object", None, [1] * (size + 1), {}, ValueError, "one for each rank"),
    ]


def test_bad_arguments_are_raised_there_and_quoted_elsewhere(world, make):
    culprit = culprit_of(world)
    for call, good, bad, options, error, text in bad_arguments(world.size):
        common = {"root": culprit} if call.removesuffix("_object") in ROOTED else {}
        if world.rank == culprit:
            finish = make(call, bad, **common | options)
            with pytest.raises(error, match=f"(?s)^{call} on group 'world': .*{text}"):
                finish()
            continue
        out = np.full(4, 9.0)
        finish = make(call, good, **common, **({"out": out} if call == "allreduce" else {}))
        with pytest.raises(PeerError, match=f"(?s){error.__name__}: .*{text}") as caught:
            finish()
        assert caught.value.ranks == (culprit,)
        assert (out == 9).all()


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize(
    ("pieces", "error"),
    [([np.ones(2), np.ones(2, "f4")], TypeError), ([np.ones(2), np.ones(3)], ValueError)],
)
def test_pieces_must_be_alike(world, pieces, error):
    with pytest.raises(error, match=r"x\[1\] has"):
        world.alltoall((pieces * world.size)[: world.size])


@pytest.mark.mpi(min_size=2)
def test_pieces_of_out_may_interleave_but_not_overlap(world):
    with pytest.raises(ValueError, match="overlap each other"):
        world.allgather(ONES, out=[np.zeros(4)] * world.size)
    table = np.zeros((4, world.size))
    world.allgather(ONES * world.rank, out=list(table.T))
    assert table.tolist() == [list(range(world.size))] * 4


def test_a_remembered_call_is_checked_again_when_its_arrays_change(world):
    x, out = np.ones(4), np.zeros(4)
    for _ in range(2):
        world.allreduce(x, out=out)
    with pytest.raises(ValueError, match="read-only"):
        world.allreduce(x, out=read_only(out))
    memory = np.arange(20_001.0)
    world.allreduce(memory[:-1], out=np.zeros(20_001)[1:])
    world.allreduce(memory[:-1], out=memory[1:])
    assert np.array_equal(memory[1:], np.arange(20_000.0) * world.size)


def explode():
    raise ImportError("no such class here")


class Unloadable:
    def __reduce__(self):
        return explode, ()


def test_an_object_that_does_not_load_leaves_the_group_working(world):
    with pytest.raises(ImportError, match="no such class"):
        world.allgather_object(Unloadable())
