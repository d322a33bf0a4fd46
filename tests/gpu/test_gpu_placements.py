"""Runs tests/ranks and tests/gpu_ranks on GPU arrays, over the double, in each placement."""

import os

import pytest
from jobs import TESTS, run_script, run_suite
from test_double import DOUBLES, needs_real_cupy

pytestmark = pytest.mark.wide

# Part of every selection, so that a fallback cannot pass for NCCL, nor the other way round.
TRANSPORT_TEST = "test_the_transport_is_the_one_asked_for"
ROUTE_TEST = "test_the_suites_arrays_take_the_expected_route"

GPU_ONLY = "test_streams or test_launches or test_graphs or (test_routes and not chunk_boundaries)"
LIGHT = f"{GPU_ONLY} or test_drawn_scenarios or test_messages"


def over_the_double(**switches):
    """A job's environment, with the double's switches as given and none from outside."""
    inherited = [name for name in os.environ if name.startswith(("CUPY_DOUBLE_", "NCCL_"))]
    return {
        **dict.fromkeys(inherited),
        **{f"CUPY_DOUBLE_{name.upper()}": value for name, value in switches.items()},
        "PYTHONDONTWRITEBYTECODE": None,  # Else compiling takes longer than most of these jobs.
        "PYTHONPATH": os.pathsep.join(filter(None, [DOUBLES, os.environ.get("PYTHONPATH")])),
    }


def assert_passes(selection, *, ranks, arrays, transport="nccl", env=None, **switches):
    size = sum(ranks) if isinstance(ranks, tuple) else ranks
    job = run_suite(
        TESTS / "gpu_ranks",
        TESTS / "ranks",
        "-rp",
        *(["-k", f"{TRANSPORT_TEST} or {ROUTE_TEST} or {selection}"] if selection else []),
        ranks=ranks,
        env={
            **over_the_double(**switches),
            "MPICOLL_TRANSPORT": transport,
            "TEST_ARRAYS": arrays,
            **(env or {}),
        },
    )
    assert job.stdout.count(f"::{TRANSPORT_TEST}") == size, job
    assert job.stdout.count(f"::{ROUTE_TEST}") == (size if size > 1 else 0), job
    assert "GPU double, rank" not in job.stderr, job


@pytest.mark.gpu_double
def test_the_whole_suite_on_nccl_with_cupy_and_torch_ranks():
    assert_passes(None, ranks=3, arrays="cupy,torch")


@pytest.mark.gpu_double
@pytest.mark.parametrize(
    ("ranks", "arrays"), [(1, "torch"), pytest.param(4, "torch,cupy", marks=pytest.mark.full)]
)
def test_other_sizes(ranks, arrays):
    assert_passes(LIGHT, ranks=ranks, arrays=arrays, transport="auto")


@pytest.mark.gpu_double
def test_two_nodes():
    # Pretend nodes may share a host name, so the second one's GPUs need addresses of their own.
    other_gpus = "0000:A1:00.0,0000:A2:00.0"
    assert_passes(LIGHT, ranks=(2, 1), arrays="cupy", transport="auto", bus_ids_2=other_gpus)


@pytest.mark.gpu_double
def test_cupy_13():
    assert_passes(LIGHT, ranks=2, arrays="cupy", version="13.6")


@pytest.mark.gpu_double
def test_the_mpi_fallback():
    selection = f"{LIGHT} or chunk_boundaries or test_disagreement"
    assert_passes(selection, ranks=3, arrays="cupy,torch", transport="mpi")


@pytest.mark.gpu_double
def test_host_and_gpu_ranks_in_one_call():
    selection = "test_drawn_scenarios or test_messages or test_disagreement or roots_kind"
    assert_passes(selection, ranks=3, arrays="torch,numpy,cupy", transport="auto")


@pytest.mark.gpu_double
def test_without_threads():
    assert_passes(LIGHT, ranks=2, arrays="cupy", env={"MPI4PY_RC_THREAD_LEVEL": "single"})


@pytest.mark.real_cupy
@needs_real_cupy
def test_through_cupys_real_binding():
    selection = f"{LIGHT} or test_nan_survives_from_any_rank"
    assert_passes(selection, ranks=2, arrays="cupy,torch", binding="real")


@pytest.mark.real_cupy
@needs_real_cupy
def test_real_cupy_with_no_gpu_leaves_host_arrays_working():
    job = run_script(
        """
        import cupy
        import numpy as np
        import mpicoll

        assert not hasattr(cupy, "_double")
        world = mpicoll.init()
        assert world.allreduce(np.ones(3)).tolist() == [2, 2, 2]
        assert world.broadcast(None if world.rank else np.arange(3)).tolist() == [0, 1, 2]
        assert world.gpu_transport is None
        assert world.device is None
        world.connect()
        assert world.gpu_transport == "mpi"
        assert world.allgather(world.rank).tolist() == [0, 1]
        print("<finished>")
        """,
        ranks=2,
        env={"CUDA_VISIBLE_DEVICES": "", "MPICOLL_TRANSPORT": None},  # for a machine with a driver
    )
    assert (job.returncode, job.stdout.count("<finished>")) == (0, 2), job
    assert job.stderr.count("GPU arrays go through MPI") == 1, job
