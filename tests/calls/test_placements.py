"""Runs tests/ranks under mpiexec, for each placement of ranks on nodes and each transport."""

import pytest
from jobs import TESTS, run_suite

PLACEMENTS = [
    pytest.param(1, "shm", marks=pytest.mark.wide),
    pytest.param(2, "shm", marks=pytest.mark.each_mpi),
    pytest.param(3, "shm", marks=pytest.mark.wide),
    pytest.param(4, "shm", marks=pytest.mark.full),
    pytest.param(1, "mpi", marks=pytest.mark.full),
    pytest.param(2, "mpi", marks=pytest.mark.full),
    pytest.param(3, "mpi", marks=pytest.mark.full),
    pytest.param(4, "mpi", marks=pytest.mark.full),
    pytest.param((2, 2), "auto", marks=pytest.mark.wide),
    pytest.param((3, 1), "auto", marks=pytest.mark.full),
]


@pytest.mark.parametrize(("ranks", "transport"), PLACEMENTS, ids=str)
def test_the_suite_passes_on_every_rank(ranks, transport):
    run_suite(TESTS / "ranks", ranks=ranks, env={"MPICOLL_TRANSPORT": transport})


@pytest.mark.each_mpi
def test_two_nodes_of_one_rank():
    """The cheapest way over MPI, since on two cores no rank shares one."""
    run_suite(TESTS / "ranks", ranks=(1, 1), env={"MPICOLL_TRANSPORT": "auto"})


@pytest.mark.wide
def test_six_ranks_with_two_guests_on_the_hypercube():
    run_suite(TESTS / "ranks", "-k", "drawn", ranks=6, env={"MPICOLL_TRANSPORT": "mpi"})


@pytest.mark.each_mpi
def test_without_threads():
    run_suite(TESTS / "ranks", "-k", "work", ranks=2, env={"MPI4PY_RC_THREAD_LEVEL": "single"})


@pytest.mark.parametrize("kernels", ["portable", "avx2", "avx512"])
@pytest.mark.wide
def test_each_kernel_set(kernels):
    from mpicoll._engine import _native

    if _native.select_kernels(kernels) is None:
        pytest.skip(f"this processor has no {kernels}")
    env = {"MPICOLL_TRANSPORT": "shm", "TEST_KERNELS": kernels}
    run_suite(TESTS / "ranks/test_reductions.py", TESTS / "ranks/test_fsum.py", ranks=2, env=env)


def test_a_failing_rank_ends_the_suite(tmp_path):
    test = tmp_path / "test_one_rank_fails.py"
    test.write_text(
        "import mpicoll\n"
        "def test_it():\n"
        "    world = mpicoll.init()\n"
        "    assert world.rank != 1, 'the planted failure'\n"
        "    world.mpi_comm.Barrier()\n"
    )
    with pytest.raises(AssertionError, match="the planted failure"):
        run_suite(test, ranks=2, timeout=60)
