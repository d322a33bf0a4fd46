"""Starts the jobs for the torch.distributed backend: few, since importing torch is slow."""

import importlib.metadata
import importlib.util
import os
import textwrap

import faults
import pytest
from jobs import TESTS, run_python, run_suite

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


SIMULATED_CUDA = {
    "PYTHONPATH": os.pathsep.join(
        [str(TESTS / "pytorch"), str(TESTS / "gpu/double"), os.getenv("PYTHONPATH", "")]
    )
}
needs_cpu_build = pytest.mark.skipif(
    importlib.util.find_spec("torch") and not importlib.metadata.version("torch").endswith("+cpu"),
    reason="the simulated CUDA needs a CPU build of torch",
)


@needs_cpu_build
@pytest.mark.gpu_double
@pytest.mark.parametrize(
    ("ranks", "selection"),
    [(2, "cuda and not test_every_op"), pytest.param(3, "cuda", marks=pytest.mark.full)],
)
def test_on_cuda_tensors_over_the_double(ranks, selection):
    options = ["-p", "simulated_cuda", "-rp", "-k", selection]
    env = SIMULATED_CUDA | {"MPICOLL_TRANSPORT": "nccl"}
    job = run_suite(TESTS / "pytorch/ranks", *options, ranks=ranks, env=env)
    assert job.stdout.count("::test_ddp_has_all_of_its_buckets_in_flight") == 4 * ranks, job
    assert "GPU double, rank" not in job.stderr, job


@needs_cpu_build
@pytest.mark.gpu_double
def test_ddp_on_cuda_tensors_where_only_the_main_thread_may_call_mpi():
    source = """
        local_rank = int(os.environ["LOCAL_RANK"])
        torch.cuda.set_device(local_rank)
        dist.init_process_group("mpicoll", device_id=torch.device("cuda", local_rank))
        assert group_of().gpu_transport == "nccl"
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).cuda())
        model(torch.full((1, 2), 1.0 + local_rank, device="cuda")).sum().backward()
        assert model.module.weight.grad.tolist() == [[1.5, 1.5]]
        mesh = torch.distributed.init_device_mesh("cuda", (2, 1))
        assert [group_of(group).size for group in mesh.get_all_groups()] == [2, 1]
        dist.destroy_process_group()
    """
    env = SIMULATED_CUDA | {"MPI4PY_RC_THREAD_LEVEL": "funneled"}
    source = f"import simulated_cuda\n{IMPORTS}{textwrap.dedent(source)}"
    job = faults.check(source, ranks=2, env=env, timeout=300)
    assert job.stderr == "", job


def test_a_script_for_torchrun_needs_only_the_import_and_the_name(tmp_path):
    (script := tmp_path / "train.py").write_text(
        textwrap.dedent("""
        import os, subprocess, sys
        from datetime import timedelta

        NAMES = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
        at_start = [int(os.environ[name]) for name in NAMES]

        from faults import raises
        from torch.distributed import init_process_group  # before the import
        import torch, torch.distributed as dist
        import mpicoll.torch

        def total(group=None):
            dist.all_reduce(x := torch.ones(1), group=group)
            return x.item()

        if sys.argv[1:] == ["child"]:
            assert [os.environ[name] for name in NAMES] == ["0", "1", "0", "1"]
            init_process_group("mpicoll")
            sys.exit(total() != 1)

        with raises(ValueError, "MASTER_ADDR"):
            init_process_group("gloo")
        with raises(ValueError, "rank 0 of 4", "mpicoll run -n 4"):
            init_process_group("mpicoll", rank=0, world_size=4)
        init_process_group(backend="mpicoll", timeout=timedelta(seconds=200))
        rank = dist.get_rank()
        assert at_start == [rank, 2, rank, 2] and mpicoll.torch.group_of().timeout == 200
        assert total() == total(dist.new_group()) == total(dist.new_group(backend="gloo")) == 2
        if rank == 1:
            subprocess.run([sys.executable, __file__, "child"], check=True)
        dist.destroy_process_group()
        store = f"file://{os.path.dirname(__file__)}/store"
        init_process_group("mpicoll", init_method=store, rank=rank, world_size=2)
        assert total() == 2
        if rank == 1:
            raise KeyError("the loss is " + "NaN")
        dist.barrier()
        """)
    )
    env = {"GLOO_SOCKET_IFNAME": "lo", "RANK": 7, "MASTER_ADDR": None}
    job = run_python(["-m", "mpicoll", "run", "-n", "2", script], env=env, timeout=300)
    assert job.returncode != 0 and "[rank 1] KeyError: 'the loss is NaN'" in job.stderr, job


@pytest.mark.full
def test_across_nodes_the_import_gives_the_variables_and_other_backends_get_a_store():
    source = """
        import socket
        socket.gethostname = lambda: "127.0.0.1"  # pretend nodes' names do not resolve
        dist.init_process_group("mpicoll")
        world = group_of()
        names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
        place = [world.rank, 3, world.local_rank, world.local_size]
        assert [int(os.environ[name]) for name in names] == place
        gloo = dist.new_group([1, 2], backend="gloo")
        if world.rank:
            dist.all_reduce(x := torch.ones(1), group=gloo)
            assert x.item() == 2
        dist.barrier()
        dist.destroy_process_group()
    """
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    faults.check(IMPORTS + textwrap.dedent(source), ranks=(2, 1), env=env, timeout=300)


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
