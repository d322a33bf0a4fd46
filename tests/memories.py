"""Where the suite's arrays live. TEST_ARRAYS lists kinds that the ranks take in turn.

The kinds are numpy, torch-cpu, and on a GPU cupy and torch.
"""

import functools
import importlib
import importlib.util
import os
import types

import numpy as np
from reference import BFLOAT16, REDUCIBLE

KINDS = os.environ.get("TEST_ARRAYS", "numpy").split(",")
USES_GPU = not set(KINDS) <= {"numpy", "torch-cpu"}


@functools.cache
def own_kind():
    from mpi4py import MPI

    return KINDS[MPI.COMM_WORLD.rank % len(KINDS)]


def kind_for(dtype):
    """CuPy computes with no bfloat16 and no records."""
    kind = own_kind()
    if kind == "numpy" or dtype.newbyteorder("=") not in REDUCIBLE:
        return "numpy"
    if dtype == BFLOAT16 and kind != "torch-cpu":
        return "torch" if importlib.util.find_spec("torch") else "numpy"
    return kind


def select_device(group):
    """Puts each library on a stream of its own that nothing else waits for."""
    if USES_GPU:
        cupy = importlib.import_module("cupy")
        cupy.cuda.Device(group.device).use()
        streams = [cupy.cuda.Stream(non_blocking=True).use()]
        if importlib.util.find_spec("torch"):
            torch = importlib.import_module("torch")
            streams.append(torch.cuda.stream(torch.cuda.Stream()))
            streams[-1].__enter__()
        return streams
    return []


class Memory:
    """Bytes of one kind, and views of them. On a GPU they are still to be written, by a kernel."""

    def __init__(self, host_bytes, kind):
        self._kind = kind
        if kind == "numpy":
            self._bytes = host_bytes
        elif kind == "cupy":
            self._bytes = importlib.import_module("cupy").asarray(host_bytes).copy()
        else:
            torch = importlib.import_module("torch")
            doubled = np.repeat(np.append(host_bytes, np.zeros(16 - host_bytes.size % 16, "u1")), 2)
            device = "cuda" if kind == "torch" else "cpu"
            self._bytes = torch.from_numpy(doubled).to(device)[::2].contiguous()
        self._length = host_bytes.size

    def view(self, shape, dtype, offset, strides=None):
        if self._kind == "numpy":
            return np.ndarray(shape, dtype, self._bytes, offset, strides)
        strides = tuple(np.empty(shape, dtype).strides if strides is None else strides)
        if self._kind.startswith("torch"):
            typed = self._bytes.view(getattr(importlib.import_module("torch"), dtype.name))
            steps = [stride // dtype.itemsize for stride in strides]
            return typed.as_strided(shape, steps, offset // dtype.itemsize)
        if offset % dtype.itemsize:
            interface = {"shape": shape, "typestr": dtype.str, "strides": strides, "version": 3}
            interface["data"] = (self._bytes.data.ptr + offset, False)
            return types.SimpleNamespace(
                __cuda_array_interface__=interface,
                fetch=lambda: np.ndarray(shape, dtype, self.fetch(), offset, strides),
            )
        return importlib.import_module("cupy").ndarray(
            shape, dtype, self._bytes.data + offset, strides
        )

    def fetch(self):
        return np.array(fetch(self._bytes)[: self._length])


def place(values):
    values = np.array(values, order="C")
    if (kind := kind_for(values.dtype)) == "numpy":
        return values
    return Memory(values.reshape(-1).view("u1"), kind).view(values.shape, values.dtype, 0)


def fetch(array):
    """Reads on the current stream, so a result that is not ready comes back wrong."""
    library = type(array).__module__.partition(".")[0]
    if library == "cupy":
        return array.get()
    if library == "torch":
        torch = importlib.import_module("torch")
        if array.dtype == torch.bfloat16:
            return array.view(torch.int16).cpu().numpy().view(BFLOAT16)
        return array.cpu().numpy()
    if isinstance(array, types.SimpleNamespace):
        return array.fetch()
    assert isinstance(array, np.ndarray), type(array)
    return array


def kind_of(array):
    library = type(array).__module__.partition(".")[0]
    if library == "torch" and not array.is_cuda:
        return "torch-cpu"
    return "cupy" if library == "types" else library
