"""The double's controls, which real CuPy lacks."""

from simulated_gpu.control import *  # noqa: F403
