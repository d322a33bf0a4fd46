"""torch.distributed as a contestant, called as a program calls it, on the cell's own memory."""

from __future__ import annotations

import importlib
import platform
from collections.abc import Callable
from functools import partial
from typing import Any

from mpicoll._cli.bench.gloo import OPS, TYPES
from mpicoll.errors import quote, raise_first_problem
from mpicoll.group import Group


class TorchPeer:
    def __init__(self, world: Group, backend: str) -> None:
        """Raises Unavailable, on all ranks, if some lack torch or that backend."""
        self._rank, problem = world.rank, None
        try:
            self._torch = importlib.import_module("torch")
            self._dist = dist = self._torch.distributed
            if not dist.is_backend_available(backend):
                problem = f"this torch has no {backend}"
            elif backend == "nccl":
                self._torch.cuda.set_device(world.device)
        except (ImportError, OSError, AttributeError, RuntimeError) as error:
            problem = quote(error)
        raise_first_problem(world.allgather_object(problem), range(world.size))

        host, store = "127.0.0.1" if world.local_size == world.size else platform.node(), None
        if world.rank == 0:
            store = dist.TCPStore(host, 0, is_master=True, wait_for_workers=False)
        address = world.broadcast_object(store and (host, store.port))
        store = store or dist.TCPStore(*address)
        dist.init_process_group(backend, store=store, rank=world.rank, world_size=world.size)
        self.close: Callable[[], None] = dist.destroy_process_group

    @staticmethod
    def takes(dtype: str) -> bool:
        return dtype in TYPES

    def bind(self, name: str, op: str, root: int, x: Any, out: Any) -> Callable[[], object]:
        """Its allreduce and reduce are always in place."""
        dist, x, out = self._dist, self._torch.from_dlpack(x), self._torch.from_dlpack(out)
        operator, flat = getattr(dist.ReduceOp, OPS[op]), (out.view(-1), x.view(-1))
        stack = {"gather": out, "scatter": x}.get(name)
        pieces = list(stack) if stack is not None and self._rank == root else None
        # torch 2.13 renames these two.
        all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        return {
            "allreduce": partial(dist.all_reduce, x, operator),
            "reduce": partial(dist.reduce, x, root, operator),
            "reduce_scatter": partial(reduce_scatter, *flat, operator),
            "broadcast": partial(dist.broadcast, x, root),
            "gather": partial(dist.gather, x, pieces, root),
            "scatter": partial(dist.scatter, out, pieces, root),
            "allgather": partial(all_gather, *flat),
            "alltoall": partial(dist.all_to_all_single, *flat),
        }[name]
