"""The "mpicoll" backend of torch.distributed. Importing this imports torch."""

from __future__ import annotations

import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from mpicoll._groups.world import init
from mpicoll.group import Group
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
    own = (init(device=device) if group is None else group).dup(name="torch")
    excepthook = sys.excepthook
    try:
        if timeout is not None:
            own.timeout = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if device is not None:
            if own.device != device:
                raise ValueError(
                    f"device_id is GPU {device}, but the group's device is {own.device}. Choose "
                    f"it when the group is made: mpicoll.init(device={device})"
                )
            own.connect()
        dist.Backend.register_backend(BACKEND, _create, extended_api=True, devices=["cpu", "cuda"])
        dist.init_process_group(
            BACKEND, store=store or _NO_STORE, rank=own.rank, world_size=own.size, pg_options=own
        )
    except BaseException:
        if dist.is_initialized():
            dist.destroy_process_group()
        own.close()
        raise
    finally:
        # torch's hook holds the traceback back until ours returns, and ours ends the job.
        sys.excepthook = excepthook


def _gpu_index(device_id: torch.device | int | None) -> int | None:
    """torch itself is not told: it would then split C++ communicators to make new groups."""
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


def group_of(process_group: dist.ProcessGroup | None = None) -> Group:
    """The Group that carries a process group (default: torch's world), for its `label` and such."""
    found = dist.group.WORLD if process_group is None else process_group
    if found is None:
        raise ValueError("there is no process group. Call mpicoll.torch.init_process_group() first")
    if not isinstance(found, ProcessGroup):
        raise ValueError(
            f"{found!r} is not a process group of the mpicoll backend with this rank in it. Start "
            "torch.distributed with mpicoll.torch.init_process_group()"
        )
    return found.group


def _create(request: Any, options: object) -> ProcessGroup:
    """torch calls this on the members of each new process group."""
    ranks = request.global_ranks_in_group
    if not ranks and isinstance(options, Group):
        return ProcessGroup(options)
    group = group_of().subgroup(ranks, name=f"torch/{request.group_id}")
    assert group is not None
    # torch fills in its default, which would hide the world's.
    if request.timeout != dist.default_pg_timeout:
        group.timeout = request.timeout.total_seconds()
    return ProcessGroup(group)


class _NoStore(dist.Store):  # type: ignore[misc]
    """torch insists on a store. One that is local to this rank would make its users hang."""

    def _refuse(self, *_: object) -> None:
        raise RuntimeError(
            "this needs a torch.distributed store, and the mpicoll backend starts none. Pass one: "
            "mpicoll.torch.init_process_group(store=torch.distributed.FileStore(path))"
        )

    set = get = add = wait = check = compare_set = delete_key = num_keys = _refuse


# C++ does not keep the Python half of a store alive.
_NO_STORE = _NoStore()
