"""Receives of GPU arrays that are polled, or left standing. Real jobs, over the double."""

import pytest
from test_gpu_failures import check

pytestmark = pytest.mark.wide


def test_a_polling_loop_gets_every_gpu_array_in_order():
    job = check(
        """
        world = mpicoll.init(transport="nccl")
        for send_as in cupy.asarray, np.asarray:
            for out in None, cupy.zeros(500, "i8"), np.zeros(500, "i8"):
                got = []
                for number in range(8 if rank == 0 else 0):
                    time.sleep(0.004)
                    world.send(send_as(np.full(500, number)), 1)
                while rank == 1 and len(got) < 8:
                    try:
                        work = world.irecv(0, out=out)
                        got.append(int(cupy.asnumpy(work.wait(0.001))[-1]))
                    except TimeoutError:
                        time.sleep(0.005)
                assert rank != 1 or got == list(range(8)), got
                world.barrier()

        # One that is kept does not hold its sender up for good, and close withdraws the rest.
        if rank == 1:
            kept, listener = (world.irecv(0, tag=tag, out=cupy.zeros(3)) for tag in (0, 9))
            with raises(TimeoutError):
                kept.wait(0)
        world.barrier()
        if rank == 0:
            world.send(cupy.zeros(3) + 1, 1)
        world.barrier()
        assert rank != 1 or cupy.asnumpy(kept.wait()).tolist() == [1, 1, 1]
        world.close()
        assert rank != 1 or isinstance(listener.exception(), GroupClosedError)
        """,
        ranks=2,
    )
    assert "mpicoll:" not in job.stderr, job


def test_ranks_that_wait_for_each_other_to_take_a_gpu_array_are_told():
    check(
        """
        world = mpicoll.init(transport="nccl")
        world.allreduce(cupy.zeros(3))
        for thread in threading.enumerate()[1:]:
            thread.name = "mpicoll-double"  # Else it might be the program's, and about to receive.
        with raises(PeerError, "wait for each other in send"):
            world.send(cupy.zeros(3), (rank + 1) % size)
        """,
        ranks=2,
    )
