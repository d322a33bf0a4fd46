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


def test_calls_from_callbacks_keep_the_callbacks_order():
    check(
        """
        world, COUNT = mpicoll.init(), 2000
        if world.rank == 0:
            receives, replies = [world.irecv(1) for _ in range(COUNT)], []
            for work in receives:
                work.add_done_callback(lambda work: replies.append(world.isend(work.wait(), 1)))
            wait_for("sending")
            time.sleep(0.05)  # so that many are due at once
            mpicoll.wait_all(receives)
            assert len(mpicoll.wait_all(replies)) == COUNT
        else:
            sends = [world.isend(number, 0) for number in range(COUNT)]
            announce("sending")
            assert [world.recv(0) for _ in sends] == list(range(COUNT))
        """,
        ranks=2,
        env={"MPI4PY_RC_THREAD_LEVEL": "funneled"},
    )


def test_sends_that_never_wait_still_advance_other_work():
    check(
        """
        world, ended = mpicoll.init(), []
        work = world.iallreduce(np.ones(LARGE))
        work.add_done_callback(ended.append)
        if world.rank == 0:
            for _ in range(5000):  # far fewer than would use up its credit
                if not ended:
                    world.send(1, 1)
                    time.sleep(0.001)
            assert ended
            world.send(0, 1)
        else:
            while world.recv(0):
                pass
        """,
        ranks=2,
        env={"MPI4PY_RC_THREAD_LEVEL": "funneled"},
    )


def test_an_object_is_unpickled_by_the_thread_that_asked_for_it():
    """Another could wait for a lock that this one holds, such as a module's during its import."""
    check(
        """
        class Reader:
            def __reduce__(self):
                return threading.get_ident, ()

        world = mpicoll.init()
        other = world.dup()
        bystander = threading.Thread(target=other.recv, args=[world.rank])
        bystander.start()
        for turn in range(100):
            time.sleep(0.001 * (turn % 2 == world.rank))
            assert world.allgather_object(Reader()) == [threading.get_ident()] * 2
        other.send(1, world.rank)
        bystander.join()
        """,
        ranks=2,
    )


def test_a_held_call_that_one_thread_concludes_is_not_begun_again_by_another():
    check(
        """
        def dawdle(frame, event, _):
            if event == "call" and frame.f_code.co_filename.endswith("adapter.py"):
                time.sleep(rng.uniform(0, 0.0005))

        world = mpicoll.init()
        rng = np.random.default_rng(world.rank)
        threading.setprofile(dawdle)
        for turn in range(60):
            work = world.ibroadcast_shared(np.full(3, turn))
            waiters = [threading.Thread(target=work.exception) for _ in range(3)]
            for waiter in waiters:
                waiter.start()
            for waiter in waiters:
                waiter.join()
            assert work.wait().tolist() == [turn] * 3
        assert world.allreduce(1) == 2
        """,
        ranks=2,
    )


def test_two_threads_never_get_each_others_results():
    check(
        """
        from concurrent.futures import ThreadPoolExecutor

        world = mpicoll.init()
        makers = [world.dup, lambda: mpicoll.RoundRobin([world.dup(), world.dup()])]
        calls = [lambda g, x: g.allreduce(x), lambda g, x: g.iallreduce(x).wait()]
        for make in makers:
            for call in calls:
                group = make()
                if world.rank == 0:
                    with ThreadPoolExecutor(1) as pool:
                        first = pool.submit(call, group, 1)
                        while not mpicoll._engine._native.is_waiting():
                            time.sleep(0.01)
                        with raises(GroupClosedError, "two threads", "dup()"):
                            call(group, 100)
                        assert isinstance(first.exception(), GroupClosedError)
                world.barrier()
                if world.rank == 1:
                    with raises(CollectiveError, "two threads", ranks=[0]):
                        call(group, 100)

        # A call that has ended is not one that its thread is inside.
        for group in (make() for make in makers):
            with ThreadPoolExecutor(1) as pool:
                for _ in range(30):
                    work = group.iallreduce(1)
                    follower = pool.submit(lambda: work.wait() + group.allreduce(2))
                    assert (work.wait(), follower.result()) == (2, 6)

        # One thread may wait for what another issues, and messages are free.
        with ThreadPoolExecutor(2) as pool:
            if world.rank == 1:
                wait_for("issued")
            message = pool.submit(world.recv, 1 - world.rank)
            first = pool.submit(world.iallreduce(1).wait)
            time.sleep(0.05)
            second = world.iallreduce(100)
            announce("issued")
            world.send(7, 1 - world.rank)
            assert (first.result(), second.wait(), message.result()) == (2, 200, 7)
        """,
        ranks=2,
    )
