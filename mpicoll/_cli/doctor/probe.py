"""The part of the doctor that starts MPI and CUDA, in a child process on every rank.

It appends what it learns to a file, a JSON object a line, and names each stage before it enters.
"""

from __future__ import annotations

import functools
import glob
import importlib
import importlib.util
import json
import os
import platform
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

import mpicoll
from mpicoll import _settings as settings
from mpicoll._launch import cores, mpiexec
from mpicoll._launch.startup import start_mpi
from mpicoll.errors import quote

_THREAD_LEVELS = ("SINGLE", "FUNNELED", "SERIALIZED", "MULTIPLE")


def _examine(tell: Callable[..., None]) -> None:
    tell(stage="library")
    tell(library=mpiexec.mpi_library())
    asked = settings.transport(settings.DEFAULT)
    settings.timeout(settings.DEFAULT)
    settings.single_copy()
    tell(stage="start-up")
    start_mpi()
    tell(stage="traffic")
    # An abort would take our parent down too.
    world = mpicoll.init(transport="mpi", timeout=None, on_exception="leave")
    ranks = world.gather_object(_host_facts(world))
    best = "shm" if world.local_size == world.size or asked == "shm" else "auto"
    transport, group = _try_transport(world, best, asked, np)
    tell(ranks=ranks, host_transport=transport, placement=group._placement())

    tell(stage="GPUs")
    gpus = world.allgather_object(_gpu_facts(world))
    tell(gpus=gpus if world.rank == 0 else [])
    if all(gpu["device"] is not None for gpu in gpus):
        cupy = importlib.import_module("cupy")
        with cupy.cuda.Device(world.device):
            tell(gpu_transport=_try_transport(world, "nccl", asked, cupy)[0])
    tell(stage="exit")


def _try_transport(
    world: mpicoll.Group, best: str, asked: str, module: Any
) -> tuple[dict[str, Any], Any]:
    """Start the best transport for `module`'s arrays, and reduce one over whichever is left."""
    group, obstacle = world, None
    if "mpi" not in world.allgather_object(asked):
        try:
            options: dict[str, Any] = {"transport": best, "timeout": None}
            group = mpicoll.from_mpi(world.mpi_comm, name="doctor", **options)
        except mpicoll.CollectiveError as error:
            obstacle = str(error).partition(" is unavailable: ")[2] or str(error)
    total = group.allreduce(module.asarray(np.ones(1 << 16, "float32")))
    total = total if module is np else total.get()
    facts = {
        "name": "mpi" if group is world or best == "auto" else best,
        "obstacle": obstacle,
        "is_required": asked == best != "auto",
        "is_right": all(world.allgather_object(bool((total == world.size).all()))),
    }
    return facts, group


def _host_facts(world: mpicoll.Group) -> dict[str, Any]:
    import mpi4py
    from mpi4py import MPI

    folder = settings.shm_folder()
    free = None
    if os.access(folder, os.W_OK):
        space = os.statvfs(folder)
        free = space.f_bavail * space.f_frsize
    levels = {getattr(MPI, f"THREAD_{name}"): name for name in _THREAD_LEVELS}
    with world.split_by_node() as node:
        cpus = set().union(*node.allgather_object(os.sched_getaffinity(0)))
        first_on_node = node.world_ranks[0]
    return {
        "rank": world.rank,
        "host": platform.node(),
        "node": first_on_node,
        "node_cores": cores.within_quota(len(cpus)),
        "blas_threads": cores.blas_threads(os.environ),
        "thread_level": levels[MPI.Query_thread()],
        "versions": {
            "Python": platform.python_version(),
            "mpicoll": mpicoll.__version__,
            "mpi4py": mpi4py.__version__,
            "NumPy": np.__version__,
            "MPI": str(mpiexec.mpi_library()),
        },
        "native_module": True,  # or this would not run; version 1 of the JSON has it
        "shm_folder": folder,
        "shm_free_bytes": free,
    }


def _gpu_facts(world: mpicoll.Group) -> dict[str, Any]:
    from mpicoll._gpu.device import DeviceChoice, NoGpu

    facts: dict[str, Any] = {
        "has_driver": bool(glob.glob("/dev/nvidia[0-9]*")),
        "has_cupy": importlib.util.find_spec("cupy") is not None,
        "cuda_aware_mpi": settings.cuda_aware_mpi(),
        **dict.fromkeys(("cupy", "nccl", "visible", "device", "obstacle")),
    }
    try:
        if facts["has_cupy"]:
            cupy = importlib.import_module("cupy")
            facts["cupy"] = cupy.__version__
            with suppress(ImportError, AttributeError):
                code = importlib.import_module("cupy.cuda.nccl").get_version()
                facts["nccl"] = f"{code // 10000}.{code // 100 % 100}.{code % 100}"
            facts["device"] = DeviceChoice(None, world.local_rank).index()
            facts["visible"] = cupy.cuda.runtime.getDeviceCount()
    except NoGpu as reason:
        facts["obstacle"] = str(reason)
    except Exception as error:  # A broken installation can raise anything.
        facts["obstacle"] = f"CuPy does not load ({quote(error)}). Reinstall it for your CUDA"
    return facts


def _append(path: str, **facts: object) -> None:
    with open(path, "a") as file:
        file.write(json.dumps(facts) + "\n")


def main(path: str) -> None:
    tell = functools.partial(_append, path)
    try:
        _examine(tell)
    except (mpiexec.MpiNotFoundError, mpicoll.LaunchError) as error:
        tell(refusal=str(error))
    except Exception as error:
        if not str(error).startswith("MPICOLL_"):
            tell(error=quote(error))
            raise
        tell(stage="settings", refusal=f"{error}. Correct the variable, or unset it")


if __name__ == "__main__":
    main(sys.argv[1])
