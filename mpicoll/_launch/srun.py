"""Builds the srun command line for the Slurm allocation around this process."""

from __future__ import annotations

import math
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence

from mpicoll._launch import intel_pmi, mpiexec
from mpicoll._launch.mpiexec import LaunchCommand, MpiLibrary, MpiNotFoundError
from mpicoll._launch.variables import expand_counts, number

_QUERY_SECONDS = 30
_NETMOD = "MPIR_CVAR_CH4_NETMOD"


def in_allocation(env: Mapping[str, str]) -> bool:
    return bool(env.get("SLURM_JOB_ID"))


def allocated_tasks(env: Mapping[str, str]) -> int:
    """As many as a bare srun would start."""
    per_node = number(env, "SLURM_NTASKS_PER_NODE")
    return number(env, "SLURM_NTASKS", default=per_node * number(env, "SLURM_JOB_NUM_NODES"))


def cpus_per_rank(ranks: int, launcher_args: Sequence[str], env: Mapping[str, str]) -> int | None:
    """What each task is given, or else its share of a node. None if Slurm does not say."""
    asked = re.findall(r"(?:^| )(?:-c ?|--cpus-per-task[= ])(\d+)", " ".join(launcher_args))
    if asked:
        return int(asked[-1])
    per_task = number(env, "SRUN_CPUS_PER_TASK", "SLURM_CPUS_PER_TASK", default=0)
    if not (cpus := _cpus_by_node(env)):
        return per_task or None
    if per_task:
        return max(min(per_task, sum(cpus) // ranks), 1)
    on_a_node = max(math.ceil(ranks / len(cpus)), min(number(env, "SLURM_NTASKS_PER_NODE"), ranks))
    return max(min(cpus) // on_a_node, 1)


def fitting_plugins(library: MpiLibrary, env: Mapping[str, str]) -> tuple[str, ...]:
    """The values of --mpi= under which this library forms one world, the best first."""
    if library.vendor == mpiexec.INTEL_MPI:
        return (intel_pmi.client(env) or "pmi2",)
    if library.vendor == mpiexec.OPEN_MPI or library.has_pmix:
        return ("pmix", "pmi2") if library.has_pmi else ("pmix",)
    return ("cray_shasta", "pmi2") if library.vendor == "Cray MPICH" else ("pmi2",)


def choose_plugin(library: MpiLibrary, env: Mapping[str, str]) -> str:
    """The one that a bare srun would take, if it fits. Raises MpiNotFoundError if none does."""
    listing = _ask([_find_srun(env), "--mpi=list"], env) or ""
    offered = set(re.findall(r"\b(?:none|pmi2|pmix(?:_v\d+)?|cray_shasta)\b", listing))
    wanted = fitting_plugins(library, env)
    for usual in _usual_plugins(env):
        if usual in offered and usual.startswith(wanted):
            return usual
    for plugin in wanted:
        if versions := [name for name in offered if name.startswith(plugin)]:
            return plugin if plugin in versions else max(versions)
    raise MpiNotFoundError(
        f"{library} needs srun --mpi={wanted[0]}, but srun --mpi=list shows "
        f"{', '.join(sorted(offered)) or 'no plugin'}"
    )


def launch_command(
    python_args: Sequence[str],
    ranks: int,
    *,
    launcher_args: Sequence[str] = (),
    env: Mapping[str, str],
    wrapper: Sequence[str] = (),
) -> LaunchCommand:
    """As mpiexec.launch_command. `launcher_args` come after our options, so they win."""
    library = mpiexec.mpi_library()
    environment = dict(env)
    defaults = mpiexec.library_settings(library, env)
    options = [
        f"--ntasks={ranks}",
        f"--job-name={_step_name()}",
        "--export=ALL",  # After sbatch --export=NONE, ranks would lose the loaded modules.
        "--kill-on-bad-exit=1",  # Else the others wait for a dead rank until their deadline.
        "--wait=0",  # A site's WaitTime would kill those that work on after one has finished.
        "--disable-status",  # Ctrl-C goes to the ranks.
    ]
    if not any(arg.partition("=")[0] == "--mpi" for arg in launcher_args):
        options.insert(0, f"--mpi={choose_plugin(library, env)}")
    is_on_one_node = ranks == 1 or env.get("SLURM_JOB_NUM_NODES") == "1"
    if _may_overflow_pmi2(library) and not is_on_one_node:
        defaults[_NETMOD] = "ofi"

    if in_allocation(env):
        if ranks < number(env, "SLURM_JOB_NUM_NODES"):
            options.append(f"--nodes={ranks}")
        if ranks != allocated_tasks(env):
            environment.pop("SLURM_NTASKS_PER_NODE", None)
        if "SLURM_CPUS_PER_TASK" in env:  # Slurm 22.05 and 23.02 do not pass it on.
            defaults["SRUN_CPUS_PER_TASK"] = env["SLURM_CPUS_PER_TASK"]
        if 0 < sum(_cpus_by_node(env)) < ranks * number(env, "SLURM_CPUS_PER_TASK"):
            options.append("--overcommit")
            defaults |= mpiexec.core_sharing_settings(library.vendor)
    if "SLURM_STEP_ID" in env:
        # We are in a step, such as `srun --pty bash`. It holds CPUs that srun would wait for, and
        # its placement and its link to the launcher are not for the new one.
        defaults["SLURM_OVERLAP"] = "1"
        of_outer_step = ("SLURM_CPU_BIND", "SLURM_DISTRIBUTION", "PMI_", "PMIX_")
        environment = {k: v for k, v in environment.items() if not k.startswith(of_outer_step)}

    program = mpiexec.hide_from_launcher([*wrapper, sys.executable, *python_args])
    argv = [_find_srun(env), *options, *launcher_args, *program]
    return LaunchCommand(argv, defaults | environment)


def settings_of_a_task(env: Mapping[str, str]) -> dict[str, str]:
    """What `launch_command` would have set, for a task of the user's own srun on several nodes."""
    is_task = "HYDI_CONTROL_FD" not in env  # Hydra's daemons are tasks too
    return (
        {_NETMOD: env.get(_NETMOD, "ofi")}
        if is_task and _may_overflow_pmi2(mpiexec.mpi_library())
        else {}
    )


def terminate_ranks(env: Mapping[str, str]) -> bool:
    """Get SIGTERM to our ranks, whom srun would kill on that signal. False if none run yet."""
    if not in_allocation(env):
        return False
    job = env["SLURM_JOB_ID"]
    squeue = ["squeue", "--noheader", f"--jobs={job}"]
    state = _ask([*squeue, "--states=all", "--format=%i %A %T"], env) or ""
    if re.search(rf" {job} (?!RUNNING)", state):
        return True  # Slurm is ending the job, and signals every step itself.
    steps = _ask([*squeue, "--steps", "--format=%i %j"], env) or ""
    step = re.search(rf"^(\S+) {_step_name()}$", steps, re.MULTILINE)
    return step is not None and _ask(["scancel", "--signal=TERM", step[1]], env) is not None


def _usual_plugins(env: Mapping[str, str]) -> Iterator[str]:
    """The variable's may be only that of a step around us, so the site's default comes next."""
    yield env.get("SLURM_MPI_TYPE", "")
    scontrol = os.path.join(os.path.dirname(_find_srun(env)), "scontrol")
    configuration = _ask([scontrol, "show", "config"], env) or ""
    yield from re.findall(r"^MpiDefault *= *(\S+)", configuration, re.MULTILINE)


def _may_overflow_pmi2(library: MpiLibrary) -> bool:
    """Over UCX, MPICH 5 sends each node's address padded with whatever follows it in the heap.
    If that does not compress, a line passes the 1024 bytes that Slurm reads, and MPI_Init aborts.
    """
    is_mpich_5 = library.vendor == mpiexec.MPICH and library.version.startswith("5.")
    return is_mpich_5 and library.has_ofi and not library.has_pmix


def _step_name() -> str:
    return f"mpicoll-{os.getpid()}"


def _find_srun(env: Mapping[str, str]) -> str:
    if found := shutil.which("srun", path=env.get("PATH")):
        return found
    raise MpiNotFoundError("srun is not on PATH")


def _ask(argv: list[str], env: Mapping[str, str]) -> str | None:
    """A Slurm command's output, or None if it fails. Some versions list plugins on stderr."""
    try:
        return subprocess.check_output(
            argv,
            env={name: value for name, value in env.items() if not name.startswith("SQUEUE_")},
            stdin=subprocess.DEVNULL,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=_QUERY_SECONDS,
        )
    except (OSError, subprocess.SubprocessError):
        return None


def _cpus_by_node(env: Mapping[str, str]) -> list[int]:
    return expand_counts(env.get("SLURM_JOB_CPUS_PER_NODE", ""))
