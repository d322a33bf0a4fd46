"""The `v` calls along any axis, redistribute and exchange, against NumPy on the whole array."""

import collections
import os
import random
from functools import partial
from itertools import permutations

import numpy as np
import pytest
import reference
from layouts import LAYOUTS, Placed
from memories import Memory, fetch, kind_of, own_kind, place

import mpicoll
from mpicoll import ErrorSwallowing, Managed, MismatchError, PeerError, RoundRobin

pytestmark = pytest.mark.mpi

SEED = int(os.environ.get("TEST_SEED", "2026"))
EXAMPLES = int(os.environ.get("TEST_EXAMPLES", "400")) // 8
DTYPES = reference.REDUCIBLE + reference.ONLY_MOVED
UNSET = 77


def assert_same(found, wanted):
    found = fetch(found)
    assert (found.dtype.newbyteorder("="), found.shape) == (wanted.dtype, wanted.shape)
    assert found.astype(wanted.dtype).tobytes() == wanted.tobytes()


def blocks_of(whole, axis, counts):
    return np.split(whole, np.cumsum(counts)[:-1], axis)


class Trial:
    """All ranks draw the arrays alike, and each its own way to pass them."""

    def __init__(self, group, seed):
        self.group, self.seed = group, seed
        self.shared, self.own = random.Random(seed), random.Random(f"{seed} {group.rank}")
        self.root = self.shared.randrange(group.size)
        self._placed = []

    def whole(self, shape=None):
        draw = self.shared
        if shape is None:
            shape = [draw.choice([0, 1, 1, 2, 3, 5, 7, 8]) for _ in range(draw.randint(1, 4))]
            shape[draw.randrange(len(shape))] *= draw.choice([1, 1, 1, 30, 300])
        return reference.values(draw.choice(DTYPES), shape, draw.getrandbits(32))

    def counts(self, total):
        cuts = sorted(self.shared.randint(0, total) for _ in range(self.group.size - 1))
        return np.diff([0, *cuts, total]).tolist()

    def axis(self, axis, ndim):
        """Now and then the ranks count it from different ends."""
        draw = self.own if self.shared.random() < 0.2 else self.shared
        return axis - ndim * draw.randrange(2)

    def input(self, values):
        self._placed.append(Placed(values, self.own.choice(("plain",) * 8 + LAYOUTS)))
        return self._placed[-1].array

    def out(self, wanted):
        return self.input(np.zeros_like(wanted))

    def wants_out(self):
        return self.own.random() < 0.5

    def call(self, name, *args, **options):
        if self.own.random() < 0.3:
            return getattr(self.group, f"i{name}")(*args, **options).wait()
        return getattr(self.group, name)(*args, **options)

    def check(self, name, wanted, *args, counts_wanted=None, **options):
        out = self.out(wanted) if wanted is not None and self.wants_out() else None
        result = self.call(name, *args, out=out, **options)
        if wanted is None:
            assert result is None
            return
        if options.get("return_counts"):
            result, counts = result
            assert counts == counts_wanted
        assert out is None or result is out
        assert_same(result, wanted)
        assert all(placed.neighbours_are_untouched() for placed in self._placed)


def gather(trial, whole=None, axis=None, name=None):
    rank, whole = trial.group.rank, trial.whole() if whole is None else whole
    axis = trial.shared.randrange(whole.ndim) if axis is None else axis
    counts = trial.counts(whole.shape[axis])
    options = {"axis": trial.axis(axis, whole.ndim), "return_counts": trial.own.random() < 0.5}
    name = name or trial.shared.choice(["gatherv", "allgatherv"])
    if name == "gatherv":
        options["root"] = trial.root
    wanted = whole if name == "allgatherv" or rank == trial.root else None
    x = trial.input(blocks_of(whole, axis, counts)[rank])
    trial.check(name, wanted, x, counts_wanted=counts, **options)


def scatter(trial, whole=None, axis=None):
    group, whole = trial.group, trial.whole() if whole is None else whole
    axis = trial.shared.randrange(whole.ndim) if axis is None else axis
    counts, way = trial.counts(whole.shape[axis]), trial.shared.choice(["even", "counts", "pieces"])
    blocks = blocks_of(whole, axis, counts)
    if way == "even":
        blocks = np.array_split(whole, group.size, axis)
    x, given = None, trial.axis(axis, whole.ndim)
    if group.rank == trial.root:
        x = list(map(place, blocks)) if way == "pieces" else trial.input(whole)
    counts = counts if way == "counts" else None
    trial.check("scatterv", blocks[group.rank], x, root=trial.root, counts=counts, axis=given)


