"""A rank that does not come to `init` or `from_mpi`."""

import pytest
from faults import check, run

pytestmark = pytest.mark.each_mpi


@pytest.mark.parametrize(
    ("ranks", "resilient"),
    [(3, False), ((1, 2), False), pytest.param(3, True, marks=pytest.mark.wide)],
    ids=str,
)
def test_mpis_start_ends_the_job_and_names_who_is_missing(ranks, resilient):
    job = run(
        """
        from mpicoll._launch import keeper

        if keeper.own_rank() != 2:  # so that they reach MPI's start together
            import mpi4py

            mpi4py.rc.initialize = False
            import mpi4py.MPI
        announce("up", keeper.own_rank())
        wait_for("up", ranks=range(3))
        if keeper.own_rank() == 2:
            print("still loading")
            hang()
        mpicoll.init(timeout=1)
        """,
        ranks=ranks,
        resilient=resilient,
        env={"MPICOLL_WARN_AFTER": "4", "MPICOLL_EXIT_TIMEOUT": "1", "PYTHONUNBUFFERED": None},
    )
    assert job.returncode != 0 and job.orphans == () and "still loading" in job.stdout, job
    assert "CollectiveTimeout: init: rank 2 did not arrive" in job.stderr, job
    assert "has waited 4 s for rank 2" in job.stderr, job


@pytest.mark.parametrize("ranks", [3, (2, 1)], ids=str)
def test_a_set_up_blames_only_the_missing_and_leaves_no_message(ranks):
    check(
        """
        from mpi4py import MPI
        import mpicoll._groups.mpi_group  # so that ranks take no time to get to their wait

        comm, rank = MPI.COMM_WORLD, MPI.COMM_WORLD.rank
        backwards = comm.Split(0, -rank)
        attempts = [
            (mpicoll.init, 2),
            (lambda timeout: mpicoll.from_mpi(backwards, timeout=timeout), 0),
            (mpicoll.init, 2),
        ]
        for turn, (make, missing) in enumerate(attempts):
            if rank == 2:
                wait_for("gave up", turn, ranks=[0, 1])
            else:
                if rank == 1:  # so that it is far from its own deadline when rank 0 asks
                    once_waiting(announce, "waiting", turn)
                else:
                    wait_for("waiting", turn)
                with raises(CollectiveTimeout, f"rank {missing} did not arrive", ranks=[missing]):
                    make(timeout=0.1 + rank)
                announce("gave up", turn, rank)
            with make(timeout=600) as group:
                assert group.allreduce(1) == 3
            for used in (comm, backwards):
                used.Barrier()
                assert not used.Iprobe()
                used.Barrier()
        """,
        ranks=ranks,
    )


@pytest.mark.wide
def test_time_in_which_a_rank_was_stopped_does_not_count_in_its_set_up():
    check(
        """
        import subprocess
        from mpi4py import MPI
        import mpicoll._groups.mpi_group  # so that ranks take no time to get to their wait

        def stop():
            pid = os.getpid()
            subprocess.run(["sh", "-c", f"kill -STOP {pid}; sleep 7; kill -CONT {pid}"])

        if MPI.COMM_WORLD.rank == 0:
            once_waiting(lambda: (stop(), announce("resumed")))
        else:
            wait_for("resumed")
            time.sleep(1)  # longer than a roll call
        assert mpicoll.init(timeout=6).allreduce(1) == 2
        """,
        ranks=2,
    )
