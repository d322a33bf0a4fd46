import io
import itertools
import logging
import random
import subprocess
import sys

import numpy as np
import pytest
from pipelines import InMain

from mpicoll import Dummy, ErrorSwallowing
from mpicoll.data import Loader, Pipe, Stage

any_workers = pytest.mark.parametrize("workers", [0, 1, 3])


def epoch(pipe, workers=0, seed=0):
    with Loader(pipe, workers=workers, seed=seed) as loader:
        return list(loader)


def test_it_needs_neither_mpi_nor_torch():
    source = (
        "import sys; from mpicoll import Dummy\n"
        "from mpicoll.data import Loader, Pipe\n"
        "pipe = Pipe(range(5)).dispatch().fullsync()\n"
        "assert list(Loader(pipe, workers=2)) == [0, 1, 2, 3, 4]\n"
        "assert list(Loader(pipe, group=Dummy())) == [0, 1, 2, 3, 4]\n"
        "assert not {'mpi4py.MPI', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-W", "error", "-c", source], check=True, timeout=60)


def test_each_stage():
    five = Pipe(range(5))
    assert list(five.map(str)) == list("01234")
    assert list(five.filter(lambda x: x % 2)) == [1, 3]
    assert list(five.flat_map(lambda x: Pipe(range(x % 3)))) == [0, 0, 1, 0]
    assert list(five.batch(2)) == [[0, 1], [2, 3], [4]]
    assert list(five.batch(2, drop_last=True)) == [[0, 1], [2, 3]]
    assert list(five.batch(5)) == [[0, 1, 2, 3, 4]]
    assert list(five.zip(Pipe("ab"), Pipe(itertools.count(7)))) == [(0, "a", 7), (1, "b", 8)]
    assert list(Pipe(five).shard().dispatch().fullsync()) == [0, 1, 2, 3, 4]
    assert list(Pipe([]).shuffle().batch(2)) == []


def test_a_fork_reads_once():
    reads = []
    left, right, _unused = Pipe(range(6)).map(lambda x: reads.append(x) or x).fork(3)
    assert list(left.batch(2).zip(right)) == [([0, 1], 0), ([2, 3], 1), ([4, 5], 2)]
    assert reads == list(range(6))


def test_a_shuffle_is_uniform_within_its_buffer():
    for source in ("abc", dict.fromkeys("abc")):
        loader = Loader(Pipe(source).shuffle(), seed=1)
        orders = ["".join(loader) for _ in range(1200)]
        assert all(150 < orders.count("".join(p)) < 250 for p in itertools.permutations("abc"))
    order = epoch(Pipe(lambda: range(500)).shuffle(buffer=10))
    assert sorted(order) == list(range(500))
    assert max(item - place for place, item in enumerate(order)) == 9


@any_workers
def test_seeds(workers):
    pipe = Pipe(range(60)).shuffle().shard()
    loader = Loader(pipe, workers=workers, seed=7)
    first, second = list(loader), list(loader)
    assert sorted(first) == sorted(second) == list(range(60))
    assert epoch(pipe, 0, seed=7) == first != second
    assert epoch(pipe, workers, seed=8) not in (first, second)
    assert loader.epoch == 2
    loader.set_epoch(1)
    assert list(loader) == second
    drawn = Loader(pipe, workers=workers)
    assert list(drawn) == epoch(pipe, seed=drawn.seed) != epoch(pipe, seed=None)


def test_workers_draw_their_own_repeatable_random_numbers():
    pipe = Pipe(range(2)).shard().flat_map(lambda _: [random.random(), np.random.rand()])
    loader = Loader(pipe, workers=2, seed=1)
    first, second = list(loader), list(loader)
    assert len({*first, *second}) == 8
    assert epoch(pipe, 2, seed=1) == first


