"""torch's world on mpicoll, beside a gloo group of the same ranks as the reference."""

import os
import tempfile

import pytest
import torch
import torch.distributed as dist
from torch_cases import DOUBLE, HAS_CUDA, SIZE

import mpicoll
import mpicoll.torch


@pytest.fixture(scope="module")
def gloo():
    """Starts torch.distributed for the module."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    world = mpicoll.init()
    with tempfile.TemporaryDirectory() as folder:
        path = world.broadcast_object(os.path.join(folder, "store"))
        mpicoll.torch.init_process_group(store=dist.FileStore(path))
        yield dist.new_group(backend="gloo")
        dist.destroy_process_group()
        world.barrier()


@pytest.fixture(params=["cpu", "cuda"] if HAS_CUDA else ["cpu"])
def device(request, gloo):
    if request.param == "cuda":
        torch.cuda.set_device(mpicoll.init().device)
    yield request.param
    assert mpicoll.torch.group_of().label == ""
    assert mpicoll.torch.group_of().allreduce(1) == SIZE
    if DOUBLE:
        DOUBLE.assert_clean()
        DOUBLE.reset()