def redistribute(trial, whole=None, axes=None):
    group, whole = trial.group, trial.whole() if whole is None else whole
    old, new = axes or (trial.shared.randrange(whole.ndim) for _ in range(2))
    x = trial.input(blocks_of(whole, old, trial.counts(whole.shape[old]))[group.rank])
    counts = trial.counts(whole.shape[new]) if trial.shared.random() < 0.5 else None
    blocks = blocks_of(whole, new, counts) if counts else np.array_split(whole, group.size, new)
    axes = trial.axis(old, whole.ndim), trial.axis(new, whole.ndim)
    trial.check("redistribute", blocks[group.rank], x, *axes, counts=counts)


def exchange(trial, length=None):
    group, draw, rank = trial.group, trial.shared, trial.group.rank
    length = length or draw.choice([0, 1, 3, 10, 100, 3000])
    container = draw.choice([None, tuple, dict])
    rows = [(), (), (3,), (2, 2), (0,), (5,)]
    wholes = [trial.whole((length, *draw.choice(rows))) for _ in range(draw.randint(1, 4))]
    wholes = wholes if container else wholes[:1]
    receivers = draw.sample(range(group.size), draw.randint(1, group.size))
    dst = np.random.default_rng(trial.seed).choice(receivers, length)
    src = np.repeat(np.arange(group.size), trial.counts(length))
    wanted = [whole[dst == rank] for whole in wholes]
    counts = np.bincount(src[dst == rank], minlength=group.size).tolist()
    own_dst = dst[src == rank].astype(trial.own.choice(reference.INTEGERS))
    own_dst = own_dst.tolist() if trial.own.random() < 0.2 else trial.input(own_dst)
    xs = [trial.input(whole[src == rank]) for whole in wholes]
    if container is None:
        options = {"return_counts": trial.own.random() < 0.5, "counts_wanted": counts}
        trial.check("exchange", wanted[0], xs[0], own_dst, **options)
        return

    def contain(arrays):
        entries = trial.own.sample(list(enumerate(arrays)), len(arrays))
        return {f"field {i}": x for i, x in entries} if container is dict else tuple(arrays)

    rows, out = contain(xs), contain(list(map(trial.out, wanted))) if trial.wants_out() else None
    result, came = trial.call("exchange", rows, own_dst, out=out, return_counts=True)
    assert came == counts and type(result) is container
    if out is not None:
        assert result is out
    elif container is dict:
        assert list(result) == list(rows)
    for index, array in enumerate(wanted):
        assert_same(result[f"field {index}" if container is dict else index], array)


CHECKS = gather, scatter, redistribute, exchange


@pytest.mark.parametrize("check", CHECKS)
def test_drawn_blocks(world, check):
    for seed in range(SEED, SEED + EXAMPLES):
        try:
            check(Trial(world, seed))
        except BaseException as error:
            raise AssertionError(f"with seed {seed}") from error


def test_blocks_of_several_rounds_and_waves(world):
    whole = np.arange(3 * 701 * 1201, dtype="f4").reshape(3, 701, 1201)
    for seed, axes in enumerate([(1, 2), (2, 0), (2, 2)]):
        redistribute(Trial(world, seed), whole, axes)
    gather(Trial(world, 1), whole, 1, "gatherv")
    gather(Trial(world, 2), whole, 2, "allgatherv")
    scatter(Trial(world, 3), whole, 2)
    for seed in range(3):
        exchange(Trial(world, seed), 150_001)


def test_on_a_dummy_and_through_wrappers(world):
    turns = RoundRobin([world.dup() for _ in range(2)])
    with Managed(ErrorSwallowing(turns)) as wrapped:
        wrapped.begin_step()
        for seed in range(5):
            for group in [wrapped, mpicoll.Dummy()][: 1 if world.rank else 2]:  # it has GPU 0
                for check in CHECKS:
                    check(Trial(group, seed))
        assert wrapped.should_commit()


def test_results_are_of_the_inputs_kind(world):
    x = place(np.ones((world.size, 2), "f4"))
    dst = list(range(world.size))
    results = [world.allgatherv(x, axis=1), world.redistribute(x, 1, 0), world.exchange(x, dst)]
    mixed = world.exchange({"x": x, "id": np.arange(world.size)}, dst)
    assert {kind_of(result) for result in (*results, mixed["x"])} == {own_kind()}
    assert kind_of(mixed["id"]) == "numpy"


def test_a_named_tuple_stays_one(world):
    Particles = collections.namedtuple("Particles", "position mass")
    came = world.exchange(Particles(place(np.ones((1, 3))), [world.rank]), [0])
    assert type(came) is Particles
    assert came.mass.tolist() == (list(range(world.size)) if world.rank == 0 else [])


