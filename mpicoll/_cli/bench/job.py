"""The benchmark as each rank runs it."""

from __future__ import annotations

import argparse
import importlib
import platform
import sys
from typing import TYPE_CHECKING, Any, cast

import numpy as np

import mpicoll
from mpicoll._arrays.dtypes import OP_CODES, OPS, checked_op, element_of
from mpicoll._cli.bench import report
from mpicoll._cli.bench.cases import CASES, Case
from mpicoll._cli.bench.gloo import Gloo
from mpicoll._launch.mpiexec import mpi_library
from mpicoll.errors import Unavailable, name_ranks
from mpicoll.group import Group

if TYPE_CHECKING:
    from mpicoll._groups.mpi_group import MpiGroup


def run_job(options: argparse.Namespace) -> int:
    world = mpicoll.init(**({"transport": options.transport} if options.transport else {}))
    # These import mpi4py.MPI.
    from mpicoll._cli.bench.cells import CELLS
    from mpicoll._cli.bench.cells.base import Method
    from mpicoll._cli.bench.cells.cuda import CudaCell, release_baselines

    method = Method(
        np.dtype(options.datatype),
        OPS[OP_CODES[options.op]],
        options.root,
        options.in_place,
        options.compare,
        bool(options.check),
        options.warmup_iters,
        options.iters,
    )
    cases = [CASES[name] for name in options.names if name != "pingpong" or world.size > 1]
    if problem := _problem(world, options, cases):
        if world.rank == 0:
            print(f"mpicoll bench: error: {problem}", file=sys.stderr)
        return 2

    on_gpu = options.device == "cuda"
    if on_gpu:
        importlib.import_module("cupy").cuda.Device(world.device).use()
        world.connect()

    grid = [(case, count) for case in cases for count in _counts(case, world.size, options)]
    wants_gloo = options.compare and not (on_gpu or options.no_gloo)
    gloo = _gloo(world) if wants_gloo and any(case.set == "fixed" for case in cases) else None
    setting = _setting(world, options) | ({"torch": gloo.version} if gloo else {})
    results = report.Results(setting, len(grid), options, world.rank == 0)
    for case, count in grid:
        cell = (CudaCell if on_gpu else CELLS[case.name])(world, case, count, method)
        results.announce(case.name, cell.piece_bytes)
        times = cell.time(gloo)
        wrong = cell.count_wrong() if method.check else {}
        size = cell.piece_bytes * case.like.pieces(world.size)
        algbw = size / times["ours"] / 1e3 if case.count is None else None
        results.add(
            report.Row(
                collective=case.name,
                size=size,
                piece_bytes=cell.piece_bytes,
                count=count,
                type=cell.type,
                redop=method.op if case.like.reduces else None,
                root=method.root if case.like.has_root else None,
                in_place=cell.in_place,
                time_us=times["ours"],
                algbw=algbw,
                busbw=algbw and algbw * case.like.bus_factor(world.size),
                wrong=sum(wrong.values()) if wrong else None,
                limit_us=times.get("limit"),
                baseline_us=times.get("raw"),
                cupyx_us=times.get("cupyx"),
                torch_us=times.get("torch"),
                speedup=times["raw"] / times["ours"] if "raw" in times else None,
                gloo_us=times.get("gloo"),
                set=case.set,
                baseline_wrong=wrong.get("raw"),
            )
        )
    del cell
    release_baselines()
    return results.finish()


def _gloo(world: Group) -> Gloo | None:
    try:
        return Gloo(world) if Gloo.is_installed(world) else None
    except Unavailable as reason:
        if world.rank == 0:
            print(f"mpicoll bench: gloo is left out: {reason}", file=sys.stderr)
        return None


def _problem(world: Group, options: argparse.Namespace, cases: list[Case]) -> str | None:
    if not cases:
        return "pingpong needs at least 2 ranks"
    if options.ranks not in (None, world.size):
        return f"--ranks is {options.ranks}, but the launcher started {world.size}. Leave it away"
    if any(case.set == "checked" for case in cases):
        from mpicoll._cli.bench.cells.checked import problem_with

        if problem := problem_with(world, options.op, np.dtype(options.datatype)):
            return problem
    if options.root >= world.size:
        return f"-r must be a rank from 0 to {world.size - 1}; got {options.root}"
    if options.device == "cuda":
        without = [
            r for r, index in enumerate(world.allgather_object(world.device)) if index is None
        ]
        if without:
            return f"--device cuda needs CuPy and a GPU, which {name_ranks(without)} cannot find"
    try:
        if any(case.like.reduces for case in cases):
            checked_op(options.op, element_of(np.dtype(options.datatype)))
    except TypeError as error:
        return str(error)
    return None


def _counts(case: Case, ranks: int, options: argparse.Namespace) -> list[int]:
    """Elements in one rank's piece, for each size."""
    if case.count is not None:
        return [case.count]
    sizes = options.per_rank or case.default_sizes()
    if options.totals:
        sizes = [total // case.like.pieces(ranks) for total in options.totals]
    itemsize = np.dtype(options.datatype).itemsize
    return list(dict.fromkeys(max(size // itemsize, 1) for size in sizes))


def _setting(world: Group, options: argparse.Namespace) -> dict[str, Any]:
    where = {"device": "cpu", "transport": world.transport, "baseline": "mpi4py"}
    if options.device == "cuda":
        cupy = importlib.import_module("cupy")
        where = {"device": "cuda", "transport": str(world.gpu_transport), "baseline": "NCCL"}
        where["gpu"] = cupy.cuda.runtime.getDeviceProperties(world.device)["name"].decode()
        where["cupy"] = cupy.__version__
        if world.gpu_transport == "nccl":
            where["nccl"] = str(importlib.import_module("cupy.cuda.nccl").get_version())
    placement = cast("MpiGroup", world)._placement()
    return {
        "mpicoll": mpicoll.__version__,
        "mpi": str(mpi_library()),
        "thread_level": options.thread_level,
        "ranks": world.size,
        "nodes": len(placement["ranks_by_node"]),
        "placement": "blocks" if placement["in_blocks"] else "interleaved",
        "single_copy": placement["single_copy"],
        **where,
        "machine": platform.machine(),
        "python": platform.python_version(),
        "numpy": np.__version__,
    }
