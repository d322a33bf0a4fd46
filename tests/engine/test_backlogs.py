"""Very many calls at once. At these counts, work that grew with their square would never end."""

import pytest
from faults import check

on_each_link = pytest.mark.parametrize("ranks", [3, (2, 1)], ids=str)


@on_each_link
@pytest.mark.each_mpi
def test_pending_calls_and_waiting_messages(ranks):
    check(
        """
        world, COUNT = mpicoll.init(), 60_000
        x = np.ones(600)  # more than MPI carries in a packet

        # Both workers' messages wait, on a hundred tags, and are read in the worst order.
        works = [world.isend(n, 0, tag=n % 100) for n in range(COUNT)] if world.rank else []
        works += [world.isend(x, 0, tag=100) for _ in range(COUNT // 10 * (world.rank == 1))]
        world.barrier()
        for worker in (2, 1) if world.rank == 0 else ():
            for tag in reversed(range(100)):
                numbers = range(tag, COUNT, 100)
                assert [world.recv(worker, tag=tag) for _ in numbers] == list(numbers)
        for _ in range(COUNT // 10 * (world.rank == 0)):
            world.recv(mpicoll.ANY_SOURCE, tag=100, out=x)
        mpicoll.wait_all(works)

        receives = [world.irecv(1, tag=n % 30_000) for n in range(COUNT * (world.rank == 0))]
        world.barrier()
        for n in reversed(range(COUNT * (world.rank == 1))):
            world.send(n % 30_000, 0, tag=n % 30_000)
        assert mpicoll.wait_all(receives) == [n % 30_000 for n in range(len(receives))]

        sums = [world.iallreduce(n) for n in range(COUNT // 3)]
        assert mpicoll.wait_all(sums) == list(range(0, COUNT, 3))

        flat = np.zeros(4 * 10_000)
        world.allreduce_many([np.ones(4)] * 10_000, out=[flat[n::10_000] for n in range(10_000)])
        assert (flat == 3).all()
        """,
        ranks=ranks,
        timeout=120,
    )


@pytest.mark.parametrize("ranks", [2, (1, 1)], ids=str)
def test_a_sender_that_runs_far_ahead_is_held_back(ranks):
    check(
        """
        world, x, COUNT = mpicoll.init(), np.ones(500), 5000  # 20 MB
        sends = [world.isend(x * n, 1) for n in range(COUNT * (world.rank == 0))]
        if world.rank == 0:
            sends[500].wait()  # which nobody has asked for
            with raises(TimeoutError):
                sends[2000].wait(0.2)
        world.barrier()
        for n in range(COUNT * world.rank):
            assert world.recv(0)[-1] == n
        mpicoll.wait_all(sends)
        world.barrier()
        if world.rank == 0:
            world.send(x, 1)  # The credit has come back.
        world.barrier()
        assert world.rank == 0 or world.recv(0)[-1] == 1
        """,
        ranks=ranks,
    )
