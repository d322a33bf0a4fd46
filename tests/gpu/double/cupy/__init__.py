"""A strict double of the part of CuPy that mpicoll uses. What is not imitated is absent."""

from simulated_gpu.settings import CUPY_14 as _CUPY_14

from . import _double, cuda
from ._array import ndarray
from ._reductions import arange as arange
from ._routines import (
    asarray,
    ascontiguousarray,
    asfortranarray,
    asnumpy,
    concatenate,
    copyto,
    empty,
    from_dlpack,
    stack,
    take,
    zeros,
)
from ._ufuncs import (
    add,
    bitwise_and,
    bitwise_or,
    bitwise_xor,
    divide,
    isnan,
    logical_and,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    multiply,
    not_equal,
    where,
)

__version__ = "14.2.0" if _CUPY_14 else "13.6.0"
__all__ = [
    "_double", "add", "asarray", "ascontiguousarray", "asfortranarray", "asnumpy", "bitwise_and",
    "bitwise_or", "bitwise_xor", "concatenate", "copyto", "cuda", "divide", "empty", "from_dlpack",
    "isnan", "logical_and", "logical_or", "logical_xor", "maximum", "minimum", "multiply",
    "ndarray", "not_equal", "stack", "take", "where", "zeros",
]  # fmt: skip
