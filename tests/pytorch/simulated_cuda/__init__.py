"""Gives a CPU build of real torch the devices of the GPU double. Import it before torch.

Real: tensors of device type cuda, the dispatcher, autograd's engine and its device threads, DDP's
reducer, futures with their events and streams, and torch.distributed.
Simulated: memory, streams, events and NCCL are the double's, which runs work as late as it may
and reports races. Kernels are torch's CPU kernels, queued there. `torch.cuda` is a few stand-ins.
Missing: sparse tensors, random numbers, and storage that can be resized.
"""

from . import runtime

runtime.load()

from . import cuda, kernels  # noqa: E402, F401
