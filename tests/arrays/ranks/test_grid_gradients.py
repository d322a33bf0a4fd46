"""Autograd and a grid's calls."""

import pytest
import torch

pytestmark = pytest.mark.mpi


def weights(rank, shape):
    return torch.arange(float(torch.Size(shape).numel())).reshape(shape) * (rank + 1)


def test_gradients_pass_through_scatter_and_allgather(world):
    grid = world.grid((5, 4))
    whole = torch.ones(5, 4, 2, requires_grad=True)
    u = grid.scatter(whole if world.rank == 0 else None, halo=1)
    u.retain_grad()
    (grid.allgather(3 * u, halo=1) * weights(world.rank, (5, 4, 2))).sum().backward()
    total = 3 * sum(weights(rank, (5, 4, 2)) for rank in range(world.size))
    assert torch.equal(u.grad, torch.nn.functional.pad(total[grid.block], (0, 0, 1, 1, 1, 1)))
    assert torch.equal(whole.grad, total) if world.rank == 0 else whole.grad is None


@pytest.mark.mpi(min_size=2)
def test_gather_raises_in_backward(world):
    whole = world.grid(world.size).gather(torch.ones(1, requires_grad=True))
    if world.rank == 0:
        with pytest.raises(RuntimeError, match="Use allgather"):
            whole.sum().backward()


@pytest.mark.parametrize("is_view", [False, True])
def test_fill_halo_raises_in_backward(world, is_view):
    u = torch.ones(6, requires_grad=True) * 2
    world.grid(4 * world.size, periodic=True).fill_halo(u[:] if is_view else u)
    with pytest.raises(RuntimeError, match=r"backward\(\) through fill_halo"):
        u.sum().backward()


@pytest.mark.parametrize("step", [1, 2])
def test_fill_halo_bumps_the_version(world, step):
    u, weight = torch.ones(6 * step)[::step], torch.ones(6, requires_grad=True)
    loss = (u * weight).sum()
    world.grid(4 * world.size, periodic=True).fill_halo(u)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
