"""On CUDA tensors the backend orders streams and leaves the device running, as NCCL's does."""

from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from faults import raises
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel
from torch_cases import (
    ALL_GATHER_SINGLE,
    DOUBLE,
    HAS_CUDA,
    LAST,
    RANK,
    REDUCE_SCATTER_SINGLE,
    SIZE,
    assert_same,
    needs_peers,
    values,
)

import mpicoll.torch

pytestmark = [
    pytest.mark.skipif(not HAS_CUDA, reason="needs a GPU and CuPy"),
    pytest.mark.parametrize("device", ["cuda"], indirect=True),
]


def connect():
    mpicoll.torch.group_of().connect()
    if mpicoll.torch.group_of().gpu_transport != "nccl":
        pytest.skip("the fallback waits for the device")


@contextmanager
def busy_device():
    """The current stream does not get past the start of this block before its end."""
    connect()
    stream = torch.cuda.current_stream()
    if DOUBLE:
        with DOUBLE.held_stream(stream.cuda_stream):
            yield
    else:
        torch.cuda._sleep(5_000_000_000)
        slept = stream.record_event()
        yield
        assert not slept.query()


def twice(step):
    """The first time loads kernels and fills the pools, which waits for the device."""
    step()
    torch.cuda.synchronize()
    with busy_device():
        return step()


@pytest.mark.parametrize("manner", ["blocking", "wait", "future", "then"])
@pytest.mark.parametrize(("dtype", "op"), [(torch.float32, "SUM"), (torch.int32, "AVG")])
def test_work_follows_the_stream_that_issued_it_and_precedes_the_one_that_waits(
    manner, dtype, op, device
):
    producer, consumer = torch.cuda.Stream(), torch.cuda.Stream()
    kept = []

    def step():
        kept.append(x := torch.full((1000,), 3, dtype=dtype, device=device))
        work = dist.all_reduce(x, getattr(dist.ReduceOp, op), async_op=manner != "blocking")
        if manner == "blocking":
            consumer.wait_stream(producer)
        with torch.cuda.stream(consumer):
            if manner == "then":
                return work.get_future().then(lambda future: future.value()[0].clone()).wait()
            if manner != "blocking":
                (work.get_future() if manner == "future" else work).wait()
            return x.clone()

    with torch.cuda.stream(producer):
        seen = twice(step)
    with torch.cuda.stream(consumer):
        assert seen.tolist() == [3 * SIZE if op == "SUM" else 3] * 1000


def test_blocking_calls_on_side_streams_overlap_as_fsdp_makes_them(device):
    gathering, scattering = torch.cuda.Stream(), torch.cuda.Stream()
    own, main = values((4,)).to(device), torch.cuda.current_stream()
    kept = []

    def step():
        shard = own * 1
        gathering.wait_stream(main)
        with torch.cuda.stream(gathering):
            ALL_GATHER_SINGLE(whole := shard.new_empty(4 * SIZE), shard)
        main.wait_stream(gathering)
        gradient = whole * (RANK + 1)
        scattering.wait_stream(main)
        with torch.cuda.stream(scattering):
            REDUCE_SCATTER_SINGLE(part := shard.new_empty(4), gradient)
        main.wait_stream(scattering)
        kept.extend([shard, whole, gradient, part])
        return part

    assert_same(twice(step), values((4,)) * sum(range(SIZE + 1)))


def test_calls_with_no_output_on_this_rank_do_not_wait_for_the_device(device):
    own = values((4,)).to(device)

    def step():
        x, rows = own * 1, [torch.empty_like(own) for _ in range(SIZE)]
        dist.gather(x, None if RANK else rows)
        dist.gather(x, None if RANK else rows, async_op=True).wait()
        x.zero_()
        return rows

    rows = twice(step)
    if RANK == 0:
        assert_same(rows, [values((4,), rank=peer) for peer in range(SIZE)])


@pytest.mark.parametrize("hook", [None, default_hooks.allreduce_hook])
@pytest.mark.parametrize("is_on_a_side_stream", [False, True])
def test_ddp_has_all_of_its_buckets_in_flight(hook, is_on_a_side_stream, device, gloo):
    def stepper(device, group):
        torch.manual_seed(RANK)
        layers = [layer for _ in range(4) for layer in (nn.Linear(8, 8), nn.Tanh())]
        network, x = nn.Sequential(*layers).to(device), values((2, 8)).to(device)
        model = DistributedDataParallel(network, process_group=group, bucket_cap_mb=0.0002)
        if hook:
            model.register_comm_hook(group, hook)

        def step():
            model.zero_grad()
            model(x).square().sum().backward()
            return [weight.grad for weight in model.parameters()]

        step()  # after which DDP cuts its buckets
        return step

    with torch.cuda.stream(torch.cuda.Stream() if is_on_a_side_stream else None):
        step = stepper(device, None)
        step()
        torch.cuda.synchronize()
        with busy_device():
            gradients = step()
            calls = mpicoll.torch.group_of().history()[-4:]
            assert [(call.call, call.state) for call in calls] == [("allreduce", "pending")] * 4
        assert_same(gradients, stepper("cpu", gloo)(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("manner", ["blocking", "wait", "future"])
def test_a_graph_replays_its_calls(manner, device):
    connect()
    x = torch.zeros(4, dtype=torch.int32, device=device)

    def step():
        work = dist.all_reduce(mean := x * 2, dist.ReduceOp.AVG, async_op=manner != "blocking")
        if work:
            (work.get_future() if manner == "future" else work).wait()
        return mean + 1

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = step()
    for first in 5, 7:
        x.fill_(first + RANK)
        graph.replay()
        assert result.tolist() == [2 * first + LAST + 1] * 4
    torch.cuda.synchronize()


@needs_peers
def test_a_blocking_call_still_raises_a_mismatch_itself(device):
    x = torch.ones(3 + (RANK == LAST), device=device)
    with busy_device(), raises(mpicoll.MismatchError, "shape", ranks=[LAST]):
        dist.all_reduce(x)


def test_a_barrier_waits_for_the_current_stream(device):
    x = torch.ones(3, device=device)
    torch.cuda._sleep(200_000_000)
    dist.all_reduce(x)
    ended = torch.cuda.current_stream().record_event()
    dist.barrier()
    assert ended.query()
