"""Turns what the ranks reported into findings, each with its fix."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from mpicoll._launch.mpiexec import MVAPICH
from mpicoll.errors import name_ranks

OK, WARNING, PROBLEM = "ok", "warning", "problem"
Facts = dict[str, Any]

# For one rank: Open MPI's own segment, which is the largest, and a few groups of ours.
_SHM_BYTES = 24 << 20
_MOST_LISTED = 4
_COPIED_TWICE = "twice, as ptrace_scope, seccomp or MPICOLL_SINGLE_COPY forbids reading other ranks"

FIX_AFTER_CRASH = {
    "library": "Reinstall mpi4py and the MPI library, or load the site's MPI module",
    "start-up": "Start the job with mpicoll run, which picks the library's own launcher. If that "
    "fails too, check that every node has this Python and this MPI, and look for UCX_, FI_, OMPI_ "
    "or I_MPI_ variables that name a network which is not there",
    "traffic": "MPI started, but its messages do not arrive. Name the network that joins the "
    "nodes (UCX_NET_DEVICES, FI_PROVIDER, OMPI_MCA_btl_tcp_if_include), and check their firewalls",
    "GPUs": "Check nvidia-smi on every node, and run with NCCL_DEBUG=INFO. NCCL_SOCKET_IFNAME "
    "names NCCL's network; MPICOLL_TRANSPORT=mpi does without NCCL",
    "exit": "MPI_Finalize fails. Update the MPI library, or load the site's",
}


class Finding(NamedTuple):
    topic: str
    status: str
    detail: str
    fix: str | None = None


def split_fix(message: str) -> tuple[str, str]:
    """Our messages give the cause in their first sentence, and the remedy after it."""
    cause, *remedy = re.split(r"\. (?=[A-Z])(?![^(]*\))", " ".join(message.split()), maxsplit=1)
    return cause, "".join(remedy).rstrip(".") or "See the troubleshooting page"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _nodes(ranks: list[Facts]) -> list[tuple[Facts, list[int]]]:
    return [(ranks[members[0]], members) for members in _by(ranks, lambda r: r["node"]).values()]


def of_hosts(ranks: list[Facts], transport: Facts) -> Iterator[Finding]:
    nodes = _nodes(ranks)
    places = _listed([f"{node['host']} has {name_ranks(members)}" for node, members in nodes])
    detail = f"{count(len(ranks), 'rank')} on {count(len(nodes), 'node')}: {places}"
    if crowded := [node["host"] for node, members in nodes if len(members) > node["node_cores"]]:
        detail += f". There are more ranks than cores on {_listed(crowded)}, so calls are slow"
        yield Finding("ranks", WARNING, detail, "Start fewer ranks, or give them more cores")
    else:
        yield Finding("ranks", OK, detail)

    versions = _by(ranks, lambda r: _versions(r["versions"]))
    fix = "Use one environment, on a file system that all nodes share"
    yield _judged("versions", _variants(versions), PROBLEM if len(versions) > 1 else OK, fix)

    levels = _by(ranks, lambda r: f"MPI_THREAD_{r['thread_level']}")
    if list(levels) == ["MPI_THREAD_MULTIPLE"]:
        yield Finding("threads", OK, _variants(levels))
    else:
        detail = f"{_variants(levels)}, so nonblocking calls advance only inside waits"
        fix = "Unset MPI4PY_RC_THREAD_LEVEL, or use an MPI that has MPI_THREAD_MULTIPLE"
        if ranks[0]["versions"].get("MPI", "").startswith(MVAPICH):
            fix = (
                "Set MV2_ENABLE_AFFINITY=0 (MVP_ENABLE_AFFINITY from version 3) and bind with the "
                "launcher, since MVAPICH gives up threads where it binds ranks itself. Unset "
                "MPI4PY_RC_THREAD_LEVEL"
            )
        yield Finding("threads", WARNING, detail, fix)

    yield _shared_memory(nodes)
    yield _transport("host arrays", "NumPy arrays and CPU tensors", transport)


def of_blas_threads(ranks: list[Facts]) -> Finding:
    for node, members in _nodes(ranks):
        threads, cores = sum(ranks[rank]["blas_threads"] for rank in members), node["node_cores"]
        if threads > max(cores, len(members)):
            detail = (
                f"{node['host']} is oversubscribed: its ranks start {threads} threads of BLAS on "
                f"{count(cores, 'core')}, so NumPy is slow"
            )
            fix = (
                f"Set OMP_NUM_THREADS={max(cores // len(members), 1)}, and unset "
                "OPENBLAS_NUM_THREADS and MKL_NUM_THREADS; or unset all three, and use mpicoll run"
            )
            return Finding("BLAS threads", WARNING, detail, fix)
    each = _by(ranks, lambda r: f"{count(r['blas_threads'], 'thread')} a rank")
    return Finding("BLAS threads", OK, _variants(each))


def of_placement(placement: Facts) -> Finding:
    sizes = placement["ranks_by_node"]
    least, most = min(sizes), max(sizes)
    ranks = count(most, "rank") if least == most else f"{least} to {most} ranks"
    parts = [f"{count(len(sizes), 'node')} of {ranks}"]
    if len(sizes) > 1 and most > 1:
        parts[0] += ", in blocks" if placement["in_blocks"] else ", interleaved"
    if most > 1 and placement["shared_memory"]:
        parts.append(
            "Ranks of a node share memory" + ", and MPI joins the nodes" * (len(sizes) > 1)
        )
        copies = "once" if placement["single_copy"] else _COPIED_TWICE
        parts.append(f"Large moves within a node are copied {copies}")
    elif most > 1:
        parts.append("MPI carries messages within a node too")
    return Finding("placement", OK, ". ".join(parts))


def _versions(versions: dict[str, str]) -> str:
    return ", ".join(text if name == "MPI" else f"{name} {text}" for name, text in versions.items())


def _shared_memory(nodes: list[tuple[Facts, list[int]]]) -> Finding:
    node, members = min(nodes, key=lambda pair: (pair[0]["shm_free_bytes"] or 0) / len(pair[1]))
    place, free = f"{node['shm_folder']} on {node['host']}", node["shm_free_bytes"]
    fix = "Enlarge it (Docker: --shm-size=1g) or empty it, or set MPICOLL_SHM_DIR to another tmpfs"
    if free is None:
        fix = "Set MPICOLL_SHM_DIR to a writable folder in memory"
        return Finding("shared memory", PROBLEM, f"{place} is missing or not writable", fix)
    detail = f"{place} has {free >> 20} MiB free"
    if free >= (needed := _SHM_BYTES * len(members)):
        return Finding("shared memory", OK, detail)
    detail += f", and {count(len(members), 'rank')} may need {needed >> 20} MiB"
    return Finding("shared memory", PROBLEM, detail, fix)


def of_gpus(gpus: list[Facts], transport: Facts | None) -> Iterator[Finding]:
    if not any(gpu["has_cupy"] for gpu in gpus):
        if any(gpu["has_driver"] for gpu in gpus):
            detail = "present, but GPU arrays need CuPy, which is not installed"
            yield Finding("GPUs", WARNING, detail, "pip install cupy-cuda12x nvidia-nccl-cu12")
        else:
            yield Finding("GPUs", OK, "none; CuPy and NCCL are not needed")
        return

    versions = _by(gpus, lambda g: f"CuPy {g['cupy'] or 'missing'}, NCCL {g['nccl'] or 'missing'}")
    fix = "Load the same CuPy and NCCL on every node"
    yield _judged("GPU libraries", _variants(versions), PROBLEM if len(versions) > 1 else OK, fix)

    if without := [rank for rank, gpu in enumerate(gpus) if gpu["device"] is None]:
        cause, fix = split_fix(gpus[without[0]]["obstacle"] or "CuPy is missing. Install it")
        # Having none at all is usual on a login node.
        is_expected = len(without) == len(gpus) and all(gpu["cupy"] for gpu in gpus)
        detail = f"none for {name_ranks(without)}: {cause}"
        yield Finding("GPUs", WARNING if is_expected else PROBLEM, detail, fix)
    else:
        taken = _by(gpus, lambda g: f"GPU {g['device']} of {g['visible']} visible")
        yield Finding("GPUs", OK, _variants(taken))

    is_aware = all(gpu["cuda_aware_mpi"] for gpu in gpus)
    awareness = (
        "asked for" if is_aware else "off; without NCCL, GPU arrays are copied through the host"
    )
    yield Finding("CUDA-aware MPI", OK, awareness)
    if transport:
        yield _transport("GPU arrays", "CuPy arrays and CUDA tensors", transport, PROBLEM)


def _transport(topic: str, arrays: str, transport: Facts, fallback: str = WARNING) -> Finding:
    """`fallback` is how grave it is that these arrays cannot have their best transport."""
    detail = f"{arrays} go over {transport['name']}"
    if not transport["is_right"]:
        fix = "Try MPICOLL_TRANSPORT=mpi or another MPI, and report this with mpicoll check's table"
        return Finding(topic, PROBLEM, f"{detail}, and a trial sum came out wrong", fix)
    if not transport["obstacle"]:
        return Finding(topic, OK, detail)
    cause, fix = split_fix(transport["obstacle"])
    if transport["is_required"]:
        detail = f"MPICOLL_TRANSPORT cannot be followed: {cause}"
        return Finding(topic, PROBLEM, detail, f"Unset it. Or: {fix}")
    return Finding(topic, fallback, f"{detail}, which is slower: {cause}", fix)


def _judged(topic: str, detail: str, status: str, fix: str) -> Finding:
    return Finding(topic, status, detail, None if status == OK else fix)


def _by(ranks: list[Facts], key: Callable[[Facts], Any]) -> dict[Any, list[int]]:
    alike = defaultdict(list)
    for rank, facts in enumerate(ranks):
        alike[key(facts)].append(rank)
    return alike


def _variants(alike: dict[str, list[int]]) -> str:
    if len(alike) == 1:
        return next(iter(alike))
    return _listed([f"{name_ranks(ranks)}: {text}" for text, ranks in alike.items()])


def _listed(items: list[str]) -> str:
    rest = f"; and {len(items) - _MOST_LISTED} more" if len(items) > _MOST_LISTED else ""
    return "; ".join(items[:_MOST_LISTED]) + rest
