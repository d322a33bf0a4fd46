"""Work and futures, and how mpicoll's errors reach a user of torch.distributed."""

import gc
import threading
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from faults import raises
from torch.distributed import ReduceOp
from torch_cases import (
    ALL_GATHER_SINGLE,
    IS_OLD_TORCH,
    LAST,
    RANK,
    REDUCE_SCATTER_SINGLE,
    SIZE,
    needs_peers,
)

import mpicoll
import mpicoll.torch
from mpicoll import CollectiveTimeout, MismatchError, PeerError


def collect_until(condition):
    """The thread that ended some work may hold on to it for a moment."""
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        gc.collect()


@needs_peers
def test_async_calls_wait_for_no_peer(device):
    x, world = torch.ones(3, device=device), mpicoll.init()
    dist.all_reduce(x.clone())  # the first call on a GPU may block, to connect
    if RANK:
        world.barrier()
    works = [dist.all_reduce(x, async_op=True), dist.barrier(async_op=True)]
    future = works[0].get_future()
    if RANK == 0:
        assert not future.done() and not any(work.is_completed() for work in works)
        with pytest.raises(RuntimeError, match="still pending") as caught:
            works[0].wait(timedelta(milliseconds=1))
        assert isinstance(caught.value, TimeoutError)
        world.barrier()
    assert all(work.wait(timedelta(minutes=2)) for work in works)
    assert all(work.is_completed() and work.is_success() for work in works)
    assert future.wait()[0].data_ptr() == works[0].result()[0].data_ptr() == x.data_ptr()
    assert x.tolist() == [SIZE] * 3


def test_a_future_completes_while_nobody_waits_and_its_callback_may_communicate(device):
    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0] + 1

    first = dist.all_reduce(torch.ones(2, device=device), async_op=True).get_future()
    ended, chained = threading.Event(), first.then(again)
    chained.add_done_callback(lambda _: ended.set())
    assert ended.wait(120)
    assert chained.wait().tolist() == [SIZE * SIZE + 1] * 2


@needs_peers
def test_a_callback_may_wait_for_a_later_future(device):
    world, entered, ended = mpicoll.init(), threading.Event(), threading.Event()

    def issue():
        return dist.all_reduce(torch.ones(1, device=device), async_op=True).get_future()

    issue().wait()  # the first call on a GPU may block, to connect
    if RANK:
        world.barrier()
        issue().wait()
        world.barrier()
        issue().wait()
        return
    first, second = issue(), issue()
    chained = first.then(lambda _: (entered.set(), second.wait())[1])
    chained.add_done_callback(lambda _: ended.set())
    # Not waited for yet: a wait would advance the work, in place of the background thread.
    meetings = [world.ibarrier()]
    assert entered.wait(120)
    meetings.append(world.ibarrier())
    assert ended.wait(120)
    mpicoll.wait_all(meetings)
    assert chained.wait()[0].item() == SIZE


@pytest.mark.parametrize("attach", ["then", "add_done_callback", "collect_all"])
def test_a_callbacks_calls_come_before_those_that_follow_its_attaching(attach, device):
    """All calls have one signature, so in another order they would pair, with wrong sums."""
    in_callbacks = [torch.full((2,), 10.0**power, device=device) for power in (1, 2)]
    later, world = torch.full((2,), 1000.0, device=device), mpicoll.init()
    dist.all_reduce(later.clone())  # the first call on a GPU may block, to connect

    def callback(x):
        return lambda _: (time.sleep(0.05), dist.all_reduce(x))[1]

    if RANK == LAST:  # so that the others' futures are pending
        world.barrier()
    futures = [dist.all_reduce(later.clone(), async_op=True).get_future() for _ in range(2)]
    if RANK == LAST:  # and its own are not
        torch.futures.wait_all(futures)
    else:
        world.ibarrier()
    for future, x in zip(futures[::-1], in_callbacks, strict=True):
        if attach == "collect_all":
            torch.futures.collect_all([future]).then(callback(x))
        else:
            getattr(future, attach)(callback(x))
    dist.all_reduce(later)
    assert [x[0].item() for x in (*in_callbacks, later)] == [10 * SIZE, 100 * SIZE, 1000 * SIZE]


