"""torch's gloo as a contestant. It is called directly, without torch.distributed's wrappers."""

from __future__ import annotations

import importlib
import importlib.util
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

from numpy.typing import NDArray

from mpicoll._cli.bench.cases import Collective
from mpicoll.errors import quote, raise_first_problem
from mpicoll.group import Group

_TIMEOUT = timedelta(minutes=1)
TYPES = ("int8", "uint8", "int32", "int64", "float16", "float32", "float64")
OPS = {
    "sum": "SUM",
    "prod": "PRODUCT",
    "min": "MIN",
    "max": "MAX",
    "mean": "AVG",
    "and": "BAND",
    "or": "BOR",
    "xor": "BXOR",
}


def _exchange(world: Group, entries: dict[str, bytes], problem: str | None = None) -> Any:
    """Every rank's entries. A rank that has failed joins whichever exchange the others are in."""
    problems, gathered = zip(*world.allgather_object((problem, entries)), strict=True)
    raise_first_problem(problems, range(world.size))
    return {key: value for theirs in gathered for key, value in theirs.items()}


def _store(dist: Any, world: Group) -> Any:
    """Gloo's ranks each publish an address and read the others', so no server is needed."""
    entries: dict[str, bytes] = {}

    class Store(dist.Store):  # type: ignore[misc]
        def set(self, key: str, value: bytes) -> None:
            entries.update(_exchange(world, {key: value}))

        def get(self, key: str) -> bytes:
            return entries[key]

        def wait(self, *_: object) -> None:
            """Whatever will be set, has been."""

    return Store()


class Gloo:
    def __init__(self, world: Group) -> None:
        """Raises Unavailable, on all ranks, if it cannot start on some."""
        self._rank, problem = world.rank, None
        if world.local_size == world.size:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        try:
            self._torch = importlib.import_module("torch")
            dist = self._torch.distributed
            self._store = _store(dist, world)
            self._backend = dist.ProcessGroupGloo(self._store, world.rank, world.size, _TIMEOUT)
        except (ImportError, OSError, AttributeError, RuntimeError) as error:
            problem = quote(error)
        _exchange(world, {}, problem)
        self.version = str(self._torch.__version__)

    @staticmethod
    def is_installed(world: Group) -> bool:
        return bool(world.allreduce(importlib.util.find_spec("torch") is not None, op="or"))

    def bind(
        self, collective: Collective, op: str, root: int, calls: Sequence[Sequence[NDArray[Any]]]
    ) -> Callable[[], None] | None:
        """A run of these calls, each an input and an output. None if gloo has no such call."""
        if collective.name == "scan" or calls[0][0].dtype.name not in TYPES:
            return None
        if collective.name == "alltoall" and calls[0][0] is calls[0][1]:
            return None
        launches = [
            self._launch(collective.name, op, root, *map(self._torch.from_numpy, arrays))
            for arrays in calls
        ]

        def run() -> None:
            for launch in launches:
                launch().wait()

        return run

    def _launch(self, name: str, op: str, root: int, x: Any, out: Any) -> Callable[[], Any]:
        backend, c10d = self._backend, self._torch.distributed.distributed_c10d
        flat = out.view(-1), x.view(-1)
        stack = {"gather": out, "scatter": x}.get(name)
        pieces = [list(stack)] if stack is not None and self._rank == root else []
        # Its allreduce and reduce are always in place.
        forms: dict[str, tuple[Any, ...]] = {
            "allreduce": (backend.allreduce, "Allreduce", [x]),
            "reduce": (backend.reduce, "Reduce", [x]),
            "reduce_scatter": (backend._reduce_scatter_base, "ReduceScatter", *flat),
            "broadcast": (backend.broadcast, "Broadcast", [x]),
            "gather": (backend.gather, "Gather", pieces, [x]),
            "scatter": (backend.scatter, "Scatter", [out], pieces),
            "allgather": (backend._allgather_base, "Allgather", *flat),
            "alltoall": (backend.alltoall_base, "AllToAll", *flat, [], []),
        }
        method, kind, *arguments = forms[name]
        options = getattr(c10d, f"{kind}Options")()
        if hasattr(options, "reduceOp"):
            options.reduceOp = getattr(c10d.ReduceOp, OPS[op])
        if hasattr(options, "rootRank"):
            options.rootRank = root
        return partial(method, *arguments, options)
