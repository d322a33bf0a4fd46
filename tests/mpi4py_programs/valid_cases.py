"""Valid programs that know nothing of mpicoll, and pass with and without it.

`valid_cases.py FOLDER few|many`
"""

import copy
import os
import pickle
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from mpi4py import MPI
from mpi4py.futures import MPICommExecutor
from mpi4py.util import dtlib, pkl5, sync

world = MPI.COMM_WORLD
rank, size = world.rank, world.size
kept = []  # and never freed


def total(comm, value=1):
    values = np.array([value], "d")
    comm.Allreduce(MPI.IN_PLACE, values)
    return values[0]


def refused(expected, call, *arguments):
    try:
        call(*arguments)
    except expected as error:
        return error
    raise AssertionError(f"{call.__name__}{arguments} did not raise {expected}")


def case_the_world_is_what_it_was():
    assert isinstance(world, MPI.Intracomm) and world == MPI.Comm.f2py(world.py2f())
    assert world.name == "MPI_COMM_WORLD"
    assert pickle.loads(pickle.dumps(world)) is copy.deepcopy(world) is world.bcast(world) is world
    assert pickle.loads(pickle.dumps(pkl5.Intracomm(world))) == world
    world.free()
    assert total(world) == size and world.bcast(rank, root=size / size) == 1
    assert MPI.Intracomm(world).allreduce(1) == type(world)(world).allreduce(1) == size
    nobody = world.Split(MPI.UNDEFINED if rank else 0)
    assert (nobody == MPI.COMM_NULL) == (not nobody) == (rank > 0)
    nobody.free()
    assert not nobody and refused(MPI.Exception, nobody.Barrier)


def case_what_mpi4py_refuses_on_one_rank_is_tried_again():
    good, whole = np.ones(4), np.zeros(4 * size)
    frozen = np.frombuffer(bytes(32))
    bad = [
        (TypeError, world.Bcast, [1, 2, 3.0, 4.0]),
        (TypeError, world.Bcast, 7),
        (TypeError, world.Bcast, good, "0"),
        (OverflowError, world.Bcast, good, 2**40),
        (ValueError, world.Bcast, [good]),
        (ValueError, world.Bcast, [good, -1]),
        (ValueError, world.Bcast, [good, (1, 5), MPI.DOUBLE]),
        (ValueError, world.Bcast, [bytearray(7), MPI.INT]),
        (KeyError, world.Bcast, [good, "nonsense"]),
        (KeyError, world.Bcast, np.zeros(2, "i4,f4")),
        ((BufferError, ValueError), world.Bcast, good.astype(">d")),
        ((BufferError, ValueError), world.Bcast, np.ones(8)[::2]),
        ((BufferError, ValueError), world.Allreduce, good, frozen),
        (ValueError, world.Allreduce, good, np.ones(5)),
        (ValueError, world.Allreduce, good, np.ones(4, "f")),
        (TypeError, world.Allreduce, good, good.copy(), "sum"),
        (TypeError, world.Allreduce, good, None),
        (TypeError, world.Allreduce, good),
        (ValueError, world.Allgather, good, np.ones(4 * size + 1)),
        (ValueError, world.Allgatherv, good, [whole, [4] * (size + 1)]),
        (TypeError, world.Alltoallv, [whole, [4.0] * size], whole.copy()),
        (ValueError, world.Alltoallw, [whole, [MPI.INT]], [whole.copy(), [MPI.INT] * size]),
        (ValueError, world.Reduce_scatter, whole, good, [5] * size),
        (ValueError, world.alltoall, [1]),
        (TypeError, world.bcast, 1, None),
        (TypeError, world.Recv, good, 0, 0, "status"),
    ]
    for expected, call, *arguments in bad:
        if rank == 1:
            refused(expected, call, *arguments)
        assert total(world) == size
    if rank == 1:
        refused(TypeError, world.allgather, threading.Lock())
    assert world.allgather(rank) == list(range(size))
    refused(TypeError, world.allgather, threading.Lock())
    assert total(world) == world.allreduce(1) == len(world.allgather(0)) == size


