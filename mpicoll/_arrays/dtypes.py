"""Element types and reduction ops, named alike on every rank."""

from __future__ import annotations

import enum
import importlib
import pickle
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from hashlib import blake2b
from math import prod
from typing import Any

import numpy as np

from mpicoll._engine import _native

# The engine numbers both in these orders.
OPS = ("sum", "prod", "min", "max", "mean", "and", "or", "xor")
REDUCIBLE = (
    *("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
)

OP_CODES = {**{op: code for code, op in enumerate(OPS)}, "avg": OPS.index("mean")}
_LONGEST_DTYPE = _native.LONGEST_NOTE - 1024  # the rest is for the shape
_BITWISE = frozenset({"and", "or", "xor"})
# They give the rank that has the value which the other op gives.
RANK_OPS = {"argmin": "min", "argmax": "max"}
_NAMES = ", ".join((*OPS, *RANK_OPS))
# These would take a second array as where to start, or as an axis.
_OF_ONE_ARRAY = (
    sum,
    np.sum,
    np.prod,
    np.min,
    np.max,
    np.amin,
    np.amax,
    np.mean,
    np.argmin,
    np.argmax,
)

# NumPy has no bfloat16. This stands for torch's, and for ml_dtypes' if that is absent.
BFLOAT16_BITS = np.dtype([("bfloat16", np.uint16)])


class Origin(enum.IntEnum):
    """The kind of object that a caller passed, which is the kind that it gets back."""

    NUMPY = 0
    SCALAR = 1
    CUPY = 2
    TORCH = 3  # on a GPU
    CPU_TENSOR = 4  # as the engine numbers it
    PYTHON_INTS = 5  # only told to the engine, of a reduction whose input held some


def digest(text: str) -> int:
    """64 bits that, unlike `hash`, are the same in every process."""
    data = text.encode(errors="backslashreplace")
    return int.from_bytes(blake2b(data, digest_size=8).digest(), "little")


@dataclass(frozen=True, eq=False, slots=True)
class Element:
    """A dtype, apart from its byte order."""

    name: str
    dtype: np.dtype[Any]  # in native byte order
    key: int
    code: int  # index in REDUCIBLE, or -1
    ops: frozenset[str]
    pickled: bytes  # the dtype, for a rank that may lack ml_dtypes
    has_gaps: bool  # bytes that belong to no field, as in a view of some of a record's fields
    family: str  # the name, but for the widths of strings

    @property
    def has_strings(self) -> bool:
        return self.family != self.name


@dataclass(frozen=True, eq=False, slots=True)
class Spec:
    """The dtype and shape that ranks compare."""

    element: Element
    shape: tuple[int, ...]
    nbytes: int
    key: int

    def __str__(self) -> str:
        return f"{self.element.name} {self.shape}"


@lru_cache(maxsize=256)
def element_of(dtype: np.dtype[Any]) -> Element:
    if dtype.hasobject:
        raise TypeError(
            f"dtype {dtype} holds Python objects, not fixed-size values. Convert the array, or use "
            "the _object calls, such as broadcast_object or allgather_object"
        )
    native = dtype if dtype.isbuiltin else dtype.newbyteorder("=")
    if native == BFLOAT16_BITS:
        name = "bfloat16"
    elif native.names is None or native.fields is None:
        name = str(native)
    else:
        # Leaves out what does not change the bytes: np.record, the aligned flag.
        fields = [(n, element_of(native[n].base).name, native[n].shape) for n in native.names]
        offsets = [native.fields[n][1] for n in native.names]
        listed = ", ".join(
            f"{field}: {kind}{shape or ''} at {offset}"
            for (field, kind, shape), offset in zip(fields, offsets, strict=True)
        )
        name = f"record[{listed}; {native.itemsize} bytes]"
    code = REDUCIBLE.index(name) if name in REDUCIBLE else -1
    pickled = pickle.dumps(BFLOAT16_BITS if name == "bfloat16" else native)
    if len(pickled) > _LONGEST_DTYPE:
        raise ValueError(
            f"the dtype takes {len(pickled)} bytes to describe, and the limit is {_LONGEST_DTYPE}. "
            "Pass a view of the array's bytes, or use the _object calls"
        )
    key, family = code + 1 or digest(name), _family(native) or name
    return Element(name, native, key, code, _ops_for(name), pickled, _has_gaps(native), family)


def _has_gaps(dtype: np.dtype[Any]) -> bool:
    if dtype.fields is None:
        return False
    reach = 0
    for field, offset, *_ in sorted(dtype.fields.values(), key=lambda field: field[1]):
        if offset > reach or _has_gaps(field.base):
            return True
        reach = max(reach, offset + field.itemsize)
    return reach < dtype.itemsize


def _family(dtype: np.dtype[Any]) -> str | None:
    """None for a dtype with no strings in it."""
    if dtype.names is None:
        return dtype.kind if dtype.kind in "SU" else None
    if not any(_family(dtype[name].base) for name in dtype.names):
        return None
    return repr([(n, element_of(dtype[n].base).family, dtype[n].shape) for n in dtype.names])


@lru_cache(maxsize=256)
def numpy_dtype(element: Element) -> np.dtype[Any]:
    """The dtype of a new array of these elements."""
    if element.dtype == BFLOAT16_BITS:
        with suppress(ImportError):
            dtype: np.dtype[Any] = np.dtype(importlib.import_module("ml_dtypes").bfloat16)
            return dtype
    return element.dtype


def _ops_for(name: str) -> frozenset[str]:
    if name not in REDUCIBLE:
        return frozenset()
    if name == "bool":
        return frozenset(OPS) - {"sum", "mean"}
    return frozenset(OPS) - ({"mean"} if "int" in name else _BITWISE)


@lru_cache(maxsize=4096)
def spec_of(element: Element, shape: tuple[int, ...]) -> Spec:
    nbytes = element.dtype.itemsize * prod(shape)
    return Spec(element, shape, nbytes, _native.array_key(element.key, shape))


@lru_cache(maxsize=1024)
def write_note(spec: Spec, origin: Origin) -> bytes:
    """What a rank needs to allocate an array like this one."""
    return pickle.dumps((spec.element.pickled, spec.shape, int(origin)))


@lru_cache(maxsize=1024)
def read_note(note: bytes) -> tuple[Spec, Origin]:
    dtype, shape, origin = pickle.loads(note)
    return spec_of(element_of(pickle.loads(dtype)), shape), Origin(origin)


def name_of_op(function: object) -> str:
    """What ranks compare. It has no module, so that NumPy's `maximum` is torch's."""
    while isinstance(function, partial):
        function = function.func
    return f"{getattr(function, '__name__', type(function).__name__)}()"


def checked_function(op: object, remedy: str) -> str:
    """The name of a function of two values."""
    if not callable(op) or type(op).__module__ == "mpi4py.MPI":  # whose ops have no names
        raise TypeError(f"op must be {remedy}; got {op!r}")
    if any(op is function for function in _OF_ONE_ARRAY):
        raise TypeError(f"op must be {remedy}; got {name_of_op(op)}, which reduces one array")
    return name_of_op(op)


def checked_op(op: object, element: Element, *, finds_ranks: bool = False) -> str:
    """The op's canonical name, if it applies to the element type; and to the call."""
    if not isinstance(op, str):
        return checked_function(op, f"a string, one of {_NAMES}, or a function such as np.maximum")
    if op in element.ops:
        return op
    if op in RANK_OPS:
        if not finds_ranks:
            raise ValueError(f'op "{op}" is only for allreduce and reduce. Use one of those')
        checked_op(RANK_OPS[op], element)
        return op
    if op not in OP_CODES:
        raise ValueError(f"op must be one of {_NAMES}, or a function; got {op!r}")
    op = OPS[OP_CODES[op]]
    if op in element.ops:
        return op
    if not element.ops:
        raise TypeError(
            f"dtype {element.name} cannot be reduced. Cast it to one of {', '.join(REDUCIBLE)}; "
            "or pass a function as op"
        )
    if op == "sum":
        remedy = 'Use op="or" for "any", or cast to count: x.astype("int64")'
    elif op == "mean":
        remedy = 'Cast to a float first: x.astype("float64")'
    else:
        remedy = "It takes integers and bool; cast or view the array as one"
    raise TypeError(f'op "{op}" does not apply to dtype {element.name}. {remedy}')


@lru_cache(maxsize=256)
def _element_info(dtype: np.dtype[Any]) -> tuple[int, int, bytes, bool] | None:
    """For the engine. None unless an array of this dtype can be used as it lies."""
    element = element_of(dtype)
    info = element.code, element.key, element.pickled, element.has_gaps
    return info if dtype == element.dtype else None


@lru_cache(maxsize=256)
def _dtype_of(pickled: bytes | None) -> np.dtype[Any]:
    """For the engine, of what is not NumPy's own number. None stands for bfloat16."""
    return numpy_dtype(element_of(BFLOAT16_BITS if pickled is None else pickle.loads(pickled)))


_native.install(op_names=(*OPS, "avg", *RANK_OPS), element_info=_element_info, dtype_of=_dtype_of)
