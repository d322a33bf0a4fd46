"""Checksums that are the same for equal items in any process, which those of pickles are not."""

from __future__ import annotations

import marshal
import os
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain, islice
from typing import Any
from zlib import crc32

import numpy as np

from mpicoll.data.sources import is_indexable, is_table, is_tensor

_PLAIN = frozenset({str, int, float, bool, bytes, complex, type(None)})
_MARSHAL = 2  # the last format that does not record which equal values are one object
_MOST_PARTS = 256  # of one item, which may lead to a whole data set
_MOST_ITEM_BYTES = 1 << 20
_MOST_TABLE_BYTES = 1 << 27
_CHUNK = 4096
_SAMPLES = 256
_DEEPEST = 4


def fingerprint(item: Any, crc: int = 0) -> int:
    """Goes on from `crc`, so that it can tell the order of many items."""
    if type(item) in _PLAIN:
        return crc32(marshal.dumps(item, _MARSHAL), crc)
    parts, room = deque([item]), _MOST_PARTS
    while parts:
        data, members = _split(parts.popleft())
        crc = crc32(data, crc)
        for member in islice(members, room):
            parts.append(member)
            room -= 1
    return crc


def _split(value: Any) -> tuple[bytes, Any]:
    """What can be read of a value itself, and the values that it holds."""
    if type(value) in _PLAIN:
        return marshal.dumps(value, _MARSHAL), ()
    if type(value) in (list, tuple):
        if _PLAIN.issuperset(map(type, value)):
            return marshal.dumps(value, _MARSHAL), ()
        return b"[%d" % len(value), value
    if isinstance(value, (np.ndarray, np.generic)) or is_tensor(value):
        return _split_array(value, _MOST_ITEM_BYTES)
    if isinstance(value, os.PathLike):
        return marshal.dumps(os.fspath(value), _MARSHAL), ()
    if isinstance(value, (set, frozenset)):  # their order differs between processes
        return b"{%d" % sum(map(fingerprint, value)), ()
    if type(value) is dict:
        keys = sorted(value, key=fingerprint)
        return b"{:%d" % len(value), chain.from_iterable((key, value[key]) for key in keys)
    name = type(value).__name__.encode()
    with suppress(Exception):  # what does not pickle has only its class to tell it by
        _, *recipe = value.__reduce_ex__(4)
        lists = [list(islice(p, _MOST_PARTS)) if isinstance(p, Iterator) else p for p in recipe]
        return name, lists
    return name, ()


def _split_array(array: Any, most_bytes: int) -> tuple[bytes, Any]:
    """Of a large array, evenly spaced elements."""
    header = repr(tuple(array.shape)).encode()
    if is_tensor(array):
        with suppress(TypeError, RuntimeError):  # a layout or device without plain elements
            flat = array.detach().reshape(-1)
            flat = flat[:: flat.nbytes // most_bytes + 1].cpu()
            header += (flat.float() if flat.is_floating_point() else flat).numpy().tobytes()
        return header, ()
    array = np.asarray(array)
    if array.dtype.names:  # padding holds anything
        return header, [array[name] for name in array.dtype.names]
    if array.nbytes > most_bytes:
        array = array.flat[:: array.nbytes // most_bytes + 1]
    if array.dtype.hasobject or array.dtype.char in "gG":
        return header, [array.astype(complex) if array.dtype.char in "gG" else array.tolist()]
    return header + array.tobytes(), ()


def table_fingerprint(table: Any) -> int:
    """Of all items of a list or an array, in their order."""
    if isinstance(table, (range, str, bytes)):
        return fingerprint(table)
    if isinstance(table, np.ndarray) and table.dtype.names:
        return fingerprint([table_fingerprint(table[name]) for name in table.dtype.names])
    if is_tensor(table) or (isinstance(table, np.ndarray) and not table.dtype.hasobject):
        # A file that is mapped would be read page by page.
        most = _MOST_ITEM_BYTES >> 6 if isinstance(table, np.memmap) else _MOST_TABLE_BYTES
        return crc32(_split_array(table, most)[0])
    crc = 0
    for start in range(0, len(table), _CHUNK):
        chunk = list(table[start : start + _CHUNK])
        kinds = set(map(type, chunk))
        if kinds <= {tuple, list}:
            kinds = set(map(type, chain.from_iterable(chunk)))
        if kinds <= _PLAIN:
            crc = crc32(marshal.dumps(chunk, _MARSHAL), crc)
        else:
            for item in chunk:
                crc = fingerprint(item, crc)
    return crc


def tables_of(source: Any) -> dict[str, Any]:
    """What decides which item an index gives, by name, found without loading any item.

    For a data set, these are its attributes with an entry of its own for each item, such as file
    names. Caches and counters repeat their entries, and may differ between ranks.
    """
    if is_table(source):
        return {"": source}
    found: dict[str, Any] = {}
    pending, seen = deque([("", source, 0, 0)]), set()
    while pending:
        name, value, length, depth = pending.popleft()
        if id(value) in seen or depth > _DEEPEST or isinstance(value, (str, bytes)):
            continue
        seen.add(id(value))
        members: Mapping[Any, Any] = {}
        if is_table(value):
            if is_indexable(value) and len(value) == length and _are_distinct(value):
                found[name] = value
            elif isinstance(value, (list, tuple)) and len(value) <= _SAMPLES:
                members = dict(enumerate(value))
        elif type(value) is dict and len(value) <= _SAMPLES:
            members = value
        elif is_indexable(value):
            members, length = getattr(value, "__dict__", {}), len(value)
        pending += ((f"{name}.{key}", item, length, depth + 1) for key, item in members.items())
    return found


def _are_distinct(table: Any) -> bool:
    sample = [table[n] for n in range(0, len(table), len(table) // _SAMPLES + 1)]
    has_gaps = any(entry is None for entry in sample)
    return not has_gaps and len(set(map(fingerprint, sample))) == len(sample) > 1
