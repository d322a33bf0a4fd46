"""The one-process cases of test_double.py, which runs them with the doubles on the path."""

import signal
import subprocess
import sys

import cupy
import cupyx
import numpy as np
import pytest
import torch
from cupy import _double
from cupy.cuda import Stream, nccl, runtime

FLOAT = nccl.NCCL_FLOAT32


@pytest.fixture(autouse=True)
def no_unexpected_violation():
    yield
    runtime.deviceSynchronize()
    found = _double.violations()
    _double.reset()
    assert not found


@pytest.fixture
def comm():
    comm = nccl.NcclCommunicator(1, nccl.get_unique_id(), 0)
    yield comm
    comm.abort()


def expect(kind):
    assert {violation.kind for violation in _double.violations()} == {kind}
    _double.reset()


def ones(count=4):
    return cupy.asarray(np.ones(count, np.float32), blocking=True)


def test_the_host_cannot_read_device_memory():
    for convert in (np.asarray, memoryview):
        with pytest.raises(TypeError):
            convert(ones())
    program = (
        "import ctypes, cupy, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0));"
        "x = cupy.zeros(1); ctypes.string_at(x.data.ptr, 1)"
    )
    assert subprocess.run([sys.executable, "-c", program], timeout=30).returncode == -signal.SIGSEGV


@pytest.mark.parametrize(
    "expression",
    [
        "x.T.reshape(-1)", "x[::-1, 1::2].astype('i2')", "x[1, 2]", "x[:0].copy()",
        "x.view('u1')[:, 4:8]", "(x << 2 | 1) > 9", "np.float32(2) * x / 3", "x.T.copy('K')[1]",
        "xp.stack([x, -x], axis=-1)", "xp.concatenate([x[:0], x, x[1:]])", "xp.asfortranarray(x)",
        "xp.where(xp.isnan(x / 1), 0, x)", "xp.maximum(x, x[::-1], out=x)", "x[1, 1].astype(bool)",
        "x.reshape(2, 3, 2).transpose(1, 0, 2).astype('f2')", "xp.ascontiguousarray(x[0, 0])",
        "x.T.ravel('K')",
    ],
)  # fmt: skip
def test_values_are_numpys(expression):
    host = np.arange(12, dtype=np.int32).reshape(3, 4)
    found = eval(expression, {"np": np, "xp": cupy, "x": cupy.asarray(host)}).get()
    expected = eval(expression, {"np": np, "xp": np, "x": host})
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("waits", [True, False])
def test_a_missing_wait_reads_old_values(waits):
    x, side = ones(), Stream(non_blocking=True)
    x += 1
    if waits:
        side.wait_event(Stream.null.record())
    assert x.get(stream=side)[0] == (2 if waits else 1)
    if not waits:
        expect("race")


def test_the_default_stream_waits_for_blocking_streams():
    x = ones()
    with Stream():
        x += 1
    assert x.get()[0] == 2


def test_a_pinned_copy_happens_when_its_event_is_done():
    host = cupyx.empty_pinned(4, np.float32)
    ones().get(out=host, blocking=False)
    event = Stream.null.record()
    assert not event.done and host[0] != 1
    assert event.done and host[0] == 1
    x = ones()
    x.set(host)
    del host
    expect("freed in use")
    assert x.get()[0] != 1


@pytest.mark.parametrize("same_stream", [True, False])
def test_freeing_is_safe_only_on_the_allocating_stream(same_stream):
    x = ones()
    address = x.data.ptr
    stream = Stream.null if same_stream else Stream(non_blocking=True)
    with stream:
        y = x + 1
    del x
    assert cupy.empty(4, np.float32).data.ptr == address
    assert (y.get(stream=stream)[0] == 2) == same_stream
    if not same_stream:
        expect("freed in use")


def test_foreign_arrays_are_imported_in_stream_order():
    with Stream(non_blocking=True):
        x = ones() + 1
        view = cupy.from_dlpack(x[1:])
        assert view.data.ptr == x.data.ptr + 4 and view.get()[0] == 2


def test_nccl_checks_its_buffers(comm):
    x, host, freed = ones(), np.ones(4, np.float32), cupy.empty(1000).data.ptr
    with cupy.cuda.Device(1):
        elsewhere = ones()
    for kind, source, count in [
        ("bounds", x.data.ptr, 5),
        ("overlap", x.data.ptr + 4, 2),
        ("alignment", x.data.ptr + 9, 1),
        ("pointer", host.ctypes.data, 4),
        ("liveness", freed, 4),
        ("device", elsewhere.data.ptr, 4),
    ]:
        with pytest.raises(nccl.NcclError):
            comm.allReduce(source, x.data.ptr, count, FLOAT, nccl.NCCL_SUM, 0)
        expect(kind)
    with pytest.raises(TypeError):
        comm.allReduce(x.data.ptr, x.data.ptr, 4, FLOAT, nccl.NCCL_SUM, None)
    comm.destroy()
    with pytest.raises(nccl.NcclError):
        comm.size()
    expect("use after destroy")


def test_a_group_launches_at_its_end_unless_a_call_failed(comm):
    x, y = ones(), cupy.zeros(4, np.float32)

    def open_group():
        nccl.groupStart()
        comm.send(x.data.ptr, 4, FLOAT, 0, 0)
        comm.recv(y.data.ptr, 4, FLOAT, 0, 0)

    open_group()
    _double.inject("send", status=3)
    for call in (lambda: comm.send(x.data.ptr, 4, FLOAT, 0, 0), nccl.groupEnd):
        with pytest.raises(nccl.NcclError, match="INTERNAL"):
            call()
    assert y.get()[0] == 0
    open_group()
    assert y.get()[0] == 0
    expect("open group")
    nccl.groupEnd()
    assert y.get()[0] == 1


def test_an_asynchronous_error_blocks_until_abort(comm):
    x = ones()
    _double.inject("transfer", "async", nth=2)
    for _ in range(2):
        comm.allReduce(x.data.ptr, x.data.ptr, 4, FLOAT, nccl.NCCL_SUM, 0)
    with _double.configured(hang_seconds=0.1), pytest.raises(_double.Hang):
        x.get()
    expect("hang")
    with pytest.raises(nccl.NcclError, match="SYSTEM"):
        comm.check_async_error()
    comm.abort()
    assert x.get()[0] != 1


def test_without_a_driver():
    with _double.configured(driver=False):
        with pytest.raises(runtime.CUDARuntimeError, match="InsufficientDriver"):
            cupy.empty(1)
        with pytest.raises(nccl.NcclError, match="CUDA"):
            nccl.NcclCommunicator(1, nccl.get_unique_id(), 0)


def test_torch_has_its_own_current_stream():
    host = np.arange(6, dtype=np.complex64).reshape(2, 3) * 1j
    tensor = torch.from_numpy(host).cuda()
    assert torch.from_numpy(host.T).cuda().stride() == (1, 3)
    assert torch.empty((), dtype=torch.bfloat16, device="cuda").cpu().shape == ()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert cupy.cuda.get_current_stream().ptr == 0
        result = tensor.T.conj().contiguous()
        assert (cupy.asarray(result).get() != host.T.conj()).all()
        expect("race")
        assert (result.cpu().numpy() == host.T.conj()).all()
