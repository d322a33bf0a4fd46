"""Reductions and the matrix product, as methods of the array, and `arange`."""

import numpy as np
from simulated_gpu import operations

from ._array import ndarray
from ._routines import asarray
from ._ufuncs import _operands
from .cuda import get_current_stream


def arange(start, stop=None, step=1, dtype=None):
    return asarray(np.arange(start, stop, step, dtype))


def _apply(function, arrays, out=None, **options):
    if out is not None:
        raise ValueError("the double's reductions take no `out`")
    reads, views, _ = _operands(arrays)
    # Device memory cannot be read yet, so zeros give the result's shape and type.
    sample = function(*(np.zeros(view.shape, view.dtype) for view in views), **options)
    result = ndarray(sample.shape, sample.dtype)
    target = result._region

    def compute():
        np.copyto(target.view, function(*views, **options))

    operations.launch(function.__name__, compute, reads, target, get_current_stream().ptr)
    return result


def _sum(self, axis=None, dtype=None, out=None, keepdims=False):
    return _apply(np.sum, [self], out, axis=axis, dtype=dtype, keepdims=keepdims)


def _any(self, axis=None, out=None, keepdims=False):
    return _apply(np.any, [self], out, axis=axis, keepdims=keepdims)


def _argmin(self, axis=None, out=None, dtype=None, keepdims=False):
    indices = _apply(np.argmin, [self], out, axis=axis, keepdims=keepdims)
    return indices.astype(dtype or indices.dtype, copy=False)


ndarray.sum, ndarray.any, ndarray.argmin = _sum, _any, _argmin
ndarray.__matmul__ = lambda self, other: _apply(np.matmul, [self, other])
ndarray.__float__ = lambda self: float(self.get())
