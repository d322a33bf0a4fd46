"""Tells the sources whose `[]` takes positions from those whose `[]` takes labels, or nothing."""

from __future__ import annotations

import sys
from array import array
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

_TABLES = (list, tuple, range, str, bytes, bytearray, array, np.ndarray)


def is_table(source: object) -> bool:
    """Whether its items are simply there: reading one runs none of the program's code."""
    kind = type(source)
    reader = getattr(kind, "__getitem__", None)
    is_plain = any(reader is table.__getitem__ for table in _TABLES)
    return is_plain or kind is np.memmap or is_tensor(source)


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_indexable(source: Any) -> bool:
    """Whether `source[i]`, for each i below its length, gives its items."""
    kind = type(source)
    if not hasattr(kind, "__getitem__") or isinstance(source, (Iterator, deque)):
        return False
    if _takes_labels(source):
        return False
    if isinstance(source, Iterable):  # a container of any other kind says how to read it
        is_data_set = _descends(source, "Dataset") and not _descends(source, "IterableDataset")
        if not (is_data_set or isinstance(source, Sequence) or hasattr(source, "shape")):
            return False
    try:
        len(source)
    except (TypeError, NotImplementedError, OverflowError):
        return False
    return True


def refuse_unreadable(source: object) -> None:
    name = type(source).__name__
    if isinstance(source, (set, frozenset)):
        raise TypeError("a set's order differs between processes. Pass sorted(...) to Pipe")
    if not hasattr(type(source), "__getitem__"):
        return
    if not isinstance(source, Iterable):
        if _takes_labels(source):
            raise TypeError(
                f"the [] of a {name} takes labels, and it cannot be looped over. Pass Pipe a list "
                "of the labels, and look them up with map() after shard()"
            )
    elif hasattr(source, "columns") and (hasattr(source, "shape") or _takes_labels(source)):
        raise TypeError(
            f"a loop over a {name} gives its columns, not its rows. Pass Pipe an array or a list "
            "of the rows, such as frame.to_numpy() or frame.to_dict('records')"
        )


def _takes_labels(source: object) -> bool:
    if isinstance(source, Mapping) or hasattr(source, "iloc") or hasattr(source, "loc"):
        return True
    is_positional = isinstance(source, Sequence) or _descends(source, "Dataset")
    return not is_positional and callable(getattr(type(source), "keys", None))


def _descends(source: object, name: str) -> bool:
    """From that class of torch's."""
    return isinstance(source, getattr(sys.modules.get("torch.utils.data"), name, ()))