def test_a_shuffle_after_shard_differs_by_worker():
    order = epoch(Pipe(range(60)).shard().shuffle().map(lambda x: x // 2), workers=2)
    assert order[0::2] != order[1::2]


def test_a_users_stage_gets_its_context():
    class Tag(Stage):
        def run(self, context, items):
            for item in items:
                yield item, context.epoch, context.worker, context.workers, context.rng.random()

    before = Loader(Tag(Pipe([0])).flat_map(lambda x: [x[4]] * 2).shard(), workers=2, seed=0)
    one, two = before
    assert one == two
    after = Loader(Tag(Pipe([0, 0]).shard()), workers=2, seed=0)
    after.set_epoch(4)
    one, two = after
    assert (one[:4], two[:4]) == ((0, 4, 0, 2), (0, 4, 1, 2)) and one[4] != two[4]


def test_a_stage_that_hides_its_input_is_refused():
    class Hiding(Stage):
        def __init__(self, source):
            self.source = source

        def run(self, context):
            yield from self.source

    with pytest.raises(TypeError, match=r"super\(\).__init__"):
        Loader(Hiding(Pipe([1]).shard()))


@any_workers
@pytest.mark.parametrize(
    "split",
    [
        lambda pipe: pipe.shard(),
        lambda pipe: pipe.dispatch(buffer=2),
        lambda pipe: pipe.shard("ranks").shard("workers"),
        lambda pipe: InMain(pipe).shard(),
        lambda pipe: InMain(pipe).dispatch(),
        lambda pipe: pipe.dispatch().dispatch(),
    ],
)
def test_a_split_gives_each_item_once(split, workers, caplog):
    assert epoch(split(Pipe(range(50))), workers) == list(range(50))
    assert not caplog.records


@any_workers
def test_zipped_branches_line_up_wherever_they_run(workers):
    def source():
        return Pipe(range(20))

    inner = source().dispatch().zip(source().dispatch()).map(max)
    pipe = inner.zip(source().shard()).map(max).zip(InMain(source()).shard(), source().shard())
    assert epoch(pipe, workers) == [(n, n, n) for n in range(20)]


def test_workers_repeat_no_source(caplog):
    with caplog.at_level(logging.WARNING, "mpicoll"):
        assert (
            epoch(Pipe(range(3)), workers=2) == epoch(Pipe(range(3)).shard("ranks"), 2) == [0, 1, 2]
        )
        assert not caplog.records
        assert epoch(Pipe(lambda: range(3)), workers=2) == [0, 1, 2]
    assert "runs in one worker of 2" in caplog.text
    with pytest.raises(ValueError, match="after every source"):
        epoch(Pipe(range(2)).shard().zip(Pipe(range(2))), workers=2)


def test_explain(capsys):
    images = Pipe(["a"]).shuffle(4).dispatch().map(len)
    labels = Pipe([1]).shard()
    Loader(images.zip(labels).batch(2).fullsync().map(str), workers=2).explain()
    assert capsys.readouterr().out.splitlines() == [
        "0: Pipe                    once, on rank 0",
        "1: shuffle(buffer=4) <- 0  once, on rank 0",
        "2: dispatch <- 1           once, on rank 0, dealt to 2 workers",
        "3: map(len) <- 2           2 workers",
        "4: Pipe                    2 workers",
        "5: shard <- 4              2 workers",
        "6: zip <- 3, 5             2 workers",
        "7: batch(2) <- 6           2 workers",
        "8: fullsync <- 7           main process",
        "9: map(str) <- 8           main process",
        "by index, before any item is loaded: 1, 5",
    ]


@any_workers
def test_kinds_of_source(workers):
    class Indexed:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return index

    for source in (Indexed(), lambda: iter(range(3)), np.arange(3), dict.fromkeys(range(3))):
        loader = Loader(Pipe(source).shard(), workers=workers)
        assert list(loader) == list(loader) == [0, 1, 2]
    loader = Loader(Pipe(n for n in range(3)).shard(), workers=workers)
    assert list(loader) == [0, 1, 2]
    with pytest.raises(RuntimeError, match="lasts one epoch"):
        list(loader)


@any_workers
@pytest.mark.parametrize("stage", ["map", "filter", "flat_map"])
def test_a_stray_stop_iteration_is_not_the_end(stage, workers):
    with pytest.raises(RuntimeError, match="StopIteration"):
        epoch(getattr(Pipe([1]).shard(), stage)(lambda _: next(iter(()))), workers)


def test_a_new_loop_ends_the_old_one():
    with Loader(Pipe(range(5)).shard(), workers=1) as loader:
        old = iter(loader)
        assert next(old) == 0
        assert list(loader) == [0, 1, 2, 3, 4] and loader.epoch == 2
        with pytest.raises(RuntimeError, match="epoch is over"):
            next(old)
    with pytest.raises(RuntimeError, match="closed"):
        iter(loader)


ONE = Pipe([1])


@pytest.mark.parametrize(
    "make, error, phrase",
    [
        (lambda: Pipe(3), TypeError, "takes an iterable"),
        (lambda: Pipe({"a"}), TypeError, "sorted"),
        (lambda: ONE.map(3), TypeError, "map takes a function"),
        (lambda: ONE.batch(0), ValueError, "at least 1"),
        (lambda: ONE.batch(2.0), TypeError, "integer"),
        (lambda: ONE.shuffle(buffer=-1), ValueError, "at least 1"),
        (lambda: ONE.fork(0), ValueError, "at least 1"),
        (lambda: ONE.zip([1]), TypeError, "Pipe"),
        (lambda: ONE.shard("nodes"), ValueError, "across"),
        (lambda: Loader(ONE, workers=-1), ValueError, "workers"),
        (lambda: Loader(ONE, workers=True), TypeError, "workers"),
        (lambda: Loader(ONE, seed=2**64), ValueError, "seed"),
        (lambda: Loader(ONE, prefetch=0), ValueError, "prefetch"),
        (lambda: Loader(ONE, group="world"), TypeError, "Group"),
        (lambda: Loader(ONE, group=ErrorSwallowing(Dummy())), TypeError, "that this wraps"),
        (lambda: Loader(ONE.shard().map(str).shard()), ValueError, "twice"),
        (lambda: Loader(ONE.shard("ranks").shard()), ValueError, "twice"),
        (lambda: Loader(ONE.dispatch().shard("workers")), ValueError, "twice"),
        (lambda: Loader(ONE.shard().dispatch()), ValueError, "twice"),
        (lambda: Loader(ONE.fullsync().dispatch()), ValueError, "every rank"),
        (lambda: Loader(Pipe(io.StringIO()).shard(), workers=2), ValueError, "open file"),
    ],
)
def test_bad_arguments(make, error, phrase):
    with pytest.raises(error, match=phrase):
        make()