@pytest.mark.parametrize("side", [2, 150])
def test_out_may_be_the_inputs_memory(world, side):
    rank, size = world.rank, world.size
    whole = np.arange((side * size) ** 2, dtype="f8").reshape(side * size, -1)
    memory = Memory(np.array_split(whole, size)[rank].copy().reshape(-1).view("u1"), own_kind())
    x, out = (memory.view(shape, whole.dtype, 0) for shape in permutations([side, side * size]))
    assert_same(world.redistribute(x, 0, 1, out=out), np.array_split(whole, size, 1)[rank])
    rows = place(whole[:, rank])
    world.exchange(rows, np.arange(side * size) % size, out=rows)
    assert_same(rows, whole[rank::size, :size].T.ravel())


def test_an_empty_block_takes_the_others_dtype_and_shape(world):
    last, whole = world.size - 1, np.arange(24, dtype="i2").reshape(2, 3, 4)
    has_all = world.rank == last
    for nothing in [], np.empty((5, 0, 1), "f4"):
        x = place(whole) if has_all else nothing
        assert_same(world.allgatherv(x, axis=1), whole)
        assert_same(world.redistribute(x, 1, -1), np.array_split(whole, world.size, 2)[world.rank])
    pieces = [*([] for _ in range(last)), place(whole)]
    assert_same(world.scatterv(pieces, axis=2), whole if has_all else whole[..., :0])
    came = world.exchange({"x": place(whole) if has_all else []}, [0, 0] if has_all else [])
    assert_same(came["x"], whole if world.rank == 0 else whole[:0])


def test_strings_join_at_the_widest(world):
    words = np.array([["x" * (rank + 1) for rank in range(world.size)]] * world.size)
    mine = np.array(words[:, [world.rank]].tolist())
    assert_same(world.allgatherv(mine, axis=1), words)
    assert_same(world.redistribute(mine, 1, 0), words[[world.rank]])
    assert_same(world.exchange((mine,), range(world.size))[0], words[0][:, None])


def unset(*shape):
    return place(np.full(shape, UNSET, "f8"))


def ones(*shape, dtype="f8"):
    return place(np.ones(shape, dtype))


def differences(group):
    """A call, how the last rank makes it instead, and what the message has to show."""
    size, cube = group.size, ones(2, 2, 2)
    even, uneven = [2] + [0] * (size - 1), [0] * (size - 1) + [2]
    gather, scatter = partial(group.allgatherv, cube), partial(group.scatterv, cube)
    turn, send = partial(group.redistribute, cube), partial(group.exchange, dst=[0, 0])
    yield gather, partial(gather, axis=2), "axis=0", "axis=2"
    yield partial(gather, axis=1), partial(gather, axis=-1), "axis=1", "axis=-1"
    yield partial(scatter, axis=1), scatter, "axis=1", "axis=0"
    yield (
        *(partial(group.gatherv, x, axis=1) for x in (cube, ones(3, 1, 2))),
        *("shape=(2, k, 2)", "shape=(3, k, 2)"),
    )
    yield partial(turn, 0, 1), partial(turn, 2, 1), "from_axis=0", "from_axis=2"
    yield partial(turn, 0, 1), partial(turn, 0, 2), "to_axis=1", "to_axis=2"
    yield (
        *(partial(turn, 0, 1, counts=counts) for counts in (even, uneven)),
        *([f"counts={even}", f"counts={uneven}"] if size <= 8 else ["counts[0]=2", "counts[0]=0"]),
    )
    yield (
        *(partial(group.redistribute, x, 0, 1) for x in (cube, ones(2, 2, 2, dtype="f4"))),
        *("dtype=float64", "dtype=float32"),
    )
    yield partial(turn, 0, 1), partial(send, cube), "redistribute(", "exchange("
    yield (
        *(partial(send, {"x": cube, key: cube}) for key in ("mass", "charge")),
        *("rows['mass']=present", "rows['charge']=present"),
    )
    yield partial(send, (cube,)), partial(send, cube), "container=tuple", "container=array"
    yield (
        *(partial(send, {"x": cube, "v": v}) for v in (cube, ones(2, 3))),
        *("rows['v'].shape=(k, 2, 2)", "rows['v'].shape=(k, 3)"),
    )


def test_ranks_that_differ_are_told_each_ones_value(world):
    if world.size == 1:
        pytest.skip("needs two ranks")
    for usual, odd, *shown in differences(world):
        with pytest.raises(MismatchError) as caught:
            (odd if world.rank == world.size - 1 else usual)()
        assert [text for text in shown if text not in str(caught.value)] == [], caught.value
        assert caught.value.ranks == (world.size - 1,)