def case_what_mpi_refuses_is_its_error():
    values = np.ones(4)
    assert refused(MPI.Exception, world.Bcast, values, size).error_class == MPI.ERR_ROOT
    assert refused(MPI.Exception, world.Allreduce, None, values, MPI.BAND).error_class == MPI.ERR_OP
    send = world.Isend(values, (rank + 1) % size)
    assert (
        refused(MPI.Exception, world.Recv, np.ones(2), (rank - 1) % size).error_class
        == MPI.ERR_TRUNCATE
    )
    send.Wait()
    assert total(world) == size


def case_records_packed_data_and_pairs():
    record = np.dtype([("id", "i4"), ("at", "f8", 3)], align=True)
    datatype = dtlib.from_numpy_dtype(record).Commit()
    rows = np.zeros(2, record)
    rows["id"] = 7 * (rank == 0)
    twice = datatype.Create_contiguous(2).Commit()
    world.Bcast([rows, twice if rank else datatype])
    assert rows["id"].tolist() == [7, 7]
    twice.Free(), datatype.Free()

    values, packed = np.arange(3.0) * (rank == 0), bytearray(MPI.DOUBLE.Pack_size(3, world))
    MPI.DOUBLE.Pack(values, packed, 0, world)
    world.Bcast(values if rank else [packed, MPI.PACKED])
    assert values.tolist() == [0, 1, 2]

    pairs = np.array([-rank, rank], "i")
    world.Allreduce(MPI.IN_PLACE, [pairs, MPI.INT_INT], MPI.MINLOC)
    assert pairs.tolist() == [1 - size, size - 1]
    world.Bcast([pairs, MPI.INT if rank else MPI.INT_INT])
    world.Bcast(np.zeros(0, "i" if rank else "d"))
    world.Bcast(bytearray(3) if rank else b"abc")
    world.Bcast([np.zeros(2, "M8[s]"), MPI.INT64_T if rank else MPI.LONG])


def case_in_place_is_spelt_as_in_c():
    for here in ([MPI.IN_PLACE, MPI.DOUBLE], (MPI.IN_PLACE, 0, MPI.DATATYPE_NULL)):
        values = np.full(size, rank + 1.0)
        world.Allgather(here, values)
        world.Allgatherv(here, values)
        world.Reduce(values if rank else here, values)
        world.Scatter(values, values[:1] if rank else here)
        assert values[0] == (rank + 1) * size
        values[:] = rank
        world.Alltoall(here, values)
        world.Reduce_scatter_block(here, [values, 1])
        assert values[0] == rank * size


def case_methods_are_called_through_their_class():
    ring = world.Create_cart([size])
    later, request = MPI.Comm.Idup(world)
    request.Wait()
    for comm in (MPI.Comm.Dup(world), MPI.Cartcomm.Clone(ring), later, ring):
        comm.Recv(None, MPI.PROC_NULL)
        assert total(comm) == comm.allreduce(1) == size
        comm.Free()


def case_the_programs_pickler_is_used():
    MPI.pickle.__init__(lambda value: repr(value).encode(), lambda data: eval(bytes(data)))
    try:
        assert world.allreduce([rank], MPI.SUM if rank else list.__add__) == list(range(size))
    finally:
        MPI.pickle.__init__()


def case_a_waiting_rank_serves_windows_and_large_sends():
    counter = sync.Counter(comm=world)
    taken = [counter.next() for _ in range(20 if rank else 0)]
    world.Barrier()
    assert sorted(world.allreduce(taken)) == list(range(20 * (size - 1)))
    counter.free()

    large = np.full(1 << 20, rank, "d")
    scattered = MPI.DOUBLE.Create_vector(1 << 19, 1, 2).Commit()
    if rank == 0:
        send = world.Isend([large, 1, scattered], 1)
    elif rank == 1:
        world.Irecv([large, 1, scattered], 0).Wait()
    assert total(world, large[0]) == sum(range(size)) - 1
    if rank == 0:
        send.Wait()
    scattered.Free()