@needs_peers
def test_a_callback_that_waits_for_a_later_call_is_named_at_the_deadline(gloo):
    group, entered, released = dist.new_group(), threading.Event(), threading.Event()
    if RANK:
        dist.barrier()
    future = dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future()
    if RANK == 0:
        future = future.then(lambda _: (entered.set(), released.wait()))
        meeting = dist.barrier(async_op=True)
        assert entered.wait(120)
        meeting.wait()
        group.set_timeout(timedelta(milliseconds=10))
        with raises(TimeoutError, "a callback", "must not wait for them"):
            dist.barrier(group)
        group.set_timeout(timedelta(minutes=2))
        released.set()
    future.wait()
    dist.barrier(group)
    dist.destroy_process_group(group)


def test_finished_work_lets_go_of_its_tensors(device):
    x = torch.ones(2, dtype=torch.int64, device=device)
    dist.all_reduce(x, ReduceOp.AVG, async_op=True).get_future().wait()
    reference = weakref.ref(x)
    del x
    collect_until(lambda: reference() is None)
    assert reference() is None


def test_the_process_groups_own_methods_take_torchs_short_forms(device):
    group, x = dist.group.WORLD, torch.tensor([RANK + 1.0], device=device)
    group.broadcast(x, LAST).wait()
    group.allreduce([x]).wait()
    group.allreduce(x, ReduceOp.MAX).wait()
    group.barrier().wait()
    assert x.item() == SIZE * SIZE


@needs_peers
@pytest.mark.parametrize(
    ("usual", "odd", "phrase"),
    [
        ((3, torch.float32, ReduceOp.SUM), (4, torch.float32, ReduceOp.SUM), "shape"),
        ((3, torch.float32, ReduceOp.SUM), (3, torch.int32, ReduceOp.SUM), "dtype"),
        ((3, torch.float32, ReduceOp.SUM), (3, torch.float32, ReduceOp.MAX), "op"),
        ((3, torch.int32, ReduceOp.SUM), (3, torch.int32, ReduceOp.AVG), "ReduceOp.AVG"),
    ],
)
def test_a_mismatch_names_the_rank_and_writes_nothing(usual, odd, phrase, device):
    length, dtype, op = odd if RANK == LAST else usual
    x = torch.full((length,), 7, dtype=dtype, device=device)
    with raises(MismatchError, phrase, f"rank {LAST}", ranks=[LAST]):
        dist.all_reduce(x, op)
    work = dist.all_reduce(x, op, async_op=True)
    with raises(RuntimeError, "MismatchError", phrase, f"rank {LAST}"):
        work.get_future().wait()
    with raises(MismatchError, phrase, ranks=[LAST]):
        work.wait()
    assert not work.is_success() and isinstance(work.exception(), MismatchError)
    assert x.tolist() == [7] * length


@needs_peers
def test_a_failure_that_nobody_waits_for_is_logged(gloo, caplog):
    dist.all_gather(pieces(RANK + 1), zeros(RANK + 1), async_op=True)
    dist.barrier()
    collect_until(lambda: "nobody waited" in caplog.text)
    assert "ranks differ in shape" in caplog.text


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype)


def pieces(length):
    return [zeros(length) for _ in range(SIZE)]


