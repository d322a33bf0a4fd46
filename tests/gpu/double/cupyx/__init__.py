"""The double of cupyx."""

import cupy as _cupy
import numpy as _np


def empty_pinned(shape, dtype=float, order="C"):
    size = int(_np.prod(shape)) * _np.dtype(dtype).itemsize
    return _np.ndarray(shape, dtype, _cupy.cuda.alloc_pinned_memory(size), order=order)
