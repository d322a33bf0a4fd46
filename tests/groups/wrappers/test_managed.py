import re

import pytest
from faults import check, run
from jobs import TESTS, run_job
from random_kills import kill_one


@pytest.mark.parametrize(
    ("seed", "ranks"),
    [
        (0, 4),
        pytest.param(1, 4, marks=pytest.mark.full),
        pytest.param(2, 4, marks=pytest.mark.full),
        (3, (2, 2)),
    ],
    ids=str,
)
@pytest.mark.wide
def test_a_kill_at_a_random_moment(seed, ranks):
    kill_one(seed, ranks)


def test_the_example_loses_a_rank_and_ends_where_it_would_have():
    def outcome(*options):
        example = TESTS.parent / "examples/resilient_sgd.py"
        job = run_job([example, *options], ranks=3, resilient=True)
        assert job.returncode == 0, job
        return re.search(r"200 steps, (\d) of 3 ranks left, error (\S+)", job.stdout).groups()

    (left, error), (whole, undisturbed_error) = outcome(), outcome("--victim=-1")
    assert (left, whole) == ("2", "3")
    assert float(error) == pytest.approx(float(undisturbed_error), rel=0.01) and float(error) < 1e-6


@pytest.mark.parametrize("then", ["goes on", "exits"])
def test_a_rank_that_misses_the_end_of_the_vote_commits_with_the_others(then):
    check(
        """
        world = mpicoll.init()
        group = mpicoll.Managed(world)
        group.begin_step()
        if world.rank == 1:
            def barrier():
                mpicoll.Group.barrier(world)
                wait_for("committed", ranks=[0, 2])
                raise PeerError("planted")
            world.barrier = barrier
        assert group.should_commit() and group.step == 1
        announce("committed", world.rank)
        answers = []
        while sys.argv[1] == "goes on" and group.step < 2:
            group.begin_step()
            total = group.allreduce(group.step)
            if group.should_commit():
                assert total == 3
        """,
        then,
        ranks=3,
        env={"MPICOLL_TRANSPORT": "mpi"},
    )


def test_a_failed_step_raises_nothing_and_mean_follows_the_members():
    job = check(
        """
        world = mpicoll.init()
        group = mpicoll.Managed(mpicoll.RoundRobin([world.dup(), world.dup()]), min_size=2)
        group.begin_step()
        announce("ready", world.rank)
        if world.rank == 0:
            wait_for("ready", ranks=range(3))
            die()
        out = np.zeros(2)
        unwatched = group.iallreduce(np.ones(2))
        assert group.allreduce(np.ones(2), out=out) is out
        assert group.allgather_object(1) is group.recv(0) is group.ibarrier().wait() is None
        assert group.split(0) is None
        assert (group.should_commit(), group.step, group.size) == (False, 0, 3)
        group.begin_step()
        assert (group.rank, group.size, group.error) == (world.rank - 1, 2, None)
        assert group.allreduce(float(world.rank), op="mean") == 1.5
        assert (group.should_commit(), group.step) == (True, 1)
        """,
        ranks=3,
        lost=1,
    )
    assert job.stderr.count("goes on without the job's rank 0") == 1, job


def test_below_min_size_it_raises():
    job = run(
        """
        group = mpicoll.Managed(mpicoll.init(), min_size=3)
        while True:
            group.begin_step()
            if (group.rank, group.step) == (1, 2):
                die()
            group.should_commit()
        """,
        ranks=3,
        resilient=True,
    )
    assert job.returncode != 0 and job.stderr.count("has 2 ranks, and min_size is 3") == 2, job


@pytest.mark.parametrize(("victim", "expected"), [(-1, 9), (0, 9), (2, 7)])
def test_ranks_from_different_checkpoints_agree(victim, expected):
    check(
        """
        world, victim, expected = mpicoll.init(), *map(int, sys.argv[1:])
        saved = [3, 7, 9, 0][world.rank]
        state = {"weights": np.full(LARGE, saved)}
        save, load = (die, die) if world.rank == victim else (state.copy, state.update)
        group = mpicoll.Managed(world, state_dict=save, load_state_dict=load)
        group.step = saved
        group.begin_step()
        assert group.step == expected and (state["weights"] == expected).all()
        assert group.size == 4 - (victim >= 0) and group.should_commit()
        """,
        victim,
        expected,
        ranks=4,
        lost=int(victim >= 0),
    )


@pytest.mark.wide
def test_a_stopped_rank_is_told_and_does_not_end_the_job():
    job = run(
        """
        world = mpicoll.init()
        pids, group = world.allgather(os.getpid()), mpicoll.Managed(world)
        while group.step < 6:
            group.begin_step()
            group.timeout = 3 if (group.step, group.size) == (2, 3) else 600
            if (world.rank, group.step) == (0, 2):
                atexit.register(announce, "told")
                os.kill(os.getpid(), signal.SIGSTOP)
            if group.step == 4:
                os.kill(pids[0], signal.SIGCONT)
                wait_for("told")
            group.should_commit()
        print("<finished>")
        """,
        ranks=3,
        resilient=True,
    )
    assert (job.returncode, job.stdout.count("<finished>")) == (0, 2), job
    assert "rank 0 is out" in job.stderr, job


def test_mistakes():
    check(
        """
        world = mpicoll.init()
        for options in ({"min_size": 0}, {"max_retries": -1}):
            with raises(ValueError, *options):
                mpicoll.Managed(world, **options)
        with raises(TypeError, "both"):
            mpicoll.Managed(world, state_dict=dict)

        group = mpicoll.Managed(world, max_retries=2)
        with raises(RuntimeError, "begin_step"):
            group.should_commit()
        group.step = world.rank
        with raises(mpicoll.MismatchError, "state callbacks", ranks=[0]):
            group.begin_step()
        group.step = 0
        group.begin_step()
        with raises(RuntimeError, "twice"):
            group.begin_step()
        if world.rank == 1:
            group.report_error(ArithmeticError("the loss is NaN"))
        assert not group.should_commit()

        group.begin_step()
        assert group.should_commit()
        with raises(mpicoll.MismatchError):  # between steps nothing would reveal the failure
            group.allreduce(np.ones(world.rank))

        attempts = 0
        with raises(CollectiveError, "failed 3 times", "differ in call"):
            while True:
                group.begin_step()
                attempts += 1
                if world.rank == 1:
                    group.allreduce(1)
                assert not group.should_commit()
        assert (attempts, group.step) == (3, 1)
        """,
        ranks=2,
    )
