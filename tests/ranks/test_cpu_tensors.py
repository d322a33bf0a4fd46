"""What is particular to CPU tensors. test_tensor_placements.py runs this with real torch."""

import importlib
import sys
import time
import tracemalloc

import numpy as np
import pytest
from memories import KINDS

import mpicoll
from mpicoll._engine import _native
from mpicoll._gpu import device, order

pytestmark = pytest.mark.mpi

if "torch-cpu" not in KINDS:  # importing torch would add seconds to every other placement
    pytest.skip("needs TEST_ARRAYS=torch-cpu", allow_module_level=True)
torch = importlib.import_module("torch")


@pytest.fixture(params=["current torch", "older torch"], autouse=True)
def dlpack(request):
    wanted = request.param == "current torch"
    has_table = hasattr(torch.Tensor, "__dlpack_c_exchange_api__")
    assert _native.use_exchange_api(wanted) == (wanted and has_table)
    yield
    _native.use_exchange_api(True)


def both_ways(group, name):
    return getattr(group, name), lambda *a, **k: getattr(group, f"i{name}")(*a, **k).wait()


def assert_tensor(actual, wanted):
    assert type(actual) is torch.Tensor
    assert (actual.dtype, actual.shape, actual.device.type) == (wanted.dtype, wanted.shape, "cpu")
    assert not actual.requires_grad
    assert torch.equal(actual, wanted)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
@torch.no_grad()
def test_results_have_no_history_without_grad_mode(world, dtype):
    leaf = torch.nn.Parameter(torch.ones(2, 3, dtype=dtype))
    ones = leaf.detach().clone()
    for x in (leaf, leaf * 1):
        for call in both_ways(world, "allreduce"):
            assert_tensor(call(x), ones * world.size)
        assert_tensor(world.allgather(x), torch.stack([ones] * world.size))
        assert_tensor(world.allgatherv(x), torch.cat([ones] * world.size))
    assert torch.equal(leaf, ones)


def test_out_may_be_a_leaf_that_requires_grad(world):
    for call in both_ways(world, "broadcast"):
        weight = torch.nn.Parameter(torch.full((3,), world.rank + 2.0))
        assert call(weight, out=weight) is weight
        assert weight.is_leaf
        (weight * weight).sum().backward()
        assert weight.grad.tolist() == [4, 4, 4]


def test_a_models_state_travels_in_one_call(world):
    def model(seed):
        torch.manual_seed(seed)
        layers = [torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4)]
        layers[2].weight = layers[0].weight
        return torch.nn.Sequential(*layers, torch.nn.Linear(4, 2, dtype=torch.bfloat16))

    wanted = model(0).state_dict()
    for _ in range(2):
        mine = model(world.rank)
        state = mine.state_dict()
        received = world.broadcast_many(None if world.rank else state)
        world.broadcast_many(state, out=state)
        assert list(received) == list(wanted)
        for name, values in wanted.items():
            assert_tensor(received[name], values)
            assert_tensor(mine.state_dict()[name], values)
        parameters = list(mine.parameters())
        for result, parameter in zip(
            world.allreduce_many(parameters, op="max"), parameters, strict=True
        ):
            assert_tensor(result.detach(), parameter)


def test_lazy_and_expanded_views_are_read_by_value(world):
    z = torch.tensor([1 + 2j, 3 - 4j])
    views = [z.conj(), z.conj().imag, z[:1].conj().imag, torch._neg_view(torch.ones(2))]
    views += [torch.arange(3.0).expand(2, 3), torch.arange(512).reshape((2,) * 9)]
    views.append(
        torch.frombuffer(
            bytearray(b"\0" + np.ones(9, "f4").tobytes()), dtype=torch.float32, offset=1
        )
    )
    for x in views:
        values = torch.tensor(x.tolist(), dtype=x.dtype)
        for call in both_ways(world, "allreduce"):
            assert_tensor(call(x), values * world.size)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_list_of_tensors_is_read_as_one_array(world, dtype):
    losses = [torch.tensor(value, dtype=dtype, requires_grad=True) * 1 for value in (1.0, 2.0)]
    out = torch.zeros(2, 2, dtype=dtype)
    world.allreduce([losses, tuple(losses[::-1])], op="max", out=out)
    assert out.tolist() == [[1, 2], [2, 1]]
    row = torch.ones(3, dtype=dtype)
    assert world.allreduce([row, row]).shape == (2, 3)
    assert row.resize_(1000).shape == (1000,)


