"""The ways to get a group. Importing this starts no MPI."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal

from mpicoll import _settings as settings
from mpicoll._calls import names
from mpicoll._engine import _native
from mpicoll._engine.call import Kind
from mpicoll._gpu.device import DeviceChoice, NoGpu
from mpicoll._groups.child_group import ChildGroup
from mpicoll._launch import lineage, resilience
from mpicoll._launch.startup import start_mpi
from mpicoll._settings import DEFAULT, Default
from mpicoll.errors import CollectiveError, shorten
from mpicoll.group import Group

if TYPE_CHECKING:
    from mpi4py import MPI

    from mpicoll._groups.mpi_group import MpiGroup

TransportName = Literal["auto", "shm", "mpi", "nccl"]
ExceptionPolicy = Literal["abort", "leave"]

_rank_device: DeviceChoice | None = None  # the world's
_world_options: dict[str, object] = {}


def init(
    *,
    timeout: float | Default | None = DEFAULT,
    transport: TransportName | Default = DEFAULT,
    device: int | None = None,
    on_exception: ExceptionPolicy | None = None,
) -> Group:
    """The group of all ranks, starting MPI if need be. With no launcher it has one rank.

    While that group is usable, a later call returns it again. Once it is closed or broken, a call
    on all ranks builds a fresh one. In a forked or `multiprocessing` child it is closed.

    Args:
        timeout: Seconds that any call may take; None for no limit. Default: MPICOLL_TIMEOUT, else
            1800.
        transport: "mpi" sends everything through MPI, "shm" insists on shared memory for host
            arrays, and "nccl" on NCCL for GPU arrays. Default: MPICOLL_TRANSPORT, else "auto".
        device: The index of this rank's GPU. Default: the only one visible, else the rank's
            place on its node modulo their count.
        on_exception: What an uncaught exception does. "abort" ends the job, and is the default in
            scripts. "leave" takes only this rank out, and is the default when interactive.
    """
    global _world_options
    world: Group | None = names.find(names.WORLD)
    is_usable = world is not None and world._is_usable()
    if not is_usable and lineage.is_child():
        world = world or ChildGroup(names.WORLD)
        names.register(world)
        return world
    options = _Options(timeout, transport, device, on_exception)
    if world is not None and is_usable:
        given = {
            "timeout": (timeout is not DEFAULT, options.timeout, world.timeout),
            "transport": (transport is not DEFAULT, options.transport, world.transport),
            "device": (device is not None, device, None if device is None else world.device),
            "on_exception": (on_exception is not None, on_exception, None),
        }
        for name, (is_given, value, current) in given.items():
            if is_given and value != _world_options[name] and (current is None or value != current):
                raise ValueError(
                    f"the world already exists with {name}={_world_options[name]!r}; got "
                    f"{value!r}. Leave the option away, or close() the world on all ranks first"
                )
        return world
    world = _new_group(None, names.WORLD, options)
    names.register(world)
    from mpicoll._groups.departures import exception_policy

    _world_options = {**vars(options), "on_exception": exception_policy()}
    return world


def from_mpi(
    comm: MPI.Intracomm,
    *,
    name: str | None = None,
    timeout: float | Default | None = DEFAULT,
    transport: TransportName | Default = DEFAULT,
    device: int | None = None,
    on_exception: ExceptionPolicy | None = None,
) -> Group:
    """A group over a private copy of `comm`, all of whose ranks must call this.

    The name, by default the communicator's, shows in messages. A name that is given and not
    taken also serves `get_group`. The options are those of `init`.
    """
    if name is not None:
        names.checked(name)
    if lineage.is_child():
        return ChildGroup(name or "unnamed")
    options = _Options(timeout, transport, device, on_exception)
    if comm is None:
        raise TypeError("comm must be an mpi4py intracommunicator; got None")
    group = _new_group(comm, name, options)
    if name is not None and names.is_free(name):
        names.register(group)
    return group


def declare_groups(groups: Mapping[str, Sequence[int]]) -> dict[str, Group]:
    """Makes named groups of the world's ranks, and returns those that this rank is in.

    All ranks call it with the same dict. The order of each list sets the new ranks.
    """
    world = names.find(names.WORLD) or init()
    declared = world._run(Kind.DECLARE_GROUPS, groups)
    made = {name: world.subgroup(ranks, name=name) for name, ranks in declared.items()}
    return {name: group for name in groups if (group := made[name]) is not None}


def get_group(name: str) -> Group:
    """This rank's group of that name. The world's is "world"."""
    group: Group | None = names.find(name)
    if group is None:
        known = shorten(", ".join(map(repr, names.known()))) or "none yet: call mpicoll.init()"
        raise KeyError(f"this rank is in no group named {name!r}. It has {known}")
    return group


def has_group(name: str) -> bool:
    """Whether `get_group(name)` has a group to return."""
    return names.find(name) is not None


class _Options:
    def __init__(
        self,
        timeout: float | Default | None,
        transport: str | Default,
        device: int | None,
        on_exception: str | None,
    ) -> None:
        self.timeout = settings.timeout(timeout)
        self.transport = settings.transport(transport)
        self.device = settings.checked_device(device)
        if self.device is not None:
            try:
                DeviceChoice(self.device, 0).index()
            except NoGpu as reason:
                raise ValueError(f"device={device} was asked for, but {reason}") from None
        if on_exception is not None:
            settings.checked_choice(on_exception, "on_exception", settings.EXCEPTION_POLICIES)
        self.on_exception = on_exception
        # Read now, so that a bad value fails here and not at exit.
        settings.warn_after()
        settings.exit_timeout()
        settings.cuda_aware_mpi()
        settings.single_copy()


def _new_group(comm: MPI.Intracomm | None, name: str | None, options: _Options) -> MpiGroup:
    global _rank_device
    _native.check_entry(None)
    started_here = start_mpi(options.timeout)
    # These import mpi4py.MPI, which starts MPI.
    from mpi4py import MPI

    from mpicoll._engine import link
    from mpicoll._groups import bootstrap, departures
    from mpicoll._groups.mpi_group import MpiGroup

    link.bind()
    is_world = comm is None
    if comm is None:
        comm = MPI.COMM_WORLD
    elif isinstance(comm, MPI.Comm) and not comm:
        raise ValueError("comm is MPI.COMM_NULL, or freed. Call from_mpi on members only")
    elif not isinstance(comm, MPI.Comm) or comm.Is_inter():
        raise TypeError(f"comm must be an mpi4py intracommunicator; got {type(comm).__name__}")
    name = name or comm.Get_name() or "unnamed"
    departures.take_charge(options.on_exception, finalize=started_here)
    footing = bootstrap.build(MPI.Intracomm(comm), name, options.transport, options.timeout)
    if comm.size == MPI.COMM_WORLD.size:
        resilience.report_return()
    choice = DeviceChoice(options.device, footing.roster.local_rank)
    if is_world:
        _rank_device = choice
    elif options.device is None and _rank_device is not None:
        choice = _rank_device  # a rank keeps its GPU, whatever its place in a smaller group
    group = MpiGroup(footing, name, options.timeout, choice)
    if footing.gpu_policy == "nccl":
        try:
            group.connect()
        except CollectiveError:
            group.close()
            raise
    return group
