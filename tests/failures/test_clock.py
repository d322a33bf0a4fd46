import pytest
from faults import check

from mpicoll import _clock


def test_the_clock_leaves_out_gaps_in_which_no_processor_was_used(monkeypatch):
    monkeypatch.setattr(_clock, "_last", (100.0, 0.0, 0.0))
    monkeypatch.setattr(_clock, "_stops", [])

    def read(now, used):
        monkeypatch.setattr(_clock, "monotonic", lambda: now)
        monkeypatch.setattr(_clock, "process_time", lambda: used)
        return _clock.awake()

    assert read(100.25, 0) == 100.25
    assert read(160.5, 0) == 100.5  # stopped
    assert read(170.5, 10) == 110.5  # computing
    assert read(200.75, 10) == 110.75
    moments = [100.0, 130.0, 165.5, 190.0, 200.75]
    assert list(map(_clock.awake_at, moments)) == [100.0, 100.5, 105.5, 110.75, 110.75]


@pytest.mark.wide
@pytest.mark.parametrize("level", ["multiple", "single"])
def test_a_suspended_job_blames_nobody(level):
    check(
        """
        import subprocess

        world = mpicoll.init()
        groups = [world.dup() for _ in range(2)]
        pids = " ".join(map(str, world.allgather(os.getpid())))
        for group in groups:
            group.timeout = 4
        if world.rank == 0:
            script = f"kill -STOP {pids}; sleep 5; kill -CONT {pids}"
            stoppers = []
            once_waiting(lambda: stoppers.append(subprocess.Popen(["sh", "-c", script])))
            total = groups[0].iallreduce(1)
            assert groups[1].recv(1) == 7 and total.wait() == 2
            stoppers[0].wait()
        else:
            stopped = False
            while not stopped:
                before = time.monotonic()
                time.sleep(0.01)
                stopped = time.monotonic() - before > 4
            time.sleep(1)  # past a roll call
            groups[1].send(7, 0)
            assert groups[0].allreduce(1) == 2
        """,
        ranks=2,
        env={"MPI4PY_RC_THREAD_LEVEL": level},
    )
