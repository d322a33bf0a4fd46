"""Starts the jobs for the torch.distributed backend: few, since importing torch is slow."""

import importlib.util
import textwrap

import faults
import pytest
from jobs import TESTS, run_suite

pytestmark = [
    pytest.mark.wide,
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch"),
]

IMPORTS = """\
import torch, torch.distributed as dist
import mpicoll.torch
from mpicoll.torch import group_of, init_process_group
"""


@pytest.mark.parametrize("ranks", [2, pytest.param((2, 1), marks=pytest.mark.full)], ids=str)
def test_beside_gloo(ranks):
    run_suite(TESTS / "pytorch/ranks", ranks=ranks)


def test_start_destroy_and_start_again_with_no_address_or_variable():
    source = """
        from datetime import timedelta

        def total(group=None):
            dist.all_reduce(x := torch.ones(1), group=group)
            return x.item()

        with raises(ValueError, "init_process_group"):
            group_of()
        with raises(TypeError, "mpicoll Group"):
            init_process_group("gloo")
        with raises(ValueError, "timeout"):
            init_process_group(timeout=-1)
        with raises(ValueError, "cuda:0", "leave it away"):
            init_process_group(device_id=torch.device("cpu"))
        with raises(ValueError, "mpicoll.init(device=99)"):
            init_process_group(mpicoll.init(), device_id=torch.device("cuda", 99))
        os.environ["TORCH_DIST_INIT_BARRIER"] = "1"
        with raises(RuntimeError, "store="):
            init_process_group()
        del os.environ["TORCH_DIST_INIT_BARRIER"]

        init_process_group(timeout=timedelta(seconds=500))
        world = mpicoll.init()
        assert (dist.get_backend(), dist.get_rank(), total()) == ("mpicoll", world.rank, 3)
        with raises(ValueError, "destroy_process_group"):
            init_process_group()
        with raises(RuntimeError, "store="):
            dist.new_group(backend="gloo")
        twin, alone = dist.new_group(), dist.new_subgroups(1)[0]
        assert (total(twin), total(alone)) == (3, 1)
        assert (group_of(twin).timeout, world.timeout) == (500, 600)
        if world.rank:  # only its members call
            assert total(dist.new_group([1, 2], use_local_synchronization=True)) == 2
        pending = dist.all_reduce(x := torch.ones(1), async_op=True)
        dist.destroy_process_group()
        assert x.item() == world.allreduce(1) == 3
        with raises(GroupClosedError):
            group_of(twin).barrier()

        # After a failure too, and over a group of the program's choice.
        init_process_group()
        if world.rank == 1:
            dist.group.WORLD.abort()
        else:
            with raises(CollectiveError, ranks=[1]):
                total()
        dist.destroy_process_group()
        half = world.split(world.rank % 2)
        init_process_group(half)
        assert total() == total(dist.new_group()) == dist.get_world_size() == half.size
    """
    job = faults.check(IMPORTS + textwrap.dedent(source), ranks=3)
    assert job.stderr == "", job


def test_with_no_background_thread_futures_complete_and_an_exception_shows_as_it_ends_the_job():
    source = """
        import mpi4py
        mpi4py.rc.thread_level = "serialized"
        init_process_group()
        if dist.get_rank():
            wait_for("issued")
        work = dist.all_reduce(torch.ones(1), async_op=True)
        announce("issued")
        assert work.get_future().wait()[0].item() == 2
        dist.barrier()
        if dist.get_rank():
            raise KeyError("no such layer")
        hang()
    """
    job = faults.run(IMPORTS + textwrap.dedent(source), ranks=2)
    assert job.returncode != 0, job
    assert "[rank 1] KeyError: 'no such layer'" in job.stderr, job
