"""What launchers tell a process through its environment."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from mpicoll._launch import keeper
from mpicoll._launch.cores import LOCAL_SIZE_VARIABLES

Environment = Mapping[str, str]

# Not SLURM_NTASKS: plain `python` in a batch script sees that too.
SIZE = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_LOCAL_RANK = ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
# Without these, MPI looks for no launcher, and starts a world of one.
CONNECTION = ("PMI_FD", "PMI_PORT", "PMIX_NAMESPACE", "PMIX_SERVER_URI")
TORCHRUN = "TORCHELASTIC_RUN_ID"
CLAIM = "MPICOLL_RANK_PROCESS"

_IDENTITY = (*keeper.RANK_VARIABLES, *SIZE, *CONNECTION, "SLURM_STEP_ID")
# Beginnings of names. The last row is Open MPI 4's.
_OF_ONE_JOB = (
    *("PMI_", "PMIX_", "HYDI_", "MPI_LOCAL", "PRTE_LAUNCHED", "SLURM_STEP_NUM_TASKS"),
    *("OMPI_COMM_WORLD_", "OMPI_WORLD_", "OMPI_UNIVERSE_SIZE", "OMPI_NUM_APP_CTX", "OMPI_ARGV"),
    *("OMPI_COMMAND", "OMPI_FILE_LOCATION", "OMPI_MCA_num_procs", "OMPI_MCA_initial_wdir"),
    *("OMPI_APP_CTX_", "OMPI_FIRST_RANKS", "OMPI_MCA_ess", "OMPI_MCA_orte_", "OMPI_MCA_pmix"),
)
_OF_THE_SITE = ("PMIX_MCA_", "PMIX_PREFIX", "PMIX_INSTALL_PREFIX")


class Place(NamedTuple):
    rank: int
    size: int
    local_rank: int
    local_size: int


def number(env: Environment, *names: str, default: int = 1) -> int:
    """The value of the first of these variables that holds a count."""
    return next((int(env[name]) for name in names if env.get(name, "").isdecimal()), default)


def has_launcher(env: Environment) -> bool:
    return any(name in env for name in (*SIZE, "PMIX_RANK", "PMI_RANK"))


def place(env: Environment) -> Place:
    size = number(env, *SIZE)
    local_rank = number(env, *_LOCAL_RANK, default=0)
    by_node = expand_counts(env.get("SLURM_STEP_TASKS_PER_NODE", ""))
    node = number(env, "SLURM_NODEID", default=0)
    local_size = number(
        env, *LOCAL_SIZE_VARIABLES, default=by_node[node] if node < len(by_node) else 1
    )
    if not has_launcher(env):
        return Place(0, 1, 0, 1)
    return Place(number(env, *keeper.RANK_VARIABLES, default=0), size, local_rank, local_size)


def expand_counts(text: str) -> list[int]:
    """Slurm's "64(x2),32" is [64, 64, 32]."""
    runs = (run.rstrip(")").partition("(x") for run in text.split(","))
    return [
        int(n) for n, _, times in runs if (n + times).isdecimal() for _ in range(int(times or 1))
    ]


def identity(env: Environment) -> str:
    """The same for a rank and for what it starts, unless a launcher stands between them."""
    return ",".join(env.get(name, "") for name in _IDENTITY)


def of_the_job(env: Environment) -> list[str]:
    """The variables that tie a process to the job around it."""
    ours = (CLAIM, keeper.FOLDER_VARIABLE, keeper.LIFELINE_VARIABLE)
    names = [name for name in ours if name in env]
    if keeper.FOLDER_VARIABLE in env and "MPI4PY_RC_FINALIZE" in env:
        names.append("MPI4PY_RC_FINALIZE")
    if has_launcher(env):
        names += (n for n in env if n.startswith(_OF_ONE_JOB) and not n.startswith(_OF_THE_SITE))
    return names


def for_a_new_job(env: Environment) -> dict[str, str]:
    dropped = {*of_the_job(env), TORCHRUN}
    return {name: value for name, value in env.items() if name not in dropped}
