"""Pipelines and helpers that the tests of mpicoll.data share."""

import json
import os
import random
import time
from itertools import islice
from pathlib import Path

from mpicoll.data import Loader, Pipe, Stage


class InMain(Stage):
    def is_replicable(self):
        return False

    def run(self, context, items):
        return items


class Files:
    """A map-style data set."""

    def __init__(self, names):
        self.names = names

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        return self.names[index]


def _forked(n):
    left, right = Pipe(range(n)).shuffle(8).shard().fork(2)
    return left.map(lambda x: -x).zip(right.shuffle(3))


def _two_branches(n):
    left, right = Pipe(range(n)).shuffle(8).shard().fork(2)
    return InMain(left.map(str, pure=True)).zip(InMain(right.batch(2))).shuffle(4)


def _pure(n):
    left, right = Pipe(range(n)).shard().map(lambda x: x + 1, pure=True).fork(2)
    return left.map(str, pure=True).zip(right.filter(lambda x: x % 5)).batch(2).fullsync()


# Each takes the length of its source.
RESUMABLE = {
    "shuffles": lambda n: Pipe(range(n)).shuffle(9).shard().shuffle(5).batch(3),
    "by index": lambda n: Pipe(range(n)).shuffle().shard().shuffle().batch(3).fullsync().batch(2),
    "stream": lambda n: Pipe(lambda: range(n)).shuffle(9).shard().shuffle(5).batch(3),
    "flat_map": lambda n: Pipe(range(n)).shard().flat_map(lambda x: [(x, k) for k in range(x % 4)]),
    "fork": _forked,
    "two branches": _two_branches,
    "pure": _pure,
    "dispatch": lambda n: Pipe(range(n)).shuffle(9).dispatch(4).filter(lambda x: x % 3).shuffle(3),
    "fullsync": lambda n: Pipe(range(n)).shuffle(9).shard().filter(lambda x: x % 3).fullsync(),
    "all": lambda n: Pipe(range(n)).shuffle(9).dispatch(2).map(str, pure=True).fullsync().batch(2),
}


def noisy(n):
    """Draws from a global generator."""
    return Pipe(range(n)).shard().filter(lambda _: random.random() < 0.7).map(_with_noise)


def _with_noise(x):
    return x, random.random()


def check_resumes(build, cuts, **options):
    """Cuts epoch 1 twice, and compares it and the next with those of a loader left alone."""
    with Loader(build(), seed=3, **options) as loader:
        _, expected, following = (list(loader) for _ in range(3))
    assert expected
    for cut in cuts(len(expected)):
        with Loader(build(), seed=3, **options) as loader:
            loader.set_epoch(1)
            got = list(islice(loader, cut))
            state = json.dumps(loader.state_dict())
        with Loader(build(), **options) as loader:
            loader.load_state_dict(json.loads(state))
            if cut < 3:
                got += islice(loader, 2)
                loader.load_state_dict(loader.state_dict())
            assert got + list(loader) == expected, cut
            assert list(loader) == following, cut


def children():
    """This process's children, zombies too."""
    found = set()
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            parent = int(path.read_text().rpartition(")")[2].split()[1])
        except OSError:
            continue
        if parent == os.getpid():
            found.add(int(path.parent.name))
    return found


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_until(condition):
    limit = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < limit
        time.sleep(0.002)
