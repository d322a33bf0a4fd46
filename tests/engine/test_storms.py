"""Signals and held GILs at random moments of every kind of call."""

import pytest
from faults import check

on_each_link = pytest.mark.parametrize("ranks", [2, (1, 1)], ids=str)

IMPORTS = """
import ctypes, random
from storms import LENGTHS, assert_gives, calls
"""


@on_each_link
@pytest.mark.each_mpi
def test_a_handler_that_raises_leaves_no_wrong_result_and_nothing_pending(ranks):
    source = """

class Preempted(Exception):
    pass

def preempt(*_):
    raise Preempted

signal.signal(signal.SIGALRM, preempt)
shared = random.Random(1)
for turn, name in enumerate(2 * list(calls(mpicoll.Dummy(), 1, 0))):
    world = mpicoll.init()
    call, wanted = calls(world, shared.choice(LENGTHS), turn)[name]
    victim, delay = shared.randrange(2), shared.uniform(2e-5, 3e-3)
    world.barrier()
    with raises(Preempted if world.rank == victim else PeerError):
        signal.setitimer(signal.ITIMER_REAL, delay * (world.rank == victim))
        while True:
            assert_gives(call(), wanted, name)
    world.abort()  # The group is still whole if the signal fell outside a wait.
    assert not world._engine.pending(), name
    assert all(record.state != "pending" for record in world.history()), name
    # Whatever MPI still writes must not land in these.
    del call, wanted
    bystanders = [np.zeros(length) for length in LENGTHS for _ in range(3)]
    assert mpicoll.init().allreduce(turn) == 2 * turn
    assert not any(array.any() for array in bystanders), name
"""
    check(IMPORTS + source, ranks=ranks, timeout=120)


@on_each_link
@pytest.mark.each_mpi
def test_harmless_signals_and_a_thread_that_holds_the_gil_change_no_result(ranks):
    source = """
world, handled, stop = mpicoll.init(), [], threading.Event()
own, libc = random.Random(world.rank), ctypes.PyDLL(None)

def hold_the_gil():
    while not stop.wait(own.uniform(0, 0.004)):
        libc.usleep(own.randrange(3000))

holder = threading.Thread(target=hold_the_gil)
holder.start()
signal.signal(signal.SIGALRM, lambda *_: handled.append(True))
signal.setitimer(signal.ITIMER_REAL, 0.0007, 0.0007)
for turn, length in enumerate(2 * LENGTHS):
    chosen = calls(world, length, turn).items()
    started = [(call(), wanted, name) for name, (call, wanted) in chosen]
    for outcome in started:
        assert_gives(*outcome)
signal.setitimer(signal.ITIMER_REAL, 0)
stop.set()
holder.join()
assert handled
"""
    check(IMPORTS + source, ranks=ranks, timeout=120)


# Rank 1 holds the GIL in one C call, a read from a pipe, until rank 0 writes to that.
HOLD = """
world, libc = mpicoll.init(), ctypes.PyDLL(None)
pipe = os.path.join(os.environ["TEST_EVENTS"], "pipe")
if world.rank == 0:
    os.mkfifo(pipe)
world.barrier()
descriptor, byte = os.open(pipe, os.O_RDWR), ctypes.create_string_buffer(1)
hold, release = lambda: libc.read(descriptor, byte, 1), lambda: os.write(descriptor, b".")
"""


@on_each_link
@pytest.mark.each_mpi
def test_every_nonblocking_call_ends_while_its_peer_holds_the_gil(ranks):
    source = """
for length in LENGTHS:
    chosen = [(n, *c) for n, c in calls(world, length, 0).items() if n.startswith("i")]
    if world.rank == 0:
        wait_for("started", length)
    works = [(call(), wanted, name) for name, call, wanted in chosen]
    if world.rank == 1:
        announce("started", length)
        hold()
    for work in works:
        assert_gives(*work)
    if world.rank == 0:
        release()
"""
    check(IMPORTS + HOLD + source, ranks=ranks)


@on_each_link
def test_a_rank_that_holds_the_gil_still_answers(ranks):
    source = """
if world.rank == 0:
    wait_for("holding")
    time.sleep(0.1)
    world.timeout = 0.2
    with raises(CollectiveTimeout, "rank 1: last call barrier", "holds the GIL", ranks=[1]):
        world.allreduce(1)
    release()
else:
    announce("holding")
    hold()
"""
    check(IMPORTS + HOLD + source, ranks=ranks)
