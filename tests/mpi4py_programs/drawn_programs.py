"""Draws valid mpi4py programs, runs each unchecked and checked, and compares all that they give.

Every rank draws the same calls, and its own values and spellings: `drawn_programs.py FIRST LAST`.
Sums and products are exact, so their order changes no bit.
"""

import array
import operator
import random
import sys

import numpy as np
from mpi4py import MPI

from mpicoll.mpi4py import _groups, checked

STEPS = 60
CODES = "bBhHiIlLqQfdFD?g"
COUNTS = [0, 1, 1, 2, 3, 7, 100, 3000, 40_000]
OPS = {
    "i": ["SUM", "PROD", "MIN", "MAX", "BAND", "BOR", "BXOR", "LAND", "LOR", "LXOR", "user"],
    "f": ["SUM", "PROD", "MIN", "MAX", "user"],
    "c": ["SUM", "PROD"],
    "b": ["LAND", "LOR", "LXOR"],
}


def _keep_left(left, right, _):
    right[:] = left


KEEP_LEFT = MPI.Op.Create(_keep_left, commute=False)


class Exported:
    """Has no buffer of its own, as a tensor has none."""

    def __init__(self, values):
        self.dtype = values.dtype
        self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__


class Program:
    def __init__(self, world, seed):
        self.common, self.own = random.Random(seed), random.Random(f"{seed} {world.rank}")
        self.values = np.random.default_rng([seed, world.rank])
        self.comms, self.log, self.memories, self.datatypes = [world], [], [], []

    def run(self):
        steps = [self.move] * 4 + [self.fold] * 4 + [self.vector] * 3
        steps += [self.objects, self.derive, self.neighbours, self.messages, self.overlap]
        for _ in range(STEPS):
            self.comm = self.common.choice(self.comms)
            # Ranks that are in different communicators draw differently from here on.
            outer, self.common = self.common, random.Random(self.common.random())
            self.dtype = np.dtype(self.common.choice(CODES))
            self.count = self.common.choice(COUNTS)
            self.root = self.common.randrange(self.comm.size)
            self.is_plain = outer.random() < 0.5
            name = outer.choice(steps)()
            self.common = outer
            self.log.append((name, [self.visible(memory) for memory in self.memories]))
            self.memories.clear()
        for handle in (*self.datatypes, *self.comms[1:]):
            handle.Free()
        return self.log

    @staticmethod
    def visible(memory):
        if isinstance(memory, array.array):
            return memory.tobytes()
        if not isinstance(memory, np.ndarray):
            return memory
        return (memory.astype("d") if memory.dtype.char == "g" else memory).tobytes()

    def filled(self, count, *, is_kept=True):
        low, high = (0, 2) if self.dtype.kind == "b" else (1, 6)
        if self.dtype.kind in "iu" and self.common.random() < 0.5:
            low, high = np.iinfo(self.dtype).min, np.iinfo(self.dtype).max  # which overflow
        values = self.values.integers(low, high, count, "Q" if self.dtype.char in "LQ" else "q")
        values = values.astype(self.dtype)
        self.memories += [values] * is_kept
        return values

    def holder(self, values):
        """Another object for the same memory."""
        forms = [lambda: values, lambda: values.view(np.recarray), lambda: memoryview(values)]
        if values.size % 2 == 0:
            forms += [lambda: values.reshape(2, -1), lambda: values.reshape(-1, 2).T]
        if not self.is_plain and self.dtype.char in "hifd" and values.size:
            simple = np.ctypeslib.as_ctypes_type(self.dtype)
            forms += [lambda: Exported(values), lambda: (simple * values.size).from_buffer(values)]
        return self.own.choice(forms)()

    def derived(self, datatype):
        self.datatypes.append(datatype.Commit())
        return datatype

    def buffer(self, blocks=1, *, folds=False):
        """A spelling of so many blocks of `count` elements."""
        count, code = self.count, self.dtype.char
        datatype, total = MPI.Datatype.fromcode(code), count * blocks
        form = self.own.randrange(5 if self.is_plain else 10 if folds or not count else 15)
        common, self.common = self.common, self.own
        values = self.filled(
            {3: total + 3, 6: total + 2, 7: total + 2, 11: 2 * total}.get(form, total)
        )
        self.common, data = common, self.holder(values)
        if form == 9 and code in array.typecodes:
            self.memories[-1] = data = array.array(code, values.tobytes())
        spellings = [
            lambda: data,
            lambda: [data, datatype],
            lambda: (data, count),
            lambda: (data, np.int32(count), datatype),
            lambda: [data, count, datatype],
            lambda: [data, code],
            lambda: [data, (count, 2), datatype],
            lambda: (data, None, 2, code),
            lambda: [MPI.buffer.fromaddress(values.ctypes.data, values.nbytes), None, datatype],
            lambda: data,
            lambda: [data, 1, self.derived(datatype.Create_contiguous(count))],
            lambda: [data, count, self.derived(datatype.Create_resized(0, 2 * values.itemsize))],
            lambda: [data, MPI.BYTE],
            lambda: [MPI.BOTTOM, count, self.absolute(values, datatype)],
            lambda: [data, 1, self.halves(datatype)],
        ]
        return spellings[form]()

    def absolute(self, values, datatype):
        self.datatypes.append(placed := datatype.Create_hindexed([1], [values.ctypes.data]))
        return placed.Commit()

    def halves(self, datatype):
        first = self.count // 2
        lengths, offsets = [first, self.count - first], [0, first * datatype.extent]
        return self.derived(MPI.Datatype.Create_struct(lengths, offsets, [datatype] * 2))

    def in_place(self):
        return self.own.choice([MPI.IN_PLACE, None])

    def move(self):
        comm, root, size = self.comm, self.root, self.comm.size
        name = self.common.choice(
            ["Bcast", "Gather", "Scatter", "Allgather", "Alltoall", "Barrier"]
        )
        is_in_place, is_root = self.common.random() < 0.3, comm.rank == root
        if name == "Barrier":
            self.own.choice([comm.Barrier, comm.barrier])()
        elif name == "Bcast":
            comm.Bcast(self.buffer(), root=self.own.choice([int, np.int64])(root))
        elif name in ("Gather", "Scatter"):
            whole = self.buffer(size) if is_root else self.own.choice([None, "ignored"])
            piece = self.in_place() if is_root and is_in_place else self.buffer()
            getattr(comm, name)(*((piece, whole) if name == "Gather" else (whole, piece)), root)
        else:
            sent = (
                self.in_place() if is_in_place else self.buffer(size if name == "Alltoall" else 1)
            )
            getattr(comm, name)(sendbuf=sent, recvbuf=self.buffer(size))
        return name, self.dtype, self.count, is_in_place

    def fold(self):
        comm, size, draw = self.comm, self.comm.size, self.common
        name = draw.choice(["Allreduce", "Reduce", "Scan", "Exscan", "Reduce_scatter_block"])
        op_name = draw.choice(OPS[self.dtype.kind.replace("u", "i")])
        op = getattr(MPI, op_name, KEEP_LEFT)
        is_in_place, blocks = draw.random() < 0.3, size if name == "Reduce_scatter_block" else 1
        if name == "Reduce" and comm.rank != self.root:
            comm.Reduce(self.buffer(folds=True), None, op, self.root)
            return name
        sent = self.in_place() if is_in_place else self.buffer(blocks, folds=True)
        self.has_no_order(op_name)
        received = self.filled(self.count * (blocks if is_in_place else 1))
        getattr(comm, name)(sent, received, op, *[self.root] * (name == "Reduce"))
        # MPI leaves the rest undefined.
        self.memories[-1] = received[: 0 if name == "Exscan" and not comm.rank else self.count]
        return name, self.dtype, self.count, op_name, is_in_place

    def has_no_order(self, op_name):
        if op_name in ("MIN", "MAX") and self.dtype.char in "fd" and self.count and self.memories:
            self.memories[-1][self.own.randrange(self.count)] = self.own.choice(
                [np.nan, -0.0, 0, 1]
            )

    def ragged(self, counts, forms=6):
        """A spelling of blocks of these counts."""
        datatype, form = MPI.Datatype.fromcode(self.dtype.char), self.own.randrange(forms)
        gaps = np.cumsum([1, *(count + 1 for count in counts[::-1])])
        offsets, common, self.common = gaps[:-1][::-1], self.common, self.own
        values, self.common = self.filled(gaps[-1]), common
        return [
            [values, list(counts)],
            (values, np.array(counts), datatype),
            [values, (counts, offsets)],
            [values, (tuple(counts), None), self.dtype.char],
            [values, counts, offsets.tolist(), self.derived(datatype.Dup())],
            [values, [count * values.itemsize for count in counts], MPI.BYTE],
        ][form]

    def vector(self):
        comm, rank, size, root, draw = (
            self.comm,
            self.comm.rank,
            self.comm.size,
            self.root,
            self.common,
        )
        names = ["Gatherv", "Scatterv", "Allgatherv", "Alltoallv", "Alltoallw", "Reduce_scatter"]
        name, is_in_place = draw.choice(names), draw.random() < 0.3
        table = np.array([[draw.choice(COUNTS[:-1]) for _ in range(size)] for _ in range(size)])
        table = np.minimum(table, table.T) if is_in_place else table
        counts, self.count = table[0].tolist(), int(table[0, rank])
        if name in ("Gatherv", "Scatterv"):
            whole = self.ragged(counts) if rank == root else None
            piece = self.in_place() if rank == root and is_in_place else self.buffer()
            getattr(comm, name)(*((piece, whole) if name == "Gatherv" else (whole, piece)), root)
        elif name == "Allgatherv":
            self.is_plain = True  # Open MPI hangs, unchecked too, if the datatypes differ in size
            sent = self.in_place() if is_in_place else self.buffer()
            comm.Allgatherv(sent, self.ragged(counts, forms=5))
        elif name == "Reduce_scatter":
            op = MPI.LOR if self.dtype.kind == "b" else MPI.SUM
            given = draw.choice([counts, None])
            comm.Reduce_scatter(self.filled(sum(counts)), self.filled(self.count), given, op)
        else:
            spell = self.ragged if name == "Alltoallv" else self.typed
            sent = self.in_place() if is_in_place else spell(table[rank].tolist())
            getattr(comm, name)(sent, spell(table[:, rank].tolist()))
        return name, self.dtype, is_in_place

    def typed(self, counts):
        datatype, values = MPI.Datatype.fromcode(self.dtype.char), self.filled(sum(counts))
        offsets = (np.cumsum([0, *counts])[:-1] * values.itemsize).tolist()
        # MPICH hangs, unchecked too, if one side has no elements and the other an empty datatype.
        if self.own.random() < 0.5 or not all(counts):
            return [values, (counts, offsets), [datatype] * len(counts)]
        pairs = zip(counts, offsets, strict=True)
        return values, [self.derived(datatype.Create_hindexed([n], [at])) for n, at in pairs]

    def objects(self):
        comm, root, own = self.comm, self.root, [self.own.random()]
        add = self.own.choice([MPI.SUM, operator.add])
        self.memories += [
            comm.bcast(own, root),
            comm.gather(sendobj=own, root=root),
            comm.scatter(iter(own * comm.size) if comm.rank == root else None, root),
            comm.allgather(own),
            comm.alltoall(own * comm.size),
            comm.reduce(own, add, root),
            comm.allreduce((own[0], comm.rank), op=MPI.MINLOC),
            comm.scan(own, add),
            comm.exscan(own),
        ]
        return "objects"

    def derive(self):
        comm, rank, size = self.comm, self.comm.rank, self.comm.size
        ring = [(rank - 1) % size], [(rank + 1) % size]
        everyone = comm.group
        periods = [self.common.random() < 0.5 and size > 2]
        makers = [
            lambda: self.own.choice([comm.Dup, comm.Clone])(),
            lambda: comm.Split(rank % 2, -rank),
            lambda: comm.Split(key=self.own.randrange(9)),
            lambda: comm.Split_type(MPI.COMM_TYPE_SHARED),
            lambda: comm.Create(everyone),
            lambda: comm.Create_group(everyone, tag=3),
            lambda: comm.Create_cart([size], periods),
            lambda: comm.Create_graph(range(1, size + 1), range(size)),
            lambda: comm.Create_dist_graph_adjacent(*ring),
            # MPICH hangs in it, unchecked too, on two nodes of 2 and 3 ranks.
            lambda: comm.Create_dist_graph([rank], [1], ring[1]) if size < 5 else comm.Dup(),
            lambda: comm.Sub([True]) if isinstance(comm, MPI.Cartcomm) else comm.Dup(MPI.INFO_ENV),
            lambda: (lambda made, request: request.Wait() and made)(*comm.Idup()),
        ]
        self.comms.append(made := self.common.choice(makers)())
        everyone.Free()
        return type(made).__name__, made.rank, made.size

    def neighbours(self):
        comm = self.comm
        # Open MPI leaves a topology on some plain communicators, so `is_topo` will not do.
        if not isinstance(comm, MPI.Topocomm):
            return None
        sources, targets = comm.degrees
        self.is_plain = True
        comm.Neighbor_allgather(self.buffer(), self.buffer(sources))
        comm.Neighbor_alltoall(self.buffer(targets), self.buffer(sources))
        comm.Neighbor_allgatherv(self.buffer(), self.ragged([self.count] * sources))
        comm.Neighbor_alltoallv(*(self.ragged([self.count] * n) for n in (targets, sources)))
        comm.Neighbor_alltoallw(*(self.typed([self.count] * n) for n in (targets, sources)))
        self.memories += [
            comm.neighbor_allgather(comm.rank),
            comm.neighbor_alltoall(range(targets)),
        ]
        return "neighbours"

    def messages(self):
        comm, status = self.comm, MPI.Status()
        after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size

        def seen():
            return status.source, status.tag, status.Get_count()

        comm.Sendrecv(self.buffer(), after, 1, self.buffer(), before, status=status)
        self.memories += [seen(), comm.sendrecv(self.own.random(), after, 2, source=before)]
        sends = [comm.Isend(self.buffer(), after, 3), *(comm.isend(n, after, n) for n in (4, 5))]
        self.memories += [comm.Probe(before, status=status), seen()]
        comm.Recv(self.buffer(), before, 3, status)
        self.memories += [seen(), comm.mprobe(before, 5).recv(), comm.recv(None, before, 4, status)]
        self.memories += [seen(), comm.Recv(None, MPI.PROC_NULL, status=status), seen()]
        self.memories += [comm.recv(source=MPI.PROC_NULL)]
        MPI.Request.Waitall(sends)
        return "messages"

    def overlap(self):
        """One rank waits for a nonblocking call that the others carry into a blocking one."""
        comm = self.comm
        request = comm.Iallgather(self.filled(self.count), self.filled(self.count * comm.size))
        if comm.rank == self.root:
            request.Wait()
        comm.Barrier()
        request.Wait()
        return "overlap"


def main(first, last):
    world = checked()
    calls_on_the_engine = world._checker.group._engine
    for seed in range(first, last):
        # Every third program finds no group left for the communicators that it makes.
        taken = [world.Dup() for _ in range(_groups.MOST_GROUPS)] if seed % 3 == 2 else []
        expected, found = (Program(comm, seed).run() for comm in (MPI.COMM_WORLD, world))
        for step, (want, got) in enumerate(zip(expected, found, strict=True)):
            assert got == want, f"seed {seed}, step {step}: {want[0]}"
        for comm in taken:
            comm.Free()
    assert calls_on_the_engine.issued > last - first
    print("<finished>")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
