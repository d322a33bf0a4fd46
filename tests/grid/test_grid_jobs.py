"""Neighbours that are late, gone or dead; and what only a job of its own can show."""

import platform
import subprocess
import textwrap

import pytest
from faults import check
from jobs import run_python

LINE = """
world = mpicoll.init()
grid, u = world.grid(4 * world.size), np.full(6, world.rank)
"""


def on_a_line(source, **options):
    return check(LINE + textwrap.dedent(source), **options)


def test_it_waits_only_for_neighbours_and_a_late_one_is_named():
    on_a_line(
        """
        if world.rank == 3:
            wait_for("raised", ranks=range(3))
        else:
            with raises(CollectiveTimeout, "rank 3 did not enter or finish fill_halo", ranks=[3]):
                if world.rank < 2:
                    grid.fill_halo(u)
                    assert u[-1] == world.rank + 1
                if world.rank == 0:  # the furthest from the fault, and the first to give up
                    grid.fill_halo(u)
                    world.timeout = 0.2
                grid.fill_halo(u)
            assert world.rank < 2 or (u == 2).all()
            announce("raised", world.rank)
        """,
        ranks=4,
    )


@pytest.mark.parametrize("ranks", [2, (1, 1)], ids=str)
def test_a_neighbour_that_has_left_is_named(ranks):
    on_a_line(
        """
        grid.fill_halo(u)
        if world.rank == 0:
            u[-1] = 9
            with raises(PeerError, "rank 1 closed the group without joining fill_halo", ranks=[1]):
                grid.fill_halo(u)
            assert u[-1] == 9
        world.close()
        """,
        ranks=ranks,
    )


def test_a_failure_on_a_rank_that_is_ahead_reaches_the_ranks_behind():
    on_a_line(
        """
        if world.rank == 0:
            grid.fill_halo(u)
            world.abort()
            announce("aborted")
        else:
            if world.rank == 2:
                wait_for("aborted")
            with raises((PeerError, GroupClosedError), "rank 0 aborted", ranks=[0]):
                grid.fill_halo(u)
        """,
        ranks=3,
    )


@pytest.mark.wide
def test_a_managed_group_goes_on_with_a_new_grid():
    check(
        """
        group, whole = mpicoll.Managed(mpicoll.init()), np.arange(12.0)
        group.begin_step()
        grid = group.grid(12, periodic=True)
        u = grid.scatter(whole, halo=1)
        assert group.should_commit()
        group.begin_step()
        if group.rank == 1:
            die()
        assert grid.fill_halo(u) is u and not group.should_commit()
        group.begin_step()
        with raises(ValueError, "this grid is for 3 ranks, but its group now has 2"):
            grid.fill_halo(u)
        grid = group.grid(12, periodic=True)
        u = grid.fill_halo(grid.scatter(whole, halo=1))
        assert u[0] == whole[grid.block[0].start - 1] and group.should_commit()
        """,
        ranks=3,
        lost=1,
    )


def test_a_trace_has_the_exchanges(tmp_path):
    on_a_line("grid.fill_halo(u)", ranks=2, env={"MPICOLL_TRACE": str(tmp_path)})
    for path in tmp_path.glob("rank-*.jsonl"):
        assert '"fill_halo", "dtype=int64, shape=(6,)"' in path.read_text()
    job = run_python(["-m", "mpicoll", "trace", tmp_path])
    assert job.returncode == 0 and ["fill_halo", "2", "0"] in [
        line.split()[:3] for line in job.stdout.splitlines()
    ], job


COUNTER = """
#include <stddef.h>
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
static _Thread_local __attribute__((tls_model("initial-exec"))) long count;
long allocations(void) { return count; }
void *malloc(size_t n) { return count++, __libc_malloc(n); }
void *calloc(size_t k, size_t n) { return count++, __libc_calloc(k, n); }
void *realloc(void *p, size_t n) { return count++, __libc_realloc(p, n); }
"""


@pytest.mark.wide
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="counts glibc's allocations")
def test_a_warm_exchange_allocates_nothing(tmp_path):
    """But for Python's look at deadlines, every 5 ms. So this asks it of the median call."""
    library = tmp_path / "counter.so"
    compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(compiler, input=COUNTER, text=True, check=True)
    check(
        """
        import ctypes
        count = ctypes.CDLL(None).allocations
        world = mpicoll.init()
        grid, u = world.grid((64, 32, 32), periodic=True), np.zeros((34, 34, 34))
        counts = np.zeros(201, int)
        for index in range(len(counts)):
            before = count()
            grid.fill_halo(u)
            counts[index] = count() - before
        assert counts[0] > 0 and np.median(counts) == 0, counts
        """,
        ranks=2,
        env={"LD_PRELOAD": str(library)},
    )