def case_files_and_pkl5():
    path = os.path.join(sys.argv[1], "file")
    file = MPI.File.Open(world, path, MPI.MODE_CREATE | MPI.MODE_RDWR | MPI.MODE_DELETE_ON_CLOSE)
    file.Write_at_all(8 * rank, np.array([rank], "d"))
    file.Sync(), world.Barrier(), file.Sync()
    file.Read_at_all(0, found := np.empty(size))
    file.Close()
    assert found.tolist() == list(range(size))
    assert pkl5.Intracomm(world).bcast(np.arange(1e5) + rank)[-1] == 99_999


def case_futures():
    with MPICommExecutor(world) as executor:
        assert executor is None or list(executor.map(abs, range(-9, 0))) == list(range(9, 0, -1))


def case_threads_have_a_communicator_each():
    def work(comm):
        for step in range(5):
            inner = comm.Split(key=-rank)
            assert total(inner, step) == step * size == comm.allreduce(step)
            inner.Free()
        comm.Free()

    comms = [world.Dup() for _ in range(3)]
    # In its first one mpi4py copies the communicator with the GIL held, which deadlocks threads.
    assert [comm.allreduce(1) for comm in comms] == [size] * 3
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, comms))
        assert list(pool.map(world.bcast, [5] * 9)) == [5] * 9
    for thread in threading.enumerate():
        if thread is not threading.main_thread():
            thread.join()
    assert threading.active_count() == 1


def case_communicators_by_the_thousand():
    live = [world.Dup() for _ in range(1900 if "many" in sys.argv else 40)]
    assert total(live[0]) == total(live[-1]) == live[-2].allreduce(1) == size
    for comm in live if rank else live[::-1]:
        comm.Free()
    for step in range(3000 if "many" in sys.argv else 40):
        comm = world.Split(0, (rank + step // 8) % size)
        assert total(comm) == size
        comm.Free()


def case_one_rank_goes_on_making_communicators():
    """The others keep what rank 0 has long let go of."""
    everyone = world.group
    for step in range(60 if "many" in sys.argv else 3):
        pair = everyone.Incl([0, 1 + step % (size - 1)])
        if pair.rank != MPI.UNDEFINED:
            comm = world.Create_group(pair, step)
            assert total(comm) == 2
            comm.Free() if rank == 0 else kept.append(comm)
        pair.Free()
    everyone.Free()


def case_attributes_are_copied_and_deleted_once():
    events = []
    key = MPI.Comm.Create_keyval(lambda *_: events.append("copy"), lambda *_: events.append("free"))
    outer = world.Split()
    outer.Set_attr(key, None)
    outer.Dup().Free()
    outer.Free()
    assert events == ["copy", "free", "free"]


def case_an_intercommunicator_and_back():
    half = world.Split(rank > 0)
    across = half.Create_intercomm(0, world, int(rank == 0))
    assert across.allreduce(1) == across.remote_size
    merged = across.Merge(rank > 0)
    assert total(merged) == size
    merged.Free(), across.Free(), half.Free()


class Lingering:
    """Its destructor runs after all exit handlers."""

    def __init__(self):
        self.comm, self.write = world.Dup(), os.write

    def __del__(self):
        self.comm.Barrier()
        self.write(1, b"<destroyed %d>\n" % self.comm.allreduce(1))


if __name__ == "__main__":
    for name, case in list(globals().items()):
        if name.startswith("case_"):
            case()
    sys.modules["library"] = types.ModuleType("library")
    sys.modules["library"].lingering = Lingering()
    print("<finished>")
