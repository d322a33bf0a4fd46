"""Every operation of torch.distributed, on the same inputs through mpicoll and through gloo."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch_cases import (
    ALL_GATHER_SINGLE,
    IS_OLD_TORCH,
    LAST,
    PREMUL_SUM,
    RANK,
    REDUCE_SCATTER_SINGLE,
    SIZE,
    UNSORTED,
    assert_same,
    needs_peers,
    skip_on_the_double,
    values,
)

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")  # the older forms are tested too

MANNERS = ["blocking", "wait", "future"]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]
ORDERED = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
BITWISE = [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]
AFTER, BEFORE = (RANK + 1) % SIZE, (RANK - 1) % SIZE


class Run:
    """One backend's go at an operation: it makes the tensors and the calls."""

    def __init__(self, device="cpu", manner="blocking", dtype=torch.float32, **more):
        self.device, self.manner, self.dtype = device, manner, dtype
        self.group, self.is_strided = more.get("group"), more.get("is_strided")

    def input(self, *shape, salt=0):
        tensor = values(shape, self.dtype, salt=salt).to(self.device)
        if self.is_strided:
            spaced = tensor.new_zeros((*shape[::-1], 2))[..., 0]
            return spaced.permute(tuple(range(len(shape)))[::-1]).copy_(tensor)
        return tensor

    def output(self, *shape):
        return self.input(*shape, salt=99)

    def inputs(self, *shape):
        return [self.input(*shape, salt=peer) for peer in range(SIZE)]

    def outputs(self, *shape):
        return [self.output(*shape) for _ in range(SIZE)]

    def __call__(self, function, *arguments, **options):
        is_async = self.manner != "blocking"
        work = function(*arguments, **options, group=self.group, async_op=is_async)
        if not is_async:
            assert work is None
        elif self.manner == "future" and isinstance(work, dist.Work):
            work.get_future().wait()
        else:
            work.wait()

    def coalesced(self, function, *calls):
        is_async = self.manner != "blocking"
        with dist._coalescing_manager(self.group, async_ops=is_async) as manager:
            for arguments in calls:
                function(*arguments, group=self.group)
        manager.wait()


def all_reduce(run, op=ReduceOp.SUM):
    run(dist.all_reduce, x := run.input(3, 5), op=op)
    return x


def all_reduce_scalar_empty_and_large(run):
    tensors = [run.input(), run.input(0, 3), run.input(300, 301)]
    for x in tensors:
        run(dist.all_reduce, x)
    return tensors


def all_reduce_coalesced(run, op=ReduceOp.SUM):
    run(dist.all_reduce_coalesced, tensors := [run.input(2, 3), run.input(4, salt=1)], op=op)
    return tensors


def reduce(run, op=ReduceOp.SUM):
    run(dist.reduce, x := run.input(3, 5), LAST, op=op)
    return x if RANK == LAST else None  # gloo leaves partial results on the others


def reduce_scatter(run, op=ReduceOp.SUM):
    run(dist.reduce_scatter, out := run.output(2, 3), run.inputs(2, 3), op=op)
    return out


def reduce_scatter_single(run, op=ReduceOp.SUM):
    run(REDUCE_SCATTER_SINGLE, out := run.output(2, 3), x := run.input(2 * SIZE, 3), op=op)
    return out, x


def broadcast(run):
    run(dist.broadcast, x := run.input(3, 5), LAST)
    return x


def all_gather(run):
    run(dist.all_gather, outs := run.outputs(2, 3), x := run.input(2, 3))
    return outs, x


def all_gather_single(run):
    run(ALL_GATHER_SINGLE, out := run.output(2 * SIZE, 3), run.input(2, 3))
    return out


def all_gather_coalesced(run):
    outs = [[run.output(2, 3), run.output(4)] for _ in range(SIZE)]
    run(dist.all_gather_coalesced, outs, [run.input(2, 3), run.input(4, salt=1)])
    return outs


