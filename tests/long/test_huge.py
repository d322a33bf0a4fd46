"""Counts and offsets past 2^31, on two ranks."""

import numpy as np
import pytest

pytestmark = pytest.mark.mpi(min_size=2)

PERIOD = 251  # a prime, so that a shift by any power of two shows
ROWS = 2**31 // PERIOD + 5
RAMP = np.arange(PERIOD, dtype=np.uint8)


def huge(offset, rows=ROWS):
    array = np.empty((rows, PERIOD), np.uint8)
    array[:] = RAMP + np.uint8(offset)
    return array


def repeats(array, row):
    return all((array[at : at + 2**16] == row).all() for at in range(0, len(array), 2**16))


@pytest.mark.parametrize("call", ["allreduce", "reduce", "scan", "broadcast"])
def test_in_place(world, call):
    x = huge(world.rank)
    getattr(world, call)(x, out=x)
    is_summed = {"allreduce": True, "reduce": world.rank == 0, "scan": world.rank == 1}.get(call)
    own = RAMP + np.uint8(0 if call == "broadcast" else world.rank)
    assert repeats(x, RAMP + RAMP + 1 if is_summed else own)


@pytest.mark.parametrize("call", ["allgather", "gather", "allgatherv", "gatherv"])
def test_gathers(world, call):
    result = getattr(world, call)(huge(world.rank))
    if call.startswith("all") or world.rank == 0:
        pieces = result.reshape(2, ROWS, PERIOD)
        assert all(repeats(pieces[rank], RAMP + np.uint8(rank)) for rank in (0, 1))


@pytest.mark.parametrize("call", ["alltoall", "reduce_scatter", "scatter", "scatterv", "alltoallv"])
def test_pieces_by_rank(world, call):
    rank = world.rank
    x = np.empty((2, ROWS, PERIOD), np.uint8)
    for peer in (0, 1):
        x[peer] = RAMP + np.uint8(rank + 2 * peer)
    if call.startswith("alltoall"):
        argument = x if call == "alltoall" else list(x)
        getattr(world, call)(argument, out=argument)
        assert all(repeats(x[peer], RAMP + np.uint8(peer + 2 * rank)) for peer in (0, 1))
        return
    result = getattr(world, call)(x.reshape(-1, PERIOD) if call == "scatterv" else x, out=x[rank])
    of_root = RAMP + np.uint8(2 * rank)
    assert repeats(result, of_root + of_root + 1 if call == "reduce_scatter" else of_root)


def test_a_message_and_a_broadcast_to_ranks_that_pass_nothing(world):
    if world.rank == 0:
        x = huge(3)
        world.send(x, 1)
        world.broadcast(x, out=x)
    else:
        for receive in (lambda: world.recv(0), world.broadcast):
            received = receive()
            assert received.shape == (ROWS, PERIOD)
            assert repeats(received, RAMP + 3)
