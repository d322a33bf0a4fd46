"""Just enough of torch to stand for a CUDA tensor. It shares devices with the CuPy double."""

from types import SimpleNamespace as _Namespace

from . import autograd, cuda
from ._tensor import Tensor, empty, from_numpy
from ._types import DTYPES as _DTYPES
from ._types import Size, device, dtype, layout, strided
from .autograd import enable_grad, inference_mode, is_grad_enabled, no_grad

__version__ = "2.11.0+double"
__all__ = [
    "Size",
    "Tensor",
    "autograd",
    "cuda",
    "device",
    "dtype",
    "empty",
    "enable_grad",
    "from_numpy",
    "inference_mode",
    "is_grad_enabled",
    "layout",
    "no_grad",
    "strided",
]

backends = _Namespace(cuda=_Namespace(is_built=lambda: True))
nn = _Namespace(Parameter=type("Parameter", (Tensor,), {}))
_C = _Namespace(
    _cuda_getCurrentRawStream=lambda index: cuda.current_stream(index).cuda_stream,
    _increment_version=autograd.graph.increment_version,
)
globals().update(_DTYPES)