def gather(run):
    outs = run.outputs(2, 3) if RANK == LAST else None
    run(dist.gather, x := run.input(2, 3), outs, LAST)
    return outs, x


def scatter(run):
    run(dist.scatter, out := run.output(2, 3), run.inputs(2, 3) if RANK == LAST else None, LAST)
    return out


def all_to_all(run):
    if IS_OLD_TORCH and run.group:  # gloo has only the single form there
        run(dist.all_to_all_single, out := run.output(SIZE, 2, 3), torch.stack(run.inputs(2, 3)))
        return list(out)
    run(dist.all_to_all, outs := run.outputs(2, 3), run.inputs(2, 3))
    return outs


def all_to_all_single(run):
    run(dist.all_to_all_single, out := run.output(2 * SIZE, 3), run.input(2 * SIZE, 3))
    return out


def all_to_all_single_uneven(run):
    sent = [(RANK + 2 * peer) % 3 for peer in range(SIZE)]
    received = [(peer + 2 * RANK) % 3 for peer in range(SIZE)]
    out = run.output(sum(received), 3)
    run(dist.all_to_all_single, out, run.input(sum(sent), 3), received, sent)
    return out


def older_names(run):
    run(dist.all_gather_into_tensor, gathered := run.output(2 * SIZE), run.input(2))
    run(dist.reduce_scatter_tensor, reduced := run.output(2), run.input(2 * SIZE))
    return gathered, reduced


def coalescing_manager(run):
    sums = [run.input(3), run.input(2, 2, salt=1)]
    run.coalesced(dist.all_reduce, *[(x,) for x in sums])
    gathered = [(run.output(SIZE * n), run.input(n, salt=n)) for n in (1, 4)]
    run.coalesced(ALL_GATHER_SINGLE, *gathered)
    scattered = [(run.output(n), run.input(SIZE * n, salt=n)) for n in (1, 4)]
    run.coalesced(REDUCE_SCATTER_SINGLE, *scattered)
    return sums, gathered, scattered


REDUCTIONS = [all_reduce, all_reduce_coalesced, reduce, reduce_scatter, reduce_scatter_single]
MOVES = [broadcast, all_gather, all_gather_single, all_gather_coalesced, gather, scatter]
MOVES += [all_to_all, all_to_all_single, all_to_all_single_uneven]
OTHERS = [all_reduce_scalar_empty_and_large, older_names, coalescing_manager]


@pytest.mark.parametrize("operation", REDUCTIONS + MOVES + OTHERS)
def test_every_form_and_layout(operation, device, gloo):
    expected = operation(Run(group=gloo))
    for manner in MANNERS:
        for is_strided in (False, True):
            assert_same(operation(Run(device, manner, is_strided=is_strided)), expected)


@pytest.mark.parametrize("operation", REDUCTIONS)
@pytest.mark.parametrize(
    ("dtypes", "ops"),
    [
        (FLOATS, [*ORDERED, ReduceOp.AVG]),
        ([*INTEGERS, torch.bool], ORDERED + BITWISE),
        ([torch.complex64, torch.complex128], [ReduceOp.SUM, ReduceOp.AVG]),
    ],
    ids=["floats", "integers", "complex"],
)
def test_every_op_and_dtype(operation, dtypes, ops, device, gloo):
    for dtype in dtypes:
        for op in ops:
            ours = operation(Run(device, dtype=dtype), op)
            tolerances = {}
            if device == "cuda" and op == ReduceOp.AVG and SIZE > 2:
                # NCCL rounds each rank's share of a mean, and the values are at most 3.
                tolerances = {"rtol": 0, "atol": 3 * SIZE * torch.finfo(dtype).eps}
            assert_same(ours, operation(Run(dtype=dtype, group=gloo), op), **tolerances)


