import re

import pytest
from jobs import run_job, run_python, run_script

from mpicoll._cli import main

CHECK = ["-m", "mpicoll", "check"]


def test_alone_it_starts_ranks_and_prints_one_table():
    job = run_python(CHECK, timeout=240)
    assert job.returncode == 0, job
    assert len(re.findall(r"^allreduce +\d+ passed +\d+ passed$", job.stdout, re.M)) == 1, job
    assert re.search(r"2 ranks: \d{4} cases passed", job.stdout) and "not run" not in job.stdout


def test_under_a_launcher_it_checks_that_job():
    job = run_job([*CHECK, "iscatterv", "barrier"], ranks=(2, 1))
    assert job.returncode == 0, job
    assert "2 nodes, numpy arrays over mpi" in job.stdout and "3 ranks" in job.stdout, job
    assert re.search(r"^scatterv +- +\d+ passed$", job.stdout, re.M), job


def test_a_wrong_result_is_shown_and_fails_the_job():
    source = """
        import sys
        import mpicoll
        from mpicoll._cli import main

        world = mpicoll.init()
        if world.rank == 1:
            gather = world.gather_object
            world.gather_object = lambda obj, root: [gather(obj, root=root)]
        sys.exit(main(["check", "gather_object", "barrier"]))
    """
    job = run_script(source, ranks=2)
    assert job.returncode == 1, job
    assert re.search(r"^gather_object +FAILED", job.stdout, re.M), job
    assert job.stdout.count("gather_object(root=0): rank 1 got [None]") == 1, job


@pytest.mark.parametrize(
    ("flags", "phrase"), [(["-n", "3"], "the launcher started 2"), (["--arrays", "cupy"], "a GPU")]
)
def test_what_cannot_be_checked_is_said_once(flags, phrase):
    job = run_job([*CHECK, *flags], ranks=2, env={"CUDA_VISIBLE_DEVICES": ""})
    assert job.returncode == 2 and job.stderr.count(phrase) == 1, job


@pytest.mark.parametrize("words", [["all_reduce"], ["-n", "0"], ["--timeout", "-1"]])
def test_bad_arguments_start_nothing(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", *words])
    assert "mpicoll check: error" in capsys.readouterr().err
