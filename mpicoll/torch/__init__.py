"""The "mpicoll" backend of torch.distributed. Importing this imports torch, and registers it."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from mpicoll._groups.world import init
from mpicoll.group import Group
from mpicoll.torch import rendezvous
from mpicoll.torch.process_group import BACKEND, ProcessGroup

__all__ = ["group_of", "init_process_group"]


def init_process_group(
    group: Group | None = None,
    *,
    timeout: float | timedelta | None = None,
    store: dist.Store | None = None,
    device_id: torch.device | int | None = None,
) -> None:
    """Starts torch.distributed over mpicoll, with no address, port or environment variable.

    Args:
        group: The ranks of torch's world, all of which call this. Default: `mpicoll.init()`. torch
            gets a duplicate, so `destroy_process_group` leaves this group open.
        timeout: How long a call may take, in seconds or as a timedelta. Default: the group's.
        store: Only for what needs one, such as `new_group(backend="gloo")`.
        device_id: This rank's GPU, on which NCCL connects at once. All ranks give one, or none.
    """
    if group is not None and not isinstance(group, Group):
        raise TypeError(f"group must be an mpicoll Group, or left away; got {group!r}")
    if store is not None and not isinstance(store, dist.Store):
        raise TypeError(f"store must be a torch.distributed.Store, or left away; got {store!r}")
    if dist.is_initialized():
        raise ValueError(
            "torch.distributed is already initialized. Call "
            "torch.distributed.destroy_process_group() on all ranks first"
        )
    device = _gpu_index(device_id)
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    world = _new_world(init(device=device) if group is None else group, seconds, device)
    try:
        # torch is not told the device: it would then split C++ communicators to make new groups.
        dist.init_process_group(
            BACKEND,
            store=store or rendezvous.NO_STORE,
            rank=world.rank(),
            world_size=world.size(),
            pg_options=world,
        )
    except BaseException:
        if dist.is_initialized():
            dist.destroy_process_group()
        world.shutdown()
        raise


def group_of(process_group: dist.ProcessGroup | None = None) -> Group:
    """The Group that carries a process group (default: torch's world), for its `label` and such."""
    return _ours(process_group).group


def _ours(process_group: dist.ProcessGroup | None = None) -> ProcessGroup:
    found = dist.group.WORLD if process_group is None else process_group
    if found is None:
        raise ValueError("there is no process group. Call mpicoll.torch.init_process_group() first")
    if not isinstance(found, ProcessGroup):
        raise ValueError(
            f"{found!r} is not a process group of the mpicoll backend with this rank in it. Start "
            "torch.distributed with mpicoll.torch.init_process_group()"
        )
    return found


def _gpu_index(device_id: torch.device | int | None) -> int | None:
    if device_id is None or type(device_id) is int:
        return device_id
    if not isinstance(device_id, torch.device):
        raise TypeError(f"device_id must be a torch.device or a GPU's index; got {device_id!r}")
    if device_id.type != "cuda" or device_id.index is None:
        raise ValueError(
            f"device_id must be a GPU with an index, such as cuda:0; got {device_id}. For CPU "
            "tensors leave it away"
        )
    return int(device_id.index)


def _new_world(parent: Group, timeout: float | None, device: int | None) -> ProcessGroup:
    if device is not None and parent.device != device:
        raise ValueError(
            f"device_id is GPU {device}, but the group's device is {parent.device}. Choose it when "
            f"the group is made: mpicoll.init(device={device})"
        )
    own = parent.dup(name="torch")
    try:
        if timeout is not None:
            own.timeout = timeout
        if device is not None:
            own.connect()
        return ProcessGroup(own, own.dup(name="torch/checkpoints"))
    except BaseException:
        own.close()
        raise


def _start_world(arguments: dict[str, Any]) -> Group:
    """For torch's own `init_process_group`, with these arguments."""
    return init(device=_gpu_index(arguments.get("device_id")))


def _create(request: Any, options: object) -> ProcessGroup:
    """torch calls this on the members of each new process group."""
    # torch fills in its default, which would hide the world's.
    is_default = request.timeout == dist.default_pg_timeout
    timeout = None if is_default else request.timeout.total_seconds()
    if ranks := request.global_ranks_in_group:
        world = _ours()
        group = world.group.subgroup(ranks, name=f"torch/{request.group_id}")
        assert group is not None
        if timeout is not None:
            group.timeout = timeout
        return ProcessGroup(group, world.spare, ranks)
    if isinstance(options, ProcessGroup):
        return options
    arguments = rendezvous.arguments_of_init()
    parent = _start_world(arguments)
    if (request.group_rank, request.group_size) != (parent.rank, parent.size):
        raise ValueError(
            f"torch was given rank {request.group_rank} of {request.group_size}, but this process "
            f"is MPI's rank {parent.rank} of {parent.size}. Start the job with mpicoll run -n "
            f"{request.group_size} SCRIPT, and leave rank and world_size away"
        )
    return _new_world(parent, timeout, _gpu_index(arguments.get("device_id")))


dist.Backend.register_backend(BACKEND, _create, extended_api=True, devices=["cpu", "cuda"])
rendezvous.install(BACKEND, _start_world)
