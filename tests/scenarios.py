"""Runs one collective as a Scenario describes it, and compares the outcome with NumPy's."""

import dataclasses
import time

import numpy as np
import reference
from layouts import LAYOUTS, Placed
from memories import USES_GPU, Memory, fetch, kind_for, kind_of
from reference import FLOATS, RAGGED, REDUCTIONS, ROOTED, STACKED_INPUT, STACKED_OUTPUT

# "pieces" is a list of arrays; "in place" and "overlapping" share the input's memory.
INPUTS = (*LAYOUTS, "pieces", "absent")
OUTS = (*LAYOUTS, "pieces", "absent", "in place", "overlapping")


@dataclasses.dataclass(frozen=True)
class Habits:
    """How one rank makes the call. Where a choice does not apply, it falls back to "plain"."""

    x: str = "plain"
    out: str = "absent"
    blocking: bool = True
    delay: float = 0


@dataclasses.dataclass(frozen=True)
class Scenario:
    call: str
    dtype: np.dtype
    shape: tuple
    op: str = "sum"
    root: int = 0
    seed: int = 0
    habits: tuple = (Habits(),)  # by rank, repeated as needed

    def counts(self, size, sender=0):
        """For the v calls: 0 to 2 rows for each of shape[0], so that some are empty."""
        factors = np.random.default_rng([self.seed, sender]).integers(0, 3, size)
        return [int(factor) * (*self.shape, 1)[0] for factor in factors]

    def input_of(self, rank, size):
        def values(shape, part=0):
            op = self.op if self.call in REDUCTIONS else None
            return reference.values(self.dtype, shape, [self.seed, rank, part], op)

        row = self.shape[1:]
        if self.call == "alltoallv":
            return [values((k, *row), peer) for peer, k in enumerate(self.counts(size, rank))]
        if self.call in RAGGED:
            counts = self.counts(size)
            return values((sum(counts) if self.call == "scatterv" else counts[rank], *row))
        return values((size, *self.shape) if self.call in STACKED_INPUT else self.shape)


class Arguments:
    """One rank's x and out, with the means to see afterwards what else was touched."""

    def __init__(self, scenario, mine, wanted, group):
        self._placed, self._inputs = [], []
        call, rank = scenario.call, group.rank
        habits = scenario.habits[rank % len(scenario.habits)]
        only_receives = call in ("broadcast", "scatter", "scatterv") and rank != scenario.root
        self.counts = scenario.counts(group.size) if call == "scatterv" else None

        if habits.out in ("in place", "overlapping") and wanted is not None:
            self._share_memory(scenario, mine, wanted, group, habits.out == "in place")
            return
        if only_receives and habits.x == "absent":
            self.x = None
        elif call == "alltoallv":
            self.x = [self._input(piece, habits.x) for piece in mine]
        elif habits.x == "pieces" and call in (*STACKED_INPUT, "scatterv"):
            ends = np.cumsum(self.counts or [])[:-1]
            pieces = (
                np.split(mine, ends) if self.counts else [mine[i, ...] for i in range(len(mine))]
            )
            self.x = [self._input(p, LAYOUTS[i % len(LAYOUTS)]) for i, p in enumerate(pieces)]
        else:
            self.x = self._input(mine, habits.x)

        if habits.out == "absent":
            self.out = None
        elif wanted is None:
            self.out = self._input(np.arange(3), "plain")  # ignored, and has to stay as it is
        elif call == "alltoallv" or (habits.out == "pieces" and call in STACKED_OUTPUT):
            pieces = wanted if call == "alltoallv" else [wanted[i, ...] for i in range(group.size)]
            self.out = [self._place(np.zeros_like(piece), habits.out) for piece in pieces]
        else:
            self.out = self._place(np.zeros_like(wanted), habits.out)

    def _place(self, values, layout):
        self._placed.append(Placed(values, layout if layout in LAYOUTS else "plain"))
        return self._placed[-1].array

    def _input(self, values, layout):
        self._inputs.append((self._place(values, layout), values))
        return self._inputs[-1][0]

    def _share_memory(self, scenario, mine, wanted, group, exactly):
        call, rank, dtype = scenario.call, group.rank, scenario.dtype
        sources, targets = (mine, wanted) if call == "alltoallv" else ([mine], [wanted])
        source_starts, target_starts = [0], [0]
        if call == "alltoallv":
            room = [max(a.size, b.size) for a, b in zip(sources, targets, strict=True)]
            source_starts = target_starts = np.cumsum([0, *room]).tolist()
        elif call in ("gather", "allgather"):
            source_starts = [rank * mine.size]
        elif call in ("scatter", "reduce_scatter"):
            target_starts = [rank * wanted.size]
        elif call in RAGGED:
            before = sum(scenario.counts(group.size)[:rank]) * int(np.prod(scenario.shape[1:]))
            (target_starts if call == "scatterv" else source_starts)[0] = before
        values = np.zeros(sum(x.size for x in (*sources, *targets)) + 1, dtype)
        for source, start in zip(sources, source_starts, strict=False):
            values[start : start + source.size] = source.reshape(-1)
        memory = Memory(values.view("u1"), kind_for(dtype))

        def views(arrays, starts, shift):
            spans = zip(arrays, starts, strict=False)
            return [memory.view(a.shape, dtype, (at + shift) * dtype.itemsize) for a, at in spans]

        self.x = views(sources, source_starts, 0)
        self.out = views(targets, target_starts, not exactly)
        if call != "alltoallv":
            (self.x,), (self.out,) = self.x, self.out
            if exactly and call in (
                "allreduce",
                "reduce",
                "scan",
                "exscan",
                "broadcast",
                "alltoall",
            ):
                self.out = self.x

    def assert_nothing_else_changed(self):
        for array, values in self._inputs:
            reference.assert_same(fetch(array), values)
        assert all(placed.neighbours_are_untouched() for placed in self._placed)


