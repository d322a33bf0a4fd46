"""Receives that are left standing, polled or left over; and sends that are stuck."""

import pytest
from faults import check

on_one_node_and_two = pytest.mark.parametrize("ranks", [2, (1, 1)], ids=str)

GROUPS = """
world = mpicoll.init()
peer = 1 - world.rank


def groups():
    yield world.dup()
    yield mpicoll.RoundRobin([world.dup(), world.dup()])
    yield mpicoll.ErrorSwallowing(world.dup())


def lapsed(work):
    with raises(TimeoutError, "still pending"):
        work.wait(0)
    return work
"""


def check_pair(source, *args, **options):
    from textwrap import dedent

    return check(GROUPS + dedent(source), *args, **options)


@pytest.mark.each_mpi
@on_one_node_and_two
def test_a_dropped_receive_leaves_its_message_to_the_next(ranks):
    job = check_pair(
        """
        from itertools import product

        cases = product(groups(), [1, LARGE], ["none", "whole", "strided"], [0, mpicoll.ANY_SOURCE])
        for group, length, layout, src in cases:
            outs = {"whole": np.zeros(length), "strided": np.zeros(2 * length)[::2]}
            out = outs.get(layout)
            if world.rank == 1:
                work = lapsed(group.irecv(src, out=out))
            world.barrier()
            if world.rank == 0:
                group.send(np.full(length, 1.0), 1)  # A large one ends only once it has matched.
                sends = [group.isend(np.full(length, value), 1) for value in (2.0, 3.0)]
            world.barrier()
            if world.rank == 0:
                mpicoll.wait_all(sends)
            else:
                work = group.irecv(src, out=out)  # made before the first is dropped
                assert (work.wait() == 1).all()
                assert [set(group.recv(src)) for _ in range(2)] == [{2}, {3}]
            assert getattr(group, "error", None) is None

        # Dropped in any order, they go back in the order sent, and as they were sent.
        if world.rank == 1:
            works = [lapsed(world.irecv(0, out=np.zeros((), int))) for _ in range(3)]
        world.barrier()
        for value in range(5 if world.rank == 0 else 0):
            world.send(value, 1, tag=value // 4)
        if world.rank == 1:
            assert world.recv(0, tag=1) == 4
            del works[1], works[0], works[0]
            got = [world.recv(0) for _ in range(4)]
            assert got == [0, 1, 2, 3] and all(isinstance(n, np.int64) for n in got), got

        # One that is kept still gets its message, and one made earlier gets a dropped one's.
        if world.rank == 1:
            kept, dropped, behind = (world.irecv(0) for _ in range(3))
            lapsed(kept), lapsed(dropped)
        world.barrier()
        for value in range(3 if world.rank == 0 else 0):
            world.send(value, 1, tag=value // 2)
        if world.rank == 1:
            assert world.recv(0, tag=1) == 2
            del dropped
            assert (behind.wait(), kept.wait()) == (1, 0)

        # The send of a sendrecv still goes out.
        if world.rank == 1:
            lapsed(world.isendrecv(np.ones(LARGE), 0, 0))
        world.barrier()
        if world.rank == 0:
            assert world.sendrecv(7, 1, 1).sum() == LARGE
        else:
            assert world.recv(0) == 7

        # Also if its own message had come before the wait timed out.
        if world.rank == 0:
            world.send(np.full(2, 8.0), 1)
        world.barrier()
        if world.rank == 1:
            lapsed(world.isendrecv(np.ones(LARGE), 0, 0, out=(out := np.zeros(2))))
            out[:] = -1
            assert world.recv(0).tolist() == [8, 8]
        world.barrier()
        if world.rank == 0:
            assert world.recv(1).sum() == LARGE

        # The error's traceback does not keep it.
        for group in groups():
            for wait in lambda: group.irecv(0).wait(0), lambda: group.irecv(0).exception(0):
                if world.rank == 0:
                    world.barrier()
                    group.send(1, 1), group.send(2, 1)
                    continue
                try:
                    wait()
                except TimeoutError:
                    world.barrier()
                    assert (group.recv(0), group.recv(0)) == (1, 2)
        """,
        ranks=ranks,
    )
    assert job.stderr == "", job


