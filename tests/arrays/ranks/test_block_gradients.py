"""The adjoints of the calls that cut along an axis, or send rows to ranks."""

import pytest
import torch
from test_autograd import LAST, check, leaf, on_last

import mpicoll

pytestmark = pytest.mark.mpi


def columns(r, n):
    return leaf(r, shape=(n + 1, (r + 2) % 3, 2))


def redistributed(old, new):
    options = {"from_axis": old, "to_axis": new}
    return "redistribute", options, columns, lambda xs, r: blocks(xs, old, new)[r]


def blocks(xs, old, new):
    return torch.cat(xs, old).tensor_split(len(xs), new)


CASES = {
    "allgatherv": ("allgatherv", {"axis": -2}, columns, lambda xs, r: torch.cat(xs, 1)),
    "scatterv": (
        "scatterv",
        {"root": LAST, "axis": 1},
        on_last(lambda r, n: leaf(r, shape=(2, n + 1))),
        lambda xs, r: xs[-1].tensor_split(len(xs), 1)[r],
    ),
    "scatterv of pieces": (
        "scatterv",
        {"root": LAST, "axis": 1},
        on_last(lambda r, n: [columns(peer, n) for peer in range(n)]),
        lambda xs, r: xs[-1][r],
    ),
    "transpose": redistributed(1, 0),
    "transpose of later axes": redistributed(-2, 2),
    "rebalance": redistributed(1, 1),
}


def dst_of(rank, size):
    return (torch.arange((rank + 2) % 3 * 4) * 7 + rank) // 2 % size


def particles(r, n):
    count = len(dst_of(r, n))
    entries = {"x": leaf(r, shape=(count, 3)), "id": torch.arange(count) + 100 * r}
    return dict(sorted({**entries, "v": leaf(r, 1, shape=(count,))}.items(), reverse=r % 2 == 1))


def arriving(xs, rank):
    return torch.cat([x[dst_of(src, len(xs)) == rank] for src, x in enumerate(xs)])


def exchanges(group):
    options = {"dst": dst_of(group.rank, group.size), "return_counts": group.rank % 2 == 0}
    yield "exchange", options, lambda r, n: particles(r, n)["x"], arriving
    yield (
        "exchange",
        options,
        particles,
        lambda xs, r: {key: arriving([x[key] for x in xs], r) for key in xs[0]},
    )
    yield (
        "exchange",
        options,
        lambda r, n: (particles(r, n)["id"], particles(r, n)["v"]),
        lambda xs, r: [arriving(column, r) for column in zip(*xs, strict=True)],
    )


@pytest.mark.parametrize("waits", [True, False])
def test_gradients_of_blocks_are_those_of_one_process(world, waits):
    for group in world, mpicoll.Dummy():
        for case in (*CASES.values(), *exchanges(group)):
            check(group, case, blocks=waits)


def test_what_is_written_has_a_new_version(world):
    x, size = torch.ones(world.size, 1), world.size
    turned, joined, came = torch.ones(1, size), torch.ones(size, size), torch.ones(size, 1)
    world.redistribute(x, 1, 0, out=turned)
    world.allgatherv(x, axis=1, out=joined)
    world.exchange({"x": x}, torch.arange(size), out={"x": came})
    assert [t._version > 0 for t in (turned, joined, came, x)] == [True, True, True, False]