# The operation, and its arguments on a rank that is right (0) or wrong (1).
BAD_ARGUMENTS = {
    "must have 2 elements": (dist.scatter, lambda bad: (zeros(2), pieces(2 + bad) * bad or None)),
    "each output must have": (dist.all_gather, lambda bad: (pieces(2 + bad), zeros(2))),
    "the output must have": (ALL_GATHER_SINGLE, lambda bad: (zeros(SIZE + bad), zeros(1))),
    "the input must have": (REDUCE_SCATTER_SINGLE, lambda bad: (zeros(1), zeros(SIZE + bad))),
    "one for each rank": (dist.reduce_scatter, lambda bad: (zeros(1), pieces(1)[bad:])),
    "do not divide": (dist.all_to_all_single, lambda bad: (zeros(SIZE), zeros(SIZE + bad))),
    "input_split_sizes": (
        dist.all_to_all_single,
        lambda bad: (zeros(SIZE), zeros(SIZE), [1] * SIZE, [1 + bad] * SIZE),
    ),
    "out[0] must have": (dist.all_to_all, lambda bad: (pieces(1 + bad), pieces(1))),
    "must be of": (
        dist.all_gather_coalesced,
        lambda bad: (
            [[zeros(1, dtype=torch.int32 if bad else torch.float32)] for _ in range(SIZE)],
            [zeros(1)],
        ),
    ),
    "one dtype": (
        ALL_GATHER_SINGLE,
        lambda bad: (
            zeros(SIZE, dtype=torch.float8_e4m3fn if bad else torch.float8_e5m2),
            zeros(1, dtype=torch.float8_e5m2),
        ),
    ),
    "root": (dist.broadcast, lambda bad: (zeros(1), SIZE * bad)),
    "Use SUM or AVG": (
        dist.reduce,
        lambda bad: (zeros(1, dtype=torch.complex64), 0, ReduceOp.MAX if bad else ReduceOp.SUM),
    ),
    "Cast to a float": (
        dist.all_reduce,
        lambda bad: (zeros(1, dtype=torch.bool), ReduceOp.AVG if bad else ReduceOp.SUM),
    ),
    "cannot be reduced": (
        dist.all_reduce,
        lambda bad: (zeros(1, dtype=torch.float8_e5m2 if bad else torch.uint8),),
    ),
    "only ReduceOp.SUM": (
        dist.all_reduce,
        lambda bad: (zeros(1).to_sparse(), ReduceOp.MAX if bad else ReduceOp.SUM),
    ),
}


@needs_peers
@pytest.mark.parametrize("phrase", BAD_ARGUMENTS)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_bad_argument_strands_no_peer(phrase, gloo):
    function, arguments = BAD_ARGUMENTS[phrase]
    with raises(PeerError, phrase, ranks=[0]) if RANK else raises((ValueError, TypeError), phrase):
        function(*arguments(int(RANK == 0)))
    work = function(*arguments(int(RANK == 0)), async_op=True)
    error = PeerError if RANK else (ValueError, TypeError)
    with raises(error if isinstance(work, dist.Work) else RuntimeError, phrase):  # or a future
        work.wait()
    dist.barrier()


@needs_peers
def test_coalesced_calls_of_different_lengths_do_not_pair_up(gloo):
    # Old torch leaves the calls pending, so that their failure breaks the group.
    group = dist.new_group() if IS_OLD_TORCH else None
    with raises(MismatchError, "tensor 1 of 3", ranks=[LAST]), dist._coalescing_manager(group):
        for _ in range(3 if RANK == LAST else 2):
            ALL_GATHER_SINGLE(zeros(SIZE), zeros(1), group=group)
    if IS_OLD_TORCH:
        dist.destroy_process_group(group)


@needs_peers
def test_calls_after_pending_coalesced_ones_of_different_lengths_do_not_pair_up(gloo):
    group = dist.new_group()
    count = 3 if RANK == LAST else 2
    work = group.all_gather_single_coalesced(
        [zeros(SIZE) for _ in range(count)], [zeros(1) for _ in range(count)]
    )
    with pytest.raises(mpicoll.CollectiveError):
        work.wait()
    for step in range(2):
        with pytest.raises(mpicoll.CollectiveError):
            dist.all_reduce(torch.tensor([step]), group=group)
    dist.destroy_process_group(group)


