"""Measures the host's time for one GPU allreduce, with no GPU. Needs real CuPy:

    mpicoll run -n 2 tests/gpu/host_cost.py

The arrays, the NCCL binding and cupyx.distributed are CuPy's own. Under them is a libnccl that
returns at once, and CUDA's runtime is a few Python functions that do nothing. So this is the cost
of mpicoll and of the ranks' meeting: CUDA's and NCCL's own come on top. With torch installed too,
it also measures torch's own tensors, on the simulated device of tests/pytorch.
"""

import importlib.util
import itertools
import runpy
import statistics
import sys
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
load = runpy.run_path(str(HERE / "standin/build.py"))["load"]
load()

import cupy  # noqa: E402
import cupyx.distributed  # noqa: E402
from cupy.cuda import nccl  # noqa: E402

import mpicoll  # noqa: E402

CALLS, SAMPLES, LENGTH = 1000, 9, 256
addresses = itertools.count(1 << 40, 1 << 12)


class Handle:
    """A stream or an event."""

    def __init__(self, **_):
        self.ptr = next(addresses)

    def use(self):
        pass


def stand_in_for_cuda(rank):
    cuda, runtime, stream = cupy.cuda, cupy.cuda.runtime, Handle()
    cuda.set_allocator(
        lambda size: cuda.MemoryPointer(cuda.UnownedMemory(next(addresses), size, None, 0), 0)
    )
    cupy.zeros = cupy.empty
    cuda.Stream = cuda.Event = Handle
    cuda.get_current_stream = cuda.stream.get_current_stream = lambda device=-1: stream
    runtime.getDevice = runtime.streamQuery = runtime.eventQuery = lambda _=None: 0
    runtime.streamIsCapturing = lambda _: False
    runtime.setDevice = runtime.eventRecord = runtime.streamWaitEvent = lambda _, __=None: None
    runtime.memcpyAsync = lambda *_: None
    runtime.getDeviceCount = lambda: 1
    runtime.deviceGetPCIBusId = lambda _: str(rank)
    load("libcuda.so.1")


def cuda_tensors():
    sys.path += [str(HERE / "double"), str(HERE.parent / "pytorch")]
    importlib.import_module("simulated_cuda")
    torch, stream = importlib.import_module("torch"), Handle()
    torch._C._cuda_getCurrentRawStream = lambda _: stream.ptr
    return [torch.empty(LENGTH, device="cuda") for _ in range(2)]


def ways_to_call(world, kind, x, out):
    return {
        f"{kind}: allreduce(x, out=out)": lambda: world.allreduce(x, out=out),
        f"{kind}: iallreduce(x, out=out).wait()": lambda: world.iallreduce(x, out=out).wait(),
        f"{kind}: iallreduce(x, out=out).wait_stream()": (
            lambda: world.iallreduce(x, out=out).wait_stream()
        ),
    }


def main():
    world = mpicoll.init()
    stand_in_for_cuda(world.rank)
    world.connect()
    assert world.gpu_transport == "nccl"
    backend = cupyx.distributed.init_process_group(world.size, world.rank, use_mpi=True)
    x, out = cupy.empty(LENGTH, "f4"), cupy.empty(LENGTH, "f4")
    raw = (x.data.ptr, out.data.ptr, x.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, 0)
    rows, other_rows = (cupy.empty((world.size, LENGTH), "f4") for _ in range(2))
    contestants = {
        "raw binding": lambda: backend._comm.allReduce(*raw),
        "cupyx.distributed": lambda: backend.all_reduce(x, out),
        "cupy.empty": lambda: cupy.empty(LENGTH, "f4"),
        "CuPy: allreduce(x)": lambda: world.allreduce(x),
        **ways_to_call(world, "CuPy", x, out),
        "CuPy: alltoall(x, out=out), which Python adapts": lambda: world.alltoall(
            rows, out=other_rows
        ),
    }
    if importlib.util.find_spec("torch"):
        contestants |= ways_to_call(world, "torch", *cuda_tensors())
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
            print(f"{name:48}{statistics.median(samples) / CALLS * 1e6:7.2f} us")


if __name__ == "__main__":
    main()
