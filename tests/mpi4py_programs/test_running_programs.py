"""A program runs as it does under plain Python."""

import os
import re
import textwrap
import zipfile

import pytest
from jobs import TESTS, run_job, run_python

from mpicoll._cli import main

pytest_plugins = ["slurm_cluster"]

CHECKED = ["-m", "mpicoll.mpi4py"]
RUN = ["-m", "mpicoll", "run", "--mpi4py"]
TWO_ROOTS = "from mpi4py import MPI\nMPI.COMM_WORLD.bcast(1, root=MPI.COMM_WORLD.rank)"
LOOK_AROUND = """
import atexit, os, sys
loaded = sorted({"numpy", "mpi4py", "mpicoll"} & sys.modules.keys())
names = {name: value for name, value in globals().items() if name.startswith("__")}
names |= {"__loader__": type(__loader__), "__spec__": __spec__ and __spec__.name}
atexit.register(lambda: print(sys.modules["__main__"].loaded, sys.argv, sys.path[0]))
print(sorted(names.items()), sys.flags.optimize, sys.stdout.write_through)
if "raise" in sys.argv:
    1 / 0
sys.exit(7)
"""


def saved(folder, source):
    (script := folder / "program.py").write_text(textwrap.dedent(source))
    return script


@pytest.mark.parametrize("form", ["script", "raising", "module", "command", "zip"])
def test_it_sees_what_it_sees_under_python(form, tmp_path):
    (script := tmp_path / "a program.py").write_bytes(LOOK_AROUND.encode("utf-8-sig"))
    saved(tmp_path, LOOK_AROUND)
    with zipfile.ZipFile(tmp_path / "program.zip", "w") as archive:
        archive.writestr("__main__.py", LOOK_AROUND)
    program = {
        "script": [os.path.relpath(script), "-m", "--help", "a b"],
        "raising": [script, "raise"],
        "module": ["-m", "program", "-c"],
        "command": ["-c", LOOK_AROUND, "x"],
        "zip": [tmp_path / "program.zip"],
    }[form]
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    runners = ["-O", "-u"], ["-O", "-um", "mpicoll.mpi4py"]
    plain, checked = (run_python([*runner, *program], env=env) for runner in runners)
    assert plain.returncode == (1 if form == "raising" else 7), plain
    assert (checked.returncode, checked.stdout, checked.stderr) == (
        plain.returncode,
        plain.stdout,
        plain.stderr,
    )


STARTS = {
    "init_thread": """
mpi4py.rc.initialize, level = False, 1
from mpi4py.MPI import *
Init_thread(THREAD_FUNNELED)""",
    "init": "mpi4py.rc(initialize=False)\nimport mpi4py.MPI\nmpi4py.MPI.Init()\nlevel = 0",
    "rc": "mpi4py.rc.thread_level = 'serialized'\nlevel = 2",
    "from C": """
mpi4py.rc.initialize, level = False, 0
import ctypes, mpi4py.MPI
ctypes.CDLL(mpi4py.MPI.__file__).MPI_Init(None, None)""",
    "by mpicoll": "import mpicoll\nassert mpicoll.init().allreduce(1) == 2\nlevel = 3",
}
THEN = """
import sys
from mpi4py import MPI
world = MPI.COMM_WORLD
assert MPI.Query_thread() == [MPI.THREAD_SINGLE, MPI.THREAD_FUNNELED, MPI.THREAD_SERIALIZED,
                              MPI.THREAD_MULTIPLE][level]
try:
    world.bcast(1, root=world.rank)
except RuntimeError as error:
    print(type(error).__name__)
assert world.Dup().allreduce(1) == 2
MPI.Finalize()
sys.exit(5)
"""


@pytest.mark.each_mpi
@pytest.mark.parametrize(
    "start", [pytest.param(s, marks=() if s == "init" else pytest.mark.wide) for s in STARTS]
)
def test_it_may_start_and_end_mpi_itself(start, tmp_path):
    job = run_job([*CHECKED, saved(tmp_path, f"import mpi4py\n{STARTS[start]}{THEN}")], ranks=2)
    assert job.returncode == 5 and job.stdout.count("MismatchError") >= 1, job
    assert "Traceback" not in job.stderr, job


@pytest.mark.wide
@pytest.mark.each_mpi
@pytest.mark.parametrize("pool", ["spawned", "shared"])
def test_a_pool_of_mpi4py_futures_works(pool, tmp_path):
    source = """
        from mpi4py import MPI
        from mpi4py.futures import MPIPoolExecutor

        def square(x):
            return x * x

        if __name__ == "__main__":
            with MPIPoolExecutor(1) as pool:
                print(list(pool.map(square, range(4))), type(MPI.COMM_WORLD).__module__)
    """
    futures, ranks = (["-m", "mpi4py.futures"], 3) if pool == "shared" else ([], 1)
    job = run_job([*CHECKED, *futures, saved(tmp_path, source)], ranks=ranks)
    assert job.returncode == 0 and "[0, 1, 4, 9] mpicoll" in job.stdout, job


def test_the_readmes_program_gets_the_readmes_message(tmp_path):
    readme = (TESTS.parent / "README.md").read_text()
    source, message = re.search(r"(?s)```py\n(.*?)```\s+```console\n.*?\n(.*?)```", readme).groups()
    job = run_python([*RUN, "-n", "2", saved(tmp_path, source)])
    shown = job.stderr.replace(f"{tmp_path}/", "")
    assert job.returncode != 0 and all(line in shown for line in message.splitlines()), job


@pytest.mark.each_mpi
def test_it_runs_under_srun(slurm, tmp_path):
    salloc = ["salloc", "--quiet", "--nodes=2", "--ntasks-per-node=1"]
    job = slurm.run([*salloc, "python", *RUN, saved(tmp_path, TWO_ROOTS)])
    assert job.returncode != 0 and "ranks differ in root" in job.stderr, job


def test_bad_command_lines_are_refused(tmp_path, capsys):
    job = run_python([*CHECKED, tmp_path / "absent.py"])
    assert job.returncode == 2 and "no such script" in job.stderr, job
    with pytest.raises(SystemExit):
        main(["run", "--mpi4py", "--resilient", "-n", "2", __file__])
    assert "Drop --resilient or --mpi4py" in capsys.readouterr().err
