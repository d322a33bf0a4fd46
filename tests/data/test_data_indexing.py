import tracemalloc
from collections import OrderedDict, deque
from itertools import islice

import numpy as np
import pytest
from pipelines import Files, InMain

from mpicoll import MismatchError
from mpicoll.data import Loader, Pipe, trail
from mpicoll.data.fingerprint import fingerprint
from mpicoll.data.permutation import Permutation


@pytest.mark.parametrize("length", [0, 1, 2, 1000, 2**16, 2**16 + 1, 2**17, 300_001])
def test_a_permutation_has_each_index_once(length):
    order = Permutation(length, 5)(np.arange(length))
    assert np.array_equal(np.sort(order), np.arange(length))


def test_the_order_that_states_count_in_does_not_change():
    assert Permutation(9, 5)(np.arange(9)).tolist() == [4, 5, 3, 6, 1, 8, 0, 2, 7]
    assert Permutation(10**12, 5)(np.arange(3)).tolist() == [
        535930318752,
        566035430168,
        229921228677,
    ]


def test_a_large_source_is_mixed_whole_in_little_memory():
    loader = Loader(Pipe(range(10**12)).shuffle().shard().batch(5000), seed=1)
    tracemalloc.start()
    try:
        batch = np.array(next(iter(loader)))
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()
    for digits in (batch // 10**11, batch % 10, np.diff(batch) % 10):
        assert np.bincount(digits, minlength=10).min() > 400
    assert len(loader) == 2 * 10**8


@pytest.mark.parametrize("split", ["shard", "dispatch"])
def test_only_what_is_left_is_loaded_on_any_number_of_workers(split, tmp_path):
    class Logged(Files):
        def __getitem__(self, index):
            with open(tmp_path / "log", "a") as log:
                log.write(f"{index}\n")
            return index

    pipe = getattr(Pipe(Logged(range(50))).shuffle(), split)().map(int).batch(4).fullsync()
    whole = list(Loader(pipe, seed=1))
    with Loader(pipe, workers=2, seed=1) as loader:
        assert list(islice(loader, 5)) == whole[:5]
    for workers in (0, 3):
        (tmp_path / "log").write_text("")
        resumed = Loader(pipe, workers=workers)
        resumed.load_state_dict(loader.state_dict())
        assert list(resumed) == whole[5:]
        loaded = map(int, (tmp_path / "log").read_text().split())
        assert sorted(loaded) == sorted(n for batch in whole[5:] for n in batch)


def test_a_map_before_the_split_sees_every_item_in_order_unless_it_is_pure():
    seen = []
    numbered = Pipe("abcdef").map(lambda x: seen.append(x) or (len(seen), x))
    assert sorted(Loader(numbered.shuffle().shard(), workers=2)) == list(enumerate("abcdef", 1))
    pure = Pipe(range(10**9)).map(lambda x: seen.append(x) or x, pure=True).shuffle().shard()
    assert [next(iter(Loader(pure)))] == seen


def test_batches_by_index_line_up_with_those_of_a_stream():
    pipe = Pipe(range(30)).shard().batch(4).zip(Pipe(lambda: range(30)).shard().batch(4))
    pairs = list(Loader(pipe, workers=3))
    assert len(pairs) == 9 and all(left == right for left, right in pairs)


class Labelled:
    """Like a pandas Series whose labels are numbers."""

    shape = (3,)
    iloc = None

    def __len__(self):
        return 3

    def __getitem__(self, label):
        return {2: "a", 0: "b", 1: "c"}[label]

    def __iter__(self):
        return iter("abc")


class Frame(Labelled):
    columns = ("a", "b", "c")


class Store:
    __len__, __getitem__ = Labelled.__len__, Labelled.__getitem__

    def keys(self):
        return [2, 0, 1]


class Container:
    __len__, __getitem__, __iter__ = Labelled.__len__, Labelled.__getitem__, Labelled.__iter__


def test_labels_are_never_taken_for_positions():
    numbered = {2: "a", 0: "b", 1: "c"}
    for source in (Labelled(), Container(), numbered, OrderedDict(numbered), deque("abc")):
        loader = Loader(Pipe(source).shard(), workers=2)
        assert loader and list(loader) == list(source)
        with pytest.raises(TypeError, match="no len"):
            len(loader)
    for source, phrase in [(Frame(), "to_numpy"), (Store(), "takes labels")]:
        with pytest.raises(TypeError, match=phrase):
            Pipe(source)
        with pytest.raises(TypeError, match=phrase):
            list(Pipe(lambda source=source: source))


def test_len_follows_a_list_that_grows():
    data = [1, 2]
    loader = Loader(Pipe(data).shuffle().shard().batch(2).fullsync())
    data.append(3)
    assert len(loader) == len(list(loader)) == 2
    assert Loader(Pipe([])) and len(Loader(Pipe([]))) == 0


class Sample:
    def __init__(self, name):
        self.name, self.itself, self.tags = name, self, {"x", name, self}


@pytest.mark.parametrize(
    "make",
    [
        str,
        Sample,
        lambda n: [n, str(n), str(n)],
        lambda n: {"a": {"b": (np.full(3, n),)}},
        lambda n: np.array([n, None]),
        lambda n: np.array([(1, n)], np.dtype("u1,i8", align=True)),
        lambda n: np.full(10**6, n, np.longdouble),
        lambda n: OrderedDict(a=n),
        lambda n: bytearray([n]),
        np.float32,
    ],
)
def test_fingerprints_tell_items_apart_and_not_copies(make):
    assert fingerprint(make(1)) == fingerprint(make(1)) != fingerprint(make(2))


@pytest.mark.parametrize("odd", [0, 5, 299, None])
def test_workers_that_see_different_items_raise(odd):
    class ByWorker(InMain):
        def is_replicable(self):
            return True

        def run(self, context, items):
            if odd is None:
                return islice(items, 299 + context.worker)
            return (n + context.worker * (n == odd) for n in items)

    with pytest.raises(MismatchError, match="workers of rank 0 differ"):
        list(Loader(ByWorker(Pipe(range(300))).shard().batch(7), workers=2))


def test_a_trail_stays_small_and_keeps_its_milestones():
    long, size = trail.Trail(0, None), trail.MILESTONE
    for start in range(0, 9 * size, 5000):
        long.add(start, range(start + 1, start + 5001))
    assert [long.at(n) for n in (size, size + 1, 8 * size + 1)] == [size, None, 8 * size + 1]
