"""Seeded random scenarios."""

import hypothesis
import numpy as np
import reference
from hypothesis import strategies as st
from limits import CHUNK_BYTES, EAGER_BYTES, KIB, RIDING_BYTES, ROUND_BYTES, WAVE_BYTES
from scenarios import INPUTS, OUTS, Habits, Scenario


def small_thresholds(size):
    """Bytes of a piece at which some path changes."""
    whole = {32, 2 * KIB, 8 * KIB, 16 * KIB, 64 * KIB, 128 * KIB, RIDING_BYTES, EAGER_BYTES}
    shared_out = {32, 8 * KIB, 16 * KIB, RIDING_BYTES, RIDING_BYTES // size}
    riding_each = (RIDING_BYTES // size) // 16 * 16 - 16
    shared_out |= {riding_each, riding_each * size}
    return sorted(whole | {limit // size for limit in shared_out})


def large_thresholds(size):
    native = {512 * KIB, 256 * KIB, 8192 * KIB, 8192 * KIB // size}
    return sorted(native | {CHUNK_BYTES, WAVE_BYTES // size, ROUND_BYTES // (size - 1 or 1)})


@st.composite
def scenarios(draw, size, calls):
    call = draw(st.sampled_from(calls))
    reduces = call in reference.REDUCTIONS
    dtype = draw(st.sampled_from(reference.REDUCIBLE + ([] if reduces else reference.ONLY_MOVED)))
    if draw(st.booleans()):
        shape = tuple(draw(st.lists(st.integers(0, 5), max_size=4)))
    else:
        width = draw(st.sampled_from([(), (), (2,), (3, 1)]))
        limit = draw(st.sampled_from(small_thresholds(size)))
        rows = limit // (dtype.itemsize * int(np.prod(width))) + draw(st.integers(-1, 1))
        shape = (max(rows, 0), *width)
    habits = st.builds(
        Habits,
        x=st.sampled_from(("plain", "plain", "plain", *INPUTS)),
        out=st.sampled_from(("plain", "absent", *OUTS)),
        blocking=st.sampled_from([True, True, False]),
        # Long enough that the other ranks stop spinning in mid-step.
        delay=st.sampled_from([0] * 19 + [0.004]),
    )
    return Scenario(
        call,
        dtype,
        shape,
        op=draw(st.sampled_from(reference.ops_for(dtype))) if reduces else "sum",
        root=draw(st.integers(0, size - 1)),
        seed=draw(st.integers(0, 2**32)),
        habits=tuple(draw(st.lists(habits, min_size=size, max_size=size))),
    )


def _draw(strategy, count, seed):
    drawn = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategy)
    def collect(scenario):
        drawn.append(scenario)

    collect()
    return drawn


def draw_on_all_ranks(group, count, seed):
    """Rank 0 draws, since Hypothesis need not draw alike in two processes."""
    drawn = []
    if group.rank == 0:
        drawn = _draw(scenarios(group.size, reference.CALLS), count, seed)
        # It draws in runs, and may miss a call even among hundreds.
        for call in sorted(set(reference.CALLS) - {scenario.call for scenario in drawn}):
            drawn += _draw(scenarios(group.size, [call]), 3, seed)
    return group.broadcast_object(drawn)
