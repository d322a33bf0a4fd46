import os
import warnings

import numpy as np
import pytest
import reference
import scenarios
from memories import USES_GPU, fetch, place
from reference import BFLOAT16, REDUCIBLE, REDUCTIONS, assert_same
from scenarios import Scenario

pytestmark = pytest.mark.mpi

# One that rides with the signature, and one that does not.
LENGTHS = (5, 9001)


@pytest.fixture(autouse=True, scope="module")
def chosen_kernels():
    if name := os.environ.get("TEST_KERNELS"):
        from mpicoll._engine import _native

        assert _native.select_kernels(name) == name


@pytest.mark.parametrize("dtype", REDUCIBLE, ids=str)
def test_every_op_of_every_dtype(world, dtype):
    for seed, op in enumerate(reference.ops_for(dtype)):
        for call in REDUCTIONS:
            for length in LENGTHS:
                scenarios.run(world, Scenario(call, dtype, (length,), op, seed % world.size, seed))


@pytest.mark.parametrize("dtype", reference.FLOATS, ids=str)
@pytest.mark.parametrize("op", ["min", "max"])
def test_nan_survives_from_any_rank(world, dtype, op):
    for length in LENGTHS:
        x = np.full(length, world.rank, dtype)
        x[world.rank % 4] = np.nan
        result = fetch(world.allreduce(place(x), op=op)).astype(complex)
        assert np.isnan(result).tolist() == [i < min(world.size, 4) for i in range(length)]
        assert result[-1] == (0 if op == "min" else world.size - 1)


@pytest.mark.parametrize("dtype", reference.FLOATS, ids=str)
@pytest.mark.parametrize("op", ["sum", "prod", "mean", "max"])
def test_allreduce_gives_all_ranks_the_same_bits(world, dtype, op):
    for length in (61, 9001):
        inputs = [np.random.default_rng(r).uniform(0.5, 2, (2, length)) for r in range(world.size)]
        inputs = [(x[0] + 1j * x[1] if dtype.kind == "c" else x[0]).astype(dtype) for x in inputs]
        wanted = reference.fold(inputs, op).astype(complex)
        x = inputs[world.rank]
        x[-2:] = (np.nan, 0.0) if world.rank % 2 else (-np.nan, -0.0)
        x = place(x)
        result = fetch(world.allreduce(x, op=op, out=x if world.rank % 2 else None))
        assert set(world.allgather_object(result.tobytes())) == {result.tobytes()}
        tolerance = {2: 1e-2, 4: 1e-5, 8: 1e-5, 16: 1e-13}[dtype.itemsize]
        if USES_GPU and dtype.itemsize == 2:  # NCCL rounds to 16 bits at each rank
            tolerance *= world.size
        np.testing.assert_allclose(result[:-2].astype(complex), wanted[:-2], rtol=tolerance)


@pytest.mark.parametrize("length", [1, 2, 9])
def test_nans_of_either_sign_give_all_ranks_the_same_bits(world, length):
    result = world.allreduce(np.full(length, np.nan if world.rank % 2 else -np.nan))
    assert set(world.allgather_object(result.tobytes())) == {result.tobytes()}


@pytest.mark.parametrize("length", LENGTHS)
def test_halves_accumulate_in_float32_on_the_host(world, length):
    # In 16 bits, the first sum overflows and the second loses every 1.
    large = np.full(length, 60000, np.float16)
    assert_same(world.allreduce(large, op="mean"), large)
    x = np.full(length, 256 if world.rank == 0 else 1, BFLOAT16)
    assert_same(world.allreduce(x), np.full(length, 255 + world.size, BFLOAT16))


@pytest.mark.parametrize("dtype", [np.dtype("f2"), BFLOAT16], ids=str)
def test_every_half_rounds_as_numpy_does(world, dtype):
    every = np.arange(1 << 16, dtype=np.uint16)
    shuffled = np.random.default_rng(0).permutation(every).view(dtype)
    for op, neutral in (("sum", 0), ("prod", 1)):
        inputs = [every.view(dtype), shuffled, *[np.full(1 << 16, neutral, dtype)] * world.size]
        wanted = reference.fold(inputs[: world.size], op)
        assert_same(fetch(world.allreduce(place(inputs[world.rank]), op=op)), wanted)


@pytest.mark.parametrize("length", LENGTHS)
def test_integers_wrap(world, length):
    result = fetch(world.allreduce(place(np.full(length, 127, np.int8))))
    assert_same(result, np.full(length, 127 * world.size).astype(np.int8))


@pytest.mark.parametrize("length", LENGTHS)
def test_overflow_is_a_result_whatever_numpy_is_told(world, length):
    x = place(np.full(length, 3e38, np.float32))
    with np.errstate(all="raise"), warnings.catch_warnings():
        warnings.simplefilter("error")
        result = fetch(world.allreduce(x))
    assert (result == (np.inf if world.size > 1 else np.float32(3e38))).all()


def test_avg_is_mean(world):
    x = place(np.array([float(world.rank)]))
    result = world.allreduce(x, op="avg" if world.rank % 2 else "mean")
    assert fetch(result).tolist() == [(world.size - 1) / 2]


def test_more_distinct_lengths_than_the_meeting_keeps_requests_for(world):
    for length in [*range(1, 300), 1, 2]:
        assert (world.allreduce(np.arange(length)) == world.size * np.arange(length)).all()
