"""cupy.cuda.driver."""

from simulated_gpu import devices as _devices


def ctxGetCurrent():
    return _devices.context()
