"""Checksums that are the same for equal items in any process, which those of pickles are not."""

from __future__ import annotations

import marshal
import os
import sys
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain, islice
from typing import Any
from zlib import crc32

import numpy as np

from mpicoll.data.sources import is_indexable, is_table, is_tensor

_PLAIN = frozenset({str, int, float, bool, bytes, complex, type(None)})
_MARSHAL = 2  # the last format that does not record which equal values are one object
_MOST_PARTS = 256  # of one item, which may lead to a whole data set
_MOST_ITEM_BYTES = 1 << 16
_MOST_TABLE_BYTES = 1 << 25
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
        return b"{%d" % sum(map(_plain_fingerprint, value)), ()
    if type(value) is dict:
        keys = sorted(value, key=_plain_fingerprint)
        return b"{:%d" % len(value), chain.from_iterable((key, value[key]) for key in keys)
    name = type(value).__name__.encode()
    with suppress(Exception):  # what does not pickle has only its class to tell it by
        _, *recipe = value.__reduce_ex__(4)
        return name, [*recipe[:2], *(list(islice(p or (), _MOST_PARTS)) for p in recipe[2:4])]
    return name, ()


def _plain_fingerprint(key: Any) -> int:
    """An object's could lead back to the set or dict that holds it."""
    parts = key if type(key) is tuple else (key,)
    return crc32(marshal.dumps([part for part in parts if type(part) in _PLAIN], _MARSHAL))


def _split_array(array: Any, most_bytes: int) -> tuple[bytes, Any]:
    """Of a large array, evenly spaced elements."""
    header = repr(tuple(array.shape)).encode()
    if is_tensor(array):
        with suppress(TypeError, RuntimeError):  # a layout or device without plain elements
            flat = array.detach().reshape(-1)
            flat = flat[:: flat.nbytes // most_bytes + 1].cpu()
            header += flat.contiguous().view(sys.modules["torch"].uint8).numpy().tobytes()
        return header, ()
    array = np.asarray(array)
    if array.dtype.names:  # padding holds anything
        return header, [array[name] for name in array.dtype.names]
    if array.nbytes > most_bytes:
        array = array.flat[:: array.nbytes // most_bytes + 1]
    if array.dtype.hasobject:
        return header, [array.tolist()]
    if array.dtype.char in "gG":  # long doubles are padded too
        array = array.astype(complex)
    return header + array.tobytes(), ()


def table_fingerprint(table: Any) -> int:
    """Of all items of a list or an array, in their order."""
    if isinstance(table, (range, str, bytes)):
        return fingerprint(table)
    if isinstance(table, np.ndarray) and table.dtype.names:
        return fingerprint([table_fingerprint(table[name]) for name in table.dtype.names])
    crc = 0
    if is_tensor(table) or (isinstance(table, np.ndarray) and not table.dtype.hasobject):
        if isinstance(table, np.memmap):  # a file that would be read page by page
            return crc32(_split_array(table, _CHUNK)[0])
        if table.ndim > 1:
            return crc32(_split_array(table, _MOST_TABLE_BYTES)[0])
        for start in range(0, len(table), _CHUNK):
            crc = crc32(_split_array(table[start : start + _CHUNK], _MOST_TABLE_BYTES)[0], crc)
        return crc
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
