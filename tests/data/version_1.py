"""Pipelines whose states are in states_version_1.json, with the items that followed each.

The release that wrote version 1 made that file, by running this on 3 ranks.
"""

import json
import random
from itertools import islice
from pathlib import Path

import mpicoll
from mpicoll.data import Loader, Pipe

FILE = Path(__file__).with_name("states_version_1.json")


class Squares:
    def __len__(self):
        return 41

    def __getitem__(self, index):
        return index * index


def _by_chance(_):
    return random.random() < 0.7


def _held_chance():
    generator = random.Random(5)
    return lambda _: generator.random() < 0.7


def _stream():
    return range(41)


PIPELINES = {
    "plain": lambda: Pipe(range(41)).shard(),
    "shuffled": lambda: Pipe(Squares()).shuffle().shard().batch(2).fullsync(),
    "stream": lambda: Pipe(_stream).shuffle(5).shard().shuffle(3).map(str, pure=True).batch(2),
    "dispatch": lambda: Pipe(range(41)).shuffle().dispatch(4).batch(2),
    "dispatch in step": lambda: Pipe(range(41)).shuffle(6).dispatch().fullsync().batch(2),
    "two levels": lambda: Pipe(range(41)).shard("ranks").shuffle().shard("workers"),
    "unsplit": lambda: Pipe(range(7)).shuffle().fullsync(),
    "held generator": lambda: Pipe(range(41)).shard().filter(_held_chance()),
    "global generator": lambda: Pipe(range(41)).shard().filter(_by_chance),
}


def runs(group):
    for name, build in PIPELINES.items():
        # That release resumed random numbers exactly only in workers.
        for workers in (2,) if "generator" in name else (0, 2):
            yield f"{name}, {group.size} ranks, {workers} workers", build, workers


def check(group):
    saved = json.loads(FILE.read_text())
    for name, build, workers in runs(group):
        state, rest = saved[name][group.rank]
        assert state["version"] == 1
        with Loader(build(), group=group, workers=workers) as loader:
            loader.load_state_dict(state)
            got = list(islice(loader, 1))
            again = json.loads(json.dumps(loader.state_dict()))
            assert again["version"] == 2
            loader.load_state_dict(again)
            assert got + list(loader) == rest, name
            if "unsplit" in name and group.size > 1:  # which a new epoch refuses
                continue
            following = list(loader)
            loader.set_epoch(2)
            assert list(loader) == following, name


if __name__ == "__main__":
    world, saved = mpicoll.init(), {}
    for group in (mpicoll.Dummy(), world):
        for name, build, workers in runs(group):
            with Loader(build(), group=group, workers=workers, seed=7) as loader:
                loader.set_epoch(1)
                items = iter(loader)
                list(islice(items, 3))
                saved[name] = group.allgather_object([loader.state_dict(), list(items)])
    if world.rank == 0:
        lines = (f"{json.dumps(name)}: {json.dumps(run)}" for name, run in saved.items())
        FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
