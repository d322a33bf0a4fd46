"""The random numbers that stages draw."""

import random
import subprocess
import sys
from functools import partial
from importlib.util import find_spec
from itertools import count, islice

import numpy as np
import pytest
from pipelines import InMain

from mpicoll.data import Loader, Pipe

any_workers = pytest.mark.parametrize("workers", [0, 2])
GLOBAL = np.random.default_rng(0)


def from_global(_):
    return (lambda: GLOBAL.random())()


class Noisy:
    __slots__ = ("steps",)

    def __init__(self, generator):
        self.steps = [{"noise": generator.random}]

    def __call__(self, _):
        return self.steps[0]["noise"]()


class OfTheClass:
    generator = random.Random(0)

    def draw(self, _):
        return self.generator.random()


def in_closure(generator):
    return lambda _: generator.random()


def from_iterator(generator):
    numbers = (generator.random() for _ in count())
    return lambda _: next(numbers)


DRAWS = {
    "random": lambda _: random.gauss(0, 1),
    "np.random": lambda _: np.random.randn(),
    "global": lambda item: from_global(item),
    "closure": in_closure(np.random.default_rng(0)),
    "default": lambda _, generator=np.random.RandomState(0): generator.randn(),  # noqa: B008
    "other bits": in_closure(np.random.RandomState(np.random.Philox(0))),
    "partial": partial(lambda generator, _: generator.random(), random.Random(0)),
    "attribute": Noisy(np.random.default_rng(0)),
    "iterator": from_iterator(random.Random(0)),
    "class": OfTheClass().draw,
}


@any_workers
@pytest.mark.parametrize("source", [range(12), lambda: range(12)], ids=["indexable", "stream"])
def test_draws_never_repeat_and_resume_exactly(source, workers):
    pipe = Pipe(source).shard().map(lambda n: [draw(n) for draw in DRAWS.values()]).batch(2)
    loader = Loader(pipe, workers=workers, seed=1)
    first, second = list(loader), list(loader)
    assert len(np.unique([first, second])) == 24 * len(DRAWS)
    loader.set_epoch(1)
    got = list(islice(loader, 3))
    loader.load_state_dict(loader.state_dict())
    assert got + list(loader) == second


@pytest.mark.parametrize("split", ["shard", "dispatch"])
def test_an_indexable_source_gets_the_same_draws_on_any_number_of_workers(split):
    pipe = getattr(Pipe(range(20)), split)().map(DRAWS["np.random"]).batch(3)
    assert list(Loader(pipe, seed=1)) == list(Loader(pipe, workers=3, seed=1))


@any_workers
@pytest.mark.parametrize("last", [InMain, lambda pipe: pipe.fullsync()])
def test_the_programs_own_draws_are_undisturbed(last, workers):
    def draws(loop):
        random.seed(0)
        np.random.seed(0)
        GLOBAL.bit_generator.state = np.random.default_rng(0).bit_generator.state
        return [
            (random.gauss(0, 1), *np.random.randn(n % 4), GLOBAL.random())
            for n, _ in enumerate(loop)
        ]

    pipe = last(Pipe(range(9)).shard()).map(lambda n: [draw(n) for draw in DRAWS.values()])
    assert draws(Loader(pipe, workers=workers)) == draws(range(9))
    with pytest.raises(ZeroDivisionError):
        draws(Loader(Pipe([0]).map(lambda n: np.random.randn() / n)))
    assert np.random.randn() == np.random.RandomState(0).randn()


def test_a_stream_that_seeds_itself_keeps_its_numbers():
    def read():
        random.seed(3)
        return (random.random() for _ in range(30))

    assert list(Loader(Pipe(read).shard(), workers=2)) == list(Loader(Pipe(read))) == list(read())


def test_a_generator_before_dispatch_is_seeded():
    own = np.random.default_rng()
    loader = Loader(Pipe(lambda: own.permutation(30).tolist()).dispatch(), seed=1)
    first, second = list(loader), list(loader)
    loader.set_epoch(0)
    assert list(loader) == first != second


def test_too_many_generators_are_refused():
    generators = [random.Random(n) for n in range(300)]
    with pytest.raises(ValueError, match="more than 256 random Generators"):
        list(Loader(Pipe(range(300)).map(lambda n: generators[n].random())))


@pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
@pytest.mark.wide
def test_torchs_generators_and_data_sets():
    source = """if True:
        import torch
        from torch.utils.data import IterableDataset, Subset, TensorDataset
        from mpicoll.data import Loader, Pipe
        from mpicoll.data.fingerprint import table_fingerprint, tables_of
        own = torch.Generator()
        data = Subset(TensorDataset(torch.arange(9.0), torch.zeros(9)), [5, 1, 3, 7])
        assert sorted(tables_of(data)) == [".dataset.tensors.0", ".indices"]
        assert table_fingerprint(torch.eye(3).bfloat16()) != table_fingerprint(torch.eye(3).flip(0))
        pipe = Pipe(data).shard().map(lambda _: [*torch.rand(1), *torch.rand(1, generator=own)])
        before = torch.get_rng_state()
        alone = Loader(pipe, seed=1)
        draws = torch.tensor([*alone, *alone])
        assert len(alone) == 4 and len(draws.unique()) == 16 and before.equal(torch.get_rng_state())
        assert torch.tensor(list(Loader(pipe, workers=2, seed=1))).equal(draws[:4])
        class Stream(IterableDataset):
            __len__, __iter__ = lambda _: 3, lambda _: iter("abc")
        assert list(Loader(Pipe(Stream()).shard())) == list("abc")
    """
    subprocess.run([sys.executable, "-c", source], check=True, timeout=120)
