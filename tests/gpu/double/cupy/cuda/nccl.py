"""cupy.cuda.nccl: absent, the double's binding, or real CuPy's over the stand-in library."""

import warnings as _warnings

from simulated_gpu.settings import settings as _settings

available = _settings.nccl

if not available:
    _warnings.warn("nccl library could not be loaded.", stacklevel=2)
elif _settings.binding == "real":
    from simulated_gpu.nccl import abi as _abi

    _abi.attach()
    from cupy_backends.cuda.libs.nccl import *  # noqa: F403
else:
    from ._nccl_binding import *  # noqa: F403