@pytest.mark.parametrize("operation", MOVES)
def test_moves_take_every_dtype(operation, device, gloo):
    """gloo lacks some, so its float32 result is cast."""

    def cast(result, dtype):
        if isinstance(result, torch.Tensor):
            return result.cpu().to(dtype).to(torch.complex64)
        return result and [cast(part, dtype) for part in result]

    expected = operation(Run(group=gloo))
    for dtype in (torch.int16, torch.bfloat16, torch.float8_e4m3fn):
        assert_same(cast(operation(Run(device, dtype=dtype)), dtype), cast(expected, dtype))
    if operation is not gather:  # torch hands gloo's gather a dtype that it refuses
        dtype = torch.complex64
        assert_same(operation(Run(device, dtype=dtype)), operation(Run(dtype=dtype, group=gloo)))


def first(result):
    return result[0] if isinstance(result, (list, tuple)) else result


@pytest.mark.parametrize("manner", MANNERS)
@pytest.mark.parametrize("operation", REDUCTIONS)
def test_ops_that_only_nccl_has_follow_from_gloos_sum(operation, manner, device, gloo):
    total = first(operation(Run(group=gloo)))
    for is_strided in (False, True):
        integers = Run(device, manner, torch.int8, is_strided=is_strided)
        mean = first(operation(integers, ReduceOp.AVG))
        assert_same(mean, None if total is None else (total / SIZE).trunc().to(torch.int8))
    for factor in (0.5, torch.tensor([0.5], device=device)):
        scaled = first(operation(Run(device, manner), PREMUL_SUM(factor)))
        assert_same(scaled, None if total is None else total / 2)


def test_a_tensor_that_is_listed_twice_is_averaged_once(device):
    x = torch.full((2,), 8, device=device)
    dist.all_reduce_coalesced([x, x[:]], ReduceOp.AVG)
    assert x.tolist() == [8, 8]


def test_a_bool_sum_is_a_proper_bool(device):
    dist.all_reduce(x := torch.ones(3, dtype=torch.bool, device=device))
    assert x.view(torch.uint8).tolist() == [1] * 3


def test_reduce_leaves_the_other_ranks_tensors_alone(device):
    for dtype, op in ((torch.int32, ReduceOp.AVG), (torch.float32, PREMUL_SUM(2.0))):
        dist.reduce(x := values((5,), dtype).to(device), 0, op=op)
        if RANK:
            assert_same(x, values((5,), dtype))


@pytest.mark.parametrize("is_strided", [False, True])
@pytest.mark.parametrize("manner", MANNERS)
def test_uneven_forms_that_gloo_lacks(manner, is_strided, device):
    run, peers = Run(device, manner, is_strided=is_strided), range(SIZE)
    run(dist.all_gather, outs := [run.output(2, peer) for peer in peers], run.input(2, RANK))
    assert_same(outs, [values((2, peer), rank=peer) for peer in peers])

    outs = [run.output(peer + 1, RANK) for peer in peers]
    run(dist.all_to_all, outs, [run.input(RANK + 1, peer, salt=peer) for peer in peers])
    assert_same(outs, [values((peer + 1, RANK), rank=peer, salt=RANK) for peer in peers])

    out = run.output(RANK + 1, 2)
    run(dist.reduce_scatter, out, [run.input(peer + 1, 2, salt=peer) for peer in peers])
    assert_same(out, sum(values((RANK + 1, 2), rank=peer, salt=RANK) for peer in peers))


def test_single_forms_take_stacks_and_work_in_place(device):
    stack = torch.zeros(SIZE, 2, 3, device=device)
    stack[RANK] = values((2, 3))
    ALL_GATHER_SINGLE(stack, stack[RANK])
    assert_same(stack, torch.stack([values((2, 3), rank=peer) for peer in range(SIZE)]))
    REDUCE_SCATTER_SINGLE(stack[RANK], stack)
    assert_same(stack[RANK], values((2, 3)) * SIZE)