def freed(offset=0):
    tensor = torch.ones(offset + 2)[offset:]
    tensor.untyped_storage().resize_(0)
    return tensor


def wrapper():
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *arguments):
            raise NotImplementedError

    return torch.Tensor._make_wrapper_subclass(Wrapper, (2,))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("argument", "make", "words"),
    [
        ("x", lambda: torch.ones(2).to_sparse(), "to_dense"),
        ("x", lambda: torch.ones(2, 2).to_sparse_csr(), "to_dense"),
        ("x", lambda: torch.ones(2, device="meta"), "x is a tensor on meta"),
        ("x", lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(1)]), "nested"),
        ("x", lambda: torch.ones(2).to(torch.float8_e5m2), "float8_e5m2"),
        ("x", freed, "no memory"),
        ("x", lambda: freed(offset=10), "no memory"),
        ("x", lambda: [freed(offset=10)], r"x\[0\] is a Tensor with no memory"),
        ("out", lambda: freed(offset=10), "no memory"),
        ("x", wrapper, "no memory"),
        ("out", lambda: torch.ones(2, device="meta"), "out is a tensor on meta"),
        ("out", lambda: torch.ones(1).expand(2), "overlaps itself"),
        ("out", lambda: torch._neg_view(torch.ones(2)), "negated"),
        ("out", lambda: torch.ones(2, dtype=torch.float64), "dtype float32"),
    ],
)
def test_an_unfit_tensor_is_refused_on_every_rank(world, argument, make, words):
    out = torch.zeros(2)
    arguments = {"x": torch.ones(2), "out": out}
    if world.rank == 0:
        arguments[argument] = make()
    with pytest.raises(mpicoll.PeerError if world.rank else (TypeError, ValueError), match=words):
        world.allreduce(**arguments)
    assert out.tolist() == [0, 0]


def test_a_repeated_fused_call_notices_that_a_storage_was_freed(world):
    flat = torch.ones(6)
    parts = [flat[2:4], flat[4:]]
    for _ in range(2):
        world.allreduce_many(parts, out=parts)
    if world.rank == 0:
        flat.untyped_storage().resize_(0)
    with pytest.raises(mpicoll.PeerError if world.rank else TypeError, match="no memory"):
        world.allreduce_many(parts, out=parts)


@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16])
@pytest.mark.parametrize("shape", [(), (0, 2), (3000,)])
def test_a_rank_that_passes_nothing_gets_a_tensor(world, dtype, shape):
    x = torch.full(shape, 7, dtype=dtype)
    is_root = world.rank == 0
    for delay in (0, 0.01):
        time.sleep(delay * is_root)
        assert_tensor(world.broadcast(x if is_root else None), x)
    assert_tensor(world.ibroadcast(x if is_root else None).wait(), x)
    assert_tensor(world.scatter(torch.stack([x] * world.size) if is_root else None), x)
    assert_tensor(world.scatterv([x[None]] * world.size if is_root else None), x[None])
    assert_tensor(
        world.sendrecv(x, (world.rank + 1) % world.size, (world.rank - 1) % world.size), x
    )


