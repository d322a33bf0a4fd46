import re
import textwrap

import pytest
from jobs import run_job, run_python

TESTS = """
import pytest

@pytest.fixture
def fails_to_start(world):
    assert world.rank != 1, "planted in setup"

@pytest.fixture
def fails_to_end(world):
    yield
    assert world.rank != 1, "planted in teardown"
    world.barrier()

@pytest.fixture(scope="module")
def lasting():
    import mpicoll
    return mpicoll.init().dup()

def test_passes_and_leaves_a_mess(world, lasting):
    world.label, world.timeout = str(world.rank), 1e-9
    world.timeout = 600
    world.irecv(0)

def test_fails_before_a_call(world):
    half = world.dup(name="mine")
    assert world.rank != 1, "planted before a call"
    half.barrier()

def test_fails_at_the_end(world):
    world.dup(name="mine").barrier()
    assert world.rank != 1, "planted at the end"

def test_fails_beside_an_older_group(world, lasting):
    assert world.rank != 1, "planted beside an older group"
    lasting.barrier()

def test_fails_in_setup(fails_to_start, world):
    world.barrier()

def test_fails_in_teardown(fails_to_end):
    pass

def test_one_rank_skips(world):
    if world.rank == 1:
        pytest.skip("no GPU here")
    world.barrier()

@pytest.mark.skip(reason="everywhere")
def test_all_skip(world):
    assert False

@pytest.mark.xfail
def test_known_to_fail(world):
    assert world.rank != 1

def test_later_ones_still_run(world):
    import mpicoll
    assert world.allreduce(1) == mpicoll.init().allreduce(1) == world.size
"""


def pytest_on(tmp_path, source, *flags):
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["mpicoll.testing.plugin"]\n')
    (tmp_path / "test_users.py").write_text(textwrap.dedent(source))
    return ["-m", "pytest", "-q", "--color=no", "-p", "no:cacheprovider", tmp_path, *flags]


ENV = {"PYTEST_ADDOPTS": None, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}


@pytest.mark.parametrize("ranks", [3, (1, 1)], ids=str)
def test_a_failure_on_one_rank_is_one_on_all_and_later_tests_run(tmp_path, ranks):
    size = ranks if isinstance(ranks, int) else sum(ranks)
    arguments = pytest_on(tmp_path, TESTS, "--mpicoll-timeout=600", "--tb=short", "-rN")
    job = run_job(arguments, ranks=ranks, env=ENV, timeout=120)
    assert job.returncode == 1, job
    summaries = re.findall(r"\d+ failed.* in ", job.stdout)
    assert summaries == ["3 failed, 3 passed, 2 skipped, 1 xfailed, 2 errors in "] * size, job
    assert job.stdout.count("Failed on rank 1.") == 5 * (size - 1), job
    for place in ("in setup", "in teardown", "before a call", "at the end"):
        assert job.stdout.count(f"AssertionError: planted {place}") >= size, job


@pytest.mark.wide
def test_a_rank_that_stays_in_a_test_ends_the_job(tmp_path):
    source = """
        def test_stuck(world):
            assert world.rank != 1, "the planted failure"
            world.mpi_comm.Barrier()
    """
    job = run_job(pytest_on(tmp_path, source, "--mpicoll-timeout=5"), ranks=2, env=ENV)
    assert job.returncode != 0, job
    assert "the planted failure" in job.stderr and "rank 0 did not finish" in job.stderr, job


def test_ranks_that_run_different_tests_are_told(tmp_path):
    source = """
        import pytest
        from mpi4py import MPI

        @pytest.mark.parametrize("rank", [MPI.COMM_WORLD.rank])
        def test_own(world, rank):
            pass
    """
    job = run_job(pytest_on(tmp_path, source), ranks=2, env=ENV)
    assert job.returncode != 0 and "same tests in the same order" in job.stderr, job


def test_only_the_fixture_starts_mpi(tmp_path):
    source = """
        import sys

        def test_serial():
            assert "mpi4py.MPI" not in sys.modules

        def test_parallel(world):
            assert (world.size, world.timeout) == (1, 60)
    """
    job = run_python(pytest_on(tmp_path, source), env=ENV)
    assert job.returncode == 0 and "2 passed" in job.stdout, job
