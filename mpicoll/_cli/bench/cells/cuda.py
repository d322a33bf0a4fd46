"""A cell on the GPU, beside CuPy's raw NCCL binding, cupyx.distributed and torch's nccl backend.

Every contestant waits for the device after each call, as a blocking call of ours does.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from mpicoll._cli.bench.cells.base import Run
from mpicoll._cli.bench.cells.fixed import Blocking
from mpicoll._cli.bench.torch_peer import TorchPeer
from mpicoll.errors import Unavailable
from mpicoll.group import Group

_NCCL_TYPES = (
    "int8",
    "uint8",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "float16",
    "float32",
    "float64",
)
_CUPYX_OPS = ("sum", "prod", "min", "max")

_torch_peers: dict[Group, TorchPeer | None] = {}


@cache
def _raw_communicator(world: Group) -> Any:
    nccl = importlib.import_module("cupy.cuda.nccl")
    unique_id = world.broadcast_object(nccl.get_unique_id() if world.rank == 0 else None)
    return nccl.NcclCommunicator(world.size, unique_id, world.rank)


@cache
def _cupyx_backend(world: Group) -> Any:
    """None if this CuPy has no cupyx.distributed."""
    try:
        distributed = importlib.import_module("cupyx.distributed")
    except ImportError:
        return None
    return distributed.init_process_group(world.size, world.rank, use_mpi=True)


def _torch_peer(world: Group) -> TorchPeer | None:
    if world not in _torch_peers:
        _torch_peers[world] = None
        try:
            if world.allreduce(importlib.util.find_spec("torch") is not None, op="or"):
                _torch_peers[world] = TorchPeer(world, "nccl")
        except Unavailable as reason:
            if world.rank == 0:
                print(f"mpicoll bench: torch's nccl is left out: {reason}", file=sys.stderr)
    return _torch_peers[world]


def release_baselines() -> None:
    """While all ranks are still here, since freeing a communicator waits for the others."""
    for peer in filter(None, _torch_peers.values()):
        peer.close()
    _torch_peers.clear()
    _raw_communicator.cache_clear()
    _cupyx_backend.cache_clear()


class CudaCell(Blocking):
    @staticmethod
    def _library() -> Any:
        return importlib.import_module("cupy")

    def _settle(self) -> None:
        self._library().cuda.get_current_stream().synchronize()

    def _to_host(self, array: Any) -> Any:
        return array.get()

    def _baselines(self) -> dict[str, Run]:
        collective, method = self._case.like, self._method
        op = method.op if collective.reduces else "sum"
        if (
            self._world.gpu_transport != "nccl"
            or collective.name == "scan"
            or method.dtype.name not in _NCCL_TYPES
            or op not in (*_CUPYX_OPS, "mean")
            or (self.in_place and collective.name == "alltoall")
        ):
            return {}
        runs = {"raw": self._each_then_wait(self._raw_nccl)}
        if op in _CUPYX_OPS and _cupyx_backend(self._world) is not None:
            runs["cupyx"] = self._each_then_wait(self._cupyx)
        if TorchPeer.takes(method.dtype.name) and (peer := _torch_peer(self._world)):
            # torch's default stream is CuPy's too, so the same wait serves.
            runs["torch"] = self._each_then_wait(
                partial(peer.bind, collective.name, op, method.root)
            )
        return runs

    def _each_then_wait(self, bind: Callable[[Any, Any], Callable[[], object]]) -> Run:
        launches = [bind(x, out) for x, out in self._calls]
        wait = self._library().cuda.get_current_stream().synchronize

        def run() -> None:
            for launch in launches:
                launch()
                wait()

        return run

    def _raw_nccl(self, x: Any, out: Any) -> Callable[[], object]:
        nccl, world = importlib.import_module("cupy.cuda.nccl"), self._world
        comm, name, root = _raw_communicator(world), self._case.like.name, self._method.root
        stream = self._library().cuda.get_current_stream().ptr
        count, datatype = self._count, getattr(nccl, f"NCCL_{x.dtype.name.upper()}")
        op = self._method.op if self._case.like.reduces else "sum"
        operator = getattr(nccl, f"NCCL_{op.replace('mean', 'avg').upper()}")
        own = {
            "allreduce": (comm.allReduce, operator),
            "reduce": (comm.reduce, operator, root),
            "reduce_scatter": (comm.reduceScatter, operator),
            "broadcast": (comm.broadcast, root),
            "allgather": (comm.allGather,),
        }
        if name in own:
            method, *options = own[name]
            return partial(method, x.data.ptr, out.data.ptr, count, datatype, *options, stream)

        def posts(method: Any, array: Any) -> list[tuple[Any, int, int]]:
            if array.ndim == 1:
                return [(method, array.data.ptr, root)]
            peers = range(world.size if name == "alltoall" or world.rank == root else 0)
            return [(method, array[peer].data.ptr, peer) for peer in peers]

        grouped = posts(comm.recv, out) + posts(comm.send, x)

        def launch() -> None:
            nccl.groupStart()
            for method, pointer, peer in grouped:
                method(pointer, count, datatype, peer, stream)
            nccl.groupEnd()

        return launch

    def _cupyx(self, x: Any, out: Any) -> Callable[[], object]:
        backend, count = _cupyx_backend(self._world), self._count
        op, root = self._method.op, self._method.root
        method, *arguments = {
            "allreduce": (backend.all_reduce, x, out, op),
            "reduce": (backend.reduce, x, out, root, op),
            "reduce_scatter": (backend.reduce_scatter, x, out, count, op),
            "broadcast": (backend.broadcast, x, root),
            "gather": (backend.gather, x, out, root),
            "scatter": (backend.scatter, x, out, root),
            "allgather": (backend.all_gather, x, out, count),
            "alltoall": (backend.all_to_all, x, out),
        }[self._case.like.name]
        return partial(method, *arguments)