def bad_arguments(size, length):
    """The call, its good arguments, the last rank's changes, and what that rank is told."""
    x, dst = ones(length * size, size), np.arange(length * size) % size
    turn = "redistribute", {"x": x, "from_axis": 1, "to_axis": 0, "out": unset(length, size * size)}
    yield *turn, {"to_axis": 2}, ValueError, "to_axis must be from -2 to 1"
    yield *turn, {"from_axis": 1.0}, TypeError, "from_axis must be an integer"
    yield *turn, {"from_axis": 257}, ValueError, "from_axis is 257"
    yield *turn, {"counts": [1] * (size + 1)}, ValueError, "one for each rank"
    yield *turn, {"out": unset(length, size * size + 1)}, ValueError, "out must have shape"
    yield *turn, {"out": unset(length + 1, size * size)}, ValueError, "out must have shape"
    level = "redistribute", {"x": x, "from_axis": 0, "to_axis": 0, "out": unset(*x.shape)}
    yield *level, {"out": unset(length * size + 1, size)}, ValueError, "out must have shape"
    join = "allgatherv", {"x": x, "axis": 1, "out": unset(length * size, size * size)}
    yield *join, {"axis": -3}, ValueError, "axis must be from -2 to 1"
    yield *join, {"out": unset(length * size)}, ValueError, "out must have shape"
    deal = "scatterv", {"x": x, "axis": 1, "out": unset(length * size, 1)}
    yield *deal, {"out": unset(1, length * size + 1)}, ValueError, "out must have shape"
    send = "exchange", {"rows": x, "dst": dst, "out": unset(*x.shape)}
    for stray in size, -1, 1 << 32:
        ranks = place(np.append(dst[:-1], stray))
        yield *send, {"dst": ranks}, ValueError, rf"dst\[{len(dst) - 1}\] .* got {stray}\b"
    yield *send, {"dst": dst[1:]}, ValueError, "a rank for each of the"
    yield *send, {"dst": dst * 1.0}, TypeError, "must hold integers"
    yield *send, {"dst": 0}, ValueError, "must be 1-d"
    yield *send, {"rows": [x, x]}, TypeError, "list of arrays"
    yield *send, {"rows": {}}, ValueError, "holds no array"
    yield *send, {"out": unset(length * size + 1, size)}, ValueError, "out must have shape"
    outs, twice = {"a": unset(*x.shape), "b": unset(*x.shape)}, unset(*x.shape)
    send = "exchange", {"rows": {"a": x, "b": x}, "dst": dst, "out": outs}
    yield *send, {"out": {"a": outs["a"]}}, TypeError, "the keys of rows"
    yield *send, {"out": {"a": twice, "b": twice}}, ValueError, "overlap"
    yield *send, {"out": {**outs, "b": unset(0, size)}}, ValueError, r"out\['b'\] must have shape"


@pytest.mark.parametrize("length", [1, 1500])
def test_a_bad_argument_raises_on_its_rank_and_nothing_is_written(world, length):
    is_last = world.rank == world.size - 1
    for name, good, changes, error, text in bad_arguments(world.size, length):
        arguments = good | changes if is_last else good
        with pytest.raises(error if is_last else PeerError, match=text) as caught:
            getattr(world, name)(**arguments)
        assert is_last or caught.value.ranks == (world.size - 1,)
        out = arguments["out"]
        for array in out.values() if isinstance(out, dict) else [out]:
            assert (fetch(array) == UNSET).all(), (name, changes)


@pytest.mark.parametrize("to_axis", [0, 1])
def test_counts_that_do_not_add_up_raise_on_every_rank(world, to_axis):
    total = world.size if to_axis == 0 else 1
    for count in 2, 1 << 70:
        with pytest.raises(ValueError, match=f"add up to the {total} .* got {count * world.size}"):
            world.redistribute(ones(1, 1), 0, to_axis, counts=[count] * world.size)


def test_the_history_has_the_axes(world):
    for x in ones(2, 3), [[1.0]]:
        world.allgatherv(x, axis=-1)
        world.redistribute(x, 1, 0)
        world.exchange({"x": x}, [0] * len(x))
        calls = [(r.call, r.axis, r.dst) for r in world.history()[-3:]]
        assert calls == [
            ("allgatherv", -1, None),
            ("redistribute", (1, 0), None),
            ("exchange", None, None),
        ]
    assert world.history()[-2].arguments == "dtype=list, axis=(1, 0)"
    assert world.history()[-1].arguments == "dtype=dict"
