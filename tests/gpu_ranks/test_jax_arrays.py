"""JAX's arrays, which are immutable and may still be being computed.

Each case also runs on a lookalike made of CuPy, which is all that the double can run.
"""

import cupy
import pytest
from gpu_fixtures import double, late

pytestmark = pytest.mark.mpi

SIDE, STEPS = 2048, 50


class Lookalike:
    """As in JAX: the interface is version 2 and read-only, and only DLPack orders a stream."""

    def __init__(self, value):
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._array = self._on_own_stream(late, value)
        interface = self._array.__cuda_array_interface__
        self.__cuda_array_interface__ = {
            "shape": interface["shape"],
            "typestr": interface["typestr"],
            "data": (self._array.data.ptr, True),
            "version": 2,
        }
        self.__dlpack_device__ = self._array.__dlpack_device__

    def __dlpack__(self, **options):
        return self._on_own_stream(self._array.__dlpack__, **options)

    def block_until_ready(self):
        self._stream.synchronize()

    def _on_own_stream(self, function, *arguments, **options):
        previous = cupy.cuda.get_current_stream()
        self._stream.use()
        try:
            return function(*arguments, **options)
        finally:
            previous.use()


def computed_by(jax, device):
    # Products are slower than their dispatch, and no step's buffer holds the final value.
    step = jax.jit(lambda x, identity: jax.numpy.matmul(x, identity, precision="highest") + 1)

    def make(value):
        with jax.default_device(device):
            x = jax.numpy.full((SIDE, SIDE), value - STEPS, "float32")
            identity = jax.numpy.eye(SIDE, dtype="float32")
            for _ in range(STEPS):
                x = step(x, identity)
        return x

    return make


@pytest.fixture(params=["lookalike", "real_jax"])
def pending(request, world):
    """Makes an array of a value, which kernels on the library's own stream have yet to write."""
    if request.param == "lookalike":
        return Lookalike
    if double:
        pytest.skip("JAX needs a real GPU")
    jax = pytest.importorskip("jax")
    return computed_by(jax, jax.local_devices(backend="gpu")[world.device])


@pytest.mark.parametrize("blocking", [True, False])
def test_an_input_is_read_only_once_it_is_written(world, pending, blocking):
    # The first turn connects and compiles, which gives the array time to be written.
    for turn in range(1, 4):
        x = pending(world.rank + turn)
        result = world.allreduce(x) if blocking else world.iallreduce(x).wait()
        assert isinstance(result, cupy.ndarray)
        assert (result.get() == sum(range(world.size)) + turn * world.size).all()


def test_an_immutable_array_is_no_out(world, pending):
    x, out = pending(1), pending(2)
    with pytest.raises(ValueError, match="read-only"):
        world.allreduce(x, out=out)
    for array in (x, out):
        array.block_until_ready()
