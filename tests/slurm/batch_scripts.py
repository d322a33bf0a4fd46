"""What the tests of slurm/*.sbatch share."""

import json
import textwrap

from jobs import TESTS

from mpicoll._launch import mpiexec

SCRIPTS = TESTS.parent / "slurm"
EXAMPLES = TESTS.parent / "examples"
THREE_AND_ONE = "--ntasks=4 --ntasks-per-node=3 --distribution=plane=3"

PRELUDE = """\
import json, os, sys
import mpicoll

def report(**facts):
    by_rank = mpicoll.init().gather_object(facts)
    if by_rank:
        columns = {name: [row[name] for row in by_rank] for name in facts}
        sys.stdout.write(f"report: {json.dumps(columns)}\\n")
"""


def is_open_mpi():
    return mpiexec.mpi_library().vendor == mpiexec.OPEN_MPI


def mpiexec_line(program):
    """The MPI's own launcher, left to find the allocation. The nodes share the host's cores."""
    options = "--allow-run-as-root --bind-to none" if is_open_mpi() else ""
    return f"{mpiexec.find_mpiexec()} {options} python {program}"


def write_program(slurm, source, name="program.py"):
    """Return the name of a program in which all ranks may call `report(fact=value, ...)`."""
    (slurm.workdir / name).write_text(PRELUDE + textwrap.dedent(source))
    return name


def reported(job):
    """Map each fact that a successful job has reported to its values by rank."""
    assert job.returncode == 0, job
    lines = [line for line in job.stdout.splitlines() if line.startswith("report: ")]
    assert len(lines) == 1, job
    return json.loads(lines[0].removeprefix("report: "))
