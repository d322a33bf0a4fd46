"""One rank's floating-point mode changes no bits, whichever thread folds."""

import platform

import pytest
from faults import check

SCRIPT = """
import ctypes, platform, threading
import numpy as np
from mpi4py import MPI
import mpicoll

libm, mode = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 16)()
# The word of fenv_t, and its bits for flushing subnormals and rounding towards zero.
word, bits = {"x86_64": (7, 0xE040), "aarch64": (0, 7 << 22)}[platform.machine()]
rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size

def values(dtype, length):
    info, random = np.finfo(dtype), np.random.default_rng(rank)
    x = random.random((size, length)).astype(dtype)
    x[:, ::2] *= info.smallest_normal / 4
    return x

calls = [
    (call, op, values(dtype, length))
    for call in ("allreduce", "reduce", "scan", "reduce_scatter")
    for op in ("sum", "mean", "min")
    for dtype in ("f2", "f4", "c16")
    for length in (6, 9000)
]

def results(group):
    for call, op, x in calls:
        yield np.asarray(getattr(group, call)(x, op=op)).tobytes()
        # This thread does not poll, so the library's own has to.
        has_ended, work = threading.Event(), getattr(group, "i" + call)(x, op=op)
        work.add_done_callback(lambda _: has_ended.set())
        has_ended.wait()
        yield np.asarray(work.wait()).tobytes()
    yield [x.tobytes() for x in group.allreduce_many([x for *_, x in calls[:6]])]

def flip():
    libm.fegetenv(mode)
    mode[word] ^= bits * (rank % 2)
    libm.fesetenv(mode)

tiny = np.array([1], "u4").view("f4")
flip()  # before init, so that the library's threads inherit it
world = mpicoll.init()
odd = list(results(world))
assert (tiny + tiny).view("u4")[0] == (0 if rank % 2 else 2), "the rank's own mode is kept"
flip()
assert odd == list(results(world))
assert odd[0:-1:2] == odd[1::2]
assert len(set(world.allgather_object(odd[0]))) == 1
"""


@pytest.mark.skipif(platform.machine() not in ("x86_64", "aarch64"), reason="sets the mode's bits")
@pytest.mark.parametrize("ranks", [2, (2, 1)], ids=str)
def test_flushing_and_rounding_on_one_rank_change_no_bits(ranks):
    check(SCRIPT, ranks=ranks)
