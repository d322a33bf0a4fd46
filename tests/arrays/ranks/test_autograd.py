"""Gradients through Group calls, against the same computation in one process."""

import threading

import numpy as np
import pytest
import torch

import mpicoll
from mpicoll import ErrorSwallowing, Managed, MismatchError, RoundRobin
from mpicoll.testing import FaultInjector

pytestmark = pytest.mark.mpi


def drawn(*seed, shape, dtype=torch.float64):
    generator = torch.Generator().manual_seed(hash(seed) % 2**31)
    return torch.randn(shape, generator=generator, dtype=dtype)


def flat(tree):
    if isinstance(tree, dict):
        tree = [tree[key] for key in sorted(tree)]
    if isinstance(tree, (list, tuple)):
        return [leaf for item in tree for leaf in flat(item)]
    return [tree] if isinstance(tree, torch.Tensor) else []


def loss_of(result, rank):
    """Another function on each rank, and not a linear one."""
    terms = [y * y * drawn(rank, i, 7, shape=y.shape) for i, y in enumerate(flat(result))]
    return sum(term.real.sum() for term in terms)


def leaf(*seed, shape, dtype=torch.float64):
    return drawn(*seed, shape=shape, dtype=dtype).requires_grad_()


def one(r, n):
    return leaf(r, shape=(2, 3))


def stack(r, n):
    return leaf(r, shape=(n, 3))


def rows(r, n):
    return leaf(r, shape=((r + 2) % 3, 2))


def pieces(r, n):
    return [leaf(r, peer, shape=((r + peer + 1) % 3, 2)) for peer in range(n)]


def named(r, n):
    entries = {"w": one(r, n), "b": leaf(r, shape=(), dtype=torch.float32), "frozen": torch.ones(2)}
    return dict(sorted(entries.items(), reverse=r % 2 == 1))


def nested(r, n):
    return [named(r, n), (stack(r, n), {3: [leaf(r, shape=(1,))]}), []]


def on_last(make):
    return lambda r, n: make(r, n) if r == n - 1 else None


LAST = object()

# The method, its options, a rank's input, and a rank's result from the inputs of all.
CASES = {
    "sum": ("allreduce", {}, one, lambda xs, r: sum(xs)),
    "mean": ("allreduce", {"op": "avg"}, one, lambda xs, r: sum(xs) / len(xs)),
    "complex": (
        "allreduce",
        {},
        lambda r, n: leaf(r, shape=(2,), dtype=torch.complex128),
        lambda xs, r: sum(xs),
    ),
    "large": ("allreduce", {}, lambda r, n: leaf(r, shape=(300_000,)), lambda xs, r: sum(xs)),
    "list": (
        "allreduce",
        {},
        lambda r, n: [[leaf(r, shape=()), 2.0], [3, leaf(r, 1, shape=(), dtype=torch.float32)]],
        lambda xs, r: sum(
            torch.stack([torch.as_tensor(v).double() for row in x for v in row]).view(2, 2)
            for x in xs
        ),
    ),
    "scan": ("scan", {}, one, lambda xs, r: sum(xs[: r + 1])),
    "scan mean": ("scan", {"op": "mean"}, one, lambda xs, r: sum(xs[: r + 1]) / (r + 1)),
    "reduce_scatter": ("reduce_scatter", {}, stack, lambda xs, r: sum(xs)[r]),
    "reduce_scatter mean of pieces": (
        "reduce_scatter",
        {"op": "mean"},
        lambda r, n: [leaf(r, peer, shape=(2,)) for peer in range(n)],
        lambda xs, r: sum(x[r] for x in xs) / len(xs),
    ),
    "broadcast": ("broadcast", {"root": LAST}, one, lambda xs, r: xs[-1]),
    "broadcast to nothing": ("broadcast", {"root": LAST}, on_last(one), lambda xs, r: xs[-1]),
    "allgather": ("allgather", {}, one, lambda xs, r: torch.stack(xs)),
    "scatter": ("scatter", {"root": LAST}, on_last(stack), lambda xs, r: xs[-1][r]),
    "scatter with unread inputs": ("scatter", {}, stack, lambda xs, r: xs[0][r]),
    "alltoall": ("alltoall", {}, stack, lambda xs, r: torch.stack([x[r] for x in xs])),
    "allgatherv": ("allgatherv", {}, rows, lambda xs, r: torch.cat(xs)),
    "allgatherv with counts": (
        "allgatherv",
        {"return_counts": True},
        rows,
        lambda xs, r: torch.cat(xs),
    ),
    "scatterv": (
        "scatterv",
        {"root": LAST},
        on_last(lambda r, n: leaf(r, shape=(n + 1, 2))),
        lambda xs, r: xs[-1].tensor_split(len(xs))[r],
    ),
    "scatterv of pieces": ("scatterv", {"root": LAST}, on_last(pieces), lambda xs, r: xs[-1][r]),
    "alltoallv": ("alltoallv", {}, pieces, lambda xs, r: [x[r] for x in xs]),
    "alltoallv of a stack": ("alltoallv", {}, stack, lambda xs, r: [x[r] for x in xs]),
    "allreduce_many": (
        "allreduce_many",
        {"op": "mean"},
        named,
        lambda xs, r: {key: sum(x[key] for x in xs) / len(xs) for key in xs[0]},
    ),
    "nested allreduce_many": (
        "allreduce_many",
        {},
        nested,
        lambda xs, r: [sum(column) for column in zip(*map(flat, xs), strict=True)],
    ),
    "nested broadcast_many": (
        "broadcast_many",
        {"root": LAST},
        on_last(nested),
        lambda xs, r: xs[-1],
    ),
    "broadcast_many": ("broadcast_many", {"root": LAST}, named, lambda xs, r: xs[-1]),
    "broadcast_many to nothing": (
        "broadcast_many",
        {"root": LAST},
        on_last(named),
        lambda xs, r: xs[-1],
    ),
}
ONE_SIDED = {
    "reduce": ("reduce", {"op": "mean"}, one, lambda xs, r: xs[0]),
    "gather": ("gather", {}, one, lambda xs, r: torch.stack(xs)),
    "gatherv": ("gatherv", {}, rows, lambda xs, r: xs[0]),
}


