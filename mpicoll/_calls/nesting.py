"""The lists, tuples and dicts of the fused calls, at any depth: taken apart, and put together."""

from __future__ import annotations

import operator
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from mpicoll._arrays.values import is_table, refuse_pair
from mpicoll.errors import shorten

Keys = tuple[Any, ...] | None  # None for a list or tuple

_DEEPEST = 100


class Nesting(NamedTuple):
    """A container without its arrays."""

    container: type
    keys: Keys
    parts: tuple[Nesting | None, ...]  # None for an entry

    @property
    def sort(self) -> str:
        return "list or tuple" if self.keys is None else "dict"

    @property
    def plain_keys(self) -> Keys:
        return self.keys and tuple(map(_plain, self.keys))

    def walk(self, above: str = "") -> Iterator[tuple[str, Nesting | None]]:
        """All that it holds, each with its subscripts."""
        for key, part in zip(self.plain_keys or range(len(self.parts)), self.parts, strict=True):
            yield (subscript := f"{above}[{key!r}]"), part
            if part is not None:
                yield from part.walk(subscript)

    def subscripts(self) -> list[str]:
        return [subscript for subscript, part in self.walk() if part is None]

    def filled(self, entries: Iterator[Any]) -> Any:
        values = [next(entries) if part is None else part.filled(entries) for part in self.parts]
        return rebuilt(self.container, self.keys, values)

    def plain(self) -> Nesting:
        """For ranks that may lack the classes that this one used."""
        bases = OrderedDict, list, tuple, object
        container = next(base for base in bases if issubclass(self.container, base))
        return Nesting(container, self.plain_keys, tuple(p and p.plain() for p in self.parts))


def opened(
    x: Any, out: Any, op: str | None, *, has_x: bool
) -> tuple[Nesting, list[Any], list[Any] | None]:
    """The nesting and entries of `x`, or else of `out`; and those of `out` in the same order.

    They are taken now, since the caller may change a container while the call is pending.
    """
    entries: list[Any] = []
    outs: list[Any] = []
    name = "arrays" if has_x else "out"

    def take(container: Any, twin: Any, path: tuple[Any, ...]) -> Nesting:
        if len(path) > _DEEPEST:
            raise ValueError(f"{name} is nested more than {_DEEPEST} deep. Does it hold itself?")
        keys, values = _contents(container, name)
        twins, at = values, "".join(f"[{key!r}]" for key in path)
        if path and isinstance(container, tuple):
            refuse_pair(container, name + at, op)
        if out is not None and twin is not container:
            twins = _matching(twin, keys, len(values), at)
        parts: list[Nesting | None] = []
        for key, value, its_out in zip(keys or range(len(values)), values, twins, strict=True):
            if _is_container(value):
                parts.append(take(value, its_out, (*path, key)))
            else:
                parts.append(None)
                entries.append(value)
                outs.append(its_out)
        return Nesting(type(container), keys, tuple(parts))

    return take(x if has_x else out, out, ()), entries, None if out is None else outs


def rebuilt(container: type, keys: Keys, values: Iterable[Any]) -> Any:
    if keys is not None:
        return (OrderedDict if issubclass(container, OrderedDict) else dict)(
            zip(keys, values, strict=True)
        )
    if issubclass(container, list):
        return list(values)
    return getattr(container, "_make", tuple)(values)


def _is_container(value: Any) -> bool:
    """A list of numbers is one array, as in every call. A named tuple's fields stay apart."""
    if isinstance(value, (list, tuple)):
        return hasattr(value, "_make") or not is_table(value)
    return isinstance(value, Mapping)


def _contents(container: Any, name: str) -> tuple[Keys, tuple[Any, ...]]:
    if isinstance(container, (list, tuple)):
        return None, tuple(container)
    if isinstance(container, (dict, Mapping)):
        return tuple(container), tuple(container.values())
    raise TypeError(
        f"{name} must be a list, tuple or dict of arrays; got {type(container).__name__}. Put an "
        "array in a list, and pass an iterator to list()"
    )


def _matching(out: Any, keys: Keys, count: int, at: str) -> tuple[Any, ...]:
    """The values of `out`, in the order of the input's."""
    own_keys, values = _contents(out, f"out{at}")
    if (own_keys is None) != (keys is None):
        wanted = "list or tuple" if keys is None else "dict"
        raise TypeError(f"out{at} must be a {wanted}, as arrays{at} is; got {type(out).__name__}")
    if keys is None or own_keys is None or keys == own_keys:
        if len(values) != count:
            raise ValueError(
                f"out{at} must have {count} entries, as arrays{at} has; got {len(values)}"
            )
        return values
    if strays := set(keys).symmetric_difference(own_keys):
        stray = shorten(min(map(repr, strays)))
        raise ValueError(
            f"out{at} must have the keys of arrays{at}, but only one of them has {stray}"
        )
    return tuple(map(out.__getitem__, keys))


def _plain(key: Any) -> Any:
    """An equal key whose `repr` is the same in every process."""
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, tuple):
        return tuple(map(_plain, key))
    if hasattr(key, "__index__") and not getattr(key, "shape", None):
        return int(operator.index(key))
    raise TypeError(
        "the keys of a dict must be strings, integers or tuples of those, so that ranks can match "
        f"them; got a {type(key).__name__}"
    )
