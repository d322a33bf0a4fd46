"""Stand-ins for what a CPU build leaves out of torch.cuda, on torch's generic streams."""

import contextlib

import torch
from simulated_gpu import devices, streams

from . import runtime


def _index(device=None):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return devices.current() if index is None else index


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0):
        return super().__new__(cls, torch.device("cuda", _index(device)))

    @property
    def cuda_stream(self):
        return self.stream_id


class Event(torch.Event):
    def __new__(cls, **_):
        return super().__new__(cls, "cuda")


def current_stream(device=None):
    found = torch.accelerator.current_stream(_index(device))
    return torch.Stream.__new__(Stream, found.stream_id, found.device_index, found.device_type)


def _made_current(stream):
    stream = stream or current_stream()
    return torch.Stream(stream.stream_id, stream.device_index, stream.device_type)


class CUDAGraph:
    def replay(self):
        streams.launch_graph(self.captured, current_stream().cuda_stream)


@contextlib.contextmanager
def _captured_in(graph):
    torch.cuda.synchronize()
    with _made_current(stream := Stream()):
        streams.begin_capture(stream.cuda_stream, 0)  # in the global mode, as torch does
        yield
        graph.captured = streams.end_capture(stream.cuda_stream)


vars(torch.cuda).update(
    Stream=Stream,
    Event=Event,
    CUDAGraph=CUDAGraph,
    graph=_captured_in,
    current_stream=current_stream,
    stream=_made_current,
    _lazy_init=lambda: None,
    is_available=lambda: True,
    is_current_stream_capturing=lambda: streams.is_capturing(current_stream().cuda_stream),
    device_count=devices.count,
    current_device=devices.current,
    set_device=lambda device: devices.select(_index(device)),
    synchronize=lambda device=None: streams.synchronize_device(_index(device)),
    get_device_capability=lambda device=None: (9, 0),
    _sleep=lambda cycles: None,  # the double's kernels are late anyway
)
torch._C._cuda_getCurrentRawStream = lambda index: current_stream(index).cuda_stream
torch.backends.cuda.is_built = lambda: True
torch.Tensor.record_stream = lambda x, _: runtime.record_stream(x.untyped_storage().data_ptr())
torch.distributed.Logger.set_runtime_stats_and_log = lambda _: None  # DDP's timer is CUDA's own
