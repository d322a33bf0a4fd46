"""Serves the calls that the stand-in libnccl.so.2 forwards, so real bindings reach this engine."""

import atexit
import ctypes
import functools
import pathlib
import runpy
import traceback

from .. import ledger
from ..settings import settings
from . import INTERNAL_ERROR, Failure, bootstrap, calls

_HANDLER = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int64))
_BUILDER = pathlib.Path(__file__).resolve().parents[3] / "standin" / "build.py"

# In the order of nccl.h. The communicator and the stream follow.
_TRANSFER_PARAMETERS = {
    "allReduce": ("sendbuf", "recvbuf", "count", "datatype", "op"),
    "reduce": ("sendbuf", "recvbuf", "count", "datatype", "op", "root"),
    "broadcast": ("sendbuf", "recvbuf", "count", "datatype", "root"),
    "reduceScatter": ("sendbuf", "recvbuf", "count", "datatype", "op"),
    "allGather": ("sendbuf", "recvbuf", "count", "datatype"),
    "send": ("buffer", "count", "datatype", "peer"),
    "recv": ("buffer", "count", "datatype", "peer"),
}


def _store_int(address, value):
    ctypes.c_int.from_address(address).value = value


def _store_handles(address, *handles):
    (ctypes.c_void_p * len(handles)).from_address(address)[:] = handles


def _serve(name, words):
    match name:
        case "groupStart":
            calls.group_start()
        case "groupEnd":
            calls.group_end()
        case "version":
            _store_int(words[0], settings.nccl_version)
        case "uniqueId":
            ctypes.memmove(words[0], calls.get_unique_id(), bootstrap.ID_BYTES)
        case "init":
            unique_id = ctypes.string_at(words[2], bootstrap.ID_BYTES)
            _store_handles(words[0], calls.init(words[1], unique_id, words[3]))
        case "initAll":
            listed = (ctypes.c_int * words[1]).from_address(words[2]) if words[2] else None
            _store_handles(words[0], *calls.init_all(list(listed or range(words[1]))))
        case "split":
            _store_handles(words[3], calls.split(*words[:3]))
        case "destroy" | "abort":
            calls.end(name, words[0])
        case "device" | "rank" | "size" | "error":
            _store_int(words[1], getattr(calls.look_up(words[0]), name))
        case _:
            parameters = _TRANSFER_PARAMETERS[name]
            *values, handle, stream = words[: len(parameters) + 2]
            calls.transfer(name, handle, stream, **dict(zip(parameters, values, strict=True)))


@_HANDLER
def _handler(name, words):
    try:
        _serve(name.decode(), words)
    except Failure as failure:
        return failure.status
    except ledger.Hang:
        return INTERNAL_ERROR
    except BaseException:  # nothing can be raised through C
        traceback.print_exc()
        return INTERNAL_ERROR
    return 0


@functools.cache
def attach():
    library = runpy.run_path(str(_BUILDER))["load"]()
    library.standinSetHandler(_handler)
    # Communicators that are freed during shutdown must not call back into Python.
    atexit.register(library.standinSetHandler, None)
