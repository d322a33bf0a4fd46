"""Dtypes, devices, layouts and sizes."""

import math

import numpy as np
from simulated_gpu import devices


class Size(tuple):
    def numel(self):
        return math.prod(self)


class layout:
    def __repr__(self):
        return "torch.strided"


class dtype:
    def __init__(self, name):
        self._name = name
        self._storage = np.dtype("uint16" if name == "bfloat16" else name)
        self.itemsize = self._storage.itemsize
        self.is_complex = self._storage.kind == "c"

    def __repr__(self):
        return f"torch.{self._name}"


class device:
    def __init__(self, type, index=None):
        if isinstance(type, int):
            type, index = "cuda", type
        self.type, _, suffix = str(type).partition(":")
        self.index = int(suffix) if suffix else index
        if self.type not in ("cpu", "cuda"):
            raise RuntimeError(f"the double has no device type {self.type!r}")

    def __str__(self):
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self):
        return f"device({str(self)!r})"

    def __eq__(self, other):
        return isinstance(other, device) and str(self) == str(other)

    def __hash__(self):
        return hash(str(self))


def cuda_index(where):
    """The GPU that `where` means; one that names none means the current one."""
    where = device("cuda" if where is None else where)
    if where.type != "cuda":
        raise ValueError(f"expected a cuda device, not {where}")
    return devices.current() if where.index is None else devices.checked(where.index)


strided = layout()
DTYPES = {
    name: dtype(name)
    for name in [
        "bool",
        "int8",
        "uint8",
        "int16",
        "uint16",
        "int32",
        "uint32",
        "int64",
        "uint64",
        "float16",
        "bfloat16",
        "float32",
        "float64",
        "complex64",
        "complex128",
    ]
}
