"""fsum and op=f in jobs of their own: odd modes, lost ranks, many ranks, and no ml_dtypes."""

import importlib.util
import platform

import pytest
from faults import check

ODD_MODE = """
import ctypes, math, platform

libm, mode = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 16)()
# The word of fenv_t, and its bits for flushing subnormals and rounding towards zero.
word, bits = {"x86_64": (7, 0xE040), "aarch64": (0, 7 << 22)}[platform.machine()]
world = mpicoll.init()
random = np.random.default_rng(world.rank)
tables = [
    (random.normal(size=(rows, 3)) * scale).astype(dtype)
    for dtype, tiny in (("f2", 1e-6), ("f4", 1e-41), ("f8", 1e-315))
    for scale in (1, tiny)
    for rows in (2, 600)
]

def results():
    for x in tables:
        yield world.fsum(x)
        yield world.fsum(x, axis=0)
        yield world.allreduce(x, op="argmin")
        yield world.allreduce(x, op=np.add)
        yield world.exscan(x, 0.1)
    yield np.float64(world.allreduce_object(0.1 if world.rank else 0.2))

def flip():
    libm.fegetenv(mode)
    mode[word] ^= bits
    libm.fesetenv(mode)

usual = [result.tobytes() for result in results()]
for x in tables:
    assert world.fsum(x) == math.fsum(world.allgather(x).ravel().tolist())
flip()
assert [result.tobytes() for result in results()] == usual
tiny = np.array([1], "u4").view("f4")
assert (tiny + tiny).view("u4")[0] == 0, "the rank's own mode is kept"
flip()
"""


@pytest.mark.skipif(platform.machine() not in ("x86_64", "aarch64"), reason="sets the mode's bits")
def test_flushing_and_rounding_change_no_bits():
    check(ODD_MODE, ranks=2)


@pytest.mark.wide
def test_a_rank_that_dies_in_the_function_is_named_and_the_others_go_on():
    check(
        """
        world = mpicoll.init()
        out = np.zeros(LARGE)
        with raises(PeerError, ranks=[2]):
            op = lambda a, b: die() if world.rank == 2 else a + b
            world.allreduce(np.ones(LARGE), op=op, out=out)
        assert not out.any()
        rest = world.shrink()
        assert rest.allreduce_object([rest.rank]) == [0, 1]
        assert rest.fsum([1e30, 1, -1e30]) == 2
        """,
        ranks=3,
        lost=1,
    )


@pytest.mark.wide
def test_a_function_that_never_returns_does_not_hold_up_the_others():
    check(
        """
        world = mpicoll.init()
        world.barrier()
        world.timeout = 3

        def add(a, b):
            if world.rank == 1:
                wait_for("timed out")
            return a + b

        with raises(CollectiveTimeout if world.rank == 0 else CollectiveError):
            world.allreduce(1.0, op=add)
        announce("timed out")
        """,
        ranks=2,
    )


@pytest.mark.parametrize("ranks", [(4, 3)], ids=str)
def test_memory_and_messages_do_not_follow_the_number_of_ranks(ranks):
    check(
        """
        import tracemalloc
        from mpicoll._engine import _native

        world = mpicoll.init()
        x = np.full(5 * LARGE + 1, world.rank + 1.0)
        out = np.empty_like(x)
        for call, count in (world.allreduce, 7), (world.scan, world.rank + 1):
            sent = _native.traffic()[2]
            tracemalloc.start()
            call(x, op=np.add, out=out)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert (out == count * (count + 1) / 2).all()
            assert peak < 4.5 * x.nbytes, peak / x.nbytes
            assert _native.traffic()[2] - sent < 4.5 * x.nbytes
        pair = world.subgroup([0, 6])
        if pair is not None:  # in several messages
            x = np.arange(20 * LARGE)
            total = pair.reduce(x, op=np.add, root=1)
            assert (total == 2 * x).all() if pair.rank else total is None
        """,
        ranks=ranks,
        timeout=120,
    )


@pytest.mark.wide
@pytest.mark.skipif(importlib.util.find_spec("torch") is None, reason="needs torch")
def test_bfloat16_tensors_without_ml_dtypes():
    check(
        """
        sys.modules["ml_dtypes"] = None
        import torch

        world = mpicoll.init()
        x = torch.tensor([1.5, -1.0], dtype=torch.bfloat16) * (world.rank + 1)
        assert world.fsum(x).item() == 1.5
        assert world.allreduce(x, op="argmin").tolist() == [0, 1]
        assert world.allreduce(x, op=torch.maximum).tolist() == [3, -1]
        assert world.exscan(x, initial=1).tolist() == [[1, 1], [2.5, 0]][world.rank]
        """,
        ranks=2,
        timeout=120,
    )


@pytest.mark.wide
def test_a_rank_with_no_memory_for_argmin_tells_the_others():
    check(
        """
        import resource

        world = mpicoll.init()
        x, out = np.ones(1 << 23), np.full(1 << 23, 7)
        if world.rank == 1:
            used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + (48 << 20), resource.RLIM_INFINITY))
        with raises(MemoryError if world.rank == 1 else PeerError, "memory"):
            world.allreduce(x, op="argmin", out=out)
        assert out.min() == 7 and world.allreduce(-world.rank, op="argmin") == 1
        """,
        ranks=2,
    )


def test_a_trace_has_the_calls(tmp_path):
    check(
        """
        world = mpicoll.init()
        world.fsum(np.ones(3))
        world.scan(1.0, op=np.hypot)
        world.allreduce(1.0, op="argmax")
        world.allreduce_object("a")
        """,
        ranks=None,
        env={"MPICOLL_TRACE": str(tmp_path)},
    )
    (trace,) = tmp_path.iterdir()
    for shown in ("fsum", "hypot()", "argmax", "allreduce_object", "add()"):
        assert shown in trace.read_text()
