"""Containers within the containers of allreduce_many and broadcast_many."""

import collections

import numpy as np
import pytest
from memories import fetch, place

from mpicoll import MismatchError

pytestmark = pytest.mark.mpi

Layer = collections.namedtuple("Layer", "weight steps")
X = np.ones(2)


def model(value, *, backwards=False):
    def full(*shape):
        return place(np.full(shape, value, "f4"))

    parts = [
        ("encoder", collections.OrderedDict(first=Layer(full(2, 3), full()), rest=[])),
        ("heads", [full(2), (full(2), {7: full(40_000)})]),
        (("tuple", "key"), full(1)),
    ]
    return dict(reversed(parts) if backwards else parts)


def outline(tree):
    if isinstance(tree, dict):
        return isinstance(tree, collections.OrderedDict), {k: outline(v) for k, v in tree.items()}
    if isinstance(tree, (list, tuple)):
        return isinstance(tree, list), list(map(outline, tree))
    return fetch(tree).shape, set(fetch(tree).ravel().tolist())


def test_the_nesting_comes_back(world):
    mine, total = model(1, backwards=world.rank % 2), outline(model(world.size))
    result = world.allreduce_many(mine)
    assert (outline(result), list(result)) == (total, list(mine))
    assert type(result["encoder"]["first"]) is Layer
    out = model(0)
    assert world.iallreduce_many(mine, out=out).wait() is out
    assert world.allreduce_many(mine, out=mine) is mine
    assert outline(out) == outline(mine) == total


@pytest.mark.parametrize("others_pass", ["nothing", "arrays", "out"])
def test_broadcast(world, others_pass):
    mine = model(world.rank + 1)
    given = mine if world.rank == 0 or others_pass == "arrays" else None
    result = world.broadcast_many(given, out=mine if others_pass == "out" else None)
    assert outline(result) == outline(model(1))


def test_a_list_of_numbers_is_one_entry(world):
    size = world.size
    result = world.allreduce_many([[[1, 2]], [[1], [2, 3]], Layer(0.5, 2), {}])
    assert result[0].tolist() == [[size, 2 * size]]
    assert [row.tolist() for row in result[1]] == [[size], [2 * size, 3 * size]]
    assert (result[2:], type(result[2].steps)) == ([(size / 2, 2 * size), {}], np.int64)
    assert world.allreduce_many({"a": {"b": []}}) == {"a": {"b": []}}


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("call", ["allreduce_many", "broadcast_many"])
@pytest.mark.parametrize(
    ("usual", "odd", "words"),
    [
        ({"a": {"b": X}}, {("a", "b"): X}, "arrays['a']=dict"),
        ({"a": [X]}, {"a": {0: X}}, "arrays['a']=list or tuple"),
        ([[X, X], [X]], [[X], [X, X]], "arrays[0][1]"),
        ([[X]], [X], "arrays[0]=float64 (2,)"),
        ([X, []], [X, {}], "arrays[1]=dict"),
        ({"a": {}}, {"b": {}}, "arrays['b']=absent"),
        ({"a": {}}, {}, "arrays['a']=absent"),
        ({"a": [X]}, {"a": [X[:1]]}, "arrays['a'][0]=float64 (1,)"),
    ],
)
def test_ranks_compare_the_nesting(world, call, usual, odd, words):
    with pytest.raises(MismatchError) as caught:
        getattr(world, call)(odd if world.rank == world.size - 1 else usual)
    assert words in str(caught.value)
    assert caught.value.ranks == (world.size - 1,)


@pytest.mark.parametrize(
    ("out", "words"),
    [
        ({"a": np.zeros((1, 2))}, r"out\['a'\] must be a list"),
        ({"a": []}, r"out\['a'\] must have 1 entries"),
        ({"a": [[np.zeros(2)]]}, r"out\['a'\]\[0\] must be an array"),
        ({"a": [np.zeros(3)]}, r"out\['a'\]\[0\] must have shape"),
    ],
)
def test_out_has_the_same_nesting(world, out, words):
    with pytest.raises((TypeError, ValueError), match=words):
        world.allreduce_many({"a": [X]}, out=out)