def start(group, scenario):
    """Makes the call, and returns a function that waits for it if need be and checks it."""
    call, rank, size = scenario.call, group.rank, group.size
    inputs = [scenario.input_of(peer, size) for peer in range(size)]
    counts = scenario.counts(size) if call in RAGGED else None
    wanted = reference.expected(call, inputs, rank, scenario.op, scenario.root, counts)
    arguments = Arguments(scenario, inputs[rank], wanted, group)
    habits = scenario.habits[rank % len(scenario.habits)]
    options = {"out": arguments.out}
    if call in REDUCTIONS:
        options["op"] = scenario.op
    if call in ROOTED:
        options["root"] = scenario.root
    if call == "scatterv":
        options["counts"] = arguments.counts
    if habits.delay:
        time.sleep(habits.delay)
    outcome = getattr(group, call if habits.blocking else f"i{call}")(arguments.x, **options)

    def compare(result, values):
        if arguments.x is not None and not (call.startswith("scatter") and rank != scenario.root):
            assert kind_of(result) == kind_for(scenario.dtype)
        # NCCL scales before it sums for a mean, and sums 16-bit floats in 16 bits.
        rounds = scenario.op == "mean" or (scenario.op == "sum" and values.dtype in FLOATS[:2])
        if USES_GPU and call in REDUCTIONS and rounds:
            reference.assert_close(fetch(result), values, size, 100)
        else:
            reference.assert_same(fetch(result), values)

    def check():
        try:
            result = outcome if habits.blocking else outcome.wait()
            if wanted is None:
                assert result is None
            else:
                assert arguments.out is None or result is arguments.out
                if isinstance(result, list):
                    assert len(result) == size
                    for index, piece in enumerate(result):
                        whole = wanted[index] if call == "alltoallv" else wanted[index, ...]
                        compare(piece, whole)
                else:
                    compare(result, wanted)
            arguments.assert_nothing_else_changed()
        except AssertionError as error:
            raise AssertionError(f"rank {rank} of {size}, {scenario}: {error}") from error

    return check


def run(group, scenario):
    start(group, scenario)()