def assert_gradients(mine, wanted):
    for x, reference in zip(flat(mine), flat(wanted), strict=True):
        found, expected = (
            torch.zeros_like(t) if t.grad is None else t.grad for t in (x, reference)
        )
        torch.testing.assert_close(found, expected)


def check(group, case, *, blocks=True):
    method, options, make, compute = case
    rank, size = group.rank, group.size
    options = {name: size - 1 if value is LAST else value for name, value in options.items()}
    xs, x = [make(r, size) for r in range(size)], make(rank, size)
    sum(loss_of(compute(xs, r), r) for r in range(size)).backward()
    call = getattr(group, method if blocks else f"i{method}")
    result = call(x, **options) if blocks else call(x, **options).wait()
    for y, wanted in zip(flat(result), flat(compute(xs, rank)), strict=True):
        torch.testing.assert_close(y, wanted)
        assert y.requires_grad == wanted.requires_grad
    loss_of(result, rank).backward()
    assert_gradients(x, xs[rank])
    assert group.label == ""


@pytest.mark.parametrize("blocks", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_gradients_are_those_of_one_process(world, name, blocks):
    check(world, CASES[name], blocks=blocks)


@pytest.mark.parametrize("name", [*CASES, *ONE_SIDED])
def test_gradients_on_a_dummy(name):
    check(mpicoll.Dummy(), (CASES | ONE_SIDED)[name])


def test_gradients_through_wrappers(world):
    turns = RoundRobin([world.dup() for _ in range(3)])
    with Managed(FaultInjector(ErrorSwallowing(turns))) as group:
        group.begin_step()
        for index, case in enumerate(CASES.values()):
            check(group, case, blocks=index % 2)
        assert group.should_commit()


@pytest.mark.parametrize("name", ["sum", "scan", "allgather", "alltoall", "allreduce_many"])
def test_second_derivatives(world, name):
    method, options, make, compute = CASES[name]

    def penalty(loss, x):
        inputs = [t for t in flat(x) if t.requires_grad]
        return sum(g.pow(2).sum() for g in torch.autograd.grad(loss, inputs, create_graph=True))

    xs, x = [make(r, world.size) for r in range(world.size)], make(world.rank, world.size)
    penalty(sum(loss_of(compute(xs, r), r) for r in range(world.size)), xs).backward()
    penalty(loss_of(getattr(world, method)(x, **options), world.rank), x).backward()
    assert_gradients(x, xs[world.rank])


def test_ranks_go_back_in_one_order_whichever_thread_ends_the_calls(world):
    x = torch.ones(2, requires_grad=True)
    works = [world.iallreduce(x * factor) for factor in range(4)]
    works.append(world.ibroadcast(None if world.rank else x))
    if world.rank:

        def wait():
            with torch.inference_mode():
                works[2].wait()

        (thread := threading.Thread(target=wait)).start()
        thread.join()
    sum(mpicoll.wait_all(works[::-1] if world.rank else works)).sum().backward()
    assert x.grad.tolist() == [world.size * (6 + (world.rank == 0))] * 2


def test_a_result_that_is_only_logged_costs_no_further_call(world):
    weight = torch.nn.Parameter(torch.ones(2))
    loss = (weight * 3).sum()
    assert world.allreduce(loss).item() == 6 * world.size
    assert world.allreduce(loss.detach() if world.rank else loss).item() == 6 * world.size
    assert (world.reduce(loss) is None) == (world.rank > 0)
    assert world.broadcast(None if world.rank else weight).tolist() == [1, 1]
    issued = world._engine.issued
    loss.backward()
    assert (weight.grad.tolist(), world._engine.issued) == ([3, 3], issued)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_there_is_no_history_outside_grad_mode_or_with_out(world, mode):
    x = torch.ones(4, requires_grad=True)
    with mode():
        results = [world.allreduce(x), world.iallgather(x[::2]).wait()]
        results += [world.broadcast(None if world.rank else x), *world.allreduce_many([x])]
    results.append(world.allreduce(x, out=torch.zeros(4)))
    assert not any(result.requires_grad for result in results)


@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (lambda g, x: g.allreduce(x, op="max"), "allgather"),
        (lambda g, x: g.iscan(x, op="prod").wait(), "op='prod' has no gradient"),
        (lambda g, x: g.allreduce_many({"a": x}, op="min")["a"], "allgather"),
        (lambda g, x: g.sendrecv(x, (g.rank + 1) % g.size, (g.rank - 1) % g.size), "alltoallv"),
        (lambda g, x: g.reduce(x), "Use allreduce"),
        (lambda g, x: g.igather(x).wait(), "Use allgather"),
        (lambda g, x: g.gatherv(x), "Use allgatherv"),
        (lambda g, x: g.exscan(x), "Use scan"),
    ],
)
def test_a_call_with_no_adjoint_raises_in_backward(world, call, remedy):
    if (result := call(world, torch.ones(2, requires_grad=True))) is not None:
        with pytest.raises(RuntimeError, match=remedy):
            result.sum().backward()


