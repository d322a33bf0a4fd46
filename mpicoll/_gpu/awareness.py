"""Whether MPI takes device pointers. One that does not would crash, so it is never tried."""

from __future__ import annotations

import ctypes

from mpicoll import _settings as settings

_MPIX_GPU_SUPPORT_CUDA = 0


def is_cuda_aware() -> bool:
    if (stated := settings.cuda_aware_mpi()) is not None:
        return stated
    from mpi4py import MPI  # which starts MPI, and a Dummy does without

    # The extension module resolves the symbols of the MPI library that it is linked with.
    library = ctypes.CDLL(MPI.__file__)
    vendor, version = MPI.get_vendor()
    # Before 5, Open MPI says only how it was built, not whether it works here.
    if vendor == "Open MPI" and version >= (5,) and hasattr(library, "MPIX_Query_cuda_support"):
        return bool(library.MPIX_Query_cuda_support() == 1)
    if vendor == "MPICH" and version >= (4,) and hasattr(library, "MPIX_GPU_query_support"):
        supported = ctypes.c_int(0)
        failed = library.MPIX_GPU_query_support(_MPIX_GPU_SUPPORT_CUDA, ctypes.byref(supported))
        return not failed and supported.value == 1
    return False
