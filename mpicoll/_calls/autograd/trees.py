"""The arrays in nested lists, tuples and dicts, each with the subscripts that lead to it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from typing import Any

Path = tuple[Any, ...]

_CONTAINERS = list, tuple, Mapping


def _items(container: Any) -> Iterable[tuple[Any, Any]]:
    return container.items() if isinstance(container, Mapping) else enumerate(container)


def leaves(tree: Any, kind: type = object, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Those of one kind. A list of a million numbers is passed over quickly."""
    if not isinstance(tree, _CONTAINERS):
        if isinstance(tree, kind):
            yield path, tree
        return
    held = set(map(type, tree.values() if isinstance(tree, Mapping) else tree))
    if any(issubclass(found, (kind, *_CONTAINERS)) for found in held):
        for key, item in _items(tree):
            yield from leaves(item, kind, (*path, key))


def by_position(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Path]]:
    """Each leaf's subscripts, and its positions, which need none of the keys' classes."""
    if not isinstance(tree, _CONTAINERS):
        yield path, ()
        return
    for position, (key, item) in enumerate(_items(tree)):
        for found, positions in by_position(item, (*path, key)):
            yield found, (position, *positions)


def prefixes(path: Path) -> Iterator[Path]:
    return (path[:length] for length in range(len(path) + 1))


def replaced(tree: Any, changes: Mapping[Path, Any], path: Path = ()) -> Any:
    """New containers of the same kinds."""
    if not isinstance(tree, _CONTAINERS):
        return changes.get(path, tree)
    items = {key: replaced(item, changes, (*path, key)) for key, item in _items(tree)}
    if isinstance(tree, Mapping):
        rebuilt: Any = copy(tree)
        rebuilt.update(items)
        return rebuilt
    return getattr(tree, "_make", type(tree))(items.values())
