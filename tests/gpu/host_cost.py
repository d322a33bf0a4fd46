"""Measures the host's time for one GPU allreduce, with no GPU. Needs real CuPy:

    mpicoll run -n 2 tests/gpu/host_cost.py

The binding and cupyx.distributed are CuPy's own. Under them is a libnccl that returns at once, and
beside them are stand-ins for arrays and for the CUDA runtime that cost next to nothing. So this is
the cost of the Python and of the ranks' meeting: CUDA's and NCCL's own come on top.
"""

import itertools
import runpy
import statistics
import time
import types
from pathlib import Path

import numpy as np

runpy.run_path(str(Path(__file__).parent / "standin/build.py"))["load"]()

import cupy  # noqa: E402
import cupyx.distributed  # noqa: E402
from cupy.cuda import nccl  # noqa: E402

import mpicoll  # noqa: E402

CALLS, SAMPLES = 1000, 9
addresses = itertools.count(1 << 40, 1 << 30)


class Array:
    def __init__(self, shape, dtype):
        like = np.empty(shape, dtype)
        self.shape, self.strides, self.dtype = like.shape, like.strides, like.dtype
        self.size, self.nbytes, self.flags = like.size, like.nbytes, like.flags
        self.data = types.SimpleNamespace(ptr=next(addresses), device_id=0)
        self.device = types.SimpleNamespace(id=0)


class Handle:
    """A stream or an event."""

    ptr, done = 0, True

    def __init__(self, **_):
        pass

    def use(self):
        pass


def stand_in_for_cuda(rank):
    stream = Handle()
    cupy.ndarray = cupy.zeros = cupy.empty = Array
    cupy.cuda.Stream = cupy.cuda.Event = Handle
    cupy.cuda.get_current_stream = cupy.cuda.stream.get_current_stream = lambda device=-1: stream
    runtime = cupy.cuda.runtime
    runtime.getDevice = runtime.streamQuery = int  # a C function that gives 0
    runtime.eventQuery = int
    runtime.setDevice = runtime.eventRecord = runtime.streamWaitEvent = lambda *_: None
    runtime.getDeviceCount = lambda: 1
    runtime.deviceGetPCIBusId = lambda _: str(rank)


def main():
    world = mpicoll.init()
    stand_in_for_cuda(world.rank)
    world.connect()
    assert world.gpu_transport == "nccl"
    backend = cupyx.distributed.init_process_group(world.size, world.rank, use_mpi=True)
    x, out = Array(256, "f4"), Array(256, "f4")
    raw = (x.data.ptr, out.data.ptr, x.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, 0)
    contestants = {
        "raw binding": lambda: backend._comm.allReduce(*raw),
        "cupyx.distributed": lambda: backend.all_reduce(x, out),
        "allreduce(x, out=out)": lambda: world.allreduce(x, out=out),
        "allreduce(x)": lambda: world.allreduce(x),
        "iallreduce(x, out=out).wait()": lambda: world.iallreduce(x, out=out).wait(),
    }
    seconds = {name: [] for name in contestants}
    for _ in range(SAMPLES):
        for name, call in contestants.items():
            world.barrier()
            start = time.perf_counter()
            for _ in range(CALLS):
                call()
            seconds[name].append(time.perf_counter() - start)
    if world.rank == 0:
        print(f"CuPy {cupy.__version__}, {world.size} ranks meeting over {world.transport}")
        for name, samples in seconds.items():
            print(f"{name:32}{statistics.median(samples) / CALLS * 1e6:7.2f} us")


if __name__ == "__main__":
    main()