@pytest.mark.parametrize("level", ["multiple", "single"])
@on_one_node_and_two
def test_a_polling_loop_gets_every_message_in_order(ranks, level):
    job = check_pair(
        """
        import random

        draw = random.Random(world.rank)
        for length in 1, 20_000, 4 * LARGE:
            count = 300 if length < LARGE else 20
            for out in None, np.zeros(length):
                got = []
                for number in range(count if world.rank == 0 else 0):
                    time.sleep(draw.choice([0, 0, 1e-4, 5e-4]))
                    world.send(np.full(length, float(number)), 1)
                while world.rank == 1 and len(got) < count:
                    try:
                        work = world.irecv(0, out=out)
                        message = work.wait(draw.choice([0, 1e-5, 2e-4]))
                    except TimeoutError:
                        if draw.random() < 0.5:
                            del work
                        time.sleep(draw.choice([0, 3e-4]))
                    else:
                        assert message.min() == message.max()
                        got.append(message[0])
                assert world.rank == 0 or got == list(range(count)), got
                world.barrier()
        """,
        ranks=ranks,
        env={"MPI4PY_RC_THREAD_LEVEL": level},
    )
    assert job.stderr == "", job


@on_one_node_and_two
def test_several_tags_may_be_polled_at_once_or_into_one_buffer(ranks):
    job = check_pair(
        """
        for length, shares in (4 * LARGE, True), (1, False):
            got, out = {0: [], 1: []}, np.zeros(length) if shares else None
            for number in range(8 if world.rank == 0 else 0):
                time.sleep(0.002)
                x = [np.full(length, 10.0 * tag + number) for tag in got]
                mpicoll.wait_all([world.isend(x[tag], 1, tag=tag) for tag in got])
            while world.rank == 1 and len(got[0]) + len(got[1]) < 16:
                works = {} if shares else {tag: world.irecv(0, tag=tag) for tag in got}
                for tag in got:
                    try:
                        message = (works.get(tag) or world.irecv(0, tag=tag, out=out)).wait(1e-4)
                    except TimeoutError:
                        continue
                    assert message.min() == message.max()
                    got[tag].append(message[0] - 10 * tag)
                time.sleep(0 if shares else 0.005)
            assert world.rank == 0 or got == {0: list(range(8)), 1: list(range(8))}, got
            works = None
            world.barrier()
        """,
        ranks=ranks,
    )
    assert job.stderr == "", job


def test_a_receives_deadline_runs_only_while_it_is_waited_for():
    check_pair(
        """
        group = world.dup()
        if world.rank == 1:
            group.timeout = 0.2
            heard, unheard = group.irecv(0), group.irecv(0, tag=1)
            for _ in range(15):  # Past the deadline, and the roll call after it.
                time.sleep(0.1)
                assert not heard.done()
        world.barrier()
        if world.rank == 0:
            group.send(5, 1)
        else:
            while not heard.done():
                time.sleep(0.01)
            assert heard.wait() == 5
            with raises(CollectiveTimeout, "recv", ranks=[0]):
                while True:
                    try:
                        unheard.wait(0.02)
                    except CollectiveTimeout:
                        raise
                    except TimeoutError:
                        pass
        world.barrier()
        """,
        ranks=2,
    )


@on_one_node_and_two
def test_a_listener_holds_up_neither_close_nor_exit(ranks):
    job = check_pair(
        """
        for group in groups():
            listeners = [group.irecv(peer, tag=9), group.irecv(mpicoll.ANY_SOURCE, tag=9)]
            group.irecv(peer, tag=8)
            if world.rank == 0:
                group.close()
            world.barrier()
            time.sleep(0.15)  # The other's goodbye does not fail them.
            group.close()
            for listener in listeners:
                error = listener.exception() or group.error
                assert isinstance(error, GroupClosedError), error
                assert "closed the group before a message came" in str(error), error

        group = world.dup()
        if world.rank == 0:
            group.close()
        else:
            listener = group.irecv(0)
            while not listener.done():
                time.sleep(0.01)
            with raises(PeerError, "closed the group", ranks=[0]):
                listener.wait()
        world.irecv(peer)
        """,
        ranks=ranks,
    )
    assert job.stderr == "", job


