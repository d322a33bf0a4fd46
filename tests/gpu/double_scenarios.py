"""The multi-process cases of test_double.py. Each rank runs: script scenario rank size id-file."""

import os
import pathlib
import pickle
import sys
import threading
import time

import cupy
import numpy as np
import pytest
from cupy import _double
from cupy.cuda import nccl

FLOAT = nccl.NCCL_FLOAT32
SCENARIO, RANK, SIZE, FOLDER = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
NEXT, PREVIOUS = (RANK + 1) % SIZE, (RANK - 1) % SIZE


def announce(name, value=None):
    draft = pathlib.Path(FOLDER, f"{name}.draft")
    draft.write_bytes(pickle.dumps(value))
    draft.rename(draft.with_suffix(""))


def hear(name):
    path = pathlib.Path(FOLDER, name)
    while not path.exists():
        time.sleep(0.005)
    return pickle.loads(path.read_bytes())


def connect(name="first"):
    cupy.cuda.Device(RANK % cupy.cuda.runtime.getDeviceCount()).use()
    if RANK == 0:
        announce(name, nccl.get_unique_id())
    return nccl.NcclCommunicator(SIZE, hear(name), RANK)


def filled(value, count=4):
    return cupy.asarray(np.full(count, value, np.float32))


def allreduce(comm, x, op=nccl.NCCL_SUM, stream=0):
    comm.allReduce(x.data.ptr, x.data.ptr, x.size, FLOAT, op, stream)
    return x


def ring(comm, x, y):
    comm.send(x.data.ptr, x.size, FLOAT, NEXT, 0)
    comm.recv(y.data.ptr, y.size, FLOAT, PREVIOUS, 0)


def grouped_ring(comm, x, y):
    nccl.groupStart()
    ring(comm, x, y)
    nccl.groupEnd()


def expect(kind):
    assert {violation.kind for violation in _double.violations()} == {kind}
    _double.reset()


def expect_status(status, function, *arguments):
    with pytest.raises(nccl.NcclError) as caught:
        function(*arguments)
    assert caught.value.status == status


def values():
    comm = connect()
    total = sum(range(SIZE))
    for count in [1 << 20] + [3] * 100:
        assert (allreduce(comm, filled(RANK, count)).get() == total).all()
    assert allreduce(comm, filled(RANK or np.nan), nccl.NCCL_MIN).get()[0] == 1
    assert allreduce(comm, filled(RANK), nccl.NCCL_AVG).get()[0] == pytest.approx(total / SIZE)
    sums = {allreduce(comm, filled([1e8, -1e8, 1][RANK])).get()[0] for _ in range(SIZE)}
    assert sums == {0, 1}

    x, y, table = filled(RANK), filled(-1), filled(-1, (SIZE, 4))
    comm.allGather(x.data.ptr, table.data.ptr, 4, FLOAT, 0)
    comm.reduceScatter(table.data.ptr, y.data.ptr, 4, FLOAT, nccl.NCCL_SUM, 0)
    assert y.get()[0] == RANK * SIZE
    comm.reduce(x.data.ptr, y.data.ptr if RANK == 1 else 0, 4, FLOAT, nccl.NCCL_MAX, 1, 0)
    comm.bcast(y.data.ptr, 4, FLOAT, 1, 0)
    assert y.get()[0] == SIZE - 1
    bfloat16_ones = cupy.asarray(np.full(2, 0x3F80, np.uint16))
    ptr = bfloat16_ones.data.ptr
    comm.allReduce(ptr, ptr, 2, nccl.NCCL_BFLOAT16, nccl.NCCL_SUM, 0)
    assert bfloat16_ones.get()[0] == 0x4040
    grouped_ring(comm, x, y)
    assert y.get()[0] == PREVIOUS
    assert [call.depth for call in _double.nccl_calls("send", "recv")] == [1, 1]

    if hasattr(comm, "commSplit"):
        part = comm.commSplit(-1 if RANK == 0 else 0, -RANK)
        assert part is None if RANK == 0 else part.rank_id() == SIZE - 1 - RANK
        del part
    comm.destroy()
    assert not _double.live_communicators()


def sleeping_peer():
    comm = connect()
    x = allreduce(comm, filled(1))
    if RANK == 0:
        hear("finished")
    assert x.get()[0] == SIZE
    if RANK == 1:
        announce("finished")


def late_peer():
    comm = connect()
    allreduce(comm, filled(1)).get()
    if RANK == 0:
        x = allreduce(comm, filled(1))
        time.sleep(0.7)  # long enough for the search for deadlocks to have run
        assert not cupy.cuda.Stream.null.done and not cupy.cuda.Stream.null.done
        comm.check_async_error()
        comm.abort()
        assert x.get()[0] > 1e20
        announce("aborted")
    hear("aborted")


def mismatch():
    comm = connect()
    assert allreduce(comm, filled(1, 4 + RANK)).get()[0] > 1e20
    expect_status(5, comm.check_async_error)
    expect("mismatch")


def ungrouped_ring():
    first, second = connect(), connect("second")
    x, y = filled(RANK), filled(-1)
    expect_status(5, ring, first, x, y)  # blocks on the host, as nothing is connected yet
    expect("deadlock")
    grouped_ring(second, x, y)
    ring(second, x, y)
    assert y.get()[0] != PREVIOUS
    expect("deadlock")


def crossed_order():
    comms = [connect(), connect("second")]
    jobs = [(comm, filled(1), cupy.cuda.Stream(non_blocking=True)) for comm in comms]
    for comm, x, _ in jobs:
        allreduce(comm, x).get()
    for comm, x, stream in jobs[:: 1 if RANK else -1]:
        allreduce(comm, x, stream=stream.ptr)
    cupy.cuda.Device().synchronize()
    expect("order")
    for comm in comms:
        comm.abort()


def two_threads():
    comm = connect()
    x = filled(1)
    if RANK == 0:
        blocked = threading.Thread(target=allreduce, args=(comm, x))
        blocked.start()
        time.sleep(0.2)
        expect_status(5, allreduce, comm, x)
        announce("tried")
        blocked.join()
        expect("threads")
    else:
        hear("tried")
        allreduce(comm, x)
    assert x.get()[0] == SIZE


def shared_gpu_is_refused():
    _double.configure(devices=1)
    expect_status(5, connect)


def shared_gpu_with_host_ids():
    _double.configure(devices=1)
    os.environ["NCCL_HOSTID"] = f"host {RANK}"
    comm = connect()
    assert allreduce(comm, filled(1)).get()[0] == SIZE
    if RANK == 0:
        allreduce(comm, filled(1))
        with pytest.raises(nccl.NcclError, match="REMOTE"):
            while True:
                time.sleep(0.01)
                comm.check_async_error()
    comm.abort()


if __name__ == "__main__":
    globals()[SCENARIO]()
    _double.assert_clean()
