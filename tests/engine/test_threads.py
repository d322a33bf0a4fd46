import pytest
from faults import check


@pytest.mark.parametrize("ranks", [2, (1, 1)], ids=str)
@pytest.mark.each_mpi
def test_below_serialized_every_call_from_another_thread_is_refused(ranks):
    check(
        """
        from concurrent.futures import ThreadPoolExecutor
        from storms import assert_gives, calls

        world = mpicoll.init()
        pending = world.irecv(1 - world.rank, tag=5)
        others = [pending.wait, pending.done, world.dup, world.close, world.abort, world.shrink]
        others += [lambda: mpicoll.from_mpi(comm), lambda: world.send(1, 0), mpicoll.init]
        comm = world.mpi_comm
        with ThreadPoolExecutor(1) as other_thread:
            for call in [call for call, _ in calls(world, 3, 0).values()] + others:
                with raises(RuntimeError, "main thread only"):
                    other_thread.submit(call).result()
            assert other_thread.submit(mpicoll.Dummy().allreduce, 4).result() == 4
        for name, (call, wanted) in calls(world, 3, 0).items():
            assert_gives(call(), wanted, name)
        world.send(7, 1 - world.rank, tag=5)
        assert pending.wait() == 7
        """,
        ranks=ranks,
        env={"MPI4PY_RC_THREAD_LEVEL": "funneled"},
    )
