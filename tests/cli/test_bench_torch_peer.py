"""The benchmark's calls to torch.distributed. On the host, gloo stands in for its nccl backend."""

import importlib.util

import pytest
from faults import check


@pytest.mark.wide
@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
def test_each_call_computes_the_cells_collective_in_the_cells_memory():
    check(
        """
        from mpicoll._cli.bench.cases import CASES, SETS
        from mpicoll._cli.bench.torch_peer import TorchPeer
        from mpicoll.errors import Unavailable

        world = mpicoll.init()
        with raises(Unavailable, "no xccl"):
            TorchPeer(world, "xccl")
        peer = TorchPeer(world, "gloo")
        for like in (CASES[name].like for name in SETS["fixed"]):
            shape = (2, 3) if like.stacked_input else (3,)
            input_of = lambda rank: np.resize(np.arange(6.0) + 10 * rank, shape)
            x, out = input_of(world.rank), np.zeros((2, 3) if like.stacked_output else 3)
            peer.bind(like.name, "max", 1, x, out)()
            result = x if like.name in ("allreduce", "reduce", "broadcast") else out
            expected = like.expected(input_of, world.rank, 2, "max", 1)
            assert expected is None or (result == expected).all(), like.name
        peer.close()
        """,
        ranks=2,
        env={"GLOO_SOCKET_IFNAME": "lo"},
        timeout=180,
    )
