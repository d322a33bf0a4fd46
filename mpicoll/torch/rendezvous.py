"""What torchrun would give a script: its place in the environment, and a store."""

from __future__ import annotations

import os
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import cached_property, partial
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed.rendezvous import _rendezvous_handlers

from mpicoll._launch import lineage, torch_variables, variables
from mpicoll.group import Group


class _Store(dist.Store):  # type: ignore[misc]
    """torch insists on a store, which the backend never uses. So a rank connects at first use."""

    def __init__(self, connect: Callable[[], dist.Store]) -> None:
        super().__init__()
        self.clone = connect

    @cached_property
    def connected(self) -> dist.Store:
        return self.clone()


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *arguments: getattr(self.connected, name)(*arguments)


for _name in ("set", "get", "add", "wait", "check", "compare_set", "delete_key", "num_keys"):
    setattr(_Store, _name, _forwarded(_name))


def _refuse() -> dist.Store:
    """A store that is local to this rank would make its users hang."""
    raise RuntimeError(
        "this needs a torch.distributed store, and mpicoll.torch.init_process_group starts none. "
        'Pass it store=torch.distributed.FileStore(path), or call init_process_group("mpicoll") of '
        "torch.distributed"
    )


# C++ does not keep the Python half of a store alive.
NO_STORE = _Store(_refuse)
_latest = NO_STORE


def _shared_store(world: Group, timeout: timedelta) -> _Store:
    """On one node a file, which its last user removes. Else a server on rank 0, as for torchrun."""
    global _latest
    connect: Callable[[], dist.Store]
    if world.local_size == world.size:
        path = os.path.join(tempfile.gettempdir(), f"mpicoll-store-{os.urandom(8).hex()}")
        connect = partial(dist.FileStore, world.broadcast_object(path))
    elif world.rank == 0:
        server = dist.TCPStore("localhost", 0, None, True, timeout, wait_for_workers=False)
        world.broadcast_object((socket.gethostname(), server.port))
        connect = server.clone
    else:
        connect = partial(dist.TCPStore, *world.broadcast_object(None), timeout=timeout)
    _latest = _Store(connect)
    return _latest


def arguments_of_init() -> dict[str, Any]:
    """Of the running `dist.init_process_group`, which passes on neither backend nor device."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals is vars(c10d) and frame.f_code.co_name == "init_process_group":
            return dict(frame.f_locals)
    return {}


def _give_variables() -> None:
    env = os.environ
    if variables.TORCHRUN in env or lineage.is_child():
        return
    inherited = torch_variables.given(env)
    others = {name for name in torch_variables.NAMES if name in env} - inherited
    is_rank = variables.has_launcher(env) and not lineage.is_started_by_a_rank()
    if is_rank or inherited:
        torch_variables.give(variables.place(env if is_rank else {}), kept=others)


def install(backend: str, start_world: Callable[[dict[str, Any]], Group]) -> None:
    """From now on `env://` needs no MASTER_ADDR for this backend. Others are left to torch."""
    torchs_own = _rendezvous_handlers["env"]

    def meet(url: str, **options: Any) -> Iterator[tuple[dist.Store, int, int]]:
        arguments = arguments_of_init()
        if backend not in arguments.get("backend", ""):
            yield from torchs_own(url, **options)
            return
        world, asked = start_world(arguments), dict(parse_qsl(urlparse(url).query))
        store = _shared_store(world, options["timeout"])
        yield store, int(asked.get("rank", world.rank)), int(asked.get("world_size", world.size))

    _rendezvous_handlers["env"] = meet
    _give_variables()
