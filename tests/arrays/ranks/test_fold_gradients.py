"""Gradients through fsum and an exscan with `initial`; and the folds that have none."""

import pytest
import torch

pytestmark = pytest.mark.mpi


def leaf(*shape, dtype=torch.float64):
    return torch.ones(shape, dtype=dtype, requires_grad=True)


def weight(rank):
    return torch.tensor([1.0, 10.0], dtype=torch.float64) * (rank + 1)


@pytest.mark.parametrize("axis", [None, 0])
def test_fsum(world, axis):
    x = leaf(world.rank, 2, dtype=torch.float32) if world.rank else leaf(0)
    total = world.ifsum(x, axis).wait()
    assert total.dtype == torch.float64
    (total * weight(world.rank)).sum().backward()
    row = sum(map(weight, range(world.size)))
    wanted = (row.sum() if axis is None else row).expand(x.shape) if world.rank else x
    assert x.grad.dtype == x.dtype and x.grad.tolist() == wanted.tolist()


def test_fsum_of_a_list(world):
    a, b = leaf(), leaf()
    (world.fsum([[a, 2.0], [3.0, b]], axis=0) * weight(0)).sum().backward()
    assert (a.grad.item(), b.grad.item()) == (world.size, 10 * world.size)


@pytest.mark.parametrize("shape", [(), (2,)])
def test_exscan_from_initial(world, shape):
    x, initial = leaf(2), leaf(*shape)
    (world.exscan(x, initial) * weight(world.rank) ** 2).sum().backward()
    shares = [weight(r) ** 2 for r in range(world.size)]
    assert torch.equal(x.grad, sum(shares[world.rank + 1 :], torch.zeros(2, dtype=x.dtype)))
    assert torch.equal(initial.grad, shares[world.rank].sum_to_size(shape))


def test_a_function_raises_in_backward(world):
    for result in (
        world.allreduce(leaf(2), op=torch.maximum),
        world.exscan(leaf(2), 0, op=torch.maximum),
        world.allreduce_many([leaf(2)], op=torch.maximum)[0],
    ):
        with pytest.raises(RuntimeError, match=r"op=maximum\(\) has no gradient"):
            result.sum().backward()


def test_ranks_have_no_gradient(world):
    winners = world.allreduce(leaf(2) * world.rank, op="argmax")
    assert winners.dtype == torch.int64 and winners.tolist() == [world.size - 1] * 2
    assert not winners.requires_grad


def test_writes_bump_the_version(world):
    outs = [torch.zeros((), dtype=torch.float64) for _ in range(4)]
    x = torch.ones((), dtype=torch.float64)
    world.fsum(x, out=outs[0])
    world.fsum(x[None], axis=0, out=outs[1])
    world.exscan(x, 0, out=outs[2])
    world.allreduce(x, op=torch.add, out=outs[3])
    assert all(out._version for out in outs) and not x._version
