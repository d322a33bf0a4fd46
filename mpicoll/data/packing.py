"""Prepares items and exceptions for another process."""

from __future__ import annotations

import copyreg
import io
import pickle
import sys
import traceback
from typing import Any

from mpicoll.errors import quote

# Arrays from this size on are not copied into the pickle.
LARGE_BYTES = 16 * 1024
_ATOMS = frozenset({int, float, str, bytes, type(None)})

Parts = list[Any]  # a pickle, and the flat buffers that it refers to


class RemoteTraceback(Exception):
    """The cause of an exception from another process. Its text is the traceback there."""


def trace_of(error: BaseException) -> str:
    return "".join(traceback.format_exception(error)).rstrip()


def pack(item: object, *, whole: bool = False) -> Parts:
    """With `whole`, there is one part, and it does not refer to the item's memory."""
    if type(item) in _ATOMS:
        return [pickle.dumps(item, 5)]
    parts: Parts = [b""]

    def is_inline(buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if view.nbytes >= LARGE_BYTES:
            parts.append(view)
        return view.nbytes < LARGE_BYTES

    callback = None if whole else is_inline
    try:
        if (torch := sys.modules.get("torch")) is None:
            parts[0] = pickle.dumps(item, 5, buffer_callback=callback)
        else:
            file = io.BytesIO()
            pickler = pickle.Pickler(file, 5, buffer_callback=callback)
            pickler.dispatch_table = {**copyreg.dispatch_table, torch.Tensor: _reduce_tensor}
            pickler.dump(item)
            parts[0] = file.getvalue()
    except Exception as error:
        raise TypeError(
            f"an item has to go to another process, and does not pickle ({quote(error)}). Turn it "
            "into plain data before it leaves a worker or reaches dispatch()"
        ) from error
    return parts


def unpack(parts: Parts) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])


def _reduce_tensor(tensor: Any) -> Any:
    """torch's own pickle is slow, and holds all of the storage that a tensor is a view of."""
    if not vars(tensor):
        try:
            return sys.modules["torch"].from_numpy, (tensor.numpy(),)
        except (TypeError, RuntimeError):  # its dtype, device, layout or autograd
            pass
    return tensor.__reduce_ex__(5)