@pytest.mark.parametrize("how", ["plain", "numpy", "no_grad", "out"])
def test_a_rank_that_cannot_go_back_is_named(world, how):
    x = torch.ones(2, requires_grad=True)
    if world.rank != 1:
        with pytest.raises(MismatchError, match="rank 1's result does not require grad") as caught:
            world.allreduce(x).sum().backward()
        assert caught.value.ranks == (1,)
        return
    given = {"plain": x.detach(), "numpy": np.ones(2, "f4")}.get(how, x)
    with torch.set_grad_enabled(how != "no_grad"):
        result = world.allreduce(given, out=torch.zeros(2) if how == "out" else None)
    assert result.tolist() == [world.size] * 2
    assert not getattr(result, "requires_grad", False)


def test_an_empty_piece_of_another_shape(world):
    x = torch.ones((2, 3) if world.rank else (0,), requires_grad=True)
    world.allgatherv(x).sum().backward()
    assert torch.equal(x.grad, torch.full_like(x, world.size))
    rows = world.allgatherv(x if world.rank else x.detach())
    if world.rank:
        with pytest.raises(MismatchError, match="rank 0's result does not require grad"):
            rows.sum().backward()


def test_ranks_that_differ_in_one_entry_are_told(world):
    entries = [torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=world.rank == 0)]
    with pytest.raises(MismatchError, match="backward"):
        sum(world.allreduce_many(entries)).sum().backward()


def test_a_backward_pass_pairs_with_no_other_call(world):
    x = torch.ones(2, requires_grad=True)
    first, second = world.allreduce(x), world.allreduce(x)
    with pytest.raises(MismatchError, match=r"backward\(\) of allreduce #"):
        world.allreduce(torch.ones(2)) if world.rank else first.sum().backward()
    with pytest.raises(MismatchError, match="every rank has to run"):
        (second if world.rank else first).sum().backward()
    with RoundRobin([world.dup(), world.dup()]) as group:  # each numbers its call 1
        first, second = group.allreduce(x), group.allreduce(x)
        with pytest.raises(MismatchError, match="label"):
            (second if world.rank else first).sum().backward()
    assert x.grad is None


def test_a_failed_backward_pass_is_swallowed_only_if_the_call_came_through_the_wrapper(world):
    x = torch.ones(2, requires_grad=True)
    faulty = FaultInjector(world)
    safe = ErrorSwallowing(faulty)
    swallowed, bare, stale = safe.allreduce(x), faulty.allreduce(x), safe.allreduce(x)
    faulty.inject("raise")
    swallowed.sum().backward()
    assert "injected" in str(safe.error) and x.grad.tolist() == [0, 0]
    faulty.inject("raise")
    with pytest.raises(mpicoll.CollectiveError, match="injected"):
        bare.sum().backward()
    safe.configure(world)
    with pytest.raises(RuntimeError, match="Redo the forward pass"):
        stale.sum().backward()


def test_a_managed_step_whose_backward_pass_fails_is_redone(world):
    x = torch.ones(2, requires_grad=True)
    outcomes = []
    with Managed(faulty := FaultInjector(world.dup())) as group:
        for attempt in range(2):
            group.begin_step()
            x.grad, total = None, group.allreduce(x)
            if attempt == 0:
                faulty.inject("raise", ranks=[1])
            if total is not None:
                total.sum().backward()
            outcomes.append(group.should_commit())
    assert (outcomes, x.grad.tolist()) == ([False, True], [world.size] * 2)