@pytest.mark.parametrize("ranks", [3, (2, 1), pytest.param(9, marks=pytest.mark.wide)], ids=str)
def test_messages_that_nobody_received_are_logged(ranks):
    job = check(
        """
        world = mpicoll.init()
        last = world.size - 1
        side = world.dup(name="side")
        if world.rank == last:
            for tag in 11, 11, 12:
                side.send_object("x", 1, tag=tag)
            side.send(0, 1, tag=1)
            world.send(1, 0, tag=4711)
        elif world.rank == 1:
            side.recv(last, tag=1)
            assert side.recv_object(last, tag=12) == "x"
        world.barrier()
        side.close()
        if world.rank == 0:
            with mpicoll.Dummy() as alone:
                alone.send(1, 0, tag=3)
        """,
        ranks=ranks,
    )
    last = sum(ranks) - 1 if isinstance(ranks, tuple) else ranks - 1
    for left, named in [
        ("rank 1 left group 'side'", f"2 from rank {last} with tag 11."),
        ("rank 0 left group 'world'", f"1 from rank {last} with tag 4711."),
        ("rank 0 left group 'dummy'", "1 from rank 0 with tag 3."),
    ]:
        assert f"{left} with messages that it never received: {named}" in job.stderr, job
    assert job.stderr.count("never received") == 3, job


@pytest.mark.parametrize("ranks", [3, pytest.param((2, 1), marks=pytest.mark.wide)], ids=str)
def test_ranks_that_wait_for_each_other_in_send_are_told(ranks):
    check(
        """
        world = mpicoll.init()
        after, x = (world.rank + 1) % 3, np.ones(LARGE)
        ways = [
            lambda group: group.send_object(x, after),
            lambda group: group.isend(x, after).wait(),
            lambda group: [group.send(x[:1000], after) for _ in range(10_000)],
        ]
        with raises(PeerError, "ranks 0-2 wait for each other", "sendrecv", ranks=[0, 1, 2]):
            ways[world.rank](world.dup())

        group = world.dup()
        work = group.isend(x, after)
        group.close()
        with raises(PeerError, "wait for each other"):
            work.wait()
        """,
        ranks=ranks,
    )


def test_a_send_that_can_still_be_received_is_not_called_stuck():
    job = check_pair(
        """
        x = np.ones(LARGE)
        if world.rank == 0:
            world.send(x, 1)
            world.recv(1)
        else:
            work = world.isend(x, 0)
            with raises(TimeoutError):
                work.wait(1.5)
            world.recv(0)
            work.wait()

        import logging

        logging.getLogger("mpicoll").addFilter(lambda record: announce("warned") or True)
        receiver = threading.Thread(target=lambda: (wait_for("warned"), world.recv(peer)))
        receiver.start()
        world.send(x, peer)
        receiver.join()

        # Nor if a callback of a call on another group may.
        side = world.dup()
        world.barrier()
        if world.rank == 0:
            logging.getLogger("mpicoll").addFilter(lambda record: announce("again") or True)
            side.irecv(1).add_done_callback(lambda _: world.irecv(1))
            world.send(x, 1)
        else:
            threading.Thread(
                target=lambda: (wait_for("again"), side.send(0, 0)), name="mpicoll-unseen"
            ).start()
            world.send(x, 0)
            world.recv(0)
        """,
        ranks=2,
    )
    assert job.stderr.count("unless another thread receives") == 2, job


def test_a_skipped_message_needs_no_peer():
    check_pair(
        """
        group = world.dup()
        if world.rank == 1:
            group.close()
        while world.rank == 0 and not group._state.control.goodbyes:
            group._is_usable()
        if world.rank == 0:
            assert group.recv(None) is group.send(1, None) is group.sendrecv(1, None, None) is None
        """,
        ranks=2,
    )
