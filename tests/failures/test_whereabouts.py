import pytest
from faults import ONE_NODE_AND_TWO, check, run

from mpicoll._faults.late_ranks import Whereabouts, summarise


@pytest.mark.parametrize("ranks", ONE_NODE_AND_TWO, ids=str)
@pytest.mark.parametrize("call", ["world.allreduce(np.ones(3))", "world.recv(2)"])
def test_a_timeout_shows_last_calls_and_the_late_ranks_line(ranks, call):
    check(
        f"""
        world = mpicoll.init()
        world.allgather(np.ones(2, "int8"))

        def load_batch():
            announce("stuck")
            wait_for("timed out", ranks=[0, 1])

        if world.rank == 2:
            load_batch()
        else:
            wait_for("stuck")
            world.timeout = 2
            with raises(
                CollectiveTimeout,
                "rank 2: last call #1 allgather(dtype=int8, shape=(2,)): done\\n    at ",
                " in wait_for: ",
                "ranks 0-1: last call ",
                "{call[6:10]}",
                "): pending",
                ranks=[2],
            ):
                {call}
            announce("timed out", world.rank)
        """,
        ranks=ranks,
    )


def test_a_rank_that_waits_in_another_group_or_a_library():
    check(
        """
        world = mpicoll.init()
        other, released = world.dup(name="other"), threading.Event()
        if world.rank == 0:
            world.timeout = 2
            with raises(
                CollectiveTimeout,
                "on group 'other', #1 barrier(): pending",
                "in <module>: other.barrier()  # too early",
                "in <module>: released.wait() (inside wait of threading.py)",
                ranks=[1, 2],
            ):
                world.barrier()
            announce("timed out")
            other.barrier()
        elif world.rank == 1:
            other.barrier()  # too early
        else:
            threading.Thread(target=lambda: (wait_for("timed out"), released.set())).start()
            released.wait()
            other.barrier()
        """,
        ranks=3,
    )


def test_a_rank_that_cannot_answer_is_shown_as_silent():
    job = run(
        """
        world = mpicoll.init(timeout=30)
        world.timeout = 1
        hang() if world.rank else world.barrier()
        """,
        ranks=2,
        env={"MPI4PY_RC_THREAD_LEVEL": "single"},
    )
    assert "rank 1: no answer" in job.stderr, job


def test_the_summary_stays_short_at_ten_thousand_ranks():
    said = {rank: Whereabouts("last call #9", "") for rank in range(10_000)}
    said[7] = Whereabouts("last call #8", "train.py:3")
    assert summarise(said, {7}) == (
        "\n  rank 7: last call #8\n    at train.py:3\n  ranks 0-6, 8-9999: last call #9"
    )
    all_differ = {rank: Whereabouts(f"last call #{rank}", "") for rank in range(10_000)}
    lines = summarise(all_differ, {9000}).splitlines()[1:]
    assert (lines[0], lines[-1]) == ("  rank 9000: last call #9000", "  and 9994 more")
