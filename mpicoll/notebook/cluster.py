"""The public face of a set of engines."""

from __future__ import annotations

import atexit
import numbers
import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from IPython.core.getipython import get_ipython

from mpicoll import _settings as settings
from mpicoll import _tables as tables
from mpicoll._calls import names
from mpicoll._calls.recipe import checked_ranks
from mpicoll._groups.world import TransportName
from mpicoll._settings import DEFAULT, Default
from mpicoll.errors import logger
from mpicoll.notebook import engine, pickling, waiting
from mpicoll.notebook.cells import Cell, Conductor
from mpicoll.notebook.connection import Connection
from mpicoll.notebook.magics import Magics
from mpicoll.notebook.processes import Processes, check_address

T = TypeVar("T")

_unstopped: dict[Cluster, None] = {}


class Cluster:
    """Engines that are the ranks of one MPI job. `start` makes one; it is a context manager."""

    def __init__(self, connection: Connection) -> None:
        self.size = len(connection.ranks)
        self._connection = connection
        self._conductor = Conductor(connection)
        self._process = os.getpid()
        _unstopped[self] = None

    def run(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> list[T]:
        """Calls `function(world, *args, **kwargs)` on every rank, and lists the results by rank.

        Lambdas and closures work. If a rank raises, this raises CellError.
        """
        if not callable(function):
            raise TypeError(
                f"run takes a function, whose first argument is world; got {function!r}"
            )
        sent, apply = pickling.pack(function, args, kwargs), self._connection.apply
        cell = Cell(range(self.size), lambda r, hear: apply(r, engine.call, *sent, listener=hear))
        with waiting.interrupting(self._conductor, cell):
            waiting.send(self._conductor, cell)
            waiting.finish(cell)
        return [pickle.loads(reply.result()) for reply in cell.replies.values()]

    def declare_groups(self, groups: Mapping[str, Sequence[int]]) -> None:
        """Makes named groups, which their members find with `mpicoll.get_group(name)`.

        A name that is declared already keeps its group if the ranks are the same, and otherwise
        that group is closed and replaced.
        """
        if not isinstance(groups, Mapping):
            raise TypeError(f"groups must be a dict of names to lists of ranks; got {groups!r}")
        if names.WORLD in groups:
            raise ValueError(f"the name {names.WORLD!r} is taken. Choose another")
        checked = {
            names.checked(name): checked_ranks(ranks, self.size, f"groups[{name!r}]")
            for name, ranks in groups.items()
        }
        self.run(engine.declare, checked)

    def __getitem__(self, name: str) -> list[Any]:
        """A variable of the %%px cells, by rank."""
        return self.run(engine.get_variable, _checked_variable(name))

    def __setitem__(self, name: str, value: Any) -> None:
        """Gives every rank's %%px cells a copy of the value."""
        self.run(engine.set_variable, _checked_variable(name), value)

    def interrupt(self) -> None:
        """Interrupts a cell that runs in the background, from `%%px --noblock`."""
        self._conductor.interrupt()

    def stop(self) -> None:
        """Ends the engines, whatever they are doing. Idempotent."""
        if os.getpid() == self._process:  # A forked child has only a copy.
            _unstopped.pop(self, None)
            self._conductor.stop()

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _summary(self) -> str:
        nodes = len({place.host for place in self._connection.processes.places})
        state = "stopped" if self._connection.has_ended else "running"
        return (
            f"Cluster of {self.size} engine{'s' * (self.size > 1)} "
            f"on {nodes} node{'s' * (nodes > 1)}, {state}"
        )

    def __repr__(self) -> str:
        return f"<{self._summary()}>"

    def _repr_html_(self) -> str:
        statuses = self._conductor.statuses
        rows = [
            (rank, *place, ", ".join(sorted({names.WORLD, *statuses[rank].names})))
            for rank, place in enumerate(self._connection.processes.places)
        ]
        return tables.table(self._summary(), ("rank", "host", "process", "groups"), rows)


def start(
    ranks: int,
    *,
    timeout: float | Default | None = DEFAULT,
    transport: TransportName | Default = DEFAULT,
    env: Mapping[str, str] | None = None,
    launcher_args: Sequence[str] = (),
    address: str | None = None,
    start_timeout: float = 120,
) -> Cluster:
    """Starts engines as one MPI job, here or in this Slurm allocation, and points %%px at them.

    They end with `Cluster.stop`, or with this process.

    Args:
        ranks: How many engines.
        timeout, transport: Those of the engines' `mpicoll.init`.
        env: Variables for the engines, beside those of this process.
        launcher_args: More arguments for mpiexec or srun.
        address: The IPv4 address of this host to which engines connect. Default: loopback if all
            are on this host, else the one that the route to them starts from.
        start_timeout: Seconds after which the start gives up with LaunchError.
    """
    if isinstance(ranks, bool) or not isinstance(ranks, numbers.Integral):
        raise TypeError(f"ranks must be the number of engines; got {ranks!r}")
    if ranks < 1:
        raise ValueError(f"ranks must be at least 1; got {ranks}")
    if isinstance(launcher_args, str):
        raise TypeError(f"launcher_args must be a list, such as {launcher_args.split()!r}")
    if address is not None:
        check_address(address)
    options: dict[str, object] = {}
    if timeout is not DEFAULT:
        options["timeout"] = settings.timeout(timeout)
    if transport is not DEFAULT:
        options["transport"] = settings.transport(transport)
    limit = settings.checked_timeout(start_timeout, "start_timeout")
    if limit is None:
        raise ValueError(f"start_timeout must be a finite number of seconds; got {start_timeout}")
    environment = {**os.environ, **{name: str(value) for name, value in (env or {}).items()}}

    if any(not earlier._connection.has_ended for earlier in _unstopped):
        logger.warning(
            "mpicoll: an earlier cluster still runs, and keeps its cores and memory. "
            "mpicoll.notebook.stop_all() before start() ends it."
        )
    processes = Processes(limit)
    try:
        info = processes.start(
            int(ranks), options, [*map(str, launcher_args)], environment, address
        )
        connection = Connection(processes, info)
    except BaseException:
        processes.end()
        raise
    cluster = Cluster(connection)
    try:
        cluster.declare_groups({})  # A first call shows that every engine answers.
    except BaseException:
        cluster.stop()
        raise
    if (shell := get_ipython()) is not None:
        shell.magics_manager.register(Magics(shell, connection, cluster._conductor))
    return cluster


@atexit.register
def stop_all() -> None:
    """Stops every cluster of this process, also one whose variable has been overwritten."""
    for cluster in list(_unstopped):
        cluster.stop()


def _checked_variable(name: object) -> str:
    if not isinstance(name, str) or not name.isidentifier():
        raise TypeError(f"a cluster is indexed by the name of a variable; got {name!r}")
    return name
