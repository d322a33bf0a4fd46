"""Pipelines that feed the ranks: each item once, in an order that repeats and can be resumed.

pipe = Pipe(files).shuffle().shard().map(load).batch(32).fullsync()
with Loader(pipe, group=world, workers=2, seed=7) as loader:
    for batch in loader: ...
"""

from mpicoll.data import graph
from mpicoll.data.loader import Loader
from mpicoll.data.node import Context
from mpicoll.data.stages import (
    Batch,
    Branch,
    Dispatch,
    Filter,
    FlatMap,
    Fork,
    Fullsync,
    Map,
    Pipe,
    Shard,
    Shuffle,
    Stage,
    Zip,
)
from mpicoll.data.worker import WorkerError

__all__ = [
    "Batch",
    "Branch",
    "Context",
    "Dispatch",
    "Filter",
    "FlatMap",
    "Fork",
    "Fullsync",
    "Loader",
    "Map",
    "Pipe",
    "Shard",
    "Shuffle",
    "Stage",
    "WorkerError",
    "Zip",
    "graph",
]
