"""redistribute and exchange where memory or the number of ranks changes their road."""

import pytest
from jobs import TESTS, run_script, run_suite

PEAK_MEMORY = """
    import resource
    import numpy as np
    import mpicoll

    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10

    world = mpicoll.init()
    x, out = np.ones((64, 256, 512)), np.ones((64, 512, 256))  # strided at both ends
    before = peak()
    world.redistribute(x, 1, 2, out=out)
    world.redistribute(out, 2, 1, out=x)
    assert peak() - before < x.nbytes / 2, peak() - before
"""

NO_MEMORY = """
    import resource
    import numpy as np
    import pytest
    import mpicoll

    world = mpicoll.init()
    x, dst = np.ones((1 << 12, 1 << 12)), np.arange(1 << 12) % 2
    world.allreduce(x[0])
    if world.rank == 1:
        with open("/proc/self/statm") as statm:
            mapped = int(statm.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + (32 << 20), resource.RLIM_INFINITY))
    for call in (
        lambda: world.redistribute(x, 0, 1),
        lambda: world.allgatherv(x, axis=1),
        lambda: world.exchange(x, dst),
    ):
        with pytest.raises(MemoryError if world.rank == 1 else mpicoll.PeerError, match="memory"):
            call()
        assert world.allreduce(1) == 2
"""


@pytest.mark.wide
@pytest.mark.parametrize("transport", ["shm", "mpi"], ids=["slots", "waves"])
def test_redistribute_takes_less_than_a_block_of_memory(transport):
    job = run_script(PEAK_MEMORY, ranks=2, env={"MPICOLL_TRANSPORT": transport})
    assert job.returncode == 0, job


@pytest.mark.wide
def test_a_rank_with_no_memory_is_named_and_the_group_goes_on():
    job = run_script(NO_MEMORY, ranks=2)
    assert job.returncode == 0, job


@pytest.mark.full
def test_so_many_ranks_that_counts_do_not_ride_and_small_pieces_are_relayed():
    env = {"MPICOLL_TRANSPORT": "mpi", "TEST_EXAMPLES": "100"}
    run_suite(TESTS / "ranks/test_blocks.py", "-k", "drawn", ranks=17, env=env)
