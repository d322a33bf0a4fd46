"""Builds runtime.cpp against the installed torch, and answers it from the GPU double."""

import atexit
import contextlib
import ctypes
import fcntl
import importlib.metadata
import importlib.util
import subprocess
import sys
import traceback
from pathlib import Path

from simulated_gpu import devices, ledger, memory, operations, streams

SOURCE = Path(__file__).with_suffix(".cpp")

library = None
_owners = {}
_used_elsewhere = []  # torch's pool reuses these only once the other streams are past them


@contextlib.contextmanager
def _on(device):
    previous = _set_device(device)
    try:
        yield
    finally:
        devices.select(previous)


def _set_device(index, *_):
    previous = devices.current()
    devices.select(index)
    return previous


def _allocate(size, device, stream):
    owner = memory.Owner(operations.allocate(size, stream, "torch", device))
    _owners[owner.ptr] = owner
    if stream and streams.is_capturing(stream):  # a graph has a pool of its own
        _used_elsewhere.append(owner)
    return owner.ptr


def _free(address, *_):
    del _owners[address]


def record_stream(address, *_):
    _used_elsewhere.append(_owners.get(address))


CALLS = [
    lambda *_: devices.count(),
    lambda *_: devices.current(),
    _set_device,
    lambda device, *_: streams.create_stream(blocking=False, device=device),
    lambda stream, device, _: _on(device)(streams.stream_done)(stream),
    lambda stream, device, _: streams.synchronize_stream(stream, device),
    lambda _, device, __: _on(device)(streams.create_event)(),
    lambda event, *_: streams.destroy(event),
    lambda event, device, stream: _on(device)(streams.record)(event, stream),
    lambda event, device, stream: _on(device)(streams.wait_event)(stream, event),
    lambda event, *_: streams.event_done(event),
    lambda event, *_: streams.synchronize_event(event),
    _allocate,
    _free,
    record_stream,
]


@ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int, *[ctypes.c_int64] * 3)
def _answer(call, *arguments):
    try:
        return CALLS[call](*arguments) or 0
    except BaseException:
        ledger.report("torch", traceback.format_exc())
        return -1


def build():
    torch = Path(importlib.util.find_spec("torch").origin).parent
    built = SOURCE.parent / "__pycache__" / f"runtime-{importlib.metadata.version('torch')}.so"
    built.parent.mkdir(exist_ok=True)
    with SOURCE.open() as source:
        fcntl.flock(source, fcntl.LOCK_EX)  # one rank builds
        if not built.exists() or built.stat().st_mtime < SOURCE.stat().st_mtime:
            flags = ["-std=c++20", "-Wall", "-Werror", "-shared", "-fPIC"]
            command = ["c++", *flags, "-isystem", torch / "include", SOURCE, "-o", built]
            subprocess.run([*command, f"-L{torch}/lib", "-lc10", "-ltorch_cpu"], check=True)
    return torch / "lib", built


def load():
    global library
    assert "torch" not in sys.modules, "torch looks for CUDA only once, when it is imported"
    folder, built = build()
    ctypes.CDLL(folder / "libtorch_cpu.so")
    library = ctypes.CDLL(built)
    library.materialize.argtypes = [ctypes.c_void_p, ctypes.c_int]
    library.connect_python(_answer)
    atexit.register(library.connect_python, None)
