"""A grid's calls against NumPy on the whole array, and what ranks that differ are told."""

import itertools
import os
import tracemalloc

import memories
import numpy as np
import pytest
import reference
from layouts import LAYOUTS, Placed
from memories import fetch, place
from reference import assert_same

import mpicoll
from mpicoll import MismatchError, PeerError

pytestmark = pytest.mark.mpi

DTYPES = reference.REDUCIBLE + reference.ONLY_MOVED
DRAWS = int(os.environ.get("TEST_GRIDS", 12 if memories.USES_GPU else 60))


def indices_of(grid, coords):
    parts = zip(grid.shape, grid.dims, coords, strict=True)
    return [np.array_split(np.arange(length), ranks)[coord] for length, ranks, coord in parts]


def with_ghosts(grid, whole, widths, ghosts):
    """This rank's block amid `ghosts`, before and after an exchange."""
    before, after, here, there = ghosts.copy(), ghosts.copy(), [], []
    own = indices_of(grid, grid.coords)
    for length, wraps, width, cells in zip(grid.shape, grid.periodic, widths, own, strict=True):
        start = cells[0] if len(cells) else length
        places = range(start - width, start + len(cells) + width)
        known = [
            (i, p % length) for i, p in enumerate(places) if length and (wraps or 0 <= p < length)
        ]
        here.append([i for i, _ in known])
        there.append([p for _, p in known])
    inside = [width + np.arange(len(cells)) for width, cells in zip(widths, own, strict=True)]
    before[np.ix_(*inside)] = whole[np.ix_(*own)]
    after[np.ix_(*here)] = whole[np.ix_(*there)]
    return before, after


def padded(grid, widths):
    return tuple(s.stop - s.start + 2 * w for s, w in zip(grid.block, widths, strict=True))


def pick(random, options):
    return options[random.integers(len(options))]