@needs_peers
@pytest.mark.parametrize("odd", [torch.float8_e4m3fn, torch.uint8])
def test_dtypes_that_move_as_bytes_are_compared(odd, gloo):
    x = zeros(SIZE, dtype=odd if RANK == LAST else torch.float8_e5m2)
    rows = [x.clone() for _ in range(SIZE)]
    for function, *arguments in [
        (dist.broadcast, x, 0),
        (dist.all_gather, rows, x),
        (ALL_GATHER_SINGLE, x, x[:1].clone()),
        (dist.gather, x, None if RANK else rows, 0),
        (dist.scatter, x, None if RANK else rows, 0),
        (dist.all_to_all, rows, rows),
        (dist.all_to_all_single, x, x.clone()),
    ]:
        with raises(MismatchError, "float8_e5m2", ranks=[LAST]):
            function(*arguments)


@needs_peers
def test_split_sizes_on_only_some_ranks_get_the_remedy(gloo):
    splits = [1] * SIZE if RANK == LAST else None
    with raises(MismatchError, "on all ranks or on none", ranks=[LAST]):
        dist.all_to_all_single(zeros(SIZE), zeros(SIZE), splits, splits)


def test_a_new_group_takes_a_device_id(gloo):
    group = dist.new_group(device_id=torch.device("cuda", 0))
    dist.all_reduce(x := torch.ones(1), group=group)
    assert x.item() == SIZE
    dist.destroy_process_group(group)


@needs_peers
def test_a_label_exposes_a_skipped_step(device):
    group = mpicoll.torch.group_of()
    group.label = "step 2" if RANK == LAST else "step 1"
    with raises(MismatchError, "step 2", ranks=[LAST]):
        dist.all_reduce(torch.ones(1, device=device))
    group.label = ""


@needs_peers
def test_a_message_of_another_shape_is_refused(device):
    if RANK == LAST:
        dist.send(torch.ones(3, device=device), 0)
    elif RANK == 0:
        with raises(MismatchError, "(3,)", ranks=[LAST]):
            dist.recv(torch.ones(4, device=device))
    with raises(ValueError, "32767"):
        dist.isend(torch.ones(1, device=device), (RANK + 1) % SIZE, tag=1 << 20).wait()


@needs_peers
@pytest.mark.parametrize("where", ["new_group", "barrier", "monitored_barrier"])
def test_a_late_rank_is_named_at_the_deadline(where, gloo):
    short = {where: {"timeout": timedelta(seconds=0.2)}}
    group = dist.new_group([0, LAST], **short.get("new_group", {}))
    if RANK == 0:
        with raises(CollectiveTimeout, ranks=[1]):
            if where == "monitored_barrier":
                group.monitored_barrier(**short[where])
            elif where == "barrier" and IS_OLD_TORCH:  # whose dist.barrier takes no timeout
                options = dist.BarrierOptions()
                options.timeout = short[where]["timeout"]
                group.barrier(options).wait()
            else:
                dist.barrier(group, **short.get("barrier", {}))
    dist.barrier()
    dist.destroy_process_group(group)


def test_the_future_of_a_receive_has_a_deadline(gloo):
    group = dist.new_group(timeout=timedelta(seconds=0.5))
    dist.barrier()
    if RANK == 0:
        future = group.recv([torch.zeros(1)], LAST, 0).get_future()
        with raises(RuntimeError, "CollectiveTimeout"):
            future.wait()
    dist.barrier()
    dist.destroy_process_group(group)


def test_work_whose_wait_timed_out_goes_with_its_last_reference(gloo):
    gc.disable()
    try:
        work = dist.group.WORLD.recv([torch.zeros(1)], RANK, 0)
        with raises(TimeoutError):
            work.wait(timedelta(milliseconds=1))
        dist.group.WORLD.send([torch.ones(1)], RANK, 0).wait()
        work.wait()
        reference = weakref.ref(work)
        del work
        assert reference() is None
    finally:
        gc.enable()