def test_each_rank_gets_its_own_kind_call_after_call(world):
    for turn in range(4):
        x = torch.ones(3) if (world.rank + turn) % 2 else np.ones(3, "f4")
        assert type(world.allreduce(x)) is type(x)
        from_root = world.broadcast(None if world.rank else x)
        assert type(from_root) is (torch.Tensor if turn % 2 else np.ndarray)
        other = np.zeros(3, "f4") if isinstance(x, torch.Tensor) else torch.zeros(3)
        assert world.allreduce(x, out=other) is other
        assert other.tolist() == [world.size] * 3


def test_the_default_device_does_not_move_results(world):
    x = torch.ones(2)
    with torch.device("meta"):
        results = world.allreduce(x), world.allgather(x)[0], world.iallreduce(x).wait()
    assert [result.tolist()[0] for result in results] == [world.size, 1, world.size]


def test_tensors_can_still_be_resized(world):
    x = torch.ones(4)
    for tensor in (x, world.allreduce(x), world.iallreduce(x[::2]).wait()):
        assert tensor.resize_(1000).shape == (1000,)


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("is_fused", [False, True])
def test_a_pending_call_keeps_the_memory_of_a_storage_that_is_freed(world, is_fused, step):
    def start(x, out):
        if is_fused:
            return world.iallreduce_many([x], out=[out])
        return world.iallreduce(x, out=out)

    x, out, lost = (torch.ones(step << 16)[::step] for _ in range(3))
    if world.rank:
        world.mpi_comm.Barrier()
    works = [start(x, out), start(x, lost)]
    if world.rank == 0:
        for tensor in (x, lost, lost):
            tensor.untyped_storage().resize_(0)
            assert not tensor.untyped_storage().nbytes()
            tensor.untyped_storage().resize_(step << 18)
            tensor.fill_(-1)
        world.mpi_comm.Barrier()
    others = [torch.full((step << 16,), -1.0) for _ in range(4)]
    mpicoll.wait_all(works)
    assert (out == world.size).all()
    assert all((other == -1).all() for other in others + [x, lost] * (world.rank == 0))


@pytest.mark.mpi(min_size=2)
def test_shared_memory_is_not_freed_under_a_pending_call(world):
    x = torch.ones(4).share_memory_()
    if world.rank:
        world.mpi_comm.Barrier()
    work = world.iallreduce(x, out=x)
    if world.rank == 0:
        with pytest.raises(RuntimeError, match="using this shared storage"):
            x.untyped_storage().resize_(0)
        world.mpi_comm.Barrier()
    assert work.wait().tolist() == [world.size] * 4
    x.untyped_storage().resize_(0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nothing_is_copied(world, dtype):
    x = torch.ones(12 << 20, dtype=dtype, requires_grad=True)
    tracemalloc.start()  # which sees NumPy's memory; the profiler sees torch's
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        world.allreduce(x, op="max", out=x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 << 20
    assert not any(event.cpu_memory_usage > 0 for event in profile.function_events)


def test_plain_calls_need_no_python(world, monkeypatch):
    pieces = torch.nn.Parameter(torch.ones(world.size, 2), requires_grad=False)
    half = torch.ones(2, dtype=torch.bfloat16)
    monkeypatch.setattr(world._engine, "adapter", None)
    assert world.allreduce(half, out=half).tolist() == [world.size] * 2
    assert world.allreduce(pieces).shape == world.alltoall(pieces).shape == pieces.shape
    with torch.no_grad():
        assert world.reduce_scatter(pieces.requires_grad_()).tolist() == [world.size] * 2
    monkeypatch.undo()


def test_the_gpu_is_left_alone(world):
    x = torch.ones(2)
    if world.rank == 0:  # the others cannot finish before it calls, so it looks while they wait
        world.mpi_comm.Barrier()
    works = [world.iallreduce(x), world.ibroadcast(x), world.iallgatherv(x)]
    queued = not order.is_empty()
    if world.rank:
        world.mpi_comm.Barrier()
    mpicoll.wait_all(works)
    assert not queued
    assert not device.is_cuda_started()
    assert not torch.cuda.is_initialized()
    assert "cupy" not in sys.modules