def draw_grid(world, random, lengths):
    axes = int(random.integers(1, 4))
    shape = [pick(random, lengths) for _ in range(axes)]
    every = itertools.product(range(1, world.size + 1), repeat=axes)
    dims = pick(random, [dims for dims in every if np.prod(dims) == world.size])
    grid = world.grid(shape, dims=dims, periodic=random.random(axes) < 0.6)
    widest = [max(length // ranks, 1) for length, ranks in zip(shape, dims, strict=True)]
    return grid, tuple(min(pick(random, [0, 1, 1, 2, 3]), most) for most in widest)


def call(grid, name, random, *arguments, **options):
    if random.random() < 0.7:
        return getattr(grid, name)(*arguments, **options)
    return getattr(grid, f"i{name}")(*arguments, **options).wait()


def check_fill(grid, whole, widths, own, layout):
    shape = padded(grid, widths) + whole.shape[len(widths) :]
    before, after = with_ghosts(grid, whole, widths, reference.values(whole.dtype, shape, 5))
    u = Placed(before, layout)
    assert call(grid, "fill_halo", own, u.array, halo=widths) is u.array
    assert_same(fetch(u.array), after)
    assert u.neighbours_are_untouched()


def check_move(grid, name, own, x, wanted, **options):
    x = None if x is None else Placed(x, pick(own, LAYOUTS)).array
    out = None
    if wanted is not None and (own.random() < 0.5 or [memories.own_kind()] != memories.KINDS):
        out = Placed(reference.values(wanted.dtype, wanted.shape, 6), pick(own, LAYOUTS))
    result = call(grid, name, own, x, out=out and out.array, **options)
    if wanted is None:
        assert result is None
        return
    assert_same(fetch(result), wanted)
    assert out is None or (result is out.array and out.neighbours_are_untouched())


def test_drawn_grids(world):
    for seed in range(DRAWS):
        random, own = np.random.default_rng(seed), np.random.default_rng([seed, world.rank])
        world.label = f"seed {seed}"
        grid, widths = draw_grid(world, random, [0, 1, 1, 2, 2, 3, 4, 5, 7, 9, 12, 17])
        further = pick(random, [(), (), (), (3,), (2, 1), (0,)])
        whole = reference.values(pick(random, DTYPES), grid.shape + further, seed)
        root = int(random.integers(world.size))
        zeros = np.zeros(padded(grid, widths) + further, whole.dtype)
        bare, filled = with_ghosts(grid, whole, widths, zeros)
        on_root = whole if world.rank == root else None
        check_move(grid, "scatter", own, on_root, bare, halo=widths, root=root)
        check_fill(grid, whole, widths, own, pick(own, LAYOUTS))
        check_move(grid, "gather", own, filled, on_root, halo=widths, root=root)
        check_move(grid, "allgather", own, filled, whole, halo=widths)


@pytest.mark.parametrize(
    ("shape", "further", "dtype"),
    [((12, 70_001), (), "f4"), ((12, 131, 67), (), "S3"), ((12, 2), (9, 5003), "u1")],
    ids=["long rows", "odd runs", "large cells"],
)
@pytest.mark.parametrize("layout", ["plain", "fortran"])
def test_faces_of_many_packets(world, shape, further, dtype, layout):
    grid = world.grid(shape, dims=[world.size] + [1] * (len(shape) - 1), periodic=True)
    whole = reference.values(np.dtype(dtype), shape + further, 1)
    check_fill(grid, whole, (2, 1, 3)[: len(shape)], np.random.default_rng(world.rank), layout)


def test_blocks_coords_and_neighbours(world):
    grid = world.grid((7, 5), dims=(0, 2 - world.size % 2), periodic=(False, True))
    assert grid.shape == (7, 5) and np.prod(grid.dims) == world.size
    assert grid.coords == np.unravel_index(world.rank, grid.dims)
    for part, cells in zip(grid.block, indices_of(grid, grid.coords), strict=True):
        assert list(range(part.start, part.stop)) == cells.tolist()
    ranks = np.arange(world.size).reshape(grid.dims)
    row, column = grid.coords
    for step in range(-3, 4):
        is_inside = 0 <= row + step < grid.dims[0]
        assert grid.neighbor(0, step) == (ranks[row + step, column] if is_inside else None)
        assert grid.neighbor(-1, step) == ranks[row, (column + step) % grid.dims[1]]
    with grid.along(0) as down, grid.along(1) as across:
        assert down.allgather(world.rank).tolist() == ranks[:, column].tolist()
        assert across.allgather(world.rank).tolist() == ranks[row].tolist()
        assert grid.along(-2) is down
    with grid.along(0) as again:
        assert again is not down and again.rank == row


def test_only_a_records_own_fields_are_written(world):
    grid = world.grid(2 * world.size, periodic=True)
    records = np.zeros(4, [("a", "i4"), ("other", "f8"), ("b", "i2")])
    records["a"][1:3], records["other"] = world.rank + 1, world.rank
    grid.fill_halo(records[["a", "b"]])
    sides = [grid.neighbor(0, step) + 1 for step in (-1, 0, 0, 1)]
    assert records["a"].tolist() == sides and (records["other"] == world.rank).all()


def test_empty_blocks_take_the_others_dtype_and_strings_the_widest(world):
    grid = world.grid(1)
    assert grid.allgather([[1, 2]] if world.rank == 0 else []).tolist() == [[1, 2]]
    words = ["x" * (rank + 1) for rank in range(world.size)]
    assert world.grid(world.size).allgather([words[world.rank]]).tolist() == words


def test_out_may_overlap_the_input(world):
    grid, whole = (
        world.grid((2 * world.size, 3), dims=(0, 1)),
        np.arange(6.0 * world.size).reshape(-1, 3),
    )
    x = whole.copy()
    assert_same(grid.scatter(x, out=x[-2:]), whole[grid.block])
    assert_same(grid.allgather(x[-2:], out=x), whole)


def ring(world, halo=1, dtype="f8", further=()):
    """A periodic grid, and this rank's array with its rank in every cell."""
    grid = world.grid(4 * world.size, periodic=True)
    return grid, place(np.full((4 + 2 * halo, *further), world.rank, dtype))


def test_exchanges_in_flight_keep_apart_from_each_other_and_from_messages(world):
    grid, _ = ring(world)
    before, after = grid.neighbor(0, -1), grid.neighbor(0, 1)
    listening = world.irecv(mpicoll.ANY_SOURCE)
    fields = [place(np.full(6, 10 * index + world.rank)) for index in range(5)]
    works = [grid.ifill_halo(u) for u in fields[:3]]
    total = world.iallreduce(1)
    works += [grid.ifill_halo(u) for u in fields[3:]]
    for index, u in enumerate(mpicoll.wait_all(works)):
        assert (fetch(u) - 10 * index).tolist() == [before, *[world.rank] * 4, after]
    assert total.wait() == world.size and not listening.done()
    world.barrier()
    world.send(7, after)
    assert listening.wait() == 7


def test_the_history_numbers_them_among_the_collectives(world):
    grid, u = ring(world)
    grid.gather(grid.fill_halo(u), halo=1)
    made, filled, gathered = world.history()[-3:]
    assert [made.call, filled.call, gathered.call] == ["grid", "fill_halo", "grid_gather"]
    assert (filled.number, filled.dtype, filled.shape) == (made.number + 1, "float64", (6,))
    assert gathered.root == 0


def test_a_warm_exchange_allocates_no_array(world):
    grid = world.grid((8 * world.size, 20_000), dims=(0, 1), periodic=True)
    u = grid.fill_halo(np.zeros((10, 20_002)))
    tracemalloc.start()
    try:
        for _ in range(20):
            grid.fill_halo(u)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < u[0].nbytes // 2


def is_near_the_last(world):
    return world.rank in (0, world.size - 2, world.size - 1)


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize(
    ("field", "odd", "values"),
    [
        ("halo", {"halo": 2}, ["halo=(1,)", "halo=(2,)"]),
        ("halo", {"halo": 0}, ["halo=(1,)", "halo=(0,)"]),
        ("dtype", {"dtype": "i8"}, ["float64", "int64"]),
        ("shape", {"further": (40_000,)}, ["(...,)", "(..., 40000)"]),
        ("label", {}, ["'step 7'"]),
    ],
)
def test_neighbours_that_differ_are_told_each_ones_value(world, blocking, field, odd, values):
    is_last = world.rank == world.size - 1
    options = odd if is_last else {}
    grid, u = ring(world, **options)
    world.label = "step 7" if is_last and field == "label" else ""
    halo = options.get("halo", 1)
    finish = (lambda: grid.fill_halo(u, halo)) if blocking else grid.ifill_halo(u, halo).wait
    if not is_near_the_last(world):
        finish()
        return
    with pytest.raises(MismatchError, match=f"ranks differ in {field}\\.") as caught:
        finish()
    assert all(value in str(caught.value) for value in values), caught.value
    assert (fetch(u) == world.rank).all()


def read_only(u):
    u.flags.writeable = False
    return u


BAD = {
    "a wrong shape": (np.ones(7), 1, ValueError, r"must have shape \(6,\)"),
    "no axes": (np.ones(()), 1, ValueError, "must have shape"),
    "read-only": (read_only(np.ones(6)), 1, ValueError, "read-only"),
    "overlapping": (np.ndarray(6, float, bytearray(8), 0, (0,)), 1, ValueError, "overlaps itself"),
    "a list": ([0.0] * 6, 1, TypeError, "must be an array"),
    "None": (None, 1, TypeError, "is None"),
    "objects": (np.ones(6, object), 1, TypeError, "Python objects"),
    "masked": (np.ma.ones(6), 1, TypeError, "masked"),
    "a negative halo": (np.ones(2), -1, ValueError, "from 0"),
    "a float halo": (np.ones(6), 1.0, TypeError, "integer"),
    "a halo of True": (np.ones(6), True, TypeError, "integer"),
    "a tuple of a float": (np.ones(6), (1.0,), TypeError, "integer"),
    "two halos": (np.ones(6), (1, 1), ValueError, "each of 1 axes"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_argument_is_a_peer_error_on_its_neighbours(world, name):
    grid, u = ring(world)
    x, halo, error, phrase = BAD[name]
    for known in (1, (1,)):
        grid.fill_halo(np.ones(6), known)
    if world.rank == world.size - 1:
        with pytest.raises(error, match=phrase):
            grid.fill_halo(x, halo)
    elif is_near_the_last(world):
        with pytest.raises(PeerError, match=phrase) as caught:
            grid.fill_halo(u)
        assert caught.value.ranks == (world.size - 1,) and (fetch(u) == world.rank).all()
    else:
        grid.fill_halo(u)


def test_a_halo_wider_than_some_block_is_refused_on_every_rank(world):
    grid = world.grid(3 * world.size - 1, periodic=True)
    u = grid.scatter(np.ones(grid.shape), halo=3)
    with pytest.raises(ValueError, match="wider than the narrowest block along axis 0, of 2"):
        grid.fill_halo(u, 3)
    assert u.sum() == len(u) - 6
    assert grid.fill_halo(u[1:-1], 2).all()


@pytest.mark.mpi(min_size=3)
def test_trying_again_does_not_pair_with_the_next_step_of_ranks_that_saw_no_error(world):
    grid, u = world.grid(4 * world.size), np.ones(6)
    last = world.size - 1
    if world.rank < last - 1:
        grid.fill_halo(u)
    else:
        with pytest.raises(MismatchError, match="dtype"):
            grid.fill_halo(u.astype(int) if world.rank == last else u)
    if world.rank in (last - 2, last - 1):
        with pytest.raises(MismatchError, match=f"earlier exchange failed on ranks? {last - 1}"):
            grid.fill_halo(u)
    else:
        grid.fill_halo(u)
    world.barrier()
    grid.fill_halo(u)


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize(
    ("field", "odd"),
    [("grid", {"shape": (91, 8)}), ("dims", {"dims": (1, 0)}), ("periodic", {"periodic": True})],
)
def test_ranks_that_differ_in_their_grid(world, field, odd):
    usual = {"shape": (90, 8), "dims": (0, 1)}
    is_last = world.rank == world.size - 1
    with pytest.raises(MismatchError, match=f"ranks differ in {field}\\.") as caught:
        world.grid(**(usual | odd if is_last else usual))
    assert caught.value.ranks == (world.size - 1,)
    grids = world.grid(**usual), world.grid(**usual | odd)
    for grid in grids:
        assert f"grid={grid.shape}, dims={grid.dims}, periodic={grid.periodic}" in str(caught.value)
    with pytest.raises(MismatchError, match=f"ranks differ in {field}\\."):
        grids[is_last].scatter(np.ones((90, 8)))
    with pytest.raises(MismatchError, match=r"ranks differ in along\."):
        grids[0].along(int(is_last))


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("name", ["scatter", "gather", "allgather"])
def test_moves_are_checked(world, name):
    grid, is_last = world.grid(4 * world.size), world.rank == world.size - 1
    move = getattr(grid, name)

    def arrays(halo):
        pair = np.ones(4 + 2 * halo), np.zeros(4 * world.size)
        return (pair[1] + 1, pair[0] - 1) if name == "scatter" else pair

    x, out = arrays(int(is_last))
    with pytest.raises(MismatchError, match=r"differ in halo(.|\n)*\(0,\)(.|\n)*\(1,\)"):
        move(x, halo=int(is_last), out=out)
    assert not out.any()
    x, out = arrays(1)
    with pytest.raises(PeerError if world.rank else ValueError, match="x must have"):
        move(x if world.rank else x[1:], halo=1, out=out)
    with pytest.raises(PeerError if world.rank else ValueError, match="out must have shape"):
        move(x, halo=1, out=out if world.rank else out[1:])
    with pytest.raises(MismatchError, match="differ in call"):
        world.allreduce(x) if is_last else move(x, halo=1, out=out)
    if name != "scatter":
        with pytest.raises(MismatchError, match="differ in dtype"):
            move(x.astype("f4") if is_last else x, halo=1, out=out)
    assert not out.any()


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("blocking", [True, False])
def test_a_skipped_exchange_fails_the_next_collective_at_once(world, blocking):
    group = world.dup()
    grid, u = ring(group)
    with pytest.raises((MismatchError, mpicoll.GroupClosedError)) as caught:
        if world.rank:
            grid.fill_halo(u) if blocking else grid.ifill_halo(u).wait()
        group.allreduce(1.5)
    assert "ranks differ in call #2: rank" in str(caught.value)
    assert "made fill_halo, and rank 0 allreduce(dtype=float64" in str(caught.value)
    assert world.rank or type(caught.value) is MismatchError
    group.close()


@pytest.mark.mpi(min_size=2)
def test_exchanges_on_different_grids(world):
    group = world.dup()
    grids = [group.grid(4 * world.size, periodic=wraps) for wraps in (True, False)]
    told = []
    for make in (lambda: grids[world.rank == 0].fill_halo(np.ones(6)), group.barrier):
        try:
            make()
        except (MismatchError, mpicoll.GroupClosedError) as error:
            told.append(str(error))
    # From 3 ranks on, the last one waits for a face that never comes, and the group breaks.
    assert told and all("ranks differ in" in text for text in told), told
    group.close()
