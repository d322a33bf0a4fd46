"""CuPy's NCCL binding, with its argument conversions and its handling of statuses."""

import contextlib as _contextlib
import struct as _struct
import sys as _sys

from simulated_gpu import nccl as _engine
from simulated_gpu.nccl import calls as _calls
from simulated_gpu.settings import CUPY_14 as _CUPY_14
from simulated_gpu.settings import settings as _settings

from . import _c_types as _c

NCCL_SUM, NCCL_PROD, NCCL_MAX, NCCL_MIN, NCCL_AVG = range(5)
NCCL_INT8, NCCL_UINT8, NCCL_INT32, NCCL_UINT32, NCCL_INT64, NCCL_UINT64 = range(6)
NCCL_FLOAT16, NCCL_FLOAT32, NCCL_FLOAT64, NCCL_BFLOAT16 = range(6, 10)
NCCL_CHAR, NCCL_INT = NCCL_INT8, NCCL_INT32
NCCL_HALF, NCCL_FLOAT, NCCL_DOUBLE = NCCL_FLOAT16, NCCL_FLOAT32, NCCL_FLOAT64

_ID_AS_CHARS = _struct.Struct("128b")
_STATUSES = {  # 7, "in progress", is missing from the real table too
    0: "SUCCESS: no error",
    1: "UNHANDLED_CUDA_ERROR: unhandled cuda error",
    2: "SYSTEM_ERROR: unhandled system error",
    3: "INTERNAL_ERROR: internal error",
    4: "INVALID_ARGUMENT: invalid argument",
    5: "INVALID_USAGE: invalid usage",
    6: "REMOTE_ERROR: remote error",
}
_C_TYPES = dict.fromkeys(("sendbuf", "recvbuf", "buffer"), _c.intptr_t) | {"count": _c.size_t}


class NcclError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"NCCL_ERROR_{_STATUSES[status]}")
        self.status = status

    def __reduce__(self):
        return type(self), (self.status,)


def check_status(status):
    if status:
        raise NcclError(status)


def _call(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except _engine.Failure as failure:
        status = failure.status
    # Raised out here, so that no traceback keeps the engine's frames.
    raise NcclError(status)


def get_build_version():
    return 22501


def get_version():
    return _settings.nccl_version


def get_unique_id():
    unique_id = _call(_calls.get_unique_id)
    return unique_id if _CUPY_14 else _ID_AS_CHARS.unpack(unique_id)


def groupStart():
    _calls.group_start()


def groupEnd():
    _call(_calls.group_end)


def _check_type(name, value, expected):
    if type(value) is not expected:
        raise TypeError(f"{name} must be {expected.__name__}, not {type(value).__name__}")


if _CUPY_14:

    class NcclConfig:
        def __init__(self, split_share=0):
            self.split_share = _c.c_int(split_share)


class NcclCommunicator:
    _handle = 0

    if _CUPY_14:

        def __init__(self, ndev, commId, rank, config=None):
            _check_type("commId", commId, bytes)
            if config is not None:
                _check_type("config", config, NcclConfig)
            if len(commId) != _ID_AS_CHARS.size:
                raise ValueError(f"commId has {len(commId)} bytes")
            self._handle = _call(_calls.init, _c.c_int(ndev), commId, _c.c_int(rank))

        def commSplit(self, color, key, config=None):
            handle = _call(_calls.split, self._handle, _c.c_int(color), _c.c_int(key))
            return self._around(handle) if handle else None

    else:

        def __init__(self, ndev, commId, rank):
            _check_type("commId", commId, tuple)
            assert len(commId) == _ID_AS_CHARS.size
            unique_id = _ID_AS_CHARS.pack(*map(_c.c_char, commId))
            self._handle = _call(_calls.init, _c.c_int(ndev), unique_id, _c.c_int(rank))

    @classmethod
    def _around(cls, handle):
        communicator = cls.__new__(cls)
        communicator._handle = handle
        return communicator

    @staticmethod
    def initAll(devices):
        if not isinstance(devices, int | list):
            raise ValueError("devices must be an int or a list")
        devices = list(range(devices)) if isinstance(devices, int) else devices
        return [NcclCommunicator._around(handle) for handle in _call(_calls.init_all, devices)]

    def __del__(self, is_finalizing=_sys.is_finalizing):
        if not is_finalizing():
            self.destroy()

    @property
    def comm(self):
        return self._handle

    def _end(self, name):
        if self._handle:
            with _contextlib.suppress(_engine.Failure):
                _calls.end(name, self._handle)
            self._handle = 0

    def destroy(self):
        self._end("destroy")

    def abort(self):
        self._end("abort")

    def device_id(self):
        return _call(_calls.look_up, self._handle).device

    def rank_id(self):
        return _call(_calls.look_up, self._handle).rank

    def size(self):
        return _call(_calls.look_up, self._handle).size

    def check_async_error(self):
        check_status(_call(_calls.look_up, self._handle).error)

    def _transfer(self, name, stream, **arguments):
        converted = {key: _C_TYPES.get(key, _c.c_int)(value) for key, value in arguments.items()}
        _call(_calls.transfer, name, self._handle, _c.intptr_t(stream), **converted)

    def _collective(self, name, sendbuf, recvbuf, count, datatype, stream, **more):
        self._transfer(
            name, stream, sendbuf=sendbuf, recvbuf=recvbuf, count=count, datatype=datatype, **more
        )

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        self._collective("allReduce", sendbuf, recvbuf, count, datatype, stream, op=op)

    def reduce(self, sendbuf, recvbuf, count, datatype, op, root, stream):
        self._collective("reduce", sendbuf, recvbuf, count, datatype, stream, op=op, root=root)

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        self._collective("broadcast", sendbuff, recvbuff, count, datatype, stream, root=root)

    def bcast(self, buff, count, datatype, root, stream):
        self.broadcast(buff, buff, count, datatype, root, stream)

    def reduceScatter(self, sendbuf, recvbuf, recvcount, datatype, op, stream):
        self._collective("reduceScatter", sendbuf, recvbuf, recvcount, datatype, stream, op=op)

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        self._collective("allGather", sendbuf, recvbuf, count, datatype, stream)

    def send(self, sendbuf, count, datatype, peer, stream):
        self._transfer("send", stream, buffer=sendbuf, count=count, datatype=datatype, peer=peer)

    def recv(self, recvbuf, count, datatype, peer, stream):
        self._transfer("recv", stream, buffer=recvbuf, count=count, datatype=datatype, peer=peer)
