"""`mpicoll run`, and the command line around it."""

import json
import shlex
import signal
import sys

import pytest
from jobs import run_python, start_python

import mpicoll
from mpicoll._cli import main
from mpicoll._launch.torch_variables import WRAPPER

pytestmark = pytest.mark.each_mpi

RUN = ["-m", "mpicoll", "run"]

REPORT = """
import json, sys
from mpi4py import MPI
reports = MPI.COMM_WORLD.gather([sys.prefix, sys.argv[1:]])
if reports:
    print(json.dumps(reports))
"""

WAIT_FOR_SIGNAL = """
import signal, time
from mpi4py import MPI
signal.signal(signal.SIGUSR1, lambda *_: print("got USR1", flush=True))
MPI.COMM_WORLD.Barrier()
print("ready", flush=True)
time.sleep(60)
"""


@pytest.fixture
def write_script(tmp_path):
    def write(source):
        path = tmp_path / "my script.py"
        path.write_text(source)
        return str(path)

    return write


@pytest.mark.parametrize(
    "arguments",
    [
        ["-n", "7", "--help", "--version", "--", "-m", "--dry", "two words", "$HOME", "'*"],
        ["a", ":", "", "--mca", "b", "c", "--prtemca", "it's $HOME"],
    ],
    ids=["our-flags", "launcher-syntax"],
)
def test_ranks_form_one_world_of_this_python_with_arguments_untouched(write_script, arguments):
    job = run_python([*RUN, "-n", 3, write_script(REPORT), *arguments])
    assert job.returncode == 0, job
    assert json.loads(job.stdout) == [[sys.prefix, arguments]] * 3


def test_runs_a_module(tmp_path):
    (tmp_path / "report.py").write_text(REPORT)
    search_path = ":".join([str(tmp_path), *sys.path])
    job = run_python([*RUN, "-n", 2, "-m", "report", "-n", "5"], env={"PYTHONPATH": search_path})
    assert job.returncode == 0, job
    assert json.loads(job.stdout) == [[sys.prefix, ["-n", "5"]]] * 2


def test_passes_on_one_ranks_exit_status(write_script):
    script = write_script("from mpi4py import MPI\nraise SystemExit(7 * MPI.COMM_WORLD.rank)")
    job = run_python([*RUN, "-n", 2, script])
    assert job.returncode == 7, job


@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL], ids=lambda n: n.name
)
def test_signal_ends_the_whole_job_as_a_failure(write_script, number):
    with start_python([*RUN, "-n", 2, write_script(WAIT_FOR_SIGNAL)], timeout=20) as running:
        running.wait_for_output("ready", count=2)
        running.signal(number)
        job = running.wait()
    assert job.returncode != 0, job
    assert job.orphans == ()


def test_usr1_reaches_every_rank(write_script):
    with start_python([*RUN, "-n", 2, write_script(WAIT_FOR_SIGNAL)], timeout=20) as running:
        running.wait_for_output("ready", count=2)
        running.signal(signal.SIGUSR1)
        running.wait_for_output("got USR1", count=2)
        assert running.stdout.count("got USR1") == 2


def test_dry_run_shows_launcher_arguments_before_the_program(capsys):
    options = ["--dry-run", "--mpiexec-args=--bind-to 'two words'"]
    assert main(["run", "-n", "2", *options, "-m", "this"]) == 0
    line = capsys.readouterr().out
    assert " --bind-to 'two words' " in line
    assert line.endswith(f" -n 2 {shlex.join(WRAPPER)} {sys.executable} -m this\n")


@pytest.mark.parametrize(
    ("argv", "complaint"),
    [
        ([], "COMMAND"),
        (["run", __file__], "required: -n"),
        (["run", "-n", "0", __file__], "1 or more, got '0'"),
        (["run", "-n", "-2", __file__], "1 or more, got '-2'"),
        (["run", "-n", "two", __file__], "1 or more, got 'two'"),
        (["run", "-n", "2", "--srun-args=-n 3", __file__], "not in --srun-args"),
        (["run", "-n", "2"], "name a script"),
        (["run", "-n", "2", "-m"], "name a script"),
        (["run", "-n", "2", "absent.py"], "no such script: 'absent.py'"),
        (["run", "-n", "2", "--mpiexec-args='", __file__], "cannot split"),
    ],
)
def test_bad_command_line_is_explained(capsys, argv, complaint):
    with pytest.raises(SystemExit) as stopped:
        main(argv)
    assert stopped.value.code == 2
    assert complaint in capsys.readouterr().err


def test_missing_mpi_library_gives_the_remedy(tmp_path):
    (tmp_path / "mpi4py.py").write_text("raise RuntimeError('cannot load MPI library')")
    search_path = ":".join([str(tmp_path), *sys.path])
    job = run_python([*RUN, "-n", 2, "-m", "this"], env={"PYTHONPATH": search_path})
    assert job.returncode == 1, job
    assert "pip install mpich" in job.stderr
    assert "cannot load MPI library" in job.stderr
    assert "Traceback" not in job.stderr


@pytest.mark.parametrize(
    ("flag", "expected"), [("--help", "usage: mpicoll"), ("--version", mpicoll.__version__)]
)
def test_help_and_version_do_not_load_mpi(flag, expected):
    job = run_python(["-X", "importtime", "-m", "mpicoll", flag])
    assert job.returncode == 0, job
    assert expected in job.stdout
    assert "mpi4py.MPI" not in job.stderr
