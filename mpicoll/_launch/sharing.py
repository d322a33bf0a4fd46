"""Shares a job's cores among its ranks, wherever the user has not.

Each rank's BLAS gets as many threads as the rank has cores. No rank is bound, since the workers
that it starts would inherit that, and queue on one core while others are idle.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from mpicoll._launch import cores, mpiexec, srun

_BINDING_WORD = re.compile(r"(^|[-_])bind|(?i:pe=)|rank_?file|^-+rf$|cpu-?(set|list)|cpus-per|_PIN")
_BINDING_VARIABLE = re.compile(
    r"(OMPI|PRTE)_MCA_(hwloc_.*(binding|cpu)|rmaps_.*(mapping_policy|rank_?file))"
    rf"|I_MPI_PIN(_DOMAIN|_PROCESSOR_LIST)?$|HYDRA_BINDING|{mpiexec.MVAPICH_BINDING.pattern}"
)
# Bindings under which several ranks have the same cores. BLAS counts any other rightly by itself.
_WIDE_BINDING = re.compile(r"(?i)(^|=)(none|off|0|board|socket|package|numa|l\dcache)\b")


class Share(NamedTuple):
    settings: dict[str, str]
    options: list[str]  # for the launcher
    wrapper: list[str]  # for each rank's Python


def share_cores(
    ranks: int, launcher: str, launcher_args: Sequence[str], env: Mapping[str, str]
) -> Share:
    vendor = mpiexec.mpi_library().vendor
    bindings = [value for name, value in env.items() if _BINDING_VARIABLE.match(name)]
    for word, following in pairwise([*launcher_args, ""]):
        if _BINDING_WORD.search(word):
            bindings += word, following
    settings = {"I_MPI_PIN": "off"} if vendor == mpiexec.INTEL_MPI and not bindings else {}
    is_open_mpis = launcher == "mpiexec" and vendor == mpiexec.OPEN_MPI
    options = ["--bind-to", "none"] if is_open_mpis and not bindings else []

    if env.get(cores.THREADS_VARIABLE):
        return Share(settings, options, [])
    if launcher == "srun":
        threads: int | None = srun.cpus_per_rank(ranks, launcher_args, env) or 1
    elif bindings and not any(map(_WIDE_BINDING.search, bindings)):
        return Share(settings, options, [])
    elif bindings:
        threads = None
    elif mpiexec.may_use_other_hosts(launcher_args, env):
        threads = srun.cpus_per_rank(ranks, (), env)
    else:
        threads = cores.share(mpiexec.usable_cores(), ranks)
    if threads is None:
        return Share(settings, options, [sys.executable, "-I", "-S", cores.__file__])
    return Share(settings | {cores.THREADS_VARIABLE: str(threads)}, options, [])
