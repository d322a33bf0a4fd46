"""How a job chooses its GPUs and starts NCCL, or falls back to MPI. Real jobs, over the double."""

import textwrap

import faults
import pytest
from test_gpu_placements import over_the_double

pytestmark = pytest.mark.wide

FALLBACK_WARNING = "GPU arrays go through MPI"

PRELUDE = """
import cupy
from cupy import _double as double
from mpi4py import MPI

rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size

def assert_works_over(transport, group):
    with cupy.cuda.Device(group.device):
        total = group.allreduce(cupy.zeros(5, "f4") + group.rank)
        assert (total.device.id, total.get()[0]) == (group.device, sum(range(group.size)))
    assert group.gpu_transport == transport, group.gpu_transport
"""


def check(source, *args, ranks, env=None, **switches):
    env = over_the_double(**switches) | (env or {})
    job = faults.check(PRELUDE + textwrap.dedent(source), *args, ranks=ranks, env=env)
    assert "GPU double, rank" not in job.stderr, job
    return job


def test_a_rank_that_sees_one_gpu_takes_it():
    job = check(
        """
        world = mpicoll.init()
        assert world.device == 0
        assert_works_over("nccl", world)
        """,
        ranks=3,
        **{f"bus_ids_{rank}": f"0000:A{rank}:00.0" for rank in range(3)},
    )
    assert FALLBACK_WARNING not in job.stderr, job


def test_ranks_take_gpus_by_their_place_on_the_node_modulo_the_count():
    check(
        """
        world = mpicoll.init()
        assert world.allgather_object(world.device) == [0, 1, 0, 0]
        """,
        ranks=(3, 1),
        devices=2,
    )


def test_an_asked_for_gpu_is_taken_and_subgroups_keep_it():
    check(
        """
        with raises(ValueError, "device=8", "sees 8"):
            mpicoll.init(device=8)
        for asked, expected in ((None, rank), (5 - rank, 5 - rank)):
            with mpicoll.init(device=asked) as world:
                reversed_half = world.mpi_comm.Split(rank % 2, -rank)
                with mpicoll.from_mpi(reversed_half) as subgroup:
                    for group in (world, subgroup):
                        assert group.device == expected
                        assert_works_over("nccl", group)
        assert cupy.cuda.runtime.getDevice() == 0  # Only the program selects its device.
        """,
        ranks=3,
    )


def test_no_context_is_made_on_another_gpu():
    check(
        """
        world = mpicoll.init(transport="nccl")  # before the program has picked its GPU
        x = cupy.zeros(5, "f4") + 1 if rank == 0 else None
        assert world.broadcast(x).device.id == rank
        assert double.contexts() == {rank}
        # A device that the program has used stays its current one.
        x = cupy.zeros(5, "f4")
        cupy.cuda.Device(7).use()
        for op in ("sum", "max"):
            assert world.allreduce(x, op=op).device.id == rank
            assert cupy.cuda.runtime.getDevice() == 7
        """,
        ranks=2,
    )


@pytest.mark.parametrize("ranks", [2, (1, 1)], ids=str)
def test_a_host_program_never_touches_cuda(ranks):
    check(
        """
        import torch

        # Registered first, so that it runs after anything that mpicoll registers.
        atexit.register(lambda: double.cuda_touched() and os._exit(1))
        world = mpicoll.init()
        for x in (np.ones(3), np.ones(LARGE)):
            on_root = None if rank else x
            for _ in range(2):
                world.allreduce(x, out=np.empty_like(x))
            results = [world.broadcast(on_root), world.scatterv(on_root), world.allgatherv(x)]
            results += [world.ibroadcast(on_root).wait_stream()]
            results += [world.sendrecv(x, 1 - rank, 1 - rank)]
            results += [world.recv(0)] if rank else [world.send(x, 1) or x]
            assert all(type(result) is np.ndarray for result in results)
        world.allgather_object(repr(world))
        mpicoll.from_mpi(world.mpi_comm).abort()
        assert world.gpu_transport is None
        world.close()
        assert not double.cuda_touched()
        """,
        ranks=ranks,
    )


def test_a_host_program_imports_no_gpu_library():
    faults.check(
        """
        world = mpicoll.init()
        world.broadcast(None if world.rank else np.ones(3))
        assert not {"cupy", "torch"} & sys.modules.keys()
        """,
        ranks=2,
        env=over_the_double(),
    )


