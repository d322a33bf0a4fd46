import copy
import json
from itertools import islice

import numpy as np
import pytest
import version_1
from pipelines import RESUMABLE, Files, check_resumes, noisy

from mpicoll import Dummy
from mpicoll.data import Loader, Pipe


def cuts(length):
    return sorted({0, 1, length // 2, length - 1, length})


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("name", RESUMABLE)
def test_resuming_is_exact(name, workers):
    check_resumes(lambda: RESUMABLE[name](61), cuts, workers=workers)


@pytest.mark.parametrize("workers", [0, 2])
def test_random_numbers_resume_too(workers):
    check_resumes(lambda: noisy(40), cuts, workers=workers)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_pure_map_is_not_run_for_what_was_delivered(workers, tmp_path):
    def load(n):
        (tmp_path / str(n)).touch()
        return n

    pipe = Pipe(range(40)).shuffle().shard().map(load, pure=True).batch(4).fullsync()
    with Loader(pipe, workers=workers) as loader:
        done = [n for batch in islice(loader, 7) for n in batch]
        loader.load_state_dict(loader.state_dict())
        for path in tmp_path.iterdir():
            path.unlink()
        rest = [n for batch in loader for n in batch]
    assert sorted(done + rest) == list(range(40))
    assert sorted(int(path.name) for path in tmp_path.iterdir()) == sorted(rest)


def test_a_state_between_epochs_starts_the_next():
    first, second = (Loader(Pipe(range(20)).shuffle()) for _ in range(2))
    list(first)
    second.load_state_dict(first.state_dict())
    assert second.state_dict() == first.state_dict()
    assert (second.epoch, list(second)) == (1, list(first))


def build(source=range(30), n=2, keep=lambda x: x % 5 != 0, workers=2):
    return Loader(Pipe(source).shuffle().shard().filter(keep).batch(n), workers=workers, seed=1)


def test_a_stored_state_of_version_1_keeps_its_meaning():
    loader = Loader(Pipe(range(10)).shuffle(4).shard().shuffle(2), workers=2)
    loader.load_state_dict(json.loads(STORED))
    assert list(loader) == REST


def test_states_of_version_1_finish_their_epochs():
    version_1.check(Dummy())


def test_a_state_of_version_1_needs_as_many_workers():
    loader = Loader(Pipe(range(10)).shuffle(4).shard().shuffle(2), workers=3)
    with pytest.raises(ValueError, match="workers=2"):
        loader.load_state_dict(json.loads(STORED))


def test_a_data_set_whose_files_are_in_another_order_is_another_source():
    state = Loader(Pipe(Files(["/job1/a", "/job1/b"])).shard()).state_dict()
    Loader(Pipe(Files(["/job2/a", "/job2/b"])).shard()).load_state_dict(state)
    with pytest.raises(ValueError, match="a source differs"):
        Loader(Pipe(Files(["/job1/b", "/job1/a"])).shard()).load_state_dict(state)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("split", ["shard", "dispatch"])
def test_a_stream_in_another_order_is_not_resumed(split, workers):
    data = list(range(10))
    loader = Loader(getattr(Pipe(lambda: data), split)(), workers=workers)
    assert list(islice(loader, 4)) == data[:4]
    state = loader.state_dict()
    loader.load_state_dict(state)
    assert loader.state_dict() == state
    data[3], data[9] = data[9], data[3]
    with pytest.raises(ValueError, match="not those with which the state was saved"):
        next(iter(loader))


STORED = """
{"format": "mpicoll.data", "version": 1, "seed": 7, "epoch": 1, "position": 3,
 "ranks": 1, "rank": null, "workers": 2,
 "stages": ["Pipe", "shuffle(buffer=4)", "shard", "shuffle(buffer=2)"],
 "sources": "f5bccb1a2b8c7020", "lambdas": {"cpython-311": "71857576257465c7"},
 "checksum": "78739f78beb830a2"}
"""
REST = [7, 9, 1, 2, 8, 5, 4]


def damaged(state):
    for name, value in state.items():
        yield {key: state[key] for key in state if key != name}
        yield {**state, name: value + 1 if isinstance(value, int) else "other"}
        yield {**state, name: [None]}


def test_a_refused_state_changes_nothing():
    expected, loader = list(build()), build()
    items = iter(loader)
    got = list(islice(items, 3))
    state = loader.state_dict()
    kept = copy.deepcopy(state)

    def refused(bad, phrase, error=ValueError):
        with pytest.raises(error, match=phrase):
            loader.load_state_dict(bad)
        assert loader.state_dict() == kept

    for bad in damaged(state):
        refused(bad, "damaged|version|not a Loader's")
    refused({**state, "version": 3}, "has version 3, and this mpicoll reads versions 1 and 2")
    refused({"weights": 1}, "not a Loader's state")
    refused(json.dumps(state), "json.loads", TypeError)
    refused(None, "got NoneType", TypeError)
    refused(build(workers=3).state_dict(), "workers=3, and this loader has workers=2")
    refused(build(n=3).state_dict(), r"another pipeline: stage 4 was batch\(3\), and is batch\(2\)")
    refused(build(source=range(31)).state_dict(), "another pipeline: a source")
    refused(build(keep=lambda x: x % 5 == 0).state_dict(), "another pipeline: the code of a lambda")
    refused(build(keep=bool).state_dict(), r"was filter\(bool\)")
    assert got + list(items) == expected


def test_files_may_move_to_another_folder_but_not_change():
    state = build(["/job1/a", "/job1/b"]).state_dict()
    build(["/job2/a", "/job2/b"]).load_state_dict(state)
    with pytest.raises(ValueError, match="a source differs"):
        build(["/job1/b", "/job1/a"]).load_state_dict(state)


@pytest.mark.parametrize(
    "source", [[1, 2], [("a", 0), ("b", 0)], np.arange(2), np.array(["a", "b"])]
)
def test_a_source_in_another_order_is_another_source(source):
    state = build(source).state_dict()
    build(source.copy()).load_state_dict(state)
    with pytest.raises(ValueError, match="a source differs"):
        build(source[::-1]).load_state_dict(state)


def test_data_that_has_shrunk_is_an_error():
    data = list(range(10))
    loader = Loader(Pipe(lambda: data))
    assert len(list(islice(loader, 8))) == 8
    loader.load_state_dict(loader.state_dict())
    del data[5:]
    with pytest.raises(ValueError, match="after 8 items, but the epoch now has only 5"):
        list(loader)


def test_a_list_that_changed_after_its_loader_was_made_is_not_resumed():
    data = list(range(10))
    loader = Loader(Pipe(data).shuffle().shard())
    data.append(10)
    assert len(list(islice(loader, 4))) == 4
    resumed = Loader(Pipe(data[:10]).shuffle().shard())
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="The data has changed"):
        iter(resumed)


def test_setting_the_epoch_before_each_loop_keeps_a_loaded_place():
    expected, first, second = list(build()), build(), build()
    got = list(islice(first, 3))
    second.load_state_dict(first.state_dict())
    second.set_epoch(0)
    assert got + list(second) == expected
    second.set_epoch(0)
    assert list(second) == expected
    second.load_state_dict(first.state_dict())
    second.set_epoch(1)
    assert list(second) == list(first)


def training_set():
    return range(30)


def validation_set():
    return range(30, 60)


@pytest.mark.parametrize(
    "saved, other",
    [
        ({"source": training_set}, {"source": validation_set}),
        ({"source": lambda: range(30)}, {"source": lambda: range(40)}),
        ({"keep": lambda x: x in (1, 2)}, {"keep": lambda x: x in (1, 3)}),
        ({"keep": lambda x: x in {1, "a"}}, {"keep": lambda x: x in {1, "b"}}),
    ],
)
def test_a_state_from_other_functions_is_refused(saved, other):
    state = build(**saved).state_dict()
    build(**saved).load_state_dict(state)
    with pytest.raises(ValueError, match="another pipeline"):
        build(**other).load_state_dict(state)


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_close_in_the_middle_of_an_item_does_not_move_the_place(drop_last):
    def interrupt(n):
        if n == 4:
            loader.close()  # as a signal handler or another thread would
        return n

    got, loader = [], Loader(Pipe(range(30)).map(interrupt).batch(3, drop_last))
    with pytest.raises(RuntimeError, match="epoch is over"):
        got.extend(loader)
    assert got == [[0, 1, 2]]
    assert (loader.epoch, loader.state_dict()["position"]) == (0, 1)
