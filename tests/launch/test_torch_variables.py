"""torchrun's variables, which `mpicoll run` gives each rank."""

import pytest
from jobs import run_python

pytestmark = pytest.mark.each_mpi

PROGRAM = """
import os, subprocess, sys
place = [int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")]

import mpicoll
world = mpicoll.init()
assert place == [world.rank, world.size, world.local_rank, world.local_size], place

# As in a batch job that the rank submits: it has these variables, and none of the launcher's.
of_launcher = ("PMI", "OMPI_", "HYD", "MPI_", "PRTE")
stripped = {name: value for name, value in os.environ.items() if not name.startswith(of_launcher)}
size = [sys.executable, "-c", "import mpicoll; print('size', mpicoll.init().size)"]
subprocess.run(size, env=stripped if world.rank else None, check=True)
"""


def test_ranks_have_them_from_the_start_and_their_programs_are_still_worlds_of_one(tmp_path):
    (script := tmp_path / "place.py").write_text(PROGRAM)
    job = run_python(["-m", "mpicoll", "run", "-n", "2", script], env={"RANK": 5, "WORLD_SIZE": 9})
    assert (job.returncode, job.stdout.count("size"), job.stdout.count("1")) == (0, 2, 2), job