@pytest.mark.parametrize(("version", "id_type"), [("13.6", "tuple"), ("14", "bytes")])
def test_the_id_is_made_once_and_passes_untouched(version, id_type):
    check(
        """
        from cupy.cuda import nccl

        made, used = [], []
        make, construct = nccl.get_unique_id, nccl.NcclCommunicator
        nccl.get_unique_id = lambda: made.append(make()) or made[-1]
        nccl.NcclCommunicator = lambda n, id, r: used.append(id) or construct(n, id, r)
        world = mpicoll.init()
        assert_works_over("nccl", world)
        assert len(made) == (rank == 0)
        assert used == world.broadcast_object(made)
        assert type(used[0]).__name__ == sys.argv[1]
        """,
        id_type,
        ranks=3,
        version=version,
    )


@pytest.mark.parametrize(
    ("setting", "nccl_version", "transport"),
    [
        ("UNRELATED=1", 23003, "mpi"),
        ("NCCL_HOSTID=the-same", 22809, "mpi"),
        ("NCCL_HOSTID=host-{rank}", 22809, "nccl"),
        ("NCCL_MULTI_RANK_GPU_ENABLE=1", 22809, "mpi"),  # too old to know the setting
        ("NCCL_MULTI_RANK_GPU_ENABLE=1", 23003, "nccl"),
    ],
)
def test_two_ranks_on_one_gpu(setting, nccl_version, transport):
    job = check(
        """
        name, value = sys.argv[1].format(rank=rank).split("=")
        os.environ[name] = value
        world = mpicoll.init()
        for group in (world, mpicoll.from_mpi(world.mpi_comm)):
            assert_works_over(sys.argv[2], group)
        if sys.argv[2] == "mpi":
            assert double.nccl_calls() == []
            with raises(CollectiveError, "ranks 0, 2 share the GPU", ranks=[0, 2]):
                mpicoll.from_mpi(world.mpi_comm, transport="nccl")
        """,
        setting,
        transport,
        ranks=3,
        devices=2,
        nccl_version=nccl_version,
    )
    assert job.stderr.count(FALLBACK_WARNING) == (transport == "mpi"), job
    assert job.stderr.count("ranks 0, 2 share the GPU") == (transport == "mpi"), job


def always(call, action, rank):
    return {"faults": f"call={call},action={action},nth=0,rank={rank}"}


@pytest.mark.parametrize(
    ("switches", "culprit", "reason"),
    [
        pytest.param({"nccl_1": 0}, 1, "NCCL is not installed", id="no NCCL"),
        pytest.param({"driver_1": 0}, 1, "InsufficientDriver", id="no driver"),
        pytest.param({"nccl_version_2": 22501}, 2, "NCCL version", id="another NCCL"),
        pytest.param(always("get_unique_id", "fail", 0), 0, "its id", id="id"),
        pytest.param(always("init", "fail", 1), 1, "does not start", id="init"),
        pytest.param(always("init", "fail_late", 1), 1, "does not start", id="init, late"),
        pytest.param(always("allReduce", "fail", 1), 1, "does not start", id="warm-up"),
        pytest.param(always("allReduce", "async", 1), 1, "first collective", id="warm-up, async"),
    ],
)
def test_trouble_on_one_rank_takes_all_to_the_fallback(switches, culprit, reason):
    job = check(
        """
        culprit, reason = int(sys.argv[1]), sys.argv[2]
        world = mpicoll.init()
        assert (world.device is None) == (not double.settings.driver)
        library = np if world.device is None else cupy
        if library is cupy:
            cupy.cuda.Device(world.device).use()
        for group in (world, mpicoll.from_mpi(world.mpi_comm)):
            group.connect()
            assert group.gpu_transport == "mpi"
            x = library.zeros(5, "f4") + rank
            total, before = group.allreduce(x), group.sendrecv(x, (rank + 1) % 3, (rank - 1) % 3)
            assert (cupy.asnumpy(total)[0], cupy.asnumpy(before)[0]) == (3, (rank - 1) % 3)
        with raises(CollectiveError, '"nccl" is unavailable', reason, ranks=[culprit]):
            mpicoll.from_mpi(world.mpi_comm, transport="nccl")
        assert world.allreduce(1) == 3
        """,
        culprit,
        reason,
        ranks=3,
        **switches,
    )
    warnings = [line for line in job.stderr.splitlines() if FALLBACK_WARNING in line]
    assert len(warnings) == 1, job
    assert reason in warnings[0] and f"rank {culprit}" in warnings[0], job


def test_asking_for_mpi_starts_no_nccl_and_warns_of_nothing():
    job = check(
        """
        world = mpicoll.init(transport="mpi")
        assert_works_over("mpi", world)
        assert double.nccl_calls() == []
        """,
        ranks=2,
    )
    assert FALLBACK_WARNING not in job.stderr, job


def test_a_start_that_never_ends_meets_the_deadline():
    check(
        """
        world = mpicoll.init()
        world.timeout = 0.2
        with raises(CollectiveTimeout, "connect"):
            world.connect()
        """,
        ranks=2,
        **always("init", "stuck", 1),
    )