@pytest.mark.parametrize("manner", MANNERS)
def test_sparse_all_reduce(manner, device, gloo):
    skip_on_the_double(device, "sparse tensors")
    for sparse_dimensions in (1, 2):
        dense = values((4, 3)).relu() * (RANK != 1)  # one rank has no entries
        ours, expected = (dense.to_sparse(sparse_dimensions) for _ in range(2))
        Run(device, manner)(dist.all_reduce, ours := ours.to(device))
        dist.all_reduce(expected, group=gloo)
        assert_same(ours.to_dense(), expected.to_dense())


@pytest.mark.parametrize("manner", MANNERS)
def test_parameters_and_inference_tensors_are_written_in_place(manner, device):
    weight = torch.nn.Parameter(values((3, 2 * SIZE)).to(device).T)
    Run(device, manner)(ALL_GATHER_SINGLE, weight, torch.full((2, 3), 7.0, device=device))
    assert weight.grad_fn is None and (weight == 7).all()
    with torch.inference_mode():
        counts = torch.full((3,), 7, device=device)
    Run(device, manner)(dist.all_reduce, counts, op=ReduceOp.AVG)
    assert counts.tolist() == [7] * 3


def objects(group):
    mine = {"rank": RANK, "text": "x" * 3000 * RANK}
    everyones, gathered, scattered = [None] * SIZE, [None] * SIZE if RANK == LAST else None, [None]
    dist.all_gather_object(everyones, mine, group=group)
    dist.gather_object(mine, gathered, LAST, group=group)
    dist.broadcast_object_list(shared := [mine, RANK], LAST, group=group)
    dist.scatter_object_list(scattered, everyones[::-1] if RANK == 0 else None, group=group)
    received = [None, None]
    if SIZE > 1 and RANK == 0:
        dist.recv_object_list(received, LAST, group=group)
    elif SIZE > 1 and RANK == LAST:
        dist.send_object_list([mine, "more"], 0, group=group)
    return everyones, gathered, shared, scattered, received


def test_objects(gloo):
    assert objects(None) == objects(gloo)


def messages(run):
    options = {"group": run.group}
    sent = [run.input(3, 5), run.input(300, 301, salt=1)]
    sends = [dist.isend(x, AFTER, tag=tag, **options) for tag, x in enumerate(sent)]
    small, large = run.output(3, 5), run.output(300, 301)
    sources = [dist.recv(large, BEFORE, tag=1, **options), dist.recv(small, tag=0, **options)]
    for work in sends:
        work.wait()

    ring = run.output(4)
    batch = [
        dist.P2POp(dist.irecv, ring, BEFORE, tag=7, **options),
        dist.P2POp(dist.isend, run.input(4), AFTER, tag=7, **options),
    ]
    for work in dist.batch_isend_irecv(batch):
        work.wait()

    by_source = {}
    if RANK:
        dist.send(run.input(2), 0, tag=9, **options)
    for _ in range(0 if RANK else LAST):
        source = dist.recv(x := run.output(2), tag=9, **options)
        by_source[source] = x
    return small, large, sources, ring, by_source


@needs_peers
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_messages(dtype, device, gloo):
    expected = messages(Run(dtype=dtype, group=gloo))
    for is_strided in (False, True):
        assert_same(messages(Run(device, dtype=dtype, is_strided=is_strided)), expected)


@needs_peers
def test_subgroups_take_global_ranks(device):
    members = [LAST, 0]

    def results(backend, device):
        group = dist.new_group(members, backend=backend, **UNSORTED)
        if RANK not in members:
            return group
        run = Run(device, group=group)
        run(dist.broadcast, shared := run.input(3), 0)
        run(ALL_GATHER_SINGLE, gathered := run.output(4), run.input(2))
        source = dist.send(shared, 0, group) if RANK else dist.recv(run.output(3), group=group)
        found = shared, gathered, source, dist.get_rank(group), dist.get_process_group_ranks(group)
        run(dist.barrier)
        dist.destroy_process_group(group)
        return found

    assert_same(results(None, device), results("gloo", "cpu"))
