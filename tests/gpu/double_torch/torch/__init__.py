"""Just enough of torch to stand for a CUDA tensor. It shares devices with the CuPy double."""

from types import SimpleNamespace as _Namespace

from . import cuda
from ._tensor import Tensor, empty, from_numpy
from ._types import DTYPES as _DTYPES
from ._types import Size, device, dtype, layout, strided

__version__ = "2.11.0+double"
__all__ = ["Size", "Tensor", "cuda", "device", "dtype", "empty", "from_numpy", "layout", "strided"]

backends = _Namespace(cuda=_Namespace(is_built=lambda: True))
globals().update(_DTYPES)
